"""Reads the upstream's lists: a page for a client, or all of them for `rolegate scan`."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from mcp import MCPError
from mcp.types import METHOD_NOT_FOUND
from mcp.types.version import LATEST_PROTOCOL_VERSION

from rolegate.mcp.guard.lists import LISTS, SCANNING, WITHHELD, Section
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.extensions import SHOWS_VIEWS, has_view
from rolegate.mcp.proxy.lock import INSTRUCTIONS, ServerLock
from rolegate.mcp.proxy.transport.wire import encode
from rolegate.mcp.proxy.upstream.connection import Request
from rolegate.mcp.proxy.upstream.messages import too_large
from rolegate.mcp.proxy.upstream.reconnect import HandshakeOptions, Upstream
from rolegate.mcp.proxy.upstream.repair import repaired
from rolegate.mcp.proxy.upstream.settings import UpstreamError, UpstreamSettings, warn_once

_MOST_PAGES = 1000
_PAGE_TIMEOUT = 120  # seconds, for one page
# Servers without an SDK often report an unknown method with another code, so match the text too.
_NO_SUCH_METHOD = re.compile(r"(unknown|unsupported) method|method not |not implemented", re.I)
# Some servers list a tool only to a client that can answer its questions, or show its view.
_ANSWERS: Json = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {}}
_ANY_CLIENT = _ANSWERS | SHOWS_VIEWS


async def page(upstream: Upstream, request: Request) -> Json:
    """Returns one page, not yet repaired. A list that the upstream does not implement is empty."""
    section = LISTS[request.method].section
    offered = (await upstream.connection()).offers(section)
    result: Json = {}
    try:
        if offered or section == "tools":  # some servers have tools, and forget to say so
            async with asyncio.timeout(_PAGE_TIMEOUT):
                result = await upstream.ask(request)
    except TimeoutError:
        raise UpstreamError("did not answer", f"{request.method} took too long") from None
    except MCPError as error:
        if offered and error.code != METHOD_NOT_FOUND and not _NO_SUCH_METHOD.search(error.message):
            raise
        if offered and request.method != "resources/templates/list":
            warn_once(f"the upstream offers {section}, but does not implement {request.method}")
    result["nextCursor"] = str(result.get("nextCursor") or "") or None
    if result["nextCursor"] == request.params.get("cursor"):  # the same cursor again would loop
        _end(result)
    return result


def _end(listed: Json) -> None:
    """Makes this page the last, and marks the list as incomplete if it promised more."""
    if listed.pop("nextCursor", None) is not None:
        meta = listed.get("_meta")
        listed["_meta"] = {WITHHELD: [], **(meta if isinstance(meta, dict) else {})}


async def pages(upstream: Upstream, request: Request) -> AsyncIterator[Json]:
    cursors: set[str] = set()
    size = 0
    while len(cursors) < _MOST_PAGES:
        listed = await page(upstream, request)
        if (size := size + len(encode(listed))) > upstream.source.largest_message:
            raise too_large(upstream.source.largest_message)
        if listed.get("nextCursor") in cursors:
            _end(listed)
        yield listed
        if (cursor := listed.get("nextCursor")) is None:
            return
        cursors.add(cursor)
        request = replace(request, params={"cursor": cursor})
    key = LISTS[request.method].key
    raise UpstreamError(f"has a list of {key} that is over the limit of {_MOST_PAGES:,} pages")


@dataclass
class Inventory:
    name: str = ""
    # By the key of each list's result, such as "tools", and then by name.
    entries: defaultdict[str, dict[str, Json]] = field(default_factory=lambda: defaultdict(dict))
    partial: set[Section] = field(default_factory=set)  # the server has more than it listed
    # Its instructions, and each variant of its tools and prompts.
    definitions: ServerLock = field(default_factory=lambda: ServerLock(covered=True))


async def read_inventory(source: UpstreamSettings, *, for_lock: bool = True) -> Inventory:
    """Reads the server's lists, and calls none of its tools.

    A server that speaks both protocol revisions is asked in both, because an aggregator may
    silently leave out those of its own servers that speak the other revision.

    With `for_lock`, it is asked again as clients with fewer capabilities, which may be given other
    definitions.
    """
    scanning = replace(source, env={**source.env, SCANNING: "1"})
    inventory = Inventory()
    modern, tools = await _add(inventory, scanning, modern=True)
    if modern and (older := (await _add(inventory, scanning, modern=False))[1]) != tools:
        warn_once(
            f"the server lists {len(tools)} tools on protocol revision 2026-07-28 and {len(older)} "
            "on older ones, and scan has read both; to serve an older one, use --no-discover "
            "(discover = false in gateway.toml)"
        )
    if for_lock:
        plain = Inventory(definitions=inventory.definitions)
        has_views = any(map(has_view, inventory.entries["tools"].values()))
        for capabilities in ({}, _ANSWERS, SHOWS_VIEWS) if has_views else ({},):
            for revision in (True, False) if modern else (False,):
                await _add(plain, source, modern=revision, capabilities=capabilities)
    return inventory


async def _add(
    inventory: Inventory,
    source: UpstreamSettings,
    *,
    modern: bool,
    capabilities: Json = _ANY_CLIENT,
) -> tuple[bool, set[str]]:
    """Adds one revision's lists. Returns whether it was the modern one, and the tools' names."""
    tools: set[str] = set()
    options = HandshakeOptions(modern, capabilities)
    async with aclosing(Upstream(source, options, private=False)) as upstream:
        connection = await upstream.connection()
        inventory.name = connection.server_info().name
        if text := connection.instructions():
            inventory.definitions.add(INSTRUCTIONS, text)
        for method, (section, key, name) in LISTS.items():
            async for given in pages(upstream, Request(method, capabilities=capabilities)):
                listed = repaired(method, LATEST_PROTOCOL_VERSION, given)
                if (withheld := listed.get("_meta", {}).get(WITHHELD)) is not None:
                    inventory.partial.add(section)
                    more = repaired(method, LATEST_PROTOCOL_VERSION, {key: withheld})
                    listed[key] += more[key]
                found = {entry[name]: entry for entry in listed[key]}
                inventory.entries[key] |= found
                tools.update(found if key == "tools" else ())
                if section != "resources":
                    for entry in listed[key]:
                        inventory.definitions.add((section, entry[name]), entry)
    return connection.modern, tools
