"""Reads the upstream's lists, a page at a time or whole."""

import asyncio
import re
from collections.abc import AsyncIterator
from dataclasses import replace

from mcp import MCPError
from mcp.types import METHOD_NOT_FOUND
from mcp.types.version import LATEST_PROTOCOL_VERSION
from pydantic_core import to_json

from rolegate.mcp.guard.lists import LISTS, WITHHELD
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.upstream.connection import Request
from rolegate.mcp.proxy.upstream.reconnect import Upstream
from rolegate.mcp.proxy.upstream.repair import repaired
from rolegate.mcp.proxy.upstream.settings import UpstreamError, warn_once
from rolegate.mcp.proxy.upstream.transport import too_large

_MOST_PAGES = 1000
_PAGE_TIMEOUT = 120  # seconds, for one page
# Servers without an SDK often report an unknown method with another code, so match the text too.
_NO_SUCH_METHOD = re.compile(r"(unknown|unsupported) method|method not |not implemented", re.I)


async def page(upstream: Upstream, request: Request, version: str) -> Json:
    """Returns one repaired page. A list that the upstream does not implement is empty."""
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
    result = repaired(request.method, version, result)
    if result.get("nextCursor") == request.params.get("cursor"):  # the same cursor again would loop
        _end(result)
    return result


def _end(listed: Json) -> None:
    """Makes this page the last, and marks the list as incomplete if it promised more."""
    if listed.pop("nextCursor", None) is not None:
        listed["_meta"] = {WITHHELD: [], **listed.get("_meta", {})}


async def all_entries(upstream: Upstream, request: Request) -> list[Json]:
    _, key, name = LISTS[request.method]
    return [
        *{e[name]: e async for listed in pages(upstream, request) for e in listed[key]}.values()
    ]


async def pages(upstream: Upstream, request: Request) -> AsyncIterator[Json]:
    cursors: set[str] = set()
    size = 0
    while len(cursors) < _MOST_PAGES:
        listed = await page(upstream, request, LATEST_PROTOCOL_VERSION)
        if (size := size + len(to_json(listed))) > upstream.source.largest_message:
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
