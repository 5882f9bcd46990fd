"""The HTTP routes of `rolegate proxy`. Every URL that they give out comes from `Http.url`."""

import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import unquote

from mcp.server.auth.routes import cors_middleware
from pydantic import AnyHttpUrl
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router

from rolegate.client.interface import AccountClient
from rolegate.common.brake import SlowStrangers
from rolegate.common.interpreter import tune_for_serving
from rolegate.mcp._tokens import OutageResponses, ScopelessVerifier
from rolegate.mcp.proxy.auth import BearerVerifier, Issuer, ScopeMode, SignIn
from rolegate.mcp.proxy.metrics import Metrics
from rolegate.mcp.proxy.step_up import step_up
from rolegate.mcp.proxy.transport import web
from rolegate.mcp.proxy.transport.endpoint import McpEndpoint
from rolegate.mcp.proxy.transport.session import Handle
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
    handle: Handle,
    client: AccountClient,
    http: Http,
    metrics: Metrics,
    *,
    prefix: str,
    largest_message: int,
    ready: Callable[[], None],
    stopping: Callable[[], None],
) -> None:
    """Serves until SIGINT or SIGTERM. `prefix` begins the server's names in the catalog."""
    public = AnyHttpUrl(http.url)
    scrape = partial(
        web.scrape, metrics, http.metrics_token, http.local, setting="ROLEGATE_METRICS_TOKEN"
    )
    routes = [Route("/healthz", _health), Route("/metrics", scrape)]
    sign_in = http.issuer and SignIn(http.url, http.issuer, http.scopes, client, prefix)
    if sign_in and http.issuer:  # otherwise there is nowhere to sign in, and so no metadata
        if http.scopes == "step-up":
            handle = step_up(handle, http.issuer.scope_names, str(sign_in.metadata_url))
        metadata = OutageResponses(cors_middleware(sign_in.metadata, ["GET", "OPTIONS"]))
        paths = _spellings(sign_in.metadata_url.path, f"{_METADATA}/mcp", _METADATA)
        routes += [Route(path, metadata, methods=["GET", "OPTIONS"]) for path in paths]
    bearers = BearerVerifier(ScopelessVerifier(client, resource=http.url), http.issuer, http.url)
    endpoint = McpEndpoint(
        handle,
        lambda token, _: bearers.verify_token(token),
        challenge=sign_in.challenge if sign_in else None,
        origins={origin_of(public), *http.origins},
        metrics=metrics,
        largest_message=largest_message,
    )

    def end_streams() -> None:
        stopping()
        endpoint.end_streams()

    # A balancer may strip the public path's prefix, or leave it. A redirect would trust Host.
    others = SlowStrangers(Router(routes, redirect_slashes=False))
    front = web.Front(endpoint, "/mcp", public.path or "/")
    tune_for_serving()
    async with aclosing(endpoint):
        await web.serve(
            front, others, http.listener, tls=http.tls, ready=ready, stopping=end_streams
        )


def _spellings(*paths: str | None) -> list[str]:
    """Returns each path both with and without a trailing slash."""
    bare = {unquote(path or "").rstrip("/") for path in paths}
    return sorted({path + end or "/" for path in bare for end in ("", "/")})


async def _health(request: Request) -> Response:
    return PlainTextResponse("ok\n")
