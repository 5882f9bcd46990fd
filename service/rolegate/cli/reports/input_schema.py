"""Finds the places in a tool's JSON Schema where a call can hold a value."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rolegate.common.selectors import Step
from rolegate.mcp.guard.shapes import Schema, Shape

_MOST_PLACES = 2000
_NESTING = {"properties", "additionalProperties", "items", "prefixItems"}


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
