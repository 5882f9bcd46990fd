"""Indexes the grants that cannot be looked up by a value's own text: ranges, and {user}."""

from bisect import bisect_right
from collections.abc import Iterable
from decimal import Decimal

from rolegate.model.numbers import bounds
from rolegate.model.objects import ObjectType
from rolegate.model.personal import USER, starts_of


class PatternIndex:
    """One holder's patterns of one kind."""

    __slots__ = ("_highs", "_lows", "patterns", "starts")

    def __init__(self, type_: ObjectType, patterns: Iterable[str]) -> None:
        self.patterns: list[str] = []  # those with {user}, or the ranges that lie in no other
        self.starts: frozenset[str] = frozenset()
        self._lows: list[Decimal] = []
        self._highs: list[Decimal] = []
        if type_.family == "number":
            self._add_ranges(patterns)
        elif type_.personal:
            self.patterns = sorted(pattern for pattern in patterns if USER in pattern)
            self.starts = frozenset(start for one in self.patterns for start in starts_of(one))

    def range_over(self, low: Decimal, high: Decimal) -> str | None:
        at = bisect_right(self._lows, low) - 1
        return self.patterns[at] if at >= 0 and high <= self._highs[at] else None

    def _add_ranges(self, patterns: Iterable[str]) -> None:
        """Both ends rise along the list, so the last range to start in time reaches furthest."""
        ranges = ((*bounds(pattern), pattern) for pattern in patterns)
        for low, high, pattern in sorted(ranges, key=lambda one: (one[0], one[1].copy_negate())):
            if not self._highs or high > self._highs[-1]:
                self._lows.append(low)
                self._highs.append(high)
                self.patterns.append(pattern)
