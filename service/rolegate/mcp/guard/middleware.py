"""The guard itself: it handles each MCP method that it knows, and refuses all the others."""

import os
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from mcp import MCPError
from mcp.server.context import CallNext, HandlerResult
from mcp.types import METHOD_NOT_FOUND, SERVER_INFO_META_KEY, CompleteRequestParams, PromptReference
from mcp.types.methods import CLIENT_REQUESTS

from rolegate.client import RolegateError
from rolegate.mcp._failures import (
    SUSPENDED,
    Failure,
    Refused,
    logger,
    misconfigured,
    refused,
    undecided,
    unknown_tool,
)
from rolegate.mcp.guard import lists, own_tools, protocol
from rolegate.mcp.guard.call import ALLOWED, Call, CallChecker, Target, running
from rolegate.mcp.guard.completions import Completion
from rolegate.mcp.guard.confirmation import REQUIRED, Confirmation, PendingConfirmations
from rolegate.mcp.guard.drift import Drift, ServedSchemas
from rolegate.mcp.guard.lists import LISTS, SCANNING, allowed_lists
from rolegate.mcp.guard.protocol import Context, Json, from_server, session_of, uncacheable
from rolegate.mcp.guard.requesters import ACTIVE_CONNECTION, Requester, RequesterResolver
from rolegate.mcp.guard.sessions import SessionShares
from rolegate.mcp.guard.subscriptions import EVENTS, ListChangeNotifier, filtering_updates
from rolegate.v1.policy_pb2 import WhoAmIResponse

NOT_FIRST = "middleware was put in front of the guard: append it, or call protect() last"

# These methods pass unchecked, because they reach no tool, prompt or resource.
_OPEN = {
    "ping",
    "logging/setLevel",
    "resources/unsubscribe",
    "notifications/initialized",
    "notifications/cancelled",
    "notifications/progress",
    "notifications/roots/list_changed",
}
# These refusals may really mean that the tool's schema has drifted from the catalog.
_MAY_MEAN_DRIFT = ("address_required", "object_required", REQUIRED)
# These refusals imply that the tool exists. The proxy replaces them with `unknown_tool` if its
# upstream lacks the tool.
_ABOUT_THE_TOOL = {
    *_MAY_MEAN_DRIFT,
    "tool_disabled",
    "missing_permission",
    "missing_scope",
    "invalid_address",
    "address_not_granted",
    "invalid_object",
    "object_not_granted",
}


class Guard:
    """Middleware that `protect` installs in a server, and that the proxy calls itself."""

    def __init__(
        self,
        requesters: RequesterResolver,
        server_info: Callable[[Context], Json],
        also_open: Collection[str] = (),
    ) -> None:
        self.client = requesters.client
        self.changes = ListChangeNotifier(requesters.client)
        # These depend on the SDK. The first returns a message if other middleware could bypass the
        # guard. The second converts a failure for raising inside a handler.
        self.ordering_problem: Callable[[], str | None] = lambda: None
        self.to_sdk_error: Callable[[Failure], Failure] = lambda failure: failure
        # The proxy sets this to say whether its upstream has a tool. A catalog may span servers.
        self.serves: Callable[[Context, str], Awaitable[bool]] | None = None
        # It sets this to learn what the caller may use, and so which servers to ask for a list.
        self.on_list: Callable[[Context, lists.AllowedLists], None] = lambda ctx, allowed: None
        # It also sets this, which returns what a client calls one of the catalog's tools.
        self.shown_name: Callable[[Context, str], str] = lambda ctx, name: name
        # It sets this to refuse a call for its own reasons, before the call uses anything up.
        self.vet: Callable[[Context, Target], Awaitable[None]] | None = None
        self.drift = Drift(requesters.client)
        self._scanning = bool(os.environ.get(SCANNING))
        self._server_info = server_info
        self._requesters = requesters
        self._sessions = SessionShares()
        self._pending = PendingConfirmations()
        self._also_open = set(also_open) - {"server/discover"}
        self._hides_tasks = "tasks/get" not in self._also_open
        self._methods = dict.fromkeys(LISTS, self._list) | {
            "initialize": self._handshake,
            "server/discover": self._handshake,
            "tools/call": self._call_tool,
            "prompts/get": self._get_prompt,
            "resources/read": self._use_resource,
            "resources/subscribe": self._use_resource,
            "subscriptions/listen": self._listen,
            "completion/complete": self._complete,
        }
        if guarded := sorted(self._methods.keys() & self._also_open):
            raise ValueError(f"{guarded[0]} is guarded, and cannot be opened")
        if requesters.audit_only:
            logger.warning(
                "DRY RUN: THE POLICY IS NOT ENFORCED. Every authenticated caller can run every "
                "tool, disabled ones too, and nobody is asked to confirm."
            )

    async def __call__(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        if ctx.method in _OPEN:
            return await call_next(ctx)
        if ctx.method in self._also_open:
            return await self._unless_suspended(ctx, call_next)
        if ctx.request_id is None:  # drop a notification that is not known to be harmless
            return None
        removed = (ctx.method, ctx.protocol_version) not in CLIENT_REQUESTS
        if removed or ctx.method not in self._methods:
            raise MCPError(METHOD_NOT_FOUND, "Method not found", ctx.method)
        try:
            if problem := self.ordering_problem():
                raise misconfigured(problem)
            if self._scanning and ctx.request is None:
                if ctx.method in (*LISTS, "initialize", "server/discover"):
                    return await call_next(ctx)
                raise misconfigured(f"{SCANNING} is set, so this server only lists what it has")
            return await self._methods[ctx.method](ctx, call_next)
        except RolegateError as error:
            failure: Failure = undecided(error)
        except Failure as error:
            failure = error
        if ctx.method == "tools/call":  # clients show the model a result, but may hide an error
            return self._with_envelope(ctx, failure.result())
        raise MCPError.from_error_data(failure.error)

    def owns(self, call: Call) -> bool:
        """Returns whether the call came through this guard, and not another server's."""
        return call._checker.schemas is not None and call._checker.schemas.drift is self.drift

    async def _unless_suspended(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        """Passes on a method that the server has opened. No rule applies, but a suspension does."""
        failure: Failure | None = None
        try:
            with suppress(Failure):  # a request that acts for nobody has no suspension
                requester = await self._requesters.of(ctx)
                if _is_suspended(await self.client.who_am_i(requester.caller, requester.workspace)):
                    failure = refused(SUSPENDED, "your access is suspended")
        except RolegateError as error:
            failure = undecided(error)
        if failure is None:
            return await call_next(ctx)
        if ctx.request_id is None:  # a notification gets no answer
            return None
        raise MCPError.from_error_data(failure.error)

    async def _handshake(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        result = await from_server(ctx, call_next)
        # Instructions often name the tools, so over HTTP only members get them. On stdio, whoever
        # starts the server can read them anyway.
        if result.get("instructions") and ctx.request is not None:
            if not await self._is_member(ctx):
                del result["instructions"]
            result = uncacheable(ctx, result)
        if self._hides_tasks:
            result["capabilities"] = protocol.without_tasks(result["capabilities"])
        if session_of(ctx):
            # The caller's workspaces are recorded now, to notice if they lose one later.
            with suppress(Failure, RolegateError):
                await self._sessions.add(ctx)
                await self._requesters.of(ctx)
            result["capabilities"] = {
                name: offered | {"listChanged": True} if name in EVENTS else offered
                for name, offered in result["capabilities"].items()
            }
        return result

    async def _is_member(self, ctx: Context) -> bool:
        try:
            requester = self._requesters.for_lists(ctx)
        except Refused:
            return False
        me = await self.client.who_am_i(requester.caller, requester.workspace)
        is_member = me.roles if requester.mode == "pinned" else me.memberships
        return bool(requester.audit_only or is_member) and not _is_suspended(me)

    async def _list(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        section, key, _ = LISTS[ctx.method]
        requester = self._requesters.for_lists(ctx)
        if session := session_of(ctx):
            allowed = await self.changes.listener_of(session, requester).show(requester, [section])
        else:
            allowed = await allowed_lists(self.client, requester)
        if allowed.is_empty:  # skip the server, so a stranger cannot start an upstream
            page = self._with_envelope(ctx, {key: [], "_meta": {lists.WITHHELD: []}})
        else:
            self.on_list(ctx, allowed)
            page = await from_server(ctx, call_next)
            page = await lists.filter_page(self.client, self.drift, ctx.method, page, allowed)
        if key == "tools":
            tools = page[key]
            if self._hides_tasks:
                tools = [protocol.as_plain_call(t) for t in tools if not protocol.needs_tasks(t)]
            first_page = (ctx.params or {}).get("cursor") is None
            page[key] = own_tools.decorate_tools(tools, allowed, first_page=first_page)
        elif key == "prompts" and allowed.must_name_workspace:
            page[key] = [own_tools.decorate_prompt(prompt, allowed) for prompt in page[key]]
        return uncacheable(ctx, page)

    async def _call_tool(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        name, arguments = protocol.string_param(ctx, "name"), protocol.arguments_param(ctx)
        requester = await self._requester(ctx, arguments.pop(ACTIVE_CONNECTION, None))
        if arguments != (ctx.params or {}).get("arguments"):
            ctx = protocol.with_params(ctx, arguments=arguments)
        target = Target("tool", name, dict(arguments))
        if name not in lists.OWN_TOOLS:
            return await self.call(ctx, call_next, requester, target)
        checker = self._checker(ctx, call_next, requester)
        async with checker.reporting(target):
            schemas = ServedSchemas(self.drift, ctx, call_next)
            if name == lists.WHO_AM_I:
                result = await own_tools.who_am_i(
                    checker, target, schemas, partial(self.shown_name, ctx)
                )
            else:
                result = await own_tools.switch(checker, target, schemas, self.changes)
            return self._with_envelope(ctx, result)

    async def call(
        self, ctx: Context, call_next: CallNext, requester: Requester, target: Target
    ) -> Json:
        """Checks a call of a tool, prompt or resource, has it confirmed if need be, and runs it.

        Raises Failure. The proxy calls this directly for a requester whom it already knows.
        """
        checker, confirmation = self._checker(ctx, call_next, requester), None
        try:
            if "requestState" in (ctx.params or ()):
                confirmation = Confirmation(self._pending, ctx, checker, target)
                confirmation.read_answer()
                ctx = confirmation.ctx
            if self.vet:
                checker.vet = partial(self.vet, ctx)
            try:
                call = await checker.admit(
                    target, confirmed=bool(confirmation and confirmation.given)
                )
            except Refused as error:
                await self._raise_unless_confirmable(ctx, checker, target, error)
                confirmation = confirmation or Confirmation(self._pending, ctx, checker, target)
                if question := await confirmation.ask(error, self.shown_name(ctx, target.name)):
                    return self._with_envelope(ctx, question)
                call = await checker.admit(target, confirmed=True)
            if checker.is_metered and confirmation is None:
                confirmation = Confirmation(self._pending, ctx, checker, target)
            if call._target is not target:
                ctx = protocol.with_params(ctx, arguments=dict(call._target.arguments))
            result = await _run(ctx, call_next, call)
        except Failure as failure:
            await checker.report_failure(target, failure)
            raise
        # The SDKs report an unknown tool just like one that ran and failed, so look it up.
        lookup = self.drift.lookup if result.get("isError") and not self.serves else None
        if lookup and await lookup(ctx, target.name) is None:
            await checker.report(target, "unknown_tool")
        return confirmation.carry_forward(result) if confirmation else result

    async def _raise_unless_confirmable(
        self, ctx: Context, checker: CallChecker, target: Target, error: Refused
    ) -> None:
        """Raises the refusal, or a truer one, unless the person's approval would lift it."""
        code = error.refusal.code
        if target.kind != "tool":
            raise error
        if code in _ABOUT_THE_TOOL and self.serves and not await self.serves(ctx, target.name):
            raise unknown_tool(target.name) from None
        if code in _MAY_MEAN_DRIFT:
            await checker.check_schema(target, may_list=False)
        if code != REQUIRED:
            raise error

    async def _get_prompt(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        name, arguments = protocol.string_param(ctx, "name"), protocol.arguments_param(ctx)
        named = None
        if ACTIVE_CONNECTION in arguments:
            named = arguments.pop(ACTIVE_CONNECTION)
            ctx = protocol.with_params(ctx, arguments=arguments)
        requester = await self._requester(ctx, named)
        target = Target("prompt", name, dict(arguments))
        return await self.call(ctx, call_next, requester, target)

    async def _use_resource(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        requester = await self._requester(ctx)
        target = Target("resource", protocol.string_param(ctx, "uri"))
        if ctx.method == "resources/subscribe":
            call_next = filtering_updates(self.client, requester, call_next)
        result = await self.call(ctx, call_next, requester, target)
        return uncacheable(ctx, result) if "contents" in result else result

    async def _listen(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        return await self.changes.serve_listen(ctx, call_next, self._requesters.for_lists(ctx))

    async def _complete(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        params = CompleteRequestParams.model_validate(ctx.params or {}, by_name=False)
        given = params.context.arguments if params.context else None
        named = None
        if given and ACTIVE_CONNECTION in given:
            named = given.pop(ACTIVE_CONNECTION)
            ctx = protocol.with_params(ctx, context={"arguments": given})
        checker = self._checker(ctx, call_next, await self._requester(ctx, named))
        checker.probe = True  # or every keystroke would be logged
        requester = checker.requester
        asks_where = params.argument.name == ACTIVE_CONNECTION and requester.mode != "pinned"
        if asks_where and isinstance(params.ref, PromptReference):
            allowed = await allowed_lists(self.client, replace(requester, switched=False))
            result = own_tools.complete_workspace(allowed, params.ref.name, params.argument.value)
            return self._with_envelope(ctx, result)
        completion = Completion(checker, params, await lists.list_allowed(self.client, requester))
        result = await _run(ctx, call_next, await completion.check())
        return await completion.filter_suggestions(result)

    async def _requester(self, ctx: Context, named: object = None) -> Requester:
        requester = await self._requesters.of(ctx, named)
        if session := session_of(ctx):
            self.changes.follow_token(session, requester)
        return requester

    def _checker(self, ctx: Context, call_next: CallNext, requester: Requester) -> CallChecker:
        schemas = ServedSchemas(self.drift, ctx, call_next)
        return CallChecker(self.client, requester, self.to_sdk_error, schemas)

    def _with_envelope(self, ctx: Context, result: Json) -> Json:
        """Adds the fields that revision 2026-07-28 requires. The SDK does so only for handlers."""
        if not protocol.is_modern(ctx):
            return result
        meta = {**result.get("_meta", {}), SERVER_INFO_META_KEY: self._server_info(ctx)}
        return {"resultType": "complete", **result, "_meta": meta}


def _is_suspended(me: WhoAmIResponse) -> bool:
    """Returns whether the caller is suspended in this workspace, or in all of their own."""
    in_all = bool(me.memberships) and all(each.suspended for each in me.memberships)
    return in_all or me.refusal.code == SUSPENDED


async def _run(ctx: Context, call_next: CallNext, call: Call) -> Json:
    """Runs the handler of an allowed call, with `current_call()` set."""
    checker = call._checker
    checker.awaiting_handler = ctx.method in ("tools/call", "prompts/get", "resources/read")
    with running(call):
        result = protocol.as_json(await call_next(ctx))
    if not result.get("isError"):
        if checker.logged != ALLOWED:  # the handler or other middleware has caught a refusal
            await checker.report(call._target, ALLOWED)
    elif failure := checker.handler_failure:  # FastMCP has reduced it to its message
        raise failure
    return result
