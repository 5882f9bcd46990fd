"""One HTTP request and its response, and each person's share of those in flight."""

import asyncio
from collections.abc import Mapping
from time import monotonic
from typing import Any

from starlette.datastructures import QueryParams

from rolegate.common.http_server import DirectRequest
from rolegate.mcp._time_shares import Meter, Turn, charge
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.transport.session import MOST_CALLS, Call, Cancelled, evicted
from rolegate.mcp.proxy.transport.wire import Rejected, encode, too_large

LARGE = 64 * 1024  # bytes; a smaller body is limited only by the number of requests
_MOST_UNSENT, _MOST_UNSENT_BYTES = 1000, 1024 * 1024  # beyond these, a stream drops notifications
_JSON = b"content-type: application/json\r\ncontent-length: %d\r\n"
_STREAM = (
    b"content-type: text/event-stream\r\ncache-control: no-cache, no-transform\r\n"
    b"x-accel-buffering: no\r\ntransfer-encoding: chunked\r\n"
)


class Share:
    """One person's requests in flight, and the bytes that they hold. The oldest make room."""

    def __init__(self, most_bytes: int) -> None:
        self.held: dict[Exchange, int] = {}
        self._room = most_bytes

    def add(self, exchange: "Exchange") -> None:
        if len(self.held) >= MOST_CALLS:
            self._evict(next(iter(self.held)))
        self.held[exchange] = 0
        exchange.share = self

    def hold(self, exchange: "Exchange", size: int) -> None:
        if exchange in self.held:
            self.held[exchange] += size
            self._room -= size
            if self._room < 0:
                for other, held in list(self.held.items()):
                    if self._room < 0 and held > LARGE and other is not exchange:
                        self._evict(other)

    def remove(self, exchange: "Exchange") -> None:
        self._room += self.held.pop(exchange, 0)

    def _evict(self, exchange: "Exchange") -> None:
        self.remove(exchange)
        exchange.evict()


class Exchange(DirectRequest):
    """The response is plain JSON, unless something must be sent before the answer is ready.

    It is also a handler's `ctx.request`, with the parts of Starlette's request that they read.
    """

    scope: dict[str, Any]
    path_params: Mapping[str, str]
    meter: Meter
    request_id: int | str | None = None
    share: Share | None = None
    call: Call | None = None
    streaming = False
    silent_since = 0.0
    _unsent: tuple[bytes, ...] = ()
    _unsent_bytes = 0
    _writer: asyncio.Task[None] | None = None
    _listening: asyncio.Event | None = None
    _turn: Turn | None = None

    @property
    def query_params(self) -> QueryParams:
        return QueryParams(self.route.query_string)

    async def read(self, limit: int) -> None:
        """Waits for the whole body. Raises Rejected, without reading on, if it is over `limit`."""
        declared, held = self.headers.get("content-length", "").lstrip("0"), 0
        while max(size := len(self.body), int(declared or 0)) <= limit:
            self._hold(size - held)
            charge(size=size - held)
            if not self.more_body:
                return
            if self.disconnected:
                raise Cancelled
            held = size
            await self.wait_for_body()
        raise too_large(limit)

    async def wait_for(self, turn: Turn) -> None:
        """Raises Cancelled if the client leaves meanwhile, or Rejected if this has to make room."""
        self._turn = turn
        if self.disconnected:
            self.lose()
        await turn

    def put(self, message: Json) -> None:
        has_room = len(self._unsent) < _MOST_UNSENT and self._unsent_bytes < _MOST_UNSENT_BYTES
        if has_room or "id" in message:
            self._queue(b"event: message\r\ndata: %b\r\n\r\n" % encode(message))

    async def ready(self) -> None:
        if self._writer:
            await asyncio.wait([self._writer])

    def ping(self) -> None:
        """Sends a comment, so that a balancer does not take the connection for dead."""
        if not self._writer and (self._listening or (self.call and self.call.task)):
            self.start_stream()

    def start_stream(self) -> None:
        self._queue(b": ping\r\n\r\n")

    async def stay_open(self) -> None:
        """Streams what is put, until `end` is called or the client leaves."""
        self._listening = asyncio.Event()
        self.start_stream()
        if not self.disconnected:
            await self._listening.wait()

    def end(self) -> None:
        if self._listening:
            self._listening.set()
            self._listening = None

    def respond(self, status: int, reply: Json | None) -> bool:
        """Sends the answer, and returns whether `finish` must follow. A stream has no `status`."""
        if self.streaming:
            if reply:
                self.put(reply)
            return True
        body = b"" if reply is None else encode(reply)
        self.start(status, _JSON % len(body) if body else b"content-length: 0\r\n", body)
        if len(body) > LARGE or self.connection.flow.write_paused:
            self._hold(len(body))
            return True
        return False

    async def finish(self) -> None:
        """Waits for a slow reader, so that what they have not read stays in their share."""
        await self.ready()
        await self.connection.flow.drain()
        if self.streaming:
            self.write(b"0\r\n\r\n")

    def evict(self) -> None:
        if self._turn and not self._turn.done():
            message = "You have too many requests in flight, so this one did not run."
            self._turn.set_exception(Rejected(429, message, headers={"retry-after": "1"}))
            return
        running = self.call and self.call.task
        if self.call:
            self.call.stop(evicted())
        if self._writer or not running:  # it is waiting for the client
            self.connection.transport.abort()

    def lose(self) -> None:
        self.end()
        if self._turn and not self._turn.done():
            self._turn.set_exception(Cancelled())
        elif self.call and self.call.session:
            self.call.close()  # before 2026-07-28, a lost connection does not cancel a call
        elif self.call:
            self.call.stop(Cancelled())

    def _hold(self, size: int) -> None:
        if self.share:
            self.share.hold(self, size)

    def _queue(self, event: bytes) -> None:
        if self.disconnected or self.response_complete:
            return
        if not self.streaming:
            self.streaming = True
            self.start(200, _STREAM)
        self.silent_since = monotonic()
        self._unsent += (event,)
        self._unsent_bytes += len(event)
        self._writer = self._writer or asyncio.create_task(self._write_events())
        self._hold(len(event))

    async def _write_events(self) -> None:
        while events := b"".join(self._unsent):
            self._unsent, self._unsent_bytes = (), 0
            self.write(b"%x\r\n%b\r\n" % (len(events), events))
            await self.connection.flow.drain()
            self._hold(-len(events))
        self._writer = None
