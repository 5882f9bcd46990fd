"""The OAuth endpoints: the SDK's handlers, with limits and outage handling."""

import json
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from grpc import StatusCode
from mcp.server.auth import routes
from mcp.server.auth.handlers.authorize import AuthorizationHandler
from mcp.server.auth.handlers.metadata import MetadataHandler
from mcp.server.auth.handlers.register import RegistrationHandler
from mcp.server.auth.handlers.revoke import RevocationHandler
from mcp.server.auth.handlers.token import TokenHandler
from mcp.server.auth.middleware.client_auth import ClientAuthenticator
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from pydantic_core import from_json, to_json
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message

from rolegate.client import RolegateError, Unavailable
from rolegate.client.interface import AccountClient, require_interface
from rolegate.common.text import printable
from rolegate.mcp._failures import ThrottledLog, logger, undecided
from rolegate.mcp._tokens import KEY_PREFIX, TokenVerifier
from rolegate.mcp.oauth._apps_page import AppsPage
from rolegate.mcp.oauth._consent_page import ConsentPage
from rolegate.mcp.oauth._documents import Documents, Fetch
from rolegate.mcp.oauth._limits import PersonLimit, Queue
from rolegate.mcp.oauth._provider import AuthorizingProvider, Provider
from rolegate.mcp.oauth._urls import Destination, FindResource, Urls
from rolegate.pages.serving import (
    RETRY_LATER,
    Form,
    Handle,
    PageError,
    Pages,
    SessionCheck,
    SignedIn,
    limited,
    read_form,
)
from rolegate.pages.urls import path_of

_REGISTRATION = ClientRegistrationOptions(enabled=True)
_UNSET: tuple[object, ...] = (None, "", [])
_log = ThrottledLog()


class _Repeated(Exception):
    """A request has two values for one parameter."""


class AuthorizationServer:
    """Issues OAuth tokens for one MCP server. It is stateless, so it can run on many replicas.

    client: a client that holds the account token.
    resource: the MCP server's public URL. Tokens are valid only there.
    signed_in: a function that returns the user id for a browser's request, or None.
    sign_in_url: where to send a person who is not signed in. `next` holds the URL to return to.
    issuer: the base URL of the endpoints and pages. The default is the origin of `resource`.
    templates: a folder of templates that replace the shipped ones of the same name.
    client_documents: whether a client's id may be the URL of its metadata document. Instead of
        True, you can pass an async function that returns such a URL's body or raises OSError.
        Anyone can choose the URL, so that function must not reach your own network.
    keys_url: the URL of a console's API keys page, which Connected apps then links to.
    account_pages: the title and URL of each other page of a person's account, to link to as well.
    find_resource: for a site with several MCP endpoints, all below the issuer's URL. It returns the
        `Resource` at a URL, or None. Each has a consent of its own, and `resource` is the one for
        a client that names none.

    Pass `settings` and `token_verifier` to the MCP server, and add `routes` to the application at
    the root of the issuer's host. `apps_url` is the URL of the Connected apps page.
    """

    def __init__(
        self,
        client: AccountClient,
        *,
        resource: str,
        signed_in: SignedIn,
        sign_in_url: str,
        issuer: str | None = None,
        templates: str | PathLike[str] | None = None,
        client_documents: bool | Fetch = True,
        keys_url: str = "",
        account_pages: Sequence[tuple[str, str]] = (),
        find_resource: FindResource | None = None,
    ) -> None:
        require_interface(client, AccountClient)
        self._client = client
        self._urls = urls = Urls(resource, issuer, find_resource)
        links = {"apps_url": urls.apps, "keys_url": keys_url, "account_pages": account_pages}
        self._pages = Pages(urls.origin, templates, logger, "", **links)
        fetch = client_documents if callable(client_documents) else None
        self._documents = Documents(fetch) if client_documents else None
        self._registrations = Queue("/register")
        self._authorizations = Queue("/authorize", rate=10)  # each costs twice as much
        sessions = SessionCheck(self._pages, PersonLimit(signed_in), sign_in_url)
        consent, apps = ConsentPage(client, urls), AppsPage(client, urls)

        self.settings: AuthSettings = urls.settings
        self.token_verifier = TokenVerifier(client, resource=urls.resource)
        self.apps_url: str = urls.apps
        self.routes: list[Route] = [
            *self._endpoints(),
            sessions.route(urls.consent, consent.show, consent.submit),
            sessions.route(urls.apps, apps.show, apps.submit),
        ]

    def _endpoints(self) -> list[Route]:
        issuer, base = self._urls.settings.issuer_url, path_of(self._urls.issuer)
        metadata = routes.build_metadata(
            issuer, None, _REGISTRATION, RevocationOptions(enabled=True)
        )
        metadata.authorization_response_iss_parameter_supported = True
        metadata.client_id_metadata_document_supported = self._documents is not None
        discovery = routes.cors_middleware(MetadataHandler(metadata).handle, ["GET", "OPTIONS"])
        well_known = f"/.well-known/oauth-authorization-server{base}"
        exchanges, revocations = Queue("/token", rate=50), Queue("/revoke", rate=50)
        for_apps: dict[str, Handle] = {
            routes.REGISTRATION_PATH: self._register,
            routes.TOKEN_PATH: partial(self._as_client, TokenHandler, exchanges),
            routes.REVOCATION_PATH: partial(self._as_client, RevocationHandler, revocations),
        }
        return [
            Route(well_known, discovery, methods=["GET", "OPTIONS"]),
            self._pages.route(str(metadata.authorization_endpoint), self._authorize, "GET", "POST"),
            *(
                Route(base + path, _for_apps(handler), methods=["POST", "OPTIONS"])
                for path, handler in for_apps.items()
            ),
        ]

    async def _register(self, request: Request) -> Response:
        """Registers a client. A null or empty field gets its default, as an absent one does."""
        await self._registrations.enter(request)
        body, given = await request.body(), {}
        with suppress(ValueError):  # the SDK reports invalid JSON
            if isinstance(metadata := from_json(body), dict):
                given = {name: value for name, value in metadata.items() if value not in _UNSET}
                body = to_json({"redirect_uris": None} | given)
        provider = Provider(self._client, self._urls, given)
        handler = RegistrationHandler(provider, _REGISTRATION)
        return await handler.handle(_with_body(request, body))

    async def _as_client(
        self, handler: type[TokenHandler | RevocationHandler], queue: Queue, request: Request
    ) -> Response:
        """Serves /token or /revoke, at which a client authenticates itself."""
        await queue.enter(request)
        try:
            response, proved = await self._spend(handler, request)
        except RolegateError as error:
            response, proved = _no_answer(error), False
        await queue.leave(proved=proved)
        return response

    async def _spend(
        self, handler: type[TokenHandler | RevocationHandler], request: Request
    ) -> tuple[Response, bool]:
        """Returns the answer, and whether the request had a live code or token."""
        try:
            fields = self._parameters(await read_form(request))
        except _Repeated as error:
            return _refusal("invalid_request", str(error)), False
        # RFC 7009 says to ignore a wrong or unknown hint, but the SDK would refuse it.
        fields.pop("token_type_hint", None)
        if handler is RevocationHandler and fields.get("token", "").startswith(KEY_PREFIX):
            return _refusal("unsupported_token_type", "an API key is revoked by its owner"), False
        request = _with_body(request, urlencode(fields).encode())
        provider = Provider(self._client, self._urls, fields, _basic_secret(request))
        response: Response = await handler(provider, ClientAuthenticator(provider)).handle(request)
        if provider.failure:
            raise provider.failure
        return response, provider.proved

    def _parameters(self, form: Form) -> dict[str, str]:
        """Drops empty parameters, and raises _Repeated for conflicting ones (RFC 6749, 3.1).

        Given two tokens, the SDK would revoke only the last, and still report success.
        """
        fields: dict[str, str] = {}
        for name, value in form.multi_items():
            if not value:
                continue
            # This may be repeated (RFC 8707). Keep any foreign value, so that it is refused.
            if name == "resource":
                if name not in fields or self._urls.resource_at(fields[name]):
                    fields[name] = value
            elif fields.setdefault(name, value) != value:
                raise _Repeated(f"{printable(name, 80)} is given more than once")
        return fields

    async def _authorize(self, request: Request) -> Response:
        form = await read_form(request)
        await self._authorizations.enter(request)
        try:
            fields = self._parameters(form if request.method == "POST" else request.query_params)
        except _Repeated as error:
            return self._pages.problem(request, "bad_request", detail=str(error))
        plain = {**request.scope, "method": "GET", "query_string": urlencode(fields).encode()}
        provider = AuthorizingProvider(self._client, self._urls, self._documents, request)
        response: Response = await AuthorizationHandler(provider).handle(Request(plain))
        if provider.failure:
            raise provider.failure
        location = response.headers.get("location")
        if location is None:
            detail = provider.bad_document or json.loads(bytes(response.body))["error_description"]
            return self._pages.problem(request, "bad_request", detail=detail)
        query = parse_qs(urlsplit(location).query)
        if "error" not in query:
            return response
        # Anyone can register a redirect URI, so redirecting errors automatically would make this an
        # open redirector (RFC 9700, 4.11.2).
        return self._pages.problem(
            request,
            "bad_request",
            detail=query.get("error_description", query["error"])[-1],
            back_url=self._urls.answer(location),
            destination=Destination.of(location),
        )


def _for_apps(handler: Handle) -> ASGIApp:
    async def handle(request: Request) -> Response:
        await request.body()  # caches the body, so that the handler can read it too
        await read_form(request)  # rejects file uploads
        try:
            return await handler(request)
        except RolegateError as error:
            return _no_answer(error)
        except PageError:
            return _too_many("too many requests are waiting")

    # These endpoints ignore cookies, so a browser app may call them from any origin.
    return CORSMiddleware(
        limited(handle),
        allow_origins=["*"],
        allow_methods=["POST"],
        allow_headers=["*"],
        expose_headers=[*RETRY_LATER],
    )


def _with_body(request: Request, body: bytes) -> Request:
    """Copies a request with a new body, and spells "Basic" in the case that the SDK needs."""

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    headers = request.headers.mutablecopy()
    if (sent := headers.get("authorization", "")).lower().startswith("basic "):
        headers["authorization"] = f"Basic {sent[6:]}"
    return Request({**request.scope, "headers": headers.raw}, receive)


def _refusal(error: str, description: str) -> Response:
    body = {"error": error, "error_description": description}
    return JSONResponse(body, 400, {"Cache-Control": "no-store"})


def _too_many(description: str) -> Response:
    body = {"error": "temporarily_unavailable", "error_description": description}
    return JSONResponse(body, 429, RETRY_LATER)


def _basic_secret(request: Request) -> str:
    """Returns the secret in a Basic header, or "". The SDK rejects a malformed header itself."""
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme == "Basic":
        with suppress(ValueError):
            return unquote(b64decode(encoded).decode().partition(":")[2])
    return ""


def _no_answer(error: RolegateError) -> Response:
    """Never answers 400 or 401, which would make the client discard its tokens or registration."""
    if error.reason == "SUSPENDED":  # the same code or refresh token works once it is lifted
        why = "Refused (suspended): your access is suspended"
        return JSONResponse({"error": "temporarily_unavailable", "error_description": why}, 503)
    if isinstance(error, Unavailable) and error.code is StatusCode.RESOURCE_EXHAUSTED:
        _log.warn("exhausted", f"an app was turned away: {error}")
        return _too_many(str(error))
    body = {"error_description": undecided(error).message}
    if isinstance(error, Unavailable):
        return JSONResponse({"error": "temporarily_unavailable", **body}, 503, {"Retry-After": "1"})
    return JSONResponse({"error": "server_error", **body}, 500)
