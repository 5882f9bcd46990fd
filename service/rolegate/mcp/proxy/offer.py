"""A server that describes itself as the upstream does, which may differ between revisions."""

from dataclasses import dataclass
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from rolegate.mcp.proxy.upstream.link import Link
from rolegate.mcp.proxy.upstream.survey import server_info


@dataclass(frozen=True)
class Offer:
    """The handshakes with the upstream that callers of each revision will reach."""

    newer: Link
    older: Link

    def has(self, capability: str) -> bool:
        return self.newer.offers(capability) or self.older.offers(capability)


class OfferingServer(Server[Any]):
    def __init__(self, offer: Offer, **settings: Any) -> None:
        instructions = offer.newer.offer.get("instructions")
        instructions = instructions if isinstance(instructions, str) else None
        super().__init__(**dict(server_info(offer.newer)), instructions=instructions, **settings)
        self._offer = offer

    def get_capabilities(
        self, *args: Any, protocol_version: str | None = None, **settings: Any
    ) -> types.ServerCapabilities:
        """The SDK would advertise every method that has a handler."""
        found = super().get_capabilities(*args, protocol_version=protocol_version, **settings)
        modern = protocol_version in MODERN_PROTOCOL_VERSIONS
        link = self._offer.newer if modern else self._offer.older
        for name in ("prompts", "resources", "completions", "logging"):
            if not link.offers(name):
                setattr(found, name, None)
        if found.resources:
            found.resources.subscribe = link.offers("resources", "subscribe")
        return found
