"""Turns what an MCP server lists into entries, and finds the fields of each entry's arguments."""

import dataclasses
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rolegate.common.selectors import Step
from rolegate.common.uri_templates import VARIABLE, entry_for, parameters_of
from rolegate.mcp.guard.lists import OWN_TOOLS
from rolegate.mcp.guard.shapes import Schema, Shape, schema_of_arguments
from rolegate.mcp.proxy.settings import prefix_of
from rolegate.mcp.proxy.upstream.inventory import Inventory
from rolegate.model.catalog import Catalog, Entry, Kind

_MOST_FIELDS = 2000
_NESTING = {"properties", "additionalProperties", "items", "prefixItems"}


@dataclass(frozen=True)
class ListedEntry:
    kind: Kind
    name: str
    own_name: str  # without the server's prefix
    description: str
    schema: Schema = dataclasses.field(compare=False)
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
        if self.kind == "resource":
            return catalog.resources.get(entry_for(self.name, catalog.resources) or "")
        return catalog.section(self.kind).get(self.name)


def entries(offering: Inventory, server: str | None) -> list[ListedEntry]:
    """Returns the server's entries, without the guard's own tools, which no catalog lists."""

    def entry(kind: Kind, name: str, given: dict[str, Any], schema: Schema) -> ListedEntry:
        said = (given.get("annotations") or {}).get("readOnlyHint") if kind == "tool" else None
        hint = said if isinstance(said, bool) else None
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
        variables = [{"name": name, "required": True} for name in VARIABLE.findall(uri)]
        variables += [{"name": name} for name in parameters_of(uri)]
        found.append(entry("resource", uri, each, schema_of_arguments(variables)))
    return found


@dataclass(frozen=True)
class Field:
    steps: tuple[Step, ...]
    shape: Shape
    description: str = ""
    default: object = None  # the default of the first optional step that has one
    parent: "Field | None" = None

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(step.key for step in self.steps)

    @property
    def selector(self) -> str:
        return ".".join(key + "?" * optional + "[]" * lists for key, optional, lists in self.steps)

    def repeats(self) -> "Field | None":
        """Returns the enclosing field that has the same schema, if the schema is recursive."""
        own = {n for n, part in self.shape.parts.items() if part.keys() & _NESTING}
        above = self.parent
        while above and not (own and own <= above.shape.parts.keys()):
            above = above.parent
        return above

    def below(self) -> Iterator["Field"]:
        for key, shape in self.shape.properties.items():
            optional = key not in self.shape.required or "null" in shape.types
            optional = optional or True in shape.said("nullable")
            default = self.default or next(filter(None, shape.said("default") * optional), None)
            steps = (*self.steps, Step(key, optional))
            yield Field(steps, shape, shape.text("description"), default, self)
        if self.steps and (items := self.shape.items):
            last = self.steps[-1]
            steps = (*self.steps[:-1], last._replace(lists=last.lists + 1))
            description = f"{self.description} {items.text('description')}"
            yield Field(steps, items, description, self.default, self)


@dataclass(frozen=True)
class Fields:
    values: list[Field]  # the shallowest first
    # Each recursive field, with the enclosing one that it repeats.
    circular: list[tuple[Field, Field]]
    whole: bool  # False if the schema was too large to read to its end


def fields_in(schema: Schema) -> Fields:
    """Returns the fields of a JSON Schema, at any depth, in which a call can put a value."""
    values, circular = [], []
    queue = deque(Field((), Shape([schema], schema)).below())
    for _ in range(_MOST_FIELDS):
        if not queue:
            break
        field = queue.popleft()
        if field.shape.holds_value:
            # A selector's last step matches a value or a list of values, so it needs no "[]".
            last = field.steps[-1]
            last = last._replace(lists=0) if last.lists == 1 else last
            values.append(replace(field, steps=(*field.steps[:-1], last)))
        if above := field.repeats():
            circular.append((field, above))
        elif len(queue) < _MOST_FIELDS:
            queue += field.below()
    return Fields(values, circular, not queue)
