"""The gateway's URLs. Nothing here depends on which workspaces exist."""

import re
from collections.abc import Collection
from urllib.parse import quote, unquote

from rolegate.gateway.settings import Settings
from rolegate.mcp.oauth import Resource
from rolegate.model import names
from rolegate.model.errors import Error, Malformed
from rolegate.pages.urls import origin_of, own_url
from rolegate.server.listeners import Listener

_PATH = re.compile(r"(?:/w/([^/]+))?/mcp(?:/([^/]+))?/?").fullmatch


def workspace_path(workspace: str) -> str:
    return f"/w/{quote(workspace, safe='@:+')}"


def scim_url(url: str, workspace: str) -> str:
    return f"{url}{workspace_path(workspace)}/scim/v2"


def public_url(settings: Settings, listener: Listener) -> str:
    """Returns the origin at which clients know the gateway."""
    if settings.url:
        return settings.url
    try:
        return origin_of(own_url("url", f"{'https' if settings.tls_cert else 'http'}://{listener}"))
    except ValueError:
        raise Error(f"OAuth does not work at {listener}: listen on 127.0.0.1, or set url") from None


class Endpoints:
    """Has /mcp if the gateway serves one `workspace`, and otherwise /w/WORKSPACE/mcp."""

    def __init__(self, url: str, workspace: str, servers: Collection[str]) -> None:
        self.url, self.workspace, self.servers = url, workspace, servers

    def url_of(self, workspace: str) -> str:
        """Returns the URL at which a workspace has every server."""
        return f"{self.url}{'' if self.workspace else workspace_path(workspace)}/mcp"

    def find(self, workspace: str = "", server: str = "") -> Resource | None:
        """Returns the endpoint whose path names this workspace and server, or leaves them out."""
        if bool(workspace) == bool(self.workspace) or (server and server not in self.servers):
            return None
        try:
            workspace = self.workspace or names.workspace(workspace)
        except Malformed:
            return None
        url = self.url_of(workspace)
        return Resource(f"{url}/{server}" if server else url, workspace, server)

    def at(self, url: str) -> Resource | None:
        parts = _PATH(url, len(self.url)) if url.startswith(self.url) else None
        return parts and self.find(*map(unquote, parts.groups("")))
