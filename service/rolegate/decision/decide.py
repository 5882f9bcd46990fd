"""The decision. Lists, checks, WhoAmI, explain and diff all rest on `admit` and `decide`."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from rolegate.decision import refusals
from rolegate.decision.policy import Policy
from rolegate.decision.refusals import Refusal
from rolegate.decision.workspace import Listing, Person
from rolegate.model import addresses, limits
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry, Kind
from rolegate.model.errors import Malformed

NO_ARGUMENTS: Mapping[str, object] = MappingProxyType({})


def decide(
    policy: Policy,
    caller: Caller,
    workspace: str,
    name: str,
    arguments: Mapping[str, object] = NO_ARGUMENTS,
    resolved: Sequence[tuple[str, Access]] = (),
    kind: Kind = "tool",
) -> Refusal | None:
    """The first refusal that applies, or None if the call is allowed.

    Raises Malformed for an argument with too many addresses.
    """
    if refusal := credential_refusal(policy, caller, workspace):
        return refusal

    if kind == "tool":
        tool = policy.catalog.tools.get(name)
    elif kind == "prompt":
        tool = policy.catalog.prompts.get(name)
    else:
        tool, arguments = policy.catalog.resource(name) or (None, arguments)
    if tool is None:
        return refusals.unknown_tool(kind, name)

    member = policy.member(caller.user, workspace)
    if refusal := _permission_refusal(policy, caller, member, tool):
        return refusal
    if tool.addresses or resolved:
        return _address_refusal(policy, caller, member, tool, arguments, resolved)
    return None


def admit(policy: Policy, caller: Caller, workspace: str, tool: Entry) -> Refusal | None:
    """`decide` up to the addresses: why a tool is left out of the caller's list, if it is."""
    return credential_refusal(policy, caller, workspace) or _permission_refusal(
        policy, caller, policy.member(caller.user, workspace), tool
    )


def listed(policy: Policy, caller: Caller, workspace: str) -> Listing:
    """All that `admit` lets through."""
    member = policy.member(caller.user, workspace)
    # For a caller whom nothing narrows, the list depends on their roles alone.
    unnarrowed = caller.scopes is None and caller.credential is None and caller.fault is None
    standing = member.standing if member and unnarrowed else None
    if standing is not None and standing.listed is not None:
        return standing.listed
    catalog = policy.catalog
    found = Listing(
        tuple(tool for tool in section.values() if not admit(policy, caller, workspace, tool))
        for section in (catalog.tools, catalog.prompts, catalog.resources)
    )
    if standing is not None:
        standing.listed = found
    return found


def credential_refusal(policy: Policy, caller: Caller, workspace: str) -> Refusal | None:
    if caller.fault is not None:
        invalid = caller.fault == "invalid_token"
        return refusals.INVALID_TOKEN if invalid else refusals.APP_NOT_APPROVED
    if caller.credential is not None and workspace not in caller.credential.workspaces:
        return refusals.workspace_not_allowed(policy.catalog, caller)
    return None


def _permission_refusal(
    policy: Policy, caller: Caller, member: Person | None, tool: Entry
) -> Refusal | None:
    if not tool.requires:
        return None
    if member is None:
        return refusals.not_a_member(policy.catalog)
    standing = member.standing
    for permission in tool.requires:
        if not standing[permission]:
            missing = [p for p in tool.requires if not standing[p]]
            return refusals.missing_permission(policy.catalog, standing.roles, missing)
    scopes = caller.scopes
    if scopes is not None and not scopes.issuperset(tool.requires):
        missing = [p for p in tool.requires if p not in scopes]
        return refusals.missing_scope(policy.catalog, caller, standing.roles, missing)
    return None


def _address_refusal(
    policy: Policy,
    caller: Caller,
    member: Person | None,
    tool: Entry,
    arguments: Mapping[str, object],
    resolved: Sequence[tuple[str, Access]],
) -> Refusal | None:
    allowlist = caller.credential.addresses if caller.credential else None
    if member and allowlist is None and not resolved and member.has_used(tool, arguments):
        return None

    roles = member.standing.roles if member else ()
    absent = []
    written: list[tuple[str | None, object, Access]] = []
    for name, access in tool.addresses:
        value = arguments.get(name)
        if value is None or value == []:
            absent.append(name)
        elif not isinstance(value, list):
            written.append((name, value, access))
        elif len(value) <= limits.ADDRESSES:
            written += [(name, item, access) for item in value]
        else:
            raise Malformed(f'"{name}" is over the limit of {limits.ADDRESSES} addresses')
    if absent:
        return refusals.address_required(roles, tool, absent)
    if resolved:
        written += [(None, text, access) for text, access in resolved]

    wanted = []
    for argument, text, access in written:
        address = addresses.address(text) if isinstance(text, str) else None
        if address is None:
            return refusals.invalid_address(roles, argument, text)
        wanted.append((argument, address, access))

    catalog, enforcers = policy.catalog, policy.enforcers
    for want in wanted:
        _, address, access = want
        # The allowlist comes first, so that a key learns nothing of addresses beyond it.
        if allowlist is not None and not _on(allowlist, address, policy):
            return refusals.address_not_granted(catalog, caller, roles, tool, want, "allowlist")
        if member is None or not member.may_use(address, access, enforcers):
            readable = access == WRITE and member and member.may_use(address, READ, enforcers)
            return refusals.address_not_granted(
                catalog, caller, roles, tool, want, "read only" if readable else "not granted"
            )
    return None


def _on(allowlist: frozenset[str], address: str, policy: Policy) -> bool:
    return any(
        pattern in allowlist and policy.enforcers.covers_memoised(pattern, WRITE, address, WRITE)
        for pattern in addresses.patterns_over(address)
    )
