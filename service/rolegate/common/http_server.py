"""The HTTP server of the service, the proxy and the gateway: uvicorn, with size and time limits.

It runs on the caller's event loop, and leaves signals to the caller. A route may be direct: its
requests then skip ASGI, whose scope, events and layers would be a tenth of a tool call's cost.
"""

import asyncio
import math
import socket
import ssl
from collections.abc import Callable, Coroutine, Mapping
from contextlib import nullcontext
from time import monotonic
from typing import Any, NamedTuple

import httptools
import uvicorn
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import HEADER_VALUE_RE, STATUS_LINE, HttpToolsProtocol

from rolegate.common.acceptor import HEADER_BYTES, REQUEST_SECONDS, Acceptor, Connection

_HEADERS_TOO_LARGE = f"the headers are over the limit of {HEADER_BYTES:,} bytes"
_SLOWEST_UPLOAD = 100_000  # each time this many bytes of a body arrive, it gets another second
_IDLE_SECONDS = 75  # longer than a load balancer's usual 60, so that the balancer closes first
_CLOSE = b"connection: close\r\n"


class Route(NamedTuple):
    """Where a URL leads. `serve` gets a `kind`, and ends with `on_response_complete`."""

    serve: Callable[[Any], Coroutine[Any, Any, None]]
    kind: type["DirectRequest"]
    path_params: Mapping[str, str]
    query_string: bytes


FindRoute = Callable[[bytes], Route | None]


class DirectRequest:
    """A request and its response. To the connection, it looks like one of uvicorn's cycles."""

    more_body = True
    response_complete = disconnected = False
    message_event: asyncio.Event | None = None
    response_headers = b""

    def __init__(self, connection: "HttpConnection", route: Route) -> None:
        self.connection, self.route, self.body = connection, route, bytearray()
        self.fields, parser = connection.fields, connection.parser
        self.method = parser.get_method()
        self.keep_alive = parser.should_keep_alive() and parser.get_http_version() != "1.0"
        texts = iter(b"\n".join(self.fields).decode("latin-1").split("\n"))
        # Of a repeated header, this has the last copy.
        self.headers = dict(zip(map(str.lower, texts), map(str.strip, texts)))  # noqa: B905

    async def wait_for_body(self) -> None:
        """Waits until `body` has grown, or `more_body` or `disconnected` has changed."""
        if self.message_event is None and self.headers.get("expect", "").lower() == "100-continue":
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.message_event = asyncio.Event()
        self.connection.flow.resume_reading()
        await self.message_event.wait()

    def add_headers(self, headers: Mapping[str, str]) -> None:
        for name, value in headers.items():
            if HEADER_VALUE_RE.search(value.encode()):
                raise ValueError(f"the {name} header has a control character")
            self.response_headers += f"{name}: {value}\r\n".encode()

    def start(self, status: int, lines: bytes, body: bytes = b"") -> None:
        """Writes the head, with these further header lines, and the body's first part."""
        date = self.connection.server_state.default_headers[0][1]
        lines += self.response_headers if self.keep_alive else self.response_headers + _CLOSE
        parts = STATUS_LINE[status], date, lines, b"" if self.method == b"HEAD" else body
        self.write(b"%bdate: %b\r\n%b\r\n%b" % parts)

    def write(self, data: bytes) -> None:
        if not self.connection.transport.is_closing():
            self.connection.transport.write(data)

    def lose(self) -> None:
        """Is called if the connection closes before the response is complete."""


class HttpConnection(HttpToolsProtocol, Connection):
    """Limits the size of headers, and how long a client may take to send a request or to read."""

    cycle: Any  # the latest request, which may wait in the pipeline
    _answering: Any = None  # the request whose turn it is
    _overhead = 0  # how many bytes have arrived since the last byte of a body
    _receiving = False
    _unsent, _unsent_since = 0, 0.0

    def __init__(self, find_route: FindRoute, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._find_route, self._expires = find_route, monotonic() + _IDLE_SECONDS

    def connection_lost(self, exc: Exception | None) -> None:
        request, self.cycle, self._answering = self._answering, None, None
        super().connection_lost(exc)
        if request and not request.response_complete:
            request.disconnected = True
            if request.message_event:
                request.message_event.set()
            if isinstance(request, DirectRequest):
                request.lose()

    def data_received(self, data: bytes | memoryview) -> None:
        while data and not self.transport.is_closing():
            part, data, room = data, b"", HEADER_BYTES - self._overhead
            if len(part) > room:
                if room <= 0:
                    self.send_400_response(_HEADERS_TOO_LARGE)
                    return
                part, data = memoryview(part)[:room], memoryview(part)[room:]
            self._overhead += len(part)
            try:
                self.parser.feed_data(part)
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + part[upgrade.args[0] :] + data
        if self._receiving and (request := self.cycle) and request.more_body and request.body:
            if len(request.body) > HIGH_WATER_LIMIT and not request.response_complete:
                self.flow.pause_reading()
            if request.message_event:
                request.message_event.set()

    def _without_upgrade(self) -> bytes:
        """Returns the request's head, to parse again without its offer of another protocol.

        Java's client offers HTTP/2 by default, and the parser then skips the body.
        """
        headers = header_pairs(self.fields)
        lines = [b"%b:%b" % header for header in headers if header[0] != b"upgrade"]
        if len(lines) == len(headers):
            self.send_400_response("CONNECT is not supported")
        version = self.parser.get_http_version().encode()
        first = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
        self.parser, self._overhead = httptools.HttpRequestParser(self), 0
        return b"\r\n".join([first, *lines, b"", b""])

    def on_message_begin(self) -> None:
        self._receiving, self._expires = True, monotonic() + REQUEST_SECONDS
        self.url = b""
        self.fields: list[bytes] = []  # each header's name, and then its value

    def on_header(self, *field: bytes) -> None:
        self.fields += field

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        if route := self._find_route(self.url):
            earlier, self.cycle = self.cycle, route.kind(self, route)
            if earlier is None or earlier.response_complete:
                self._start_asgi_task(self.cycle, route.serve)
            else:
                self.flow.pause_reading()
                self.pipeline.appendleft((self.cycle, route.serve))  # type: ignore[arg-type]
        else:
            url = self.url
            super().on_message_begin()  # it makes the scope, and forgets the URL
            self.url = url
            self.headers += header_pairs(self.fields)
            expect = dict(self.headers).get(b"expect", b"")
            self.expect_100_continue = expect.lower() == b"100-continue"
            super().on_headers_complete()
        self.fields = []  # or trailers would count as headers

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self._answering = cycle
        task = self.loop.create_task(cycle.run_asgi(app) if app is self.app else app(cycle))
        task.add_done_callback(self.tasks.discard)
        self.tasks.add(task)

    def on_body(self, body: bytes) -> None:
        self._overhead = 0
        if not self.cycle.response_complete:
            self._expires += len(body) / _SLOWEST_UPLOAD
            self.cycle.body += body

    def on_message_complete(self) -> None:
        self._overhead, self._receiving = 0, False
        if request := self.cycle:
            request.more_body = False
            if request.response_complete:
                self._expires = monotonic() + _IDLE_SECONDS
            elif request.message_event:
                request.message_event.set()

    def on_response_complete(self) -> None:
        """Goes on to the next request. `is_overdue` saves uvicorn's timer for each one."""
        self._answering.response_complete = True
        if not self._receiving:
            self._expires = monotonic() + _IDLE_SECONDS
        if not self._answering.keep_alive:
            self.transport.close()
        elif self.pipeline and not self.transport.is_closing():
            self._start_asgi_task(*self.pipeline.pop())
        if self.flow.read_paused and not (self.pipeline or self.transport.is_closing()):
            self.flow.resume_reading()

    def is_busy(self) -> bool:
        request = self._answering
        if request is None or request.response_complete or request.more_body:
            return False
        return not self.flow.write_paused

    def is_overdue(self, now: float) -> bool:
        """Returns whether the client has stalled. The server may take any time to answer."""
        if (unsent := self.transport.get_write_buffer_size()) != self._unsent:
            self._unsent, self._unsent_since = unsent, now
        if unsent and not self._receiving:
            return now > self._unsent_since + _IDLE_SECONDS
        answering = self.cycle and not (self._receiving or self.cycle.response_complete)
        return now > self._expires and not answering


def header_pairs(fields: list[bytes]) -> list[tuple[bytes, bytes]]:
    each = iter(fields)
    return [*zip(map(bytes.lower, each), map(bytes.strip, each))]  # noqa: B905


class HttpServer:
    """Serves an ASGI app, without its lifespan. `tls` is called for each new connection.

    `find_route` returns a URL's direct route, if any. `max_connection_age` does not apply to those.
    """

    def __init__(
        self,
        app: Callable[..., Any],
        tls: Callable[[], ssl.SSLContext] | None = None,
        max_connection_age: float = 0,
        find_route: FindRoute = lambda url: None,
    ) -> None:
        config = uvicorn.Config(
            app,
            http=HttpConnection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="error",  # or anyone could fill the log by sending invalid requests
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_connection_max_age=math.ceil(max_connection_age) or None,
            callback_notify=self._drop_overdue,
            timeout_notify=0,
        )
        config.load()
        self._tls, self._find_route = tls, find_route
        self._server = uvicorn.Server(config)
        self._server.capture_signals = nullcontext  # type: ignore[assignment]
        self.running = self._server.server_state.tasks  # one for each request

    def start(self, bound: socket.socket) -> None:
        shared = {"config": self._server.config, "server_state": self._server.server_state}
        self._serving = asyncio.create_task(self._server.serve([]))
        self._acceptor = Acceptor(
            bound, lambda: HttpConnection(self._find_route, **shared, app_state={}), self._tls
        )

    async def run(self, bound: socket.socket) -> None:
        """Serves until it is cancelled."""
        self.start(bound)
        try:
            await asyncio.Event().wait()
        finally:
            await self.stop(1)

    async def stop(self, grace: float) -> None:
        """Stops listening, and cancels the requests that still run after `grace` seconds."""
        self._acceptor.close()
        self._server.config.timeout_graceful_shutdown = math.ceil(grace)
        self._server.should_exit = True
        await self._serving

    async def _drop_overdue(self) -> None:
        """Closes the connections that are past a time limit. uvicorn calls it every second."""
        now = monotonic()
        for connection in list(self._server.server_state.connections):
            if isinstance(connection, HttpConnection) and connection.is_overdue(now):
                connection.transport.abort()
