"""The lines that would allow a refused call. Each set is tried before it is offered."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from rolegate.analysis.diff import compare
from rolegate.analysis.explain import Call
from rolegate.analysis.who_can import role_reach
from rolegate.decision.decide import admit
from rolegate.decision.policy import Policy
from rolegate.decision.refusals import Refusal
from rolegate.model import addresses
from rolegate.model.addresses import WRITE
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry, EntryName
from rolegate.model.rules import AddressGrant, Membership, PermissionGrant, Rule


class Remedy(NamedTuple):
    rules: tuple[Rule, ...]
    # What else the lines would do.
    other_entries: int
    other_people: int
    # What no line can give, and the call would still lack: a scope or a valid argument.
    remaining: Refusal | None

    @property
    def sufficient(self) -> bool:
        return self.remaining is None


def remedies(policy: Policy, call: Call) -> list[Remedy]:
    """Alternatives, the one that gives away least first."""
    tool, _ = call.target(policy)
    if tool is None or call.refusal(policy) is None:
        return []
    place = policy.workspaces.get(call.workspace)
    # Only this workspace can change, so the trials leave out the others.
    policy = replace(policy, workspaces={call.workspace: place} if place else {})
    found = []
    for roles in _role_lines(policy, call, tool):
        rules = (*roles, *_address_lines(_adding(policy, call, roles), call))
        trial = _adding(policy, call, rules)
        if not rules or admit(trial, Caller(call.caller.user), call.workspace, tool):
            continue
        groups = compare(policy, trial).tools
        gained = {entry for change, _ in groups for entry in change.gained}
        people = {who.user for _, group in groups for who in group}
        found.append(
            Remedy(
                rules,
                len(gained - {EntryName(call.kind, tool.name)}),
                len(people - {call.caller.user}),
                call.refusal(trial),
            )
        )
    return sorted(found, key=lambda remedy: (remedy.other_people, remedy.other_entries))


def _adding(policy: Policy, call: Call, rules: Sequence[Rule]) -> Policy:
    place = policy.workspaces.get(call.workspace)
    return policy.replacing([(call.workspace, [*(place.rules() if place else ()), *rules])], "")


def _role_lines(policy: Policy, call: Call, tool: Entry) -> Iterator[list[Rule]]:
    user, workspace = call.caller.user, call.workspace
    member = policy.member(user, workspace)
    missing = [p for p in tool.requires if member is None or not member.standing[p]]
    if not missing and member is not None:
        yield []
        return
    reach = role_reach(policy, workspace)
    able = [role for role in reach if EntryName(call.kind, tool.name) in reach[role]]
    if able:
        yield [Membership(user, min(able, key=lambda role: len(reach[role])), workspace)]
    if member is not None:
        role = member.standing.roles[0]
        yield [PermissionGrant(role, workspace, permission) for permission in missing]
    elif not able:
        # A public tool's address needs a member, and only a permission makes a role.
        missing = missing or list(policy.catalog.permissions)[:1]
        taken = {role.casefold() for role in reach}
        role = next(f"Custom{n}" for n in count(1) if f"custom{n}" not in taken)
        yield [
            *(PermissionGrant(role, workspace, p) for p in missing),
            Membership(user, role, workspace),
        ]


def _address_lines(policy: Policy, call: Call) -> list[Rule]:
    tool, arguments = call.target(policy)
    member = policy.member(call.caller.user, call.workspace)
    lines: dict[str, Rule] = {}
    for argument, access in tool.addresses if tool else ():
        value = arguments.get(argument)
        for text in value if isinstance(value, list) else [value]:
            address = addresses.address(text) if isinstance(text, str) else None
            if not address or not member or member.may_use(address, access, policy.enforcers):
                continue
            # In a file, "#" would start a comment, so only its domain can be granted.
            if not address.startswith("#") and (address not in lines or access == WRITE):
                lines[address] = AddressGrant(call.caller.user, call.workspace, address, access)
    return list(lines.values())
