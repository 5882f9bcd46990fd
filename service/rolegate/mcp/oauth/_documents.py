"""Reads Client ID Metadata Documents, by which a client's id is a URL that describes it."""

import asyncio
import re
from collections.abc import Awaitable, Callable

import httpx2
from mcp.server.auth.errors import stringify_pydantic_error
from mcp.shared.auth import OAuthClientInformationFull
from pydantic import ValidationError
from starlette.requests import Request

from rolegate.common.budgets import Budgets
from rolegate.mcp.oauth._fetcher import PublicFetcher
from rolegate.mcp.oauth._limits import Queue
from rolegate.mcp.oauth._urls import as_the_sdk_spells, without_port
from rolegate.v1 import oauth_pb2 as pb

Fetch = Callable[[str], Awaitable[bytes]]

_REUSE_SECONDS = 5
_LONGEST_URL = 255  # the service's limit for an app's id
# No user name, fragment or backslash, so that the host on the consent page is the one fetched.
_URL = re.compile(
    r"https://([A-Za-z0-9-]{1,63}\.)*[A-Za-z0-9-]{1,63}(:[0-9]{1,5})?/[A-Za-z0-9._~:/?@!$&+;=%-]*"
)
_DOT_SEGMENT = re.compile(r"[^?]*/(\.|%2e){1,2}([/?]|$)", re.IGNORECASE)


class BadDocument(Exception):
    """The document cannot be used. The message is written for the app's developer."""


class _Document(OAuthClientInformationFull):
    token_endpoint_auth_methods_supported: list[str] | None = None


class Documents:
    """Fetches documents, so that a flood neither reaches a publisher nor holds up approved apps."""

    def __init__(self, fetch: Fetch | None) -> None:
        # Each has its own slots, since anyone can name a host that is slow to answer.
        self._fetch_approved, self._fetch_other = fetch or PublicFetcher(), fetch or PublicFetcher()
        self._others = Queue("the metadata documents of new apps", rate=10, burst=10)
        self._fetches = Budgets(rate=1, burst=30)  # of each URL
        self._recent: dict[str, asyncio.Future[bytes]] = {}

    async def fetch(self, url: str, request: Request, *, approved: bool) -> bytes:
        """Returns the URL's body. If many ask for it, they share a fetch of the last seconds."""
        if not (approved or self._shared(url)):
            await self._others.enter(request)
        if not (fetching := self._shared(url)):
            self._fetches.spend(url)
            fetch = self._fetch_approved if approved else self._fetch_other
            fetching = self._recent[url] = asyncio.ensure_future(fetch(url))
            fetching.add_done_callback(
                lambda done: done.get_loop().call_later(_REUSE_SECONDS, self._forget, url, done)
            )
        return await asyncio.shield(fetching)

    def _shared(self, url: str) -> "asyncio.Future[bytes] | None":
        last = self._recent.get(url)
        return last if last and (not last.done() or self._fetches.wait(url)) else None

    def _forget(self, url: str, fetching: "asyncio.Future[bytes]") -> None:
        if self._recent.get(url) is fetching:
            del self._recent[url]


async def read_document(url: str, fetch: Fetch) -> pb.RegisterClientRequest:
    if not _is_document_url(url):
        raise BadDocument(
            f"its URL must be https, with a path and at most {_LONGEST_URL} plain characters, and "
            "with no user name, fragment or dot segment"
        )
    try:
        document = _Document.model_validate_json(await fetch(url))
    except OSError as error:
        raise BadDocument(str(error)) from None
    except ValidationError as error:
        raise BadDocument(stringify_pydantic_error(error)) from None
    if document.client_id != url:
        raise BadDocument("its client_id is not its own URL")
    if document.client_secret:
        raise BadDocument("it publishes a client_secret")
    # Some clients prefer private_key_jwt, but list "none" as a fallback.
    methods = document.token_endpoint_auth_methods_supported or ()
    if "none" not in (document.token_endpoint_auth_method or "none", *methods):
        raise BadDocument('its token_endpoint_auth_method must be "none"')
    if "authorization_code" not in document.grant_types or "code" not in document.response_types:
        raise BadDocument("it must allow the authorization code flow")
    # Native apps list a loopback URI for each port that they may use, and any port matches.
    uris = {without_port(u) if u.scheme == "http" else u: u for u in document.redirect_uris or ()}
    return pb.RegisterClientRequest(
        name=document.client_name or "",
        redirect_uris=map(as_the_sdk_spells, uris.values()),
        auth_method=pb.CLIENT_AUTH_METHOD_NONE,
        refreshes="refresh_token" in document.grant_types,
        document_url=url,
    )


def publisher_of(client_id: str) -> str | None:
    """Returns the host of a client's document, or None if the client registered itself."""
    return httpx2.URL(client_id).netloc.decode() if _is_document_url(client_id) else None


def _is_document_url(text: str) -> bool:
    if len(text) > _LONGEST_URL or not _URL.fullmatch(text) or _DOT_SEGMENT.match(text):
        return False
    try:
        return (httpx2.URL(text).port or 0) <= 65535
    except httpx2.InvalidURL:
        return False
