"""Values that change at a few instants of a period."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Set
from datetime import datetime
from typing import Generic, NamedTuple, TypeVar

from rolegate.model.cancellation import cancellable

_T = TypeVar("_T")
_H = TypeVar("_H", bound=Hashable)


class Steps(Generic[_T]):
    """A value for each instant from the first of `times` on."""

    def __init__(self, steps: Iterable[tuple[datetime, _T]]) -> None:
        self.times: list[datetime] = []
        self.values: list[_T] = []
        for time, value in steps:
            if not self.values or value != self.values[-1]:
                self.times.append(time)
                self.values.append(value)

    def at(self, time: datetime) -> _T:
        return self.values[bisect_right(self.times, time) - 1]

    def __iter__(self) -> Iterator[tuple[datetime, _T]]:
        return zip(self.times, self.values, strict=True)


def union(start: datetime, sets: Iterable[Steps[frozenset[_H]]]) -> Steps[frozenset[_H]]:
    """Returns, for each instant, what is then in any of the sets."""
    moves = defaultdict[datetime, Counter[_H]](Counter, {start: Counter()})
    for steps in sets:
        before = frozenset[_H]()
        for time, items in steps:
            moves[time].update(items)
            moves[time].subtract(before)
            before = items
    counts, totals = Counter[_H](), []
    for time in sorted(moves):
        counts.update(moves[time])
        totals.append((time, frozenset(+counts)))
    return Steps(totals)


class Edit(NamedTuple, Generic[_H]):
    time: datetime
    item: _H
    adds: bool


class EditedSet(Generic[_H]):
    """A set and its edits, which are in order. It is quickest to ask about instants in order."""

    def __init__(self, first: Collection[_H], edits: list[Edit[_H]]) -> None:
        self._first, self.edits = first, edits
        self._items = set(first)
        self.version = 0  # how many edits the last answer of `at` includes

    def ever(self) -> set[_H]:
        return {*self._first, *(edit.item for edit in self.edits if edit.adds)}

    def at(self, time: datetime) -> Set[_H]:
        """Returns the items, in a set that the next call changes."""
        if self.version and self.edits[self.version - 1].time > time:
            self._items, self.version = set(self._first), 0
        while self.version < len(self.edits) and (edit := self.edits[self.version]).time <= time:
            (self._items.add if edit.adds else self._items.discard)(edit.item)
            self.version += 1
        return self._items


def by_subject(
    changes: Iterable[tuple[datetime, Collection[_H], Collection[_H]]],
    subject_of: Callable[[_H], str],
) -> dict[str, list[Edit[_H]]]:
    """Splits changes, each with its time, additions and removals, into each subject's edits."""
    edits = defaultdict[str, list[Edit[_H]]](list)
    for time, added, removed in cancellable(changes):
        for items, adds in ((removed, False), (added, True)):
            for item in items:
                edits[subject_of(item)].append(Edit(time, item, adds))
    return dict(edits)
