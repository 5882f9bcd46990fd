"""Suggests lines that would allow a refused call, and tests each suggestion first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from itertools import count
from typing import NamedTuple

from rolegate.analysis.access_diff import partial_change, tool_change
from rolegate.analysis.impact import Impact
from rolegate.analysis.subjects import Subject, listed, roles_of
from rolegate.analysis.who_can import entries_by_role
from rolegate.decision.compiler import compile_policy, with_edit
from rolegate.decision.decide import decide
from rolegate.decision.holders import key_of
from rolegate.decision.policy import Policy
from rolegate.decision.roles import RoleSet
from rolegate.decision.validation import subject_problem
from rolegate.formats.rule_file import RuleFile, write_rule
from rolegate.model.addresses import WRITE
from rolegate.model.catalog import Catalog, Entry, EntryName
from rolegate.model.decision import Decision, Refusal, UseStep
from rolegate.model.depth import to_grant
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.request import Request
from rolegate.model.rules import Grant, Membership, PermissionGrant, Rule, model_of
from rolegate.model.spelling import Speller

_EVERYTHING = (ANY, "/**")
_GRANTABLE = ("read only", "not granted", "not granted below")


class Remedy(NamedTuple):
    rules: tuple[Rule, ...]
    other_entries: int  # how many more entries the lines would allow
    other_people: int  # how many other people, and how many groups, would gain by them
    groups: int
    # The refusal that would remain because no line can lift it, such as for a missing scope.
    remaining: Refusal | None
    wide_patterns: list[str]  # wildcards, used where no line can name the exact value

    @property
    def sufficient(self) -> bool:
        return self.remaining is None


def remedies(policy: Policy, decision: Decision) -> list[Remedy]:
    """Returns alternative fixes for a traced refusal, starting with the one that gives least."""
    request, entry, refusal = decision.request, decision.entry, decision.refusal
    if entry is None or refusal is None or refusal.code == "confirmation_required":
        return []
    if policy.suspension(request.workspace, request.caller.user):
        return []
    asserted = tuple(policy.directory.assertable(request.workspace, request.caller.groups))
    request = replace(request, caller=replace(request.caller, groups=asserted))
    wanted = EntryName(request.kind, entry.name)
    whole = replace(policy, at=policy.at or datetime.now(UTC))
    policy = _callers_part(whole, request, decision)
    found = []
    for roles in _role_lines(policy, request, entry):
        with_roles = decide(with_edit(policy, set(roles)), request, traced=True)
        rules = (*roles, *_grant_lines(policy.catalog, with_roles))
        trial = with_edit(policy, set(rules))
        if not rules or wanted not in (after := _listed(trial, request)):
            continue
        gained, people, groups = _for_others(whole, request, rules)
        gained |= after - _listed(policy, request)
        remaining = decide(trial, request).refusal
        wide = _wide_patterns(rules, with_roles)
        found.append(Remedy(rules, len(gained - {wanted}), people, groups, remaining, wide))
    return sorted(found, key=lambda way: (way.groups, way.other_people, way.other_entries))


def _callers_part(policy: Policy, request: Request, decision: Decision) -> Policy:
    """Returns a policy of only the rules that bear on the call, which is quick to recompile."""
    user, compiled = request.caller.user, policy.workspace(request.workspace)
    groups = Subject(user).member(compiled, policy.at, request.caller.groups).groups
    rules: list[Rule] = [*policy.definitions(ANY), *policy.definitions(compiled.name)]
    uses = (step.use for step in decision.trace if isinstance(step, UseStep))
    keys = {
        key_of(use.kind, pattern)
        for use in uses
        if use.value is not None
        for value in (use.value, to_grant(use.value, use.depth))
        for pattern in use.type.patterns_over(value)
    }
    for subject in (user, *(GROUP_PREFIX + name for name in groups)):
        holder = compiled.holder(subject)
        near = replace(holder, granted={k: holder.granted[k] for k in holder.granted.keys() & keys})
        rules += (*near.holdings(subject, compiled.name), *near.grants(subject, compiled.name))
    part = compile_policy(policy.catalog, rules, policy.enforcers)
    return replace(part, at=policy.at, protected=policy.protected)


def _for_others(
    policy: Policy, request: Request, rules: Sequence[Rule]
) -> tuple[set[EntryName], int, int]:
    """Returns the entries that others would gain, and how many people and groups would gain."""
    catalog, impact = policy.catalog, Impact(policy, request.workspace, rules, ())
    has_groups = bool(policy.workspace(request.workspace).groups.by_name)
    gained: set[EntryName] = set()
    people = groups = 0

    @cache
    def gains(was: RoleSet | None, now: RoleSet | None) -> bool:
        gained.update((change := tool_change(catalog, catalog, was, now)).gained)
        return any(change) or (has_groups and any(partial_change(catalog, catalog, was, now)))

    for cohort in impact.cohorts(apart_from=request.caller.user):
        if sum(gains(period.before, period.after) for period in cohort.periods):
            people += 0 if cohort.are_groups else cohort.size
            groups += cohort.size if cohort.are_groups else 0
    return gained, people, groups


def _listed(policy: Policy, request: Request) -> frozenset[EntryName]:
    caller, compiled = request.caller, policy.workspace(request.workspace)
    member = Subject(caller.user).member(compiled, policy.at, caller.groups)
    return listed(policy.catalog, roles_of(member))


def _role_lines(policy: Policy, request: Request, entry: Entry) -> Iterator[list[Rule]]:
    """Yields alternative sets of lines that give the caller the entry's permissions."""
    user, workspace = request.caller.user, request.workspace
    member = policy.member_for(request.caller, workspace)
    missing = member.role_set().missing(entry.requires) if member else entry.requires
    if not missing and member is not None:
        yield []
        return
    opened = entries_by_role(policy, workspace)
    able = [role for role in opened if EntryName(request.kind, entry.name) in opened[role]]
    if able:
        least = min(able, key=lambda role: (len(opened[role]), _breadth(policy, workspace, role)))
        yield [Membership(user, least, workspace)]
    if member is not None:
        role = member.roles[0]
        yield [PermissionGrant(role, workspace, permission) for permission in missing]
    elif not able:
        # Even a public tool's grants count only for members, and a role needs some permission.
        missing = missing or tuple(policy.catalog.permissions)[:1]
        taken = {role.casefold() for role in opened}
        role = next(f"Custom{n}" for n in count(1) if f"custom{n}" not in taken)
        definition = (PermissionGrant(role, workspace, permission) for permission in missing)
        yield [*definition, Membership(user, role, workspace)]


def _breadth(policy: Policy, workspace: str, role: str) -> tuple[bool, int]:
    """Returns a sort key for how much a role gives beyond its present tools.

    "*" includes every future permission, and any permission may allow an admin task.
    """
    held = policy.workspace(workspace).definitions.role_set((role,))
    return bool(held.way_to(ANY)), sum(map(held.has, policy.catalog.permissions))


def _grant_lines(catalog: Catalog, decision: Decision) -> list[Rule]:
    """Returns the narrowest grant that a file can hold for each refused value, but never "*"."""
    user, workspace = decision.request.caller.user, decision.request.workspace
    lines: dict[tuple[str, str], Rule] = {}
    for step in decision.trace:
        if isinstance(step, UseStep) and step.obstacle in _GRANTABLE:
            use = step.use
            over = use.type.patterns_over(to_grant(str(use.value), use.depth))
            patterns = (pattern for pattern in over if pattern not in _EVERYTHING)
            grants = (Grant(user, workspace, use.kind, p, use.access) for p in patterns)
            grant = next((grant for grant in grants if _reads_back(catalog, grant)), None)
            if grant and ((use.kind, grant.pattern) not in lines or use.access == WRITE):
                lines[use.kind, grant.pattern] = grant
    return list(lines.values())


def _wide_patterns(rules: Sequence[Rule], decision: Decision) -> list[str]:
    uses = (step.use for step in decision.trace if isinstance(step, UseStep))
    needed = {to_grant(str(use.value), use.depth) for use in uses if use.depth == "deep"}
    patterns = (rule.pattern for rule in rules if isinstance(rule, Grant))
    return [pattern for pattern in patterns if ANY in pattern and pattern not in needed]


def _reads_back(catalog: Catalog, grant: Grant) -> bool:
    """Returns whether the grant is valid, and is the same after being written and read again."""
    _, rules = RuleFile(model_of(grant)).edited(write_rule(grant), catalog)
    valid = rules == [grant] and subject_problem(grant, catalog, Speller()) is None
    return valid and grant.pattern.isprintable()  # or it would be shown with escapes
