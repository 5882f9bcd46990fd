"""Writes down what `decide` finds, with the rules behind each finding. It decides nothing."""

from collections.abc import Collection

from rolegate.decision.policy import Policy
from rolegate.decision.role_graph import by_role, closure
from rolegate.decision.workspace import Person
from rolegate.model.addresses import WRITE, patterns_over
from rolegate.model.catalog import Entry
from rolegate.model.decision import (
    AddressStep,
    CatalogStep,
    CredentialStep,
    MembershipStep,
    Obstacle,
    PermissionStep,
    Refusal,
    ScopeStep,
    Step,
)
from rolegate.model.names import ANY
from rolegate.model.request import AddressUse, Request
from rolegate.model.rules import AddressGrant, Inclusion, Membership, PermissionGrant, Rule


class Trace:
    def __init__(self, policy: Policy, request: Request) -> None:
        self.steps: list[Step] = []
        self._policy = policy
        self._caller = request.caller
        self._user = request.caller.user
        self._workspace = request.workspace

    def start(self, credential_refusal: Refusal | None, entry: Entry | None) -> None:
        if credential_refusal or self._caller.credential:
            self.steps.append(CredentialStep(credential_refusal is None, ()))
        if credential_refusal is None:
            self.steps.append(CatalogStep(entry is not None, ()))

    def permissions(
        self,
        member: Person | None,
        entry: Entry,
        not_held: Collection[str],
        not_in_scope: Collection[str],
    ) -> None:
        if entry.requires or entry.addresses:
            roles = member.roles if member else ()
            lines = tuple(Membership(self._user, role, self._workspace) for role in roles)
            self.steps.append(MembershipStep(member is not None, lines, roles))
        if member is not None:
            self.steps += [self._permission(member, p, p not in not_held) for p in entry.requires]
        if self._caller.scopes is not None:
            self.steps += [ScopeStep(p not in not_in_scope, (), p) for p in entry.requires]

    def address(self, member: Person | None, use: AddressUse, obstacle: Obstacle | None) -> None:
        """Cites the grant that allows the address or, failing that, those that come near."""
        lines: tuple[AddressGrant, ...] = ()
        if obstacle == "absent":
            lines = self._address_grants(member)
        elif use.address is not None:
            place = self._policy.workspaces.get(self._workspace)
            granted = self._address_grants(place.people.get(self._user) if place else None)
            over = patterns_over(use.address)
            lines = tuple(line for line in granted if line.pattern in over)
        if obstacle is None:
            lines = tuple(line for line in lines if line.access in (use.access, WRITE))[:1]
        self.steps.append(AddressStep(obstacle is None, lines, use, obstacle))

    def _permission(self, member: Person, permission: str, held: bool) -> PermissionStep:
        """Cites a shortest chain of lines from a role that is held to the permission."""
        own = member.role_set.definitions
        grants, links = own.in_force()
        chains = closure(member.roles, by_role(links))
        if not held:
            return PermissionStep(False, (), permission, tuple(chains))
        role, granted = grant = min(
            (grant for grant in grants if grant[0] in chains and grant[1] in (permission, ANY)),
            key=lambda grant: len(chains[grant[0]]),
        )
        here = self._workspace
        lines: tuple[Rule, ...] = (
            *(Inclusion(*link, here if link in own.links else ANY) for link in chains[role]),
            PermissionGrant(role, here if grant in own.grants else ANY, granted),
        )
        return PermissionStep(True, lines, permission, (role,))

    def _address_grants(self, person: Person | None) -> tuple[AddressGrant, ...]:
        grants = person.address_grants() if person else ()
        return tuple(AddressGrant(self._user, self._workspace, *grant) for grant in grants)
