"""A site's own URLs, which never come from a request's Host."""

from urllib.parse import unquote, urlencode, urlsplit

from mcp.server.auth.routes import validate_issuer_url
from pydantic import AnyHttpUrl, AnyUrl
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send


def own_url(name: str, text: str) -> AnyHttpUrl:
    """`name` is that of the setting, for the error."""
    try:
        url = AnyHttpUrl(text)
        validate_issuer_url(url)
    except ValueError:
        raise ValueError(
            f"`{name}` must be an https URL, or http on loopback, with no query or fragment"
        ) from None
    return url


def origin_of(url: AnyUrl) -> str:
    usual = {"http": 80, "https": 443}.get(url.scheme)
    return f"{url.scheme}://{url.host}" + ("" if url.port in (None, usual) else f":{url.port}")


def path_of(url: str) -> str:
    return unquote(urlsplit(url).path)


def with_query(url: str, **fields: str | None) -> str:
    """Leaves the URL as it is written, which the SDK's `construct_redirect_uri` does not."""
    query = urlencode({name: value for name, value in fields.items() if value is not None})
    return f"{url}{'&' if '?' in url else '?'}{query}"


class OwnHostOnly:
    """Otherwise any web page could point its own name at loopback, and read the site."""

    def __init__(self, app: ASGIApp, origin: str) -> None:
        self._app = app
        self._origin = origin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and f"http://{Headers(scope=scope).get('host')}" != self._origin:
            app = PlainTextResponse(f"This site answers only at {self._origin}\n", 421)
        await app(scope, receive, send)
