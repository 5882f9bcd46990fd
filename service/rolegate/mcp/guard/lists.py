"""Cuts a server's lists down to what the caller may use."""

import asyncio
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from mcp.server.context import CallNext, HandlerResult
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel

from rolegate.client import InvalidRequest
from rolegate.client._interface import PolicyClient
from rolegate.mcp.guard.actors import Actor, Context
from rolegate.v1.policy_pb2 import ListAllowedToolsResponse

Section = Literal["tools", "prompts", "resources"]
Wire = dict[str, Any]

# For each list method: the catalog's section, the result's key, and the key that names an entry.
LISTS: dict[str, tuple[Section, str, str]] = {
    "tools/list": ("tools", "tools", "name"),
    "prompts/list": ("prompts", "prompts", "name"),
    "resources/list": ("resources", "resources", "uri"),
    "resources/templates/list": ("resources", "resourceTemplates", "uriTemplate"),
}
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
    checks = (client.check(actor.caller, actor.workspace, uri, {}, kind="resource") for uri in uris)
    found = []
    for uri, answer in zip(
        uris, await asyncio.gather(*checks, return_exceptions=True), strict=True
    ):
        if not isinstance(answer, BaseException):
            found += [uri] if answer.allowed else []
        elif not isinstance(answer, InvalidRequest):
            raise answer
    return found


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
