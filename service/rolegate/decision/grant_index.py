"""Keeps a workspace's grants sorted, so that a page of them is cheap however many there are."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import itemgetter

from rolegate.decision.holders import Holder, parts_of
from rolegate.decision.roster import MOST_MOVED, containing, fold
from rolegate.model.objects import ADDRESS

GrantKey = tuple[str, ...]  # a subject, a kind and a pattern


@dataclass(frozen=True, slots=True, eq=False)
class GrantIndex:
    _all: list[GrantKey]
    _folded: list[str]  # their patterns, for searching
    _addresses: list[GrantKey]

    @classmethod
    def of(cls, holders: Iterable[tuple[str, Holder]]) -> "GrantIndex":
        """Indexes some subjects, which must come in order."""
        keys: list[GrantKey] = []
        for subject, holder in holders:
            keys += sorted((subject, *parts_of(key)) for key in holder.granted)
        return cls(keys, [fold(key[2]) for key in keys], [k for k in keys if k[1] == ADDRESS])

    def grants(self, subject: str, search: str = "", after: GrantKey = ()) -> Iterator[GrantKey]:
        """Yields those whose pattern contains `search`. An empty subject stands for all."""
        return containing(search, self._all, self._folded, _later(self._all, subject, after))

    def addresses(self, subject: str, after: GrantKey = ()) -> Iterator[GrantKey]:
        return map(self._addresses.__getitem__, _later(self._addresses, subject, after))

    def changed(self, holders: Mapping[str, Holder]) -> "GrantIndex | None":
        """Returns the index with these subjects' new grants, or None if a new one is cheaper."""
        if len(holders) > MOST_MOVED:
            return None
        if not holders:
            return self
        keys, folded, addresses = self._all.copy(), self._folded.copy(), self._addresses.copy()
        for subject, holder in holders.items():
            new, old = GrantIndex.of([(subject, holder)]), _span(keys, subject)
            keys[old], folded[old] = new._all, new._folded
            addresses[_span(addresses, subject)] = new._addresses
        return GrantIndex(keys, folded, addresses)


def _span(keys: list[GrantKey], subject: str) -> slice:
    start = bisect_left(keys, subject, key=itemgetter(0))
    return slice(start, bisect_right(keys, subject, start, key=itemgetter(0)))


def _later(keys: list[GrantKey], subject: str, after: GrantKey) -> range:
    """Returns the positions past `after`, among the subject's if there is one."""
    span = _span(keys, subject) if subject else slice(0, len(keys))
    return range(bisect_right(keys, after, span.start, span.stop), span.stop)
