"""Puts the endpoints and the pages together, for a front end to mount."""

from os import PathLike

from mcp.server.auth.settings import AuthSettings
from starlette.routing import Route

from rolegate.client.interface import AccountClient, PolicyClient, require_interface
from rolegate.mcp._failures import logger
from rolegate.mcp._tokens import TokenVerifier
from rolegate.mcp.oauth._apps import AppsPage
from rolegate.mcp.oauth._consent import ConsentPage
from rolegate.mcp.oauth._documents import Fetch
from rolegate.mcp.oauth._endpoints import Endpoints
from rolegate.mcp.oauth._fetcher import PublicFetcher
from rolegate.mcp.oauth._urls import Urls
from rolegate.pages.rendering import Pages
from rolegate.pages.visits import SessionCheck, SignedIn


class AuthorizationServer:
    """Issues one MCP server's tokens. It keeps nothing itself, so any replica can take any request.

    client: holds the account token.
    resource: the MCP server's URL, as clients know it. Tokens are valid only there.
    signed_in: gives the user id of the person whose browser made a request, or None.
    sign_in_url: where everyone else is sent, with the URL to come back to as `next`.
    issuer: the URL under which the endpoints and pages are. By default, the origin of `resource`.
    templates: a folder of templates that replace those of the same name.
    client_documents: whether a client's id may be the URL of its metadata document. In place of
        True, give an async function that fetches such a URL's body or raises OSError. Anyone can
        choose the URL, so that function must keep away from your own network.
    keys_url: a console's page of API keys, for Connected apps to link to.

    Give `settings` and `token_verifier` to the MCP server, and add `routes` to the application at
    the root of the issuer's host. `apps_url` is the Connected apps page, to link to.
    """

    def __init__(
        self,
        client: AccountClient,
        *,
        resource: str,
        signed_in: SignedIn,
        sign_in_url: str,
        issuer: str | None = None,
        templates: str | PathLike[str] | None = None,
        client_documents: bool | Fetch = True,
        keys_url: str = "",
    ) -> None:
        require_interface(client, PolicyClient, AccountClient)
        urls = Urls(resource, issuer)
        pages = Pages(urls.origin, templates, logger, apps_url=urls.apps, keys_url=keys_url)
        sessions = SessionCheck(pages, signed_in, sign_in_url)
        fetch = PublicFetcher() if client_documents is True else client_documents or None

        self.settings: AuthSettings = urls.settings
        self.token_verifier = TokenVerifier(client, resource=urls.resource)
        self.apps_url: str = urls.apps
        self.routes: list[Route] = [
            *Endpoints(client, urls, pages, fetch).routes(),
            sessions.route(urls.consent, ConsentPage(client, urls)),
            sessions.route(urls.apps, AppsPage(client, urls)),
        ]
