"""Reads the database's rules into a policy. After a change, it reads only what that touched."""

from collections import ChainMap
from dataclasses import dataclass

import sqlalchemy as sa

from rolegate.decision.compiler import compile_policy, recompile
from rolegate.decision.partial import PartialPolicy
from rolegate.decision.policy import Policy
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.problems import Problem
from rolegate.model.rules import GroupMembership, Rule, line_of, model_of
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.shipped import enforcers
from rolegate.store.sql import revisions, rule_tables
from rolegate.store.sql.probe import State, state_in
from rolegate.store.sql.rule_tables import InvalidRow, separate
from rolegate.store.sql.triggers import require_triggers

_FEW_WORKSPACES = 500


@dataclass(frozen=True, slots=True)
class _Invalid:
    """One workspace's rows that spell a rule which is invalid, as for an unknown role."""

    row_ids: dict[Rule, int]
    problems: list[Problem]


@dataclass(frozen=True, slots=True)
class Loaded:
    state: State
    policy: Policy
    unreadable: list[InvalidRow]
    invalid: dict[str, _Invalid]

    def problems(self) -> list[Problem]:
        found = [problem for _, _, problem in self.unreadable]
        for rows in self.invalid.values():
            found += rows.problems
        return found


@dataclass(frozen=True, slots=True)
class Changes:
    """How the database, in some `state`, differs from a policy that was loaded from it."""

    since: Loaded | None
    state: State
    touched: Selection | None  # None if any rule may differ

    def policy_for(self, wanted: Selection) -> Policy | None:
        """Returns the old policy if no change has affected `wanted`."""
        if self.since is None or self.touched is None or ANY in self.touched:
            return None
        return None if wanted.affected_by(self.touched) else self.since.policy


def changes_since(
    connection: sa.Connection, old: Loaded | None, known: Changes | None = None
) -> Changes:
    """Finds what changed since `old`. It reuses `known`, an earlier answer, if that holds."""
    state = state_in(connection)
    if known is not None and known.state == state:
        return known
    if old is None or old.state.layout != state.layout:
        require_triggers(connection)
        return Changes(old, state, None)
    touched = revisions.touched_since(connection, old.state.revision, old.state.stamp)
    return Changes(old, state, touched)


def load(connection: sa.Connection, old: Loaded | None) -> Loaded:
    changes = changes_since(connection, old)
    state, touched, revision = changes.state, changes.touched, str(changes.state.revision)
    if old is not None and old.state == state:
        return old
    # Each touched workspace takes its own queries, so at some point reading all is quicker.
    if (
        old is None
        or touched is None
        or len(touched) > max(_FEW_WORKSPACES, len(old.policy.workspaces) // 2)
    ):
        catalog = rule_tables.stored_catalog(connection)
        rules, unreadable = separate(rule_tables.read_rows(connection))
        policy = compile_policy(catalog, rules, enforcers(), revision)
        return Loaded(state, policy, unreadable, _locate(connection, policy, rules, None))
    catalog = rule_tables.stored_catalog(connection) if ANY in touched else old.policy.catalog
    rules, unreadable = separate(rule_tables.read_selected(connection, touched))
    unreadable += [row for row in old.unreadable if not touched.has(*row[:2])]
    policy = recompile(old.policy, touched, rules, revision, catalog)
    return Loaded(state, policy, unreadable, _locate(connection, policy, rules, old))


def _locate(
    connection: sa.Connection, policy: Policy, read: dict[Rule, int], old: Loaded | None
) -> dict[str, _Invalid]:
    """Finds the row of each of the policy's problems. `read` has the rows that were just read."""
    invalid = dict(old.invalid) if old else {}
    for workspace, found in policy.problems.items():
        if old and found is old.policy.problems.get(workspace):
            continue
        ids = ChainMap({}, read, invalid[workspace].row_ids if workspace in invalid else {})
        # A rule that nobody touched becomes invalid when its role is deleted.
        unseen = Selection.of(problem.rule for problem in found if problem.rule not in ids)
        ids.update(rule_tables.read_selected_rules(connection, unseen))
        row_ids = {problem.rule: ids[problem.rule] for problem in found}
        problems = [
            p.at(rule_tables.TABLES[model_of(p.rule)], row_ids[p.rule], line_of(p.rule))
            for p in found
        ]
        invalid[workspace] = _Invalid(row_ids, problems)
    return {workspace: invalid[workspace] for workspace in policy.problems}


def excerpt(connection: sa.Connection, known: Changes, wanted: Selection) -> Policy:
    """Reads the rules for `wanted` alone. The caller must wrap the result as partial."""
    changes = changes_since(connection, known.since, known)
    old, touched, revision = changes.since, changes.touched, str(changes.state.revision)
    if old is None or touched is None or ANY in touched:
        return _compile_for(connection, wanted, revision)
    stale = Selection({name: wanted[name] for name in wanted.affected_by(touched)})
    rules = read_with_groups(connection, stale)
    return recompile(old.policy, Selection(dict.fromkeys(stale)), rules, revision)


def read_policy(connection: sa.Connection, wanted: Selection, revision: str = "") -> PartialPolicy:
    """Reads only the rows that bear on the selected users and groups."""
    return PartialPolicy(_compile_for(connection, wanted, revision), wanted)


def _compile_for(connection: sa.Connection, wanted: Selection, revision: str) -> Policy:
    rules = rules_about(connection, wanted)
    return compile_policy(rule_tables.stored_catalog(connection), rules, enforcers(), revision)


read_policy = read_policy


def rules_about(connection: sa.Connection, wanted: Selection) -> dict[Rule, int]:
    """Returns what `read_with_groups` does, and the roles for "*"."""
    return read_with_groups(connection, Selection(wanted | {ANY: {ROLE_LINES}}))


def read_with_groups(connection: sa.Connection, wanted: Selection) -> dict[Rule, int]:
    """Returns the selected rules, and those of the groups that the selected users are in."""
    rules = rule_tables.read_selected_rules(connection, wanted)
    groups = Selection()
    for rule in rules:
        if isinstance(rule, GroupMembership):
            groups.add(rule.workspace, GROUP_PREFIX + rule.group)
    return rules | rule_tables.read_selected_rules(connection, groups)
