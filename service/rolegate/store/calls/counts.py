"""Counts calls towards limits, in the database or in the process.

One person's calls of one entry are numbered. A limit of N allows another call once the Nth last is
a whole period old. So the window slides exactly, and a check reads one time for each rate, however
large N is. Times are microseconds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.model.errors import Exhausted
from rolegate.model.rates import MOST_CALLS, PERIODS, Rate
from rolegate.store.sql.schema import counted_calls

SECOND = 10**6
# The database keeps all that any limit could need, so an edited one counts the earlier calls too.
KEPT_FOR = max(PERIODS.values()) * SECOND
MOST_IN_PROCESS = 1_000_000  # times, of about 100 bytes each
_TALLY_SIZE = 6  # what an empty tally weighs, in times

_C = counted_calls.c
_OWN = [_C[name] == sa.bindparam(f"own_{name}") for name in ("workspace", "user_id", "entry")]
_LAST = sa.select(_C.serial, _C.time_us).where(*_OWN).order_by(_C.serial.desc()).limit(1)
_BETWEEN = sa.select(_C.serial, _C.time_us).where(
    *_OWN, _C.serial.between(sa.bindparam("low"), sa.bindparam("high"))
)
_INSERT = counted_calls.insert()


class Counted(NamedTuple):
    """Whose calls of what are counted together."""

    workspace: str
    user_id: str
    entry: str

    def parameters(self) -> dict[str, str]:
        return {f"own_{name}": value for name, value in self._asdict().items()}


class Wait(NamedTuple):
    seconds: float
    rate: Rate


@dataclass(slots=True)
class Tally:
    now: int
    last: int = 0  # the serial number of the newest call
    times: dict[int, int] = field(default_factory=dict)  # by serial number
    added: int = 0  # calls that have yet to be stored
    is_ahead: bool = False  # some stored calls are in the future, since the clock was set back

    def wait(self, rates: Iterable[Rate]) -> Wait | None:
        """Returns the longest wait that one of the rates imposes, if any does."""
        waits = [
            Wait(left / SECOND, rate)
            for rate in rates
            if (time := self.times.get(self.last - rate.calls + 1)) is not None
            and (left := min(time, self.now) + rate.seconds * SECOND - self.now) > 0
        ]
        return max(waits, default=None)

    def add(self) -> None:
        self.last, self.added = self.last + 1, self.added + 1
        self.times[self.last] = self.now


def load(
    connection: sa.Connection, counted: Counted, rates: Sequence[Rate], calls: int, now: int
) -> Tally:
    """Reads as much as is needed to judge this many further calls."""
    own = counted.parameters()
    if (newest := connection.execute(_LAST, own).first()) is None:
        return Tally(now)
    tally = Tally(now, newest.serial, is_ahead=newest.time_us > now)
    for rate in rates:
        low = tally.last - rate.calls + 1
        if (high := low + calls - 1) > 0:
            rows = connection.execute(_BETWEEN, own | {"low": low, "high": high})
            tally.times.update((serial, time) for serial, time in rows)
    return tally


def save(connection: sa.Connection, counted: Counted, tally: Tally) -> None:
    own, now = counted.parameters(), tally.now
    if tally.is_ahead:  # or they would count until the clock got there again
        ahead = counted_calls.update().where(*_OWN, _C.time_us > now)
        connection.execute(ahead.values(time_us=now), own)
    if serials := range(tally.last - tally.added + 1, tally.last + 1):
        row = counted._asdict() | {"time_us": now}
        connection.execute(_INSERT, [row | {"serial": serial} for serial in serials])
    if tally.last > MOST_CALLS:
        needless = counted_calls.delete().where(*_OWN, _C.serial <= tally.last - MOST_CALLS)
        connection.execute(needless, own)


class ProcessCounts:
    """The counts of an engine with no database. Only its event loop uses them.

    It keeps only the calls that count under the present limit. When it is full, it fails further
    calls, since forgetting a count would let too many through.
    """

    def __init__(self) -> None:
        self._tallies: dict[Counted, tuple[Tally, int]] = {}  # each with its longest period
        self._size = 0
        self._swept = 0

    def wait(self, counted: Counted, rates: Sequence[Rate], *, count: bool) -> Wait | None:
        """Returns how long a call must wait. If it need not, `count` counts it."""
        now = monotonic_ns() // 1000
        tally, _ = self._tallies.get(counted) or (Tally(now), 0)
        tally.now = now
        if (wait := tally.wait(rates)) or not count:
            return wait
        if self._size >= MOST_IN_PROCESS and now - self._swept > SECOND:
            self.prune()
        if self._size >= MOST_IN_PROCESS:
            raise Exhausted("too many calls are being counted in memory; use a database")
        period = max(rate.seconds for rate in rates) * SECOND
        self._size += 1 + _TALLY_SIZE * (counted not in self._tallies)
        self._tallies[counted] = tally, period
        tally.add()
        self._forget(tally, now - period)
        return None

    def prune(self) -> None:
        now = self._swept = monotonic_ns() // 1000
        for counted, (tally, period) in [*self._tallies.items()]:
            self._forget(tally, now - period)
            if not tally.times:
                del self._tallies[counted]
                self._size -= _TALLY_SIZE

    def _forget(self, tally: Tally, until: int) -> None:
        times = tally.times
        while times and times[oldest := tally.last - len(times) + 1] <= until:
            del times[oldest]
            self._size -= 1
