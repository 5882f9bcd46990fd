"""Turns what an MCP server lists into entries, named as a catalog would name them."""

from dataclasses import dataclass, field
from typing import Any

from rolegate.mcp.guard.lists import OWN_TOOLS
from rolegate.mcp.guard.shapes import Schema, schema_of_arguments
from rolegate.mcp.proxy.naming import prefix_of
from rolegate.mcp.proxy.upstream.inventory import Inventory
from rolegate.model.catalog import TEMPLATE_VARIABLE, Catalog, Entry, Kind


@dataclass(frozen=True)
class ListedEntry:
    kind: Kind
    name: str
    own_name: str  # without the server's prefix
    description: str
    schema: Schema = field(compare=False)
    read_only_hint: bool | None = None

    def report(self) -> dict[str, object]:
        return {
            "kind": self.kind,
            "name": self.name,
            "description": self.description,
            "arguments": list(self.schema.get("properties", ())),
            "read_only_hint": self.read_only_hint,
        }

    def entry_in(self, catalog: Catalog) -> Entry | None:
        if self.kind == "resource" and "{" not in self.name:
            return (catalog.resource(self.name) or (None,))[0]
        return catalog.section(self.kind).get(self.name)


def entries(offering: Inventory, server: str | None) -> list[ListedEntry]:
    """Returns the server's entries, without the guard's own tools, which no catalog lists."""

    def entry(kind: Kind, name: str, given: dict[str, Any], schema: Schema) -> ListedEntry:
        hint = _read_only_hint(given) if kind == "tool" else None
        description = given.get("description") or ""
        return ListedEntry(kind, prefix_of(server) + name, name, description, schema, hint)

    found = [
        entry("tool", tool["name"], tool, tool["inputSchema"])
        for tool in offering.entries["tools"].values()
        if tool["name"] not in OWN_TOOLS
    ]
    found += [
        entry("prompt", prompt["name"], prompt, schema_of_arguments(prompt.get("arguments") or []))
        for prompt in offering.entries["prompts"].values()
    ]
    uris = offering.entries["resources"] | offering.entries["resourceTemplates"]
    for uri, each in uris.items():
        variables = [{"name": name, "required": True} for name in TEMPLATE_VARIABLE.findall(uri)]
        found.append(entry("resource", uri, each, schema_of_arguments(variables)))
    return found


def _read_only_hint(tool: dict[str, Any]) -> bool | None:
    hint = (tool.get("annotations") or {}).get("readOnlyHint")
    return hint if isinstance(hint, bool) else None
