"""The routes for browsers and for OAuth: the home page, consent, the account and the console."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from mcp.server.auth.routes import cors_middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rolegate.client import Caller
from rolegate.console import Console
from rolegate.console._forms import no_form
from rolegate.console._servers import ServersIn
from rolegate.gateway.admission import AdmittingClient
from rolegate.gateway.endpoints import Endpoints
from rolegate.gateway.sign_in import SignIn
from rolegate.gateway.tokens import METADATA, Tokens
from rolegate.mcp._failures import logger
from rolegate.mcp.oauth import AuthorizationServer
from rolegate.pages.serving import Pages, SessionCheck, Visit, redirect

TEMPLATES = Path(__file__).with_name("templates")


def keys_only_routes(endpoints: Endpoints) -> list[Route]:
    """Returns pages that say what to do instead of signing in."""
    pages, url = Pages(endpoints.url, TEMPLATES, logger), endpoints.url_of("WORKSPACE")

    async def explain(status: int, request: Request) -> Response:
        return pages.render(request, "home.html", status, url=url)

    absent = "/admin", "/admin/{rest:path}", "/account/{rest:path}"
    return [Route("/", partial(explain, 200)), *(Route(p, partial(explain, 404)) for p in absent)]


def signed_in_routes(
    admitting: AdmittingClient,
    endpoints: Endpoints,
    sign_in: SignIn,
    tokens: Tokens,
    account_pages: Sequence[tuple[str, str]],
    servers: ServersIn,
) -> list[Route]:
    url, keys_url = endpoints.url, f"{endpoints.url}/account/keys"
    oauth = AuthorizationServer(
        admitting,
        resource=f"{url}/mcp",
        find_resource=endpoints.at,
        signed_in=sign_in.signed_in,
        sign_in_url=sign_in.sign_in_url,
        templates=TEMPLATES,
        keys_url=keys_url,
        account_pages=account_pages,
    )
    console = Console(
        admitting,
        url=f"{url}/admin",
        signed_in=sign_in.signed_in,
        sign_in_url=sign_in.sign_in_url,
        verified_email=sign_in.verified_email,
        templates=TEMPLATES,
        keys_url=keys_url,
        apps_url=oauth.apps_url,
        account_pages=account_pages,
        servers=servers,
    )

    async def home(visit: Visit) -> Response:
        me = await admitting.who_am_i(Caller(visit.user))
        memberships = [(held, endpoints.url_of(held.workspace)) for held in me.memberships]
        return visit.render("home.html", memberships=memberships, servers=[*endpoints.servers])

    async def lead_to(target: str, request: Request) -> Response:
        return redirect(target)

    sessions = SessionCheck(Pages(url, TEMPLATES, logger), sign_in.signed_in, sign_in.sign_in_url)
    methods = ["GET", "OPTIONS"]
    shortcuts = {"/account": oauth.apps_url, "/account/": oauth.apps_url, "/admin/": console.url}
    return [
        Route(METADATA + "{rest:path}", cors_middleware(tokens.metadata, methods), methods=methods),
        *oauth.routes,
        *sign_in.routes,
        *console.routes,
        sessions.route(f"{url}/", home, no_form),
        *(Route(path, partial(lead_to, target)) for path, target in shortcuts.items()),
    ]
