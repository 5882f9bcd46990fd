"""Opens a connection, in whichever protocol revision the upstream speaks.

If a server refuses or ignores `server/discover`, or exits on it, `initialize` is tried instead.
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

from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.upstream.connection import Connection, Request
from rolegate.mcp.proxy.upstream.settings import CLIENT_INFO, UpstreamError

_START_TIMEOUT = 120  # seconds; npx and uvx may first have to download the server
_IGNORED_AFTER = 3  # seconds of silence after `server/discover`


@dataclass(frozen=True)
class HandshakeOptions:
    """The revision to try first, and the client capabilities to declare."""

    modern: bool = True
    capabilities: Json = field(default_factory=dict)


async def connect(
    new_connection: Callable[[], Connection], options: HandshakeOptions, *, discover: bool
) -> Connection:
    """Tries each handshake on a new connection, since a failed one may kill the server.

    Raises UpstreamError if none works.
    """
    ways = [_discover, _initialize] if options.modern else [_initialize, _discover]
    failures = {}
    for way in ways if discover else [_initialize]:
        connection = new_connection()
        await connection.open()
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                await way(connection, options)
            return connection
        except BaseException as error:
            await connection.close()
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
    why = f"it was silent for {_START_TIMEOUT} seconds"
    return UpstreamError("cannot be reached", why, sent=False)


async def _discover(connection: Connection, options: HandshakeOptions) -> None:
    """Sends `server/discover`, and also `initialize` if no valid answer comes soon.

    Silence can mean an older server, or a modern one that is slow to start.
    """
    probe = asyncio.ensure_future(connection.start(Request("server/discover")).result())
    try:
        await asyncio.wait([probe], timeout=_IGNORED_AFTER)
        if not _adopt(connection, probe):
            try:
                await _initialize(connection, options)
            except MCPError:
                if not _adopt(connection, probe):
                    raise
    finally:
        probe.cancel()


def _adopt(connection: Connection, probe: asyncio.Future[Json]) -> bool:
    """Switches the connection to the modern revision if the probe shows that it is supported."""
    if not probe.done() or probe.exception():
        return False
    versions = probe.result().get("supportedVersions")
    if not isinstance(versions, list) or MODERN_PROTOCOL_VERSIONS[-1] not in versions:
        return False
    connection.version, connection.handshake = MODERN_PROTOCOL_VERSIONS[-1], probe.result()
    return True


async def _initialize(connection: Connection, options: HandshakeOptions) -> None:
    params = {
        "protocolVersion": LATEST_HANDSHAKE_VERSION,
        "capabilities": options.capabilities,
        "clientInfo": CLIENT_INFO,
    }
    connection.handshake = await connection.start(Request("initialize", params)).result()
    version = connection.handshake.get("protocolVersion")
    is_known = version in HANDSHAKE_PROTOCOL_VERSIONS
    connection.version = str(version) if is_known else LATEST_HANDSHAKE_VERSION
    await connection.notify("notifications/initialized")
