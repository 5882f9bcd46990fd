"""Validates the redirect URIs to which an OAuth client may have its codes sent."""

import re
from collections.abc import Collection, Iterable
from urllib.parse import urlsplit

from rolegate.common.sockets import is_loopback
from rolegate.model import limits
from rolegate.model.errors import Malformed, Reason
from rolegate.model.names import quoted

MOST = 10
_REASON: Reason = "INVALID_REDIRECT_URI"

# Backslashes, spaces and fragments are refused, since a browser might parse them differently.
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:[A-Za-z0-9._~:/?@!$&'()*+,;=%\[\]|^{}-]+")
_HOST = re.compile(r"(?P<host>[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?")
# Schemes that a browser acts on itself, or sends over the network in the clear.
_NOT_AN_APP = re.compile(
    "about|blob|chrome.*|data|file|filesystem|ftp|intent|jar|javascript|mailto|vbscript|"
    "view-source|wss?"
)


def read_redirect_uris(uris: Collection[str]) -> list[str]:
    if not 1 <= len(uris) <= MOST:
        raise Malformed(f"a client has 1 to {MOST} redirect URIs", _REASON)
    return list(dict.fromkeys(map(read_redirect_uri, uris)))


def read_redirect_uri(uri: str) -> str:
    if problem := _problem(uri):
        raise Malformed(f"redirect URI {quoted(uri)} {problem}", _REASON)
    return uri


def require_registered(uri: str, registered: Iterable[str]) -> None:
    if _without_loopback_port(uri) not in map(_without_loopback_port, registered):
        raise Malformed(
            f"redirect URI {quoted(uri)} is not one that this client registered", _REASON
        )


def _problem(uri: str) -> str | None:
    if len(uri) > limits.URI:
        return f"is over the limit of {limits.URI:,} characters"
    try:
        parts = urlsplit(uri)
        _ = parts.port
    except ValueError:
        return "is not a URI"
    if not _URI.fullmatch(uri) or "@" in parts.netloc:
        return "must be an absolute URI in ASCII, with no fragment or user name"
    if parts.scheme not in ("http", "https"):
        return "has a scheme that is no app's own" if _NOT_AN_APP.fullmatch(parts.scheme) else None
    authority = _HOST.fullmatch(parts.netloc)
    if authority is None:
        return "has no valid host"
    if parts.scheme == "http" and not is_loopback(authority["host"], strict=True):
        return "must be https, unless it is on loopback"
    return None


def _without_loopback_port(uri: str) -> str:
    """Drops the port of an http URI, which is always on loopback.

    A native app listens on whichever port is free (RFC 8252, section 7.3).
    """
    return re.sub(r"^(http://[^/?]+):[0-9]+(?=[/?]|$)", r"\1", uri)
