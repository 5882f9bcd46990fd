"""Follows the rules, and puts the keys and apps of people who leave a workspace on hold.

No answer waits for a timer: a look-up that could miss a hold first waits for it to be placed.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import sqlalchemy as sa

from rolegate.decision.affected import AffectedLists, between
from rolegate.decision.policy import Policy
from rolegate.decision.rights import FOREVER
from rolegate.model.errors import Outage
from rolegate.store.coalescer import Coalescer
from rolegate.store.credentials import holds, sightings
from rolegate.store.credentials.holds import Departure, Findings, Owner, PolicyFor
from rolegate.store.files.partial_save import STILL
from rolegate.store.files.readings import Reading
from rolegate.store.files.source import FileSource
from rolegate.store.membership.tracker import MembershipTracker
from rolegate.store.source import Logger
from rolegate.store.sql.database import Database
from rolegate.store.sql.loading import read_policy
from rolegate.store.sql.schema import now

_T = TypeVar("_T")

_EDIT_PATIENCE = 0.25  # seconds for which an edit waits for its holds, before it counts anyway


class FolderTracker(MembershipTracker):
    """A half-saved roles.csv lacks people who have not left. So a reading that may be one is set
    aside, until the file has been still for a while, or a later reading shows whether it was.
    """

    def __init__(self, source: FileSource, database: Database, log: Logger) -> None:
        super().__init__(database, log)
        # Symlinks are not followed, since an admin may swap one to publish an edit.
        self.folder = ascii(os.path.abspath(source.name))
        self._source = source
        self._whole: Reading | None = None  # the last that was valid, and not in doubt
        self._latest: Reading | None = None
        self._doubted: list[Reading] = []
        self._closing = False
        self._recorded = Coalescer(self._record)
        source.on_reading = self._record_soon

    def probe(self) -> Policy | None:
        policy = self._source.current()
        return None if self._source.readings else policy

    async def catch_up(self) -> None:
        await self._source.refreshed()
        await self._recorded()

    async def finish(self) -> None:
        """No later reading will tell, and a hold loses nothing."""
        self._closing = True
        with suppress(RuntimeError):  # an interpreter that is exiting starts no work in a thread
            await self.catch_up()

    async def write(self, work: Callable[[sa.Connection, PolicyFor], _T]) -> _T:
        def run(connection: sa.Connection) -> list[_T]:
            if (policy := self.probe()) is None:
                return []
            return [work(connection, lambda _: policy)]

        while True:
            if self.probe() is None:
                await self.catch_up()
            if done := await self._database.write(run):
                return done[0]

    async def _record_soon(self) -> None:
        """So that other replicas know of a departure by the time this one acts on it."""
        with suppress(Outage, TimeoutError):
            await asyncio.wait_for(self._recorded(), _EDIT_PATIENCE)

    async def _record(self) -> None:
        while self._source.readings:
            await self._take(self._source.readings[0])
            self._latest = self._source.readings.popleft()
        if (latest := self._latest) is None or not self._is_current(latest):
            return
        if latest in self._doubted and (latest.is_trusted() or self._closing):
            while self._doubted:
                await self._judge(self._doubted[0], whole=True)
                del self._doubted[0]
        await self._judge(latest, whole=False, among=AffectedLists())  # for ends that have come

    async def _take(self, reading: Reading) -> None:
        intact = self._whole is not None and reading.reaches_end_of(self._whole)
        whole = intact or reading.is_trusted()
        for earlier in self._doubted.copy():
            was_still = (reading.saved - earlier.time).total_seconds() >= STILL
            if was_still or not reading.roles.startswith(earlier.roles):  # or the save went on
                if not (whole or was_still) and earlier.roles.startswith(reading.roles):
                    continue  # this is the start of another save, which tells nothing yet
                await self._judge(earlier, whole=True)
            self._doubted.remove(earlier)
        await self._judge(reading, whole=whole)
        if not whole:
            self._doubted.append(reading)

    async def _judge(
        self, reading: Reading, *, whole: bool, among: AffectedLists | None = None
    ) -> None:
        """Unless the reading is `whole`, only the end of a role counts as leaving."""
        if among is None:
            among = AffectedLists(everyone=True)
            if self._whole:
                among = await asyncio.to_thread(between, self._whole.policy, reading.policy)
        find = partial(self._find, reading, whole, among)
        if await self._database.read(find):
            revision = reading.policy.revision
            placed = await self._database.write(lambda c: holds.record(c, find(c), revision))
            self._report(placed)
        if whole and reading.valid:
            self._whole = reading

    def _find(
        self, reading: Reading, whole: bool, among: AffectedLists, connection: sa.Connection
    ) -> Findings:
        at = now()
        left = Departure() if self._is_current(reading) else Departure(made_before=reading.time)
        at = left.made_before or at
        ends = holds.stored_ends(connection, FOREVER if among else at)
        due = {owner for owner, end in ends.items() if end <= at}
        found = Findings(ends=dict.fromkeys(due, FOREVER))
        users = None if among.everyone else among.users | {owner.user for owner in due}
        owners = holds.owners(connection, users, among.workspaces) if among or due else set()
        seen = sightings.read(connection, owners)
        for owner in owners:
            stored, was = ends.get(owner, FOREVER), seen[owner]
            end, own = holds.member_until(reading.policy, owner, at), was.folder == self.folder
            gone = end is None and (owner in due or (whole and not reading.means_to_keep(*owner)))
            if end is None and not own and not self._had(owner):
                found.ends.pop(owner, None)  # that is for the rules that gave it
                if gone and (was.missed is None or was.missed < reading.changed):
                    found.seen[owner] = {"missed": reading.changed}
            elif stored <= reading.saved or (gone and (owner in due or self._had(owner))):
                found.left[owner] = left
            elif gone:  # a later key was made by a replica whose copy of the folder is newer
                found.left[owner] = Departure(made_before=reading.changed)
            elif end is not None:
                if end != stored and (among or owner in due):
                    found.ends[owner] = end
                if was.missed and not own and not _is_the_databases(connection, owner, was):
                    found.left[owner] = Departure(made_before=was.missed)
                if was.missed or not own or was.in_database is False:
                    again = {"in_database": was.in_database or None}  # it has to look anew
                    found.seen[owner] = {**sightings.as_member(self.folder), **again}
        return found

    def _had(self, owner: Owner) -> bool:
        """Whether they were a member at the last whole reading."""
        return bool(self._whole and holds.member_until(self._whole.policy, owner, self._whole.time))

    def _is_current(self, reading: Reading) -> bool:
        return self._source.current() is reading.policy


def _is_the_databases(connection: sa.Connection, owner: Owner, was: sightings.Sighting) -> bool:
    """Whether only the database's own rules have had them, and still do."""
    if was.folder or not was.in_database:
        return False
    with suppress(Outage):
        policy = read_policy(connection, holds.selection_of([owner]))
        return holds.member_until(policy, owner, now()) is not None
    return False
