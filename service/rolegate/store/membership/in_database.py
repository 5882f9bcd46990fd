"""Finds who has left a workspace, however briefly, by undoing the changes to the stored rules.

Triggers save the old value of each changed row in `rolegate_undo`, whoever changes it, so nothing
is missed while no service runs. A saved row is deleted once its holds have been placed.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import count, groupby
from typing import Any, TypeVar

import sqlalchemy as sa

from rolegate.decision.compiler import compile_policy, recompile
from rolegate.decision.policy import Policy
from rolegate.decision.rights import FOREVER
from rolegate.formats.catalog_file import read_catalog
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Outage
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.problems import InvalidPolicy
from rolegate.model.rules import GroupMembership, Rule, model_of
from rolegate.model.selection import Selection, user_of
from rolegate.store.concurrency import Coalescer
from rolegate.store.credentials import holds
from rolegate.store.credentials.holds import Departure, Findings, Owner, PolicyFor, member_until
from rolegate.store.membership.tracker import MembershipTracker
from rolegate.store.shipped import enforcers
from rolegate.store.source import Logger
from rolegate.store.sql import directory, locks, rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_tables import read_policy, rules_about
from rolegate.store.sql.schema import membership_ends, now, presence, undo

_T = TypeVar("_T")

_PATIENCE = 0.03  # seconds that a look-up waits for all holds, before it looks only for its own
_FEW_WORKSPACES = 200  # each needs its own queries, so beyond this it is quicker to read all
_BELOW_ALL_IDS = -(2**64)
_CELLS = 7  # the last columns of `rolegate_undo`
_UNSEEN = presence.c.in_database.is_(None)

_Row = sa.Row[Any]


class DatabaseTracker(MembershipTracker):
    def __init__(self, database: Database, log: Logger) -> None:
        super().__init__(database, log)
        self._caught_up = Coalescer(self._catch_up)

    def probe(self) -> object:
        """Never asks for a catch-up, since the look-up's own query detects unprocessed changes."""
        return ()

    async def catch_up_for(self, users: Collection[str]) -> None:
        """Waits for a slow catch-up only if one of these users has left.

        A large change or a blocked write then delays nobody else's checks.
        """
        with suppress(Outage, TimeoutError):
            await asyncio.wait_for(self._caught_up(), _PATIENCE)
            return
        own = await self._database.read(partial(_review, users=users), rules=True)
        if own.findings.left:
            await self._caught_up()

    async def catch_up(self) -> None:
        await self._caught_up()

    async def write(self, work: Callable[[sa.Connection, PolicyFor], _T]) -> _T:
        def run(connection: sa.Connection) -> tuple[Mapping[str, int] | None, _T]:
            locks.take(connection, Lock.CREDENTIALS)
            placed = _review(connection).record(connection) if _any_waiting(connection) else None
            return placed, work(connection, partial(read_policy, connection))

        await self._caught_up()  # so that little is left to do under the locks
        # Without this lock, a key could be made just after RemoveMember deleted the others.
        placed, done = await self._database.write(run, Lock.RULES)
        self._report(placed)
        return done

    async def _catch_up(self) -> None:
        while await self._database.read(_any_waiting):
            review = await self._database.read(_review, rules=True)
            if (placed := await self._database.write(review.record)) is not None:
                self._report(placed)
                return


@dataclass(slots=True)
class _Review:
    """The findings of one review, with the rows on which they are based."""

    ids: list[int]  # of the rows of `rolegate_undo`, in order
    due: dict[Owner, datetime]  # the stored ends that had passed
    unseen: set[Owner]  # owners whom only a service on a folder has judged
    findings: Findings = field(default_factory=Findings)

    def record(self, connection: sa.Connection) -> Counter[str] | None:
        """Stores the findings, and returns how many keys and apps each new hold has.

        Returns None, and writes nothing, if another replica has processed any of the same rows.
        """
        seen = undo.c.id <= (self.ids[-1] if self.ids else 0)
        still = connection.scalar(sa.select(sa.func.count()).where(seen))
        if (
            still != len(self.ids)
            or not self.unseen <= _unseen(connection)
            or self.due.items() - holds.stored_ends(connection, now()).items()
        ):
            return None
        connection.execute(undo.delete().where(seen))
        return holds.record(connection, self.findings)


def _any_waiting(connection: sa.Connection) -> bool:
    """Returns whether `_review` has anything to do."""
    due = sa.select(membership_ends).where(membership_ends.c.time <= now()).exists()
    unseen = sa.exists().where(_UNSEEN)
    return bool(connection.scalar(sa.select(sa.select(undo).exists() | due | unseen)))


def _review(connection: sa.Connection, users: Collection[str] | None = None) -> _Review:
    """Finds who has left. With `users` it covers only them, and its result must not be recorded."""
    at, asked = now(), users
    query = sa.select(undo).order_by(undo.c.id)
    if users is not None:
        query = query.where(undo.c.user_id.in_([*users, ""]))
    rows = connection.execute(query).all()
    found = _Review(
        [row.id for row in rows], holds.stored_ends(connection, at), _unseen(connection)
    )
    catalog = rule_tables.stored_catalog(connection)
    steps = _steps(rows, catalog)
    touched = Selection()
    for step in steps:
        for workspace, user in step.times:
            touched.add(workspace, user)
    shared = {name for name, some in touched.items() if "" in (some or ()) and _is_text(name)}
    if users is None and ANY not in shared:
        users = {*(row.user_id for row in rows), *(owner.user for owner in found.due)}
        owners = holds.owners(connection, set(filter(_is_text, users)), shared)
    else:
        owners = holds.owners(connection, users)
    owners = {
        owner
        for owner in owners
        if owner in found.due
        or not shared.isdisjoint((ANY, owner.workspace))
        or touched.has(*owner)
    }
    found.findings.ends = dict.fromkeys(found.due, FOREVER)
    owners |= {owner for owner in found.unseen if asked is None or owner.user in asked}
    if owners:
        _replay(connection, catalog, steps, owners, at, found.findings)
    return found


def _unseen(connection: sa.Connection) -> set[Owner]:
    rows = connection.execute(sa.select(presence).where(_UNSEEN))
    return {Owner(row.workspace, row.user_id) for row in rows}


@dataclass(slots=True)
class _Step:
    """Rows that changed together, so that nobody saw the rules with only some of them changed."""

    edit: int  # shared by steps that may be parts of one SQL statement
    rules: dict[int, Rule | None]  # by row id, what was there before
    catalog: Catalog | None  # as it was before; None if there was no valid one
    # When it last touched a user in a workspace. "" stands for all users, and "*" for everywhere.
    times: dict[tuple[str, str], datetime]


def _steps(rows: Sequence[_Row], present: Catalog) -> list[_Step]:
    """Groups the saved rows into steps, newest first."""
    steps: list[_Step] = []
    catalog: Catalog | None = present
    edit, kind = 0, ""
    for name, together in groupby(reversed(rows), lambda row: str(row.step)):
        edit, kind = edit + (name.split()[0] != kind), name.split()[0]
        step, after, stored_at = _Step(edit, {}, catalog, {}), catalog, None
        for row in together:
            if row.row_id is None:
                catalog, stored_at = _catalog(row.v0), stored_at or row.time
                continue
            step.times.setdefault((row.workspace, row.user_id), row.time)
            step.rules[row.row_id] = rule_tables.rule_in("roles", row[-_CELLS:])
        step.catalog = catalog
        if stored_at and not _same_members(catalog, after):
            step.times.setdefault((ANY, ""), stored_at)
        steps.append(step)
    return steps


def _replay(
    connection: sa.Connection,
    catalog: Catalog,
    steps: list[_Step],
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
    by_subject: defaultdict[tuple[str, str], dict[int, Rule]] = defaultdict(dict)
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
                findings.left[owner] = Departure(step.edit)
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
        holds.stored_ends(connection),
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
    connection: sa.Connection, owners: set[Owner], steps: Iterable[_Step]
) -> dict[int, Rule]:
    """Returns, by row id, the rules on which the owners' memberships depend or once depended."""
    known = directory.read(connection, wanted := holds.selection_of(owners))
    wanted = known.with_groups(wanted)
    for step in steps:
        for rule in step.rules.values():
            if isinstance(rule, GroupMembership) and rule.workspace in wanted:
                wanted.add(rule.workspace, GROUP_PREFIX + rule.group)
    if len(wanted) > _FEW_WORKSPACES:
        rules = rule_tables.read_rules(connection, models=["roles"])
    else:
        rules = rules_about(connection, wanted)
    rows = {number: rule for rule, number in rules.items() if model_of(rule) == "roles"}
    # The directory's groups change only when no step is waiting, so they held during every step.
    return rows | dict(zip(count(_BELOW_ALL_IDS, -1), known.all_links(), strict=False))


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


def _is_text(cell: object) -> bool:
    """Returns False for the bytes and invalid UTF-8 that SQLite can store, but no key can name."""
    return isinstance(cell, str) and cell.encode(errors="replace").decode() == cell
