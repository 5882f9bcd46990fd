"""A site's own URLs, which never come from a request's Host."""

from urllib.parse import unquote, urlencode, urlsplit

from mcp.server.auth.routes import validate_issuer_url
from pydantic import AnyHttpUrl, AnyUrl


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
    return f"{url.scheme}://{urlsplit(str(url)).netloc}"


def path_of(url: str) -> str:
    return unquote(urlsplit(url).path)


def with_query(url: str, **fields: str | None) -> str:
    """Leaves the URL as it is written, which the SDK's `construct_redirect_uri` does not."""
    query = urlencode({name: value for name, value in fields.items() if value is not None})
    return f"{url}{'&' if '?' in url else '?'}{query}"
