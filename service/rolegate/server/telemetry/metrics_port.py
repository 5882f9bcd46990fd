"""Serves /metrics from a thread of its own, so that it answers while the service is busy.

HttpServer needs the `http` extra, which metrics do not. This shares its acceptor and its limits.
"""

import asyncio
import socket
import sys
from contextlib import suppress
from http.client import HTTPException, parse_headers
from io import BytesIO
from threading import Thread
from wsgiref.handlers import SimpleHandler
from wsgiref.types import WSGIApplication

from rolegate.common import acceptor

_MOST_CONNECTIONS = 64


def serve_in_thread(app: WSGIApplication, bound: socket.socket) -> None:
    async def serve() -> None:
        acceptor.Acceptor(bound, lambda: _Scrape(app), most=_MOST_CONNECTIONS)
        await asyncio.Event().wait()

    bound.listen()  # so that a scrape can connect before the thread runs
    Thread(target=asyncio.run, args=[serve()], name="metrics", daemon=True).start()


class _Scrape(acceptor.Connection):
    """Answers one request, which has no body."""

    def __init__(self, app: WSGIApplication) -> None:
        self._app, self._head = app, b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport
        self._limit = asyncio.get_running_loop().call_later(
            acceptor.REQUEST_SECONDS, transport.abort
        )

    def connection_lost(self, exc: Exception | None) -> None:
        self._limit.cancel()

    def data_received(self, data: bytes) -> None:
        self._head += data
        if len(self._head) > acceptor.HEADER_BYTES:
            self.transport.abort()
        elif b"\n\r\n" in self._head or b"\n\n" in self._head:
            with suppress(ValueError, HTTPException):
                self.transport.write(self._answer())
            self.transport.close()

    def _answer(self) -> bytes:
        request, response = BytesIO(self._head), BytesIO()
        method, url, version = request.readline().decode("latin-1").split()
        headers, (path, _, query) = parse_headers(request), url.partition("?")
        environ = {
            "REQUEST_METHOD": method,
            "SERVER_PROTOCOL": version,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "HTTP_ACCEPT": headers.get("accept", ""),
            "HTTP_ACCEPT_ENCODING": headers.get("accept-encoding", ""),
        }
        _Handler(request, response, sys.stderr, environ).run(self._app)
        return response.getvalue()


class _Handler(SimpleHandler):
    def handle_error(self) -> None:
        """Leaves an error to the event loop's log, since a write to standard error could block."""
        raise
