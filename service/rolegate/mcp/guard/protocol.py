"""Helpers for reading and writing MCP messages, shared by the guard and the proxy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mcp import MCPError
from mcp.server.connection import Connection
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.types import INVALID_PARAMS
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel

Context = ServerRequestContext[Any, Any]
Json = dict[str, Any]  # a JSON object, with its keys spelled as they are on the wire

_TASKS_EXTENSION = "io.modelcontextprotocol/tasks"


def is_modern(ctx: Context) -> bool:
    """Returns whether the request uses protocol revision 2026-07-28 or later."""
    return ctx.protocol_version in MODERN_PROTOCOL_VERSIONS


def session_of(ctx: Context) -> Connection | None:
    """Returns the request's MCP session. Revision 2026-07-28 and stateless HTTP have none."""
    connection = ctx.session._connection  # the SDK has no public accessor for this
    if is_modern(ctx) or not connection.has_standalone_channel:
        return None
    return connection


def string_param(ctx: Context, key: str) -> str:
    value = (ctx.params or {}).get(key)
    if not isinstance(value, str):
        raise MCPError(INVALID_PARAMS, f'"{key}" must be a string')
    return value


def arguments_param(ctx: Context) -> Json:
    arguments = (ctx.params or {}).get("arguments")
    if arguments is not None and not isinstance(arguments, (dict, Mapping)):
        raise MCPError(INVALID_PARAMS, '"arguments" must be an object')
    return dict(arguments or {})


def with_params(ctx: Context, **params: object) -> Context:
    return replace(ctx, params={**(ctx.params or {}), **params})


async def from_server(ctx: Context, call_next: CallNext) -> Json:
    """Passes the request on, and returns a copy of the result, as the original may be cached."""
    return as_json(await call_next(ctx))


def as_json(result: HandlerResult) -> Json:
    if type(result) is not dict and isinstance(result, BaseModel):  # the second test is slow
        return result.model_dump(by_alias=True, mode="json", exclude_none=True)
    return dict(result or {})


def uncacheable(ctx: Context, result: Json) -> Json:
    """Overrides any server-wide cache hint, because the result is for this caller only."""
    if is_modern(ctx):
        return result | {"cacheScope": "private", "ttlMs": 0}
    return result


def without_tasks(capabilities: Json) -> Json:
    """Removes tasks from a server's capabilities, since the guard refuses their methods."""
    kept = {name: offered for name, offered in capabilities.items() if name != "tasks"}
    if extensions := kept.get("extensions"):
        kept["extensions"] = {k: v for k, v in extensions.items() if k != _TASKS_EXTENSION}
    return kept


def needs_tasks(tool: Json) -> bool:
    execution = tool.get("execution")
    return isinstance(execution, dict) and execution.get("taskSupport") == "required"


def as_plain_call(tool: Json) -> Json:
    if "execution" not in tool:
        return tool
    return {name: value for name, value in tool.items() if name != "execution"}
