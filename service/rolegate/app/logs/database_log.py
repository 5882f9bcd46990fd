"""Keeps decisions in the database. A check only fills a buffer, which a thread writes out."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from random import Random
from threading import Event, RLock, Thread
from time import monotonic, sleep, time_ns
from typing import NamedTuple

from rolegate.app.checks import Outcome
from rolegate.app.logs.common import LogSettings, details, masked, name_of, part, user_of
from rolegate.app.logs.losses import Losses, Reserve
from rolegate.decision.partial import PolicyView
from rolegate.model.errors import Malformed, Outage
from rolegate.store.credentials.secret import SECRET
from rolegate.store.source import Logger
from rolegate.store.sql import decisions
from rolegate.store.sql.database import Database
from rolegate.store.sql.decisions import ALLOWED, FROM_FILES, NO_WORKSPACE, WIDTH, Gap

BUFFER_BYTES = 32 * 1024 * 1024
_ROW_BYTES = 400  # the memory that a row takes besides its text
_STEP_BYTES = 512 * 1024  # about 1,000 rows, since on SQLite every change waits for a step
# Making rows in one loop is several times cheaper than making each between two calls. The number
# is small, since a check that waits still holds its arguments.
_SHAPED_AT_ONCE = 32
_DELETED_IN_A_STEP = 1250  # more than a step writes, so that deleting keeps up
_PAUSE, _CLEANUP_PAUSE, _LAST_WAIT, _FLUSH_WAIT = 0.5, 60.0, 2.0, 1.0  # seconds
_CLOCK_TOLERANCE = 5 * 10**6  # microseconds; more than a slow answer from the database takes
_NO_WORKSPACE, _FROM_FILES = str(NO_WORKSPACE), str(FROM_FILES)


class _Batch(NamedTuple):
    """The checks of one request."""

    time_us: int
    cells: list[str]
    size: int


class DatabaseLog:
    """Any thread may record. Set `numbered` if the rules are in this database too."""

    def __init__(
        self, database: Database, settings: LogSettings, log: Logger, *, numbered: bool
    ) -> None:
        self._losses = Losses("decision log", log)
        self._database = database
        self._settings = settings
        self._log = log
        self._numbered = numbered
        # A private generator, since the program may seed the global one, or fork after import.
        self._random_bits = Random().getrandbits  # noqa: S311
        self._lock = RLock()  # a finalizer may close the log in any thread, at any time
        self._unshaped: deque[tuple[int, PolicyView, Sequence[Outcome]]] = deque()
        # Objects are read from the arguments, which the caller may change after the check.
        self._shape_at = 1 if settings.objects else _SHAPED_AT_ONCE
        self._buffer: deque[_Batch] = deque()  # a batch stays until it is written
        self._size = 0
        self._reserve = Reserve(BUFFER_BYTES // 4)
        self._gap: Gap | None = None  # the losses that are not yet recorded in the database
        self._failing = ""
        self._clean_up_at = 0.0
        self._close_by: float | None = None
        self._clock_error = 0  # how far this machine's clock is ahead of the database's
        with suppress(Outage):
            self._set_clock()
        self._wake, self._closed = Event(), Event()
        Thread(target=self._run, name="decision log", daemon=True).start()

    def record(self, policy: PolicyView, outcomes: Sequence[Outcome]) -> None:
        self._unshaped.append((self._now(), policy, outcomes))
        if len(self._unshaped) >= self._shape_at or len(outcomes) > 1:
            self._shape()

    def count_losses(self, count: Callable[[int], None]) -> None:
        with self._lock:
            self._losses.count_with(count)

    async def flush(self) -> None:
        """Waits up to a second for the thread to write what has been recorded so far."""
        now, deadline = self._now(), monotonic() + _FLUSH_WAIT
        self._shape()
        with suppress(IndexError):  # the buffer is empty
            while self._buffer[0].time_us <= now and not self._failing and monotonic() < deadline:
                self._wake.set()
                await asyncio.sleep(0.02)

    def close(self) -> None:
        """Gives the database a moment to take what is left, and counts the rest as lost."""
        self._shape_at = 1
        self._shape()
        self._close_by = self._close_by or monotonic() + _LAST_WAIT
        self._wake.set()
        self._closed.wait(self._close_by + 1 - monotonic())  # the thread may be stuck
        with self._lock:
            self._closed.set()
            self._lose_buffer()
            self._losses.report()

    def _now(self) -> int:
        return time_ns() // 1000 - self._clock_error

    def _set_clock(self) -> None:
        """Corrects for a wrong local clock, which would hide rows or get them deleted early."""
        database_time = decisions.read_clock(self._database)
        if abs(error := self._now() - database_time) > _CLOCK_TOLERANCE:
            self._clock_error += error

    def _shape(self) -> None:
        """Turns the recorded checks into rows, and adds those to the buffer."""
        with self._lock:
            while self._unshaped:
                now, policy, outcomes = self._unshaped.popleft()
                batch, room = self._batch(now, policy, outcomes), BUFFER_BYTES - self._size
                if self._closed.is_set():
                    self._lose(batch, "it is closed")
                elif len(outcomes) > 1 and not self._reserve.is_spared(batch.size, room):
                    # One request may hold many people's checks.
                    self._unshaped.extendleft((now, policy, [one]) for one in reversed(outcomes))
                elif outcomes and not self._reserve.admits(user_of(outcomes[0]), batch.size, room):
                    self._lose(batch, self._failing or "the database is not keeping up")
                else:
                    self._buffer.append(batch)
                    self._size += batch.size

    def _batch(self, now: int, policy: PolicyView, outcomes: Sequence[Outcome]) -> _Batch:
        cells = self._cells(policy, outcomes, str(now))
        text = "".join(cells)
        if not text.isprintable() or SECRET.search(text):
            known = _known_names(policy, outcomes)
            cells = [decisions.storable(cell if cell in known else masked(cell)) for cell in cells]
        return _Batch(now, cells, len(text) + _ROW_BYTES * len(outcomes))

    def _cells(self, policy: PolicyView, outcomes: Sequence[Outcome], now: str) -> list[str]:
        """Returns the cells of all rows as one flat list, in the order of the table's columns."""
        catalog, revision = policy.catalog, policy.revision
        number, objects = revision if self._numbered else _FROM_FILES, self._settings.objects
        cells: list[str] = []
        # Rows of the same microsecond must differ, whichever replica they come from.
        for index, outcome in enumerate(outcomes, self._random_bits(30)):
            serial = str(index)
            if isinstance(outcome, Malformed):
                # Any field of a malformed check might be a secret in the wrong place.
                cells += now, serial, _NO_WORKSPACE, revision, *[""] * 5, "malformed", "", ""
                continue
            request, refusal = outcome.request, outcome.refusal
            caller, key, app = request.caller, "", ""
            if credential := caller.credential:
                key, app = (credential.id, "") if credential.kind == "key" else ("", credential.id)
            elif caller.claim:
                app = caller.claim.app
            more = details(catalog, outcome, objects)
            if refusal and refusal.access:  # so that the refusal can be explained
                more += part("needed", [refusal.access, *refusal.arguments])
            if request.kind != "tool":
                more += f',"section":"{request.kind}"'
            cells += (
                now,
                serial,
                number if policy.knows(request.workspace) else _NO_WORKSPACE,
                revision,
                request.workspace,
                caller.user,
                key,
                app,
                name_of(outcome),
                ALLOWED if refusal is None else refusal.code,
                request.call_id,
                more and f"{{{more[1:]}}}",
            )
        return cells

    def _run(self) -> None:
        more = False
        while self._close_by is None or (self._buffer and monotonic() < self._close_by):
            if not more:
                self._wake.wait(_PAUSE)
                self._wake.clear()
            more = self._step()
        with self._lock:
            self._lose_buffer()
        self._step()  # records the gap
        self._closed.set()

    def _step(self) -> bool:
        """Writes some decisions and deletes some old ones. Returns whether there is more to do."""
        try:
            self._shape()
            more = self._write()
            if self._close_by is None and monotonic() >= self._clean_up_at:
                more |= self._clean_up()
        except Outage as outage:
            if not self._failing:
                self._log.warning("the decision log waits for the database", cause=str(outage))
            self._failing = str(outage)
            return False
        except Exception:  # a single bug must not stop the log for good
            self._log.exception("internal error")
            with self._lock:
                self._lose_buffer("internal error")
            return False
        self._failing = ""
        return more

    def _write(self) -> bool:
        cells: list[str] = []
        taken = size = 0
        with self._lock:
            for batch in self._buffer:
                if size >= _STEP_BYTES:
                    break
                cells += batch.cells
                taken, size = taken + 1, size + batch.size
            more, gap = taken < len(self._buffer), self._gap
        if not (cells or gap):
            return False
        held = decisions.append(self._database, cells, gap)
        with self._lock:
            for _ in range(min(taken, len(self._buffer))):  # `close` may have emptied it
                self._size -= self._buffer.popleft().size
            if self._gap is gap:
                self._gap = None
                self._losses.report()
            elif gap and (wider := self._gap):
                self._gap = Gap(wider.end_us, gap.serial + 1, gap.end_us, wider.lost - gap.lost)
        if self._database.is_sqlite and self._close_by is None:
            _make_way(held)
        return more

    def _clean_up(self) -> bool:
        self._clean_up_at = monotonic() + _CLEANUP_PAUSE
        self._set_clock()
        more, held = decisions.delete_expired(
            self._database, self._settings.retention_days, time_ns() // 1000, _DELETED_IN_A_STEP
        )
        if more:
            self._clean_up_at = 0
            _make_way(held)
        return more

    def _lose_buffer(self, cause: str = "") -> None:
        while self._buffer:
            self._lose(self._buffer.popleft(), cause or self._failing or "it was closed too soon")
        self._size = 0

    def _lose(self, batch: _Batch, cause: str) -> None:
        time, lost = batch.time_us, len(batch.cells) // WIDTH
        end, serial, start, earlier = self._gap or Gap(time, self._random_bits(30), time, 0)
        self._gap = Gap(max(end, time), serial, min(start, time), earlier + lost)
        self._losses.add(lost, cause)


def _make_way(held: float) -> None:
    """Pauses for as long as the lock was held, since SQLite has no queue for waiting writers."""
    sleep(min(held, _PAUSE))


def _known_names(policy: PolicyView, outcomes: Sequence[Outcome]) -> set[str]:
    """Returns the names of real users and workspaces, which are not masked.

    They are no secrets whatever they look like, and masking could make two of them the same.
    """
    known = set()
    for request in (each.request for each in outcomes if not isinstance(each, Malformed)):
        if policy.knows(request.workspace):
            known.add(request.workspace)
        if request.caller.credential or policy.knows(request.workspace, request.caller.user):
            known.add(request.caller.user)
    return known
