"""Shares out the event loop's time, so that one person cannot keep the others waiting.

Each request has a Meter, which charges its person for every step of its tasks. Someone who has
spent more than their share waits before their next request or notification, but only while a
person who has not is about. Work that has begun is never held up, since it may hold a lock, or have
passed a check that must not grow old.

The functions act on the current request. Without a Meter, as on stdio, nobody waits.
"""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from contextvars import Context, ContextVar
from time import monotonic, perf_counter, thread_time
from typing import Any, TypeVar

from rolegate.common.budgets import Budgets
from rolegate.common.semaphores import Semaphores

_T = TypeVar("_T")

SHARE = 0.15  # of the time
_THREADS = 2  # of the loop's own, which number five at least
_AT_ONCE = 32  # requests that may start together; more take turns, since their cost is yet unknown
# These are in seconds.
BURST = 0.25  # of work that needs no waiting
_LONGEST_WAIT = 5.0  # for one turn
_ABOUT_FOR = 10.0  # after a person's last request
_STEP = 100e-6  # roughly what a step costs outside its task: the I/O or the RPC that it waited for
_BYTE = 4e-9  # what it spends to move and decode one
_NEXT_TURN = 0.001  # lets a turn be charged before the next is given
_DEBT_ALONE = 0.1  # enough to mark someone as busy, and soon paid once another person comes

Turn = asyncio.Future[None]


class TimeShares:
    """Creating one makes the running loop time its tasks."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_task_factory(_timed_task)
        self._budgets = Budgets(SHARE, BURST, _LONGEST_WAIT)
        self._arrivals = Budgets(1 / _NEXT_TURN, _AT_ONCE, _NEXT_TURN * _AT_ONCE)
        self._queues: dict[Hashable, dict[Turn, None]] = {}
        self.threads = Semaphores()
        # The last two people who came without a debt, and until when each is about.
        self._latest: Hashable = None
        self._latest_until = self._earlier_until = 0.0

    def meter(self) -> "Meter":
        """Starts to meter the current task, and the tasks that it starts, until it ends."""
        _METER.set(meter := Meter(self, asyncio.current_task()))
        return meter

    def has_company(self, person: Hashable) -> bool:
        return monotonic() < (self._earlier_until if person == self._latest else self._latest_until)

    def charge(self, person: Hashable, seconds: float) -> None:
        if self._budgets.wait(person) < _DEBT_ALONE or self.has_company(person):
            self._budgets.spend(person, seconds)

    def arrive(self, person: Hashable) -> Turn | None:
        """Like `turn`, but it also notes that the person is about."""
        self._arrivals.spend(person)
        if person in self._queues or self._is_busy(person):
            return self.turn(person)
        if person != self._latest:
            self._latest, self._earlier_until = person, self._latest_until
        self._latest_until = monotonic() + _ABOUT_FOR
        return None

    def turn(self, person: Hashable) -> Turn | None:
        """Returns what to wait for, if the person must wait. Their turns come in order."""
        if (queue := self._queues.get(person)) is None:
            if not (self._is_busy(person) and self.has_company(person)):
                return None
            queue = self._queues[person] = {}
            self._loop.call_soon(self._give_turn, person, context=Context())
        turn: Turn = self._loop.create_future()
        queue[turn] = None
        turn.add_done_callback(queue.pop)
        return turn

    def _is_busy(self, person: Hashable) -> bool:
        return bool(self._budgets.wait(person) or self._arrivals.wait(person))

    def _give_turn(self, person: Hashable) -> None:
        queue, has_company = self._queues[person], self.has_company(person)
        if not queue:
            del self._queues[person]
            return
        if not (wait := has_company and self._budgets.wait(person)):
            for turn in queue:
                if not turn.done():
                    turn.set_result(None)
                    if has_company:
                        break
        self._loop.call_later(max(wait, _NEXT_TURN), self._give_turn, person)


class Meter:
    """Charges one request's work to its person, including what it did before they were known."""

    __slots__ = ("_task", "_unbilled", "person", "shares")

    def __init__(
        self, shares: TimeShares, task: asyncio.Task[Any] | None, person: Hashable = None
    ) -> None:
        self.shares, self.person = shares, person
        self._task, self._unbilled = task, 0.0

    def arrive(self, person: Hashable) -> Turn | None:
        """Says whose request it is. Returns what to wait for, if they must wait."""
        self.person = person
        return self.shares.arrive(person)

    def charge(self, seconds: float) -> None:
        self._unbilled += seconds
        # A task that outlives the request which started it may serve everyone.
        if self.person is not None and not (self._task and self._task.done()):
            self.shares.charge(self.person, self._unbilled)
            self._unbilled = 0.0


_METER: ContextVar[Meter | None] = ContextVar("rolegate_meter", default=None)


def charge(seconds: float = 0, *, size: int = 0) -> None:
    """Charges for work outside the request's tasks, or for a message of `size` bytes."""
    if meter := _METER.get():
        meter.charge(seconds + size * _BYTE)


def current_person() -> Hashable:
    meter = _METER.get()
    return meter and meter.person


def has_company() -> bool:
    """Returns whether someone else is about."""
    meter = _METER.get()
    return meter is not None and meter.shares.has_company(meter.person)


async def wait_for_turn() -> None:
    """Call it before each piece of work that no new request has asked for."""
    if (meter := _METER.get()) and meter.shares.has_company(meter.person):
        await asyncio.sleep(0)  # a step is charged when it ends
        if turn := meter.shares.turn(meter.person):
            await turn


def detached(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """Starts a task that inherits nothing of the current request, except whom it is charged to."""
    context = Context()
    if meter := _METER.get():
        context.run(_METER.set, Meter(meter.shares, None, meter.person))
    return asyncio.create_task(work, context=context)


async def in_thread(work: Callable[[], _T]) -> _T:
    """Runs blocking work, and charges for it. One person cannot hold every thread."""
    if (meter := _METER.get()) is None:
        return await asyncio.to_thread(work)
    place, loop = meter.shares.threads.of(meter.person, _THREADS), asyncio.get_running_loop()

    def timed() -> _T:
        began = thread_time()
        try:
            return work()
        finally:  # even if the request has been cancelled meanwhile
            loop.call_soon_threadsafe(meter.shares.charge, meter.person, thread_time() - began)
            loop.call_soon_threadsafe(place.release)

    await place.acquire()
    return await asyncio.shield(loop.run_in_executor(None, timed))


class _Timed(Coroutine[Any, Any, Any]):
    """A task's coroutine, each of whose steps is charged."""

    __slots__ = ("_work",)

    def __init__(self, work: Coroutine[Any, Any, Any]) -> None:
        self._work = work

    def send(self, value: Any) -> Any:
        began = perf_counter()
        try:
            return self._work.send(value)
        finally:
            if meter := _METER.get():
                meter.charge(perf_counter() - began + _STEP)

    def throw(self, *error: Any) -> Any:
        began = perf_counter()
        try:
            return self._work.throw(*error)
        finally:
            charge(perf_counter() - began + _STEP)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Any:
        return self._work.__await__()

    def __getattr__(self, name: str) -> Any:  # anyio and tracebacks look into a task's coroutine
        return getattr(self._work, name)


def _timed_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    return asyncio.Task(_Timed(work), loop=loop, **options)
