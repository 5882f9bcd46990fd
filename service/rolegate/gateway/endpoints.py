"""The URLs of the gateway's MCP endpoints. Nothing here depends on which workspaces exist."""

import re
from collections.abc import Collection
from urllib.parse import quote, unquote

from rolegate.mcp.oauth import Resource
from rolegate.model import names
from rolegate.model.errors import Malformed

_PATH = re.compile(r"(?:/w/([^/]+))?/mcp(?:/([^/]+))?/?").fullmatch


def workspace_path(workspace: str) -> str:
    return f"/w/{quote(workspace, safe='@:+')}"


class Endpoints:
    """Has /mcp if the gateway serves one `workspace`, and otherwise /w/WORKSPACE/mcp."""

    def __init__(self, url: str, workspace: str, servers: Collection[str]) -> None:
        self._url, self._workspace, self._servers = url, workspace, servers

    def url_of(self, workspace: str) -> str:
        """Returns the URL at which a workspace has every server."""
        return f"{self._url}{'' if self._workspace else workspace_path(workspace)}/mcp"

    def at_path(self, path: str) -> Resource | None:
        """Takes a path with its escapes, since a workspace's name may hold a slash."""
        if not (parts := _PATH(path)):
            return None
        segment, server = parts.groups("")
        if bool(segment) == bool(self._workspace) or (server and server not in self._servers):
            return None
        try:
            workspace = self._workspace or names.workspace(unquote(segment, errors="strict"))
        except (Malformed, UnicodeError):
            return None
        url = self.url_of(workspace)
        return Resource(f"{url}/{server}" if server else url, workspace, server)

    def at_url(self, url: str) -> Resource | None:
        return self.at_path(url[len(self._url) :]) if url.startswith(f"{self._url}/") else None
