"""Reads all the tools, prompts and resources that a server lists, for `rolegate scan`."""

from collections import defaultdict
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from mcp.types.version import LATEST_PROTOCOL_VERSION

from rolegate.mcp.guard.lists import LISTS, SCANNING, WITHHELD, Section
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.upstream.connection import Request
from rolegate.mcp.proxy.upstream.handshake import HandshakeOptions
from rolegate.mcp.proxy.upstream.listing import pages
from rolegate.mcp.proxy.upstream.reconnect import Upstream
from rolegate.mcp.proxy.upstream.repair import repaired
from rolegate.mcp.proxy.upstream.settings import UpstreamSettings, warn_once

# Some servers list a tool only to a client that can answer its questions.
_ANY_CLIENT: Json = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {}}


@dataclass
class Inventory:
    name: str = ""
    # By the key of each list's result, such as "tools", and then by name.
    entries: defaultdict[str, dict[str, Json]] = field(default_factory=lambda: defaultdict(dict))
    partial: set[Section] = field(default_factory=set)  # the server has more than it listed


async def read_inventory(source: UpstreamSettings) -> Inventory:
    """Reads the server's lists, and calls none of its tools.

    A server that speaks both protocol revisions is asked in both, because an aggregator may
    silently leave out those of its own servers that speak the other revision.
    """
    source = replace(source, env={**source.env, SCANNING: "1"})
    inventory = Inventory()
    modern, tools = await _add(inventory, source, modern=True)
    if modern and (older := (await _add(inventory, source, modern=False))[1]) != tools:
        warn_once(
            f"the server lists {len(tools)} tools on protocol revision 2026-07-28 and {len(older)} "
            "on older ones, and scan has read both; --no-discover makes the proxy use an older one"
        )
    return inventory


async def _add(
    inventory: Inventory, source: UpstreamSettings, *, modern: bool
) -> tuple[bool, set[str]]:
    """Adds one revision's lists. Returns whether it was the modern one, and the tools' names."""
    tools: set[str] = set()
    options = HandshakeOptions(modern, _ANY_CLIENT)
    async with aclosing(Upstream(source, options, private=False)) as upstream:
        connection = await upstream.connection()
        inventory.name = connection.server_info().name
        for method, (section, key, name) in LISTS.items():
            async for listed in pages(upstream, Request(method, capabilities=_ANY_CLIENT)):
                if (withheld := listed.get("_meta", {}).get(WITHHELD)) is not None:
                    inventory.partial.add(section)
                    more = repaired(method, LATEST_PROTOCOL_VERSION, {key: withheld})
                    listed[key] += more[key]
                found = {entry[name]: entry for entry in listed[key]}
                inventory.entries[key] |= found
                tools.update(found if key == "tools" else ())
    return connection.modern, tools
