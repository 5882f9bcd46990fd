"""Assembles the gateway's parts behind one URL, and gives them new settings while it runs."""

import asyncio
from collections.abc import Mapping, Sized
from contextlib import AsyncExitStack
from pathlib import Path

import structlog
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rolegate.client import AsyncClient
from rolegate.common.brake import SlowStrangers
from rolegate.console._servers import Servers
from rolegate.embedded import AsyncEngine
from rolegate.embedded.runtime import runtime_of
from rolegate.gateway.accounts import TITLE, Accounts
from rolegate.gateway.admission import AdmittingChecks, AdmittingClient
from rolegate.gateway.endpoints import Endpoints
from rolegate.gateway.identity import Identities
from rolegate.gateway.keys import Keys
from rolegate.gateway.monitoring import Monitoring
from rolegate.gateway.pages import TEMPLATES, keys_only_routes, signed_in_routes
from rolegate.gateway.reload import GatewayFiles
from rolegate.gateway.scim import SCIM_PATH, Scim
from rolegate.gateway.settings import Server, Settings
from rolegate.gateway.sign_in import SignIn
from rolegate.gateway.tokens import Tokens
from rolegate.gateway.vault import Vault
from rolegate.mcp.proxy.lock import ServerLock
from rolegate.mcp.proxy.proxy import Proxy
from rolegate.mcp.proxy.settings import Pooling, ServerSettings, UpstreamAuth
from rolegate.mcp.proxy.transport.endpoint import McpEndpoint
from rolegate.mcp.proxy.transport.web import Front
from rolegate.mcp.proxy.upstream.settings import MEBIBYTE
from rolegate.store.sql.sqlite_files import paths_of

_ROOM_WITHIN = 30  # seconds
_STOPPING = PlainTextResponse("Stopping.\n", 503, {"Retry-After": "1", "Connection": "close"})
_HIDDEN_PROBLEM = "A change to the gateway's files is not in force. Its log tells the operator why."

log = structlog.get_logger()


class Site:
    """The ASGI app for all but `front`. Call `apply` first, and whenever `files` have changed."""

    _settings: Settings
    _endpoints: Endpoints
    _tokens: Tokens
    _pages: ASGIApp

    def __init__(
        self, files: GatewayFiles, client: AsyncClient | AsyncEngine, url: str, *, local: bool
    ) -> None:
        settings, keys = files.settings, Keys(files.secret_key)
        runtime = runtime_of(client) if isinstance(client, AsyncEngine) else None
        self._files, self._client, self._url, self._keys = files, client, url, keys
        self._monitoring = monitoring = Monitoring(client, runtime, local=local)
        self._scim = Scim(url, runtime, monitoring.of_engine)
        self._vault = Vault(client, keys, settings.url)
        self._identities = Identities(client, url, keys)
        version = runtime.application.directory_version if runtime else None
        self._proxy = Proxy(
            client,
            workspace=settings.workspace,
            state_key=keys.derive("request state"),
            checks=AdmittingChecks(client, version),
            on_event=monitoring.of_proxy.count_upstream,
        )
        self._sign_in: SignIn | None = None
        self._signing_in = AsyncExitStack()  # closes `_sign_in`
        self._admitting = AdmittingClient(client, settings.workspace)
        self._accounts = Accounts(
            self._admitting,
            settings,
            url,
            keys,
            self._vault,
            signed_in=self._signed_in,
            session_id=self._session_id,
            sign_in_url=f"{url}/sign-in",
            on_change=self._proxy.forget,
            templates=TEMPLATES,
        )
        self._mcp = McpEndpoint(
            self._proxy.handle,
            lambda token, path: self._tokens.verify(token, path),
            challenge=lambda path: self._tokens.challenge(path),
            metrics=monitoring.of_proxy,
        )
        path = "/mcp" if settings.workspace else "/w/{workspace}/mcp"
        self.front = Front(self._mcp, path, path + "/{server}")
        self._stopping = False
        self._serve = SlowStrangers(self._route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._stopping and scope["path"] != "/healthz":
            await _STOPPING(scope, receive, send)
        else:
            await self._serve(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if path := SCIM_PATH.fullmatch(scope["raw_path"]):
            await self._scim.serve(path, scope, receive, send)
        else:
            await self._pages(scope, receive, send)

    async def apply(self) -> None:
        """Puts the files' settings and locks in force. Sessions and unchanged servers go on."""
        settings, earlier = self._files.settings, AsyncExitStack()
        if settings.sign_in != (self._settings.sign_in if self._sign_in else None):
            earlier, self._sign_in = self._signing_in.pop_all(), self._start_sign_in(settings)
            self._mcp.forget_tokens()
            self._end_streams()  # their clients must show a token again
        self._settings = settings
        self._endpoints = Endpoints(self._url, settings.workspace, settings.servers)
        self._tokens = Tokens(self._client, self._endpoints, self._sign_in)
        self._mcp.origins = {self._url, *settings.allow_origins}
        limits = (server.max_message_mib for server in settings.servers.values())
        self._mcp.largest_message = max([32, *limits]) * MEBIBYTE
        token = settings.metrics_token
        self._monitoring.token = token.get_secret_value() if token else None
        self._accounts.use(settings)
        self._use_servers(self._files.locks or {})
        pages = Starlette(routes=self._routes())
        pages.router.redirect_slashes = False  # a redirect would trust the Host header
        self._pages = pages
        await earlier.aclose()

    async def drain(self, seconds: float, running: Sized) -> None:
        """Refuses new requests, and waits that long for the running ones."""
        self._stopping = True
        self.front.close()
        try:
            async with asyncio.timeout(seconds):
                while running:
                    self._end_streams()  # each time, since a request may yet open one
                    await asyncio.sleep(0.05)
        except TimeoutError:
            log.warning("requests cut off", count=len(running))
            await self._proxy.aclose()  # so that their callers get an answer

    async def aclose(self) -> None:
        for part in (self._mcp, self._proxy, self._accounts, self._signing_in):
            await part.aclose()

    def _end_streams(self) -> None:
        self._proxy.end_streams()
        self._mcp.end_streams()

    def _start_sign_in(self, settings: Settings) -> SignIn | None:
        if settings.sign_in is None:
            return None
        sign_in = SignIn(self._client, settings, self._url, self._keys, self._vault)
        self._signing_in.push_async_callback(sign_in.aclose)
        self._signing_in.callback(asyncio.create_task(sign_in.keep_fresh()).cancel)
        narrow = settings.sign_in.jwt_scopes == "narrow"
        self._proxy.read_jwts(narrow_by_scopes=narrow, groups=sign_in.groups)
        return sign_in

    def _use_servers(self, locks: Mapping[str, ServerLock]) -> None:
        settings = self._settings
        self._proxy.own_files[:] = dict.fromkeys([*self._proxy.own_files, *_own_files(settings)])
        servers = [
            ServerSettings(
                name=name,
                source=server.source(settings.file.parent),
                pooling=None
                if server.shared
                else Pooling(server.max_upstreams, server.idle_seconds, wait=_ROOM_WITHIN),
                auth=self._auth(name, server),
                lock=None if server.unsafe_unlocked else locks.get(name, ServerLock()),
                any_folder=server.unsafe_any_folder,
            )
            for name, server in settings.servers.items()
        ]
        self._proxy.use(servers)
        if unlocked := [each.name for each in servers if each.lock and not each.lock.covered]:
            fix = f"run `rolegate gateway lock {settings.file}`, or a restart accepts any change"
            log.warning("servers not locked", servers=unlocked, fix=fix)

    def _auth(self, name: str, server: Server) -> UpstreamAuth | None:
        if server.auth == "identity":
            return self._identities.auth(server.url)
        return self._accounts.auth(name) if server.auth == "oauth" else None

    def _routes(self) -> list[Route]:
        endpoints, accounts = self._endpoints, self._accounts
        hint = PlainTextResponse(f"MCP is served at {endpoints.url_of('WORKSPACE')}\n", 404)
        routes = [*self._monitoring.routes, *self._identities.routes]
        routes += [Route(path, hint) for path in ("/mcp{rest:path}", "/w/{rest:path}", "/sse")]
        if self._sign_in is None:
            return routes + keys_only_routes(endpoints)
        connects = any(server.auth == "oauth" for server in self._settings.servers.values())
        more = [(TITLE, accounts.url)] if connects else []
        sign_in, tokens, servers = self._sign_in, self._tokens, self._servers_in
        pages = signed_in_routes(self._admitting, endpoints, sign_in, tokens, more, servers)
        return routes + pages + accounts.routes

    def _servers_in(self, workspace: str) -> Servers:
        problems, tenants = list(self._files.problems.values()), not self._settings.workspace
        if problems and tenants:  # a tenant's admins are not its operators
            problems = [_HIDDEN_PROBLEM]
        return Servers(self._proxy.statuses(), self._endpoints.url_of(workspace), problems, tenants)

    async def _signed_in(self, request: Request) -> str | None:
        return await self._sign_in.signed_in(request) if self._sign_in else None

    async def _session_id(self, request: Request) -> str | None:
        return await self._sign_in.session_id(request) if self._sign_in else None


def _own_files(settings: Settings) -> list[Path]:
    """Returns the files that no server may be led to, even those that do not exist yet."""
    files = [settings.file, settings.lock_file, settings.key_file, settings.env_file]
    files += [*settings.secret_files, *paths_of(settings.database)]
    tls = settings.tls_cert, settings.tls_key, settings.client_key, settings.server_ca
    return files + [path for path in (settings.policies, *tls) if path]
