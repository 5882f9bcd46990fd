"""Reads a tool's JSON Schema, to tell whether the catalog's bindings still match it.

The schema is untrusted, so any part of it may be malformed, circular or huge.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from rolegate.common.selectors import Step, parse

ANY_KEY = "*"  # stands for the keys of a map, which the caller chooses
_VALUE_TYPES = ("string", "integer", "number", "boolean")

Schema = dict[str, Any]


class Shape:
    """The merged schema of one value, following $ref, allOf, anyOf and oneOf."""

    def __init__(self, schemas: Sequence[object], root: Schema) -> None:
        self._root = root
        self.parts: dict[int, Schema] = {}  # keyed by id(), which also stops cycles
        self.required: set[str] = set()
        queue = [(schema, len(schemas) == 1) for schema in schemas]
        for part, certain in queue:
            if not isinstance(part, dict) or id(part) in self.parts:
                continue
            self.parts[id(part)] = part
            if certain:
                self.required.update(map(str, _list(part.get("required"))))
            queue += ((each, certain) for each in (self._target(part), *_list(part.get("allOf"))))
            for choices in (_list(part.get("anyOf")), _list(part.get("oneOf"))):
                alone = sum(choice != {"type": "null"} for choice in choices) == 1
                queue += ((choice, certain and alone) for choice in choices)
        self.types = {str(name) for types in self.said("type") for name in _list(types) or [types]}

    def said(self, keyword: str) -> list[Any]:
        """Returns every value that the merged schemas give for this keyword."""
        return [part[keyword] for part in self.parts.values() if part.get(keyword) is not None]

    def text(self, keyword: str) -> str:
        return " ".join(each for each in self.said(keyword) if isinstance(each, str))

    @cached_property
    def properties(self) -> dict[str, "Shape"]:
        found: dict[str, list[object]] = {}
        for table in self.said("properties"):
            for key, schema in table.items() if isinstance(table, dict) else ():
                found.setdefault(key, []).append(schema)
        for schema in self.said("additionalProperties"):
            if schema and isinstance(schema, dict):
                found.setdefault(ANY_KEY, []).append(schema)
        return {key: Shape(schemas, self._root) for key, schemas in found.items()}

    @cached_property
    def items(self) -> "Shape | None":
        given = self.said("items") + self.said("prefixItems")
        schemas = [schema for each in given for schema in _list(each) or [each]]
        return Shape(schemas, self._root) if schemas or "array" in self.types else None

    @property
    def is_unknown(self) -> bool:
        return self.types <= {"null"} and not self.properties and not self.items

    @property
    def holds_value(self) -> bool:
        return self.is_unknown or not self.types.isdisjoint(_VALUE_TYPES)

    @property
    def is_free_form(self) -> bool:
        """Whether this object accepts any keys, and declares none by name."""
        others = self.said("additionalProperties")
        is_open = False not in others if others else not self.said("properties")
        return is_open and self.properties.keys() <= {ANY_KEY}

    def lacks(self, addresses: Iterable[str], selectors: Iterable[str]) -> list[str]:
        """Returns the bound arguments that no call which follows the schema could contain."""
        gone = [name for name in addresses if name not in self.properties]
        return gone + [each for each in selectors if not self.fits(parse(each) or ())]

    def fits(self, steps: Sequence[Step]) -> bool:
        """Returns whether a selector could find a value in a call that follows the schema."""
        shape = self
        for key, _, lists in steps:
            # A tool that declares arguments reads only those, even if it tolerates others.
            is_map = shape is not self or self.is_free_form
            found = shape.properties.get(key) or (shape.properties.get(ANY_KEY) if is_map else None)
            if found is None:  # an object that names no keys may have any
                free = shape.is_unknown or ("object" in shape.types and not shape.properties)
                return free and shape is not self
            for _ in range(lists):
                if not (found := found if found.is_unknown else found.items):
                    return False
            shape = found
        return shape.holds_value or bool(not lists and shape.items and shape.items.holds_value)

    def _target(self, part: Schema) -> object:
        """Resolves a $ref within the same schema. Nothing is ever fetched."""
        start, *keys = unquote(str(part.get("$ref"))).split("/")
        found: object = self._root if start == "#" else None
        for key in keys:
            table = {str(n): each for n, each in enumerate(_list(found))} or found
            key = key.replace("~1", "/").replace("~0", "~")
            found = table.get(key) if isinstance(table, dict) else None
        return found


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def schema_of_arguments(arguments: Sequence[Schema]) -> Schema:
    """Builds a schema from a prompt's arguments or a template's variables, which are strings."""
    return {
        "properties": {
            each["name"]: {"type": "string", "description": each.get("description")}
            for each in arguments
        },
        "required": [each["name"] for each in arguments if each.get("required")],
    }
