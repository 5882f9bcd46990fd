"""Cuts a server's lists down to what the caller may use."""

import asyncio
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from mcp.server.context import CallNext, HandlerResult
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel

from rolegate.client import InvalidRequest
from rolegate.client.interface import PolicyClient
from rolegate.mcp.guard.actors import Actor, Context
from rolegate.mcp.guard.shapes import Schema, schema_of_arguments
from rolegate.v1.policy_pb2 import ListAllowedToolsResponse

Section = Literal["tools", "prompts", "resources"]
Wire = dict[str, Any]
_T = TypeVar("_T")

# For each list method: the catalog's section, the result's key, and the key that names an entry.
LISTS: dict[str, tuple[Section, str, str]] = {
    "tools/list": ("tools", "tools", "name"),
    "prompts/list": ("prompts", "prompts", "name"),
    "resources/list": ("resources", "resources", "uri"),
    "resources/templates/list": ("resources", "resourceTemplates", "uriTemplate"),
}
# The guard supplies these itself.
OWN_TOOLS = WHO_AM_I, SWITCH = "whoAmI", "setActiveConnection"
# In a page's `_meta`, if entries were left out. It holds those that are hidden only because they
# do not fit the catalog. `rolegate scan` reads it.
WITHHELD = "rolegate/withheld"
# `rolegate scan` sets this variable for a server that it starts. On stdio, the guard then passes
# the lists on whole, and refuses every call.
SCANNING = "ROLEGATE_SCANNING"
_MOST_PAGES = 1000
_CHECKS_AT_ONCE = 200
_FASTMCP_PATH = re.compile(r"\{(\w+)\*\}")


async def allowed(client: PolicyClient, actor: Actor) -> ListAllowedToolsResponse:
    if not actor.workspace:
        return ListAllowedToolsResponse()
    return await client.list_tools(actor.caller, actor.workspace)


def names(listed: ListAllowedToolsResponse, section: Section) -> frozenset[str]:
    return frozenset(entry.name for entry in getattr(listed, section))


def unfiltered(actor: Actor, listed: ListAllowedToolsResponse) -> bool:
    """A dry run shows everything, wherever it would run a call."""
    return actor.audit_only and bool(actor.workspace) and not listed.HasField("refusal")


def as_catalogued(template: str) -> str:
    """FastMCP writes {path*} for {+path}."""
    return _FASTMCP_PATH.sub(r"{+\1}", template)


async def readable(
    client: PolicyClient, actor: Actor, listed: ListAllowedToolsResponse, uris: Iterable[str]
) -> frozenset[str]:
    """Which of these URIs the caller may read. Only the service matches templates."""
    if unfiltered(actor, listed):
        return frozenset(uris)
    entries = names(listed, "resources")
    exact = {entry for entry in entries if "{" not in entry}
    wanted = set(uris)
    found = wanted & exact
    stems = tuple(entry.partition("{")[0] for entry in entries - exact)
    unsure = [uri for uri in wanted - found if uri.startswith(stems)]
    for start in range(0, len(unsure), _CHECKS_AT_ONCE):
        found.update(await _readable(client, actor, unsure[start : start + _CHECKS_AT_ONCE]))
    return frozenset(found)


async def _readable(client: PolicyClient, actor: Actor, uris: Sequence[str]) -> list[str]:
    checks = (
        client.check(actor.caller, actor.workspace, uri, {}, kind="resource", probe=True)
        for uri in uris
    )
    found = []
    for uri, answer in zip(
        uris, await asyncio.gather(*checks, return_exceptions=True), strict=True
    ):
        if not isinstance(answer, BaseException):
            found += [uri] if answer.allowed else []
        elif not isinstance(answer, InvalidRequest):
            raise answer
    return found


async def served(ctx: Context, call_next: CallNext, method: str) -> dict[str, Schema]:
    """All the server's tools or prompts, with their schemas."""
    params = {key: value for key, value in (ctx.params or {}).items() if key == "_meta"}
    schemas: dict[str, Schema] = {}
    for _ in range(_MOST_PAGES):
        page = await from_server(replace(ctx, method=method, params=params), call_next)
        schemas |= {entry["name"]: schema_of(entry) for entry in page[LISTS[method][1]]}
        if page.get("nextCursor") is None:
            break
        params = params | {"cursor": page["nextCursor"]}
    return schemas


def schema_of(entry: Wire) -> Schema:
    """Of a tool or a prompt in a list."""
    schema: Schema | None = entry.get("inputSchema")
    return schema_of_arguments(entry.get("arguments") or ()) if schema is None else schema


async def usable(
    client: PolicyClient, actor: Actor, entries: Sequence[_T], section: Section, key: str
) -> Sequence[_T]:
    """For a list that a handler asks of its own server. `key` is the attribute that names each."""
    listed = await allowed(client, actor)
    if unfiltered(actor, listed):
        return entries
    if key == "uri":
        kept = await readable(client, actor, listed, (str(getattr(e, key)) for e in entries))
    else:
        kept = names(listed, section)
    spelled = as_catalogued if key == "uri_template" else str
    return [entry for entry in entries if spelled(getattr(entry, key)) in kept]


async def from_server(ctx: Context, call_next: CallNext) -> Wire:
    """The server's answer, as a copy: the original may sit in a cache, for other users."""
    return wire(await call_next(ctx))


def wire(result: HandlerResult) -> Wire:
    if isinstance(result, BaseModel):
        return result.model_dump(by_alias=True, mode="json", exclude_none=True)
    return dict(result or {})


def private(ctx: Context, result: Wire) -> Wire:
    """Overrides any server-wide cache hint, since this answer is for one caller, now."""
    if ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
        return result | {"cacheScope": "private", "ttlMs": 0}
    return result
