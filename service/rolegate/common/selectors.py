"""Selectors, such as `attachments?[].path`, which find values in a call's arguments.

The service selects the values, and the client trims the arguments down to what the service needs.
They share this module, so that trimming never drops something that the service would refuse.
"""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Literal, NamedTuple, cast
from unicodedata import normalize

MOST_VALUES = 1000  # how many values the selectors of one call may find
LONGEST_VALUE = 4096
MOST_STEPS = 10
EXACT_IN_JSON = 2**53  # whole numbers from here on may have been rounded on the way

_STEP = re.compile(r"(?P<key>[^.?\[\]\s][^.?\[\]]*+)(?P<optional>\?)?(?P<lists>(?:\[\])*+)")
_SURROGATE = re.compile("[\ud800-\udfff]")

# These are constants, since an inline `dict | Mapping` is rebuilt for every value of every check.
_OBJECT, _LIST = (dict, Mapping), (list, tuple)

# Why a selector found no value at some place.
Fault = Literal["absent", "empty", "misshapen", "twin", "too many"]


class Step(NamedTuple):
    key: str
    optional: bool = False
    lists: int = 0


def parse(selector: str) -> tuple[Step, ...] | None:
    """Returns the steps of a selector, or None if it is invalid."""
    found = [_STEP.fullmatch(part) for part in selector.split(".")]
    steps = tuple(Step(m["key"], bool(m["optional"]), len(m["lists"]) // 2) for m in found if m)
    depth = sum(1 + step.lists for step in steps)
    return steps if len(steps) == len(found) and depth <= MOST_STEPS else None


def fold(key: str) -> str:
    """Returns one spelling for keys that a server could confuse, as Go does "To" and "to"."""
    if key.isascii() and key.isalnum():
        return key.lower()
    return "".join(filter(str.isalnum, normalize("NFKD", key).upper().casefold()))


def as_float(value: Decimal) -> float | None:
    """Returns the float that JSON writes with the same digits, or None if there is none."""
    return near if value.is_finite() and Decimal(repr(near := float(value))) == value else None


class Tree:
    """Several selectors, merged by their common steps. `below` maps each key to its subtree."""

    __slots__ = ("_folded", "below", "holds_value")

    def __init__(self, paths: Iterable[tuple[Step, ...]]) -> None:
        grouped: dict[str, list[tuple[Step, ...]]] = {}
        self.holds_value = False
        for path in paths:
            if path:
                grouped.setdefault(path[0].key, []).append(path[1:])
            else:
                self.holds_value = True
        self.below = {key: Tree(rests) for key, rests in grouped.items()}
        self._folded = frozenset(map(fold, grouped))

    @classmethod
    def of(cls, selectors: Iterable[str], literal: Iterable[str] = ()) -> "Tree":
        """Builds a tree. Each name in `literal` is one argument, and is not parsed."""
        return cls([*filter(None, map(parse, selectors)), *((Step(key),) for key in literal)])

    def twins(self, arguments: Mapping[str, object]) -> list[str]:
        """Returns the keys that a server could mistake for a selected one, as "To" for "to"."""
        if arguments.keys() <= self.below.keys():
            return []
        return [k for k in arguments if k not in self.below and fold(str(k)) in self._folded]

    def select(
        self, steps: tuple[Step, ...], value: object, found: list[tuple[Fault | None, object]]
    ) -> None:
        """Appends to `found` each value that `steps` reach, or a fault and the offending value."""
        if not isinstance(value, _OBJECT):
            found.append(("misshapen", value))
            return
        if twins := self.twins(value):
            found.append(("twin", twins[0]))
            return
        (key, optional, lists), rest = steps[0], steps[1:]
        held = value.get(key)
        is_list = isinstance(held, _LIST)
        if held is None or (is_list and not held):
            if not optional:
                found.append(("absent", held))
            return
        if optional and held == "":
            found.append(("empty", held))
            return
        if not (rest or lists or is_list):
            found.append((None, held))
            return
        items: list[object] = [held]
        # The last step holds a value or a list of values.
        for _ in range(lists or not rest):
            full = [item for item in items if isinstance(item, _LIST) and item]
            if len(full) < len(items):
                found.append(("misshapen", held))
                return
            items = [inner for item in full for inner in item[: MOST_VALUES + 1]]
            if len(items) > MOST_VALUES:
                found.append(("too many", held))
                return
        for item in items:
            if rest:
                self.below[key].select(rest, item, found)
            else:
                found.append((None, item))

    def prune(self, arguments: Mapping[str, object]) -> dict[str, object]:
        """Returns the least part of the arguments, in JSON types, that gets the same verdict."""
        return self._pruned_object(arguments, MOST_STEPS)

    def _pruned_object(self, value: Mapping[str, object], depth: int) -> dict[str, object]:
        kept = {k: tree._pruned(value[k], depth) for k, tree in self.below.items() if k in value}
        for twin in {fold(str(key)): key for key in self.twins(value)}.values():
            kept[_SURROGATE.sub("?", str(twin))] = False
        return kept

    def _pruned(self, value: object, depth: int) -> object:
        """Trims one value. A stand-in replaces anything that is refused for its shape alone."""
        if value is None or (isinstance(value, str) and not value):
            return value
        if isinstance(value, str):
            if self.holds_value and (value.isascii() or not _SURROGATE.search(value)):
                return value[: LONGEST_VALUE + 1]
        elif isinstance(value, _LIST):
            if depth > 0:
                return [self._pruned(item, depth - 1) for item in value[: MOST_VALUES + 1]]
        elif isinstance(value, Mapping):
            if self.below:
                return self._pruned_object(value, depth - 1)
        elif isinstance(value, Decimal):
            if (near := as_float(value)) is not None:
                return self._pruned(near, depth)
        elif self.holds_value and isinstance(value, int | float) and abs(value) < EXACT_IN_JSON:
            return value
        return {} if self.holds_value else False


def without_empty(selectors: Iterable[str], arguments: Mapping[str, object]) -> dict[str, object]:
    """Returns a copy of the arguments without each "" that an optional step finds."""
    for steps in filter(None, map(parse, selectors)):
        arguments = cast(dict[str, object], _without_empty(steps, arguments))
    return dict(arguments)


def _without_empty(steps: tuple[Step, ...], value: object) -> object:
    if steps and isinstance(value, _LIST):
        return [_without_empty(steps, item) for item in value]
    if not (steps and isinstance(value, _OBJECT) and (key := steps[0].key) in value):
        return value
    if steps[0].optional and value[key] == "":
        return {name: held for name, held in value.items() if name != key}
    return {**value, key: _without_empty(steps[1:], value[key])}
