"""The one way from rules to a Policy, for files, SQL and the command line.

An invalid rule is left out and reported in `Policy.problems`. Whoever read the rules decides what
follows: a folder with an invalid line is refused, and a database serves its other rows.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from rolegate.decision.enforcers import Enforcers
from rolegate.decision.policy import Policy
from rolegate.decision.roles import RoleDefinitionsPool
from rolegate.decision.validation import Validator
from rolegate.decision.workspace import Workspace
from rolegate.model.catalog import Catalog
from rolegate.model.names import ANY
from rolegate.model.problems import RuleProblem
from rolegate.model.rules import Rule


def compile_policy(
    catalog: Catalog, rules: Iterable[Rule], enforcers: Enforcers, revision: str = ""
) -> Policy:
    grouped: defaultdict[str, list[Rule]] = defaultdict(list)
    for rule in rules:
        grouped[rule.workspace].append(rule)
    shared = grouped.pop(ANY, [])
    problems = Validator(catalog, ()).definition_problems(shared)
    pool = RoleDefinitionsPool(_without(shared, problems), enforcers)
    empty = Policy(catalog, revision, {}, {ANY: problems}, enforcers, pool)
    return recompile(empty, grouped, revision)


def recompile(
    policy: Policy, changed: Mapping[str, Collection[Rule]], revision: str = ""
) -> Policy:
    """`policy` with all the rules of some workspaces replaced. The others keep their memos."""
    validator = Validator(policy.catalog, policy.definitions(ANY))
    workspaces, problems = dict(policy.workspaces), dict(policy.problems)
    for name, rules in changed.items():
        found = validator.definition_problems(rules)
        found += validator.unknown_roles(_without(rules, found))
        problems[name] = found
        if valid := _without(rules, found):
            workspaces[name] = Workspace(name, valid, policy.pool.of(valid))
        else:
            workspaces.pop(name, None)

    # Only the report looks across workspaces: such a link stays in the policy, and gives nothing.
    dangling = validator.dangling_links(w.definitions.rules(w.name) for w in workspaces.values())
    problems[ANY] = [p for p in problems.get(ANY, ()) if not p.unknown_role] + dangling
    problems = {name: found for name, found in problems.items() if found}
    return replace(policy, revision=revision, workspaces=workspaces, problems=problems)


def _without(rules: Collection[Rule], problems: Collection[RuleProblem]) -> Collection[Rule]:
    invalid = {problem.rule for problem in problems}
    return [rule for rule in rules if rule not in invalid] if invalid else rules
