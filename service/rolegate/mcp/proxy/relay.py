"""The MCP server that the proxy exposes. Its handlers forward requests to the upstream.

Each request is rebuilt from the fields that the guard checked, so nothing unchecked gets through.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from rolegate.mcp._failures import logger, unknown_tool
from rolegate.mcp.guard.call import rechecker
from rolegate.mcp.guard.lists import LISTS
from rolegate.mcp.guard.protocol import Context, Json, as_json
from rolegate.mcp.proxy.caller_session import CallerSession
from rolegate.mcp.proxy.calls import RelayedCall
from rolegate.mcp.proxy.downstream import LOG_LEVEL, Downstream, Roots
from rolegate.mcp.proxy.pool import Pool
from rolegate.mcp.proxy.protection import Protection
from rolegate.mcp.proxy.subscriptions import ListenStreams, SessionSubscriptions
from rolegate.mcp.proxy.upstream.connection import Connection, Request
from rolegate.mcp.proxy.upstream.listing import page
from rolegate.mcp.proxy.upstream.repair import repaired
from rolegate.mcp.proxy.upstream.settings import UpstreamError

_Handler = Callable[[Context, Downstream, Any], Awaitable[Json]]


@dataclass(frozen=True)
class Handshakes:
    """The upstream's handshake on each revision. A server may offer different things on each."""

    newer: Connection
    older: Connection

    def has(self, capability: str) -> bool:
        return self.newer.offers(capability) or self.older.offers(capability)


class _ProxyServer(Server[Any]):
    """A server that advertises the upstream's name, instructions and capabilities."""

    def __init__(self, handshakes: Handshakes, **settings: Any) -> None:
        info, text = handshakes.newer.server_info(), handshakes.newer.handshake.get("instructions")
        instructions = text if isinstance(text, str) else None
        super().__init__(**dict(info), instructions=instructions, **settings)
        self._handshakes = handshakes

    def get_capabilities(
        self, *args: Any, protocol_version: str | None = None, **settings: Any
    ) -> types.ServerCapabilities:
        """Removes what the upstream lacks. The SDK advertises every method with a handler."""
        found = super().get_capabilities(*args, protocol_version=protocol_version, **settings)
        modern = protocol_version in MODERN_PROTOCOL_VERSIONS
        connection = self._handshakes.newer if modern else self._handshakes.older
        for name in ("prompts", "resources", "completions", "logging"):
            if not connection.offers(name):
                setattr(found, name, None)
        if found.resources:
            found.resources.subscribe = connection.offers("resources", "subscribe")
        return found


@contextmanager
def _as_failure() -> Iterator[None]:
    """Logs an UpstreamError in full, and raises a Failure that is safe to show the caller."""
    try:
        yield
    except UpstreamError as error:
        logger.error("%s", error)
        raise error.failure() from None


class Relay:
    def __init__(
        self,
        handshakes: Handshakes,
        pool: Pool,
        streams: ListenStreams,
        roots: Roots,
        protection: Protection | None,
    ) -> None:
        self._pool = pool
        self._streams = streams
        self._roots = roots
        self._protection = protection
        self._last_listed: CallerSession | None = None  # whose tools a client listed most recently
        self.server = _ProxyServer(handshakes, get_tool_input_schema=self._header_schema)
        self._add("tools/list", types.PaginatedRequestParams, self._list)
        self._add("tools/call", types.CallToolRequestParams, self._call)
        self._add("subscriptions/listen", types.SubscriptionsListenRequestParams, self._listen)
        # Some servers support these, and subscriptions, without advertising them.
        self._add("completion/complete", types.CompleteRequestParams, self._complete)
        self._add("logging/setLevel", types.SetLevelRequestParams, self._set_level)
        if handshakes.has("prompts"):
            self._add("prompts/list", types.PaginatedRequestParams, self._list)
            self._add("prompts/get", types.GetPromptRequestParams, self._call)
        if handshakes.has("resources"):
            self._add("resources/list", types.PaginatedRequestParams, self._list)
            self._add("resources/templates/list", types.PaginatedRequestParams, self._list)
            self._add("resources/read", types.ReadResourceRequestParams, self._call)
            self._add("resources/subscribe", types.SubscribeRequestParams, self._subscribe)
            self._add("resources/unsubscribe", types.UnsubscribeRequestParams, self._unsubscribe)
        self.server.add_notification_handler(
            "notifications/roots/list_changed", types.NotificationParams, self._roots_changed
        )

    async def serves(self, ctx: Context, tool: str) -> bool:
        """Returns whether the upstream has the tool, to word a refusal. True if it is slow."""
        downstream = Downstream(ctx, self._roots)
        try:
            async with asyncio.timeout(5), self._pool.lease(downstream) as session:
                return await session.serves(tool, downstream)
        except (UpstreamError, TimeoutError):
            return True

    async def known_schema(self, ctx: Context, tool: str) -> Json | None:
        """Returns the tool's schema if a recent one is cached."""
        with suppress(UpstreamError):
            async with self._pool.lease(Downstream(ctx, self._roots)) as session:
                return session.recent_schema(tool)
        return None

    async def fetch_schema(self, ctx: Context, tool: str) -> Json:
        """Returns the tool's schema, listing the upstream's tools if need be. Raises Failure."""
        downstream = Downstream(ctx, self._roots)
        with _as_failure():
            async with self._pool.lease(downstream) as session:
                if not await session.serves(tool, downstream, fresh=True):
                    raise unknown_tool(tool)
                if not session.has_list:
                    raise UpstreamError("does not list its tools", sent=False)
                return session.schemas[tool]

    def _header_schema(self, tool: str) -> Json | None:
        """Gives the SDK a schema to validate Mcp-Param headers by, which saves it a listing."""
        return self._last_listed.schemas.get(tool) if self._last_listed else None

    def _add(self, method: str, params_type: type[Any], handler: _Handler) -> None:
        async def handle(ctx: Context, params: Any) -> Json:
            with _as_failure():
                return await handler(ctx, Downstream(ctx, self._roots), params)

        self.server.add_request_handler(method, params_type, handle)

    async def _list(
        self, ctx: Context, downstream: Downstream, params: types.PaginatedRequestParams
    ) -> Json:
        cursor = {} if params.cursor is None else {"cursor": params.cursor}
        request = Request(ctx.method, cursor, capabilities=downstream.capabilities)
        async with self._pool.lease(downstream) as session:
            listed = await page(session.upstream, request, downstream.version)
        if LISTS[ctx.method].section == "tools":
            # Not every server announces that a tool has changed.
            session.schemas |= {tool["name"]: tool["inputSchema"] for tool in listed["tools"]}
            self._last_listed = session
        return listed

    async def _call(self, ctx: Context, downstream: Downstream, params: Any) -> Json:
        """Forwards `tools/call`, `prompts/get` or `resources/read`."""
        if ctx.method == "resources/read":
            checked = {"uri": params.uri}
        else:
            checked = {"name": params.name, "arguments": params.arguments or {}}
        if self._protection:
            await self._protection.check_call(ctx.method, checked)
        answers, state = None, None
        if downstream.modern:
            answers, state = (ctx.params or {}).get("inputResponses"), params.request_state
        check = rechecker()
        async with self._pool.lease(downstream) as session:
            # While a call is paused, the upstream may not answer a request for its tools.
            begun = state in session.paused
            if ctx.method == "tools/call" and not (begun or session.knows(params.name)):
                if not await session.serves(params.name, downstream):
                    raise unknown_tool(params.name)
                await check()
            request = Request(
                ctx.method,
                checked,
                check=check,
                progress=downstream.progress_token is not None,
                capabilities=downstream.capabilities,
                log_level=downstream.log_level or (None if downstream.modern else "debug"),
                schema=session.schemas.get(params.name) if ctx.method == "tools/call" else None,
            )
            session.last_caller = downstream
            return await RelayedCall(session, downstream, request).run(answers, state)

    async def _complete(
        self, ctx: Context, downstream: Downstream, params: types.CompleteRequestParams
    ) -> Json:
        checked = {key: value for key, value in as_json(params).items() if key != "_meta"}
        async with self._pool.lease(downstream) as session:
            result = await session.upstream.ask(Request(ctx.method, checked, check=rechecker()))
        return repaired(ctx.method, downstream.version, result)

    async def _listen(
        self, ctx: Context, downstream: Downstream, params: types.SubscriptionsListenRequestParams
    ) -> Json:
        return await self._streams.serve(self._pool, ctx, downstream, params.notifications)

    async def _subscribe(
        self, ctx: Context, downstream: Downstream, params: types.SubscribeRequestParams
    ) -> Json:
        async with self._pool.lease(downstream) as session:
            await SessionSubscriptions.of(downstream).add(ctx, session.updates, params.uri)
        return {}

    async def _unsubscribe(
        self, ctx: Context, downstream: Downstream, params: types.UnsubscribeRequestParams
    ) -> Json:
        SessionSubscriptions.of(downstream).remove(params.uri)
        return {}

    async def _set_level(
        self, ctx: Context, downstream: Downstream, params: types.SetLevelRequestParams
    ) -> Json:
        """Stores the level. A private upstream is given it before the next call."""
        if downstream.session:
            downstream.session.state[LOG_LEVEL] = params.level
        return {}

    async def _roots_changed(self, ctx: Context, params: types.NotificationParams) -> None:
        downstream = Downstream(ctx, self._roots)
        if downstream.can_answer("roots/list") and (session := self._pool.own(downstream)):
            session.upstream.notify(ctx.method)
