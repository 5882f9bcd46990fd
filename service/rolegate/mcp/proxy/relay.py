"""Answers the requests that the guard has allowed, by forwarding them to the servers.

Each request is rebuilt from the fields that the guard checked, so nothing unchecked gets through.
Names here are the catalog's.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from mcp import MCPError, types
from mcp.shared.inbound import validate_mcp_param_headers

from rolegate.client import RolegateError
from rolegate.mcp._failures import Failure, Refused, Undecided, logger, refused, unknown_tool
from rolegate.mcp.guard.call import rechecker
from rolegate.mcp.guard.lists import LISTS, WITHHELD, allowed_lists
from rolegate.mcp.guard.protocol import Context, Json, as_json, session_of
from rolegate.mcp.guard.requesters import RequesterResolver, token_of
from rolegate.mcp.proxy import handshake
from rolegate.mcp.proxy.downstream import LOG_LEVEL, Downstream
from rolegate.mcp.proxy.listing import Page
from rolegate.mcp.proxy.pool import CallerSession
from rolegate.mcp.proxy.relayed_call import RelayedCall
from rolegate.mcp.proxy.server import LIST_WITHIN, Server
from rolegate.mcp.proxy.subscriptions import ListenStreams, SessionSubscriber, Subscriber
from rolegate.mcp.proxy.upstream import inventory
from rolegate.mcp.proxy.upstream.connection import Request
from rolegate.mcp.proxy.upstream.repair import fitted
from rolegate.mcp.proxy.upstream.settings import UpstreamError, log_label, one_line, warn_once
from rolegate.mcp.proxy.view import View, view_of


class Relay:
    def __init__(self, requesters: RequesterResolver) -> None:
        self.streams = ListenStreams()
        self._requesters = requesters
        self._handlers: dict[str, Callable[[Context, View, Json], Awaitable[Json]]] = {
            **dict.fromkeys(LISTS, self._list),
            "initialize": self._handshake,
            "server/discover": self._handshake,
            "tools/call": self._call,
            "prompts/get": self._call,
            "resources/read": self._call,
            "completion/complete": self._complete,
            "subscriptions/listen": self._listen,
            "resources/subscribe": self._subscribe,
            "resources/unsubscribe": self._unsubscribe,
            "logging/setLevel": self._set_level,
            "notifications/roots/list_changed": self._roots_changed,
        }

    async def __call__(self, ctx: Context) -> Json:
        view, handler = view_of(ctx), self._handlers.get(ctx.method)
        if handler is None:  # a ping, or a notification that needs nothing
            return {}
        if not (view.merged or handshake.has_method(view.server, ctx.method)):
            raise MCPError(types.METHOD_NOT_FOUND, "Method not found", ctx.method)
        server = view.server
        log_label.set(server.settings.source.label if server else "")
        try:
            return await handler(ctx, view, dict(ctx.params or {}))
        except UpstreamError as error:
            raise _failure(server, error) from None

    async def serves(self, ctx: Context, tool: str) -> bool:
        """Returns whether a server has the tool, to word a refusal. True if it cannot tell soon."""
        if (server := view_of(ctx).server) is None:
            return False
        if server.settings.auth or server.state == "down":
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
        page = tools.page_of(name) if session.paused or tools.is_recent(name) else None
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
        downstream = Downstream(ctx, view_of(ctx).workspace, server.roots)
        if server.settings.auth:
            downstream.groups = tuple(self._requesters.for_lists(ctx).caller.groups)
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
        await server.settled()
        if server.needs_person:
            with suppress(Failure, RolegateError, UpstreamError, TimeoutError):
                async with asyncio.timeout(LIST_WITHIN):
                    with await server.lease(self._downstream(ctx, server)) as session:
                        return server.instructions(await session.upstream.connection())
        return server.instructions()

    async def _list(self, ctx: Context, view: View, params: Json) -> Json:
        key, servers = LISTS[ctx.method].key, view.usable()
        if view.server and servers:
            with suppress(_Unasked):
                return await self._page(ctx, view, view.server, params.get("cursor"))
        elif params.get("cursor") is not None and servers:
            raise MCPError(types.INVALID_PARAMS, "Invalid cursor: this list has only one page")
        found = await asyncio.gather(*(self._pages(ctx, view, server) for server in servers))
        # An outage is not an empty list. But whoAmI, which sets no `allowed`, must tell of it.
        if view.allowed and servers and all(pages is None for pages in found):
            message = f"Unavailable: no server has listed its {key} just now. Try again shortly."
            raise Undecided("upstream_unavailable", message, retryable=True)
        shown = [page.shown(ctx.protocol_version) for pages in found for page in pages or ()]
        result = fitted(ctx.method, ctx.protocol_version, {key: []})
        result[key] = [entry for page in shown for entry in page[key]]
        is_whole = len(servers) == (1 if view.server else len(view.servers)) and None not in found
        if not is_whole or any(WITHHELD in page.get("_meta", {}) for page in shown):
            result["_meta"] = {WITHHELD: []}
        return result

    async def _page(self, ctx: Context, view: View, server: Server, cursor: str | None) -> Json:
        """Returns one page of one server, which may take its time."""
        downstream = self._downstream(ctx, server)
        given = {} if cursor is None else {"cursor": cursor}
        request = Request(ctx.method, given, capabilities=downstream.capabilities)
        try:
            session = await server.lease(downstream, only_lists=True)
        except Refused:
            raise _Unasked from None
        with session:
            page = server.reader.read(ctx.method, await inventory.page(session.upstream, request))
        _learn(view, server, session, ctx.method, page)
        return page.shown(ctx.protocol_version)

    async def _pages(self, ctx: Context, view: View, server: Server) -> list[Page] | None:
        """Returns one server's part of a merged list, without waiting long. None if it is down."""
        log_label.set(server.settings.source.label)
        await server.settled()
        if server.state == "down" and not server.needs_person:
            return None
        if server.state == "starting" or server.is_slow:
            return server.last_known(ctx.method)
        if not handshake.has_method(server, ctx.method):
            return []
        downstream, read = self._downstream(ctx, server), server.reader.read_all
        try:
            async with asyncio.timeout(LIST_WITHIN):
                with await server.lease(downstream, only_lists=True) as session:
                    pages = await read(session.upstream, ctx.method, downstream.capabilities)
        except Refused as refusal:  # the tools are listed, so that a call can say how to connect
            view.problems[server.name] = "not connected", refusal.message
            return server.last_known(ctx.method)
        except TimeoutError:
            view.problems[server.name] = "slow", f"did not list within {LIST_WITHIN:g} seconds"
            server.suspect()
            return server.last_known(ctx.method)
        except (UpstreamError, MCPError, RolegateError) as cause:
            error = (
                cause
                if isinstance(cause, UpstreamError)
                else UpstreamError("failed", one_line(cause))
            )
            warn_once(f"it is left out of {ctx.method}: {error}")
            view.problems[server.name] = "down", error.what
            server.note(error)
            return None
        for page in pages:
            _learn(view, server, session, ctx.method, page)
        return pages

    async def _call(self, ctx: Context, view: View, params: Json) -> Json:
        """Forwards `tools/call`, `prompts/get` or `resources/read`."""
        if ctx.method == "resources/read":
            server, name = _route(view, params["uri"])
            checked: Json = {"uri": name}
        else:
            server, name = _route(view, params["name"])
            checked = {"name": name, "arguments": params.get("arguments") or {}}
        await server.protection.check_call(ctx.method, checked)
        downstream, check = self._downstream(ctx, server), rechecker()
        answers, state = None, None
        if downstream.modern:
            answers, state = params.get("inputResponses"), params.get("requestState")
        with await server.lease(downstream) as session:
            page, section = None, "tools" if ctx.method == "tools/call" else "prompts"
            locked = server.reader.lock is not None
            if section == "tools" or (locked and ctx.method == "prompts/get"):
                known = session.definitions[section]
                # While a call is paused, the upstream may not answer a request for its list.
                if state in session.paused or (known.is_recent if locked else known.knows)(name):
                    page = known.page_of(name)
                else:
                    page = await _find(server, session, section, name, downstream, recent=locked)
                    await check()
            if page and name in page.changed:
                raise _changed(server, name)
            schema = None
            if page and name in page.with_headers:
                schema = page.by_name[name]["inputSchema"]
                _check_param_headers(downstream, schema, checked["arguments"])
            request = Request(
                ctx.method,
                checked,
                check=check,
                progress=downstream.progress_token is not None,
                capabilities=downstream.capabilities,
                log_level=downstream.log_level or (None if downstream.modern else "debug"),
                schema=schema,
            )
            session.last_caller = downstream
            result = await RelayedCall(session, downstream, request, check).run(answers, state)
        if server.state != "up":
            server.note(None)
        return result

    async def _complete(self, ctx: Context, view: View, params: Json) -> Json:
        checked = as_json(types.CompleteRequestParams.model_validate(params, by_name=False))
        checked.pop("_meta", None)
        ref, key = checked["ref"], "name" if checked["ref"]["type"] == "ref/prompt" else "uri"
        server, ref[key] = _route(view, ref[key])
        if key == "name" and ("prompts", ref[key]) in server.reader.changed:
            raise _changed(server, ref[key])
        request = Request(ctx.method, checked, check=rechecker())
        try:
            with await server.lease(self._downstream(ctx, server)) as session:
                result = await session.upstream.ask(request)
        except MCPError as error:
            # A merged endpoint offers completions, whether or not this server does.
            if not (view.merged and error.code == types.METHOD_NOT_FOUND):
                raise
            result = {}
        return fitted(ctx.method, ctx.protocol_version, result)

    async def _listen(self, ctx: Context, view: View, params: Json) -> Json:
        token = token_of(ctx)
        user = (token and token.subject) or ""
        return await self.streams.serve(ctx, user, partial(self._add_subscriber, ctx, view))

    async def _subscribe(self, ctx: Context, view: View, params: Json) -> Json:
        subscriber = SessionSubscriber.of(ctx)
        subscriber.ctx = ctx
        await self._add_subscriber(ctx, view, subscriber, params["uri"])
        return {}

    async def _add_subscriber(self, ctx: Context, view: View, to: Subscriber, uri: str) -> None:
        if (server := view.server or view.servers.get(uri.partition("/")[0])) is None:
            raise unknown_tool(uri)
        with _as_failure(server), await server.lease(self._downstream(ctx, server)) as session:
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


class _Unasked(Exception):
    """A server cannot be asked for this person, who has not connected an account."""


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


def _learn(view: View, server: Server, session: CallerSession, method: str, page: Page) -> None:
    """Remembers a listed page, since not every server announces that a definition has changed."""
    if known := session.definitions.get(LISTS[method].section):
        known.learn(page)
        view.changed.update(server.prefix + name for name in page.changed)
    if server.state != "up":
        server.note(None)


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


def _check_param_headers(downstream: Downstream, schema: Json, arguments: Json) -> None:
    """Rejects Mcp-Param headers that differ from the body, since a balancer may route by them."""
    request = downstream.ctx.request
    if not (downstream.modern and request):
        return
    if rejection := validate_mcp_param_headers(schema, arguments, request.headers):
        raise MCPError(rejection.code, rejection.message, rejection.data)
