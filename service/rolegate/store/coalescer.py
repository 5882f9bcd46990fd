"""Lets concurrent requests share one run of a query, without giving any a stale result."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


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
            self._runner = asyncio.create_task(self._run())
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
