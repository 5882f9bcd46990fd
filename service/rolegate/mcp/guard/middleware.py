"""The guard. It sits where both SDKs parse JSON-RPC, and lets through only what it knows."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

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
from rolegate.mcp.guard import active_connection, lists, own_tools, tasks
from rolegate.mcp.guard.actors import (
    ACTIVE_CONNECTION,
    Actor,
    Actors,
    Context,
    activate,
    one_workspace_only,
    session_of,
)
from rolegate.mcp.guard.call import Call, RequestScope, Target, running
from rolegate.mcp.guard.changes import ListChanges
from rolegate.mcp.guard.completions import Completion
from rolegate.mcp.guard.confirmation import REQUIRED, Confirmation, Tickets
from rolegate.mcp.guard.lists import LISTS, Wire, from_server, private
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
            return await self._methods[ctx.method](ctx, call_next)
        except RolegateError as error:
            failure: Failure = undecided(error)
        except Failure as error:
            failure = error
        if ctx.method == "tools/call":  # clients show the model a result, but may hide an error
            return self._finished(ctx, failure.result())
        raise MCPError.from_error_data(failure.error)

    async def _greet(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        result = await from_server(ctx, call_next)
        if self._hides_tasks:
            result["capabilities"] = tasks.not_advertised(result["capabilities"])
        if session_of(ctx):
            result["capabilities"] = {
                name: offered | {"listChanged": True} if name in EVENTS else offered
                for name, offered in result["capabilities"].items()
            }
        return result

    async def _list(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        section, key, name = LISTS[ctx.method]
        actor = await self._actors.of(ctx, listing=True)
        if session := session_of(ctx):
            view = await session_listener(self.changes, session, actor).show(actor, [section])
        else:
            view = await view_of(self.client, actor)
        page = await from_server(ctx, call_next)
        if key == "resources":
            uris = (entry[name] for entry in page[key])
            kept = await lists.readable(self.client, view.actor, view.listed, uris)
        else:
            kept = frozenset(e[name] for e in page[key] if view.shows(section, e[name]))
        page[key] = [entry for entry in page[key] if entry[name] in kept]
        if key == "tools":
            if self._hides_tasks:
                plain = (tool for tool in page[key] if not tasks.runs_only_as_task(tool))
                page[key] = [tasks.as_plain_call(tool) for tool in plain]
            first_page = (ctx.params or {}).get("cursor") is None
            page[key] = own_tools.with_own_tools(page[key], view, first_page=first_page)
        elif key == "prompts" and actor.mode == "explicit":
            page[key] = [active_connection.on_prompt(prompt, view) for prompt in page[key]]
        return private(ctx, page)

    async def _call_tool(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        name, arguments = _text(ctx, "name"), _arguments(ctx)
        named = arguments.pop(ACTIVE_CONNECTION, None)
        actor = await self._actor(ctx, named)
        if name == own_tools.WHO_AM_I:
            served = await own_tools.served_tools(ctx, call_next)
            return self._finished(ctx, await own_tools.who_am_i(self.client, actor, served))
        if name == own_tools.SWITCH:
            result = await self._switch(ctx, call_next, actor, arguments.get("workspace"))
            return self._finished(ctx, result)
        target = Target("tool", name, dict(arguments))
        confirmation = Confirmation(self._tickets, _with(ctx, arguments=arguments), actor, target)
        scope = RequestScope(self.client, actor, self.raisable, call_id=confirmation.call_id)
        try:
            call = await scope.check(target, confirmed=confirmation.given)
        except Refused as refused:
            code = refused.refusal.code
            if code in _ABOUT_THE_TOOL and self.serves and not await self.serves(ctx, name):
                raise unknown_tool(name) from None
            if code != REQUIRED:
                raise
            if question := await confirmation.ask(refused):
                return self._finished(ctx, question)
            call = await scope.check(target, confirmed=True)
        return confirmation.carried(await _run(confirmation.ctx, call_next, call))

    async def _switch(self, ctx: Context, call_next: CallNext, actor: Actor, to: object) -> Wire:
        if actor.mode == "pinned":
            raise one_workspace_only()
        me = await own_tools.membership(self.client, actor, to)
        served = await own_tools.served_tools(ctx, call_next)
        if session := session_of(ctx):
            activate(ctx, session, me.workspace)
            moved = replace(actor, workspace=me.workspace, switched_to=me.workspace)
            listener = session_listener(self.changes, session, moved)
            listener.actor = moved
            listener.stir()
        if actor.mode == "session":
            # On this request's own stream too, for a client that keeps no other open.
            await ctx.session.send_notification(ToolListChangedNotification(), ctx.request_id)
        return own_tools.switched(me, served, actor)

    async def _get_prompt(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        name, arguments = _text(ctx, "name"), _arguments(ctx)
        named = None
        if ACTIVE_CONNECTION in arguments:
            named = arguments.pop(ACTIVE_CONNECTION)
            ctx = _with(ctx, arguments=arguments)
        scope = self._scope(await self._actor(ctx, named))
        return await _run(
            ctx, call_next, await scope.check(Target("prompt", name, dict(arguments)))
        )

    async def _read_resource(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        target = Target("resource", _text(ctx, "uri"))
        result = await _run(ctx, call_next, await self._scope(await self._actor(ctx)).check(target))
        return private(ctx, result) if "contents" in result else result

    async def _subscribe(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        target = Target("resource", _text(ctx, "uri"))
        actor = await self._actor(ctx)
        screen = updates_while_readable(self.client, actor)
        call = await self._scope(actor).check(target)
        return await _run(ctx, lambda ctx: screen(ctx, call_next), call)

    async def _listen(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        actor = await self._actors.of(ctx, listing=True)
        return await serve_listen(self.client, self.changes, actor, ctx, call_next)

    async def _complete(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        params = CompleteRequestParams.model_validate(ctx.params or {}, by_name=False)
        given = params.context.arguments if params.context else None
        named = None
        if given and ACTIVE_CONNECTION in given:
            named = given.pop(ACTIVE_CONNECTION)
            ctx = _with(ctx, context={"arguments": given})
        actor = await self._actor(ctx, named)
        asks_where = params.argument.name == ACTIVE_CONNECTION and actor.mode == "explicit"
        if asks_where and isinstance(params.ref, PromptReference):
            view = await view_of(self.client, actor)
            result = active_connection.completion(view, params.ref.name, params.argument.value)
            return self._finished(ctx, result)
        completion = Completion(self._scope(actor), params, await lists.allowed(self.client, actor))
        return await completion.screened(await _run(ctx, call_next, await completion.check()))

    async def _actor(self, ctx: Context, named: object = None) -> Actor:
        actor = await self._actors.of(ctx, named)
        if session := session_of(ctx):
            follow_token(session, actor)
        return actor

    def _scope(self, actor: Actor) -> RequestScope:
        return RequestScope(self.client, actor, self.raisable)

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
    # An SDK may have turned a handler's refusal into bare text, without its parts.
    failure = call._scope.last_failure
    if failure and result.get("isError") and _says(result, failure.message):
        raise failure
    return result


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


def _says(result: Wire, message: str) -> bool:
    return any(message in block.get("text", "") for block in result.get("content", ()))
