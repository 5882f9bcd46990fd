"""Reads all that a server offers: who it is, for the proxy, and its lists, for `rolegate scan`."""

from collections import defaultdict
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from mcp import types
from mcp.types.version import LATEST_PROTOCOL_VERSION
from pydantic import ValidationError

from rolegate.mcp.guard.lists import LISTS, SCANNING, WITHHELD, Section, Wire
from rolegate.mcp.proxy.agent import CLIENT_INFO
from rolegate.mcp.proxy.upstream.handshake import Hello
from rolegate.mcp.proxy.upstream.link import Link, Request
from rolegate.mcp.proxy.upstream.listing import pages
from rolegate.mcp.proxy.upstream.reconnect import Upstream
from rolegate.mcp.proxy.upstream.repair import mended
from rolegate.mcp.proxy.upstream.source import Source, warn_once

# Some servers list a tool only to a client that can answer its questions.
_ANY_CLIENT: Wire = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {}}


@dataclass
class Offering:
    name: str = ""
    # By the key of each list's result, such as "tools", and then by name.
    entries: defaultdict[str, dict[str, Wire]] = field(default_factory=lambda: defaultdict(dict))
    partial: set[Section] = field(default_factory=set)  # the server has more than it listed


async def survey(source: Source) -> Offering:
    """Nothing of it is called.

    A server that speaks both protocol revisions is asked in both. An aggregator may greet its own
    servers as it was greeted, and silently leave out those that speak the other.
    """
    source = replace(source, env={**source.env, SCANNING: "1"})
    offering = Offering()
    modern, tools = await _add(offering, source, modern=True)
    if modern and (older := (await _add(offering, source, modern=False))[1]) != tools:
        warn_once(
            f"the server lists {len(tools)} tools on protocol revision 2026-07-28 and {len(older)} "
            "on older ones, and scan has read both; --no-discover makes the proxy use an older one"
        )
    return offering


async def _add(offering: Offering, source: Source, *, modern: bool) -> tuple[bool, set[str]]:
    """Gives whether the server spoke the newer revision, and the names of its tools there."""
    tools: set[str] = set()
    async with aclosing(Upstream(source, Hello(modern, _ANY_CLIENT), private=False)) as upstream:
        link = await upstream.link()
        offering.name = server_info(link).name
        for method, (section, key, name) in LISTS.items():
            async for listed in pages(upstream, Request(method, capabilities=_ANY_CLIENT)):
                if (withheld := listed.get("_meta", {}).get(WITHHELD)) is not None:
                    offering.partial.add(section)
                    more = mended(method, LATEST_PROTOCOL_VERSION, {key: withheld})
                    listed[key] += more[key]
                found = {entry[name]: entry for entry in listed[key]}
                offering.entries[key] |= found
                tools.update(found if key == "tools" else ())
    return link.modern, tools


def server_info(link: Link) -> types.Implementation:
    match link.offer:
        case {"_meta": {types.SERVER_INFO_META_KEY: dict(info)}} | {"serverInfo": dict(info)}:
            plain = {key: str(info.get(key) or "") for key in ("name", "version")}
        case _:
            info, plain = {}, CLIENT_INFO
    try:
        return types.Implementation.model_validate(info | plain)
    except ValidationError:
        return types.Implementation.model_validate(plain)
