"""Who, and which role, can reach what. Every answer comes from `decide`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from rolegate.decision.compiler import recompile
from rolegate.decision.decide import decide, why_hidden
from rolegate.decision.listing import listing
from rolegate.decision.member import Member
from rolegate.decision.policy import Policy
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry, EntryName, Kind
from rolegate.model.names import ANY
from rolegate.model.objects import ADDRESS, ADDRESS_TYPE
from rolegate.model.request import ObjectAccess, Request
from rolegate.model.rules import Membership
from rolegate.model.selection import Selection

# No user or workspace can have this name, so no rule is about it.
NOBODY = ""


class AllowedMember(NamedTuple):
    user: str
    roles: tuple[str, ...]
    addresses: dict[str, Access]


def entry_names(listed: Mapping[Kind, Iterable[Entry]]) -> list[EntryName]:
    return [EntryName(kind, entry.name) for kind, entries in listed.items() for entry in entries]


def access_to(policy: Policy, member: Member | None, address: str) -> Access | None:
    """The most that a member may do with an address, or with all that a pattern covers."""
    for access in (WRITE, READ):
        if member is not None and member.may_use(ADDRESS, ADDRESS_TYPE, address, access):
            return access
    return None


def who_can(
    policy: Policy, tool: Entry, workspace: str, address: str | None = None
) -> list[AllowedMember]:
    """The members who may call `tool` on `address`, or without one, who have it in their list.

    `address` goes in every bound argument. Where there is none, it must be readable.
    """
    found = []
    for user in sorted(policy.workspaces[workspace].people):
        member, caller = policy.member(user, workspace), Caller(user)
        if member is None or why_hidden(policy, caller, workspace, tool):
            continue
        if address is None:
            needs = {access for _, access in tool.addresses}
            granted = {
                pattern: access
                for pattern, access in sorted(member.granted().get(ADDRESS, {}).items())
                if access in needs or READ in needs
            }
        else:
            arguments = {name: address for name, _ in tool.addresses}
            if not decide(
                policy,
                Request(
                    caller, workspace, tool.name, arguments, [ObjectAccess(ADDRESS, address, READ)]
                ),
            ):
                continue
            granted = {address: access_to(policy, member, address) or READ}
        found.append(AllowedMember(user, member.roles, granted))
    return found


def entries_by_role(policy: Policy, workspace: str = ANY) -> dict[str, frozenset[EntryName]]:
    """What someone who held just one role would see listed, for each role of a workspace."""
    own = [] if workspace == ANY else policy.definitions(workspace)
    roles = sorted({rule.role for rule in (*policy.definitions(ANY), *own)})
    holders = [Membership(role, role, NOBODY) for role in roles]
    moved = (replace(rule, workspace=NOBODY) for rule in own)
    trial = recompile(policy, Selection({NOBODY: None}), [*moved, *holders])
    return {role: frozenset(entry_names(listing(trial, Caller(role), NOBODY))) for role in roles}
