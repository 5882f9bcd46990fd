"""Lets a signed-in person through to a page, and a post only if it came from that page."""

import hmac
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any, Protocol

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rolegate.mcp.oauth._pages import Form, PageError, Pages, read_form, redirect
from rolegate.mcp.oauth._urls import with_query

SignedIn = Callable[[Request], Awaitable[str | None] | str | None]


@dataclass(frozen=True, slots=True)
class Visit:
    pages: Pages
    request: Request
    user: str
    csrf_token: str

    def render(self, template: str, status: int = 200, **values: Any) -> Response:
        return self.pages.render(
            self.request, template, status, user=self.user, csrf_token=self.csrf_token, **values
        )


class Page(Protocol):
    async def show(self, visit: Visit) -> Response: ...

    async def submit(self, visit: Visit, form: Form) -> Response: ...


class SessionCheck:
    def __init__(self, pages: Pages, signed_in: SignedIn, sign_in_url: str) -> None:
        self._pages = pages
        self._signed_in = signed_in
        self._sign_in_url = sign_in_url
        self._origin = pages.urls.origin
        self._secure = self._origin.startswith("https:")
        # With the prefix, no sibling domain can plant the cookie.
        self._cookie = "__Host-rolegate_csrf" if self._secure else "rolegate_csrf"

    def route(self, url: str, page: Page) -> Route:
        return self._pages.route(
            url, lambda request: self._enter(request, url, page), "GET", "POST"
        )

    async def _enter(self, request: Request, url: str, page: Page) -> Response:
        # A host that reads `request.user` would otherwise let an app approve itself.
        if isinstance(request.scope.get("user"), AuthenticatedUser):
            raise PageError("forbidden")
        answer = self._signed_in(request)
        user = await answer if isawaitable(answer) else answer
        if not isinstance(user, str | None):
            raise TypeError(f"`signed_in` must give a string or None, not {type(user).__name__}")
        if not user:
            here = with_query(url, request=request.query_params.get("request")).removesuffix("?")
            return redirect(with_query(self._sign_in_url, next=here))

        kept = request.cookies.get(self._cookie)
        secret = kept or secrets.token_urlsafe(32)
        # The browser holds the key, so replicas share none. Signing the user ties a form to the
        # person to whom it was shown.
        token = hmac.new(secret.encode(), user.encode(), "sha256").hexdigest()
        visit = Visit(self._pages, request, user, token)
        if request.method == "POST":
            form = await read_form(request)
            signed = hmac.compare_digest(form.get("csrf_token", "").encode(), token.encode())
            if not (signed and comes_from(request, self._origin)):
                raise PageError("forbidden")
            return await page.submit(visit, form)
        response = await page.show(visit)
        if not kept:
            response.set_cookie(self._cookie, secret, secure=self._secure, httponly=True)
        return response


def comes_from(request: Request, origin: str) -> bool:
    """Cookies are shared between the ports of a host, so the token alone is not enough."""
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    return request.headers.get("origin", origin) == origin
