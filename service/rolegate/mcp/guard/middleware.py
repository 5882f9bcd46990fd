"""The guard. It sits where both SDKs parse JSON-RPC, and lets through only what it knows."""

import os
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from mcp import MCPError
from mcp.server.context import CallNext, HandlerResult
from mcp.server.lowlevel import Server
from mcp.types import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    SERVER_INFO_META_KEY,
    CompleteRequestParams,
    PromptReference,
    ToolListChangedNotification,
)
from mcp.types.methods import CLIENT_REQUESTS
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from rolegate.client import RolegateError
from rolegate.mcp._failures import Failure, Refused, misconfigured, undecided, unknown_tool
from rolegate.mcp._outcomes import ALLOWED
from rolegate.mcp.guard import active_connection, lists, own_tools, tasks
from rolegate.mcp.guard.actors import (
    ACTIVE_CONNECTION,
    Actors,
    Context,
    one_workspace_only,
    session_of,
)
from rolegate.mcp.guard.call import Call, RequestScope, Target, running
from rolegate.mcp.guard.changes import ListChanges
from rolegate.mcp.guard.completions import Completion
from rolegate.mcp.guard.confirmation import REQUIRED, Confirmation, Tickets
from rolegate.mcp.guard.drift import Drift, ServedSchemas
from rolegate.mcp.guard.list_pages import as_offered, usable_part
from rolegate.mcp.guard.lists import LISTS, Wire, from_server, private
from rolegate.mcp.guard.shapes import Schema
from rolegate.mcp.guard.subscriptions import (
    EVENTS,
    follow_token,
    serve_listen,
    session_listener,
    updates_while_readable,
)
from rolegate.mcp.guard.views import view_of

# These reach nothing that the catalog could name.
_OPEN = frozenset(
    {
        "ping",
        "logging/setLevel",
        "resources/unsubscribe",
        "notifications/initialized",
        "notifications/cancelled",
        "notifications/progress",
        "notifications/roots/list_changed",
    }
)
# Refusals that tell a member of a tool, as if the server had it.
_ABOUT_THE_TOOL = frozenset(
    {
        "tool_disabled",
        "missing_permission",
        "missing_scope",
        "address_required",
        "invalid_address",
        "address_not_granted",
        "object_required",
        "invalid_object",
        "object_not_granted",
        REQUIRED,
    }
)
# Refusals that a call gets when it follows a schema which no longer fits the catalog.
_MAY_HIDE_DRIFT = ("address_required", "object_required", REQUIRED)


class Guard:
    """Middleware of the SDK's low-level server. An adapter puts it in its place there."""

    def __init__(self, server: Server[Any], actors: Actors, also_open: Collection[str]) -> None:
        self.client = actors.client
        self.changes = ListChanges(actors.client)
        # What each adapter sets: why the guard is not safe where it stands, if it is not; and
        # how a failure is raised inside a handler.
        self.misplaced: Callable[[], str | None] = lambda: None
        self.raisable: Callable[[Failure], Failure] = lambda failure: failure
        # The proxy sets this, since the catalog may hold the tools of other servers too.
        self.serves: Callable[[Context, str], Awaitable[bool]] | None = None
        self.drift = Drift(actors.client)
        if server.get_tool_input_schema:
            self.drift.lookup = self._own_schema
        self._scanning = bool(os.environ.get(lists.SCANNING))
        self._server = server
        self._actors = actors
        self._tickets = Tickets()
        self._open = _OPEN | frozenset(also_open) - {"server/discover"}
        self._hides_tasks = "tasks/get" not in self._open
        self._methods = dict.fromkeys(LISTS, self._list) | {
            "initialize": self._greet,
            "server/discover": self._greet,
            "tools/call": self._call_tool,
            "prompts/get": self._get_prompt,
            "resources/read": self._read_resource,
            "resources/subscribe": self._subscribe,
            "subscriptions/listen": self._listen,
            "completion/complete": self._complete,
        }
        if guarded := sorted(self._methods.keys() & self._open):
            raise ValueError(f"{guarded[0]} is guarded, and cannot be opened")

    async def __call__(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        if ctx.method in self._open:
            return await call_next(ctx)
        if ctx.request_id is None:
            return None
        removed = (ctx.method, ctx.protocol_version) not in CLIENT_REQUESTS
        if removed or ctx.method not in self._methods:
            raise MCPError(METHOD_NOT_FOUND, "Method not found", ctx.method)
        try:
            if problem := self.misplaced():
                raise misconfigured(problem)
            if self._scanning and ctx.request is None:
                return await _for_scan(ctx, call_next)
            return await self._methods[ctx.method](ctx, call_next)
        except RolegateError as error:
            failure: Failure = undecided(error)
        except Failure as error:
            failure = error
        if ctx.method == "tools/call":  # clients show the model a result, but may hide an error
            return self._finished(ctx, failure.result())
        raise MCPError.from_error_data(failure.error)

    def made(self, scope: RequestScope) -> bool:
        """Whether the call came through this guard, and not another server's."""
        return scope.schemas is not None and scope.schemas.drift is self.drift

    async def _greet(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        result = await from_server(ctx, call_next)
        # They often name the tools. On stdio, whoever starts the server can read them anyway.
        if result.get("instructions") and ctx.request is not None:
            if not await self._is_member(ctx):
                del result["instructions"]
            result = private(ctx, result)
        if self._hides_tasks:
            result["capabilities"] = tasks.not_advertised(result["capabilities"])
        if session_of(ctx):
            with suppress(Failure, RolegateError):  # so that it can tell when it loses a workspace
                await self._actors.of(ctx)
            result["capabilities"] = {
                name: offered | {"listChanged": True} if name in EVENTS else offered
                for name, offered in result["capabilities"].items()
            }
        return result

    async def _is_member(self, ctx: Context) -> bool:
        try:
            actor = self._actors.for_lists(ctx)
        except Refused:
            return False
        me = await self.client.who_am_i(actor.caller, actor.workspace)
        return actor.audit_only or bool(me.roles if actor.mode == "pinned" else me.memberships)

    async def _list(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        section = LISTS[ctx.method][0]
        actor = self._actors.for_lists(ctx)
        if session := session_of(ctx):
            view = await session_listener(self.changes, session, actor).show(actor, [section])
        else:
            view = await view_of(self.client, actor)
        if view.is_empty:  # the server is not asked, so a stranger starts no upstream
            page = self._finished(ctx, {LISTS[ctx.method][1]: [], "_meta": {lists.WITHHELD: []}})
        else:
            page = await from_server(ctx, call_next)
            page = await usable_part(self.client, self.drift, ctx, page, view)
        return as_offered(ctx, page, view, hides_tasks=self._hides_tasks)

    async def _call_tool(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        name, arguments = _text(ctx, "name"), _arguments(ctx)
        scope = await self._scope(ctx, call_next, arguments.pop(ACTIVE_CONNECTION, None))
        ctx, target = _with(ctx, arguments=arguments), Target("tool", name, dict(arguments))
        async with scope.reporting(target):
            if name == lists.WHO_AM_I:
                return self._finished(ctx, await self._who_am_i(ctx, call_next, scope, target))
            if name == lists.SWITCH:
                return self._finished(ctx, await self._switch(ctx, call_next, scope, target))
            return await self._call_served_tool(ctx, call_next, scope, target)

    async def _call_served_tool(
        self, ctx: Context, call_next: CallNext, scope: RequestScope, target: Target
    ) -> Wire:
        confirmation = Confirmation(self._tickets, ctx, scope, target)
        confirmation.read_answer()
        try:
            call = await scope.admit(target, confirmed=confirmation.given)
        except Refused as refused:
            code = refused.refusal.code
            if code in _ABOUT_THE_TOOL and self.serves and not await self.serves(ctx, target.name):
                raise unknown_tool(target.name) from None
            if code in _MAY_HIDE_DRIFT:
                await scope.require_fit(target, may_list=False)
            if code != REQUIRED:
                raise
            if question := await confirmation.ask(refused):
                return self._finished(ctx, question)
            call = await scope.admit(target, confirmed=True)
        result = await _run(confirmation.ctx, call_next, call)
        # An SDK answers for a tool that it lacks as for one that ran and failed.
        lookup = None if self.serves else self.drift.lookup
        if result.get("isError") and lookup and await lookup(ctx, target.name) is None:
            await scope.report(target, "unknown_tool")
        return confirmation.carried(result)

    async def _who_am_i(
        self, ctx: Context, call_next: CallNext, scope: RequestScope, target: Target
    ) -> Wire:
        actor = scope.actor
        if actor.refusal and actor.mode == "pinned":
            raise actor.refusal
        me = await self.client.who_am_i(actor.caller, actor.workspace)
        served = own_tools.Served({}, self.drift)
        if own_tools.knows_of_tools(me, actor):
            served = await self._served(ctx, call_next)
        if own_tools.refuses_credential(me, actor):
            await scope.report(target, me.refusal.code)
        return own_tools.who_am_i(me, served, actor)

    async def _switch(
        self, ctx: Context, call_next: CallNext, scope: RequestScope, target: Target
    ) -> Wire:
        if scope.actor.mode == "pinned":
            raise one_workspace_only()
        to = target.arguments.get("workspace")
        # A refusal belongs in the log of the workspace that was asked for.
        scope.actor = replace(scope.actor, workspace=to if isinstance(to, str) else "")
        me = await own_tools.membership(self.client, scope.actor)
        served = await self._served(ctx, call_next)
        moved = scope.actor.switch()
        if moved.switched and (session := session_of(ctx)):
            listener = session_listener(self.changes, session, moved)
            listener.actor = moved
            listener.stir()
            # On this request's own stream too, for a client that keeps no other open.
            await ctx.session.send_notification(ToolListChangedNotification(), ctx.request_id)
        return own_tools.switched(me, served, moved)

    async def _get_prompt(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        name, arguments = _text(ctx, "name"), _arguments(ctx)
        named = None
        if ACTIVE_CONNECTION in arguments:
            named = arguments.pop(ACTIVE_CONNECTION)
            ctx = _with(ctx, arguments=arguments)
        scope = await self._scope(ctx, call_next, named)
        target = Target("prompt", name, dict(arguments))
        async with scope.reporting(target):
            return await _run(ctx, call_next, await scope.admit(target))

    async def _read_resource(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        scope, target = await self._scope(ctx, call_next), Target("resource", _text(ctx, "uri"))
        async with scope.reporting(target):
            result = await _run(ctx, call_next, await scope.admit(target))
        return private(ctx, result) if "contents" in result else result

    async def _subscribe(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        scope, target = await self._scope(ctx, call_next), Target("resource", _text(ctx, "uri"))
        screen = updates_while_readable(self.client, scope.actor)
        async with scope.reporting(target):
            return await _run(ctx, lambda ctx: screen(ctx, call_next), await scope.admit(target))

    async def _listen(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        actor = self._actors.for_lists(ctx)
        return await serve_listen(self.client, self.changes, actor, ctx, call_next)

    async def _complete(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        params = CompleteRequestParams.model_validate(ctx.params or {}, by_name=False)
        given = params.context.arguments if params.context else None
        named = None
        if given and ACTIVE_CONNECTION in given:
            named = given.pop(ACTIVE_CONNECTION)
            ctx = _with(ctx, context={"arguments": given})
        scope = await self._scope(ctx, call_next, named)
        actor, scope.probe = scope.actor, True  # or each keystroke would be logged as a use
        asks_where = params.argument.name == ACTIVE_CONNECTION and actor.mode != "pinned"
        if asks_where and isinstance(params.ref, PromptReference):
            view = await view_of(self.client, replace(actor, switched=False))
            result = active_connection.completion(view, params.ref.name, params.argument.value)
            return self._finished(ctx, result)
        completion = Completion(scope, params, await lists.allowed(self.client, actor))
        return await completion.screened(await _run(ctx, call_next, await completion.check()))

    async def _scope(self, ctx: Context, call_next: CallNext, named: object = None) -> RequestScope:
        actor = await self._actors.of(ctx, named)
        if session := session_of(ctx):
            follow_token(session, actor)
        schemas = ServedSchemas(self.drift, ctx, call_next)
        return RequestScope(self.client, actor, self.raisable, schemas=schemas)

    async def _served(self, ctx: Context, call_next: CallNext) -> own_tools.Served:
        return own_tools.Served(await lists.served(ctx, call_next, "tools/list"), self.drift)

    async def _own_schema(self, _: Context, name: str) -> Schema | None:
        lookup = self._server.get_tool_input_schema
        return cast("Schema | None", lookup and lookup(name))

    def _finished(self, ctx: Context, result: Wire) -> Wire:
        """The SDK adds no envelope to a result that middleware made."""
        if ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            return result
        meta = {**result.get("_meta", {}), SERVER_INFO_META_KEY: self._server.server_info_stamp}
        return {"resultType": "complete", **result, "_meta": meta}


async def _run(ctx: Context, call_next: CallNext, call: Call) -> Wire:
    call._scope.on_its_way = ctx.method in ("tools/call", "prompts/get", "resources/read")
    with running(call):
        result = await from_server(ctx, call_next)
    if failure := call._scope.handler_failure:  # FastMCP has reduced it to its message
        raise failure
    if not result.get("isError"):  # its handler may have caught a refusal, and gone on
        await call._scope.report(call._target, ALLOWED)
    return result


async def _for_scan(ctx: Context, call_next: CallNext) -> HandlerResult:
    if ctx.method not in (*LISTS, "initialize", "server/discover"):
        raise misconfigured(f"{lists.SCANNING} is set, so this server only lists what it has")
    return await call_next(ctx)


def _text(ctx: Context, key: str) -> str:
    value = (ctx.params or {}).get(key)
    if not isinstance(value, str):
        raise MCPError(INVALID_PARAMS, f'"{key}" must be a string')
    return value


def _arguments(ctx: Context) -> Wire:
    arguments = (ctx.params or {}).get("arguments")
    if arguments is not None and not isinstance(arguments, Mapping):
        raise MCPError(INVALID_PARAMS, '"arguments" must be an object')
    return dict(arguments or {})


def _with(ctx: Context, **params: object) -> Context:
    return replace(ctx, params={**(ctx.params or {}), **params})
