"""Decides a request. Checks, lists, WhoAmI, explain and diff all use this module."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from rolegate.decision import refusals
from rolegate.decision.member import Member
from rolegate.decision.partial import PolicyView
from rolegate.decision.roles import RoleSet
from rolegate.model import limits, names
from rolegate.model.addresses import READ, WRITE, patterns_over
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.decision import About, Decision, Obstacle, Refusal, Step, UseStep
from rolegate.model.depth import to_grant
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY
from rolegate.model.objects import ADDRESS
from rolegate.model.request import (
    ObjectAccess,
    Request,
    Use,
    read_values,
    resolved_uses,
    uses_of,
)
from rolegate.model.rules import AnyGrant, Inclusion, PermissionGrant, Rule
from rolegate.model.target import with_target_as_object

_Blocked = list[tuple[Use, Obstacle]]


def decide(policy: PolicyView, request: Request, *, traced: bool = False) -> Decision:
    """Allows or refuses a request.

    Raises Malformed for an invalid workspace, user or kind, or for too many addresses. With
    `traced`, it goes on past the first refusal, so that the trace shows all that the call lacks.
    """
    if not policy.knows(request.workspace):
        names.workspace(request.workspace)
    entry, arguments = policy.catalog.find(request.kind, request.name, request.arguments)
    if request.preliminary:
        request.preliminary = entry is not None and entry.is_metered
        request.probe |= request.preliminary
    if request.target and entry and _may_learn_of(policy, request, entry):
        request = with_target_as_object(entry, request, *request.target)
        arguments = request.arguments
    trace = Trace(policy, request) if traced else None
    refusal = _first_refusal(policy, request, entry, arguments, trace)
    steps = trace.steps if trace else ()
    return Decision(refusal is None, refusal, request, entry, policy.revision, steps)


def _may_learn_of(policy: PolicyView, request: Request, entry: Entry) -> bool:
    """Returns whether an error may tell the caller what the entry binds."""
    caller, workspace = request.caller, request.workspace
    if caller_refusal(policy, caller, workspace):
        return False
    return entry.is_open_to_all or policy.member_for(caller, workspace) is not None


def _first_refusal(
    policy: PolicyView,
    request: Request,
    entry: Entry | None,
    arguments: Mapping[str, object],
    trace: Trace | None,
) -> Refusal | None:
    """Makes each test in the order of the refusal codes, and returns the first that fails."""
    caller, catalog = request.caller, policy.catalog
    refusal = caller_refusal(policy, caller, request.workspace)
    if trace:
        trace.start(refusal, entry)
    if refusal:
        return refusal
    member = policy.member_for(caller, request.workspace)
    if entry is None:
        if member:
            return refusals.unknown_tool(request.kind, request.name)
        if trace:
            trace.membership(None)
        return refusals.not_a_member(catalog)
    if request.audit_only and request.holds_back(entry):
        return refusals.arguments_wanted(entry)  # for the log, even if the role refuses the call

    refusal = entry_refusal(catalog, caller, member.role_set() if member else None, entry, trace)
    if (refusal and not trace) or not (entry.looks_at_call or request.resolved):
        return refusal

    uses = uses_of(catalog, entry, request, arguments)
    blocked = _blocked(policy, caller, member, uses, trace)
    if trace and entry.confirm:
        trace.steps.append(Step("confirmation", request.confirmed))
    approval = entry.approval if entry.approval and entry.approval.applies_to(arguments) else None
    if trace and approval:
        trace.steps.append(Step("approval", request.approved))
    if refusal:
        return refusal
    roles = member.roles if member else ()
    if blocked:
        return _use_refusal(catalog, caller, member, entry, blocked)
    if request.lacks_arguments_for_approval(entry):
        return refusals.all_arguments_wanted(roles, entry)
    if entry.confirm and not request.confirmed:
        return refusals.confirmation_required(roles, entry, uses)
    if approval and not request.approved:
        return refusals.approval_required(catalog, roles, entry.name, approval, arguments)
    return None


def granted_among(
    policy: PolicyView, caller: Caller, workspace: str, objects: Iterable[ObjectAccess]
) -> tuple[Refusal | None, list[bool]]:
    """Tells for each object whether a check would let the caller use it. Raises Malformed.

    If they can use nothing in the workspace, it returns the reason and an empty list.
    """
    refusal = caller_refusal(policy, caller, names.workspace(workspace))
    if refusal or (member := policy.member_for(caller, workspace)) is None:
        return refusal or refusals.not_a_member(policy.catalog), []
    groups = [resolved_uses(policy.catalog, one, "unknown") for one in objects]
    read_values([use for uses in groups for use in uses])
    return None, [not _blocked(policy, caller, member, uses, None) for uses in groups]


def why_hidden(policy: PolicyView, caller: Caller, workspace: str, entry: Entry) -> Refusal | None:
    """Returns why an entry is left out of the caller's list, or None if it is listed."""
    if refusal := caller_refusal(policy, caller, workspace):
        return refusal
    member = policy.member_for(caller, workspace)
    return entry_refusal(policy.catalog, caller, member.role_set() if member else None, entry)


def caller_refusal(policy: PolicyView, caller: Caller, workspace: str) -> Refusal | None:
    """Returns why the caller can do nothing there, whatever their role: their credential is not
    valid there, or they are suspended.
    """
    if caller.rejected is not None:
        if caller.is_held_in(workspace):
            return refusals.on_hold(policy.catalog, caller)
        invalid = caller.rejected == "invalid_token"
        return refusals.INVALID_TOKEN if invalid else refusals.APP_NOT_APPROVED
    if caller.credential is not None and workspace not in caller.credential.workspaces:
        if caller.is_held_in(workspace):
            return refusals.on_hold(policy.catalog, caller)
        return refusals.workspace_not_allowed(policy.catalog, caller)
    if policy.directory.suspensions and (scope := policy.suspension(workspace, caller.user)):
        return refusals.suspended(policy.catalog, scope)
    return None


def entry_refusal(
    catalog: Catalog, caller: Caller, held: RoleSet | None, entry: Entry, trace: Trace | None = None
) -> Refusal | None:
    """Tests membership, the entry's switch, the role and the scopes, but not the arguments."""
    requires = entry.requires
    not_held = requires if held is None else held.missing(requires)
    not_in_scope = () if caller.scopes is None else out_of_scope(catalog, caller, requires)
    if trace:
        trace.permissions(held, entry, not_in_scope)

    if held is None:  # one refusal for every name, so that a non-member learns of no entry
        return None if entry.is_open_to_all else refusals.not_a_member(catalog)
    if entry.disabled:
        return refusals.tool_disabled(entry)
    if not_held:
        return refusals.missing_permission(catalog, held.roles, not_held)
    if not_in_scope:
        return refusals.missing_scope(catalog, caller, held.roles, not_in_scope)
    return None


def out_of_scope(catalog: Catalog, caller: Caller, permissions: Iterable[str]) -> list[str]:
    """Returns the permissions that the caller's scopes lack, by their new and their old names."""
    if (scopes := caller.scopes) is None:
        return []
    lacking = [permission for permission in permissions if permission not in scopes]
    if lacking and catalog.renamed:
        former = catalog.former_names
        return [p for p in lacking if p not in former or not caller.has_scope((p, *former[p]))]
    return lacking


def _blocked(
    policy: PolicyView, caller: Caller, member: Member | None, uses: list[Use], trace: Trace | None
) -> _Blocked:
    blocked: _Blocked = []
    for use in uses:
        counts = True
        if use.unread:  # slow to read, and needless once the call is sure to be refused
            counts = not blocked
            if not (counts or trace):
                continue
            use.read()
        obstacle = _obstacle(caller, member, use)
        own_files = (obstacle is None or trace is not None) and _reaches_own_files(policy, use)
        if trace:
            trace.use(use, "own files" if own_files else obstacle)
        # Only someone whose grant covers a path is told that rolegate's own files are there.
        obstacle = obstacle or ("own files" if own_files else None)
        if obstacle and counts:
            blocked.append((use, obstacle))
    return blocked


def _reaches_own_files(policy: PolicyView, use: Use) -> bool:
    if use.type.family != "path" or use.value is None:
        return False
    return policy.protected.is_reached(use.value, shallow=use.depth == "shallow")


def _obstacle(caller: Caller, member: Member | None, use: Use) -> Obstacle | None:
    kind, value = use.kind, use.value
    if value is None:
        return use.flaw
    # The allowlist comes first, so that a key learns nothing of addresses beyond it.
    allowlist = caller.credential.addresses if caller.credential and kind == ADDRESS else None
    if allowlist is not None and allowlist.isdisjoint(patterns_over(value)):
        return "not on the allowlist"
    if member is None:
        return "not granted"
    type_, access, wanted = use.type, use.access, to_grant(value, use.depth)
    if member.may_use(kind, type_, wanted, access):
        if type_.protections is None:
            return None
        shallow = use.depth == "shallow"
        use.protection = member.protection_against(kind, type_, value, access, shallow=shallow)
        return "protected" if use.protection else None
    if wanted != value and member.may_use(kind, type_, value, access):
        return "not granted below"
    if access == WRITE and member.may_use(kind, type_, value, READ):
        return "read only"
    # Only someone whose grant would cover the value is told that it is protected.
    over = type_.protections.over(value) if type_.protections else ()
    if over and member.may_use(kind, replace(type_, protections=None), value, access):
        use.protection = over[-1]
        return "protected"
    return "not granted"


def _use_refusal(
    catalog: Catalog, caller: Caller, member: Member | None, entry: Entry, blocked: _Blocked
) -> Refusal:
    """Returns the refusal for the obstacle whose code comes first."""
    use, obstacle = min(blocked, key=_rank) if len(blocked) > 1 else blocked[0]
    roles = member.roles if member else ()
    if use.value is not None:
        extent = []
        if member and use.kind != ADDRESS and obstacle in ("not granted", "read only"):
            extent = member.extent(use.kind, use.type, use.access, refusals.MOST_NAMED + 1)
        return refusals.not_granted(catalog, caller, roles, entry, use, obstacle, extent)
    if obstacle == "too many" and not use.selected:
        raise Malformed(f'"{use.argument}" is over the limit of {limits.ADDRESSES} addresses')
    if obstacle in ("absent", "unstated"):
        alike = [u for u, o in blocked if o == obstacle and u.selected == use.selected]
        return refusals.required(roles, entry, alike)
    return refusals.invalid(roles, use)


def _rank(blocked: tuple[Use, Obstacle]) -> tuple[bool, int]:
    use, obstacle = blocked
    if use.value is not None:
        return use.kind != ADDRESS, 3
    if obstacle in ("absent", "unstated"):
        return use.selected, 1
    return use.kind != ADDRESS, 0 if obstacle == "too many" and not use.selected else 2


class Trace:
    """Records each test that `decide` makes, with the rules behind it. It decides nothing."""

    def __init__(self, policy: PolicyView, request: Request) -> None:
        self.steps: list[Step] = []
        caller = self._caller = request.caller
        workspace = self._workspace = policy.workspace_for(request.workspace, caller.user)
        asserted = policy.directory.assertable(request.workspace, caller.groups)
        # This is kept even for someone with no role, since their lines may show what was meant.
        self._member = Member(workspace, caller.user, asserted, policy.at)

    def start(self, refusal: Refusal | None, entry: Entry | None) -> None:
        is_suspended = refusal is not None and refusal.code == "suspended"
        if self._caller.credential or self._caller.rejected:
            self.steps.append(Step("credential", refusal is None or is_suspended))
        if is_suspended:
            self.steps.append(Step("suspension", False))
        if refusal is None:
            self.steps.append(Step("catalog", entry is not None and not entry.disabled))

    def membership(self, held: RoleSet | None) -> None:
        member = self._member
        lines, ended = tuple(member.holdings()), tuple(member.holdings(ended=True))
        roles, groups = held.roles if held else (), tuple(sorted(member.groups))
        step = Step("membership", bool(held), lines, roles=roles, groups=groups, expired=ended)
        self.steps.append(step)

    def permissions(self, held: RoleSet | None, entry: Entry, unscoped: Collection[str]) -> None:
        if not entry.is_open_to_all or entry.bindings:
            self.membership(held)
        if held is not None:
            self.steps += [self._permission(held, p) for p in entry.requires]
        if self._caller.scopes is not None:
            self.steps += [Step("scope", p not in unscoped, permission=p) for p in entry.requires]

    def use(self, use: Use, obstacle: Obstacle | None) -> None:
        """Cites the grant that allows the value or, failing that, those that come near."""
        lines: list[AnyGrant] = []
        if use.value is not None:
            wanted = use.value if obstacle else to_grant(use.value, use.depth)
            lines = [*self._member.grants_over(use.kind, use.type, wanted)]
            if obstacle is None:
                enough = (line for line in lines if line.access in (use.access, WRITE))
                user = self._caller.user
                lines = [line for line in enough if use.type.opens(line.pattern, wanted, user)][:1]
        elif obstacle == "absent":
            lines = [line for line in self._member.grants() if line.kind == use.kind]
        about: About = "address" if use.kind == ADDRESS else "object"
        self.steps.append(UseStep(about, not obstacle, tuple(lines), use=use, obstacle=obstacle))

    def _permission(self, held: RoleSet, permission: str) -> Step:
        """Cites a shortest chain of lines from a role that is held to the permission."""
        if not held.has(permission) or (way := held.way_to(permission)) is None:
            return Step("permission", False, (), permission, held.reached())
        chain, (role, granted) = way
        here, own = self._workspace.name, self._workspace.definitions
        lines: tuple[Rule, ...] = (
            *(Inclusion(*link, here if link in own.links else ANY) for link in chain),
            PermissionGrant(role, here if (role, granted) in own.grants else ANY, granted),
        )
        return Step("permission", True, lines, permission, (role,))
