"""Offers the guarded relay on stdio, or over HTTP."""

import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from rolegate.client import Caller
from rolegate.client._interface import AccountClient, PolicyClient
from rolegate.mcp.guard.protect import guard_of, protect
from rolegate.mcp.proxy import web
from rolegate.mcp.proxy.metrics import Metrics
from rolegate.mcp.proxy.relay import relay
from rolegate.mcp.proxy.step_up import StepUpClient
from rolegate.mcp.proxy.upstream import Source, Upstream, connected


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
    source: Source, client: AccountClient, workspace: str, http: web.Http, ready: Callable[[], None]
) -> None:
    checks = StepUpClient(client) if http.scopes == "step-up" else client
    guarded = _guarded(source, checks, workspace, narrow_by_scopes=http.scopes != "ignore")
    async with guarded as (server, _):
        await web.serve(server, client, http, Metrics(), ready)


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


async def _stop_on_signal(upstream: Upstream) -> None:
    """The thread that reads stdin cannot be cancelled, so the signal itself ends the process."""
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        number = await anext(signals)
        await upstream.close()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
