"""Puts a tool's limit and approval into words, and into the JSON of commands."""

from collections.abc import Callable, Iterable

from rolegate.model.approval_rule import ApprovalRule


def limit_words(rates: Iterable[object]) -> str:
    return " and ".join(map(str, rates))


def with_conditions(name: str, confirm: bool, rates: Iterable[object], approval: bool) -> str:
    """Returns, say, "refund (confirm, 20/hour, approval)"."""
    notes = [*["confirm"] * confirm, *map(str, rates), *["approval"] * approval]
    return f"{name} ({', '.join(notes)})" if notes else name


def conditions_json(rates: Iterable[object], rule: ApprovalRule | None) -> dict[str, object]:
    """Has a key only for what is set."""
    approval = rule and {"by": rule.by, "over": {one.selector: one.most for one in rule.over}}
    found = {"limits": [*map(str, rates)], "approval": approval}
    return {key: value for key, value in found.items() if value}


def approval_words(rule: ApprovalRule, name: Callable[[str], str] = str) -> str:
    """Returns, say, "approval by refunds:approve if amount is over 100". `name` escapes names."""
    over = " or ".join(f"{name(one.selector)} is over {one.most}" for one in rule.over)
    return f"approval by {' and '.join(map(name, rule.by))}{over and f' if {over}'}"
