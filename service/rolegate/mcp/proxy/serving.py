"""Assembles the proxy from an upstream, a relay and the guard, and serves it on stdio or HTTP."""

import signal
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.request_state import RequestStateBoundary, RequestStateSecurity
from pydantic_core import from_json

from rolegate.client import Caller
from rolegate.client.interface import AccountClient, PolicyClient
from rolegate.mcp.guard.confirmation import ANSWER_WITHIN
from rolegate.mcp.guard.protect import guard_of, protect
from rolegate.mcp.proxy import web
from rolegate.mcp.proxy.downstream import Roots, relayed_capabilities
from rolegate.mcp.proxy.metrics import Metrics
from rolegate.mcp.proxy.naming import PrefixedClient
from rolegate.mcp.proxy.pool import PerUserPool, Pool, Pooling, SinglePool
from rolegate.mcp.proxy.protection import Protection
from rolegate.mcp.proxy.relay import Relay
from rolegate.mcp.proxy.step_up import StepUpClient
from rolegate.mcp.proxy.subscriptions import ListenStreams
from rolegate.mcp.proxy.transport import stdio
from rolegate.mcp.proxy.upstream.reconnect import HandshakeOptions, Upstream
from rolegate.mcp.proxy.upstream.settings import UpstreamSettings

# Seconds to wait for a client's first request. After that, assume a person at a terminal, and start
# the upstream so that they see any error.
_FIRST_REQUEST_WITHIN = 2


@dataclass(frozen=True, kw_only=True)
class Proxy:
    """The proxy's settings that apply to both stdio and HTTP."""

    source: UpstreamSettings
    workspace: str
    name: str | None = None
    roots: Roots = None
    protection: Protection | None = None
    pooling: Pooling | None = None  # None for one upstream
    audit_only: bool = False
    state_key: str | None = field(default=None, repr=False)  # the same on every replica


async def serve_stdio(proxy: Proxy, client: PolicyClient, caller: Caller) -> None:
    first = stdio.read_ahead(_FIRST_REQUEST_WITHIN)
    upstream = Upstream(proxy.source, _options_from(first, proxy.roots), private=True)
    async with (
        guarded(proxy, upstream, ListenStreams(), client, user=caller) as server,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(_stop_on_signal, upstream)
        await stdio.serve(_handle_of(server), first, proxy.source.largest_message)
        # Close while signals are still caught, since an impatient client sends one now.
        await upstream.aclose()
        tasks.cancel_scope.cancel()


async def serve_http(
    proxy: Proxy, client: AccountClient, http: web.Http, ready: Callable[[], None]
) -> None:
    metrics, streams = Metrics(), ListenStreams()
    options = HandshakeOptions()
    upstream = Upstream(
        proxy.source,
        options,
        private=False,
        on_event=lambda e: metrics.count_upstream(proxy.name or "", e),
    )
    checks = StepUpClient(client) if http.scopes == "step-up" and not proxy.audit_only else client
    settings: dict[str, Any] = {"narrow_by_scopes": http.scopes != "ignore"}
    if http.issuer:
        settings |= {"groups_claim": http.issuer.groups_claim, "groups": http.issuer.groups}
    async with guarded(proxy, upstream, streams, checks, **settings) as server:
        await web.serve(
            _handle_of(server),
            client,
            http,
            metrics,
            largest_message=proxy.source.largest_message,
            ready=ready,
            stopping=streams.end,
        )


def _handle_of(server: Server[Any]) -> Any:
    from mcp.server.runner import ServerRunner
    from mcp.shared.message import ServerMessageMetadata

    async def handle(ctx: Any) -> Any:
        call, runner = (
            ctx.session._request_outbound,
            ServerRunner(server, ctx.session._connection, {}),
        )
        call.request_id = ctx.request_id
        call.message_metadata = ServerMessageMetadata(request_context=ctx.request)
        run = runner.on_notify if ctx.request_id is None else runner.on_request
        return await run(call, ctx.method, ctx.params)

    return handle


@asynccontextmanager
async def guarded(
    proxy: Proxy, upstream: Upstream, streams: ListenStreams, client: PolicyClient, **settings: Any
) -> AsyncIterator[Server[Any]]:
    """Yields the guarded server. Raises UpstreamError if the upstream cannot or must not start."""
    if proxy.protection:
        await proxy.protection.start()
    async with aclosing(upstream):
        newer = older = await upstream.connection()
        pool: Pool
        if proxy.pooling:
            pool = PerUserPool(upstream, proxy.pooling, streams)
            await upstream.aclose()
            if newer.modern:  # also learn what it offers to older clients
                again = Upstream(proxy.source, HandshakeOptions(modern=False), private=False)
                async with aclosing(again):
                    older = await again.connection()
        else:
            pool = SinglePool(upstream)
        relay = Relay((newer, older), pool, streams, proxy.roots, proxy.protection)
        server = relay.server
        server.middleware.append(_request_state_middleware(proxy))
        client = PrefixedClient(client, proxy.name) if proxy.name else client
        # The upstream knows nothing of workspaces, so a switch would change only the check.
        settings |= {"workspace": proxy.workspace, "unsafe_audit_only": proxy.audit_only}
        protect(server, client, **settings)
        guard = guard_of(server)
        guard.serves = relay.serves
        guard.drift.lookup, guard.drift.fetch = relay.known_schema, relay.fetch_schema
        upstream.on_change = guard.changes.announce
        async with aclosing(pool):
            yield server


def _request_state_middleware(proxy: Proxy) -> RequestStateBoundary:
    """Binds each `requestState` to its caller, since the upstream cannot tell callers apart."""
    if proxy.state_key:
        security = RequestStateSecurity(keys=[proxy.state_key], ttl=ANSWER_WITHIN)
    else:
        security = RequestStateSecurity.ephemeral(ttl=ANSWER_WITHIN)
    return RequestStateBoundary(security, default_audience=f"{proxy.workspace} {proxy.name}")


def _options_from(first: bytes, roots: Roots) -> HandshakeOptions:
    """Copies the client's revision and capabilities, so that the upstream starts only once."""
    with suppress(ValueError):
        match from_json(first.partition(b"\n")[0]):
            case {"method": "initialize", "params": {"capabilities": declared}}:
                return HandshakeOptions(False, relayed_capabilities(declared, roots))
            case {"params": {"_meta": {types.CLIENT_CAPABILITIES_META_KEY: declared}}}:
                return HandshakeOptions(True, relayed_capabilities(declared, roots))
    return HandshakeOptions()


async def _stop_on_signal(upstream: Upstream) -> None:
    """Stops the upstream on SIGINT or SIGTERM, and then lets the signal end the process."""
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        number = await anext(signals)
        await upstream.aclose()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
