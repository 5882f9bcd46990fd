"""Finds who has left a workspace, however briefly, by undoing the changes to the stored rules.

Triggers save the old value of each changed row in `rolegate_undo`, whoever changes it, so nothing
is missed while no service runs. A saved row is deleted once its holds have been placed.

One review usually covers every workspace. While a large one is under way, a workspace that needs
its holds is reviewed by itself, so that no customer waits for another's.
"""

import secrets
from asyncio import Future
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import sqlalchemy as sa

from rolegate.decision.partial import PolicyView
from rolegate.decision.rights import FOREVER
from rolegate.model.errors import Outage
from rolegate.model.names import ANY
from rolegate.model.selection import Selection
from rolegate.store.concurrency import Coalescer, SlowLoad
from rolegate.store.credentials import holds
from rolegate.store.credentials.holds import Findings, Owner, PolicyFor
from rolegate.store.membership.tracker import MembershipTracker
from rolegate.store.membership.undo_log import replay, steps_in
from rolegate.store.source import Logger
from rolegate.store.sql import locks, revisions, rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_tables import read_roles
from rolegate.store.sql.schema import chunks, in_bulk, membership_ends, now, presence, undo

_T = TypeVar("_T")

_MOST_NAMED = 2000  # people; a change to more of them gets their whole workspace reviewed
_NO_ROW = -(2**63)
_UNSEEN = presence.c.in_database.is_(None)


class _Behind(Exception):
    """Rolls back a write, since holds may be outstanding in the workspaces that are its `args`."""


class DatabaseTracker(MembershipTracker):
    def __init__(self, database: Database, log: Logger) -> None:
        super().__init__(database, log)
        self._everywhere = SlowLoad(partial(self._catch_up, None))
        self._alone: WeakValueDictionary[str, Coalescer[bool]] = WeakValueDictionary()

    def probe(self) -> object:
        """Never asks for a catch-up, since the look-up's own query detects unprocessed changes."""
        return ()

    async def catch_up_for(self, users: Collection[str]) -> None:
        """Waits for a slow catch-up only if one of these users has left.

        A large change or a blocked write then delays nobody else's checks.
        """

        def look(connection: sa.Connection) -> tuple[set[str], set[str]]:
            own = {owner.workspace for owner in holds.owners(connection, users)}
            if not _waiting(connection, own):
                return set(), set()
            left = {owner.workspace for owner in _review(connection, own, users).findings.left}
            return left, own if _is_little(connection, own) else set()

        with suppress(Outage):
            if await self._everywhere.if_quick():
                return
        left, little = await self._database.read(look, rules=True)
        for workspace in little:  # in the background, so that later look-ups need not come here
            self._within(workspace).cancel()
        for workspace in left:
            await self._within(workspace)

    async def catch_up(self, workspaces: Collection[str] | None = None) -> None:
        if workspaces is None:
            await self._everywhere()
        elif not await self._everywhere.if_quick():
            for workspace in workspaces:
                await self._within(workspace)

    async def write(self, work: Callable[[sa.Connection, PolicyFor], _T]) -> _T:
        behind: set[str] = set()  # where an earlier attempt found something waiting

        def run(connection: sa.Connection) -> tuple[Counter[str], _T]:
            locks.take(connection, Lock.CREDENTIALS)
            placed, clear = Counter[str](), set(behind)
            if _waiting(connection, behind):  # they have changed again since the catch-up
                if not _is_little(connection, behind):
                    raise _Behind
                review = _review(connection, behind)
                for owners in review.steps:
                    placed += review.record(connection, owners)
                review.finish(connection)

            def policy_for(selection: Selection) -> PolicyView:
                if _waiting(connection, unchecked := selection.keys() - clear):
                    raise _Behind(*unchecked)
                clear.update(unchecked)
                return read_roles(connection, selection)

            return placed, work(connection, policy_for)

        while True:
            try:
                # Without this lock, a key could be made just after RemoveMember deleted the others.
                placed, done = await self._database.write(run, Lock.RULES)
            except _Behind as error:
                behind.update(error.args)
                await self.catch_up(behind)
            else:
                self._report(placed)
                return done

    def _within(self, workspace: str) -> Future[bool]:
        return self._alone.setdefault(workspace, Coalescer(partial(self._catch_up, [workspace])))()

    async def _catch_up(self, workspaces: Collection[str] | None) -> bool:
        """Returns True, which `if_quick` tells from None."""

        def read(connection: sa.Connection) -> _Review | None:
            if workspaces and _waiting(connection, [ANY]):
                return None  # a change for every workspace is reviewed for all of them at once
            return _review(connection, workspaces)

        while await self._database.read(partial(_waiting, workspaces=workspaces)):
            if (review := await self._database.read(read, rules=True)) is None:
                return await self._everywhere()
            placed = Counter[str]()
            try:
                async for owners in holds.paced(review.steps):
                    placed += await self._database.write(partial(review.record, owners=owners))
                await self._database.write(review.finish)
            finally:
                self._report(placed)
            if not review.overtaken:
                break
        return True


def review_later(connection: sa.Connection, workspace: str, users: Collection[str]) -> None:
    """Makes the tracker judge these people, as it would after a change to their rules.

    Until it has, a look-up of their keys judges them itself. Call it in `DatabaseTracker.write`,
    after asking for the workspace's policy, and change their groups in the same transaction.
    """
    step, revision = str(secrets.randbits(63)), revisions.newest(connection)
    insert = undo.insert().values(
        step=step, workspace=workspace, time=now(), revision=revision, row_id=_NO_ROW
    )
    named = users if len(users) <= _MOST_NAMED else [""]
    connection.execute(in_bulk(insert), [{"user_id": user} for user in named])


@dataclass(slots=True)
class _Review:
    """The findings of one review, with the rows on which they are based.

    It is stored by `record` for each of its steps, and then by `finish`. The saved rows stay until
    then, so look-ups stay wary, and a review that is interrupted is made again.
    """

    ids: dict[str, list[int]]  # of the rows of `rolegate_undo`, by workspace and in order
    due: dict[Owner, datetime]  # the stored ends that had passed
    unseen: set[Owner]  # owners whom only a service on a folder has judged
    findings: Findings = field(default_factory=Findings)
    steps: list[list[Owner]] = field(default_factory=list)
    overtaken: set[str] = field(default_factory=set)  # workspaces that another review dealt with

    def record(self, connection: sa.Connection, owners: Collection[Owner]) -> Counter[str]:
        """Stores what it found about some owners, and returns the size of each new hold."""
        self._verify(connection, {ANY, *(owner.workspace for owner in owners)})
        ends = holds.stored_ends(connection, FOREVER, owners)
        seen = holds.stored_presence(connection, self.unseen.intersection(owners))
        for owner in owners:
            is_seen = owner in self.unseen and seen[owner].in_database is not None
            if is_seen or self.due.get(owner) not in (None, ends.get(owner)):
                self.overtaken.add(owner.workspace)
        part = self.findings.about([one for one in owners if self._counts(one.workspace)])
        # A later review may have stored a newer end already, which this one must not replace.
        later = self._changed_since(connection, part.ends)
        for owner in [*part.ends]:
            if later.has(*owner) or later.has(owner.workspace, "") or ANY in later:
                del part.ends[owner]
        return holds.record(connection, part)

    def finish(self, connection: sa.Connection) -> None:
        """Sightings come last, since they change how another review would judge the saved rows."""
        self._verify(connection, None)
        if self.unseen:
            self.overtaken |= {one.workspace for one in self.unseen - _unseen(connection, None)}
        ids = [id_ for name, own in self.ids.items() if self._counts(name) for id_ in own]
        for some in chunks(ids):
            connection.execute(undo.delete().where(undo.c.id.in_(some)))
        seen = {o: new for o, new in self.findings.seen.items() if self._counts(o.workspace)}
        holds.record(connection, Findings(seen=seen))

    @property
    def _last_id(self) -> int:
        return max((own[-1] for own in self.ids.values()), default=0)

    def _changed_since(self, connection: sa.Connection, owners: Collection[Owner]) -> Selection:
        """Returns whom the saved rows that this review has not seen are about, among others."""
        query = sa.select(undo.c.workspace, undo.c.user_id).where(
            undo.c.id > self._last_id,
            _among(undo, {owner.workspace for owner in owners}),
            undo.c.user_id.in_({"", *(owner.user for owner in owners)}),
        )
        changed = Selection()
        for workspace, user in connection.execute(query) if owners else ():
            changed.add(workspace, user)
        return changed

    def _verify(self, connection: sa.Connection, workspaces: set[str] | None) -> None:
        """Notes those of the workspaces, or of all, whose rows another review has processed."""
        query = sa.select(undo.c.workspace, sa.func.count()).where(undo.c.id <= self._last_id)
        query = query.where(_among(undo, workspaces)).group_by(undo.c.workspace)
        still = {row.workspace: row[1] for row in connection.execute(query)}
        for name in self.ids.keys() & (workspaces or self.ids):
            if still.get(name) != len(self.ids[name]):
                self.overtaken.add(name)

    def _counts(self, workspace: str) -> bool:
        """A change for every workspace ties all the rows together, so they count only together."""
        return not self.overtaken if ANY in self.ids else workspace not in self.overtaken


def _among(table: sa.Table, workspaces: Collection[str] | None) -> sa.ColumnElement[bool]:
    """The `+ ""` makes the planner use a table's index of the few rows that wait."""
    column = table.c.workspace if table is undo else table.c.workspace + ""
    return sa.true() if workspaces is None else column.in_([*workspaces, ANY])


def _backlog(workspaces: Collection[str] | None) -> list[sa.Select[Any]]:
    """Returns queries for the workspace and the user of each row that awaits a review."""
    due = membership_ends.c.time <= now()
    return [
        sa.select(table.c.workspace, table.c.user_id).where(_among(table, workspaces), waits)
        for table, waits in ((undo, sa.true()), (membership_ends, due), (presence, _UNSEEN))
    ]


def _waiting(connection: sa.Connection, workspaces: Collection[str] | None) -> bool:
    """Returns whether `_review` has anything to do in these workspaces, or for None in any."""
    if workspaces is not None and not workspaces:
        return False
    return bool(connection.scalar(sa.select(sa.or_(*map(sa.exists, _backlog(workspaces))))))


def _is_little(connection: sa.Connection, workspaces: Collection[str]) -> bool:
    """Returns whether these workspaces can be reviewed by themselves, and under the locks."""
    rows = connection.execute(sa.union_all(*_backlog(workspaces)).limit(holds.STEP + 1)).all()
    users, shared = {user for _, user in rows}, {name for name, user in rows if not user}
    if len(rows) > holds.STEP or any(name == ANY for name, _ in rows):
        return False
    users = set(filter(_is_text, users)) - {""}
    return (len(users) == 1 and not shared) or holds.are_few(connection, users, shared)


def _review(
    connection: sa.Connection,
    workspaces: Collection[str] | None,
    users: Collection[str] | None = None,
) -> _Review:
    """Finds who has left some workspaces, or any.

    With `users` it covers only them, and its result must not be recorded.
    """
    at, asked = now(), users
    query = sa.select(undo).where(_among(undo, workspaces)).order_by(undo.c.id)
    whose = [_among(membership_ends, workspaces)]
    if users is not None:
        query = query.where(undo.c.user_id.in_([*users, ""]))
        whose.append(membership_ends.c.user_id.in_(users))
    rows = connection.execute(query).all()
    due = holds.stored_ends(connection, at, None, *whose)
    found = _Review({}, due, _unseen(connection, workspaces))
    for row in rows:
        found.ids.setdefault(row.workspace, []).append(row.id)
    catalog = rule_tables.stored_catalog(connection)
    steps = steps_in(rows, catalog)
    touched = Selection()
    for step in steps:
        for workspace, user in step.times:
            touched.add(workspace, user)
    shared = {name for name, some in touched.items() if "" in (some or ()) and _is_text(name)}
    if users is None and ANY not in shared:
        users = {*(row.user_id for row in rows), *(owner.user for owner in found.due)}
        counts = holds.owners(connection, set(filter(_is_text, users)), shared)
    else:
        counts = holds.owners(connection, users)
    owners = {
        owner
        for owner in counts
        if owner in found.due
        or not shared.isdisjoint((ANY, owner.workspace))
        or touched.has(*owner)
    }
    findings = found.findings
    findings.ends = dict.fromkeys(found.due, FOREVER)
    owners |= {owner for owner in found.unseen if asked is None or owner.user in asked}
    if owners:
        replay(connection, catalog, steps, owners, at, findings)
    found.steps = holds.steps_of({*findings.left, *findings.ends}, counts)
    return found


def _unseen(connection: sa.Connection, workspaces: Collection[str] | None) -> set[Owner]:
    rows = connection.execute(sa.select(presence).where(_UNSEEN, _among(presence, workspaces)))
    return {Owner(row.workspace, row.user_id) for row in rows}


def _is_text(cell: object) -> bool:
    """Returns False for the bytes and invalid UTF-8 that SQLite can store, but no key can name."""
    return isinstance(cell, str) and cell.encode(errors="replace").decode() == cell
