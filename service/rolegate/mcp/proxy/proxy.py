"""Takes one MCP request through the naming, the guard and the relay, to any number of servers."""

import asyncio
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

from mcp import MCPError, types
from mcp.server.auth.provider import principal_components
from mcp.server.request_state import RequestStateBoundary, RequestStateSecurity
from mcp.types import methods
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from rolegate.client import Caller, RolegateError
from rolegate.client.interface import AccountClient, PolicyClient
from rolegate.mcp._failures import Failure, undecided
from rolegate.mcp._groups import TokenGroups
from rolegate.mcp.guard import lists, own_tools
from rolegate.mcp.guard.call import Target
from rolegate.mcp.guard.confirmation import ANSWER_WITHIN
from rolegate.mcp.guard.lists import WHO_AM_I, AllowedLists, Section
from rolegate.mcp.guard.middleware import Guard
from rolegate.mcp.guard.protocol import Context, Json
from rolegate.mcp.guard.requesters import (
    ACTIVE_CONNECTION,
    Requester,
    RequesterResolver,
    token_of,
)
from rolegate.mcp.proxy import errors, handshake
from rolegate.mcp.proxy.naming import Naming, has_links, shown_name, with_given_name
from rolegate.mcp.proxy.pool import MemoryLimit
from rolegate.mcp.proxy.relay import Relay, changed
from rolegate.mcp.proxy.server import Server
from rolegate.mcp.proxy.settings import Person, ServerSettings, ServerStatus
from rolegate.mcp.proxy.transport.session import Handle
from rolegate.mcp.proxy.upstream.messages import ErrorResponse
from rolegate.mcp.proxy.upstream.reconnect import Event, HandshakeOptions
from rolegate.mcp.proxy.view import View, view_of

_MOST_ROUTES = 1000  # for one caller


@dataclass(slots=True)
class _Route:
    """What stays the same when a caller calls a tool again. Only the arguments are new."""

    view: View
    requester: Requester
    servers: Mapping[str, Server]  # the proxy's, until a reload replaces them
    declared: object  # the client's capabilities, until it initializes again
    frame: Json  # the last params that the SDK's model has accepted, without the arguments


class Proxy:
    """Guards some servers. A transport gives it each request, and `use` gives it the servers.

    workspace: the one that every call is checked in. Without it, the URL's path names one.
    alone: it has one server, which keeps its own names, as with `rolegate proxy`.
    own_files: those that no server may be led to, apart from the ones that the service knows.
    state_key: seals each `requestState`, and is the same on every replica.
    local: the caller on stdio. `only_client` is what that client has declared.
    groups: reads the groups in another issuer's tokens.
    checks: a wrapper of `client` for the guard to use.

    The other arguments are those of `protect`.
    """

    def __init__(
        self,
        client: AccountClient,
        *,
        workspace: str = "",
        alone: bool = False,
        own_files: Sequence[Path] = (),
        state_key: str | bytes | None = None,
        audit_only: bool = False,
        local: Caller | None = None,
        only_client: HandshakeOptions | None = None,
        narrow_by_scopes: bool = True,
        groups: TokenGroups | None = None,
        checks: PolicyClient | None = None,
        on_event: Callable[[str, Event], None] = lambda server, event: None,
    ) -> None:
        self.own_files = list(own_files)  # every server sees a change to this list
        self._client, self._workspace, self._alone = client, workspace, alone
        self._only_client, self._on_event = only_client, on_event
        self._servers: dict[str, Server] = {}
        self._memory = MemoryLimit()
        self._local_routes: dict[object, _Route] = {}
        self._draining: dict[asyncio.Task[None], Server] = {}
        # A server knows nothing of workspaces, so every request is pinned to one.
        self._requesters = RequesterResolver(
            client=checks or client,
            local=local,
            identify=None,
            narrow_by_scopes=narrow_by_scopes,
            groups=groups or TokenGroups(None),
            workspace=workspace,
            pinned=True,
            explicit=True,
            audit_only=audit_only,
            adds_anyone=False,
        )
        self._relay = relay = Relay(self._requesters, _sealing(state_key))
        self._guard = guard = Guard(
            self._requesters, lambda ctx: handshake.server_info(view_of(ctx))
        )
        guard.serves, guard.vet, guard.on_list = relay.serves, relay.vet, _note_allowed
        guard.shown_name = lambda ctx, name: shown_name(view_of(ctx), name)
        guard.drift.lookup, guard.drift.fetch = relay.known_schema, relay.fetch_schema
        self._named = Naming(self._requesters, cast(Handle, partial(guard, call_next=relay)))

    def use(self, servers: Sequence[ServerSettings]) -> None:
        """Starts the servers that are new or changed, and stops the others once they are idle."""
        old, self._servers = dict(self._servers), {}
        for settings in servers:
            if not self._alone:
                labelled = replace(settings.source, label=f"[{settings.name}] ")
                settings = replace(settings, source=labelled)
            running = old.get(settings.name)
            if running and replace(running.settings, lock=None) == replace(settings, lock=None):
                self._servers[settings.name] = old.pop(settings.name)
                running.use_lock(settings.lock)
                continue
            if running and _is_same_server(running.settings, settings):
                settings = replace(settings, lock=running.keeping_pins(settings.lock))
            on_event = partial(self._on_event, settings.name)
            self._servers[settings.name] = server = Server(
                settings,
                self._client,
                self.own_files,
                self._announce,
                on_event,
                self._memory,
                self._only_client,
            )
            if not self._alone:
                server.watch()
                server.announce_all()
        for server in old.values():
            server.announce_all()
            task = asyncio.create_task(server.drain())
            self._draining[task] = server
            task.add_done_callback(self._draining.pop)

    def read_jwts(self, *, narrow_by_scopes: bool, groups: TokenGroups) -> None:
        """Changes how another issuer's tokens are read, from the next request on."""
        self._requesters.narrow_by_scopes = narrow_by_scopes
        self._requesters.groups = groups

    async def start(self) -> None:
        """Waits for a server that is `alone`. Raises UpstreamError if it cannot start."""
        for server in self._servers.values():
            await server.start()

    def statuses(self) -> list[ServerStatus]:
        return [server.status for server in self._servers.values()]

    def forget(self, server: str, user: str, workspace: str) -> None:
        """Closes a person's upstreams, since the account that they ran under has changed."""
        if found := self._servers.get(server):
            found.pool.forget(user, workspace)
            found.announce_all(Person(user, workspace))

    def end_streams(self) -> None:
        self._relay.streams.end()

    async def aclose(self) -> None:
        servers = *self._servers.values(), *self._draining.values()
        await asyncio.gather(*(server.aclose() for server in servers), return_exceptions=True)
        for task in self._draining:
            task.cancel()

    async def handle(self, ctx: Context) -> Json:
        """Returns a request's result. Raises MCPError, or ValidationError for invalid params."""
        is_call = ctx.method == "tools/call" and ctx.request_id is not None
        try:
            if is_call and (route := self._known_route(ctx)):
                view, params = route.view, cast(Json, ctx.params)
                target = Target("tool", view.name, params["arguments"])
                ctx.lifespan_context, ctx.params = view, params | {"name": view.name}
                result = await self._guard.call(ctx, self._relay.call, route.requester, target)
            else:
                ctx.lifespan_context = view = self._view(ctx)
                result = await self._answer(ctx, view)
        except ErrorResponse as error:
            raise errors.for_client(error, ctx) from None
        except (Failure, RolegateError) as error:
            failure = error if isinstance(error, Failure) else undecided(error)
            if not is_call:
                raise MCPError.from_error_data(failure.error) from None
            result = failure.result()
        if is_call and (result.get("isError") or (view.merged and has_links(result))):
            result = await self._named.finish_call(ctx, view, result)
        if ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            return result
        meta = {**result.get("_meta", {}), types.SERVER_INFO_META_KEY: handshake.server_info(view)}
        return {"resultType": "complete", **result, "_meta": meta}

    async def _answer(self, ctx: Context, view: View) -> Json:
        method, version, params = ctx.method, ctx.protocol_version, ctx.params or {}
        if ctx.request_id is None:
            if method.startswith("notifications/"):
                await self._named(ctx)
            return {}
        if (method, version) not in methods.CLIENT_REQUESTS:
            raise MCPError(types.METHOD_NOT_FOUND, "Method not found", method)
        methods.validate_client_request(method, version, ctx.params)
        servers, result = self._servers, await self._named(ctx)
        if method == "tools/call" and params["name"] == WHO_AM_I:
            return await self._describe_servers(ctx, view, result)
        if method == "tools/call" and view.session:  # the call was allowed, and has run
            view.given, view.name = params["name"], view.name or params["name"]
            routes, declared = self._routes_of(ctx), ctx.session.client_capabilities
            if len(routes) >= _MOST_ROUTES:
                routes.clear()
            route = _Route(view, self._requesters.for_lists(ctx), servers, declared, {})
            routes[ctx.session._connection, params["name"]] = route
        return result

    def _known_route(self, ctx: Context) -> _Route | None:
        """Returns the route of a call like an earlier one. Raises ValidationError.

        A route saves finding the caller, the server and the upstream. It skips no check.
        """
        params, connection = ctx.params or {}, ctx.session._connection
        name, arguments = params.get("name"), params.get("arguments")
        if type(name) is not str or type(arguments) is not dict or ACTIVE_CONNECTION in arguments:
            return None
        route = self._routes_of(ctx).get((connection, name))
        if not (
            route
            and route.servers is self._servers
            and route.declared is connection.client_capabilities
        ):
            return None
        if (frame := {**params, "arguments": None}) != route.frame:
            methods.validate_client_request(ctx.method, ctx.protocol_version, params)
            route.frame = frame
        return route

    def _routes_of(self, ctx: Context) -> dict[object, _Route]:
        """Returns the caller's routes. Over HTTP, they go when the token is verified again."""
        if ctx.request is None:
            return self._local_routes
        scope = ctx.request.scope
        if scope["query_string"]:  # it may name a workspace
            return {}
        routes: dict[object, _Route] = vars(scope["user"]).setdefault("rolegate_routes", {})
        return routes

    def _view(self, ctx: Context) -> View:
        in_path = ctx.request.path_params if ctx.request else {}
        workspace, name = self._workspace or in_path["workspace"], in_path.get("server")
        if self._alone:
            name = next(iter(self._servers))
        if name is None:
            return View(workspace, self._servers, merged=True)
        if (server := self._servers.get(name)) is None:
            raise MCPError(types.INVALID_REQUEST, "There is no server at this URL")
        return View(workspace, {name: server}, merged=False, server=server)

    async def _describe_servers(self, ctx: Context, view: View, result: Json) -> Json:
        """Puts whoAmI's report in the client's names, and adds what it found of each server."""
        if not (report := result.get("structuredContent")):
            return result
        hidden = {each["name"]: each["why"] for each in report["hidden_tools"]}
        if view.changed:
            listed = await lists.list_allowed(self._client, self._requesters.for_lists(ctx))
            names = sorted(view.changed & lists.names(listed, "tools"))
            hidden |= {name: changed(name).message for name in names}
        shown = partial(shown_name, view)
        report["tools"] = list(map(shown, report["tools"]))
        report["hidden_tools"] = [
            {"name": shown(name), "why": with_given_name(name, shown(name), why)}
            for name, why in hidden.items()
        ]
        if report["roles"] and not self._alone:
            report["servers"] = [_about(server, view) for server in view.servers.values()]
        return result | own_tools.result_of(report)

    def _announce(self, section: Section, person: Person | None) -> None:
        self._guard.changes.announce(section, *(person[:2] if person else ()))


def _is_same_server(old: ServerSettings, new: ServerSettings) -> bool:
    return (old.source.command, old.source.url) == (new.source.command, new.source.url)


def _about(server: Server, view: View) -> Json:
    health = server.health
    state, problem = view.problems.get(server.name) or (health.state, health.problem)
    return {"name": server.name, "state": state} | ({"problem": problem} if problem else {})


def _note_allowed(ctx: Context, allowed: AllowedLists) -> None:
    view_of(ctx).allowed = allowed


def _sealing(key: str | bytes | None) -> RequestStateBoundary:
    """Binds each `requestState` to its caller, since a server cannot tell callers apart."""

    def principal(ctx: Context) -> str:
        token = token_of(ctx)
        return json.dumps([view_of(ctx).workspace, token and principal_components(token)])

    keys = [key or secrets.token_bytes(32)]
    security = RequestStateSecurity(keys=keys, ttl=ANSWER_WITHIN, bind_principal=principal)
    return RequestStateBoundary(security, default_audience="rolegate")
