"""`protect`, which installs the guard in front of everything else in a server."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, cast

from mcp.server.auth.provider import AccessToken
from mcp.server.lowlevel import Server
from mcp.server.mcpserver import MCPServer
from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from rolegate.client import Caller
from rolegate.client.interface import PolicyClient, require_interface
from rolegate.mcp._groups import TokenGroups
from rolegate.mcp._tokens import OutageResponses
from rolegate.mcp.guard import nested
from rolegate.mcp.guard.middleware import NOT_FIRST, Guard
from rolegate.mcp.guard.protocol import Context
from rolegate.mcp.guard.requesters import RequesterResolver
from rolegate.mcp.guard.shapes import Schema

if TYPE_CHECKING:
    from fastmcp import FastMCP

_GUARD_ATTRIBUTE = "_rolegate_guard"


def protect(
    server: MCPServer[Any] | Server[Any] | FastMCP[Any],
    client: PolicyClient,
    *,
    user: str | Caller | None = None,
    workspace: str | Callable[[AccessToken], str] = "",
    pinned: bool = False,
    explicit_workspace: bool = False,
    narrow_by_scopes: bool = True,
    identify: Callable[[AccessToken], Caller] | None = None,
    groups_claim: str | None = None,
    groups_separator: str | None = None,
    groups: Collection[str] = (),
    unsafe_open_methods: Collection[str] = (),
    unsafe_audit_only: bool = False,
    unsafe_add_anyone: bool = False,
) -> None:
    """Filters the server's lists, and checks every call before its handler runs.

    client: an `AsyncClient`, an `AsyncEngine`, or another object with the same methods.
    user: the caller on stdio, as a user id, or as a `Caller` with groups or a key. Over HTTP it is
        ignored, and the caller comes from the verified access token.
    workspace: the only workspace that the server serves, or a function that returns it for an
        access token. If the function finds none for a rolegate key or app, that credential's own
        workspaces apply. Leave it out to let callers choose; your handlers must then keep
        workspaces apart by `current_call().workspace`.
    pinned: with a `workspace` function, refuse an app that has several workspaces instead of
        letting it choose.
    explicit_workspace: ignore a session's switch, so that a caller with several workspaces must
        name one in every call. Set it if your users' clients share one session among chats.
    narrow_by_scopes: whether the scopes in another issuer's token limit the user's role. If they
        do, a token with no scopes may call only public tools.
    identify: a function that turns another issuer's token into a `Caller`, replacing the default
        of its subject and scopes. Return `Caller(user, app=…)` to check that app's approval.
    groups_claim: the claim in such a token that lists the user's groups, as `realm_access.roles`.
    groups_separator: splits that claim if it is one string, as with " " or ",". Without it, a
        string is one group.
    groups: groups to add to every user who has such a token.
    unsafe_open_methods: JSON-RPC methods, such as an extension's, to let through for anyone who is
        not suspended. Unless `tasks/get` is among them, tasks and tools that run only as tasks are
        hidden.
    unsafe_audit_only: a dry run. Callers are authenticated and calls are checked, but refused
        calls run anyway, and lists are not filtered. Suspensions still count.
    unsafe_add_anyone: lets `current_call().admin` make any user id a member, with no invitation.

    Two cases cost an extra request. If callers choose the workspace and a plain user's call names
    none, the guard calls `WhoAmI`. If a low-level `Server` has no `get_tool_input_schema`, the
    guard lists its tools before each call that has bound arguments.

    A completion takes its workspace from the arguments that are already filled in.
    """
    if pinned and not workspace:
        raise ValueError("a pinned server needs a `workspace`")
    if identify and not narrow_by_scopes:
        raise ValueError("`identify` decides on scopes itself, so leave out `narrow_by_scopes`")
    if isinstance(unsafe_open_methods, str):
        raise TypeError("`unsafe_open_methods` is a list of methods, not one string")
    if isinstance(groups, str):
        raise TypeError("`groups` is a list of names, not one string")
    if not isinstance(unsafe_audit_only, bool):  # the string "false" must not turn it on
        raise TypeError("`unsafe_audit_only` is True or False")
    if not isinstance(unsafe_add_anyone, bool):
        raise TypeError("`unsafe_add_anyone` is True or False")
    require_interface(client, PolicyClient)
    requesters = RequesterResolver(
        client=client,
        local=Caller(user) if isinstance(user, str) else user,
        identify=identify,
        narrow_by_scopes=narrow_by_scopes,
        groups=TokenGroups(groups_claim, groups, groups_separator),
        workspace=workspace,
        pinned=pinned,
        explicit=explicit_workspace,
        audit_only=unsafe_audit_only,
        adds_anyone=unsafe_add_anyone,
    )
    if isinstance(server, MCPServer):
        low = server._lowlevel_server
    else:
        low = server if isinstance(server, Server) else server._mcp_server
    if hasattr(low, _GUARD_ATTRIBUTE):
        raise ValueError("this server is protected already")
    guard = Guard(requesters, lambda ctx: low.server_info_stamp, unsafe_open_methods)
    if low.get_tool_input_schema:
        guard.drift.lookup = partial(_own_schema, low)
    setattr(low, _GUARD_ATTRIBUTE, guard)
    if isinstance(server, MCPServer | Server):
        _put_first(guard, low)
        _add_http_middleware(low, "streamable_http_app")
        if isinstance(server, MCPServer):
            _add_http_middleware(server, "sse_app")
            nested.install(guard, server)
    else:
        from rolegate.mcp.guard import fastmcp_adapter

        fastmcp_adapter.install(guard, server)
        _add_http_middleware(server, "http_app")
    _check_at_start(guard, low)


async def _own_schema(server: Server[Any], _: Context, name: str) -> Schema | None:
    lookup = server.get_tool_input_schema
    return cast("Schema | None", lookup and lookup(name))


def _put_first(guard: Guard, server: Server[Any]) -> None:
    """Inserts the guard ahead of all middleware but the SDK's own tracing and request state."""

    def position() -> int:
        own = takewhile(lambda m: type(m).__module__.startswith("mcp.server."), server.middleware)
        return len(list(own))

    def ordering_problem() -> str | None:
        return None if server.middleware[position() :][:1] == [guard] else NOT_FIRST

    server.middleware.insert(position(), guard)
    guard.ordering_problem = ordering_problem


def _add_http_middleware(server: object, builder: str) -> None:
    """Wraps the method that builds the ASGI app, to add middleware outside authentication."""
    build: Callable[..., Starlette] = getattr(server, builder)

    def build_app(*arguments: Any, **settings: Any) -> Starlette:
        app = build(*arguments, **settings)
        app.add_middleware(OutageResponses)
        if builder == "sse_app" or settings.get("transport") == "sse":
            app.add_middleware(_NoWorkspaceInUrl)
        return app

    setattr(server, builder, build_app)


def _check_at_start(guard: Guard, server: Server[Any]) -> None:
    """Checks the middleware's order now, and again when the server starts."""
    lifespan = server.lifespan

    def check() -> None:
        if problem := guard.ordering_problem():
            raise RuntimeError(problem)

    @asynccontextmanager
    async def checked(server: Server[Any]) -> AsyncIterator[Any]:
        check()
        async with lifespan(server) as state:
            yield state

    check()
    server.lifespan = checked


class _NoWorkspaceInUrl:
    """ASGI middleware that rejects an SSE URL with `?workspace=`.

    Over SSE, calls are posted to another URL. The guard would never see the workspace, and the
    calls would run in a different one.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        names_one = scope["type"] == "http" and "workspace" in QueryParams(scope["query_string"])
        why = "over SSE the URL cannot name a workspace; leave it out, or use Streamable HTTP\n"
        await (PlainTextResponse(why, 400) if names_one else self._app)(scope, receive, send)
