"""The transport to an upstream that is a child process, with one message on each line.

Other lines, such as a banner, are skipped. An oversized message fails only the request that it
answers. If that request cannot be identified, the process is restarted.
"""

import asyncio
import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import IO, TYPE_CHECKING, Any, cast

from mcp.os.posix.utilities import terminate_posix_process_tree

from rolegate.common.semaphores import Semaphores
from rolegate.mcp._time_shares import current_person
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.upstream import messages
from rolegate.mcp.proxy.upstream.memory import memory_of
from rolegate.mcp.proxy.upstream.messages import too_large, unreadable
from rolegate.mcp.proxy.upstream.settings import UpstreamError, UpstreamSettings, warn_once

if TYPE_CHECKING:
    from rolegate.mcp.proxy.upstream.connection import Connection

_EDGE = 200  # bytes kept at each end of a long line, to find the response's id in
_VERSION = rb'(?:\s*,?\s*"jsonrpc"\s*:\s*"2\.0"\s*,?)?\s*'
_ID = rb'"id"\s*:\s*"?(\d{1,18})"?'
_ID_FIRST = re.compile(rb"\s*\{" + _VERSION + _ID + _VERSION + rb',?\s*"(?:result|error)"')
_ID_LAST = re.compile(rb"[}]" + _VERSION + rb",?\s*" + _ID + _VERSION + rb"\}\s*$")
_MOST_LOGGED = 20  # lines that are not MCP, for each process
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


def _handed_over(pipe: IO[bytes]) -> IO[bytes]:
    """Returns the pipe as a file that the running loop closes exactly once.

    uvloop closes the descriptor and then the file. By then the number may be another thread's.
    """
    by_file = isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop)
    with pipe:
        return open(os.dup(pipe.fileno()), pipe.mode, buffering=0, closefd=by_file)


class _Process:
    """A child process. Popen starts it without copying our memory, as uvloop's own way would."""

    def __init__(self, source: UpstreamSettings) -> None:
        self._child = subprocess.Popen(  # noqa: S603
            source.command,
            env={**_harmless_variables(), **source.env},
            cwd=source.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=source.stderr,
            bufsize=0,
            start_new_session=True,
        )
        self.pid = self._child.pid

    @cached_property
    def stdin(self) -> IO[bytes]:
        return _handed_over(cast(IO[bytes], self._child.stdin))

    @cached_property
    def stdout(self) -> IO[bytes]:
        return _handed_over(cast(IO[bytes], self._child.stdout))

    @property
    def returncode(self) -> int | None:
        return self._child.poll()

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.returncode is None:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)


class CommandTransport(asyncio.Protocol):
    """The protocol of both pipes. A message costs no task and no timer, unless a pipe is full."""

    def __init__(self, source: UpstreamSettings, connection: "Connection") -> None:
        self._source = source
        self._connection = connection
        self._writable, self._turn = asyncio.Event(), asyncio.Lock()
        self._own_turn = Semaphores()  # so that people take turns at a shared pipe
        self._pipe_closed = asyncio.Event()
        self._waiting = 0  # messages that are waiting for room in the pipe
        self._line = bytearray()
        self._length = 0  # of the line, whose middle is dropped if it is too long
        self._is_paused = False
        self._stray_lines = 0
        self._pipes: list[asyncio.BaseTransport] = []
        self._process: _Process
        self._stdin: asyncio.WriteTransport

    async def open(self) -> None:
        try:
            process = self._process = _Process(self._source)
        except OSError as error:
            raise UpstreamError("cannot be started", str(error), sent=False) from None
        loop = asyncio.get_running_loop()
        self._writable.set()
        try:
            await loop.connect_write_pipe(lambda: self, process.stdin)
            await loop.connect_read_pipe(lambda: self, process.stdout)
        except BaseException:
            await self.close()
            raise

    def memory(self) -> int:
        return memory_of(self._process.pid)

    def send_now(self, message: Json) -> bool:
        """Sends a message if that needs no waiting, and returns whether it did."""
        if is_free := self._writable.is_set() and not self._waiting:
            self._write(message)
        return is_free

    async def send(self, message: Json, headers: Mapping[str, str]) -> None:
        self._waiting += 1
        try:
            # Without the lock, every sender would wake each time that one can write.
            async with self._own_turn.of(current_person()), self._turn:
                await self._writable.wait()
                self._write(message)
        finally:
            self._waiting -= 1

    async def listen(self) -> None:
        """Waits until the process ends, even if a child of its own holds the pipes open."""
        exited = False
        while not (exited or self._pipe_closed.is_set()):
            exited = self._process.returncode is not None  # its last output may still be coming
            with suppress(TimeoutError):
                async with asyncio.timeout(5 if exited and self._is_paused else 0.5):
                    await self._pipe_closed.wait()
        await self._process.wait(0.5)
        status = self._process.returncode
        why = "it closed its pipes" if status is None else f"it exited with status {status}"
        self._connection.lose(UpstreamError("did not answer", why))

    async def close(self) -> None:
        if self._pipes:
            self._stdin.close()
            await self._process.wait(2)
        await terminate_posix_process_tree(cast(Any, self._process))  # and a browser, for example
        await self._process.wait(2)
        if self._pipes and self._stdin.get_write_buffer_size():
            self._stdin.abort()
        for pipe in self._pipes:
            pipe.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._pipes.append(transport)
        self._stdin = cast(asyncio.WriteTransport, self._pipes[0])

    def eof_received(self) -> None:
        self._pipe_closed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._writable.set()
        if exc:  # a server may close its stdin and still answer, as long as no message is lost
            self._pipe_closed.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        limit, start, pace = self._source.largest_message, 0, self._connection.pace
        while (end := data.find(b"\n", start)) >= 0:
            line, length = data[start:end], self._length + end - start
            if self._length:
                line, self._line, self._length = b"".join((self._line, line)), bytearray(), 0
            pace.count(1, length)
            self._take(line, length)
            start = end + 1
            if pause := pace.pause():
                self._is_paused = True
                cast(asyncio.ReadTransport, self._pipes[1]).pause_reading()
                asyncio.get_running_loop().call_later(pause, self._read_on, data[start:])
                return
        self._line += data[start:]
        self._length += len(data) - start
        if self._length > limit:
            del self._line[_EDGE:-_EDGE]
            if self._length > limit * _SKIPPED_AT_MOST:
                self._connection.lose(too_large(limit))

    def _read_on(self, unread: bytes) -> None:
        self._is_paused, stdout = False, cast(asyncio.ReadTransport, self._pipes[1])
        if not stdout.is_closing():
            stdout.resume_reading()
            self.data_received(unread)

    def _write(self, message: Json) -> None:
        if self._stdin.is_closing():
            self._pipe_closed.set()
        else:
            self._stdin.write(messages.encode(message) + b"\n")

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
                words = line[:_EDGE].decode(errors="replace").strip()
                if words and self._stray_lines < _MOST_LOGGED:
                    self._stray_lines += 1
                    warn_once(f"the upstream printed a line that is not MCP: {words}")
                return
            error = unreadable(fault)
        if found := _ID_FIRST.match(line[:_EDGE]) or _ID_LAST.search(line[-_EDGE:]):
            self._connection.fail(int(found[1]), error)
        else:  # an unknown request would wait for ever, so fail them all
            self._connection.lose(error)
