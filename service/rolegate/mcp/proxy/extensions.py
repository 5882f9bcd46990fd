"""The protocol extensions that the proxy lets a client and a server agree on: only MCP Apps.

It adds no method between them. A view is a resource, and what a view does is a tool call, so the
catalog decides on both. Any other extension, such as tasks, may bring methods and results that the
guard cannot check, so neither side is told that the other has it.
"""

from rolegate.mcp.guard.protocol import Json

APPS = "io.modelcontextprotocol/ui"
_VIEW_TYPE = "text/html;profile=mcp-app"
_VIEW_KEYS = ("ui", "ui/resourceUri")  # in a tool's `_meta`; the second is the older spelling
WITH_APPS: Json = {APPS: {"mimeTypes": [_VIEW_TYPE]}}


def of_client(capabilities: object) -> Json:
    """Returns the extensions to declare for a client.

    Settings are cut down to the known ones, since each variant can cost an upstream of its own.
    """
    match _apps_settings(capabilities):
        case {"mimeTypes": list(types)} if _VIEW_TYPE in (str(t).replace(" ", "") for t in types):
            return WITH_APPS
        case dict():
            return {APPS: {}}
    return {}


def of_server(capabilities: object) -> Json:
    """Returns the extensions to offer for a server."""
    return {APPS: settings} if isinstance(settings := _apps_settings(capabilities), dict) else {}


def split_view(tool: Json) -> tuple[Json, Json]:
    """Returns a tool as a client without MCP Apps may get it, and what names its view, if any."""
    meta = tool.get("_meta") or {}
    rest = {key: value for key, value in meta.items() if key not in _VIEW_KEYS}
    return tool | {"_meta": rest}, {key: meta[key] for key in _VIEW_KEYS if key in meta}


def _apps_settings(capabilities: object) -> object:
    match capabilities:
        case {"extensions": dict(extensions)}:
            return extensions.get(APPS)
    return None
