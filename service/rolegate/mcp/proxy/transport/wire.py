"""Reads and writes a client's JSON-RPC messages."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson
from jiter import from_json
from mcp import MCPError, types
from mcp.server._malformed import recover_request_id
from mcp.shared.jsonrpc_dispatcher import handler_exception_to_error_data
from pydantic_core import to_json

from rolegate.mcp._failures import logger
from rolegate.mcp.guard.protocol import Json


class Rejected(MCPError):
    """An error that has an HTTP status of its own. `handle` and `verify` may raise it too."""

    def __init__(
        self,
        status: int,
        message: str,
        code: int = types.INVALID_REQUEST,
        data: Any = None,
        *,
        headers: Mapping[str, str] | None = None,
        request_id: types.RequestId | None = None,
    ) -> None:
        super().__init__(code, message, data)
        self.status, self.headers, self.request_id = status, headers or {}, request_id


class Message(NamedTuple):
    """A request, a notification (which has no id), or an answer (which has no method)."""

    id: types.RequestId | None
    method: str | None
    params: Json | None
    whole: Json


def parse(data: bytes) -> Message:
    """Returns one message, or raises Rejected. Of two equal keys, the last one counts.

    The bytes are never forwarded, so a server cannot read them differently from the guard.
    """
    try:
        whole = from_json(data, cache_mode="keys")
    except ValueError:
        request_id = recover_request_id(data)
        raise Rejected(400, "Parse error", types.PARSE_ERROR, request_id=request_id) from None
    if type(whole) is not dict:
        raise Rejected(400, "A message must be one JSON object. Batches are not supported")
    given, method, params = whole.get("id"), whole.get("method"), whole.get("params")
    request_id = given if type(given) in (int, str) else None
    if type(method) is str:
        # Some clients write a notification's absent id as null.
        has_id = request_id is not None or "id" not in whole or method.startswith("notifications/")
        is_valid = has_id and (params is None or type(params) is dict)
    else:
        is_valid = method is None and ("result" in whole or "error" in whole)
    if not is_valid or whole.get("jsonrpc") != "2.0":
        raise Rejected(400, "Invalid request", request_id=request_id if method else None)
    return Message(request_id, method, params, whole)


def encode(value: object) -> bytes:
    """Returns JSON on one line. Infinity, which 1e999 parses as, becomes null."""
    try:
        return orjson.dumps(value)
    except TypeError:  # orjson is the fastest on long strings, but stops at 64-bit integers
        return to_json(value, inf_nan_mode="null")


def error_reply(request_id: types.RequestId | None, cause: Exception) -> Json:
    """Returns the answer to a failed request. An unexpected error's text goes only to the log."""
    if (error := handler_exception_to_error_data(cause)) is None:
        logger.error("a request failed", exc_info=cause)
        error = types.ErrorData(code=types.INTERNAL_ERROR, message="Internal server error")
    return {"jsonrpc": "2.0", "id": request_id, "error": error.model_dump(exclude_none=True)}


def too_large(limit: int) -> Rejected:
    return Rejected(413, f"The message is over the limit of {limit:,} bytes")
