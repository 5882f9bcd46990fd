"""Helpers for a site's own URLs, which come from its settings and never from the Host header."""

from urllib.parse import unquote, urlencode, urlsplit

from mcp.server.auth.routes import validate_issuer_url
from pydantic import AnyHttpUrl, AnyUrl
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send


def own_url(name: str, text: str) -> AnyHttpUrl:
    """Validates a URL setting. Raises ValueError, with the setting's `name`, if it is unsafe."""
    try:
        url = AnyHttpUrl(text)
        validate_issuer_url(url)
    except ValueError:
        raise ValueError(
            f"`{name}` must be an https URL, or http on loopback, with no query or fragment"
        ) from None
    return url


def origin_of(url: AnyUrl) -> str:
    """Returns the origin as a browser writes it: lower case, Punycode and no default port."""
    usual = {"http": 80, "https": 443}.get(url.scheme)
    return f"{url.scheme}://{url.host}" + ("" if url.port in (None, usual) else f":{url.port}")


def path_of(url: str) -> str:
    return unquote(urlsplit(url).path)


def with_query(url: str, **fields: str | None) -> str:
    """Appends query parameters, without normalizing the URL as the SDK's helper would."""
    query = urlencode({name: value for name, value in fields.items() if value is not None})
    return f"{url}{'&' if '?' in url else '?'}{query}"


class OwnHostOnly:
    """ASGI middleware that rejects other Host headers, to stop DNS rebinding on loopback."""

    def __init__(self, app: ASGIApp, origin: str) -> None:
        self._app = app
        self._origin = origin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and f"http://{Headers(scope=scope).get('host')}" != self._origin:
            app = PlainTextResponse(f"This site answers only at {self._origin}\n", 421)
        await app(scope, receive, send)
