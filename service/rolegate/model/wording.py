"""Puts counts and lists into words."""

from collections.abc import Sequence

from rolegate.common.rule_lines import in_quotes


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def in_a_list(name: str) -> str:
    """Quotes a name that holds a comma, so that it does not read as two."""
    return in_quotes(name) if "," in name else name


def some_of(words: Sequence[str], most: int | None = None) -> str:
    """Joins the words, as in "a, b and 3 more" if there are more than `most`."""
    if most is None or len(words) <= most + 1:
        return ", ".join(words)
    return f"{', '.join(words[:most])} and {len(words) - most:,} more"
