"""Compiles rules into a Policy, whether they come from files or from the database.

An invalid rule is left out and reported in `Policy.problems`. The caller decides what follows: a
folder with an invalid line is refused, while a database serves its other rows.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from rolegate.decision.enforcers import Enforcers
from rolegate.decision.policy import Policy
from rolegate.decision.roles import RoleDefinitionsPool
from rolegate.decision.validation import Validator
from rolegate.decision.workspace import Workspace
from rolegate.model.catalog import Catalog
from rolegate.model.names import ANY
from rolegate.model.problems import RuleProblem
from rolegate.model.rules import Definition, Inclusion, Rule
from rolegate.model.selection import ROLE_LINES, Selection, user_of

_T = TypeVar("_T")


def compile_policy(
    catalog: Catalog, rules: Iterable[Rule], enforcers: Enforcers, revision: str = ""
) -> Policy:
    empty = Policy(catalog, revision, {}, {}, enforcers, RoleDefinitionsPool((), enforcers))
    grouped = _by_workspace(rules)
    return _compile(empty, Selection(dict.fromkeys(grouped)), grouped, catalog, revision)


def recompile(
    policy: Policy,
    selection: Selection,
    rules: Iterable[Rule],
    revision: str = "",
    catalog: Catalog | None = None,
) -> Policy:
    """Returns the policy with the rules in `selection` replaced by `rules`.

    The result equals what `compile_policy` would give. But the cost is in proportion to the
    selection, and everything else keeps its cached verdicts.
    """
    if catalog is None or catalog.reads_rules_as(policy.catalog):
        grouped = _by_workspace(rules)
        return _compile(policy, selection, grouped, catalog or policy.catalog, revision)
    had = chain(policy.rules_in(policy.everything()), _rules_of(policy.all_problems()))
    kept = (rule for rule in had if not selection.holds(rule))
    compiled = compile_policy(catalog, chain(kept, rules), policy.enforcers, revision)
    return replace(compiled, at=policy.at, protected=policy.protected, directory=policy.directory)


def with_edit(policy: Policy, added: Set[Rule], removed: Set[Rule] = frozenset()) -> Policy:
    """Returns the policy with some rules added and removed."""
    selection = Selection.of(chain(added, removed))
    invalid = (p.rule for name in selection for p in policy.problems.get(name, ()))
    had = chain(policy.rules_in(selection), filter(selection.holds, invalid))
    return recompile(policy, selection, chain((r for r in had if r not in removed), added))


def _by_workspace(rules: Iterable[Rule]) -> defaultdict[str, list[Rule]]:
    grouped: defaultdict[str, list[Rule]] = defaultdict(list)
    for rule in rules:
        grouped[rule.workspace].append(rule)
    return grouped


def _compile(
    old: Policy,
    selection: Selection,
    rules: defaultdict[str, list[Rule]],
    catalog: Catalog,
    revision: str,
) -> Policy:
    workspaces, problems, pool = dict(old.workspaces), dict(old.problems), old.pool
    broken = [problem for problem in problems.get(ANY, ()) if not _is_dangling_link(problem)]
    # Every workspace depends on the shared roles and on the catalog's permissions.
    common = selection.has_role_lines(ANY) or catalog.permissions != old.catalog.permissions
    if common:
        shared = list(dict.fromkeys(rules[ANY]))
        if not selection.has_role_lines(ANY):
            shared = [*old.definitions(ANY), *_rules_of(broken)]
        alone = Validator(catalog, None)
        broken = alone.definition_problems(shared)
        broken += alone.role_grant_problems(_without(shared, broken))
        pool = RoleDefinitionsPool(_without(shared, broken), old.enforcers)
        pool = old.pool if pool.shared.same_as(old.shared) else pool
    validator = Validator(catalog, pool.shared)
    before = Validator(old.catalog, old.shared) if common else None

    for name in dict.fromkeys([*workspaces, *problems, *selection]) if common else selection:
        if name == ANY:
            continue
        users = selection.get(name, set())
        workspace, invalid = workspaces.get(name), problems.get(name, ())
        if users is None or workspace is None:
            workspace = Workspace(name, pool.of(()), {})
        if users is None:
            users, invalid = {ROLE_LINES}, ()
        # A change to those leaves most workspaces valid, and they need no second look.
        doubted = before is not None and (
            bool(invalid) or not validator.accepts_as(before, workspace)
        )
        workspace, found = _patch(
            workspace, invalid, users, rules.get(name, []), validator, pool, doubted
        )
        _put(workspaces, name, workspace if workspace.rule_count or workspace.link_count else None)
        _put(problems, name, found or None)

    if common or any(map(selection.has_role_lines, selection)):
        # Only this report looks across workspaces. A dangling link stays, and gives nothing.
        dangling = validator.dangling_links(each.definitions for each in workspaces.values())
        _put(problems, ANY, broken + dangling or None)
    return replace(
        old, catalog=catalog, revision=revision, workspaces=workspaces, problems=problems, pool=pool
    )


def _patch(
    workspace: Workspace,
    invalid: Sequence[RuleProblem],
    users: Collection[str],
    rules: list[Rule],
    validator: Validator,
    pool: RoleDefinitionsPool,
    doubted: bool,
) -> tuple[Workspace, list[RuleProblem]]:
    """Replaces the rules of `users`. With `doubted`, it validates the other rules again too."""
    rules = list(dict.fromkeys(rules))
    found = [problem for problem in invalid if user_of(problem.rule) not in users]
    definitions = pool.like(workspace.definitions)
    if doubted or ROLE_LINES in users:
        if ROLE_LINES not in users:
            rules += workspace.definitions.rules(workspace.name)
        rules += _rules_of(found)
        lines = [rule for rule in rules if isinstance(rule, Definition)]
        found = validator.definition_problems(lines)
        found += validator.unknown_links(_without(lines, found))
        found += validator.role_grant_problems(_without(lines, found))
        definitions = pool.of(_without(lines, found))
        rules = [rule for rule in rules if not isinstance(rule, Definition)]
        roles = validator.roles_beside(definitions)
        # A role that came or went makes other people's lines valid or invalid.
        others = set(map(user_of, rules))
        others.update(
            user for user, named in workspace.roles_named() if not roles.issuperset(named)
        )
        rules += workspace.rules_of(others.difference(users))
        users = others.union(users) if workspace.subject_rule_count else ()
    if rules:
        wrong = validator.subject_problems(rules, validator.roles_beside(definitions))
        rules, found = _without(rules, wrong), found + wrong
    return workspace.changed(definitions, users, rules, validator.catalog.groups), found


def _is_dangling_link(problem: RuleProblem) -> bool:
    return isinstance(problem.rule, Inclusion) and bool(problem.unknown_role)


def _put(mapping: dict[str, _T], name: str, value: _T | None) -> None:
    if value is None:
        mapping.pop(name, None)
    else:
        mapping[name] = value


def _rules_of(problems: Iterable[RuleProblem]) -> list[Rule]:
    return list(dict.fromkeys(problem.rule for problem in problems))


def _without(rules: Sequence[Rule], problems: Collection[RuleProblem]) -> list[Rule]:
    invalid = {problem.rule for problem in problems}
    return [rule for rule in rules if rule not in invalid] if invalid else list(rules)
