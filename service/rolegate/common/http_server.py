"""The HTTP server of the service, the proxy and the gateway: uvicorn, with size and time limits.

It runs on the caller's event loop, and leaves signals to the caller.
"""

import asyncio
import math
import socket
import ssl
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from time import monotonic
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from rolegate.common.sockets import renewing

_HEADER_BYTES = 64 * 1024
_REQUEST_SECONDS = 10.0  # from a request's first byte to its last
_SLOWEST_UPLOAD = 100_000  # each time this many bytes of a body arrive, it gets another second
_IDLE_SECONDS = 75  # longer than a load balancer's usual 60, so that the balancer closes first
_STATE = "rolegate.connection"


class HttpConnection(HttpToolsProtocol):
    """Limits the size of headers, and how long a client may take to send a request or to read."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.on_close: set[Callable[[], None]] = set()
        self.app_state = {_STATE: self}
        self._overhead = 0  # how many bytes have arrived since the last byte of a body
        self._receiving = False
        self._expires = monotonic() + _IDLE_SECONDS
        self._unsent, self._unsent_since = 0, 0.0
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for callback in list(self.on_close):
            callback()

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            if (room := _HEADER_BYTES - self._overhead) <= 0:
                self.send_400_response(f"the headers are over the limit of {_HEADER_BYTES:,} bytes")
                return
            part, data = data[:room], data[room:]
            self._overhead += len(part)
            try:
                self.parser.feed_data(part)
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + part[upgrade.args[0] :] + data

    def _without_upgrade(self) -> bytes:
        """Returns the request's head, to parse again without its offer of another protocol.

        Java's client offers HTTP/2 by default, and the parser then skips the body.
        """
        lines = [b"%b:%b" % header for header in self.headers if header[0] != b"upgrade"]
        if len(lines) == len(self.headers):
            self.send_400_response("CONNECT is not supported")
        version = self.parser.get_http_version().encode()
        first = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
        self.parser, self._overhead = httptools.HttpRequestParser(self), 0
        return b"\r\n".join([first, *lines, b"", b""])

    def on_message_begin(self) -> None:
        self._receiving, self._expires = True, monotonic() + _REQUEST_SECONDS
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._overhead = 0
        if not self.cycle.response_complete:
            self._expires += len(body) / _SLOWEST_UPLOAD
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._overhead, self._receiving = 0, False
            self._expires = monotonic() + _IDLE_SECONDS
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self._receiving:
            self._expires = monotonic() + _IDLE_SECONDS
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():  # `is_overdue` saves uvicorn's timer for each request
            self.flow.resume_reading()

    def respond(
        self, send: object, status: int, headers: Iterable[tuple[bytes, bytes]], body: bytes
    ) -> bool:
        """Writes a whole response at a fraction of `send`'s cost, and returns whether it could.

        The headers are not checked, so none may come from a request.
        """
        cycle = self.cycle
        is_usual = send == cycle.send and cycle.keep_alive and cycle.scope["method"] == "POST"
        if not is_usual or self.flow.write_paused or self.transport.is_closing():
            return False
        lines = b"\r\n".join(map(b": ".join, (*cycle.default_headers, *headers)))
        self.transport.write(b"%b%b\r\n\r\n%b" % (STATUS_LINE[status], lines, body))
        cycle.response_started = cycle.response_complete = True
        self.on_response_complete()
        return True

    def is_overdue(self, now: float) -> bool:
        """Returns whether the client has stalled. The server may take any time to answer."""
        if (unsent := self.transport.get_write_buffer_size()) != self._unsent:
            self._unsent, self._unsent_since = unsent, now
        if unsent and not self._receiving:
            return now > self._unsent_since + _IDLE_SECONDS
        answering = self.cycle and not (self._receiving or self.cycle.response_complete)
        return now > self._expires and not answering


def connection_of(scope: Mapping[str, Any]) -> HttpConnection | None:
    """Returns a request's connection, or None if another kind of server received it."""
    connection: HttpConnection | None = scope["state"].get(_STATE) if "state" in scope else None
    return connection


class HttpServer:
    """Serves an ASGI app, without its lifespan. `tls` is called for each new connection."""

    def __init__(
        self,
        app: Callable[..., Any],
        tls: Callable[[], ssl.SSLContext] | None = None,
        max_connection_age: float = 0,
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
        config.ssl = renewing(tls) if tls else None
        self._server = uvicorn.Server(config)
        self._server.capture_signals = nullcontext  # type: ignore[assignment]

    def start(self, bound: socket.socket) -> None:
        # Connections inherit this. Without it, a response's second packet waits 40 ms for an ACK.
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound.listen(self._server.config.backlog)
        self._serving = asyncio.create_task(self._server.serve([bound]))

    async def stop(self, grace: float) -> None:
        """Stops listening, and cancels the requests that still run after `grace` seconds."""
        self._server.config.timeout_graceful_shutdown = math.ceil(grace)
        self._server.should_exit = True
        await self._serving

    async def _drop_overdue(self) -> None:
        """Closes the connections that are past a time limit. uvicorn calls it every second."""
        now = monotonic()
        for connection in list(self._server.server_state.connections):
            if isinstance(connection, HttpConnection) and connection.is_overdue(now):
                connection.transport.abort()
