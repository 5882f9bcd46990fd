"""The decision. Checks, lists, WhoAmI, explain and diff all rest on this module."""

from collections.abc import Mapping, Sequence

from rolegate.decision import refusals
from rolegate.decision.policy import Policy
from rolegate.decision.roles import RoleSet
from rolegate.decision.trace import Trace
from rolegate.decision.workspace import Person
from rolegate.model import limits, names
from rolegate.model.addresses import READ, WRITE, patterns_over
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry
from rolegate.model.decision import Decision, Obstacle, Refusal
from rolegate.model.errors import Malformed
from rolegate.model.request import AddressUse, Request, address_uses


def decide(policy: Policy, request: Request, *, traced: bool = False) -> Decision:
    """Raises Malformed for an invalid workspace name, or addresses that are over a limit.

    A trace goes on past the first refusal, so that it shows all that the call lacks.
    """
    if request.workspace not in policy.workspaces:
        names.workspace(request.workspace)
    entry, arguments = policy.catalog.find(request.kind, request.name, request.arguments)
    trace = Trace(policy, request) if traced else None
    refusal = _first_refusal(policy, request, entry, arguments, trace)
    steps = trace.steps if trace else ()
    return Decision(refusal is None, refusal, request, entry, policy.revision, steps)


def _first_refusal(
    policy: Policy,
    request: Request,
    entry: Entry | None,
    arguments: Mapping[str, object],
    trace: Trace | None,
) -> Refusal | None:
    """Goes down the table of refusal codes."""
    caller = request.caller
    refusal = credential_refusal(policy, caller, request.workspace)
    if trace:
        trace.start(refusal, entry)
    if refusal:
        return refusal
    if entry is None:
        return refusals.unknown_tool(request.kind, request.name)

    held = policy.role_set(caller.user, request.workspace)
    refusal = _permission_refusal(policy, caller, held, entry, trace)
    if (refusal and not trace) or not (entry.addresses or request.resolved):
        return refusal

    member = policy.member(caller.user, request.workspace)
    blocked: list[tuple[AddressUse, Obstacle]] = []
    for use in address_uses(entry, arguments, request.resolved):
        counts = True
        if use.unread:  # slow to read, and needless once the call is sure to be refused
            counts = not blocked
            if not (counts or trace):
                continue
            use.read()
        obstacle = _obstacle(policy, caller, member, use)
        if trace:
            trace.address(member, use, obstacle)
        if obstacle and counts:
            blocked.append((use, obstacle))
    if refusal or not blocked:
        return refusal
    return _address_refusal(policy, caller, member.roles if member else (), entry, blocked)


def why_hidden(policy: Policy, caller: Caller, workspace: str, entry: Entry) -> Refusal | None:
    """`decide` up to the addresses: why an entry is left out of the caller's list, if it is."""
    return credential_refusal(policy, caller, workspace) or _permission_refusal(
        policy, caller, policy.role_set(caller.user, workspace), entry, None
    )


def credential_refusal(policy: Policy, caller: Caller, workspace: str) -> Refusal | None:
    if caller.rejected is not None:
        invalid = caller.rejected == "invalid_token"
        return refusals.INVALID_TOKEN if invalid else refusals.APP_NOT_APPROVED
    if caller.credential is not None and workspace not in caller.credential.workspaces:
        return refusals.workspace_not_allowed(policy.catalog, caller)
    return None


def _permission_refusal(
    policy: Policy, caller: Caller, held: RoleSet | None, entry: Entry, trace: Trace | None
) -> Refusal | None:
    requires, scopes = entry.requires, caller.scopes
    not_held = requires if held is None else held.missing(requires)
    not_in_scope = () if scopes is None else _outside(scopes, requires)
    if trace:
        trace.permissions(held, entry, not_held, not_in_scope)

    if held is None:
        return refusals.not_a_member(policy.catalog) if requires else None
    if not_held:
        return refusals.missing_permission(policy.catalog, held.roles, not_held)
    if not_in_scope:
        return refusals.missing_scope(policy.catalog, caller, held.roles, not_in_scope)
    return None


def _outside(scopes: frozenset[str], permissions: Sequence[str]) -> list[str]:
    return [permission for permission in permissions if permission not in scopes]


def _obstacle(
    policy: Policy, caller: Caller, member: Person | None, use: AddressUse
) -> Obstacle | None:
    address = use.address
    if address is None:
        return use.flaw
    # The allowlist comes first, so that a key learns nothing of addresses beyond it.
    allowlist = caller.credential.addresses if caller.credential else None
    if allowlist is not None and allowlist.isdisjoint(patterns_over(address)):
        return "not on the allowlist"
    if member is None:
        return "not granted"
    if member.may_use(address, use.access, policy.enforcers):
        return None
    readable = use.access == WRITE and member.may_use(address, READ, policy.enforcers)
    return "read only" if readable else "not granted"


def _address_refusal(
    policy: Policy,
    caller: Caller,
    roles: tuple[str, ...],
    entry: Entry,
    blocked: list[tuple[AddressUse, Obstacle]],
) -> Refusal:
    for use, obstacle in blocked:
        if obstacle == "too many":
            raise Malformed(f'"{use.argument}" is over the limit of {limits.ADDRESSES} addresses')
    if absent := [str(use.argument) for use, obstacle in blocked if obstacle == "absent"]:
        return refusals.address_required(roles, entry, absent)
    for use, obstacle in blocked:
        if obstacle == "invalid":
            return refusals.invalid_address(roles, use)
    return refusals.address_not_granted(policy.catalog, caller, roles, entry, *blocked[0])
