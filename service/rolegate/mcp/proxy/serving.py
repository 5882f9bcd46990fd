"""Serves the one server of `rolegate proxy`, on stdio or HTTP."""

import signal
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any

import anyio
from mcp import types
from pydantic_core import from_json

from rolegate.client import Caller
from rolegate.client.interface import AccountClient
from rolegate.mcp._groups import TokenGroups
from rolegate.mcp.proxy import web
from rolegate.mcp.proxy.downstream import relayed_capabilities
from rolegate.mcp.proxy.metrics import Metrics
from rolegate.mcp.proxy.proxy import Proxy
from rolegate.mcp.proxy.settings import ServerSettings, prefix_of
from rolegate.mcp.proxy.step_up import StepUpClient
from rolegate.mcp.proxy.transport import stdio
from rolegate.mcp.proxy.upstream.reconnect import HandshakeOptions

# Seconds to wait for a client's first request. After that, assume a person at a terminal, and start
# the upstream so that they see any error.
_FIRST_REQUEST_WITHIN = 2


async def serve_stdio(
    server: ServerSettings, client: AccountClient, caller: Caller, **options: Any
) -> None:
    """`options` go to the Proxy."""
    first = stdio.read_ahead(_FIRST_REQUEST_WITHIN)
    proxy = Proxy(client, alone=True, local=caller, only_client=_options_from(first), **options)
    proxy.use([server])
    async with aclosing(proxy):
        await proxy.start()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_stop_on_signal, proxy)
            await stdio.serve(proxy.handle, first, server.source.largest_message)
            # Close while signals are still caught, since an impatient client sends one now.
            await proxy.aclose()
            tasks.cancel_scope.cancel()


async def serve_http(
    server: ServerSettings,
    client: AccountClient,
    http: web.Http,
    ready: Callable[[], None],
    **options: Any,
) -> None:
    metrics = Metrics()
    if http.scopes == "step-up" and not options["audit_only"]:
        options["checks"] = StepUpClient(client)
    if issuer := http.issuer:
        options["groups"] = TokenGroups(issuer.groups_claim, issuer.groups, issuer.groups_separator)
    proxy = Proxy(
        client,
        alone=True,
        narrow_by_scopes=http.scopes != "ignore",
        on_event=metrics.count_upstream,
        **options,
    )
    proxy.use([server])
    async with aclosing(proxy):
        await proxy.start()
        await web.serve(
            proxy.handle,
            client,
            http,
            metrics,
            prefix=prefix_of(server.name),
            largest_message=server.source.largest_message,
            ready=ready,
            stopping=proxy.end_streams,
        )


def _options_from(first: bytes) -> HandshakeOptions:
    """Copies the client's revision and capabilities, so that the upstream starts only once."""
    with suppress(ValueError):
        match from_json(first.partition(b"\n")[0]):
            case {"method": "initialize", "params": {"capabilities": declared}}:
                return HandshakeOptions(False, relayed_capabilities(declared, with_roots=True))
            case {"params": {"_meta": {types.CLIENT_CAPABILITIES_META_KEY: declared}}}:
                return HandshakeOptions(True, relayed_capabilities(declared, with_roots=True))
    return HandshakeOptions()


async def _stop_on_signal(proxy: Proxy) -> None:
    """Stops the upstream on SIGINT or SIGTERM, and then lets the signal end the process."""
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        number = await anext(signals)
        await proxy.aclose()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
