"""A tool's `approval`: which calls need a second person, and who that may be."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

from rolegate.common.selectors import Fault, Step, Tree
from rolegate.model.numbers import number


class Threshold(NamedTuple):
    selector: str
    steps: tuple[Step, ...]
    most: str  # a canonical number


@dataclass(frozen=True)
class ApprovalRule:
    by: tuple[str, ...]  # an approver needs all of these permissions
    over: tuple[Threshold, ...] = ()  # with none, every call needs approval

    def applies_to(self, arguments: Mapping[str, object]) -> bool:
        return not self.over or any(self.is_over(one, arguments) for one in self.over)

    def is_over(self, threshold: Threshold, arguments: Mapping[str, object]) -> bool:
        """An absent, negative or doubtful number counts as over. Several are added up."""
        found: list[tuple[Fault | None, object]] = []
        self._tree.select(threshold.steps, arguments, found)
        total = Decimal()
        for fault, given in found:
            if fault or (value := number(given)) is None or value.startswith("-"):
                return True
            total += Decimal(value)
        return not found or total > Decimal(threshold.most)

    def narrowed_by(self, other: "ApprovalRule | None") -> "ApprovalRule":
        if other is None:
            return self
        over = self.over + other.over if self.over and other.over else ()
        return ApprovalRule(tuple(dict.fromkeys(self.by + other.by)), tuple(dict.fromkeys(over)))

    @cached_property
    def _tree(self) -> Tree:
        return Tree(threshold.steps for threshold in self.over)
