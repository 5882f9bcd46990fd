"""The MCP server that the proxy exposes. Its handlers forward requests to the upstream.

Each request is rebuilt from the fields that the guard checked, so nothing unchecked gets through.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.types import SubscribeRequestParams, UnsubscribeRequestParams
from mcp.types.methods import is_input_required
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from rolegate.mcp._failures import Undecided, logger, unknown_tool
from rolegate.mcp.guard.call import rechecker
from rolegate.mcp.guard.confirmation import ANSWER_WITHIN
from rolegate.mcp.guard.protocol import Context, Json, as_json
from rolegate.mcp.proxy.downstream import LOG_LEVEL, Downstream, Roots
from rolegate.mcp.proxy.pool import CallerSession, Pool
from rolegate.mcp.proxy.protection import Protection
from rolegate.mcp.proxy.subscriptions import ListenStreams, SessionSubscriber
from rolegate.mcp.proxy.upstream.connection import Connection, Request
from rolegate.mcp.proxy.upstream.inventory import page
from rolegate.mcp.proxy.upstream.messages import Check, InputRequest, MessageQueue, Notification
from rolegate.mcp.proxy.upstream.repair import is_valid_input_request, repaired
from rolegate.mcp.proxy.upstream.settings import UpstreamError

_Handler = Callable[[Downstream, Any], Awaitable[Json]]
_MOST_ROUNDS = 100
_PAUSED = "paused by rolegate "  # how the `requestState` of a paused call begins
_KEY = "question"


class _ProxyServer(Server[Any]):
    """A server that advertises the upstream's name, instructions and capabilities."""

    def __init__(self, newer: Connection, older: Connection, **settings: Any) -> None:
        text = newer.handshake.get("instructions")
        instructions = text if isinstance(text, str) else None
        super().__init__(**dict(newer.server_info()), instructions=instructions, **settings)
        self._newer, self._older = newer, older

    def get_capabilities(
        self, *args: Any, protocol_version: str | None = None, **settings: Any
    ) -> types.ServerCapabilities:
        """Removes what the upstream lacks. The SDK advertises every method with a handler."""
        found = super().get_capabilities(*args, protocol_version=protocol_version, **settings)
        connection = self._newer if protocol_version in MODERN_PROTOCOL_VERSIONS else self._older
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
        advice = "The call may have run." if error.sent else "The call did not run."
        message = f"Unavailable: the server behind this proxy {error.what}. {advice}"
        raise Undecided("upstream_unavailable", message, retryable=not error.sent) from None


class Relay:
    def __init__(
        self,
        handshakes: tuple[Connection, Connection],
        pool: Pool,
        streams: ListenStreams,
        roots: Roots,
        protection: Protection | None,
    ) -> None:
        """`handshakes` show what the upstream offers to a modern client, and to an older one."""
        self._pool = pool
        self._streams = streams
        self._roots = roots
        self._protection = protection
        self._last_listed: CallerSession | None = None  # whose tools a client listed most recently
        self.server = _ProxyServer(*handshakes, get_tool_input_schema=self._header_schema)
        self._add("tools/list", types.PaginatedRequestParams, self._list)
        self._add("tools/call", types.CallToolRequestParams, self._call)
        self._add("subscriptions/listen", types.SubscriptionsListenRequestParams, self._listen)
        # Some servers support these, and subscriptions, without advertising them.
        self._add("completion/complete", types.CompleteRequestParams, self._complete)
        self._add("logging/setLevel", types.SetLevelRequestParams, self._set_level)
        if any(each.offers("prompts") for each in handshakes):
            self._add("prompts/list", types.PaginatedRequestParams, self._list)
            self._add("prompts/get", types.GetPromptRequestParams, self._call)
        if any(each.offers("resources") for each in handshakes):
            self._add("resources/list", types.PaginatedRequestParams, self._list)
            self._add("resources/templates/list", types.PaginatedRequestParams, self._list)
            self._add("resources/read", types.ReadResourceRequestParams, self._call)
            self._add("resources/subscribe", SubscribeRequestParams, self._subscribe)
            self._add("resources/unsubscribe", UnsubscribeRequestParams, self._unsubscribe)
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
                return await handler(Downstream(ctx, self._roots), params)

        self.server.add_request_handler(method, params_type, handle)

    async def _list(self, downstream: Downstream, params: types.PaginatedRequestParams) -> Json:
        cursor = {} if params.cursor is None else {"cursor": params.cursor}
        request = Request(downstream.ctx.method, cursor, capabilities=downstream.capabilities)
        async with self._pool.lease(downstream) as session:
            listed = await page(session.upstream, request, downstream.version)
        if request.method == "tools/list":
            # Not every server announces that a tool has changed.
            session.schemas |= {tool["name"]: tool["inputSchema"] for tool in listed["tools"]}
            self._last_listed = session
        return listed

    async def _call(self, downstream: Downstream, params: Any) -> Json:
        """Forwards `tools/call`, `prompts/get` or `resources/read`."""
        ctx = downstream.ctx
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
            return await _RelayedCall(session, downstream, request, check).run(answers, state)

    async def _complete(self, downstream: Downstream, params: types.CompleteRequestParams) -> Json:
        checked = {key: value for key, value in as_json(params).items() if key != "_meta"}
        request = Request("completion/complete", checked, check=rechecker())
        async with self._pool.lease(downstream) as session:
            return repaired(request.method, downstream.version, await session.upstream.ask(request))

    async def _listen(
        self, downstream: Downstream, params: types.SubscriptionsListenRequestParams
    ) -> Json:
        if not params.notifications.resource_subscriptions:  # then it needs no upstream
            return await self._streams.serve(downstream, params.notifications, None)
        async with self._pool.lease(downstream) as session:
            return await self._streams.serve(downstream, params.notifications, session.updates)

    async def _subscribe(self, downstream: Downstream, params: SubscribeRequestParams) -> Json:
        async with self._pool.lease(downstream) as session:
            subscriber = SessionSubscriber.of(downstream)
            subscriber.ctx = downstream.ctx
            await session.updates.add(subscriber, params.uri)
        return {}

    async def _unsubscribe(self, downstream: Downstream, params: UnsubscribeRequestParams) -> Json:
        SessionSubscriber.of(downstream).unsubscribe(params.uri)
        return {}

    async def _set_level(self, downstream: Downstream, params: types.SetLevelRequestParams) -> Json:
        """Stores the level. A private upstream is given it before the next call."""
        if downstream.session:
            downstream.session.state[LOG_LEVEL] = params.level
        return {}

    async def _roots_changed(self, ctx: Context, params: types.NotificationParams) -> None:
        downstream = Downstream(ctx, self._roots)
        if downstream.can_answer("roots/list") and (session := self._pool.own(downstream)):
            session.upstream.notify(ctx.method)


@dataclass(frozen=True)
class _RelayedCall:
    """Runs one call on the upstream, and relays its input requests and the client's answers.

    Before revision 2026-07-28, a server requests input in the middle of a call. From that revision
    on, it returns `input_required`, and the client repeats the call with the answers. The client
    and the upstream may speak different revisions, so this class translates in both directions.
    """

    session: CallerSession
    downstream: Downstream
    request: Request
    check: Check  # checks the call again after a wait

    async def run(self, answers: Json | None, state: str | None) -> Json:
        """Returns the call's result, or an `input_required` result for a modern client.

        The guard has checked the call, and the SDK has verified that `state` belongs to it.
        """
        self.session.last_check = self.check
        answers = answers and {key: self.downstream.filter_roots(a) for key, a in answers.items()}
        if state is not None and state.startswith(_PAUSED):
            result = await self._resume(state, (answers or {}).get(_KEY))
        else:
            result = await self._ask(answers, state)
        for _ in range(_MOST_ROUNDS):
            if not is_input_required(result):
                return repaired(self.request.method, self.downstream.version, result)
            if not is_valid_input_request(result):
                raise UpstreamError("answered wrongly", "its request for input is not valid")
            if self.downstream.modern:
                return result
            result = await self._next_round(result)
        raise UpstreamError(f"still asked for input after {_MOST_ROUNDS} rounds")

    async def _ask(self, answers: Json | None, state: str | None) -> Json:
        upstream, request = self.session.upstream, self.request
        resumed = {"inputResponses": answers, "requestState": state}
        params = request.params | {k: v for k, v in resumed.items() if v is not None}
        if self.session.private and self.downstream.log_level:
            await self._set_log_level(self.downstream.log_level)
        return await upstream.ask(replace(request, params=params), self._follow)

    async def _set_log_level(self, level: str) -> None:
        """Sets the level on an older upstream, where it is a setting of the connection."""
        connection = await self.session.upstream.ready(self.request)
        if not connection.modern and connection.log_level != level and connection.offers("logging"):
            connection.log_level = level
            with suppress(MCPError):
                await self.session.upstream.ask(Request("logging/setLevel", {"level": level}))
            await self.check()

    async def _next_round(self, result: Json) -> Json:
        """Asks an older client a modern upstream's questions, and repeats the call with answers."""
        requests = result.get("inputRequests") or {}
        answers = {
            key: await self.downstream.ask(request["method"], request.get("params") or {})
            for key, request in requests.items()
        }
        if not requests:  # the upstream only wants to be polled
            await asyncio.sleep(0.25)
        await self.check()
        try:
            return await self._ask(answers or None, result.get("requestState"))
        except UpstreamError as error:  # the first round ran, so drop `sent=False`
            raise UpstreamError(error.what, error.why) from None

    async def _follow(self, queue: MessageQueue) -> Json:
        """Relays the upstream's messages until the call ends, or pauses for an answer."""
        try:
            while not isinstance(item := await queue.next(), dict):
                if isinstance(item, Notification):
                    await self.downstream.tell(item)
                elif not self._may_relay(item):
                    item.decline(f"The client does not support {item.method[:80]}")
                elif not self.downstream.modern:
                    item.ask(self.downstream.ask(item.method, item.params))
                elif is_valid_input_request(_input_required(item)):
                    return self._pause(queue, item)
                else:
                    item.decline("The request is not valid")
            return item
        finally:
            if not queue.paused:
                queue.close()

    def _may_relay(self, input_request: InputRequest) -> bool:
        # An older server remembers roots, so a shared one would apply them to every caller.
        would_leak = input_request.method == "roots/list" and not self.session.private
        return self.downstream.can_answer(input_request.method) and not would_leak

    def _pause(self, queue: MessageQueue, input_request: InputRequest) -> Json:
        """Keeps an older upstream's call open while a modern client fetches the answer."""
        state = _PAUSED + secrets.token_urlsafe(16)

        def expire() -> None:
            del self.session.paused[state]
            input_request.decline("The client gave no answer")
            queue.close()

        expiry = asyncio.get_running_loop().call_later(ANSWER_WITHIN, expire)
        self.session.paused[state] = queue, input_request, expiry
        queue.paused = True
        return _input_required(input_request) | {"requestState": state}

    async def _resume(self, state: str, answer: Json | None) -> Json:
        # If the paused call is gone, starting it afresh would run it twice.
        if (paused := self.session.paused.pop(state, None)) is None:
            raise MCPError(types.INVALID_PARAMS, "Invalid or expired requestState")
        queue, input_request, expiry = paused
        expiry.cancel()
        queue.paused, queue.check = False, self.check
        if answer is None:
            return self._pause(queue, input_request)
        input_request.ask(_given(answer))
        return await self._follow(queue)


def _input_required(input_request: InputRequest) -> Json:
    params = {key: value for key, value in input_request.params.items() if key != "_meta"}
    asked = {"method": input_request.method, "params": params}
    return {"resultType": "input_required", "inputRequests": {_KEY: asked}}


async def _given(answer: Json) -> Json:
    return answer
