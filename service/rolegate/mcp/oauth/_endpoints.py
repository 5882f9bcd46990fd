"""Routes to the SDK's OAuth handlers, with a tighter limit on size and an answer for outages."""

import json
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import parse_qs, unquote, urlsplit

from mcp.server.auth import routes
from mcp.server.auth.handlers.authorize import AuthorizationHandler
from mcp.server.auth.handlers.metadata import MetadataHandler
from mcp.server.auth.handlers.register import RegistrationHandler
from mcp.server.auth.handlers.revoke import RevocationHandler
from mcp.server.auth.handlers.token import TokenHandler
from mcp.server.auth.middleware.client_auth import ClientAuthenticator
from mcp.server.auth.settings import ClientRegistrationOptions, RevocationOptions
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from rolegate.client import RolegateError, Unavailable
from rolegate.client._interface import AccountClient
from rolegate.mcp._failures import undecided
from rolegate.mcp.oauth._pages import Handle, Pages, limited, read_form
from rolegate.mcp.oauth._provider import Provider
from rolegate.mcp.oauth._urls import Destination, Urls, path_of

_REGISTRATION = ClientRegistrationOptions(enabled=True)


class Endpoints:
    def __init__(self, client: AccountClient, urls: Urls, pages: Pages) -> None:
        self._client = client
        self._urls = urls
        self._pages = pages

    def routes(self) -> list[Route]:
        issuer, base = self._urls.settings.issuer_url, path_of(self._urls.issuer)
        metadata = routes.build_metadata(
            issuer, None, _REGISTRATION, RevocationOptions(enabled=True)
        )
        metadata.authorization_response_iss_parameter_supported = True
        discovery = routes.cors_middleware(MetadataHandler(metadata).handle, ["GET", "OPTIONS"])
        for_apps: dict[str, Callable[[Provider], Handle]] = {
            routes.REGISTRATION_PATH: lambda p: RegistrationHandler(p, _REGISTRATION).handle,
            routes.TOKEN_PATH: lambda p: TokenHandler(p, ClientAuthenticator(p)).handle,
            routes.REVOCATION_PATH: lambda p: RevocationHandler(p, ClientAuthenticator(p)).handle,
        }
        return [
            Route(
                f"/.well-known/oauth-authorization-server{base}",
                discovery,
                methods=["GET", "OPTIONS"],
            ),
            self._pages.route(str(metadata.authorization_endpoint), self._authorize, "GET", "POST"),
            *(
                Route(base + path, self._for_apps(handler), methods=["POST", "OPTIONS"])
                for path, handler in for_apps.items()
            ),
        ]

    def _for_apps(self, handler: Callable[[Provider], Handle]) -> ASGIApp:
        async def handle(request: Request) -> Response:
            await request.body()  # so that it can be read again, whatever its type
            fields = {name: value for name, value in (await read_form(request)).items() if value}
            provider = Provider(self._client, self._urls, _basic_secret(request) | fields)
            try:
                response = await handler(provider)(request)
            except RolegateError as error:
                return _no_answer(error)
            return _no_answer(provider.failure) if provider.failure else response

        # No cookie counts here, so an app that runs in a browser may call from any origin.
        return CORSMiddleware(
            limited(handle), allow_origins=["*"], allow_methods=["POST"], allow_headers=["*"]
        )

    async def _authorize(self, request: Request) -> Response:
        await read_form(request)
        provider = Provider(self._client, self._urls, {})
        response: Response = await AuthorizationHandler(provider).handle(request)
        if provider.failure:
            raise provider.failure
        location = response.headers.get("location")
        if location is None:
            detail = json.loads(bytes(response.body))["error_description"]
            return self._pages.problem(request, "bad_request", detail=detail)
        query = parse_qs(urlsplit(location).query)
        if "error" not in query:
            return response
        # Anyone can register, so redirecting an error unasked would send people wherever a
        # stranger likes (RFC 9700, 4.11.2).
        return self._pages.problem(
            request,
            "bad_request",
            detail=query.get("error_description", query["error"])[-1],
            back_url=self._urls.answer(location),
            destination=Destination.of(location),
        )


def _basic_secret(request: Request) -> dict[str, str]:
    """The SDK reads this header too, and refuses one that is malformed."""
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme == "Basic":
        with suppress(ValueError):
            return {"client_secret": unquote(b64decode(encoded).decode().partition(":")[2])}
    return {}


def _no_answer(error: RolegateError) -> Response:
    """Never a 400 or 401, on which a client throws its tokens or its registration away."""
    body = {"error_description": undecided(error).message}
    if isinstance(error, Unavailable):
        return JSONResponse({"error": "temporarily_unavailable", **body}, 503, {"Retry-After": "1"})
    return JSONResponse({"error": "server_error", **body}, 500)
