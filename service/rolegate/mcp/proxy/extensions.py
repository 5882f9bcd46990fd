"""The protocol extensions that the proxy lets a client and a server agree on: only MCP Apps.

It adds no method between them. A view is a resource, and what a view does is a tool call, so the
catalog decides on both. Any other extension, such as tasks, may bring methods and results that the
guard cannot check, so neither side is told that the other has it.
"""

from rolegate.mcp.guard.protocol import Json

APPS = "io.modelcontextprotocol/ui"
_VIEW_TYPE = "text/html;profile=mcp-app"
WITH_APPS: Json = {APPS: {"mimeTypes": [_VIEW_TYPE]}}
SHOWS_VIEWS: Json = {"extensions": WITH_APPS}  # the capabilities of a client with only that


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


def has_view(definition: object) -> bool:
    match definition:
        case {"_meta": {"ui": _} | {"ui/resourceUri": _}}:  # the second is the older spelling
            return True
    return False


def views_of(tool: Json) -> list[str]:
    """Returns the URI of a tool's view, once for each spelling that it uses."""
    meta = tool.get("_meta") or {}
    found = ui.get("resourceUri") if isinstance(ui := meta.get("ui"), dict) else None
    return [uri for uri in (found, meta.get("ui/resourceUri")) if isinstance(uri, str)]


def without_view(tool: Json) -> Json:
    meta = {key: value for key, value in tool["_meta"].items() if key != "ui/resourceUri"}
    if isinstance(ui := meta.get("ui"), dict):
        meta["ui"] = {key: value for key, value in ui.items() if key != "resourceUri"}
    return tool | {"_meta": meta}


def _apps_settings(capabilities: object) -> object:
    match capabilities:
        case {"extensions": dict(extensions)}:
            return extensions.get(APPS)
    return None
