"""The transport to an upstream that is a child process, with one message on each line.

Other lines, such as a banner, are skipped. An oversized message fails only the request that it
answers. If that request cannot be identified, the process is restarted.
"""

import asyncio
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio
from anyio.abc import Process
from mcp.os.posix.utilities import terminate_posix_process_tree

from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.upstream import messages
from rolegate.mcp.proxy.upstream.messages import too_large, unreadable
from rolegate.mcp.proxy.upstream.settings import UpstreamError, UpstreamSettings, warn_once

if TYPE_CHECKING:
    from rolegate.mcp.proxy.upstream.connection import Connection

_GONE = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)
_EDGE = 200  # bytes kept at each end of a long line, to find the response's id in
_VERSION = rb'(?:\s*,?\s*"jsonrpc"\s*:\s*"2\.0"\s*,?)?\s*'
_ID = rb'"id"\s*:\s*"?(\d{1,18})"?'
_ID_FIRST = re.compile(rb"\s*\{" + _VERSION + _ID + _VERSION + rb',?\s*"(?:result|error)"')
_ID_LAST = re.compile(rb"[}]" + _VERSION + rb",?\s*" + _ID + _VERSION + rb"\}\s*$")
_SKIPPED_AT_MOST = 8  # give up on a line that is this many times the size limit

# The variables that the child inherits: user, folders, locale and trusted certificates.
_HARMLESS = re.compile(
    r"HOME|LOGNAME|PATH|SHELL|TERM|USER|TMPDIR|TZ|XDG_(CACHE|CONFIG|DATA|STATE)_HOME"
    r"|LANG|LANGUAGE|LC_(ALL|COLLATE|CTYPE|MESSAGES|MONETARY|NUMERIC|TIME)"
    r"|SSL_CERT_(DIR|FILE)|(CURL|REQUESTS)_CA_BUNDLE|NODE_EXTRA_CA_CERTS"
).fullmatch
_HTTP_PROXY = re.compile("(all|http|https|no)_proxy", re.IGNORECASE).fullmatch


def _harmless_variables() -> dict[str, str]:
    """Returns the variables to pass on, including an HTTP proxy unless its URL has a password."""
    return {
        name: value
        for name, value in os.environ.items()
        if _HARMLESS(name) or (_HTTP_PROXY(name) and "@" not in value)
    }


class CommandTransport:
    def __init__(self, source: UpstreamSettings, connection: "Connection") -> None:
        self._source = source
        self._connection = connection
        self._writing = asyncio.Lock()
        self._process: Process

    async def open(self) -> None:
        env = {**_harmless_variables(), **self._source.env}
        try:
            self._process = await anyio.open_process(
                self._source.command,
                env=env,
                cwd=self._source.folder,
                stderr=self._source.stderr,
                start_new_session=True,
            )
        except OSError as error:
            raise UpstreamError("cannot be started", str(error), sent=False) from None

    async def send(self, message: Json, headers: Mapping[str, str]) -> None:
        assert self._process.stdin
        try:
            async with self._writing:
                await self._process.stdin.send(messages.encode(message) + b"\n")
        except _GONE:
            self._connection.lose(await self._ended())

    async def listen(self) -> None:
        limit = self._source.largest_message
        line, length = bytearray(), 0
        with suppress(anyio.EndOfStream, *_GONE):
            while chunk := await self._read():
                for index, part in enumerate(chunk.split(b"\n")):
                    if index:
                        self._take(bytes(line), length)
                        line, length = bytearray(), 0
                    line += part
                    length += len(part)
                    if length > limit:
                        del line[_EDGE:-_EDGE]
                if length > limit * _SKIPPED_AT_MOST:
                    self._connection.lose(too_large(limit))
                    return
        self._connection.lose(await self._ended())

    async def close(self) -> None:
        assert self._process.stdin
        with anyio.move_on_after(2), suppress(*_GONE):
            await self._process.stdin.aclose()
            await self._exit()
        await terminate_posix_process_tree(self._process)  # and its children, such as a browser
        with anyio.move_on_after(2), suppress(*_GONE):
            await self._process.aclose()

    async def _read(self) -> bytes:
        """Returns b"" once the process has exited, even if its own child holds the pipe open."""
        assert self._process.stdout
        while True:
            exited = self._process.returncode is not None
            with anyio.move_on_after(0.5):
                return await self._process.stdout.receive()
            if exited:
                return b""

    def _take(self, line: bytes, length: int) -> None:
        """Handles one line. An unreadable line fails only the request that it answers."""
        limit = self._source.largest_message
        try:
            if length <= limit:
                self._connection.receive(messages.decode(line), length)
                return
            error = too_large(limit)
        except ValueError as fault:
            if not (messages.is_message(line) or _ID_FIRST.match(line[:_EDGE])):
                if words := line[:_EDGE].decode(errors="replace").strip():
                    warn_once(f"the upstream printed a line that is not MCP: {words}")
                return
            error = unreadable(fault)
        if found := _ID_FIRST.match(line[:_EDGE]) or _ID_LAST.search(line[-_EDGE:]):
            self._connection.fail(int(found[1]), error)
        else:  # an unknown request would wait for ever, so fail them all
            self._connection.lose(error)

    async def _exit(self) -> None:
        # Not `wait`, which also waits for a grandchild to let go of the pipes.
        while self._process.returncode is None:  # noqa: ASYNC110
            await anyio.sleep(0.01)

    async def _ended(self) -> UpstreamError:
        with anyio.move_on_after(0.5):
            await self._exit()
        status = self._process.returncode
        why = "it closed its pipes" if status is None else f"it exited with status {status}"
        return UpstreamError("did not answer", why)
