"""The interface of the stdio and HTTP transports, and the JSON encoding that they share."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol

from pydantic_core import from_json, to_json

from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.upstream.settings import MEBIBYTE, UpstreamError

# Matches every escape, so that none is read from its middle. The group captures a lone surrogate.
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)
_JSON_START = re.compile(rb'\s*(?:\[\s*)?\{\s*"')


class Receiver(Protocol):
    """What a transport calls when messages arrive or fail. `Connection` implements it."""

    def receive(self, message: object, size: int, during: int | None = None) -> None:
        """Takes a message. `during` is the id of the request whose HTTP response carried it."""

    def fail(self, request_id: int, error: UpstreamError) -> None: ...

    def lose(self, error: UpstreamError) -> None:
        """Fails every open request, because the connection is gone."""

    async def session_is_lost(self, error: Exception) -> bool:
        """Returns whether the session is lost, in which case later requests reconnect."""


class Transport(Protocol):
    async def open(self) -> None: ...

    async def send(self, message: Json, headers: Mapping[str, str]) -> None:
        """Sends a message, and may wait until it is answered. Raises UpstreamError."""

    async def listen(self) -> None:
        """Receives the messages that do not arrive in a response to `send`."""

    async def close(self) -> None: ...


def encode(message: Json) -> bytes:
    # 1e999 parses as infinity, which is not JSON, and some servers exit on invalid JSON.
    return to_json({"jsonrpc": "2.0", **message}, inf_nan_mode="null")


def decode(data: bytes) -> Any:
    """Parses JSON leniently. Raises ValueError, also if it is nested deeper than 200 levels."""
    with suppress(ValueError):
        return from_json(data)
    # JavaScript tolerates invalid UTF-8, and writes a lone surrogate when it truncates an emoji.
    text = data.decode("utf-8-sig", "replace")
    return from_json(_ESCAPE.sub(lambda found: "\ufffd" if found[1] else found[0], text))


def is_message(data: bytes) -> bool:
    """Returns whether unreadable data was meant as JSON-RPC, and is not just a log line."""
    return bool(_JSON_START.match(data)) and b'"jsonrpc"' in data


def too_large(limit: int) -> UpstreamError:
    what = f"sent a message over the limit of {limit // MEBIBYTE} MiB"
    return UpstreamError(what, "raise --max-message-mib if that is to be expected")


def unreadable(error: ValueError) -> UpstreamError:
    if "recursion" in str(error):
        return UpstreamError("sent a message that is nested deeper than the limit of 200 levels")
    return UpstreamError("sent a message that is not JSON", str(error))
