"""A server whose handlers ask the upstream. Each request is built anew from what was checked."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mcp import types

from rolegate.mcp._failures import logger, unknown_tool
from rolegate.mcp.guard.actors import Context
from rolegate.mcp.guard.call import recheck
from rolegate.mcp.guard.lists import LISTS, Wire, wire
from rolegate.mcp.proxy.calls import RelayedCall
from rolegate.mcp.proxy.downstream import LOG_LEVEL, Downstream, Roots
from rolegate.mcp.proxy.offer import Offer, OfferingServer
from rolegate.mcp.proxy.pool import Pool
from rolegate.mcp.proxy.protection import Protection
from rolegate.mcp.proxy.subscriptions import SessionSubscriptions, Streams
from rolegate.mcp.proxy.upstream.link import Request
from rolegate.mcp.proxy.upstream.listing import page
from rolegate.mcp.proxy.upstream.repair import mended
from rolegate.mcp.proxy.upstream.source import UpstreamError

_Handler = Callable[[Context, Downstream, Any], Awaitable[Wire]]


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except UpstreamError as error:
        logger.error("%s", error)
        raise error.failure() from None


class Relay:
    def __init__(
        self,
        offer: Offer,
        pool: Pool,
        streams: Streams,
        roots: Roots,
        protection: Protection | None,
    ) -> None:
        self._pool = pool
        self._streams = streams
        self._roots = roots
        self._protection = protection
        # As last listed. Without them the SDK would list the tools again before every call.
        self._schemas: dict[str, Wire] = {}
        self.server = OfferingServer(offer, get_tool_input_schema=self._schemas.get)
        self._add("tools/list", types.PaginatedRequestParams, self._list)
        self._add("tools/call", types.CallToolRequestParams, self._call)
        self._add("subscriptions/listen", types.SubscriptionsListenRequestParams, self._listen)
        # Some servers serve these, and subscriptions, without saying so.
        self._add("completion/complete", types.CompleteRequestParams, self._complete)
        self._add("logging/setLevel", types.SetLevelRequestParams, self._set_level)
        if offer.has("prompts"):
            self._add("prompts/list", types.PaginatedRequestParams, self._list)
            self._add("prompts/get", types.GetPromptRequestParams, self._call)
        if offer.has("resources"):
            self._add("resources/list", types.PaginatedRequestParams, self._list)
            self._add("resources/templates/list", types.PaginatedRequestParams, self._list)
            self._add("resources/read", types.ReadResourceRequestParams, self._call)
            self._add("resources/subscribe", types.SubscribeRequestParams, self._subscribe)
            self._add("resources/unsubscribe", types.UnsubscribeRequestParams, self._unsubscribe)
        self.server.add_notification_handler(
            "notifications/roots/list_changed", types.NotificationParams, self._roots_changed
        )

    async def serves(self, ctx: Context, tool: str) -> bool:
        """For a call that is refused either way, and so does not wait long for the upstream."""
        downstream = Downstream(ctx, self._roots)
        try:
            async with asyncio.timeout(5), self._pool.lease(downstream) as seat:
                return await seat.serves(tool, downstream)
        except (UpstreamError, TimeoutError):
            return True

    async def known_schema(self, ctx: Context, tool: str) -> Wire | None:
        with suppress(UpstreamError):
            async with self._pool.lease(Downstream(ctx, self._roots)) as seat:
                return seat.recent_schema(tool)
        return None

    async def fetch_schema(self, ctx: Context, tool: str) -> Wire:
        """For a tool with bound arguments, which must not run until they have been compared."""
        downstream = Downstream(ctx, self._roots)
        with _as_failure():
            async with self._pool.lease(downstream) as seat:
                if not await seat.serves(tool, downstream, anew=True):
                    raise unknown_tool(tool)
                if not seat.has_list:
                    raise UpstreamError("does not list its tools", sent=False)
                return seat.schemas[tool]

    def _add(self, method: str, params_type: type[Any], handler: _Handler) -> None:
        async def handle(ctx: Context, params: Any) -> Wire:
            with _as_failure():
                return await handler(ctx, Downstream(ctx, self._roots), params)

        self.server.add_request_handler(method, params_type, handle)

    async def _list(
        self, ctx: Context, downstream: Downstream, params: types.PaginatedRequestParams
    ) -> Wire:
        cursor = {} if params.cursor is None else {"cursor": params.cursor}
        request = Request(ctx.method, cursor, capabilities=downstream.capabilities)
        async with self._pool.lease(downstream) as seat:
            listed = await page(seat.upstream, request, downstream.version)
        if LISTS[ctx.method][0] == "tools":
            if not cursor:
                self._schemas.clear()
            schemas = {tool["name"]: tool["inputSchema"] for tool in listed["tools"]}
            self._schemas.update(schemas)
            seat.schemas.update(schemas)  # not every server says when a tool changes
        return listed

    async def _call(self, ctx: Context, downstream: Downstream, params: Any) -> Wire:
        if ctx.method == "resources/read":
            checked = {"uri": params.uri}
        else:
            checked = {"name": params.name, "arguments": params.arguments or {}}
        if self._protection:
            await self._protection.screen(ctx.method, checked)
        answers, state = None, None
        if downstream.modern:
            answers, state = (ctx.params or {}).get("inputResponses"), params.request_state
        check = recheck()
        async with self._pool.lease(downstream) as seat:
            begun = state in seat.paused  # and the upstream may answer nothing else meanwhile
            if ctx.method == "tools/call" and not (begun or seat.knows(params.name)):
                if not await seat.serves(params.name, downstream):
                    raise unknown_tool(params.name)
                await check()
            request = Request(
                ctx.method,
                checked,
                check=check,
                progress=downstream.progress_token is not None,
                capabilities=downstream.capabilities,
                log_level=downstream.log_level or (None if downstream.modern else "debug"),
                schema=seat.schemas.get(params.name) if ctx.method == "tools/call" else None,
            )
            seat.last_caller = downstream
            return await RelayedCall(seat, downstream, request).run(answers, state)

    async def _complete(
        self, ctx: Context, downstream: Downstream, params: types.CompleteRequestParams
    ) -> Wire:
        checked = {key: value for key, value in wire(params).items() if key != "_meta"}
        async with self._pool.lease(downstream) as seat:
            result = await seat.upstream.ask(Request(ctx.method, checked, check=recheck()))
        return mended(ctx.method, downstream.version, result)

    async def _listen(
        self, ctx: Context, downstream: Downstream, params: types.SubscriptionsListenRequestParams
    ) -> Wire:
        return await self._streams.serve(self._pool, ctx, downstream, params.notifications)

    async def _subscribe(
        self, ctx: Context, downstream: Downstream, params: types.SubscribeRequestParams
    ) -> Wire:
        async with self._pool.lease(downstream) as seat:
            await SessionSubscriptions.of(downstream).add(ctx, seat.updates, params.uri)
        return {}

    async def _unsubscribe(
        self, ctx: Context, downstream: Downstream, params: types.UnsubscribeRequestParams
    ) -> Wire:
        SessionSubscriptions.of(downstream).remove(params.uri)
        return {}

    async def _set_level(
        self, ctx: Context, downstream: Downstream, params: types.SetLevelRequestParams
    ) -> Wire:
        """An upstream of the caller's own is told before the next call."""
        if downstream.session:
            downstream.session.state[LOG_LEVEL] = params.level
        return {}

    async def _roots_changed(self, ctx: Context, params: types.NotificationParams) -> None:
        downstream = Downstream(ctx, self._roots)
        if downstream.can_answer("roots/list") and (seat := self._pool.own(downstream)):
            seat.upstream.notify(ctx.method)
