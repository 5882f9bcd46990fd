"""Puts the MCP endpoint on the web: a router in front of other pages, /metrics, and serving."""

import asyncio
import hmac
import re
import resource
import signal
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from urllib.parse import unquote

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from rolegate.common.http_server import HttpServer
from rolegate.common.sockets import is_loopback
from rolegate.mcp.proxy.metrics import Metrics

GRACE_SECONDS = 10
_OPEN_FILES = 65_536


class Front:
    """Routes some paths to their apps without a framework's cost, and the rest to `others`.

    A path may hold parameters, as "/w/{workspace}/mcp/{server}" does, and matches with or without
    a final slash. A "/" in a parameter is written as %2F.
    """

    def __init__(self, routes: Mapping[str, ASGIApp], others: ASGIApp) -> None:
        self._others = others
        self._fixed: dict[str, ASGIApp] = {}
        self._patterns: list[tuple[re.Pattern[str], ASGIApp]] = []
        for path, app in routes.items():
            if "{" in path:
                self._patterns.append((compile_path(path.rstrip("/"))[0], app))
            else:
                self._fixed[unquote(path).rstrip("/")] = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._fixed.get(scope["path"].removesuffix("/")) or self._match(scope)
        await app(scope, receive, send)

    def _match(self, scope: Scope) -> ASGIApp:
        path = scope["raw_path"].decode("latin-1").removesuffix("/")
        for pattern, app in self._patterns:
            if found := pattern.match(path):
                scope["path_params"] = {k: unquote(v) for k, v in found.groupdict().items()}
                return app
        return self._others


async def serve(
    app: ASGIApp,
    listener: socket.socket,
    *,
    tls: Callable[[], ssl.SSLContext] | None = None,
    ready: Callable[[], None] = lambda: None,
    stopping: Callable[[], None] = lambda: None,
    until: Callable[[], Awaitable[object]] | None = None,
    grace: float = GRACE_SECONDS,
) -> None:
    """Serves until SIGINT or SIGTERM, or else until `until()` returns. Run it on uvloop.

    It then calls `stopping`, which must end the open streams, and gives requests time to finish.
    """
    _allow_many_connections()
    server = HttpServer(app, tls)
    until = until or _catch_signals().wait
    server.start(listener)
    try:
        ready()
        await until()
    finally:
        stopping()
        await server.stop(grace)


def _catch_signals() -> asyncio.Event:
    """The handlers stay, so that a second signal cannot end us before the upstreams are closed."""
    caught, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, caught.set)
    return caught


def _allow_many_connections() -> None:
    """Raises the soft limit on open files, whose usual 1,024 is too few for 200 people."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def scrape(metrics: Metrics, token: str | None, local: bool, request: Request) -> Response:
    """Serves /metrics. They reveal a team's activity, so a caller's key or JWT is not enough.

    Without `token`, they are served only if `local`: on loopback, with no balancer in front.
    """
    if token:
        scheme, _, sent = request.headers.get("authorization", "").partition(" ")
        if not (hmac.compare_digest(sent.encode(), token.encode()) and scheme.lower() == "bearer"):
            return Response(None, 401, {"WWW-Authenticate": 'Bearer realm="metrics"'})
    elif not (local and _is_direct(request)):
        return PlainTextResponse("To read metrics here, set ROLEGATE_METRICS_TOKEN.\n", 403)
    return metrics.response()


def _is_direct(request: Request) -> bool:
    """Returns whether a loopback request is really local, and not a tunnel or DNS rebinding."""
    forwarded = "forwarded" in request.headers or "x-forwarded-for" in request.headers
    return not forwarded and is_loopback(request.url.hostname or "")
