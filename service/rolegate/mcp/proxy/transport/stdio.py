"""Serves one client on stdin and stdout, with one message on each line.

Both stay in blocking mode, because other processes, such as a shell, share that mode. So each is
used only when `select` reports it ready, which a regular file always is.
"""

import asyncio
import os
import select
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from mcp import MCPError, types
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.transport import wire
from rolegate.mcp.proxy.transport.session import (
    MOST_CALLS,
    Call,
    Cancelled,
    Handle,
    Session,
    cancel,
    envelope_of,
    evicted,
)
from rolegate.mcp.proxy.transport.wire import Message, Rejected
from rolegate.mcp.proxy.upstream.settings import MEBIBYTE

_STDIN, _STDOUT, _STDERR = range(3)
_CHUNK = 65536


def read_ahead(seconds: float) -> bytes:
    """Returns the client's first bytes, or none after the timeout. Pass them to `serve`."""
    return os.read(_STDIN, _CHUNK) if select.select([_STDIN], [], [], seconds)[0] else b""


async def serve(
    handle: Handle, already_read: bytes = b"", largest_message: int = 32 * MEBIBYTE
) -> None:
    """Serves until stdin ends, and redirects all other output to stderr meanwhile."""
    descriptor = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    stdin, output = _Input(), _Output(descriptor)
    client = _Client(handle, output)
    try:
        async for line in _lines(stdin, already_read, largest_message):
            if line is None:
                output.put(wire.error_reply(None, wire.too_large(largest_message)))
            elif line and not line.isspace():
                await client.take(line)
        await client.aclose()
        await output.ready()
    finally:
        stdin.close()
        output.close()
        await client.aclose()
        os.dup2(descriptor, _STDOUT)
        os.close(descriptor)


class _Client:
    """Its first request decides its protocol revision for good."""

    def __init__(self, handle: Handle, output: "_Output") -> None:
        self._handle, self._output = handle, output
        self._session = Session(handle, output)
        self._modern: bool | None = None
        self._calls: dict[Call, types.RequestId | None] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def take(self, line: bytes) -> None:
        try:
            message = wire.parse(line if line.isascii() else line.decode(errors="replace").encode())
        except Rejected as error:
            if error.request_id is not None or b'"method"' in line:  # or nobody awaits an answer
                self._output.put(wire.error_reply(error.request_id, error))
            return
        if message.method == "notifications/cancelled":
            cancel(self._calls, message)
        elif message.method is None or message.id is None:
            if not self._modern:
                await self._session.take(message)
        else:
            await self._start(message)

    async def aclose(self) -> None:
        await asyncio.sleep(0)  # requests that need no waiting still get their answers
        for call in self._calls:
            call.stop(MCPError(types.CONNECTION_CLOSED, "Connection closed"))
        await asyncio.gather(*self._tasks)
        await self._session.aclose()

    async def _start(self, message: Message) -> None:
        await self._output.ready()  # a client that does not read must not pile up answers
        if self._modern is None:
            self._modern = _has_envelope(message)
        if len(self._calls) >= MOST_CALLS:
            oldest = next(iter(self._calls))
            oldest.stop(evicted())
            del self._calls[oldest]
        call = Call(self._output, None if self._modern else self._session)
        self._calls[call] = message.id
        if message.method == "initialize":  # the next request may not wait for the answer
            await self._answer(call, message)
        else:
            task = asyncio.create_task(self._answer(call, message))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _answer(self, call: Call, message: Message) -> None:
        try:
            result = await self._run(call, message)
            self._output.put({"jsonrpc": "2.0", "id": message.id, "result": result})
        except Cancelled:
            pass
        except Exception as error:
            self._output.put(wire.error_reply(message.id, error))
        finally:
            self._calls.pop(call, None)

    async def _run(self, call: Call, message: Message) -> Json:
        if not self._modern:
            if _has_envelope(message):
                raise MCPError(types.INVALID_REQUEST, "This connection began with initialize")
            return await self._session.answer(call, message)
        if message.method == "initialize":
            requested = str((message.params or {}).get("protocolVersion"))
            data = {"supported": list(MODERN_PROTOCOL_VERSIONS), "requested": requested}
            why = "This connection began on a revision that has no initialize"
            raise MCPError(types.UNSUPPORTED_PROTOCOL_VERSION, why, data)
        return await call.run(self._handle, message, envelope_of(message), None)


def _has_envelope(message: Message) -> bool:
    meta = None if message.method == "initialize" else (message.params or {}).get("_meta")
    return isinstance(meta, dict) and types.PROTOCOL_VERSION_META_KEY in meta


async def _lines(stdin: "_Input", already_read: bytes, limit: int) -> AsyncIterator[bytes | None]:
    """Yields each line, or None as soon as one is over `limit` bytes. Its rest is skipped."""
    parts: list[bytes] = []
    length = 0
    chunk = already_read or await stdin.read()
    while chunk:
        for index, part in enumerate(chunk.split(b"\n")):
            if index:
                yield b"".join(parts)
                parts, length = [], 0
            if length + len(part) <= limit:
                parts.append(part)
            elif length <= limit:
                parts.clear()
                yield None
            length += len(part)
        chunk = await stdin.read()
    yield b"".join(parts)


class _Input:
    """Leaves stdin watched from one message to the next, which saves several system calls."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._chunk: asyncio.Future[bytes] | None = None  # set while stdin is watched

    async def read(self) -> bytes:
        if self._chunk is None:
            await asyncio.sleep(0)  # requests must run even if input never pauses
            if select.select([_STDIN], [], [], 0)[0]:
                return _read()
            _watch(_STDIN, self._loop.add_reader, self._on_ready)
        self._chunk = self._loop.create_future()
        return await self._chunk

    def close(self) -> None:
        if self._chunk:
            self._loop.remove_reader(_STDIN)
            self._chunk = None

    def _on_ready(self) -> None:
        if self._chunk and not self._chunk.done():
            self._chunk.set_result(_read())
        else:
            self.close()  # nobody is reading now


def _read() -> bytes:
    try:
        return os.read(_STDIN, _CHUNK)
    except OSError:  # as from a socket whose client left output unread
        return b""


def _watch(descriptor: int, watch: Callable[..., None], on_ready: Callable[[], None]) -> None:
    blocking = os.get_blocking(descriptor)
    watch(descriptor, on_ready)
    os.set_blocking(descriptor, blocking)  # uvloop has just changed it


class _Output:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unsent: deque[memoryview] = deque()
        self._writer: asyncio.Task[None] | None = None
        self._closed = False

    def put(self, message: Json) -> None:
        if not self._closed:
            self._unsent.append(memoryview(wire.encode(message) + b"\n"))
            if not (self._writer or self._flush()):
                self._writer = asyncio.create_task(self._write_the_rest())

    async def ready(self) -> None:
        if self._writer:
            await asyncio.wait([self._writer])

    def close(self) -> None:
        self._closed = True
        self._unsent.clear()
        if self._writer:
            self._writer.cancel()

    def _flush(self) -> bool:
        """Writes what fits without blocking, and returns whether that was everything."""
        try:
            while self._unsent and (written := self._write(self._unsent[0])):
                if rest := self._unsent.popleft()[written:]:
                    self._unsent.appendleft(rest)
        except ConnectionError:  # the client has gone, and stdin will say so
            self._unsent.clear()
        return not self._unsent

    def _write(self, data: memoryview) -> int:
        with suppress(AttributeError, OSError):  # only a recent Linux can do this
            return os.pwritev(self._descriptor, [data], -1, os.RWF_NOWAIT)
        # A pipe that is ready takes this much without blocking.
        is_ready = select.select([], [self._descriptor], [], 0)[1]
        return os.write(self._descriptor, data[: select.PIPE_BUF]) if is_ready else 0

    async def _write_the_rest(self) -> None:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        try:
            _watch(self._descriptor, loop.add_writer, ready.set)
            while not self._flush():
                ready.clear()
                await ready.wait()
        finally:
            loop.remove_writer(self._descriptor)
            self._writer = None
