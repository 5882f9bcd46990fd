"""Writes down what `decide` finds, with the rules behind each finding. It decides nothing."""

from collections.abc import Collection

from rolegate.decision.policy import Policy
from rolegate.decision.roles import RoleSet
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
        held: RoleSet | None,
        entry: Entry,
        not_held: Collection[str],
        not_in_scope: Collection[str],
    ) -> None:
        if entry.requires or entry.addresses:
            roles = held.roles if held else ()
            lines = tuple(Membership(self._user, role, self._workspace) for role in roles)
            self.steps.append(MembershipStep(held is not None, lines, roles))
        if held is not None:
            self.steps += [self._permission(held, p, p not in not_held) for p in entry.requires]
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

    def _permission(self, held: RoleSet, permission: str, passed: bool) -> PermissionStep:
        """Cites a shortest chain of lines from a role that is held to the permission."""
        if not passed or (way := held.way_to(permission)) is None:
            return PermissionStep(False, (), permission, held.reached())
        chain, (role, granted) = way
        here = self._workspace
        own = self._policy.workspaces[here].definitions
        lines: tuple[Rule, ...] = (
            *(Inclusion(*link, here if link in own.links else ANY) for link in chain),
            PermissionGrant(role, here if (role, granted) in own.grants else ANY, granted),
        )
        return PermissionStep(True, lines, permission, (role,))

    def _address_grants(self, person: Person | None) -> tuple[AddressGrant, ...]:
        grants = person.address_grants() if person else ()
        return tuple(AddressGrant(self._user, self._workspace, *grant) for grant in grants)
