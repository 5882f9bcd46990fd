"""The standalone site of `rolegate console`, for the first browser that opens its link."""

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
    """Returns the site and its one-time link.

    If `delegated`, the pages act with the rights of `user`. Otherwise they have the rights of the
    client's token, and `user` is only the name to record in the history.
    """
    code, session = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
    # A browser sends cookies to every port of a host, but only for a matching path. A secret path
    # therefore hides the session from other local servers.
    url = f"{origin}/{secrets.token_urlsafe(16)}"
    admin = (Admin if delegated else Operator)(client, Caller(user))
    closed = console_pages(origin, None)  # the error page must not reveal the secret path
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
