"""Compares two limits, or two rules for approval."""

from collections.abc import Collection, Mapping
from decimal import Decimal
from math import ceil

from rolegate.model.approval_rule import ApprovalRule
from rolegate.model.catalog import Entry, by_new_names
from rolegate.model.rates import Rate


def is_looser(entry: Entry, other: Entry, renames: Mapping[str, str]) -> bool:
    """Returns whether the entry's limit or approval could let a call by that the other's stops."""
    return allows_more(entry.rates, other.rates) or _asks_less(
        entry.approval, other.approval, renames
    )


def allows_more(rates: Collection[Rate], others: Collection[Rate]) -> bool:
    """Returns whether calls that keep within `rates` might exceed one of `others`."""
    return any(
        all(rate.calls * ceil(other.seconds / rate.seconds) > other.calls for rate in rates)
        for other in others
    )


def _asks_less(
    rule: ApprovalRule | None, other: ApprovalRule | None, renames: Mapping[str, str]
) -> bool:
    if rule is None or other is None:
        return other is not None
    if not by_new_names(rule.by, renames) >= by_new_names(other.by, renames):
        return True  # other people could approve
    if not (rule.over and other.over):
        return bool(rule.over)
    return not all(
        any(
            one.steps == theirs.steps and Decimal(one.most) <= Decimal(theirs.most)
            for one in rule.over
        )
        for theirs in other.over
    )
