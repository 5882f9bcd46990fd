"""Opens a connection, in whichever protocol revision the upstream speaks.

A server that exits at `server/discover`, refuses it or ignores it gets the older handshake.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from mcp import MCPError
from mcp.types.version import (
    HANDSHAKE_PROTOCOL_VERSIONS,
    LATEST_HANDSHAKE_VERSION,
    MODERN_PROTOCOL_VERSIONS,
)

from rolegate.mcp.guard.lists import Wire
from rolegate.mcp.proxy.agent import CLIENT_INFO
from rolegate.mcp.proxy.upstream.link import Link, Request
from rolegate.mcp.proxy.upstream.source import UpstreamError

_STARTING = 120  # seconds; npx and uvx may first have to download the server
_IGNORED_AFTER = 3  # seconds of silence after `server/discover`


@dataclass(frozen=True)
class Hello:
    """How to greet the upstream. Some serve each revision differently, so it is the caller's."""

    modern: bool = True
    capabilities: Wire = field(default_factory=dict)


async def connect(new_link: Callable[[], Link], hello: Hello, *, discover: bool) -> Link:
    """Raises UpstreamError. A second attempt starts afresh: the first may have ended the server."""
    ways = [_discover, _initialize] if hello.modern else [_initialize, _discover]
    failures = {}
    for way in ways if discover else [_initialize]:
        link = new_link()
        await link.open()
        try:
            async with asyncio.timeout(_STARTING):
                await way(link, hello)
            return link
        except BaseException as error:
            await link.close()
            if not isinstance(error, TimeoutError | MCPError | UpstreamError):
                raise
            failures[way] = error
    raise _unreachable(failures[_initialize])


def _unreachable(error: Exception) -> UpstreamError:
    if isinstance(error, UpstreamError):
        what = error.what if error.status else "cannot be reached"
        return UpstreamError(what, error.why or f"it {error.what}", sent=False)
    if isinstance(error, MCPError):
        return UpstreamError("refused the handshake", str(error), sent=False)
    return UpstreamError("cannot be reached", f"it was silent for {_STARTING} seconds", sent=False)


async def _discover(link: Link, hello: Hello) -> None:
    """An older server may answer with an error, or not at all; a newer one may be slow to start."""
    probe = asyncio.ensure_future(link.start(Request("server/discover")).result())
    try:
        await asyncio.wait([probe], timeout=_IGNORED_AFTER)
        if not _adopt(link, probe):
            try:
                await _initialize(link, hello)
            except MCPError:
                if not _adopt(link, probe):
                    raise
    finally:
        probe.cancel()


def _adopt(link: Link, probe: asyncio.Future[Wire]) -> bool:
    if not probe.done() or probe.exception():
        return False
    versions = probe.result().get("supportedVersions")
    if not isinstance(versions, list) or MODERN_PROTOCOL_VERSIONS[-1] not in versions:
        return False
    link.version, link.offer = MODERN_PROTOCOL_VERSIONS[-1], probe.result()
    return True


async def _initialize(link: Link, hello: Hello) -> None:
    params = {
        "protocolVersion": LATEST_HANDSHAKE_VERSION,
        "capabilities": hello.capabilities,
        "clientInfo": CLIENT_INFO,
    }
    link.offer = await link.start(Request("initialize", params)).result()
    version = link.offer.get("protocolVersion")
    link.version = version if version in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION
    await link.notify("notifications/initialized")
