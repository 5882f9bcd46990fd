"""The console as a site of its own on loopback, for whoever opens a link first."""

import secrets

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rolegate.client import Caller
from rolegate.client.interface import AdminClient
from rolegate.console._admin import Admin, Operator
from rolegate.console._console import console_pages, workspace_routes
from rolegate.console._screen import Site
from rolegate.pages.rendering import redirect
from rolegate.pages.urls import OwnHostOnly, path_of
from rolegate.pages.visits import SessionCheck, Visit, same

_COOKIE = "rolegate_console"


def operator_site(
    client: AdminClient, origin: str, user: str, *, delegated: bool
) -> tuple[Starlette, str]:
    """The site and its link. Unless `delegated`, `user` is only a name for the history."""
    code, session = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
    # Cookies go to every port of a host, but not to another path. So the path is a secret too.
    url = f"{origin}/{secrets.token_urlsafe(16)}"
    admin = (Admin if delegated else Operator)(client, Caller(user))
    closed = console_pages(origin, None)  # it must not link to that path
    used = False

    def signed_in(request: Request) -> str | None:
        return user if same(request.cookies.get(_COOKIE, ""), session) else None

    async def admin_for(_: Visit) -> Admin:
        return admin

    async def enter(request: Request) -> Response:
        nonlocal used
        if used or request.method != "GET" or not same(request.query_params.get("code", ""), code):
            return closed.render(request, "console/closed.html", 403)
        used, response = True, redirect(url)
        response.set_cookie(_COOKIE, session, path=path_of(url), httponly=True)
        return response

    sessions = SessionCheck(console_pages(url, None), signed_in, f"{origin}/")
    routes = [Route("/", enter), *workspace_routes(Site(url, admin_for), sessions)]
    site = Starlette(routes=routes, middleware=[Middleware(OwnHostOnly, origin)])
    return site, f"{origin}/?code={code}"
