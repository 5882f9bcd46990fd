"""Installs the guard in a server that is built on the official SDK."""

from functools import partial
from itertools import takewhile
from typing import Any

from mcp.server.lowlevel import Server
from mcp.server.mcpserver import MCPServer

from rolegate.client.requests import Kind
from rolegate.mcp.guard import nested
from rolegate.mcp.guard.call import Target
from rolegate.mcp.guard.middleware import NOT_FIRST, Guard


def put_first(guard: Guard, server: Server[Any]) -> None:
    """Inserts the guard ahead of all middleware but the SDK's own tracing and request state."""

    def position() -> int:
        own = takewhile(lambda m: type(m).__module__.startswith("mcp.server."), server.middleware)
        return len(list(own))

    def ordering_problem() -> str | None:
        if server.middleware[position() :][:1] != [guard]:
            return NOT_FIRST
        return None

    server.middleware.insert(position(), guard)
    guard.ordering_problem = ordering_problem


def check_nested_calls(guard: Guard, server: MCPServer[Any]) -> None:
    """Wraps the methods of `MCPServer` that a handler can call without passing middleware."""
    read_resource = server.read_resource

    async def by_name(
        kind: Kind, run: Any, name: str, arguments: Any = None, *rest: Any, **more: Any
    ) -> Any:
        target = Target(kind, name, dict(arguments or {}))
        return await nested.checked(guard, target, partial(run, name, arguments, *rest, **more))

    async def by_uri(uri: object, *rest: Any, **more: Any) -> Any:
        run = partial(read_resource, str(uri), *rest, **more)
        return await nested.checked(guard, Target("resource", str(uri)), run)

    async def listed(method: str, run: Any) -> Any:
        return await nested.filtered(guard, method, await run())

    checked: dict[str, object] = {
        "call_tool": partial(by_name, "tool", server.call_tool),
        "get_prompt": partial(by_name, "prompt", server.get_prompt),
        "read_resource": by_uri,
    }
    checked |= {method: partial(listed, method, getattr(server, method)) for method in nested.LISTS}
    for method, wrapper in checked.items():
        setattr(server, method, wrapper)
