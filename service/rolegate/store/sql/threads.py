"""Runs blocking database work for the event loop, and ends it when its caller has gone."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Lock, Thread
from typing import Any, TypeVar

import sqlalchemy as sa

from rolegate.model.errors import Outage

_T = TypeVar("_T")


class Threads:
    """Work waits here, and not in the pool's queue, which would keep it after its caller left."""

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


class Attempt:
    """One write. Abandoned, it would keep its lock, and a grant could land after a revocation."""

    def __init__(self) -> None:
        self._abandoned = False
        self._postgresql: Any = None  # the driver's connection, while the write has it
        self._lock = Lock()

    @contextmanager
    def on(self, connection: sa.Connection) -> Iterator[None]:
        sa.event.listen(connection, "before_cursor_execute", self.require_caller)
        if connection.dialect.name == "postgresql":
            self._postgresql = connection.connection.driver_connection
        try:
            yield
        finally:
            with self._lock:  # or the cancellation could hit the connection's next user
                self._postgresql = None

    def require_caller(self, *_: object) -> None:
        if self._abandoned:
            raise Outage("the caller gave up")

    def abandon(self) -> None:
        self._abandoned = True
        if self._postgresql is not None:
            Thread(target=self._cancel, name="database-cancel", daemon=True).start()

    def _cancel(self) -> None:
        # If this fails, the write still ends at its next statement.
        with self._lock, suppress(Exception):
            if self._postgresql is not None:
                self._postgresql.cancel_safe(timeout=2)
