"""Fits the guard to the official SDK's `MCPServer`, whose `call_tool` skips all middleware."""

from typing import Any

from mcp.server.mcpserver import MCPServer

from rolegate.client import RolegateError
from rolegate.mcp._failures import undecided
from rolegate.mcp.guard.call import RequestScope, Target, running, running_call


def check_nested_calls(server: MCPServer[Any]) -> None:
    call_tool = server.call_tool

    async def checked(name: str, arguments: dict[str, Any], *rest: Any, **more: Any) -> Any:
        call, target = running_call(), Target("tool", name, dict(arguments or {}))
        if call is None or call._starts(target) or not await _is_guarded(call._scope, name):
            return await call_tool(name, arguments, *rest, **more)
        with running(await call._scope.check(target)):
            return await call_tool(name, arguments, *rest, **more)

    setattr(server, "call_tool", checked)  # noqa: B010


async def _is_guarded(scope: RequestScope, name: str) -> bool:
    """A handler may use a tool outside the catalog, or any address of one that its caller sees."""
    try:
        me = await scope.client.who_am_i(scope.actor.caller, scope.actor.workspace)
    except RolegateError as error:
        raise undecided(error) from None
    bounded = {tool.name for tool in me.tools if tool.confirm or tool.selectors}
    hidden = {tool.name for tool in me.hidden_tools}
    return me.HasField("refusal") or name in bounded | hidden
