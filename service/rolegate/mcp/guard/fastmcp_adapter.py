"""Installs the guard in a FastMCP server, and in the servers that are mounted in it."""

import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import unquote
from weakref import WeakKeyDictionary, WeakSet

from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from fastmcp.server.dependencies import fastmcp_request_ctx
from fastmcp.server.middleware import Middleware, MiddlewareContext
from fastmcp.server.middleware.caching import ResponseCachingMiddleware
from fastmcp.server.mixins.mcp_operations import _version_from_ctx
from fastmcp.server.providers import AggregateProvider, Provider
from fastmcp.server.providers.fastmcp_provider import FastMCPProvider
from fastmcp.server.providers.wrapped_provider import _WrappedProvider
from fastmcp.server.transforms import Namespace, Transform
from mcp.server.context import CallNext, HandlerResult

from rolegate.mcp._failures import Failure, Refused, misconfigured
from rolegate.mcp.guard import lists, nested
from rolegate.mcp.guard.call import Call, Target, current_call, running_call
from rolegate.mcp.guard.middleware import NOT_FIRST, Guard
from rolegate.mcp.guard.protocol import Context
from rolegate.mcp.guard.shapes import Schema

Next = Callable[[MiddlewareContext[Any]], Awaitable[Any]]

# FastMCP runs its own middleware after the SDK's for these methods, and before it for the rest. The
# guard must come first in both cases, so it is installed twice: `late` and `early`.
_COMPONENTS = frozenset({"tools/call", "prompts/get", "resources/read", *lists.LISTS})


class _Refused(Refused, ToolError):
    """A refusal that FastMCP lets through. It masks anything but a ToolError as a crash."""


class _Failure(Failure, ToolError):
    pass


# The guard through which the request came.
_guard: ContextVar[Guard | None] = ContextVar("rolegate_fastmcp_guard", default=None)


def install(guard: Guard, server: FastMCP[Any]) -> None:
    guarded_mounts: WeakSet[Provider] = WeakSet()
    layers: WeakKeyDictionary[FastMCP[Any], _MountedCalls] = WeakKeyDictionary()

    async def guarded(ctx: Context, call_next: CallNext) -> HandlerResult:
        for mount in mounts_in(server):  # a server can be mounted at any time
            if mount.provider not in guarded_mounts:
                guarded_mounts.add(mount.provider)
                if (inner := mount.provider.server) not in layers:
                    layers[inner] = _MountedCalls(guard)
                    inner.middleware.insert(0, layers[inner])
                layers[inner].mounts.append(mount)
        token = _guard.set(guard)
        try:
            return await guard(ctx, call_next)
        finally:
            _guard.reset(token)

    async def early(ctx: Context, call_next: CallNext) -> HandlerResult:
        return await (call_next(ctx) if ctx.method in _COMPONENTS else guarded(ctx, call_next))

    async def late(ctx: Context, call_next: CallNext) -> HandlerResult:
        """Runs inside FastMCP's span, so that checks join its trace."""
        return await (guarded(ctx, call_next) if ctx.method in _COMPONENTS else call_next(ctx))

    def ordering_problem() -> str | None:
        if server.middleware[:1] != [first]:
            return NOT_FIRST
        if any(_caches_results(layer) for layer in server.middleware):
            return (
                "ResponseCachingMiddleware would serve one workspace's results in another, and "
                "skip the checks that handlers make: disable it for resources and prompts, and "
                "for tools either disable it or name the `included_tools`"
            )
        return None

    async def schema_of(ctx: Context, name: str) -> Schema | None:
        # A client can ask for an older version of a tool, whose arguments may differ.
        version = _version_from_ctx(ctx) if (ctx.params or {}).get("name") == name else None
        tool = await server.get_tool(name, version)
        return tool.parameters if tool else None

    first = _NestedCalls(guard)
    server.middleware.insert(0, first)
    server._mcp_server.middleware.insert(0, early)
    server._mcp_server.middleware.append(late)
    guard.ordering_problem = ordering_problem
    guard.to_sdk_error = _to_sdk_error
    guard.drift.lookup = schema_of


def _caches_results(layer: Middleware) -> bool:
    if not isinstance(layer, ResponseCachingMiddleware):
        return False
    tools = layer._call_tool_settings
    others = (layer._read_resource_settings, layer._get_prompt_settings)
    every_tool = tools.get("enabled") is not False and not tools.get("included_tools")
    return every_tool or any(settings.get("enabled") is not False for settings in others)


def _to_sdk_error(failure: Failure) -> Failure:
    error: _Refused | _Failure
    if isinstance(failure, Refused):
        error = _Refused(failure.refusal)
    else:
        error = _Failure(failure.code, failure.message, failure.data)
    error.log_level = logging.DEBUG
    return error


class _Calls(Middleware):
    """FastMCP middleware that checks the calls which handlers make to their own server."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    async def on_call_tool(self, context: MiddlewareContext[Any], call_next: Next) -> Any:
        target = Target("tool", context.message.name, context.message.arguments or {})
        return await self._run(target, context, call_next)

    async def on_get_prompt(self, context: MiddlewareContext[Any], call_next: Next) -> Any:
        target = Target("prompt", context.message.name, context.message.arguments or {})
        return await self._run(target, context, call_next)

    async def on_read_resource(self, context: MiddlewareContext[Any], call_next: Next) -> Any:
        return await self._run(Target("resource", str(context.message.uri)), context, call_next)

    async def _run(self, target: Target, context: MiddlewareContext[Any], call_next: Next) -> Any:
        return await nested.checked(self._guard, target, partial(_go_on, context, call_next))


async def _go_on(
    context: MiddlewareContext[Any], call_next: Next, arguments: Mapping[str, Any] | None
) -> Any:
    if arguments is not None:
        message = context.message.model_copy(update={"arguments": dict(arguments)})
        context = context.copy(message=message)
    return await call_next(context)


class _MountedCalls(_Calls):
    """Checks calls in a mounted server, whose handlers bypass the outer server's middleware."""

    def __init__(self, guard: Guard) -> None:
        super().__init__(guard)
        self.mounts: list[Mount] = []  # one for each place where the server is mounted
        self._entered: WeakKeyDictionary[Call, Mount] = WeakKeyDictionary()

    async def _run(self, target: Target, context: MiddlewareContext[Any], call_next: Next) -> Any:
        if _guard.get() is not self._guard:  # this request came by another route
            return await call_next(context)

        async def enter(mount: Mount, arguments: Mapping[str, Any] | None) -> Any:
            self._entered[current_call()] = mount
            return await _go_on(context, call_next, arguments)

        call = running_call()
        if call and call not in self._entered:
            for mount in self.mounts:
                if await mount.is_behind(call._target, target):  # the outer server has checked it
                    return await enter(mount, None)
        mount = (call and self._entered.get(call)) or self.mounts[0]
        try:
            outer = await mount.outer(target)
        except Failure as failure:
            raise _to_sdk_error(failure) from None
        return await nested.checked(self._guard, outer, partial(enter, mount))


class _NestedCalls(_Calls):
    """Checks the calls and filters the lists that handlers request of the guarded server."""

    async def _filter(self, context: MiddlewareContext[Any], call_next: Next) -> Any:
        entries = await call_next(context)
        if _guard.get() is not self._guard:
            # Start-up code may see everything. A client of an unguarded parent server may not.
            return entries if fastmcp_request_ctx.get() is None else []
        return await nested.filtered(self._guard, str(context.method), entries)

    on_list_tools = on_list_prompts = on_list_resources = on_list_resource_templates = _filter


@dataclass(frozen=True)
class Mount:
    """A server that is mounted, at any depth, in the guarded one."""

    provider: FastMCPProvider
    transforms: Sequence[Transform]  # those up to the outermost server, innermost first

    async def is_behind(self, checked: Target, target: Target) -> bool:
        """Returns whether the outermost server passes a call of `checked` on as `target`."""
        if checked.kind != target.kind:
            return False
        name = (await self.outer(target, may_differ=True)).name
        # FastMCP encodes a URI again on its way in.
        return name == checked.name or (
            target.kind == "resource" and unquote(name) == unquote(checked.name)
        )

    async def outer(self, target: Target, *, may_differ: bool = False) -> Target:
        """Returns the target under the name that the outermost server, and the catalog, use.

        Unless its arguments `may_differ` there, it raises Failure if they do.
        """
        name = target.name
        tool = await self.provider.server.get_tool(name) if target.kind == "tool" else None
        prompt = await self.provider.server.get_prompt(name) if target.kind == "prompt" else None
        for transform in self.transforms:
            if isinstance(transform, Namespace):
                is_uri = target.kind == "resource"
                name = (transform._transform_uri if is_uri else transform._transform_name)(name)
            elif prompt:
                prompts = await transform.list_prompts([prompt.model_copy(update={"name": name})])
                name = prompts[0].name if len(prompts) == 1 else name
            elif tool:
                tools = await transform.list_tools([tool.model_copy(update={"name": name})])
                if len(tools) != 1:  # it hides the tool, or offers a search in its place
                    continue
                (seen,) = tools
                before, after = (set(t.parameters.get("properties", ())) for t in (tool, seen))
                if before != after and not may_differ:
                    raise misconfigured(
                        f"{target.name!r} is mounted with other arguments, so a handler must call "
                        "it through the outermost server"
                    )
                name = seen.name
        return replace(target, name=name)


def mounts_in(provider: Provider, outer: Sequence[Transform] = ()) -> Iterator[Mount]:
    transforms = (*provider.transforms, *outer)
    inner: Sequence[Provider] = ()
    if isinstance(provider, FastMCPProvider):
        yield Mount(provider, transforms)
        inner = [provider.server]
    elif isinstance(provider, _WrappedProvider):
        inner = [provider._inner]
    elif isinstance(provider, AggregateProvider):
        inner = provider.providers
    for each in inner:
        yield from mounts_in(each, transforms)
