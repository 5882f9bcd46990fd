"""Undoes the rows of `rolegate_undo` step by step, to find who was at some time no member."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count, groupby
from typing import Any

import sqlalchemy as sa

from rolegate.decision.compiler import compile_policy, recompile
from rolegate.decision.policy import Policy
from rolegate.decision.rights import FOREVER
from rolegate.formats.catalog_file import read_catalog
from rolegate.model.catalog import Catalog
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.problems import InvalidPolicy
from rolegate.model.rules import GroupMembership, Rule
from rolegate.model.selection import Selection, user_of
from rolegate.store.credentials import holds
from rolegate.store.credentials.holds import Departure, Findings, Owner, member_until
from rolegate.store.credentials.secret import digest
from rolegate.store.shipped import enforcers
from rolegate.store.sql import directory, rule_tables
from rolegate.store.sql.rule_tables import rules_about

_FEW_WORKSPACES = 200  # each needs its own queries, so beyond this it is quicker to read all
_BELOW_ALL_IDS = -(2**64)
_CELLS = 7  # the last columns of `rolegate_undo`

_Row = sa.Row[Any]
# A workspace and a row id. SQLite reuses ids, and one workspace can be reviewed before another.
_RowKey = tuple[str, int]


@dataclass(slots=True)
class Step:
    """Rows that changed together, so that nobody saw the rules with only some of them changed."""

    hold: str  # its id, which is shared by steps that may be parts of one SQL statement
    rules: dict[_RowKey, Rule | None]  # what was there before
    catalog: Catalog | None  # as it was before; None if there was no valid one
    # When it last touched a user in a workspace. "" stands for all users, and "*" for everywhere.
    times: dict[tuple[str, str], datetime]


def steps_in(rows: Sequence[_Row], present: Catalog) -> list[Step]:
    """Groups the saved rows into steps, newest first."""
    steps: list[Step] = []
    catalog: Catalog | None = present
    holds_by_id: dict[int, str] = {}
    for kind, same in groupby(rows, lambda row: str(row.step).split()[0]):
        edit = [*same]
        holds_by_id |= dict.fromkeys((row.id for row in edit), _hold_id(kind, edit[0]))
    for _, same in groupby(reversed(rows), lambda row: str(row.step)):
        together = [*same]
        step = Step(holds_by_id[together[0].id], {}, catalog, {})
        after, stored_at = catalog, None
        for row in together:
            if row.row_id is None:
                catalog, stored_at = _catalog(row.v0), stored_at or row.time
                continue
            step.times.setdefault((row.workspace, row.user_id), row.time)
            step.rules[row.workspace, row.row_id] = rule_tables.rule_in("roles", row[-_CELLS:])
        step.catalog = catalog
        if stored_at and not _same_members(catalog, after):
            step.times.setdefault((ANY, ""), stored_at)
        steps.append(step)
    return steps


def _hold_id(kind: str, first: _Row) -> str:
    """Every review gives an edit the same id, since several may each place a part of its hold."""
    edit = kind if kind.isdigit() else first.id  # only a number names a transaction
    return f"hold_{digest(f'{kind} {edit} {first.time:%F}')[:16]}"


def replay(
    connection: sa.Connection,
    catalog: Catalog,
    steps: list[Step],
    owners: set[Owner],
    at: datetime,
    findings: Findings,
) -> None:
    """Undoes the steps one by one, and adds to `findings` everyone who was at some time no member.

    While the rules stay the same, a membership can end but not begin. It is therefore enough to
    judge each version of the rules at the last instant for which it was in force.
    """
    rules = _present_rules(connection, owners, steps)
    policy = compile_policy(catalog, rules.values(), enforcers())
    by_subject: defaultdict[tuple[str, str], dict[_RowKey, Rule]] = defaultdict(dict)
    for number, rule in rules.items():
        by_subject[rule.workspace, user_of(rule)][number] = rule
    findings.lapsed = holds.lapsed(policy, owners, at)
    owners = _judge_present(connection, policy, owners, at, findings)
    within: defaultdict[str, list[Owner]] = defaultdict(list, {ANY: [*owners]})
    for owner in owners:
        within[owner.workspace].append(owner)

    # 1. Judge the owners whom each step touched, then undo it. The earliest departure wins.
    stood_until, readable = dict.fromkeys(owners, at), True
    for step in steps:
        times: dict[Owner, datetime] = {}
        for (workspace, user), time in step.times.items():
            for owner in owners & {Owner(workspace, user)} if user else within[workspace]:
                times[owner] = max(time, times.get(owner, time))
        for owner in times if readable else ():
            if not member_until(policy, owner, stood_until[owner]):
                findings.left[owner] = Departure(step.hold)
        stood_until |= times

        changed = set()
        for number, before in step.rules.items():
            if after := rules.pop(number, None):
                changed.add(subject := (after.workspace, user_of(after)))
                del by_subject[subject][number]
            if before:
                changed.add(subject := (before.workspace, user_of(before)))
                rules[number] = by_subject[subject][number] = before
        selection = Selection()
        for subject in changed:
            selection.add(*subject)
        lines = (rule for subject in changed for rule in by_subject[subject].values())
        policy = recompile(policy, selection, lines, catalog=step.catalog)
        readable = step.catalog is not None

    # 2. Before the first step, a role may have reached its end.
    for owner, time in stood_until.items() if readable else ():
        if owner not in findings.left and not member_until(policy, owner, time):
            findings.left[owner] = Departure(made_before=time)


def _judge_present(
    connection: sa.Connection, policy: Policy, owners: set[Owner], at: datetime, findings: Findings
) -> set[Owner]:
    """Judges the owners by the present rules, and returns those whose past must be judged too.

    The others got their keys under a folder's rules, so earlier stored rules do not concern them.
    """
    stored, seen, own = (
        holds.stored_ends(connection, FOREVER, owners),
        holds.stored_presence(connection, owners),
        set(),
    )
    for owner in owners:
        was, end = seen[owner], member_until(policy, owner, at)
        if was.in_database or not was.folder:
            own.add(owner)
            if end is None:
                findings.left[owner] = Departure()
        elif stored.get(owner, FOREVER) <= at or (end and was.in_database is False):
            findings.left[owner] = Departure()
        elif end and was.missed:
            findings.left[owner] = Departure(made_before=was.missed)
        if end and end != stored.get(owner, FOREVER):
            findings.ends[owner] = end
        if end and not was.in_database:
            findings.seen[owner] = holds.present_in(None)
        elif was.in_database is None:
            findings.seen[owner] = {"in_database": False}
    return own


def _present_rules(
    connection: sa.Connection, owners: set[Owner], steps: Iterable[Step]
) -> dict[_RowKey, Rule]:
    """Returns, by row, the rules on which the owners' memberships depend or once depended."""
    known = directory.read(connection, wanted := holds.selection_of(owners))
    wanted = known.with_groups(wanted)
    for step in steps:
        for rule in step.rules.values():
            if isinstance(rule, GroupMembership) and rule.workspace in wanted:
                wanted.add(rule.workspace, GROUP_PREFIX + rule.group)
    if len(wanted) > _FEW_WORKSPACES:
        rules = rule_tables.read_rules(connection, models=["roles"])
    else:
        rules = rules_about(connection, wanted, ["roles"])
    # The directory's groups change only when no step is waiting, so they held during every step.
    links = zip(known.all_links(), count(_BELOW_ALL_IDS, -1), strict=False)
    return {(rule.workspace, number): rule for rule, number in (*rules.items(), *links)}


def _same_members(one: Catalog | None, other: Catalog | None) -> bool:
    """Returns whether any rules make the same people members under both catalogs.

    Permissions matter, because a role exists only if it has a permission of the catalog.
    """
    if one is None or other is None:
        return False
    return one.groups == other.groups and one.permissions.keys() == other.permissions.keys()


def _catalog(text: object) -> Catalog | None:
    with suppress(InvalidPolicy):
        return read_catalog(text) if isinstance(text, str) else None
    return None
