"""Refuses a tool or a prompt whose schema lacks an argument that the catalog binds.

For example, if a server renames `to` to `recipients`, the policy would check an argument that the
server ignores, and miss the one that it uses.
"""

import json
from collections.abc import Awaitable, Callable

from mcp.server.context import CallNext

from rolegate.client.interface import PolicyClient
from rolegate.mcp._failures import Refused, ThrottledLog, refused, unavailable
from rolegate.mcp.guard import lists
from rolegate.mcp.guard.protocol import Context
from rolegate.mcp.guard.requesters import Requester
from rolegate.mcp.guard.shapes import Schema, Shape
from rolegate.v1.policy_pb2 import Tool

# Returns the schema of the named tool, or None if it is not known.
SchemaLookup = Callable[[Context, str], Awaitable[Schema | None]]


class Drift:
    """Compares the catalog's entries, which it caches, with the server's schemas."""

    def __init__(self, client: PolicyClient) -> None:
        # An adapter sets these if it can find a schema without listing all the server's tools.
        self.lookup: SchemaLookup | None = None  # must not wait
        self.fetch: SchemaLookup | None = None  # may wait; used if `lookup` finds nothing
        self._client = client
        self._log = ThrottledLog()
        self._revision = ""
        self._entries: dict[tuple[str, str], Tool] = {}  # by kind and name, at `_revision`

    def refusal(self, entry: Tool, schema: Schema) -> Refused | None:
        """Returns a `tool_changed` refusal if the schema lacks a bound argument, or else None."""
        if not is_bound(entry) or (shape := Shape([schema], schema)).is_free_form:
            return None
        if not (gone := shape.lacks(entry.address_arguments, entry.selectors)):
            return None
        name, argument = (json.dumps(text, ensure_ascii=False) for text in (entry.name, gone[0]))
        cause = f"{name} does not take the argument {argument}, which the catalog checks"
        self._log.warn(name, f"{cause}; it is refused until the catalog fits the server")
        return refused("tool_changed", f"{cause}; its operator must update the catalog", gone[0])

    async def entry(self, requester: Requester, kind: str, name: str, revision: str) -> Tool:
        """Returns the catalog's entry for an allowed call, from the cache if it is current."""
        if revision != self._revision or (kind, name) not in self._entries:
            listed = await lists.list_allowed(self._client, requester)
            if listed.revision != self._revision:
                self._revision, self._entries = listed.revision, {}
            self._entries |= {("tool", each.name): each for each in listed.tools}
            self._entries |= {("prompt", each.name): each for each in listed.prompts}
        if (entry := self._entries.get((kind, name))) is None:  # the policy changed after the check
            raise unavailable()
        return entry


class ServedSchemas:
    """Finds the server's schemas on behalf of one request."""

    def __init__(self, drift: Drift, ctx: Context, call_next: CallNext) -> None:
        self.drift = drift
        self._ctx = ctx
        self._call_next = call_next

    async def cached(self, kind: str, name: str) -> Schema | None:
        lookup = self.drift.lookup
        return await lookup(self._ctx, name) if lookup and kind == "tool" else None

    async def fetch(self, kind: str, name: str) -> Schema | None:
        if self.drift.fetch and kind == "tool":
            return await self.drift.fetch(self._ctx, name)
        return (await lists.served(self._ctx, self._call_next, f"{kind}s/list")).get(name)


def is_bound(entry: Tool) -> bool:
    return bool(entry.address_arguments or entry.selectors)
