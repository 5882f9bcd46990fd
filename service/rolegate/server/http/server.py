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
_TO_SEND = 10.0  # seconds, from a request's first byte to its last
_IDLE = 75  # longer than a balancer's usual 60 seconds, so that it is the one to close


class _Bounded(HttpToolsProtocol):
    """uvicorn limits neither the size of headers nor the time that a request takes to arrive."""

    _overhead = 0  # the bytes since the last that was part of a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.expires = monotonic() + _IDLE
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
        self.expires = monotonic() + _TO_SEND
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._overhead = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._overhead, self.expires = 0, monotonic() + _IDLE + _TO_SEND
        super().on_message_complete()


class HttpServer:
    def __init__(
        self, routes: Routes, certificates: Certificates | None, share_port: bool, max_age: float
    ) -> None:
        config = uvicorn.Config(
            routes,
            http=_Bounded,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="error",  # or anyone could fill the log by sending junk
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE,
            limit_connection_max_age=ceil(max_age) or None,
            callback_notify=self._drop_expired,
            timeout_notify=0,
        )
        config.load()
        config.ssl = renewing(lambda: certificates.context) if certificates else None
        self._server = uvicorn.Server(config)
        self._server.capture_signals = nullcontext  # type: ignore[assignment]  # the worker has them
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
        """uvicorn calls this once a second."""
        now = monotonic()
        for connection in list(self._server.server_state.connections):
            if isinstance(connection, _Bounded) and connection.expires < now:
                connection.transport.abort()
