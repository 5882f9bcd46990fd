"""Refuses a tool or a prompt whose schema lacks an argument that the catalog binds.

For example, if a server renames `to` to `recipients`, the policy would check an argument that the
server ignores, and miss the one that it uses.
"""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from mcp.server.context import CallNext

from rolegate.client.interface import PolicyClient
from rolegate.mcp._failures import Refused, ThrottledLog, refused, unavailable
from rolegate.mcp.guard.protocol import Context, Json, from_server
from rolegate.mcp.guard.requesters import Requester
from rolegate.mcp.guard.shapes import Schema, Shape, schema_of_arguments
from rolegate.v1.policy_pb2 import ListAllowedToolsResponse, Tool

# Returns the schema of the named tool, or None if it is not known.
SchemaLookup = Callable[[Context, str], Awaitable[Schema | None]]
CatalogEntries = dict[tuple[str, str], Tool]  # by section ("tools" or "prompts") and name
_MOST_PAGES = 1000


class Drift:
    """Compares the catalog's entries, which it caches, with the server's schemas."""

    def __init__(self, client: PolicyClient) -> None:
        # These are set if the server can find a schema without listing all its tools.
        self.lookup: SchemaLookup | None = None  # must not wait
        self.fetch: SchemaLookup | None = None  # may wait; used if `lookup` finds nothing
        self._client = client
        self._log = ThrottledLog()
        self._revision = ""
        self._entries: CatalogEntries = {}  # as of `_revision`
        # The kind, name and revision of each called entry that binds nothing, and so cannot drift.
        self.unbound: set[tuple[str, str, str]] = set()

    def refusal(self, entry: Tool, schema: Schema) -> Refused | None:
        """Returns a `tool_changed` refusal if the schema lacks a bound argument, or else None."""
        if not is_bound(entry) or (shape := Shape([schema], schema)).is_free_form:
            return None
        selectors = *entry.selectors, *entry.approval_selectors
        if not (gone := shape.lacks(entry.address_arguments, selectors)):
            return None
        name, argument = (json.dumps(text, ensure_ascii=False) for text in (entry.name, gone[0]))
        cause = f"{name} does not take the argument {argument}, which the catalog checks"
        self._log.warn(name, f"{cause}; it is refused until the catalog fits the server")
        return refused("tool_changed", f"{cause}; its operator must update the catalog", gone[0])

    async def entry(self, requester: Requester, kind: str, name: str, revision: str) -> Tool:
        """Returns the catalog's entry for an allowed call, from the cache if it is current."""
        key = f"{kind}s", name
        if revision != self._revision or key not in self._entries:
            listed = await self._client.list_tools(requester.caller, requester.workspace)
            if listed.revision != self._revision:
                self._revision, self._entries, self.unbound = listed.revision, {}, set()
            self._entries |= catalog_entries(listed)
        if key not in self._entries:  # the policy changed after the check
            raise unavailable()
        if not is_bound(entry := self._entries[key]):
            self.unbound.add((kind, name, self._revision))
        return entry


@dataclass(slots=True)
class ServedSchemas:
    """Finds the server's schemas on behalf of one request."""

    drift: Drift
    ctx: Context
    call_next: CallNext

    async def check(self, kind: str, entry: Tool, *, may_list: bool) -> bool:
        """Raises Refused if the entry has drifted. Returns whether the server had to be asked."""
        lookup, fetch = (self.drift.lookup, self.drift.fetch) if kind == "tool" else (None, None)
        schema = await lookup(self.ctx, entry.name) if lookup else None
        must_ask = schema is None and may_list
        if must_ask and fetch:
            schema = await fetch(self.ctx, entry.name)
        elif must_ask:
            schema = (await self.listed(f"{kind}s")).get(entry.name)
        if schema is not None and (changed := self.drift.refusal(entry, schema)):
            raise changed
        return must_ask

    async def listed(self, section: str) -> dict[str, Schema]:
        """Returns the schemas of all the server's tools or prompts, by name."""
        params = {key: value for key, value in (self.ctx.params or {}).items() if key == "_meta"}
        schemas: dict[str, Schema] = {}
        for _ in range(_MOST_PAGES):
            request = replace(self.ctx, method=f"{section}/list", params=params)
            page = await from_server(request, self.call_next)
            schemas |= {entry["name"]: schema_of(entry) for entry in page[section]}
            if page.get("nextCursor") is None:
                break
            params = params | {"cursor": page["nextCursor"]}
        return schemas


def schema_of(entry: Json) -> Schema:
    """Returns the schema of a listed tool, or one made from a listed prompt's arguments."""
    schema: Schema | None = entry.get("inputSchema")
    return schema_of_arguments(entry.get("arguments") or ()) if schema is None else schema


def catalog_entries(listed: ListAllowedToolsResponse) -> CatalogEntries:
    return {(part, e.name): e for part in ("tools", "prompts") for e in getattr(listed, part)}


def is_bound(entry: Tool) -> bool:
    return bool(entry.address_arguments or entry.selectors or entry.approval_selectors)
