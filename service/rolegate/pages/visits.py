"""Requires sign-in for a page, and protects its forms against cross-site request forgery."""

import hmac
import json
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from typing import Any

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rolegate.pages.rendering import Form, PageError, Pages, read_form, redirect
from rolegate.pages.urls import with_query

SignedIn = Callable[[Request], Awaitable[str | None] | str | None]
Show = Callable[["Visit"], Awaitable[Response]]
Submit = Callable[["Visit", Form], Awaitable[Response]]

_NOTICE_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Visit:
    """One request to a page by a signed-in person."""

    pages: Pages
    request: Request
    user: str
    csrf_token: str  # only this person has it, and only in this browser
    cookies: "Cookies"

    def render(self, template: str, status: int = 200, **values: Any) -> Response:
        return self.pages.render(
            self.request, template, status, user=self.user, csrf_token=self.csrf_token, **values
        )

    def redirect_with_notice(self, url: str, **notice: str) -> Response:
        """Redirects with a one-time message, in a signed cookie so that no link can replay it."""
        response = redirect(url)
        text = urlsafe_b64encode(json.dumps(notice).encode()).decode().rstrip("=")
        signed = f"{text}.{_signature(self.csrf_token, text)}"
        self.cookies.set(response, "notice", signed, _NOTICE_SECONDS)
        return response

    def notice(self) -> dict[str, str]:
        """Returns the message that this person's last post left, or an empty dict."""
        text, _, signature = self.cookies.get(self.request, "notice").partition(".")
        if not same(signature, _signature(self.csrf_token, text)):
            return {}
        return dict(json.loads(urlsafe_b64decode(text + "==")))


@dataclass(frozen=True, slots=True)
class Cookies:
    secure: bool

    def get(self, request: Request, name: str) -> str:
        return request.cookies.get(self._prefixed(name), "")

    def set(self, response: Response, name: str, value: str, seconds: int | None = None) -> None:
        response.set_cookie(self._prefixed(name), value, seconds, secure=self.secure, httponly=True)

    def _prefixed(self, name: str) -> str:
        # With __Host-, no sibling domain can plant the cookie.
        return f"__Host-rolegate_{name}" if self.secure else f"rolegate_{name}"


class SessionCheck:
    """Builds routes that require sign-in, and a CSRF token on every post."""

    def __init__(self, pages: Pages, signed_in: SignedIn, sign_in_url: str) -> None:
        self._pages = pages
        self._signed_in = signed_in
        self._sign_in_url = sign_in_url
        self._cookies = Cookies(secure=pages.origin.startswith("https:"))

    def route(self, url: str, show: Show, submit: Submit) -> Route:
        return self._pages.route(url, partial(self._enter, url, show, submit), "GET", "POST")

    async def _enter(self, url: str, show: Show, submit: Submit, request: Request) -> Response:
        # Reject MCP tokens, or a host that reads `request.user` would let an app approve itself.
        if isinstance(request.scope.get("user"), AuthenticatedUser):
            raise PageError("forbidden")
        answer = self._signed_in(request)
        user = await answer if isawaitable(answer) else answer
        if not isinstance(user, str | None):
            raise TypeError(f"`signed_in` must give a string or None, not {type(user).__name__}")
        if not user:
            here = f"{url}?{request.query_params}".removesuffix("?")
            return redirect(with_query(self._sign_in_url, next=here))

        kept = self._cookies.get(request, "csrf")
        secret = kept or secrets.token_urlsafe(32)
        # The key lives in a cookie, so replicas need no shared secret. Signing the user's id ties
        # the form to the person who was shown it.
        token = _signature(secret, user)
        visit = Visit(self._pages, request, user, token, self._cookies)
        if request.method == "POST":
            form = await read_form(request)
            signed = same(form.get("csrf_token", ""), token)
            if not (signed and comes_from(request, self._pages.origin)):
                raise PageError("forbidden")
            return await submit(visit, form)
        response = await show(visit)
        if not kept:
            self._cookies.set(response, "csrf", secret)
        if self._cookies.get(request, "notice"):
            self._cookies.set(response, "notice", "", seconds=0)
        return response


def comes_from(request: Request, origin: str) -> bool:
    """Returns whether a post is same-origin. Other ports of the host can read the CSRF cookie."""
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    return request.headers.get("origin", origin) == origin


def _signature(key: str, text: str) -> str:
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()


def same(given: str, expected: str) -> bool:
    """Compares two secrets in constant time."""
    return hmac.compare_digest(given.encode(), expected.encode())
