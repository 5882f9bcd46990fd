"""Finds who has left a workspace, by comparing each reading of the policy folder with the last."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import sqlalchemy as sa

from rolegate.decision.affected import AffectedLists, between
from rolegate.decision.linking import link
from rolegate.decision.policy import Policy
from rolegate.decision.rights import FOREVER
from rolegate.model.errors import Outage
from rolegate.store.concurrency import Coalescer
from rolegate.store.credentials import holds
from rolegate.store.credentials.holds import Departure, Findings, Owner, PolicyFor, Presence
from rolegate.store.files.partial_save import STILL
from rolegate.store.files.source import FileSource, Reading
from rolegate.store.membership.tracker import MembershipTracker
from rolegate.store.source import Logger
from rolegate.store.sql import directory
from rolegate.store.sql.database import Database
from rolegate.store.sql.rule_tables import read_roles
from rolegate.store.sql.schema import now

_T = TypeVar("_T")

_EDIT_PATIENCE = 0.25  # seconds that an edit waits for its holds before it takes effect anyway


class FolderTracker(MembershipTracker):
    """Places holds when rules come from files.

    A half-saved roles.csv lacks people who have not left. A reading that may be half saved is
    therefore set aside, until the file has stopped changing or a later reading settles the
    question.
    """

    def __init__(self, source: FileSource, database: Database, log: Logger) -> None:
        super().__init__(database, log)
        # Symlinks are not followed, since an admin may swap one to publish an edit.
        self.folder = ascii(os.path.abspath(source.name))
        self._source = source
        self._last_whole: Reading | None = None  # the last that was valid and complete
        self._latest: Reading | None = None
        self._uncertain: list[Reading] = []  # those that may have been half saved
        self._closing = False
        self._recorded = Coalescer(self._record)
        source.on_reading = self._record_soon

    def probe(self) -> Policy | None:
        policy = self._source.current()
        return None if self._source.readings else policy

    async def catch_up(self, workspaces: Collection[str] | None = None) -> None:
        await self._source.refreshed()
        await self._recorded()

    async def finish(self) -> None:
        """Treats uncertain readings as complete, since a needless hold can be lifted again."""
        self._closing = True
        with suppress(RuntimeError):  # an interpreter that is exiting starts no work in a thread
            await self.catch_up()

    async def write(self, work: Callable[[sa.Connection, PolicyFor], _T]) -> _T:
        def run(connection: sa.Connection) -> list[_T]:
            if (policy := self.probe()) is None:
                return []
            return [work(connection, partial(directory.added_to, connection, policy))]

        while True:
            if self.probe() is None:
                await self.catch_up()
            if done := await self._database.write(run):
                return done[0]

    async def _record_soon(self) -> None:
        """Delays an edit briefly, so that other replicas see its holds once it takes effect."""
        with suppress(Outage, TimeoutError):
            await asyncio.wait_for(self._recorded(), _EDIT_PATIENCE)

    async def _record(self) -> None:
        while self._source.readings:
            await self._take(self._source.readings[0])
            self._latest = self._source.readings.popleft()
        if (latest := self._latest) is None or not self._is_current(latest):
            return
        if latest in self._uncertain and (latest.is_trusted() or self._closing):
            while self._uncertain:
                await self._judge(self._uncertain[0], whole=True)
                del self._uncertain[0]
        await self._judge(latest, whole=False, among=AffectedLists())  # finds expired roles

    async def _take(self, reading: Reading) -> None:
        """Settles the earlier uncertain readings in the light of this one, and then judges it."""
        whole = self._is_whole(reading)
        for earlier in self._uncertain.copy():
            was_still = (reading.saved - earlier.time).total_seconds() >= STILL
            if was_still or not reading.roles.startswith(earlier.roles):  # else the save continued
                if not (whole or was_still) and earlier.roles.startswith(reading.roles):
                    continue  # another save has begun, so it is too early to tell
                await self._judge(earlier, whole=True)
            self._uncertain.remove(earlier)
        whole = whole or self._is_whole(reading)  # it may reach the end of one just settled
        await self._judge(reading, whole=whole)
        if not whole:
            self._uncertain.append(reading)

    async def _judge(
        self, reading: Reading, *, whole: bool, among: AffectedLists | None = None
    ) -> None:
        """Places the holds that a reading calls for, `among` the people whose rules have changed.

        Unless the reading is known to be `whole`, a missing line does not count as leaving, and
        only an expired role does.
        """
        if among is None:
            among = AffectedLists(everyone=True)
            if self._last_whole:
                among = await asyncio.to_thread(between, self._last_whole.policy, reading.policy)
        find = partial(self._find, reading, whole, among)
        hold, placed = Findings().hold, Counter[str]()

        def plan(connection: sa.Connection) -> list[list[Owner]]:
            found = find(connection)
            owners = {*found.left, *found.ends, *found.seen}
            counts = holds.owners(connection, {owner.user for owner in owners}) if owners else {}
            return holds.steps_of(owners, counts)

        def record(owners: Collection[Owner], connection: sa.Connection) -> Counter[str]:
            found = replace(find(connection, owners), hold=hold)  # they are judged again, locked
            return holds.record(connection, found, reading.policy.revision)

        steps = await self._database.read(plan)
        try:  # checks by key wait while a reading does
            async for some in holds.paced(steps, hurry=lambda: self._source.readings):
                placed += await self._database.write(partial(record, set(some)))
        finally:
            self._report(placed)
        if whole and reading.valid:
            self._last_whole = reading

    def _find(
        self,
        reading: Reading,
        whole: bool,
        among: AffectedLists,
        connection: sa.Connection,
        only: Collection[Owner] | None = None,
    ) -> Findings:
        is_current = self._is_current(reading)
        at = now() if is_current else reading.time
        departure = Departure() if is_current else Departure(made_before=reading.time)
        ends = holds.stored_ends(connection, FOREVER if among else at, only)
        expired = {o for o, end in ends.items() if end <= at and (only is None or o in only)}
        found = Findings(ends=dict.fromkeys(expired, FOREVER))
        owners: set[Owner] = set()
        if only is not None:
            owners = holds.owners(connection, {owner.user for owner in only}).keys() & only
        elif among or expired:
            users = None if among.everyone else among.users | {owner.user for owner in expired}
            owners = {*holds.owners(connection, users, among.workspaces)}
        seen = holds.stored_presence(connection, owners)
        known = directory.read(connection, holds.selection_of(owners))
        policy, last = link(reading.policy, known), self._last_whole
        earlier = last and link(last.policy, known)

        def had(owner: Owner) -> bool:
            """Returns whether the owner was a member at the last complete reading."""
            return bool(last and earlier and holds.member_until(earlier, owner, last.time))

        for owner in owners:
            stored_end, was = ends.get(owner, FOREVER), seen[owner]
            end, ours = holds.member_until(policy, owner, at), was.folder == self.folder
            gone = end is None and (
                owner in expired or (whole and not reading.means_to_keep(*owner))
            )
            if end is None and not ours and not had(owner):
                # They are a member under other rules, which must judge them. Note the absence.
                found.ends.pop(owner, None)
                if gone and (was.missed is None or was.missed < reading.changed):
                    found.seen[owner] = {"missed": reading.changed}
            elif stored_end <= reading.saved or (gone and (owner in expired or had(owner))):
                # Their role ended before this save, or they were removed while we watched.
                found.left[owner] = departure
            elif gone:
                # A later key was made by a replica that has a newer copy of the folder.
                found.left[owner] = Departure(made_before=reading.changed)
            elif end is not None:
                # They are a member. If a folder lacked them before, the id may be someone else's.
                if end != stored_end and (among or owner in expired):
                    found.ends[owner] = end
                if was.missed and not ours and not _is_member_in_database(connection, owner, was):
                    found.left[owner] = Departure(made_before=was.missed)
                if was.missed or not ours or was.in_database is False:
                    # None makes a service on the database's rules judge them again.
                    again = {"in_database": was.in_database or None}
                    found.seen[owner] = {**holds.present_in(self.folder), **again}
        found.lapsed = holds.lapsed(policy, found.left, at)
        return found

    def _is_whole(self, reading: Reading) -> bool:
        last = self._last_whole
        return reading.is_trusted() or (last is not None and reading.reaches_end_of(last))

    def _is_current(self, reading: Reading) -> bool:
        return self._source.current() is reading.policy


def _is_member_in_database(connection: sa.Connection, owner: Owner, was: Presence) -> bool:
    """Returns whether the database's rules have the owner as a member, and no folder ever did."""
    if was.folder or not was.in_database:
        return False
    with suppress(Outage):
        policy = read_roles(connection, holds.selection_of([owner]))
        return holds.member_until(policy, owner, now()) is not None
    return False
