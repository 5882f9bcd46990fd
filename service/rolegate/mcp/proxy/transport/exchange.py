"""One HTTP request and its response, and each person's share of those in flight."""

import asyncio
from collections.abc import Mapping
from time import monotonic

from starlette.types import Receive, Scope, Send

from rolegate.common.http_server import connection_of
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.metrics import Metrics
from rolegate.mcp.proxy.transport.session import MOST_CALLS, Call, Cancelled, evicted
from rolegate.mcp.proxy.transport.wire import encode, too_large

Headers = list[tuple[bytes, bytes]]

_MOST_UNSENT, _MOST_UNSENT_BYTES = 1000, 1024 * 1024  # beyond these, a stream drops notifications
_LARGE = 64 * 1024  # bytes; a socket takes anything smaller at once
_JSON = (b"content-type", b"application/json")
_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


class Share:
    """One person's requests in flight, and the bytes that they hold. The oldest make room."""

    def __init__(self, most_bytes: int) -> None:
        self.held: dict[Exchange, int] = {}
        self._room = most_bytes

    def add(self, exchange: "Exchange") -> None:
        if len(self.held) >= MOST_CALLS:
            self._evict(next(iter(self.held)))
        self.held[exchange] = 0

    def hold(self, exchange: "Exchange", size: int) -> None:
        if exchange in self.held:
            self.held[exchange] += size
            self._room -= size
            if self._room < 0:
                for other, held in list(self.held.items()):
                    if self._room < 0 and held > _LARGE and other is not exchange:
                        self._evict(other)

    def remove(self, exchange: "Exchange") -> None:
        self._room += self.held.pop(exchange, 0)

    def _evict(self, exchange: "Exchange") -> None:
        self.remove(exchange)
        exchange.evict()


class Exchange:
    """The response is plain JSON, unless something must be sent before the answer is ready."""

    share: Share | None = None
    call: Call | None = None
    ends_with_connection = True  # before 2026-07-28, a lost connection does not cancel a call
    streaming = False
    _started = False
    _gone = False
    _unsent_bytes = 0
    _writer: asyncio.Task[None] | None = None
    _listening: asyncio.Event | None = None

    def __init__(self, scope: Scope, receive: Receive, send: Send, metrics: Metrics) -> None:
        self.scope = scope
        self.headers: Headers = []  # for the response
        self.silent_since = monotonic()
        self._receive, self._send, self._metrics = receive, send, metrics
        self._unsent: list[bytes] = []
        if connection := connection_of(scope):
            connection.on_close.add(self._lose)
            self._gone = connection.transport.is_closing()
        self._connection = connection

    async def read(self, declared: str, limit: int) -> bytes:
        """Returns the body. Raises Rejected, without reading on, if it is over `limit` bytes."""
        if len(digits := declared.lstrip("0")) > 18 or int(digits or 0) > limit:
            raise too_large(limit)
        parts, size, more = [], 0, True
        while more:
            message = await self._receive()
            if message["type"] != "http.request":
                raise Cancelled
            part, more = message.get("body", b""), message.get("more_body", False)
            if (size := size + len(part)) > limit:
                raise too_large(limit)
            parts.append(part)
            self._hold(len(part))
        return b"".join(parts)

    def begin(self, call: Call) -> Call:
        if self._gone:
            raise Cancelled
        self.call = call
        return call

    def put(self, message: Json) -> None:
        has_room = len(self._unsent) < _MOST_UNSENT and self._unsent_bytes < _MOST_UNSENT_BYTES
        if has_room or "id" in message:
            self._queue(b"event: message\r\ndata: %b\r\n\r\n" % encode(message))

    async def ready(self) -> None:
        if self._writer:
            await asyncio.wait([self._writer])

    def keep_alive(self) -> None:
        """Sends a comment, so that a balancer does not take the connection for dead."""
        if not self._writer and (self._listening or (self.call and self.call.task)):
            self.start_stream()

    def start_stream(self) -> None:
        self._queue(b": ping\r\n\r\n")

    async def stay_open(self) -> None:
        """Streams what is put, until `end` is called or the client leaves."""
        self._listening = asyncio.Event()
        self.start_stream()
        if not self._gone:
            await self._listening.wait()

    def end(self) -> None:
        if self._listening:
            self._listening.set()
            self._listening = None

    async def respond(
        self, status: int, reply: Json | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        """Sends the answer. If a stream has begun, it is too late for `status` and `headers`."""
        if self.streaming:
            if reply:
                self.put(reply)
            await self.ready()
        else:
            body = b"" if reply is None else encode(reply)
            added = [(b"content-length", b"%d" % len(body))]
            if body:
                added.append(_JSON)
            if headers:
                added += [(name.encode(), value.encode()) for name, value in headers.items()]
            elif (
                len(body) <= _LARGE
                and self._connection
                and self._connection.respond(self._send, status, self.headers + added, body)
            ):
                self._metrics.count_response(status)
                return
            await self._start(status, added)
            if len(body) <= _LARGE:
                await self._send({"type": "http.response.body", "body": body})
                return
            self._hold(len(body))
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
        # This waits for a slow reader, so what they have not read stays in their share.
        await self._send({"type": "http.response.body"})

    def evict(self) -> None:
        running = self.call and self.call.task
        if self.call:
            self.call.stop(evicted())
        if self._connection and (self._writer or not running):  # it is waiting for the client
            self._connection.transport.abort()

    def close(self) -> None:
        self._gone, self.call = True, None
        if self._writer:
            self._writer.cancel()
        if self._connection:
            self._connection.on_close.discard(self._lose)

    def _lose(self) -> None:
        self._gone = True
        self.end()
        if self.call and self.ends_with_connection:
            self.call.stop(Cancelled())
        elif self.call:
            self.call.close()

    def _hold(self, size: int) -> None:
        if self.share:
            self.share.hold(self, size)

    def _queue(self, event: bytes) -> None:
        if not self._gone:
            self.streaming, self.silent_since = True, monotonic()
            self._unsent.append(event)
            self._unsent_bytes += len(event)
            self._writer = self._writer or asyncio.create_task(self._write())
            self._hold(len(event))

    async def _write(self) -> None:
        try:
            if not self._started:
                await self._start(200, _STREAM)
            while events := b"".join(self._unsent):
                self._unsent, self._unsent_bytes = [], 0
                await self._send({"type": "http.response.body", "body": events, "more_body": True})
                if len(events) > _LARGE:  # wait for the reader, as `respond` does
                    await self._send({"type": "http.response.body", "more_body": True})
                self._hold(-len(events))
        finally:
            self._writer = None

    async def _start(self, status: int, added: Headers) -> None:
        self._started = True
        self._metrics.count_response(status)
        headers = self.headers + added
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
