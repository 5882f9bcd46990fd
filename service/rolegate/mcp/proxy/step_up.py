"""Answers HTTP 403 `insufficient_scope` when only its JWT's scopes keep a call from running.

The guard checks the call as usual. `StepUpClient` notices such a refusal, and `step_up` replaces
the guard's response with the challenge, so that the client signs in again with more scopes.
"""

from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from mcp import MCPError

from rolegate.client import Caller, Decision, InvalidRequest
from rolegate.client.interface import PolicyClient
from rolegate.mcp._failures import Refused, is_permitted
from rolegate.mcp.guard import confirmation
from rolegate.mcp.guard.protocol import Context, Json
from rolegate.mcp.proxy.auth import ScopeNames, is_scope
from rolegate.mcp.proxy.transport.session import Handle
from rolegate.mcp.proxy.transport.wire import Rejected
from rolegate.v1.policy_pb2 import ListAllowedToolsResponse, Refusal

# Only these methods get a challenge. A list or a completion is not worth a new sign-in.
_METHODS = frozenset({"tools/call", "prompts/get", "resources/read", "resources/subscribe"})


@dataclass
class _Exchange:
    """The state of one HTTP request. `refusal` is set if more scopes would allow the call."""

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
                    code = left.refusal and left.refusal.code
                    if is_permitted(left) or code == confirmation.REQUIRED:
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


def step_up(handle: Handle, names: ScopeNames, metadata_url: str) -> Handle:
    """Wraps the handler of a guard that checks through a `StepUpClient`."""

    async def challenging(ctx: Context) -> Json:
        if ctx.method not in _METHODS:
            return await handle(ctx)
        token = _exchange.set(exchange := _Exchange())
        try:
            result = await handle(ctx)
        except MCPError:
            if exchange.refusal is None:
                raise
        finally:
            _exchange.reset(token)
        if exchange.refusal is None:
            return result
        # MCP says that a challenge should not ask for `offline_access`.
        wanted = names.to_request(p for p in exchange.permissions if p != "offline_access")
        challenge = (
            f'Bearer error="insufficient_scope", scope="{" ".join(wanted)}", '
            f'resource_metadata="{metadata_url}"'
        )
        # The body explains the refusal to a client that cannot sign in again.
        why = Refused(exchange.refusal)
        raise Rejected(
            403, why.message, why.code, why.data, headers={"www-authenticate": challenge}
        )

    return challenging
