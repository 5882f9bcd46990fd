"""Answers the requests that the guard has allowed, by forwarding them to the servers.

Each request is rebuilt from the fields that the guard checked, so nothing unchecked gets through.
Names here are the catalog's.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any, cast

from mcp import MCPError, types
from mcp.server.request_state import RequestStateBoundary
from mcp.shared.inbound import validate_mcp_param_headers
from mcp.types.methods import INPUT_REQUIRED_METHODS

from rolegate.client import RolegateError
from rolegate.mcp._failures import Failure, Refused, Undecided, logger, refused, unknown_tool
from rolegate.mcp._time_shares import current_person, has_company
from rolegate.mcp.guard.call import Target, given_arguments, rechecker
from rolegate.mcp.guard.lists import LISTS, allowed_lists
from rolegate.mcp.guard.protocol import Context, Json, as_json, session_of, with_params
from rolegate.mcp.guard.requesters import RequesterResolver
from rolegate.mcp.proxy import handshake
from rolegate.mcp.proxy.caller_session import CallerSession
from rolegate.mcp.proxy.downstream import LOG_LEVEL, Downstream, meta_of
from rolegate.mcp.proxy.health import ANSWER_WITHIN, LIST_WITHIN
from rolegate.mcp.proxy.listing import Page
from rolegate.mcp.proxy.relayed_call import RelayedCall, require_resumable
from rolegate.mcp.proxy.relayed_list import ListRelay
from rolegate.mcp.proxy.server import Server
from rolegate.mcp.proxy.subscriptions import ListenStreams, SessionSubscriber, Subscriber
from rolegate.mcp.proxy.upstream.connection import Request
from rolegate.mcp.proxy.upstream.repair import fitted
from rolegate.mcp.proxy.upstream.settings import UpstreamError, log_label
from rolegate.mcp.proxy.view import View, view_of

# A shared upstream may answer one call at a time, so others wait for this many of one person's.
MOST_SHARED_CALLS = 8
_STALE_AFTER = 0.01  # seconds


class Relay:
    def __init__(self, requesters: RequesterResolver, sealing: RequestStateBoundary) -> None:
        self._sealing = sealing
        self.streams = ListenStreams()
        self._requesters = requesters
        self._handlers: dict[str, Callable[[Context, View, Json], Awaitable[Json]]] = {
            **dict.fromkeys(LISTS, ListRelay(self._downstream)),
            "initialize": self._handshake,
            "server/discover": self._handshake,
            "completion/complete": self._complete,
            "subscriptions/listen": self._listen,
            "resources/subscribe": self._subscribe,
            "resources/unsubscribe": self._unsubscribe,
            "logging/setLevel": self._set_level,
            "notifications/roots/list_changed": self._roots_changed,
        }

    async def __call__(self, ctx: Context) -> Json:
        view, handler = view_of(ctx), self._handlers.get(ctx.method)
        if not (view.merged or handshake.has_method(view.server, ctx.method)):
            raise MCPError(types.METHOD_NOT_FOUND, "Method not found", ctx.method)
        if ctx.method in INPUT_REQUIRED_METHODS:
            return await self.call(ctx)
        if handler is None:  # a ping, or a notification that needs nothing
            return {}
        server = view.server
        log_label.set(server.settings.source.label if server else "")
        try:
            return await handler(ctx, view, dict(ctx.params or {}))
        except UpstreamError as error:
            raise _failure(server, error) from None

    async def call(self, ctx: Context, *, unsealed: bool = False, placed: bool = False) -> Json:
        """Forwards `tools/call`, `prompts/get` or `resources/read`."""
        view, method, params = ctx.lifespan_context, ctx.method, ctx.params or {}
        if "requestState" in params and not unsealed:
            return cast(Json, await self._sealing(ctx, partial(self.call, unsealed=True)))
        server, name, checked = _rebuilt(view, method, params)
        if server.settings.pooling is None and not placed and has_company():
            place = server.places.of(current_person(), MOST_SHARED_CALLS)
            has_to_wait = place.locked()
            async with place:
                if has_to_wait:
                    await rechecker()()
                return await self.call(ctx, unsealed=unsealed, placed=True)
        log_label.set(server.settings.source.label)
        began, check = monotonic(), rechecker()
        await server.protection.check_call(method, checked)
        if monotonic() > began + _STALE_AFTER:  # it had to wait for a thread or a slow disk
            await check()
        downstream = view.downstream or self._downstream(ctx, server)
        answers = state = None
        if downstream.modern:
            answers, state = params.get("inputResponses"), params.get("requestState")
        try:
            session = view.session
            if session is None or session.is_dropped or server.settings.auth:
                session = view.session = await server.lease(downstream)
            with session:
                page, has_waited = await _accepted_page(
                    server, session, method, name, downstream, paused=state in session.paused
                )
                if has_waited:
                    await check()
                if (schema := _header_schema(page, name)) and downstream.modern:
                    _check_param_headers(ctx, schema, given_arguments())
                level = downstream.log_level(ctx)
                request = Request(
                    method,
                    checked,
                    check,
                    "_meta" in params and meta_of(ctx).get("progressToken") is not None,
                    downstream.capabilities,
                    level or (None if downstream.modern else "debug"),
                    schema,
                )
                session.last_caller = downstream
                relayed = RelayedCall(ctx, session, downstream, request, check, level)
                result = await relayed.run(answers, state)
        except UpstreamError as error:
            raise _failure(server, error) from None
        if server.health.state != "up":
            server.note(None)
        if "requestState" in result and not unsealed:  # a call's first round asks for input
            return cast(Json, await self._sealing(ctx, lambda _: asyncio.sleep(0, result)))
        return result

    async def vet(self, ctx: Context, target: Target) -> None:
        """Makes the tests of `call` beforehand, so that a call which fails one uses nothing up."""
        if ctx.method not in INPUT_REQUIRED_METHODS:
            return
        vet = partial(self._vet, (ctx.params or {}).get("arguments") or {})
        if target.kind != "resource":
            ctx = with_params(ctx, arguments=dict(target.arguments))
        await (self._sealing(ctx, vet) if "requestState" in (ctx.params or ()) else vet(ctx))

    async def _vet(self, given: Json, ctx: Context) -> Json:
        """`given` are the arguments as the client sent them, with any empty ones."""
        params = ctx.params or {}
        server, name, checked = _rebuilt(view_of(ctx), ctx.method, params)
        await server.protection.check_call(ctx.method, checked)
        downstream = self._downstream(ctx, server)
        with _as_failure(server), await server.lease(downstream) as session:
            await session.upstream.connection()
            require_resumable(session, params.get("requestState") if downstream.modern else None)
            page, _ = await _accepted_page(server, session, ctx.method, name, downstream)
        if downstream.modern and (schema := _header_schema(page, name)):
            _check_param_headers(ctx, schema, given)
        return {}

    async def serves(self, ctx: Context, tool: str) -> bool:
        """Returns whether a server has the tool, to word a refusal. True if it cannot tell soon."""
        if (server := view_of(ctx).server) is None:
            return False
        if server.settings.auth or server.health.state == "down":
            return True
        downstream, name = self._downstream(ctx, server), tool.removeprefix(server.prefix)
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(5):
                with await server.lease(downstream, only_lists=True) as session:
                    tools = session.definitions["tools"]
                    return (
                        bool(await tools.find(name, downstream.capabilities)) or not tools.has_list
                    )
        return True

    async def known_schema(self, ctx: Context, tool: str) -> Json | None:
        """Returns the tool's schema if a recent one is cached."""
        server = view_of(ctx).server
        if not (server and (session := server.pool.own(self._downstream(ctx, server)))):
            return None
        tools, name = session.definitions["tools"], tool.removeprefix(server.prefix)
        # While a call is paused the upstream may answer nothing else, so the cache must do.
        page = tools.pages.get(name) if session.paused or tools.is_recent(name) else None
        return _schema(server, page, name) if page else None

    async def fetch_schema(self, ctx: Context, tool: str) -> Json:
        """Returns the tool's schema, listing the upstream's tools if need be. Raises Failure."""
        server, name = _route(view_of(ctx), tool)
        downstream = self._downstream(ctx, server)
        with _as_failure(server), await server.lease(downstream) as session:
            page = await _find(server, session, "tools", name, downstream, recent=True)
        assert page
        return _schema(server, page, name)

    def _downstream(self, ctx: Context, server: Server) -> Downstream:
        view = view_of(ctx)
        if view.downstream and server is view.server:
            return view.downstream
        groups = self._requesters.for_lists(ctx).caller.groups if server.settings.auth else ()
        downstream = Downstream(
            ctx, view.workspace, server.roots, groups, with_apps=server.allows_views
        )
        if server is view.server:
            view.downstream = downstream
        return downstream

    async def _handshake(self, ctx: Context, view: View, params: Json) -> Json:
        if view.merged or (view.server and view.server.needs_person):
            servers: list[Server] = []
            with suppress(Failure, RolegateError):  # an outage costs only the instructions
                requester = self._requesters.for_lists(ctx)
                view.allowed = await allowed_lists(self._requesters.client, requester)
                servers = view.usable()
        else:
            servers = view.usable()
        texts = await asyncio.gather(*(self._instructions(ctx, server) for server in servers))
        return handshake.result(ctx, view, dict(zip(servers, texts, strict=True)))

    async def _instructions(self, ctx: Context, server: Server) -> str:
        log_label.set(server.settings.source.label)
        await server.health.settled()
        if server.needs_person:
            with suppress(Failure, RolegateError, UpstreamError, TimeoutError):
                async with asyncio.timeout(LIST_WITHIN):
                    with await server.lease(self._downstream(ctx, server)) as session:
                        return server.instructions(await session.upstream.connection())
        return server.instructions()

    async def _complete(self, ctx: Context, view: View, params: Json) -> Json:
        checked = as_json(types.CompleteRequestParams.model_validate(params, by_name=False))
        checked.pop("_meta", None)
        ref, key = checked["ref"], "name" if checked["ref"]["type"] == "ref/prompt" else "uri"
        server, ref[key] = _route(view, ref[key])
        downstream, check = self._downstream(ctx, server), rechecker()
        request = Request(ctx.method, checked, check=check)
        try:
            with await server.lease(downstream) as session:
                if key == "name" and server.reader.lock:
                    page = await _find(
                        server, session, "prompts", ref[key], downstream, recent=True
                    )
                    if page and ref[key] in page.changed:
                        raise _changed(server, ref[key])
                    await check()
                result = await session.upstream.ask(request)
        except MCPError as error:
            # A merged endpoint offers completions, whether or not this server does.
            if not (view.merged and error.code == types.METHOD_NOT_FOUND):
                raise
            result = {}
        return fitted(ctx.method, ctx.protocol_version, result)

    async def _listen(self, ctx: Context, view: View, params: Json) -> Json:
        return await self.streams.serve(ctx, partial(self._add_subscriber, ctx, view))

    async def _subscribe(self, ctx: Context, view: View, params: Json) -> Json:
        subscriber = SessionSubscriber.of(ctx)
        subscriber.ctx = ctx
        await self._add_subscriber(ctx, view, subscriber, params["uri"])
        return {}

    async def _add_subscriber(self, ctx: Context, view: View, to: Subscriber, uri: str) -> None:
        if (server := view.server or view.servers.get(uri.partition("/")[0])) is None:
            raise unknown_tool(uri)
        # A stream is acknowledged once, so a server that hangs would hold up the others.
        within = ANSWER_WITHIN if view.server is None else None
        with _as_failure(server), await server.lease(self._downstream(ctx, server)) as session:
            async with asyncio.timeout(within):
                await session.updates.add(to, uri)

    async def _unsubscribe(self, ctx: Context, view: View, params: Json) -> Json:
        SessionSubscriber.of(ctx).unsubscribe(params["uri"])
        return {}

    async def _set_level(self, ctx: Context, view: View, params: Json) -> Json:
        """Stores the level. A private upstream is given it before the next call."""
        if session := session_of(ctx):
            session.state[LOG_LEVEL] = params["level"]
        return {}

    async def _roots_changed(self, ctx: Context, view: View, params: Json) -> Json:
        for server in view.usable():
            downstream = self._downstream(ctx, server)
            session = server.pool.own(downstream) if downstream.can_answer("roots/list") else None
            if session and session.private:
                session.upstream.notify(ctx.method)
        return {}


@contextmanager
def _as_failure(server: Server) -> Iterator[None]:
    log_label.set(server.settings.source.label)
    try:
        yield
    except UpstreamError as error:
        raise _failure(server, error) from None


def _failure(server: Server | None, error: UpstreamError) -> Failure:
    """Logs an UpstreamError in full, and returns a Failure that is safe to show the caller."""
    label = server.settings.source.label if server else ""
    logger.error("%s%s", label, error)
    if server:
        server.note(error)
    which = f'"{server.name}"' if server and label else "behind this proxy"
    advice = "The call may have run." if error.sent else "The call did not run."
    message = f"Unavailable: the server {which} {error.what}. {advice}"
    return Undecided("upstream_unavailable", message, retryable=not error.sent)


def _route(view: View, name: str) -> tuple[Server, str]:
    """Returns the server that was chosen for an entry, and that server's own name for it."""
    if view.server is None or not name.startswith(view.server.prefix):
        raise unknown_tool(name)
    return view.server, name.removeprefix(view.server.prefix)


def _rebuilt(view: View, method: str, params: Mapping[str, Any]) -> tuple[Server, str, Json]:
    """Returns a call's server, its name there, and the params to send."""
    if method == "resources/read":
        server, uri = _route(view, params["uri"])
        return server, uri, {"uri": uri}
    server, name = _route(view, params["name"])
    return server, name, {"name": name, "arguments": params.get("arguments") or {}}


async def _accepted_page(
    server: Server,
    session: CallerSession,
    method: str,
    name: str,
    downstream: Downstream,
    *,
    paused: bool = False,
) -> tuple[Page | None, bool]:
    """Returns an entry's page, and whether it had to ask. Raises Refused if the entry changed."""
    locked = server.reader.lock is not None
    if not (method == "tools/call" or (locked and method == "prompts/get")):
        return None, False
    section = "tools" if method == "tools/call" else "prompts"
    known = session.definitions[section]
    # While a call is paused, the upstream may not answer a request for its list.
    if must_ask := not (paused or (known.is_recent if locked else known.knows)(name)):
        page = await _find(server, session, section, name, downstream, recent=locked)
    else:
        page = known.pages.get(name)
    if page and name in page.changed:
        raise _changed(server, name)
    return page, must_ask


def _header_schema(page: Page | None, name: str) -> Json | None:
    """Returns the tool's schema, if it puts arguments in headers."""
    return page.by_name[name]["inputSchema"] if page and name in page.with_headers else None


async def _find(
    server: Server,
    session: CallerSession,
    section: str,
    name: str,
    downstream: Downstream,
    *,
    recent: bool,
) -> Page | None:
    """Returns the page that an entry is on. If the list cannot be read, only `recent` minds."""
    known = session.definitions[section]
    page = await known.find(name, downstream.capabilities, recent=recent)
    if page is None and known.has_list:
        raise unknown_tool(server.prefix + name)
    if page is None and recent:
        raise UpstreamError(f"does not list its {section}", sent=False)
    return page


def _schema(server: Server, page: Page, tool: str) -> Json:
    if tool in page.changed:
        raise _changed(server, tool)
    schema: Json = page.by_name[tool]["inputSchema"]
    return schema


def _changed(server: Server, name: str) -> Refused:
    return changed(server.prefix + name)


def changed(name: str) -> Refused:
    sentence = (
        f'"{name}" differs from the definition that was accepted; its operator must review it'
    )
    return refused("tool_changed", sentence)


def _check_param_headers(ctx: Context, schema: Json, arguments: Mapping[str, Any]) -> None:
    """Rejects Mcp-Param headers that differ from the body, since a balancer may route by them."""
    if ctx.request is None:
        return
    if rejection := validate_mcp_param_headers(schema, arguments, ctx.request.headers):
        raise MCPError(rejection.code, rejection.message, rejection.data)
