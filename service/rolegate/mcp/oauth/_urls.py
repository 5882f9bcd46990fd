"""The authorization server's own URLs, and helpers for the redirect URIs of apps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from mcp.server.auth.settings import AuthSettings
from pydantic import AnyHttpUrl, AnyUrl, ValidationError

from rolegate.common.sockets import is_loopback
from rolegate.pages.urls import origin_of, own_url, with_query


class Resource(NamedTuple):
    """An MCP endpoint for which tokens are issued."""

    url: str
    workspace: str = ""  # the only one that it serves, if any
    server: str = ""  # if set, it serves only the catalog's entries that start with SERVER/


FindResource = Callable[[str], Resource | None]


class Urls:
    """The server's URLs. They come from its settings, and never from a request's Host header."""

    def __init__(self, resource: str, issuer: str | None, find: FindResource | None) -> None:
        self._find = find
        self.many = find is not None
        server = own_url("resource", resource)
        base = origin_of(server) if issuer is None else str(own_url("issuer", issuer))
        self.settings = AuthSettings.model_validate(
            {
                "issuer_url": base.rstrip("/"),
                "resource_server_url": resource,
                "validate_token_resource": True,
            }
        )
        self.resource = str(self.settings.resource_server_url)
        self.issuer = str(self.settings.issuer_url)
        self.origin = origin_of(self.settings.issuer_url)
        self.consent = f"{self.issuer}/consent"
        self.apps = f"{self.issuer}/account/apps"

    def resource_at(self, url: str) -> Resource | None:
        """Returns this site's resource at `url`, ignoring a query such as `?workspace=`."""
        try:
            spelled = str(AnyHttpUrl(url)).partition("?")[0].rstrip("/")
        except ValidationError:
            return None
        if self._find:
            return self._find(spelled)
        return Resource(self.resource) if spelled == self.resource.rstrip("/") else None

    def answer(self, redirect_uri: str, **fields: str | None) -> str:
        """Builds the redirect back to an app, with `iss` to identify this server (RFC 9207)."""
        return with_query(redirect_uri, **fields, iss=self.issuer)


@dataclass(frozen=True, slots=True)
class Destination:
    """Where the authorization code will be sent. Unlike its name, an app cannot fake this."""

    kind: Literal["web", "loopback", "scheme"]
    name: str

    @classmethod
    def of(cls, redirect_uri: str) -> "Destination":
        parts = urlsplit(redirect_uri)
        if parts.scheme not in ("http", "https"):
            # In app://trusted.example/ the host means nothing.
            return cls("scheme", f"{parts.scheme}:")
        local = is_loopback(AnyUrl(redirect_uri).host or "", strict=True)
        return cls("loopback" if local else "web", parts.netloc)


def as_the_sdk_spells(uri: AnyUrl) -> str:
    """Adds a slash to an empty path, as the SDK does at /authorize but not at registration."""
    return str(AnyUrl(str(uri)))


def without_port(uri: AnyUrl) -> tuple[str | None, ...]:
    return uri.scheme, uri.username, uri.password, uri.host, uri.path, uri.query, uri.fragment
