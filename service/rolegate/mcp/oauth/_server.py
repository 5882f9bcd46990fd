"""`AuthorizationServer`, which bundles the OAuth endpoints and pages for a front end to mount."""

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
    """Issues OAuth tokens for one MCP server. It is stateless, so it can run on many replicas.

    client: a client that holds the account token.
    resource: the MCP server's public URL. Tokens are valid only there.
    signed_in: a function that returns the user id for a browser's request, or None.
    sign_in_url: where to send a person who is not signed in. `next` holds the URL to return to.
    issuer: the base URL of the endpoints and pages. The default is the origin of `resource`.
    templates: a folder of templates that replace the shipped ones of the same name.
    client_documents: whether a client's id may be the URL of its metadata document. Instead of
        True, you can pass an async function that returns such a URL's body or raises OSError.
        Anyone can choose the URL, so that function must not reach your own network.
    keys_url: the URL of a console's API keys page, which Connected apps then links to.

    Pass `settings` and `token_verifier` to the MCP server, and add `routes` to the application at
    the root of the issuer's host. `apps_url` is the URL of the Connected apps page.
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
