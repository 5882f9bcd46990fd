"""Puts the guard in front of everything else in a server."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from mcp.server.auth.provider import AccessToken
from mcp.server.lowlevel import Server
from mcp.server.mcpserver import MCPServer
from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from rolegate.client import Caller
from rolegate.client.interface import PolicyClient, require_interface
from rolegate.mcp._failures import logger
from rolegate.mcp._tokens import OutageResponses
from rolegate.mcp.guard.groups import TokenGroups
from rolegate.mcp.guard.middleware import Guard
from rolegate.mcp.guard.requesters import RequesterResolver, subject_of
from rolegate.mcp.guard.sdk_adapter import check_nested_calls, put_first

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
    groups: Collection[str] = (),
    unsafe_open_methods: Collection[str] = (),
    unsafe_audit_only: bool = False,
) -> None:
    """Filters the server's lists, and checks every call before its handler runs.

    client: an `AsyncClient`, an `AsyncEngine`, or anything else with their interface.
    user: whom the server acts for on stdio: an id, or a `Caller` with groups or a key. Over HTTP
        only a verified access token counts.
    workspace: the one workspace that the server serves. No call can name another, and no switch
        is offered. A function gives it for each access token; where it finds none in a key or an
        app's token, that works in its own workspaces. Leave it out if the handlers keep workspaces
        apart by `current_call().workspace`, so that callers choose.
    pinned: not even such an app gets a choice, so one that has several workspaces is refused.
    explicit_workspace: not even a session's switch counts, so a caller with several workspaces
        names one in every call. Set it if your users' clients share a session among chats.
    narrow_by_scopes: whether the scopes of another issuer's token narrow the role. If they do, a
        token with no scopes may call only public tools.
    identify: turns another issuer's token into a caller, in place of its subject and scopes.
        Return `Caller(user, app=…)` to have that app's approval checked.
    groups_claim: the claim of such a token that holds the user's groups: `realm_access.roles`.
    groups: the groups that everyone with such a token is in.
    unsafe_open_methods: JSON-RPC methods, such as an extension's, to let through unchecked.
        Unless `tasks/get` is open, neither tasks nor a tool that runs only as one is advertised.
    unsafe_audit_only: a dry run. Callers are authenticated and calls are checked, but what the
        policy refuses runs too, and the lists are whole.

    Where callers choose, a plain user's call that names no workspace costs a `WhoAmI`. A completion
    takes its workspace from the arguments that are filled in already. Give a low-level `Server` a
    `get_tool_input_schema`, or its tools are listed before each call that has bound arguments.
    """
    if pinned and not workspace:
        raise ValueError("a pinned server needs a `workspace`")
    if identify and not narrow_by_scopes:
        raise ValueError("`identify` decides on scopes itself, so leave out `narrow_by_scopes`")
    if isinstance(unsafe_open_methods, str):
        raise TypeError("`unsafe_open_methods` is a list of methods, not one string")
    if isinstance(groups, str):
        raise TypeError("`groups` is a list of names, not one string")
    if not isinstance(unsafe_audit_only, bool):  # a setting's "false" must not turn it on
        raise TypeError("`unsafe_audit_only` is True or False")
    require_interface(client, PolicyClient)
    token_groups = TokenGroups(groups_claim, groups)

    def by_subject(token: AccessToken) -> Caller:
        return Caller(subject_of(token), scopes=token.scopes if narrow_by_scopes else None)

    requesters = RequesterResolver(
        client=client,
        local=Caller(user) if isinstance(user, str) else user,
        identify=lambda token: token_groups.added_to((identify or by_subject)(token), token),
        workspace=workspace,
        pinned=pinned,
        explicit=explicit_workspace,
        audit_only=unsafe_audit_only,
    )
    if isinstance(server, MCPServer | Server):
        low = server._lowlevel_server if isinstance(server, MCPServer) else server
        guard = _new_guard(low, requesters, unsafe_open_methods)
        put_first(guard, low)
        _add_http_middleware(low, "streamable_http_app")
        if isinstance(server, MCPServer):
            _add_http_middleware(server, "sse_app")
            check_nested_calls(guard, server)
    else:
        from rolegate.mcp.guard.fastmcp_adapter import install

        low = server._mcp_server
        guard = _new_guard(low, requesters, unsafe_open_methods)
        install(guard, server)
        _add_http_middleware(server, "http_app")
    _check_at_start(guard, low)
    if unsafe_audit_only:
        logger.warning(
            "DRY RUN: THE POLICY IS NOT ENFORCED. Every authenticated caller can run every tool, "
            "disabled ones too, and nobody is asked to confirm."
        )


def guard_of(server: Server[Any]) -> Guard:
    guard: Guard = getattr(server, _GUARD_ATTRIBUTE)
    return guard


def _new_guard(
    server: Server[Any], requesters: RequesterResolver, also_open: Collection[str]
) -> Guard:
    if hasattr(server, _GUARD_ATTRIBUTE):
        raise ValueError("this server is protected already")
    setattr(server, _GUARD_ATTRIBUTE, Guard(server, requesters, also_open))
    return guard_of(server)


def _add_http_middleware(server: object, builder: str) -> None:
    """An SDK's app has no hook outside its authentication, where a verifier's outage is raised."""
    build: Callable[..., Starlette] = getattr(server, builder)

    def build_app(*arguments: Any, **settings: Any) -> Starlette:
        app = build(*arguments, **settings)
        app.add_middleware(OutageResponses)
        if builder == "sse_app" or settings.get("transport") == "sse":
            app.add_middleware(_NoWorkspaceInUrl)
        return app

    setattr(server, builder, build_app)


def _check_at_start(guard: Guard, server: Server[Any]) -> None:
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
    """ASGI middleware. The guard would never see that workspace, and calls would run elsewhere."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        names_one = scope["type"] == "http" and "workspace" in QueryParams(scope["query_string"])
        why = "over SSE the URL cannot name a workspace; leave it out, or use Streamable HTTP\n"
        await (PlainTextResponse(why, 400) if names_one else self._app)(scope, receive, send)
