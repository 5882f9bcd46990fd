"""Offers the guarded relay on stdio, or over HTTP."""

import signal
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import anyio
import uvicorn
from mcp.server.auth.settings import AuthSettings
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from rolegate.client import Caller
from rolegate.client._interface import PolicyClient
from rolegate.mcp._tokens import TokenVerifier
from rolegate.mcp.guard.protect import guard_of, protect
from rolegate.mcp.proxy.bearers import Bearers, Issuer
from rolegate.mcp.proxy.relay import relay
from rolegate.mcp.proxy.upstream import Source, Upstream, connected


@dataclass(frozen=True, kw_only=True)
class Http:
    listener: socket.socket
    url: str  # as clients know it
    tls: Callable[[], ssl.SSLContext] | None  # asked for each connection
    issuer: Issuer | None
    narrow_by_scopes: bool


async def serve_stdio(source: Source, client: PolicyClient, workspace: str, caller: Caller) -> None:
    async with (
        _guarded(source, client, workspace, user=caller) as (server, upstream),
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(_stop_on_signal, upstream)
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
        await upstream.close()  # while signals are still caught: an impatient client sends one now
        tasks.cancel_scope.cancel()


async def serve_http(
    source: Source, client: PolicyClient, workspace: str, http: Http, ready: Callable[[], None]
) -> None:
    guarded = _guarded(source, client, workspace, narrow_by_scopes=http.narrow_by_scopes)
    async with guarded as (server, _):
        public = urlsplit(http.url)
        auth = {
            "issuer_url": http.issuer.url if http.issuer else http.url,
            # With no issuer there is nowhere to sign in, so no metadata is served.
            "resource_server_url": http.url if http.issuer else None,
            "validate_token_resource": False,  # both verifiers do that themselves
        }
        app = server.streamable_http_app(
            auth=AuthSettings.model_validate(auth),
            token_verifier=Bearers(TokenVerifier(client, resource=http.url), http.issuer),
            # Every request needs a token, which a rebound page lacks, and balancers rewrite Host.
            transport_security=TransportSecuritySettings(
                validate_host=False, allowed_origins=[f"{public.scheme}://{public.netloc}"]
            ),
            custom_starlette_routes=[Route("/healthz", _alive)],
        )
        config = uvicorn.Config(
            app, log_config=None, access_log=False, timeout_graceful_shutdown=10
        )
        config.load()
        config.ssl = _renewing(http.tls) if http.tls else None
        # uvicorn raises the signal again once it has stopped, and the upstream is yet to close.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(web, "should_exit", True))
        web = uvicorn.Server(config)
        ready()
        await web.serve([http.listener])


@asynccontextmanager
async def _guarded(
    source: Source, client: PolicyClient, workspace: str, **settings: Any
) -> AsyncIterator[tuple[Server[Any], Upstream]]:
    async with connected(source) as upstream:
        server = await relay(upstream)
        # The upstream knows nothing of workspaces, so a switch would change only the check.
        protect(server, client, workspace=workspace, pinned=True, **settings)
        upstream.on_change = guard_of(server).changes.announce
        yield server, upstream


def _renewing(newest: Callable[[], ssl.SSLContext]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # OpenSSL calls this in every handshake, whether or not the client names a host.
    context.sni_callback = lambda connection, *_: setattr(connection, "context", newest())
    return context


async def _stop_on_signal(upstream: Upstream) -> None:
    """The thread that reads stdin cannot be cancelled, so the signal itself ends the process."""
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        number = await anext(signals)
        await upstream.close()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


async def _alive(request: Request) -> PlainTextResponse:
    return PlainTextResponse("ok\n")
