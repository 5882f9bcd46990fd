"""Reads stdin and writes stdout on the event loop, where the SDK would use threads.

Both stay in blocking mode, because other processes, such as a shell, share that mode. So each is
used only when `select` reports it ready, which a regular file always is.
"""

import os
import select
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

import anyio
from mcp.server.stdio import stdio_server

_STDIN, _STDOUT, _STDERR = range(3)
_CHUNK = 65536


def read_ahead(seconds: float) -> bytes:
    """Returns the client's first bytes, or none after the timeout. Pass them to `streams`."""
    return os.read(_STDIN, _CHUNK) if select.select([_STDIN], [], [], seconds)[0] else b""


@asynccontextmanager
async def streams(already_read: bytes) -> AsyncIterator[tuple[Any, Any]]:
    """Yields the SDK's message streams, and redirects all other output to stderr meanwhile."""
    wire = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        async with stdio_server(cast(Any, _lines(already_read)), cast(Any, _Output(wire))) as both:
            yield both
    finally:
        os.dup2(wire, _STDOUT)
        os.close(wire)


async def _lines(already_read: bytes) -> AsyncIterator[str]:
    line = bytearray()
    chunk = already_read or await _read()
    while chunk:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield (line + end).decode(errors="replace")
            line.clear()
        line += rest
        chunk = await _read()
    if line:
        yield line.decode(errors="replace")


async def _read() -> bytes:
    while not select.select([_STDIN], [], [], 0)[0]:
        await anyio.wait_readable(_STDIN)
    with suppress(ConnectionError):  # a socket raises this if the client left output unread
        return os.read(_STDIN, _CHUNK)
    return b""


class _Output:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    async def write(self, text: str) -> None:
        rest = memoryview(text.encode())
        with suppress(ConnectionError):  # the client has gone, and stdin will say so
            while rest:
                if select.select([], [self._descriptor], [], 0)[1]:
                    # A pipe that is ready takes this much without blocking.
                    rest = rest[os.write(self._descriptor, rest[: select.PIPE_BUF]) :]
                else:
                    await anyio.wait_writable(self._descriptor)

    async def flush(self) -> None:
        """Does nothing, since writes are not buffered."""
