"""Serves a guarded server over HTTP. Every URL that it gives out comes from `Http.url`."""

import hmac
import signal
import socket
import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import unquote

import uvicorn
from mcp.server.auth.middleware.auth_context import AuthContextMiddleware
from mcp.server.auth.middleware.bearer_auth import BearerAuthBackend, RequireAuthMiddleware
from mcp.server.auth.routes import cors_middleware
from mcp.server.context import ServerMiddleware
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from pydantic import AnyHttpUrl
from starlette.applications import Starlette
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from rolegate.client.interface import AccountClient
from rolegate.common.sockets import is_loopback, renewing
from rolegate.mcp._tokens import OutageResponses, TokenVerifier
from rolegate.mcp.proxy.auth import BearerVerifier, Issuer, ScopeMode, SignIn
from rolegate.mcp.proxy.metrics import Metrics
from rolegate.mcp.proxy.step_up import StepUp, follow_request
from rolegate.pages.urls import origin_of

_METADATA = "/.well-known/oauth-protected-resource"


@dataclass(frozen=True, kw_only=True)
class Http:
    """The proxy's HTTP settings."""

    listener: socket.socket
    url: str  # the public URL
    local: bool  # on loopback, with no balancer in front
    tls: Callable[[], ssl.SSLContext] | None  # called for each new connection
    origins: Sequence[str]  # other origins that CORS allows
    issuer: Issuer | None
    scopes: ScopeMode
    metrics_token: str | None = field(repr=False)


async def serve(
    server: Server[Any],
    client: AccountClient,
    http: Http,
    metrics: Metrics,
    ready: Callable[[], None],
    stopping: Callable[[], None],
) -> None:
    """Serves until SIGINT or SIGTERM."""

    class Web(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            stopping()
            await super().shutdown(sockets)

    app = _app(server, client, http, metrics)
    # By default uvicorn uses httptools if it is installed, which has no limit on header size.
    config = uvicorn.Config(
        app, http="h11", log_config=None, access_log=False, timeout_graceful_shutdown=10
    )
    config.load()
    config.ssl = renewing(http.tls) if http.tls else None
    web = Web(config)
    # uvicorn re-raises the signal after it stops, which would kill us before the upstream closes.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(web, "should_exit", True))
    ready()
    await web.serve([http.listener])


def _app(server: Server[Any], client: AccountClient, http: Http, metrics: Metrics) -> Starlette:
    public = AnyHttpUrl(http.url)
    # Host is not validated: balancers rewrite it, and a DNS-rebinding page has no token.
    security = TransportSecuritySettings(
        validate_host=False, allowed_origins=[origin_of(public), *http.origins]
    )
    sessions = StreamableHTTPSessionManager(server, security_settings=security)
    routes = [Route("/healthz", _health), Route("/metrics", partial(_scrape, http, metrics))]

    # Build the middleware stack from the innermost layer outwards.
    endpoint: ASGIApp = sessions.handle_request
    _add_observer(server, metrics.count_request)
    if http.issuer:
        sign_in = SignIn(http.url, http.issuer, http.scopes, client)
        if http.scopes == "step-up":
            _add_observer(server, follow_request)
            endpoint = StepUp(endpoint, http.issuer.scope_names, str(sign_in.metadata_url))
        endpoint = sign_in.required(endpoint)
        metadata = OutageResponses(cors_middleware(sign_in.metadata, ["GET", "OPTIONS"]))
        paths = _spellings(sign_in.metadata_url.path, f"{_METADATA}/mcp", _METADATA)
        routes += [Route(path, metadata, methods=["GET", "OPTIONS"]) for path in paths]
    else:  # there is nowhere to sign in, so there is no metadata
        endpoint = RequireAuthMiddleware(endpoint, [])
    bearers = BearerVerifier(TokenVerifier(client, resource=http.url), http.issuer, http.url)
    endpoint = AuthenticationMiddleware(AuthContextMiddleware(endpoint), BearerAuthBackend(bearers))
    endpoint = CORSMiddleware(
        metrics.count_responses(OutageResponses(endpoint)),
        allow_origins=http.origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],  # each tool can have Mcp-Param-… headers of its own
        expose_headers=["Mcp-Session-Id", "WWW-Authenticate", "Retry-After"],
    )
    # A balancer may strip the public path's prefix, or leave it.
    routes += [Route(path, endpoint) for path in _spellings("/mcp", public.path)]

    app = Starlette(routes=routes, lifespan=lambda _: sessions.run())
    app.router.redirect_slashes = False  # a redirect would trust the Host header
    return app


def _spellings(*paths: str | None) -> list[str]:
    """Returns each path both with and without a trailing slash."""
    bare = {unquote(path or "").rstrip("/") for path in paths}
    return sorted({path + end or "/" for path in bare for end in ("", "/")})


def _add_observer(server: Server[Any], middleware: ServerMiddleware[Any]) -> None:
    """Puts middleware in front of the guard. It must never answer a request itself."""
    server.middleware.insert(0, middleware)


async def _health(request: Request) -> Response:
    return PlainTextResponse("ok\n")


async def _scrape(http: Http, metrics: Metrics, request: Request) -> Response:
    """Serves /metrics. They reveal a team's activity, so a caller's key or JWT is not enough."""
    if http.metrics_token:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(token.encode(), http.metrics_token.encode())
        if not (right and scheme.lower() == "bearer"):
            return Response(None, 401, {"WWW-Authenticate": 'Bearer realm="metrics"'})
    elif not (http.local and _is_direct(request)):
        return PlainTextResponse("To read metrics here, set ROLEGATE_METRICS_TOKEN.\n", 403)
    return metrics.response()


def _is_direct(request: Request) -> bool:
    """Returns whether a loopback request is really local, and not a tunnel or DNS rebinding."""
    forwarded = "forwarded" in request.headers or "x-forwarded-for" in request.headers
    return not forwarded and is_loopback(request.url.hostname or "")
