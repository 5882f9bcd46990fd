"""The lines that would allow a refused call. Each set is tried before it is offered."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from rolegate.analysis.diff import compare
from rolegate.analysis.who_can import entries_by_role
from rolegate.decision.compiler import recompile
from rolegate.decision.decide import decide, why_hidden
from rolegate.decision.policy import Policy
from rolegate.model.addresses import WRITE
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry, EntryName
from rolegate.model.decision import Decision, Refusal, UseStep
from rolegate.model.request import Request
from rolegate.model.rules import AddressGrant, Membership, PermissionGrant, Rule
from rolegate.model.selection import Selection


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


def remedies(policy: Policy, decision: Decision) -> list[Remedy]:
    """Alternatives for a traced decision, the one that gives away least first."""
    request, entry = decision.request, decision.entry
    if entry is None or decision.allowed:
        return []
    user, workspace = request.caller.user, request.workspace
    place = policy.workspaces.get(workspace)
    # Only this workspace can change, so the trials leave out the others.
    policy = replace(policy, workspaces={workspace: place} if place else {}, problems={})
    found = []
    for roles in _role_lines(policy, request, entry):
        with_roles = decide(_adding(policy, roles), request, traced=True)
        rules = (*roles, *_address_lines(with_roles))
        trial = _adding(policy, rules)
        if not rules or why_hidden(trial, Caller(user), workspace, entry):
            continue
        groups = compare(policy, trial).tools
        gained = {name for change, _ in groups for name in change.gained}
        people = {member.user for _, group in groups for member in group}
        found.append(
            Remedy(
                rules,
                len(gained - {EntryName(request.kind, entry.name)}),
                len(people - {user}),
                decide(trial, request).refusal,
            )
        )
    return sorted(found, key=lambda remedy: (remedy.other_people, remedy.other_entries))


def _adding(policy: Policy, rules: Sequence[Rule]) -> Policy:
    selection = Selection.of(rules)
    return recompile(policy, selection, [*policy.rules_in(selection), *rules])


def _role_lines(policy: Policy, request: Request, entry: Entry) -> Iterator[list[Rule]]:
    user, workspace = request.caller.user, request.workspace
    member = policy.member(user, workspace)
    missing = member.role_set().missing(entry.requires) if member else entry.requires
    if not missing and member is not None:
        yield []
        return
    opened = entries_by_role(policy, workspace)
    able = [role for role in opened if EntryName(request.kind, entry.name) in opened[role]]
    if able:
        yield [Membership(user, min(able, key=lambda role: len(opened[role])), workspace)]
    if member is not None:
        role = member.roles[0]
        yield [PermissionGrant(role, workspace, permission) for permission in missing]
    elif not able:
        # A public tool's address needs a member, and only a permission makes a role.
        missing = missing or tuple(policy.catalog.permissions)[:1]
        taken = {role.casefold() for role in opened}
        role = next(f"Custom{n}" for n in count(1) if f"custom{n}" not in taken)
        yield [
            *(PermissionGrant(role, workspace, p) for p in missing),
            Membership(user, role, workspace),
        ]


def _address_lines(decision: Decision) -> list[Rule]:
    user, workspace = decision.request.caller.user, decision.request.workspace
    lines: dict[str, Rule] = {}
    for step in decision.trace:
        if isinstance(step, UseStep) and step.obstacle in ("read only", "not granted"):
            address, access = str(step.use.value), step.use.access
            # In a file, "#" would start a comment, so only its domain can be granted.
            if not address.startswith("#") and (address not in lines or access == WRITE):
                lines[address] = AddressGrant(user, workspace, address, access)
    return list(lines.values())
