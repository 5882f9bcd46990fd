"""Serves PolicyService's two streams, limits their number, and ends them at shutdown."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TypeVar

from grpc.aio import EOF

from rolegate.app.application import POLICY_SERVICE, Application
from rolegate.model.errors import Exhausted, Outage
from rolegate.server.grpc.dispatcher import Context, Dispatcher
from rolegate.server.tokens import Level
from rolegate.v1.policy_pb2 import BatchCheckInvokeRequest

_T = TypeVar("_T")

MOST_STREAMS = 2000


class Streams:
    def __init__(self, application: Application, dispatcher: Dispatcher) -> None:
        self.stopping = False
        self._check_batch = application.handler(POLICY_SERVICE.methods_by_name["BatchCheckInvoke"])
        self._feed = application.feed
        self._admit = dispatcher.admit
        self._time_message = dispatcher.timer("StreamCheckInvoke")
        self._open: set[_Stream] = set()

    async def check(self, context: Context) -> None:
        """Answers one message at a time, so a client that stops reading cannot pile up answers."""
        with self._stream() as stream:
            while (message := await stream.idle(context.read)) is not EOF:
                started = perf_counter()
                call = self._admit(context, Level.FRONTEND)
                response = await self._check_batch(
                    BatchCheckInvokeRequest.FromString(message), call
                )
                if self._time_message:
                    self._time_message(perf_counter() - started)
                await context.write(response)

    async def watch(self, context: Context) -> None:
        with self._stream() as stream, self._feed.watch() as watcher:
            while True:
                change = await stream.idle(watcher.next)
                self._admit(context, Level.FRONTEND)
                await context.write(change)

    def stop(self) -> None:
        """Ends each stream once it has answered what it has read."""
        self.stopping = True
        for stream in self._open:
            stream.interrupt()

    @contextmanager
    def _stream(self) -> Iterator["_Stream"]:
        if len(self._open) >= MOST_STREAMS:
            raise Exhausted(f"the service is at its limit of {MOST_STREAMS:,} open streams")
        stream = _Stream(self)
        self._open.add(stream)
        try:
            yield stream
        finally:
            self._open.discard(stream)


class _Stream:
    """An open stream. Shutdown interrupts it while it is idle, or it would keep the server up."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._task = asyncio.current_task()
        self._idle = False

    async def idle(self, wait: Callable[[], Awaitable[_T]]) -> _T:
        try:
            self._idle = True
            if not self._streams.stopping:
                return await wait()
        except asyncio.CancelledError:
            if not self._streams.stopping:
                raise
        finally:
            self._idle = False
        raise Outage("the service is stopping")

    def interrupt(self) -> None:
        if self._idle and self._task is not None:
            self._task.cancel()
