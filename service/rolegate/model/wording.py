"""Counts and lists, as reports write them."""

from collections.abc import Sequence


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some_of(words: Sequence[str], most: int | None = None) -> str:
    """The words, or the first `most` and how many more there are."""
    if most is None or len(words) <= most + 1:
        return ", ".join(words)
    return f"{', '.join(words[:most])} and {len(words) - most:,} more"
