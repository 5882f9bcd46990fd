"""What a command and a URL have in common: JSON-RPC messages go out, and others come in."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol

from pydantic_core import from_json, to_json

from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.upstream.source import MEBIBYTE, UpstreamError

# Any escape, so that none is read from its middle. The group is half of a surrogate pair, alone.
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)
_JSON_START = re.compile(rb'\s*(?:\[\s*)?\{\s*"')


class Receiver(Protocol):
    def receive(self, message: object, size: int, during: int | None = None) -> None:
        """`during` is the request in whose response the message came, if that is known."""

    def fail(self, request_id: int, error: UpstreamError) -> None: ...

    def lose(self, error: UpstreamError) -> None:
        """No request will be answered any more."""

    async def session_is_lost(self, error: Exception) -> bool:
        """If it is, later requests take a new connection."""


class Transport(Protocol):
    async def open(self) -> None: ...

    async def send(self, message: Json, headers: Mapping[str, str]) -> None:
        """May last until a request is answered. Raises UpstreamError."""

    async def listen(self) -> None:
        """Receives what does not come in response to `send`."""

    async def close(self) -> None: ...


def encode(message: Json) -> bytes:
    # 1e999 is read as infinity, which JSON lacks. At a line that is not JSON, some servers exit.
    return to_json({"jsonrpc": "2.0", **message}, inf_nan_mode="null")


def decode(data: bytes) -> Any:
    """Raises ValueError, also for nesting past 200 levels."""
    with suppress(ValueError):
        return from_json(data)
    # JavaScript reads bad bytes, and writes half an emoji where it has cut a string short.
    text = data.decode("utf-8-sig", "replace")
    return from_json(_ESCAPE.sub(lambda found: "\ufffd" if found[1] else found[0], text))


def is_message(data: bytes) -> bool:
    """Whether data that cannot be read was meant as one. A server's log may only quote one."""
    return bool(_JSON_START.match(data)) and b'"jsonrpc"' in data


def too_large(limit: int) -> UpstreamError:
    what = f"sent a message over the limit of {limit // MEBIBYTE} MiB"
    return UpstreamError(what, "raise --max-message-mib if that is to be expected")


def unreadable(error: ValueError) -> UpstreamError:
    if "recursion" in str(error):
        return UpstreamError("sent a message that is nested deeper than the limit of 200 levels")
    return UpstreamError("sent a message that is not JSON", str(error))
