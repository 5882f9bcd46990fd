"""Runs blocking work in threads for the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")


class Threads:
    """A thread pool that drops waiting work when its caller is cancelled.

    Work waits at a semaphore, since the executor's own queue would keep it in memory.
    """

    def __init__(self, count: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(count, name)
        self._free = asyncio.Semaphore(count)

    async def run(self, work: Callable[[], _T]) -> _T:
        await self._free.acquire()
        loop, running = asyncio.get_running_loop(), self._pool.submit(work)
        running.add_done_callback(lambda _: loop.call_soon_threadsafe(self._free.release))
        return await asyncio.wrap_future(running)

    def close(self) -> None:
        self._pool.shutdown()
