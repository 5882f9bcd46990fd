"""The mail server behind OAuth, as a host application would set it up, but with no passwords."""

import logging
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from rolegate.client import AsyncClient, Caller, RolegateError, Unavailable
from rolegate.console import Console
from rolegate.console._joining import INVITATION_COOKIE
from rolegate.demo.agents import Agents
from rolegate.demo.server import mail_server
from rolegate.mcp.oauth import AuthorizationServer
from rolegate.pages.serving import PageError, Pages, comes_from, read_form, redirect
from rolegate.pages.urls import OwnHostOnly, origin_of, own_url

_TEMPLATES = Path(__file__).with_name("templates")
_COOKIE = "rolegate_demo_user"


def site(
    client: AsyncClient, url: str, users: Sequence[str], maildir: Path, agents: Agents | None
) -> Starlette:
    """Builds the site at the origin `url`. Members, invitees and `users` can sign in.

    `agents` is None if the demo has no team.
    """

    async def is_known(request: Request, user: str) -> bool:
        try:
            if user in users or (user and (await client.who_am_i(Caller(user))).memberships):
                return True
            await client.get_invitation(pages.cookie(request, INVITATION_COOKIE), user)
        except Unavailable:
            raise
        except RolegateError:
            return False
        return True

    async def signed_in(request: Request) -> str | None:
        user = unquote(request.cookies.get(_COOKIE, ""))
        return user if await is_known(request, user) else None

    oauth = AuthorizationServer(
        client,
        resource=f"{url}/mcp",
        signed_in=signed_in,
        sign_in_url="/sign-in",
        templates=_TEMPLATES,
        keys_url=f"{url}/admin/account/keys",
    )
    console = Console(
        client,
        url=f"{url}/admin",
        signed_in=signed_in,
        sign_in_url="/sign-in",
        templates=_TEMPLATES,
        apps_url=oauth.apps_url,
    )
    mail = mail_server(
        client,
        maildir,
        console_url=console.url,
        offers=agents is not None,
        auth=oauth.settings,
        token_verifier=oauth.token_verifier,
    )
    origin = origin_of(own_url("url", url))
    pages = Pages(origin, _TEMPLATES, logging.getLogger(__package__), apps_url=oauth.apps_url)

    async def home(request: Request) -> Response:
        user = await signed_in(request)
        return pages.render(request, "home.html", user=user, mcp_url=f"{url}/mcp", agents=agents)

    async def repeat_calls(request: Request) -> Response:
        if not (agents and comes_from(request, origin)):
            raise PageError("forbidden")
        await agents.call()
        return redirect(f"{origin}/#agents")

    async def choose_user(request: Request, stranger: str = "") -> Response:
        people = [await client.who_am_i(Caller(user)) for user in users]
        status = 403 if stranger else 200
        return pages.render(request, "sign_in.html", status, people=people, stranger=stranger)

    async def sign_in(request: Request) -> Response:
        if not comes_from(request, origin):
            raise PageError("forbidden")
        user = (await read_form(request)).get("user", "").strip()
        if not await is_known(request, user):
            return await choose_user(request, user or " ")
        back = request.query_params.get("next", "")
        response = redirect(back if back.startswith(f"{origin}/") else oauth.apps_url)
        response.set_cookie(_COOKIE, quote(user), httponly=True)
        return response

    app = mail.streamable_http_app()
    app.routes.extend(
        [
            *oauth.routes,
            *console.routes,
            pages.route(f"{origin}/", home, "GET"),
            pages.route(f"{origin}/repeat", repeat_calls, "POST"),
            pages.route(f"{origin}/sign-in", choose_user, "GET"),
            pages.route(f"{origin}/sign-in", sign_in, "POST"),
        ]
    )
    app.add_middleware(OwnHostOnly, origin)
    return app
