"""Checks the calls and lists that a handler requests of its own server, bypassing middleware."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, TypeVar
from urllib.parse import unquote

from mcp.server.mcpserver import MCPServer
from pydantic.alias_generators import to_snake

from rolegate.client.requests import Kind
from rolegate.common.uri_templates import entry_for
from rolegate.mcp._failures import Failure, misconfigured
from rolegate.mcp.guard import lists
from rolegate.mcp.guard.call import ALLOWED, Target, running, running_call, starting_call
from rolegate.mcp.guard.middleware import Guard

_T = TypeVar("_T")


async def checked(
    guard: Guard, target: Target, run: Callable[[Mapping[str, Any] | None], Awaitable[_T]]
) -> _T:
    """Runs a tool, prompt or resource, and checks it first unless the guard just has.

    `run` is given the arguments to use in place of the target's, or None if those are right.
    """
    is_counted = _is_counted_resource(target)
    if (call := starting_call(target)) and guard.owns(call):
        try:
            return await run(None)
        except Failure as failure:
            call._checker.handler_failure = failure
            raise
    if (call := running_call()) and guard.owns(call):
        checker = call._checker.for_nested_call(target)
        checker.counted = checker.is_metered = is_counted
        async with checker.reporting(target):
            inner = await checker.admit(target)
            with running(inner):
                result = await run(None if inner._target is target else inner._target.arguments)
        await checker.report(target, ALLOWED)
        return result
    cause = (
        f"{target.kind} {target.name!r} was called from outside the guard: protect the outermost "
        "server, and call it only from a handler that is still running"
    )
    raise guard.to_sdk_error(misconfigured(cause))


def _is_counted_resource(target: Target) -> bool:
    """FastMCP percent-encodes a URI before it reads it. That is checked again, but not counted."""
    call = running_call() if target.kind == "resource" else None
    if call is None or not (call._checker.awaiting_handler and call._checker.is_metered):
        return False
    return call._target.kind == "resource" and unquote(call._target.name) == unquote(target.name)


async def filtered(guard: Guard, method: str, entries: Sequence[_T]) -> Sequence[_T]:
    """Filters the SDK's models of a list's entries, if a handler requested the list."""
    if not ((call := running_call()) and guard.owns(call)):
        return entries  # a client requested it, and the middleware will filter it
    section, key, name = lists.LISTS[method]
    requester, attribute = call._checker.requester, to_snake(name)
    listed = await lists.list_allowed(guard.client, requester)
    if lists.unfiltered(requester, listed):
        return entries
    names = [str(getattr(entry, attribute)) for entry in entries]
    if key == "resources":
        kept = await lists.readable(guard.client, requester, listed, names)
    else:
        kept = lists.names(listed, section)
    if key == "resourceTemplates":
        kept = {name for name in names if entry_for(name, kept)}
    return list(compress(entries, (name in kept for name in names)))


def install(guard: Guard, server: MCPServer[Any]) -> None:
    """Wraps the methods of the SDK's `MCPServer` that a handler can call directly."""
    read_resource = server.read_resource

    async def by_name(
        kind: Kind, run: Any, name: str, arguments: Any = None, *rest: Any, **more: Any
    ) -> Any:
        def start(instead: Mapping[str, Any] | None) -> Any:
            return run(name, arguments if instead is None else dict(instead), *rest, **more)

        return await checked(guard, Target(kind, name, dict(arguments or {})), start)

    async def by_uri(uri: object, *rest: Any, **more: Any) -> Any:
        target = Target("resource", str(uri))
        return await checked(guard, target, lambda _: read_resource(str(uri), *rest, **more))

    async def listed(method: str, run: Any) -> Any:
        return await filtered(guard, method, await run())

    wrappers: dict[str, object] = {
        "call_tool": partial(by_name, "tool", server.call_tool),
        "get_prompt": partial(by_name, "prompt", server.get_prompt),
        "read_resource": by_uri,
    }
    for method, (_, key, _) in lists.LISTS.items():
        name = f"list_{to_snake(key)}"  # as in `list_resource_templates`
        wrappers[name] = partial(listed, method, getattr(server, name))
    for name, wrapper in wrappers.items():
        setattr(server, name, wrapper)
