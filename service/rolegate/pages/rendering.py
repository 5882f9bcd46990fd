"""Renders pages that cannot be framed, cached, or made to load anything from elsewhere."""

import logging
import secrets
from collections.abc import Awaitable, Callable
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import jinja2
from mcp.server.transport_security import RequestBodyLimitMiddleware
from starlette.datastructures import ImmutableMultiDict
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route, request_response
from starlette.types import ASGIApp

from rolegate.client import InvalidRequest, RolegateError, Unavailable
from rolegate.pages.urls import path_of

Handle = Callable[[Request], Awaitable[Response]]
Form = ImmutableMultiDict[str, str]
ProblemName = Literal[
    "bad_request", "forbidden", "expired", "too_many_apps", "misconfigured", "unavailable"
]

_STATUS: dict[ProblemName, int] = {
    "bad_request": 400,
    "forbidden": 403,
    "expired": 404,
    "too_many_apps": 409,
    "misconfigured": 500,
    "unavailable": 503,
}
_BODY_BYTES = 64 * 1024
_MOST_FIELDS = 2000
# There is no form-action: browsers apply it to redirects, and an app may redirect anywhere.
_POLICY = (
    "default-src 'none'; style-src 'self' 'nonce-{}'; img-src 'self' data:; font-src 'self'; "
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
            except RolegateError as error:
                return self._failure(request, error)

        return Route(path_of(url), limited(answer), methods=methods)

    def render(self, request: Request, template: str, status: int = 200, **values: Any) -> Response:
        nonce = secrets.token_urlsafe(16)
        usual = {"request": request, "nonce": nonce, "user": None}
        html = self._templates.get_template(template).render(usual | values)
        headers = HEADERS | {"Content-Security-Policy": _POLICY.format(nonce)}
        return HTMLResponse(html, status, headers)

    def problem(self, request: Request, name: ProblemName, **values: Any) -> Response:
        values = {"problem": name, "detail": "", "back_url": "", "destination": None} | values
        return self.render(request, "problem.html", _STATUS[name], **values)

    def _failure(self, request: Request, error: RolegateError) -> Response:
        if isinstance(error, InvalidRequest):
            return self.problem(request, "bad_request", detail=str(error))
        # The cause goes to the log, since a visitor has no use for hosts and status codes.
        if isinstance(error, Unavailable):
            self._logger.warning("a page could not be served: %s", error)
            return self.problem(request, "unavailable")
        self._logger.error("the service answered a page with %s: %s", error.code.name, error)
        return self.problem(request, "misconfigured")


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
