"""Suggests lines that would allow a refused call, and tests each suggestion first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from itertools import count
from typing import NamedTuple

from rolegate.analysis.access_diff import partial_change, whole_change
from rolegate.analysis.impact import Impact
from rolegate.analysis.subjects import Subject, listed, opens, role_grants, roles_of
from rolegate.analysis.who_can import entries_by_role
from rolegate.decision.compiler import compile_policy, with_edit
from rolegate.decision.decide import decide
from rolegate.decision.policy import Policy
from rolegate.decision.roles import RoleSet
from rolegate.decision.validation import subject_problem
from rolegate.formats.rule_file import RuleFile, write_rule
from rolegate.model.addresses import WRITE
from rolegate.model.catalog import Catalog, Entry, EntryName
from rolegate.model.decision import Decision, Refusal, UseStep
from rolegate.model.depth import to_grant
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.numbers import range_of
from rolegate.model.request import ObjectAccess, Request, Use
from rolegate.model.rules import Grant, Membership, PermissionGrant, Rule, model_of
from rolegate.model.spelling import Speller

_EVERYTHING = (ANY, "/**")
_GRANTABLE = ("read only", "not granted", "not granted below", "protected")
_ASKS = ("confirmation_required", "approval_required")


class Remedy(NamedTuple):
    rules: tuple[Rule, ...]
    other_entries: int  # how many more entries the lines would allow
    other_people: int  # how many other people, and how many groups, would gain by them
    groups: int
    # The refusal that would remain because no line can lift it, such as for a missing scope.
    remaining: Refusal | None
    wide_patterns: list[str]  # wildcards, used where no line can name the exact value
    role_grants: int = 0  # how many grants of objects would come with a role that they give

    @property
    def sufficient(self) -> bool:
        return self.remaining is None


def remedies(policy: Policy, decision: Decision) -> list[Remedy]:
    """Returns alternative fixes for a traced refusal, starting with the one that gives least."""
    request, entry, refusal = decision.request, decision.entry, decision.refusal
    if entry is None or refusal is None or refusal.code in _ASKS:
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
        with_roles = with_edit(policy, set(roles))
        uses = _refused_uses(decide(with_roles, request, traced=True))
        grants = _grant_lines(with_roles, request, uses)
        rules = (*roles, *grants)
        trial = with_edit(policy, set(rules))
        was, now = (_roles(one, request) for one in (policy, trial))
        if not rules or not opens(policy.catalog, now, entry):
            continue
        gained, people, groups = _for_others(whole, request, rules)
        gained |= listed(policy.catalog, now) - listed(policy.catalog, was)
        remaining, wide = decide(trial, request).refusal, _wide_patterns(grants, uses)
        more = len(_new_grants(was, now))
        found.append(Remedy(rules, len(gained - {wanted}), people, groups, remaining, wide, more))
    found.sort(key=lambda way: (way.groups, way.other_people, way.other_entries, way.role_grants))
    return [*found, *(_from_zero(policy.catalog, found[0]) if found else ())]


def _from_zero(catalog: Catalog, way: Remedy) -> Iterator[Remedy]:
    """Yields the remedy with ranges, since a grant of one number is seldom what is wanted."""

    def widened(rule: Rule) -> Rule:
        if isinstance(rule, Grant) and catalog.type_of(rule.kind).family == "number":
            low, high = sorted(("0", rule.pattern), key=Decimal)
            return replace(rule, pattern=range_of(low, high))
        return rule

    if (rules := tuple(map(widened, way.rules))) != way.rules:
        yield way._replace(rules=rules)


def _callers_part(policy: Policy, request: Request, decision: Decision) -> Policy:
    """Returns a policy of only the rules that bear on the call, which is quick to recompile."""
    user, compiled = request.caller.user, policy.workspace(request.workspace)
    member = Subject(user).member(compiled, policy.at, request.caller.groups)
    rules: list[Rule] = [*policy.definitions(ANY), *policy.definitions(compiled.name)]
    for subject in (user, *(GROUP_PREFIX + name for name in member.groups)):
        rules += compiled.holder(subject).holdings(subject, compiled.name)
    for use in (step.use for step in decision.trace if isinstance(step, UseStep)):
        for value in () if use.value is None else (use.value, *_needed(use)):
            rules += member.grants_over(use.kind, use.type, value)
    part = compile_policy(policy.catalog, dict.fromkeys(rules), policy.enforcers)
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
        change = whole_change(catalog, catalog, was, now)
        gained.update(one for one in change.gained if one.kind != "permission")
        return any(change) or (has_groups and any(partial_change(catalog, catalog, was, now)))

    for cohort in impact.cohorts(apart_from=request.caller.user):
        if sum(gains(period.before, period.after) for period in cohort.periods):
            people += 0 if cohort.are_groups else cohort.size
            groups += cohort.size if cohort.are_groups else 0
    return gained, people, groups


def _roles(policy: Policy, request: Request) -> RoleSet | None:
    caller, compiled = request.caller, policy.workspace(request.workspace)
    return roles_of(Subject(caller.user).member(compiled, policy.at, caller.groups))


def _new_grants(was: RoleSet | None, now: RoleSet | None) -> set[ObjectAccess]:
    return set(role_grants(now) if now else ()).difference(role_grants(was) if was else ())


def _role_lines(policy: Policy, request: Request, entry: Entry) -> Iterator[list[Rule]]:
    """Yields alternative sets of lines that give the caller the entry's permissions."""
    user, workspace = request.caller.user, request.workspace
    member = policy.member_for(request.caller, workspace)
    missing = member.role_set().missing(entry.requires) if member else entry.requires
    if not missing and member is not None:
        yield []
        return
    opened = entries_by_role(policy, workspace)
    definitions = policy.workspace(workspace).definitions
    held = {role: definitions.role_set((role,)) for role in opened}
    able = [role for role in opened if opens(policy.catalog, held[role], entry)]
    if able:
        least = min(
            able, key=lambda role: (len(opened[role]), _breadth(policy.catalog, held[role]))
        )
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


def _breadth(catalog: Catalog, held: RoleSet) -> tuple[bool, int, int]:
    """Returns a sort key for how much a role gives beyond its present tools.

    "*" includes every future permission, and any permission may allow an admin task.
    """
    return bool(held.way_to(ANY)), sum(map(held.has, catalog.permissions)), len(role_grants(held))


def _refused_uses(decision: Decision) -> list[Use]:
    steps = (step for step in decision.trace if isinstance(step, UseStep))
    return [step.use for step in steps if step.obstacle in _GRANTABLE]


def _needed(use: Use) -> list[str]:
    """Returns what grants must open: the value, and each protected pattern that it reaches.

    It is empty if no grant can help, since the value spells such a pattern in another way.
    """
    value, protections = str(use.value), use.type.protections
    below = [*protections.within(value, shallow=use.depth == "shallow")] if protections else []
    if not all(is_spelled_alike for _, is_spelled_alike in below):
        return []
    return [to_grant(value, use.depth), *(pattern for pattern, _ in below)]


def _grant_lines(policy: Policy, request: Request, uses: Sequence[Use]) -> list[Grant]:
    """Returns the narrowest grants that a file can hold for each refused value, but never "*"."""
    user, workspace = request.caller.user, request.workspace
    member = policy.member_for(request.caller, workspace)
    lines: dict[tuple[str, str], Grant] = {}
    for use in uses:
        found: list[Grant | None] = []
        for wanted in _needed(use):
            if not (member and member.may_use(use.kind, use.type, wanted, use.access)):
                over = use.type.literal_patterns_opening(wanted)
                if use.type.family == "number":
                    over = [range_of(wanted, wanted)]
                patterns = (pattern for pattern in over if pattern not in _EVERYTHING)
                grants = (Grant(user, workspace, use.kind, p, use.access) for p in patterns)
                found.append(next((g for g in grants if _reads_back(policy.catalog, g)), None))
        for grant in filter(None, found if all(found) else ()):
            if (use.kind, grant.pattern) not in lines or use.access == WRITE:
                lines[use.kind, grant.pattern] = grant
    return list(lines.values())


def _wide_patterns(grants: Sequence[Grant], uses: Sequence[Use]) -> list[str]:
    needed = {pattern for use in uses for pattern in _needed(use) if pattern != use.value}
    return [one.pattern for one in grants if ANY in one.pattern and one.pattern not in needed]


def _reads_back(catalog: Catalog, grant: Grant) -> bool:
    """Returns whether the grant is valid, and is the same after being written and read again."""
    _, rules = RuleFile(model_of(grant)).edited(write_rule(grant), catalog)
    valid = rules == [grant] and subject_problem(grant, catalog, Speller()) is None
    return valid and grant.pattern.isprintable()  # or it would be shown with escapes
