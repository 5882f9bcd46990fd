"""The transactions in which checks use up counts and approvals, and approvers decide calls."""

import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa

from rolegate.common.semaphores import Semaphores
from rolegate.model.errors import NotFound
from rolegate.model.rates import Rate
from rolegate.model.request import Request
from rolegate.model.waiting_calls import (
    LIFE,
    LIFE_WITH_ASSERTED_GROUPS,
    MOST_WAITING,
    CallApproved,
    CallDenied,
    Contents,
    WaitingCall,
)
from rolegate.store.calls import counts, waiting
from rolegate.store.calls.counts import Counted, Tally
from rolegate.store.concurrency import Threads
from rolegate.store.credentials.store import CredentialChange, Write
from rolegate.store.sql.database import Database
from rolegate.store.sql.decisions import database_time
from rolegate.store.sql.schema import counted_calls, waiting_calls

_T = TypeVar("_T")

NOT_WAITING = "no such call is waiting; it may have been decided, or have expired"
_PRUNED_AT_ONCE = 1000  # rows


class _MustWrite(Exception):
    """Work that was tried without the lock has to be done again with it."""


class Ledger:
    """One person's counts and waiting calls in one workspace, within a transaction."""

    def __init__(self, connection: sa.Connection, workspace: str, user: str, locked: bool) -> None:
        self._connection, self._person, self._locked = connection, (workspace, user), locked
        self._now = database_time(connection)  # after the lock, so that times follow the serials
        self._tallies: dict[str, Tally] = {}
        self.filed: list[WaitingCall] = []

    def tally(self, entry: str, rates: Sequence[Rate], calls: int) -> Tally:
        """Returns a tally that can judge this many calls. What is added to it gets stored."""
        if entry not in self._tallies:
            counted = Counted(*self._person, entry)
            self._tallies[entry] = counts.load(self._connection, counted, rates, calls, self._now)
        return self._tallies[entry]

    def find(self, digests: Collection[str]) -> dict[str, WaitingCall]:
        return waiting.unused(self._connection, self._time, *self._person, digests)

    def use(self, call: WaitingCall) -> bool:
        """Uses up an approval. Returns False if it has been deleted since it was found."""
        return waiting.advance(self._writing(), replace(call, state="used"), "approved")

    def drop(self, call: WaitingCall) -> None:
        waiting.delete(self._writing(), call.id)

    def file(self, request: Request, contents: Contents, revision: int | None) -> str | None:
        """Makes the call wait, and returns its id. Returns None if too many wait already."""
        if waiting.count_waiting(self._connection, self._time, *self._person) >= MOST_WAITING:
            return None
        connection, credential = self._writing(), request.caller.credential
        used = {credential.kind: credential.id} if credential else {}
        call = WaitingCall(
            f"call_{secrets.token_hex(8)}",
            *self._person,
            key_id=used.get("key", ""),
            app=used.get("app", ""),
            credential_name=waiting.name_of(connection, credential) if credential else "",
            tool=request.name,
            contents=contents,
            create_time=self._time,
            expire_time=self._time + LIFE,
        )
        waiting.add(connection, call, revision)
        self.filed.append(call)
        return call.id

    def save(self) -> None:
        for entry, tally in self._tallies.items():
            if tally.added or tally.is_ahead:
                counts.save(self._writing(), Counted(*self._person, entry), tally)

    @property
    def _time(self) -> datetime:
        return waiting.moment(self._now)

    def _writing(self) -> sa.Connection:
        if not self._locked:
            raise _MustWrite
        return self._connection


class CallStore:
    """Every method raises Outage if the database cannot be used."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._writers = Threads(1 if database.is_sqlite else 4, "call-writer")
        self._people = Semaphores()  # so that one person's flood takes one thread

    async def run(
        self,
        workspace: str,
        user: str,
        work: Callable[[Ledger], _T],
        on_filed: Callable[[WaitingCall], object],
        *,
        writes: bool,
    ) -> _T:
        """Runs `work` as if the person had no other call under way on any replica.

        It may run twice, but commits once. `writes` says that it is likely to write. `on_filed` is
        called from another thread after the commit, even if the caller has gone by then.
        """

        def attempt(connection: sa.Connection, locked: bool = False) -> tuple[_T, Ledger]:
            done = work(ledger := Ledger(connection, workspace, user, locked))
            ledger.save()
            return done, ledger

        def write() -> _T:
            with self._database.writing(f"{workspace}\n{user}") as connection:
                done, ledger = attempt(connection, locked=True)
            for call in ledger.filed:
                on_filed(call)
            return done

        async with self._people.of(user):
            # SQLite has one lock for all writers, which a flood of refused calls must not take.
            if self._database.is_sqlite or not writes:
                try:
                    return (await self._database.read(attempt))[0]
                except _MustWrite:
                    pass
            return await self._writers.run(write)

    async def get(self, id_: str) -> WaitingCall | None:
        return await self._database.read(partial(waiting.get, id_=id_))

    async def page(self, cut: Callable[[Iterator[WaitingCall]], _T], **which: Any) -> _T:
        """Gives `cut` the calls of `waiting.oldest_first`, which are read as it asks for them."""
        return await self._database.read(lambda c: cut(waiting.oldest_first(c, **which)))

    async def prune(self) -> bool:
        """Deletes some of the rows that no longer matter. Returns whether there may be more."""

        def delete() -> bool:
            with self._database.writing("pruning") as connection:
                deleted = [
                    connection.execute(table.delete().where(sa.tuple_(*table.primary_key).in_(old)))
                    for table, old in _old_rows(connection)
                ]
                return any(result.rowcount == _PRUNED_AT_ONCE for result in deleted)

        def has_old(connection: sa.Connection) -> bool:
            return any(connection.execute(old.limit(1)).first() for _, old in _old_rows(connection))

        return await self._database.read(has_old) and await self._writers.run(delete)

    def close(self) -> None:
        self._writers.close()


def _old_rows(connection: sa.Connection) -> Iterator[tuple[sa.Table, sa.Select[Any]]]:
    now = database_time(connection)
    for table, is_old in (
        (counted_calls, counted_calls.c.time_us <= now - counts.KEPT_FOR),
        (waiting_calls, waiting_calls.c.expire_time <= waiting.moment(now)),
    ):
        yield table, sa.select(*table.primary_key).where(is_old).limit(_PRUNED_AT_ONCE)


@dataclass(frozen=True)
class DecideCall(CredentialChange[WaitingCall]):
    """Approves or denies a call. It takes no person's lock, since it only changes one row."""

    event: CallApproved | CallDenied
    decider: str
    groups: Collection[str]  # the asserted groups on which the decider's permissions depend

    def apply(self, write: Write) -> WaitingCall:
        connection, event = write.connection, self.event
        if (call := waiting.get(connection, event.id)) is None:
            raise NotFound(NOT_WAITING)
        is_same = (call.state == "denied") == isinstance(event, CallDenied)
        if is_same and call.decider == self.decider:
            return call  # a repeat
        call = replace(call, decider=self.decider)
        if isinstance(event, CallDenied):
            call = replace(call, state="denied", reason=event.reason)
        else:
            life = LIFE_WITH_ASSERTED_GROUPS if self.groups else LIFE
            end = min(call.expire_time, waiting.clock(connection) + life)
            call = replace(call, state="approved", decider_groups=self.groups, expire_time=end)
        if not waiting.advance(connection, call, "waiting"):
            raise NotFound(NOT_WAITING)
        write.record(call.user, added=[event])
        return call
