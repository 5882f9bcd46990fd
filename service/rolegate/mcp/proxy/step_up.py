"""Answers HTTP 403 `insufficient_scope` when only its JWT's scopes keep a call from running.

The guard checks the call as usual. `StepUpClient` notices such a refusal, and `StepUp` replaces the
guard's response with the challenge, so that the client signs in again with more scopes.
"""

from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from mcp.server.context import CallNext, HandlerResult
from mcp.types import RequestId
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rolegate.client import Caller, Decision, InvalidRequest
from rolegate.client.interface import PolicyClient
from rolegate.mcp._failures import Refused
from rolegate.mcp.guard import confirmation
from rolegate.mcp.guard.protocol import Context
from rolegate.mcp.proxy.auth import ScopeNames, is_scope
from rolegate.v1.policy_pb2 import ListAllowedToolsResponse, Refusal

# Only these methods get a challenge. A list or a completion is not worth a new sign-in.
_METHODS = frozenset({"tools/call", "prompts/get", "resources/read", "resources/subscribe"})
_KEY = "rolegate.step_up"


@dataclass
class _Exchange:
    """The state of one HTTP request. `refusal` is set if more scopes would allow the call."""

    request_id: RequestId | None = None
    refusal: Refusal | None = None
    permissions: Sequence[str] = ()


_exchange: ContextVar[_Exchange | None] = ContextVar("rolegate_step_up", default=None)


class StepUpClient:
    """Wraps the guard's policy client. It affects only JWT callers, who alone have `scopes`."""

    def __init__(self, client: PolicyClient) -> None:
        self._client = client
        self.report_outcome = client.report_outcome
        self.who_am_i = client.who_am_i
        self.watch = client.watch

    async def check(self, caller: Caller, *call: Any, **options: Any) -> Decision:
        decision = await self._client.check(caller, *call, **options)
        exchange, refusal = _exchange.get(), decision.refusal
        if exchange and caller.scopes is not None and refusal and refusal.code == "missing_scope":
            # Some clients request only the scopes in the challenge, so include the current ones.
            wider = [*caller.scopes, *refusal.missing_permissions]
            # Addresses and objects are checked after scopes, and might still refuse the call.
            options["probe"] = True
            with suppress(InvalidRequest):
                if all(map(is_scope, refusal.missing_permissions)):
                    left = await self._client.check(replace(caller, scopes=wider), *call, **options)
                    if left.refusal is None or left.refusal.code == confirmation.REQUIRED:
                        exchange.refusal, exchange.permissions = refusal, wider
        return decision

    async def list_tools(self, caller: Caller, workspace: str) -> ListAllowedToolsResponse:
        """Lists every tool of the role, since a model never calls one that it has not seen.

        Prompts and resources stay limited by scope, because being listed also allows their
        completions and updates.
        """
        listed = await self._client.list_tools(caller, workspace)
        if caller.scopes is None:
            return listed
        of_role = await self._client.list_tools(replace(caller, scopes=None), workspace)
        widened = deepcopy(listed)
        widened.ClearField("tools")
        widened.tools.extend(of_role.tools)
        return widened


async def follow_request(ctx: Context, call_next: CallNext) -> HandlerResult:
    """MCP middleware that exposes the POST's `_Exchange`, since a session runs in another task."""
    exchange = ctx.request.scope.get(_KEY) if ctx.request and ctx.method in _METHODS else None
    if exchange:
        exchange.request_id = ctx.request_id
    token = _exchange.set(exchange)
    try:
        return await call_next(ctx)
    finally:
        _exchange.reset(token)


@dataclass(frozen=True)
class StepUp:
    """ASGI middleware that holds back the SDK's early 200 until the call has been checked."""

    app: ASGIApp
    names: ScopeNames
    metadata_url: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await self.app(scope, receive, send)
            return
        exchange = _Exchange()
        held: Message | None = None
        challenged = False

        async def sending(message: Message) -> None:
            nonlocal held, challenged
            if message["type"] == "http.response.start":
                held = message
            elif held and exchange.refusal:
                held, challenged = None, True
                await self._challenge(exchange)(scope, receive, send)
            elif not challenged:
                start, held = held, None
                if start:
                    await send(start)
                await send(message)

        await self.app({**scope, _KEY: exchange}, receive, sending)
        if held:  # the client left first
            await send(held)

    def _challenge(self, exchange: _Exchange) -> Response:
        assert exchange.refusal
        # MCP says that a challenge should not ask for `offline_access`.
        wanted = self.names.to_request(p for p in exchange.permissions if p != "offline_access")
        challenge = (
            f'Bearer error="insufficient_scope", scope="{" ".join(wanted)}", '
            f'resource_metadata="{self.metadata_url}"'
        )
        # The body explains the refusal to a client that cannot sign in again.
        error = Refused(exchange.refusal).error.model_dump()
        body = {"jsonrpc": "2.0", "id": exchange.request_id, "error": error}
        return JSONResponse(body, 403, {"WWW-Authenticate": challenge})
