"""The HTTP server: uvicorn, on the worker's own event loop."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace
from math import ceil
from time import monotonic

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rolegate.common.sockets import renewing
from rolegate.server.certificates import Certificates
from rolegate.server.http.routes import Routes
from rolegate.server.listeners import Listener

_HEADER_BYTES = 64 * 1024
_REQUEST_SECONDS = 10.0  # from a request's first byte to its last
_IDLE_SECONDS = 75  # longer than a load balancer's usual 60, so that the balancer closes first


class _LimitedProtocol(HttpToolsProtocol):
    """Limits the size of headers, and the time that a request may take to arrive."""

    _overhead = 0  # how many bytes have arrived since the last byte of a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.expires = monotonic() + _IDLE_SECONDS
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            if not (room := _HEADER_BYTES - self._overhead):
                self.send_400_response(f"the headers are over the limit of {_HEADER_BYTES:,} bytes")
                return
            part, data = data[:room], data[room:]
            self._overhead += len(part)
            super().data_received(part)

    def on_message_begin(self) -> None:
        self.expires = monotonic() + _REQUEST_SECONDS
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._overhead = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._overhead, self.expires = 0, monotonic() + _IDLE_SECONDS + _REQUEST_SECONDS
        super().on_message_complete()


class HttpServer:
    def __init__(
        self, routes: Routes, certificates: Certificates | None, share_port: bool, max_age: float
    ) -> None:
        config = uvicorn.Config(
            routes,
            http=_LimitedProtocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="error",  # or anyone could fill the log by sending invalid_rows
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            limit_connection_max_age=ceil(max_age) or None,
            callback_notify=self._drop_expired,
            timeout_notify=0,
        )
        config.load()
        config.ssl = renewing(lambda: certificates.context) if certificates else None
        self._server = uvicorn.Server(config)
        self._server.capture_signals = nullcontext  # type: ignore[assignment]  # the worker handles them
        self._share_port = share_port

    def start(self, listener: Listener) -> Listener:
        """Returns the listener with the port that it got."""
        bound = listener.bind(shared=self._share_port)
        bound.listen(self._server.config.backlog)
        self._serving = asyncio.create_task(self._server.serve([bound]))
        return replace(listener, port=bound.getsockname()[1])

    async def stop(self, grace: float) -> None:
        self._server.config.timeout_graceful_shutdown = ceil(grace)
        self._server.should_exit = True
        await self._serving

    async def _drop_expired(self) -> None:
        """Closes the connections that are past their time limit. uvicorn calls it every second."""
        now = monotonic()
        for connection in list(self._server.server_state.connections):
            if isinstance(connection, _LimitedProtocol) and connection.expires < now:
                connection.transport.abort()
