"""Shares one query among concurrent requests, and runs blocking work in threads."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import Context
from typing import Generic, TypeVar

from rolegate.common.semaphores import Semaphores
from rolegate.model.cancellation import CANCELLATION, Cancellation
from rolegate.store.fairness import TICKET, Work

_T = TypeVar("_T")

_PATIENCE = 0.03  # seconds for which calls wait for a load, before they read only what they need


class Coalescer(Generic[_T]):
    """Gives each caller the outcome of a run of `work` that began after their call.

    Runs never overlap: everyone who calls during one run shares the next.
    """

    def __init__(self, work: Callable[[], Awaitable[_T]]) -> None:
        self._work = work
        self._waiting: list[asyncio.Future[_T]] = []
        self._runner: asyncio.Task[None] | None = None

    def __call__(self) -> asyncio.Future[_T]:
        outcome: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._waiting.append(outcome)
        if len(self._waiting) % 1024 == 0:  # a run is stuck, and callers have given up
            self._waiting = [waiting for waiting in self._waiting if not waiting.done()]
        if self._runner is None:
            # The run is for everyone, so it must not count as the first caller's work.
            self._runner = asyncio.create_task(self._run(), context=Context())
        return outcome

    async def _run(self) -> None:
        while self._waiting:
            served, self._waiting = self._waiting, []
            try:
                result = await self._work()
            except Exception as error:
                for outcome in served:
                    if not outcome.done():
                        outcome.set_exception(error)
            else:
                for outcome in served:
                    if not outcome.done():
                        outcome.set_result(result)
        self._runner = None


class SlowLoad(Coalescer[_T]):
    """A Coalescer for work that can take long, such as loading a large change."""

    def __init__(self, work: Callable[[], Awaitable[_T]]) -> None:
        self._since: float | None = None  # when the present run began
        self._timer: asyncio.TimerHandle | None = None

        async def timed() -> _T:
            self._since = time.monotonic()
            try:
                return await work()
            finally:
                self._since = None

        super().__init__(timed)

    def start_soon(self) -> None:
        """Starts a run that nobody waits for, once the call at hand has had time to finish."""

        def start() -> None:
            self._timer = None
            self().cancel()

        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_PATIENCE / 3, start)

    async def if_quick(self, extra_seconds: float = 0) -> _T | None:
        """Starts a run, but returns None instead of waiting once the present run proves slow."""
        outcome, now = self(), time.monotonic()
        try:
            if (left := (self._since or now) + _PATIENCE + extra_seconds - now) > 0:
                await asyncio.wait([outcome], timeout=left)
        finally:
            unfinished = outcome.cancel()  # which only ends this wait for it
        return None if unfinished else outcome.result()


class Threads:
    """A thread pool at which people and workspaces take turns. See `fairness.py`.

    One person's work gets one thread, and one workspace's all but one. When a caller is cancelled,
    their waiting work is dropped, and their running work ends at its next SQL statement or
    `cancellable` loop.
    """

    def __init__(self, count: int, name: str) -> None:
        self._pool, self._count = ThreadPoolExecutor(count, name), count
        # Work waits at three semaphores in turn. So however much one party has waiting, only its
        # share is ever in the queue for the next.
        self._people, self._workspaces = Semaphores(), Semaphores()
        self._free = asyncio.Semaphore(count)

    async def run(self, work: Callable[[], _T]) -> _T:
        ticket, cancellation, context = TICKET.get(), Cancellation(), Context()
        context.run(CANCELLATION.set, cancellation)
        with ExitStack() as taken:
            if ticket:
                party, all_but_one = ticket.party, max(1, self._count - 1)
                await _take(self._people.of(party.person, 1 if party.paced else all_but_one), taken)
                await ticket.rest()
                if party.workspace:
                    await _take(self._workspaces.of(party.workspace, all_but_one), taken)
            await _take(self._free, taken)
            running = self._pool.submit(context.run, (measured := Work()).run, work)
            if ticket:
                taken.callback(ticket.charge_for, measured)
            # The thread stays taken until the work ends, which can be after its caller has gone.
            loop, release = asyncio.get_running_loop(), taken.pop_all().close
        running.add_done_callback(lambda _: loop.call_soon_threadsafe(release))
        try:
            return await asyncio.wrap_future(running)
        finally:
            cancellation.requested = True

    def close(self) -> None:
        self._pool.shutdown()


async def _take(semaphore: asyncio.Semaphore, taken: ExitStack) -> None:
    await semaphore.acquire()
    taken.callback(semaphore.release)
