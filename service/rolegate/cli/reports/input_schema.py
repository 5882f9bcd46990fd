"""Reads a tool's JSON Schema for the places where a call can hold a value.

The schema is a stranger's, so any part of it may be malformed, circular or huge.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from rolegate._selectors import Step

ANY_KEY = "*"  # stands for the keys of a map, which the caller chooses
_MOST_PLACES = 2000
_NESTING = {"properties", "additionalProperties", "items", "prefixItems"}

Schema = dict[str, Any]


class Shape:
    """All that some schemas say of one place, through $ref, allOf, anyOf and oneOf."""

    def __init__(self, schemas: Sequence[object], root: Schema) -> None:
        self._root = root
        self.parts: dict[int, Schema] = {}  # by identity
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
        return self.is_unknown or not self.types.isdisjoint(("string", "integer", "number"))

    def fits(self, steps: Sequence[Step]) -> bool:
        """Whether a selector could find a value in a call that follows the schema."""
        shape = self
        for key, _, lists in steps:
            found = shape.properties.get(key) or shape.properties.get(ANY_KEY)
            if found is None:  # an object that names no keys may have any
                free = shape.is_unknown or ("object" in shape.types and not shape.properties)
                return free and shape is not self
            for _ in range(lists):
                if not (found := found if found.is_unknown else found.items):
                    return False
            shape = found
        return shape.holds_value or bool(not lists and shape.items and shape.items.holds_value)

    def _target(self, part: Schema) -> object:
        """Only a pointer into the same schema is followed. Nothing is fetched."""
        start, *keys = unquote(str(part.get("$ref"))).split("/")
        found: object = self._root if start == "#" else None
        for key in keys:
            table = {str(n): each for n, each in enumerate(_list(found))} or found
            key = key.replace("~1", "/").replace("~0", "~")
            found = table.get(key) if isinstance(table, dict) else None
        return found


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


@dataclass(frozen=True)
class Place:
    steps: tuple[Step, ...]
    shape: Shape
    description: str = ""
    default: object = None  # what the server fills in for the first optional step that has one
    parent: "Place | None" = None

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(step.key for step in self.steps)

    @property
    def selector(self) -> str:
        return ".".join(key + "?" * optional + "[]" * lists for key, optional, lists in self.steps)

    def repeats(self) -> "Place | None":
        """The place above this one that has the same schema, if the schema is circular."""
        own = {n for n, part in self.shape.parts.items() if part.keys() & _NESTING}
        above = self.parent
        while above and not (own and own <= above.shape.parts.keys()):
            above = above.parent
        return above

    def below(self) -> Iterator["Place"]:
        for key, shape in self.shape.properties.items():
            optional = key not in self.shape.required or "null" in shape.types
            optional = optional or True in shape.said("nullable")
            default = self.default or next(filter(None, shape.said("default") * optional), None)
            steps = (*self.steps, Step(key, optional))
            yield Place(steps, shape, shape.text("description"), default, self)
        if self.steps and (items := self.shape.items):
            last = self.steps[-1]
            steps = (*self.steps[:-1], last._replace(lists=last.lists + 1))
            description = f"{self.description} {items.text('description')}"
            yield Place(steps, items, description, self.default, self)


@dataclass(frozen=True)
class Places:
    values: list[Place]  # the shallowest first
    circular: list[tuple[Place, Place]]  # a place, and the one above that it repeats
    whole: bool  # False if the schema was too large to read to its end


def places_in(schema: Schema) -> Places:
    values, circular = [], []
    queue = deque(Place((), Shape([schema], schema)).below())
    for _ in range(_MOST_PLACES):
        if not queue:
            break
        place = queue.popleft()
        if place.shape.holds_value:
            # The last step holds a value or a list of values, with no "[]".
            last = place.steps[-1]
            last = last._replace(lists=0) if last.lists == 1 else last
            values.append(replace(place, steps=(*place.steps[:-1], last)))
        if above := place.repeats():
            circular.append((place, above))
        elif len(queue) < _MOST_PLACES:
            queue += place.below()
    return Places(values, circular, not queue)
