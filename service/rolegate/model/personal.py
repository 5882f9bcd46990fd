"""Matches patterns that hold `{user}`, which stands for the caller's id within one segment."""

import re
from collections.abc import Callable, Iterator

from rolegate.common.text import loosely
from rolegate.model import limits

USER = "{user}"

_PLAIN = re.compile(r"[A-Za-z0-9_@|+-](?:[A-Za-z0-9_.@|+-]*+(?<!\.))?").fullmatch
# A server might decode, expand, cut or trim such an id, and so reach someone else's folder.
_AMBIGUOUS = re.compile(r"""[%$*?\[{;#,]|[!@+]\(|^["'~]|[."']$""").search


def expanded(pattern: str, user: str) -> str | None:
    """Returns the pattern as it applies to this user, or None if it gives them nothing."""
    if USER not in pattern:
        return pattern
    if not _PLAIN(user):
        loose = loosely(user)
        if "/" in loose or "\\" in loose or not loose.strip(". "):
            return None
        if pattern != USER and (_AMBIGUOUS(user) or _AMBIGUOUS(loose) or not user.isprintable()):
            return None
    return pattern.replace(USER, user)


def starts_of(pattern: str) -> Iterator[str]:
    """Yields each beginning of the pattern that ends with `{user}`."""
    return (pattern[: found.end()] for found in re.finditer(re.escape(USER), pattern))


def spellings(
    value: str, user: str, is_start: Callable[[str], bool], done: str = ""
) -> Iterator[str]:
    """Yields the value with `{user}` in place of the id, in each way that some grant begins.

    For kim, "/home/kim/kim.txt" gives "/home/{user}/kim.txt". So a check can look the grants up,
    and need not try each one.
    """
    at = value.find(user)
    while 0 <= at < limits.NAME:
        start, rest = done + value[:at] + USER, value[at + len(user) :]
        if is_start(start):
            yield start + rest
            yield from spellings(rest, user, is_start, start)
        at = value.find(user, at + 1)
