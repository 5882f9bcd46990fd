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
# With no form-action: browsers hold redirects to it, and an app's callback may redirect anywhere.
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
    """Ends a request with problem.html, which has the words for each name."""

    def __init__(self, name: ProblemName) -> None:
        self.name = name


class Pages:
    """`package` has further templates, and `usual` are values that every template gets."""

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
        """Whatever goes wrong in `handle` is shown as a page."""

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
    """303, so that a browser never posts the form on to an app."""
    return RedirectResponse(url, 303, HEADERS)


async def read_form(request: Request) -> Form:
    """Empty unless the request has a form. No form here holds a file."""
    if "multipart/" in request.headers.get("content-type", "").lower():
        raise HTTPException(415, "send application/x-www-form-urlencoded")
    form = await request.form(max_fields=_MOST_FIELDS)
    return Form([(name, str(value)) for name, value in form.multi_items()])
