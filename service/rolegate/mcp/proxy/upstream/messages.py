"""The upstream's messages: their JSON encoding, and the queue that holds those of a request."""

import asyncio
import re
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jiter import from_json
from mcp import MCPError
from mcp.types import INVALID_REQUEST

from rolegate.mcp._failures import Failure
from rolegate.mcp._time_shares import charge
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.transport import wire
from rolegate.mcp.proxy.upstream.settings import MEBIBYTE, UpstreamError, warn_once

_MOST_WAITING = 1000

Check = Callable[[], Awaitable[None]]
# Matches every escape, so that none is read from its middle. The group captures a lone surrogate.
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)
_JSON_START = re.compile(rb'\s*(?:\[\s*)?\{\s*"')


class ErrorResponse(MCPError):
    """An error that the upstream sent. Its code's meaning depends on whether that is `modern`."""

    def __init__(self, code: int, message: str, data: Any = None, *, modern: bool) -> None:
        super().__init__(code, message, data)
        self.modern = modern


@dataclass(frozen=True, slots=True)
class Notification:
    method: str
    params: Json


@dataclass(eq=False)
class InputRequest:
    """A request from the upstream to the client: for elicitation, sampling or roots."""

    method: str
    params: Json
    calls: Sequence["MessageQueue"]  # the calls that may have sent it; stdio does not say
    reply: Callable[[Json], None]  # only the first reply is sent
    _asking: asyncio.Task[None] | None = None

    def decline(self, why: str) -> None:
        self.reply({"error": {"code": INVALID_REQUEST, "message": why}})

    def ask(self, asking: Awaitable[Json]) -> None:
        """Awaits the client's answer in the background, since the call may progress meanwhile."""
        self._asking = asyncio.create_task(self._relay_answer(asking))

    async def _relay_answer(self, asking: Awaitable[Json]) -> None:
        try:
            result = await asking
            for call in self.calls:  # check them again, since the person may have been slow
                try:
                    assert call.check
                    await call.check()
                except Failure as failure:
                    call.end(failure)
                    self.decline("The call is no longer allowed")
            self.reply({"result": result})
        except MCPError as error:
            self.reply({"error": error.error.model_dump(exclude_none=True)})
        finally:
            self.decline("The client gave no answer")

    def withdraw(self) -> None:
        if self._asking:
            self._asking.cancel()


class MessageQueue:
    """One request's messages, in order.

    A full queue drops messages and never blocks, so that a slow caller cannot stall the others.
    """

    def __init__(self, most_bytes: int, check: Check | None = None) -> None:
        self.check = check  # set for a call: a tool, a prompt or a resource
        self.paused = False  # true while the client is fetching an answer
        self.ended = False
        self.on_end: Callable[[], None] | None = None
        self._room = most_bytes
        self._items: deque[tuple[Notification | InputRequest | Json | Exception, int]] = deque()
        self._reader: asyncio.Future[None] | None = None  # there is one at a time

    def put(self, item: Notification | InputRequest, size: int) -> None:
        if not self.ended and size <= self._room and len(self._items) < _MOST_WAITING:
            self._room -= size
            self._append(item, size)
        elif isinstance(item, InputRequest):
            item.decline("The client cannot be asked now")
        elif not self.ended:
            warn_once("the upstream notifies faster than a caller reads, so some are dropped")

    def end(self, outcome: Json | Exception, size: int = 0) -> None:
        if not self.ended:
            self.ended = True
            self._append(outcome, size)
            if self.on_end:
                self.on_end()

    async def next(self) -> Notification | InputRequest | Json:
        """Returns the next message. The last is the result, or raises MCPError or UpstreamError."""
        while not self._items:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        item, size = self._items.popleft()
        self._room += size
        charge(size=size)
        if isinstance(item, Exception):
            raise item
        return item

    async def result(self) -> Json:
        """Waits for the result, ignoring notifications and declining input requests."""
        try:
            while not isinstance(item := await self.next(), dict):
                if isinstance(item, InputRequest):
                    item.decline("The client cannot be asked now")
            return item
        finally:
            self.close()

    def close(self) -> None:
        """Cancels the request, if it is still running."""
        if not self.ended:
            self.end({})
        while self._items:
            if isinstance(item := self._items.popleft()[0], InputRequest):
                item.decline("The call has ended")

    def _append(self, item: Notification | InputRequest | Json | Exception, size: int) -> None:
        self._items.append((item, size))
        if self._reader and not self._reader.done():
            self._reader.set_result(None)


def encode(message: Json) -> bytes:
    return wire.encode({"jsonrpc": "2.0", **message})


def decode(data: bytes) -> Any:
    """Parses JSON leniently. Raises ValueError, also if it is nested deeper than 200 levels."""
    try:
        return from_json(data, cache_mode="keys")
    except ValueError:
        # JavaScript tolerates invalid UTF-8, and writes a lone surrogate if it truncates an emoji.
        text = data.decode("utf-8-sig", "replace")
    return from_json(_ESCAPE.sub(lambda found: "\ufffd" if found[1] else found[0], text).encode())


def is_message(data: bytes) -> bool:
    """Returns whether unreadable data was meant as JSON-RPC, and is not just a log line."""
    return bool(_JSON_START.match(data)) and b'"jsonrpc"' in data


def too_large(limit: int) -> UpstreamError:
    what = f"sent a message over the limit of {limit // MEBIBYTE} MiB"
    fix = "if that is to be expected, raise --max-message-mib (max_message_mib in gateway.toml)"
    return UpstreamError(what, fix)


def unreadable(error: ValueError) -> UpstreamError:
    if "recursion" in str(error):
        return UpstreamError("sent a message that is nested deeper than the limit of 200 levels")
    return UpstreamError("sent a message that is not JSON", str(error))
