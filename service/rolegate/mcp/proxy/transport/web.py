"""Puts the MCP endpoint on the web: a router in front of other pages, /metrics, and serving."""

import asyncio
import hmac
import socket
import ssl
from collections.abc import Awaitable, Callable, Sized
from functools import lru_cache
from urllib.parse import unquote

import httptools
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import compile_path
from starlette.types import ASGIApp

from rolegate.common.http_server import HttpServer, Route
from rolegate.common.signals import stop_on_signals
from rolegate.common.sockets import is_loopback
from rolegate.mcp.proxy.metrics import Metrics
from rolegate.mcp.proxy.transport.endpoint import McpEndpoint
from rolegate.mcp.proxy.transport.exchange import Exchange
from rolegate.mcp.proxy.transport.tokens import token_in

GRACE_SECONDS = 10


class Front:
    """Finds the URLs that lead to the endpoint.

    A path may hold parameters, as "/w/{workspace}/mcp/{server}" does, and matches with or without
    a final slash. A "/" in a parameter is written as %2F.
    """

    def __init__(self, endpoint: McpEndpoint, *paths: str) -> None:
        self._endpoint = endpoint
        self._fixed = {unquote(path).rstrip("/") for path in paths if "{" not in path}
        self._patterns = [compile_path(path.rstrip("/"))[0] for path in paths if "{" in path]
        self.find = lru_cache(256)(self._find)

    def close(self) -> None:
        """Leaves every later request to the ASGI app."""
        self._fixed, self._patterns = set(), []
        self.find.cache_clear()

    def _find(self, url: bytes) -> Route | None:
        parts = httptools.parse_url(url)
        path = (parts.path or b"").decode("ascii").removesuffix("/")
        found = next(filter(None, (pattern.match(path) for pattern in self._patterns)), None)
        if not found and unquote(path) not in self._fixed:
            return None
        params = {name: unquote(text) for name, text in found.groupdict().items()} if found else {}
        return Route(self._endpoint.serve, Exchange, params, parts.query or b"")


async def serve(
    front: Front,
    others: ASGIApp,
    listener: socket.socket,
    *,
    tls: Callable[[], ssl.SSLContext] | None = None,
    ready: Callable[[], None] = lambda: None,
    stopping: Callable[[], None] = lambda: None,
    until: Callable[[], Awaitable[object]] | None = None,
    drain: Callable[[Sized], Awaitable[None]] | None = None,
    grace: float = GRACE_SECONDS,
) -> None:
    """Serves until SIGINT or SIGTERM, or else until `until()` returns. Run it on uvloop.

    It then calls `stopping`, which must end the open streams, and gives requests time to finish.
    Before that, while it still listens, it awaits `drain` with the requests that are running.
    """
    server = HttpServer(others, tls, find_route=front.find)
    until = until or stop_on_signals(asyncio.Event()).wait
    server.start(listener)
    try:
        ready()
        await until()
        if drain:
            await drain(server.running)
    finally:
        stopping()
        await server.stop(grace)


async def scrape(
    metrics: Metrics, token: str | None, local: bool, request: Request, *, setting: str
) -> Response:
    """Serves /metrics. They reveal a team's activity, so a caller's key or JWT is not enough.

    Without `token`, they are served only if `local`: on loopback, with no balancer in front.
    `setting` is where the operator gives that token.
    """
    if token:
        sent = token_in(request.headers.get("authorization", ""))
        if not hmac.compare_digest(sent.encode(), token.encode()):
            return Response(None, 401, {"WWW-Authenticate": 'Bearer realm="metrics"'})
    elif not (local and _is_direct(request)):
        return PlainTextResponse(f"To read metrics here, set {setting}.\n", 403)
    return metrics.response()


def _is_direct(request: Request) -> bool:
    """Returns whether a loopback request is really local, and not a tunnel or DNS rebinding."""
    forwarded = "forwarded" in request.headers or "x-forwarded-for" in request.headers
    return not forwarded and is_loopback(request.url.hostname or "")
