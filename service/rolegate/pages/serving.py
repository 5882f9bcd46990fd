"""Serves pages safely: templates, security headers, sign-in and CSRF tokens.

A page cannot be framed, cached, or made to load anything from elsewhere.
"""

import hmac
import json
import logging
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from inspect import isawaitable
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import jinja2
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.transport_security import RequestBodyLimitMiddleware
from starlette.datastructures import ImmutableMultiDict
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route, request_response
from starlette.types import ASGIApp

from rolegate.client import InvalidRequest, RolegateError, Unavailable
from rolegate.pages.urls import path_of, with_query

Handle = Callable[[Request], Awaitable[Response]]
Form = ImmutableMultiDict[str, str]
SignedIn = Callable[[Request], Awaitable[str | None] | str | None]
Show = Callable[["Visit"], Awaitable[Response]]
Submit = Callable[["Visit", Form], Awaitable[Response]]
ProblemName = Literal[
    "bad_request", "forbidden", "expired", "too_many_apps", "busy", "misconfigured", "unavailable"
]

_STATUS: dict[ProblemName, int] = {
    "bad_request": 400,
    "forbidden": 403,
    "expired": 404,
    "too_many_apps": 409,
    "busy": 429,
    "misconfigured": 500,
    "unavailable": 503,
}
RETRY_LATER = {"Retry-After": "5"}
_BODY_BYTES = 64 * 1024
_MOST_FIELDS = 2000
_NOTICE_SECONDS = 60
# There is no form-action: browsers apply it to redirects, and an app may redirect anywhere.
_POLICY = (
    "default-src 'none'; style-src 'self' 'nonce-{0}'; img-src 'self' data:; font-src 'self'; "
    "base-uri 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class PageError(Exception):
    """Ends a request with problem.html, which holds the text for each problem's name."""

    def __init__(self, name: ProblemName) -> None:
        self.name = name


class Pages:
    """Renders templates. `package` adds more templates, and every template gets `usual`."""

    def __init__(
        self,
        origin: str,
        overrides: str | PathLike[str] | None,
        logger: logging.Logger,
        package: str = "",
        **usual: Any,
    ) -> None:
        packages = filter(None, ("rolegate.pages", package))
        shipped = jinja2.ChoiceLoader([*map(jinja2.PackageLoader, packages)])
        # Under the prefix too, so that an override can extend the template that it replaces.
        loaders = [shipped, jinja2.PrefixLoader({"rolegate": shipped})]
        if overrides is not None:
            if not Path(overrides).is_dir():
                raise ValueError(f"`templates` must be a folder, and {overrides} is not one")
            loaders.insert(0, jinja2.FileSystemLoader(overrides))
        self.origin = origin
        self._secure = origin.startswith("https:")
        # With __Host-, no sibling domain can plant a cookie.
        self._cookie_prefix = "__Host-rolegate_" if self._secure else "rolegate_"
        self._logger = logger
        self._templates = jinja2.Environment(
            loader=jinja2.ChoiceLoader(loaders),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters["digest"] = lambda text: sha256(text.encode()).hexdigest()[:16]
        self._templates.globals.update({"apps_url": "", "keys_url": "", "console_url": ""} | usual)

    def route(self, url: str, handle: Handle, *methods: str) -> Route:
        """Returns a route that shows a PageError or a service error as a problem page."""

        async def answer(request: Request) -> Response:
            try:
                return await handle(request)
            except PageError as problem:
                return self.problem(request, problem.name)
            except InvalidRequest as error:
                return self.problem(request, "bad_request", detail=str(error))
            # Other causes go to the log, since a visitor has no use for hosts and status codes.
            except Unavailable as error:
                self._logger.warning("a page could not be served: %s", error)
                return self.problem(request, "unavailable")
            except RolegateError as error:
                code = error.code.name
                self._logger.error("the service answered a page with %s: %s", code, error)
                return self.problem(request, "misconfigured")

        return Route(path_of(url), limited(answer), methods=methods)

    def render(self, request: Request, template: str, status: int = 200, **values: Any) -> Response:
        """With `scripts=True`, an inline script that has the page's nonce may run."""
        policy = _POLICY + "; script-src 'nonce-{0}'" * values.get("scripts", False)
        nonce = secrets.token_urlsafe(16)
        usual = {"request": request, "nonce": nonce, "user": None}
        html = self._templates.get_template(template).render(usual | values)
        headers = HEADERS | {"Content-Security-Policy": policy.format(nonce)}
        return HTMLResponse(html, status, headers)

    def problem(self, request: Request, name: ProblemName, **values: Any) -> Response:
        values = {"problem": name, "detail": "", "back_url": "", "destination": None} | values
        if name == "busy":  # the advice is the same, and a host's own template has it too
            values["problem"] = "unavailable"
        response = self.render(request, "problem.html", _STATUS[name], **values)
        response.headers.update(RETRY_LATER if name == "busy" else {})
        return response

    def cookie(self, request: Request, name: str) -> str:
        return request.cookies.get(self._cookie_prefix + name, "")

    def set_cookie(self, response: Response, name: str, value: str, age: int | None = None) -> None:
        name = self._cookie_prefix + name
        response.set_cookie(name, value, age, secure=self._secure, httponly=True)


def limited(handle: Handle) -> ASGIApp:
    return RequestBodyLimitMiddleware(request_response(handle), _BODY_BYTES)


def redirect(url: str) -> Response:
    """Redirects with 303, so that a browser never re-posts the form to an app."""
    return RedirectResponse(url, 303, HEADERS)


async def read_form(request: Request) -> Form:
    """Returns the request's form, which may be empty. File uploads are rejected."""
    if "multipart/" in request.headers.get("content-type", "").lower():
        raise HTTPException(415, "send application/x-www-form-urlencoded")
    form = await request.form(max_fields=_MOST_FIELDS)
    return Form([(name, str(value)) for name, value in form.multi_items()])


@dataclass(frozen=True, slots=True)
class Visit:
    """One request to a page by a signed-in person."""

    pages: Pages
    request: Request
    user: str
    csrf_token: str  # only this person has it, and only in this browser

    def render(self, template: str, status: int = 200, **values: Any) -> Response:
        return self.pages.render(
            self.request, template, status, user=self.user, csrf_token=self.csrf_token, **values
        )

    def redirect_with_notice(self, url: str, **notice: str) -> Response:
        """Redirects with a one-time message, in a signed cookie so that no link can replay it."""
        response = redirect(url)
        text = urlsafe_b64encode(json.dumps(notice).encode()).decode().rstrip("=")
        signed = f"{text}.{_signature(self.csrf_token, text)}"
        self.pages.set_cookie(response, "notice", signed, _NOTICE_SECONDS)
        return response

    def notice(self) -> dict[str, str]:
        """Returns the message that this person's last post left, or an empty dict."""
        text, _, signature = self.pages.cookie(self.request, "notice").partition(".")
        if not same(signature, _signature(self.csrf_token, text)):
            return {}
        return dict(json.loads(urlsafe_b64decode(text + "==")))


@dataclass(frozen=True, slots=True)
class SessionCheck:
    """Builds routes that require sign-in, and a CSRF token on every post."""

    _pages: Pages
    _signed_in: SignedIn
    _sign_in_url: str

    def route(self, url: str, show: Show, submit: Submit) -> Route:
        return self._pages.route(url, partial(self.enter, url, show, submit), "GET", "POST")

    async def enter(self, url: str, show: Show, submit: Submit, request: Request) -> Response:
        """Answers one request. Someone who has to sign in first comes back to `url`."""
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

        kept = self._pages.cookie(request, "csrf")
        secret = kept or secrets.token_urlsafe(32)
        # The key lives in a cookie, so replicas need no shared secret. Signing the user's id ties
        # the form to the person who was shown it.
        token = _signature(secret, user)
        visit = Visit(self._pages, request, user, token)
        if request.method == "POST":
            form = await read_form(request)
            signed = same(form.get("csrf_token", ""), token)
            if not (signed and comes_from(request, self._pages.origin)):
                raise PageError("forbidden")
            return await submit(visit, form)
        response = await show(visit)
        if not kept:
            self._pages.set_cookie(response, "csrf", secret)
        if self._pages.cookie(request, "notice"):
            self._pages.set_cookie(response, "notice", "", age=0)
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
