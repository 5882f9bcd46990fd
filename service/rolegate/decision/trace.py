"""Records each test that `decide` makes, with the rules behind it. It decides nothing."""

from collections.abc import Collection

from rolegate.decision.member import Member
from rolegate.decision.partial import PolicyView
from rolegate.decision.roles import RoleSet
from rolegate.model.addresses import WRITE
from rolegate.model.catalog import Entry
from rolegate.model.decision import (
    CatalogStep,
    ConfirmationStep,
    CredentialStep,
    MembershipStep,
    Obstacle,
    PermissionStep,
    Refusal,
    ScopeStep,
    Step,
    UseStep,
)
from rolegate.model.depth import to_grant
from rolegate.model.names import ANY
from rolegate.model.request import Request, Use
from rolegate.model.rules import Inclusion, PermissionGrant, Rule


class Trace:
    def __init__(self, policy: PolicyView, request: Request) -> None:
        self.steps: list[Step] = []
        caller = self._caller = request.caller
        workspace = self._workspace = policy.workspace_for(request.workspace, caller.user)
        # This is kept even for someone with no role, since their lines may show what was meant.
        self._member = Member(workspace, caller.user, caller.groups, policy.at)

    def start(self, credential_refusal: Refusal | None, entry: Entry | None) -> None:
        if credential_refusal or self._caller.credential:
            self.steps.append(CredentialStep(credential_refusal is None, ()))
        if credential_refusal is None:
            self.steps.append(CatalogStep(entry is not None and not entry.disabled, ()))

    def no_membership(self) -> None:
        self.steps.append(self._membership(None))

    def permissions(
        self,
        held: RoleSet | None,
        entry: Entry,
        not_held: Collection[str],
        not_in_scope: Collection[str],
    ) -> None:
        if not entry.is_open_to_all or entry.bindings:
            self.steps.append(self._membership(held))
        if held is not None:
            self.steps += [self._permission(held, p, p not in not_held) for p in entry.requires]
        if self._caller.scopes is not None:
            self.steps += [ScopeStep(p not in not_in_scope, (), p) for p in entry.requires]

    def use(self, use: Use, obstacle: Obstacle | None) -> None:
        """Cites the grant that allows the value or, failing that, those that come near."""
        lines = [line for line in self._member.grants() if line.kind == use.kind]
        if use.value is not None:
            wanted = use.value if obstacle else to_grant(use.value, use.depth)
            over = use.type.patterns_over(wanted)
            lines = [line for line in lines if line.pattern in over]
        elif obstacle != "absent":
            lines = []
        if obstacle is None:
            lines = [line for line in lines if line.access in (use.access, WRITE)][:1]
        self.steps.append(UseStep(obstacle is None, tuple(lines), use, obstacle))

    def confirmation(self, confirmed: bool) -> None:
        self.steps.append(ConfirmationStep(confirmed, ()))

    def _membership(self, held: RoleSet | None) -> MembershipStep:
        member = self._member
        lines, ended = tuple(member.holdings()), tuple(member.holdings(ended=True))
        roles, groups = held.roles if held else (), tuple(sorted(member.groups))
        return MembershipStep(held is not None, lines, roles, groups, ended)

    def _permission(self, held: RoleSet, permission: str, passed: bool) -> PermissionStep:
        """Cites a shortest chain of lines from a role that is held to the permission."""
        if not passed or (way := held.way_to(permission)) is None:
            return PermissionStep(False, (), permission, held.reached())
        chain, (role, granted) = way
        here, own = self._workspace.name, self._workspace.definitions
        lines: tuple[Rule, ...] = (
            *(Inclusion(*link, here if link in own.links else ANY) for link in chain),
            PermissionGrant(role, here if (role, granted) in own.grants else ANY, granted),
        )
        return PermissionStep(True, lines, permission, (role,))
