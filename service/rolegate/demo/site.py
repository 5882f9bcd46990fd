"""The mail server behind OAuth, as a host application would set it up, but with no passwords."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rolegate.client import Caller
from rolegate.client._interface import AccountClient
from rolegate.demo.server import mail_server
from rolegate.mcp.oauth import AuthorizationServer
from rolegate.mcp.oauth._pages import PageError, Pages, read_form, redirect
from rolegate.mcp.oauth._urls import Urls
from rolegate.mcp.oauth._visits import comes_from

_TEMPLATES = Path(__file__).with_name("templates")
_COOKIE = "rolegate_demo_user"


def site(client: AccountClient, url: str, users: Sequence[str], maildir: Path) -> Starlette:
    """`url` is the site's own origin. Whoever reaches it can be any of `users`."""

    def signed_in(request: Request) -> str | None:
        user = unquote(request.cookies.get(_COOKIE, ""))
        return user if user in users else None

    oauth = AuthorizationServer(
        client,
        resource=f"{url}/mcp",
        signed_in=signed_in,
        sign_in_url="/sign-in",
        templates=_TEMPLATES,
    )
    mail = mail_server(client, maildir, auth=oauth.settings, token_verifier=oauth.token_verifier)
    pages = Pages(Urls(f"{url}/mcp", None), _TEMPLATES)
    origin = pages.urls.origin

    async def home(request: Request) -> Response:
        return pages.render(request, "home.html", user=signed_in(request), mcp_url=f"{url}/mcp")

    async def choose_user(request: Request) -> Response:
        people = [await client.who_am_i(Caller(user)) for user in users]
        return pages.render(request, "sign_in.html", people=people)

    async def sign_in(request: Request) -> Response:
        if not comes_from(request, origin):
            raise PageError("forbidden")
        user = (await read_form(request)).get("user", "")
        if user not in users:
            raise PageError("forbidden")
        back = request.query_params.get("next", "")
        response = redirect(back if back.startswith(f"{origin}/") else oauth.apps_url)
        response.set_cookie(_COOKIE, quote(user), httponly=True)
        return response

    app = mail.streamable_http_app()
    app.routes.extend(
        [
            *oauth.routes,
            Route("/", home),
            pages.route(f"{origin}/sign-in", choose_user, "GET"),
            pages.route(f"{origin}/sign-in", sign_in, "POST"),
        ]
    )
    app.add_middleware(_OwnHostOnly, origin)
    return app


class _OwnHostOnly:
    """Otherwise any web page could point its own name at loopback, and sign in."""

    def __init__(self, app: ASGIApp, origin: str) -> None:
        self._app = app
        self._origin = origin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and f"http://{Headers(scope=scope).get('host')}" != self._origin:
            app = PlainTextResponse(f"This demo answers only at {self._origin}\n", 421)
        await app(scope, receive, send)
