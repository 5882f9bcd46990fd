"""Says what an endpoint offers: one server's name and capabilities, or those of the gateway."""

from collections.abc import Mapping

from mcp.types.methods import serialize_server_result
from mcp.types.version import (
    HANDSHAKE_PROTOCOL_VERSIONS,
    LATEST_HANDSHAKE_VERSION,
    MODERN_PROTOCOL_VERSIONS,
)

from rolegate.mcp.guard.protocol import Context, Json, is_modern
from rolegate.mcp.proxy import extensions
from rolegate.mcp.proxy.server import Server
from rolegate.mcp.proxy.upstream.settings import CLIENT_INFO
from rolegate.mcp.proxy.view import View

_OPTIONAL = ("prompts", "resources", "completions", "logging")


def has_method(server: Server | None, method: str) -> bool:
    """Returns False for the methods of prompts and resources, if the server offers none.

    Some servers support completions, logging and subscriptions without advertising them.
    """
    section = method.partition("/")[0]
    if not (server and server.handshakes and section in ("prompts", "resources")):
        return True
    return any(each.offers(section) for each in server.handshakes)


def server_info(view: View) -> Json:
    return view.server.info if view.server and not view.merged else CLIENT_INFO


def result(ctx: Context, view: View, instructions: Mapping[Server, str]) -> Json:
    """Returns the result of `initialize` or `server/discover`."""
    modern, version = is_modern(ctx), ctx.protocol_version
    found: Json = {"capabilities": _capabilities(view, modern)}
    if view.merged:
        told = [
            f'About the tools whose names begin with "{server.name}_":\n{text}'
            for server, text in instructions.items()
            if text
        ]
    else:
        told = list(filter(None, instructions.values()))
    if told:
        found["instructions"] = "\n\n".join(told)
    if modern:
        found["supportedVersions"] = list(MODERN_PROTOCOL_VERSIONS)
        found |= {"resultType": "complete", "cacheScope": "private", "ttlMs": 0}
    else:
        wanted = (ctx.params or {})["protocolVersion"]
        version = wanted if wanted in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION
        found |= {"protocolVersion": version, "serverInfo": server_info(view)}
    found = serialize_server_result(ctx.method, version, found)
    if offered := _extensions(view, modern):  # added last, since the older schemas lack the field
        found["capabilities"]["extensions"] = offered
    return found


def _extensions(view: View, modern: bool) -> Json:
    """Returns what any of the servers offers, of those that the caller may use."""
    offered: Json = {}
    for server in view.usable():
        if server.handshakes is None:  # then it may offer anything
            offered = {extensions.APPS: {}} | offered
        elif server.allows_views:
            handshake = server.handshakes[0 if modern else 1].handshake
            offered |= extensions.of_server(handshake.get("capabilities"))
    return offered


def _capabilities(view: View, modern: bool) -> Json:
    """Offers everything unless the one server is known, since servers can be added later."""
    handshakes = view.server.handshakes if view.server else None
    connection = handshakes[0 if modern else 1] if handshakes else None
    offered = [name for name in _OPTIONAL if connection is None or connection.offers(name)]
    found: Json = {name: {} for name in ("tools", *offered)}
    for name in found.keys() & {"tools", "prompts", "resources"}:
        found[name]["listChanged"] = modern  # the guard adds it for a session
    if "resources" in found:
        found["resources"]["subscribe"] = not connection or connection.offers(
            "resources", "subscribe"
        )
    return found
