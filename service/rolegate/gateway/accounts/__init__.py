"""Lets each person connect their own account at a server with `auth = "oauth"`.

A call by someone with no account is refused with a link to `page`. Their Connect button starts the
flow in `oauth_client`, which reaches other hosts only through `network`. The callback stores their
tokens in the vault, from where `auth` takes them for each of their calls.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pydantic import AnyHttpUrl
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from rolegate.client.interface import AccountClient
from rolegate.gateway.accounts.auth import AccountAuth
from rolegate.gateway.accounts.oauth_client import Account, OAuthClient, logger
from rolegate.gateway.accounts.page import AccountsPage, SessionId
from rolegate.gateway.keys import Keys
from rolegate.gateway.settings import Settings
from rolegate.gateway.vault import Vault
from rolegate.mcp.proxy.settings import UpstreamAuth
from rolegate.pages.serving import Pages, SessionCheck, SignedIn
from rolegate.pages.urls import origin_of

TITLE = "Server accounts"
_LAST_WAIT = 10  # seconds


class Accounts:
    """`on_change` gets a server, a user and a workspace, whose upstreams must then be closed."""

    def __init__(
        self,
        client: AccountClient,
        settings: Settings,
        url: str,
        keys: Keys,
        vault: Vault,
        *,
        signed_in: SignedIn,
        session_id: SessionId,
        sign_in_url: str,
        on_change: Callable[[str, str, str], None],
        templates: Path | None = None,
    ) -> None:
        self.url = f"{url}/account/servers"
        self._vault, self._on_change = vault, on_change
        self._servers: dict[str, AccountAuth] = {}
        self._refreshes: dict[tuple[object, ...], asyncio.Task[Account | None]] = {}
        page = self._page = AccountsPage(
            client,
            vault,
            self._servers,
            url=self.url,
            link_key=keys.derive("account links"),
            session_id=session_id,
        )
        pages = Pages(
            origin_of(AnyHttpUrl(url)),
            templates,
            logger,
            __name__,
            apps_url=f"{url}/account/apps",
            keys_url=f"{url}/account/keys",
            account_pages=[(TITLE, self.url)],
        )
        sessions = SessionCheck(pages, signed_in, sign_in_url)
        callback = partial(sessions.enter, self.url, page.callback, page.submit)
        # Each server has its own redirect URI, so one server's issuer cannot pose as another's.
        self.routes = [
            sessions.route(self.url, page.show, page.submit),
            pages.route(f"{self.url}/{{server}}/callback", callback, "GET"),
            pages.route(f"{self.url}/{{server}}/client.json", self._document, "GET"),
        ]
        self.use(settings)

    def use(self, settings: Settings) -> None:
        """Takes up the servers of a changed file. An unchanged server keeps its `auth`."""
        earlier = self._servers.copy()
        self._servers.clear()
        for name, server in settings.servers.items():
            if name in earlier and earlier[name].oauth.server == server:
                self._servers[name] = earlier[name]
            elif server.auth == "oauth":
                oauth = OAuthClient(name, server, f"{self.url}/{name}", self._vault)
                self._servers[name] = AccountAuth(
                    oauth, self._vault, self._page.link, self._on_change, self._refreshes
                )

    def auth(self, name: str) -> UpstreamAuth:
        return self._servers[name]

    async def aclose(self) -> None:
        """Lets running refreshes store their tokens. Call it before the client is closed."""
        if self._refreshes:
            await asyncio.wait([*self._refreshes.values()], timeout=_LAST_WAIT)

    async def _document(self, request: Request) -> Response:
        auth = self._servers.get(request.path_params["server"])
        return JSONResponse(auth.oauth.document()) if auth else Response(status_code=404)
