"""The patterns that a catalog protects. Only a grant inside one opens what it matches.

Matching is loose on purpose: a value is protected if some server could take it for one that is.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal

from rolegate.common.protected import EXPANDED, folded_path
from rolegate.common.text import loosely
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, quoted
from rolegate.model.personal import USER

Steps = tuple[str, ...]  # the parts of a value or a pattern, the most general first

_GLOB = re.compile(r"[*?]").search
_NUMERAL = re.compile(r"[+-]?[0-9][0-9_]{0,40}(?:\.[0-9]*)?").fullmatch
_ORIGIN = re.compile(r"\w+://(?P<host>\[.*\]|[^:]*)(?P<port>:.*)?").fullmatch


class Protections:
    """One kind's protected patterns, indexed so that their number does not slow a check."""

    def __init__(self, family: str, patterns: Iterable[str]) -> None:
        """The patterns must come from `protectable`."""
        self.patterns = tuple(dict.fromkeys(patterns))
        self._is_path, self._steps = family == "path", _STEPS[family]
        self._wildcard = EXPANDED if self._is_path else _GLOB if family == "name" else None
        self._exact: dict[Steps, str] = {}
        self._below: dict[Steps, str] = {}
        for pattern in self.patterns:
            steps = self._steps(pattern)
            if is_wide := ANY in pattern:
                self._below[steps := steps[:-1]] = pattern
            if self._is_path or not is_wide:
                self._exact[steps] = pattern
        self._depths = sorted({len(steps) for steps in self._below})
        self._sorted = sorted((_joined(self._steps(one)), one) for one in self.patterns)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Protections) and set(self.patterns) == set(other.patterns)

    def __hash__(self) -> int:
        return hash(frozenset(self.patterns))

    def over(self, text: str) -> list[str]:
        """Returns the protections that a value, or a whole pattern, lies in, the widest first."""
        steps = self._steps(text)
        found = [self._below.get(steps[:depth]) for depth in self._depths if depth < len(steps)]
        return [*filter(None, found), *filter(None, [self._exact.get(steps)])]

    def admitted(self, patterns: Sequence[str], value: str) -> Sequence[str]:
        """Keeps the patterns that lie inside every protection that the value lies in."""
        if not (needed := self.over(value)):
            return patterns
        return [one for one in patterns if set(self.over(one)).issuperset(needed)]

    def within(self, value: str, *, shallow: bool) -> Iterator[tuple[str, bool]]:
        """Yields the protections that a tool could reach through the value, though it is in none.

        They lie below a path, or a wildcard in the value could match them. Each comes with whether
        the value spells its beginning as the catalog does. If not, no grant of it can count.
        """
        if self._wildcard is None:
            return
        folded, stem = _joined(self._steps(value)), value.removesuffix("/") + "/"
        if wildcard := self._wildcard(folded):
            written = self._wildcard(value)
            folded, stem = folded[: wildcard.start()], value[: written.start() if written else None]
        elif shallow or not self._is_path:
            return
        for at in range(bisect_left(self._sorted, (folded,)), len(self._sorted)):
            key, pattern = self._sorted[at]
            if not key.startswith(folded):
                return
            if wildcard or key != folded + "**/":
                yield pattern, pattern.startswith(stem)


def protectable(family: str, pattern: str) -> str:
    """Returns a canonical pattern as a protection. Raises Malformed if it cannot be one."""
    if family not in _STEPS or (family == "name" and pattern.lower() in ("true", "false")):
        what = "a number" if family == "number" else quoted(pattern)
        raise Malformed(f"{what} cannot be protected; grant only the values that are allowed")
    if pattern == ANY or not _STEPS[family](pattern.removesuffix("**")):
        raise Malformed(f"{quoted(pattern)} protects everything, and so nothing in particular")
    if USER in pattern:
        raise Malformed(
            f"{quoted(pattern)} holds {USER}, but a protection is the same for everyone"
        )
    if family == "url" and (origin := _ORIGIN(pattern)) and origin["port"]:
        raise Malformed(f"{quoted(pattern)} has a port, but a host is protected on every port")
    # A path stands for all that is below it.
    return pattern.removesuffix("/**") + "/**" if family == "path" else pattern


def _path_steps(text: str) -> Steps:
    return tuple(step.lstrip(" \"'") for step in folded_path(text).split("/")[1:-1])


def _name_steps(text: str) -> Steps:
    """Servers read "042" and "42.0" as 42."""
    return tuple(
        format(Decimal(step.replace("_", "")).normalize(), "f") if _NUMERAL(step) else step
        for step in _path_steps(text)
    )


def _address_steps(text: str) -> Steps:
    """Mail to kim+tag@ reaches kim@."""
    local, _, domain = text.rpartition("@")
    return domain, loosely(local).partition("+")[0]


def _url_steps(text: str) -> Steps:
    """Only the host counts, since the same server may answer on another scheme or port."""
    origin = _ORIGIN(text)
    return tuple(reversed((origin["host"] if origin else text).split(".")))


def _joined(steps: Steps) -> str:
    return "".join(f"{step}/" for step in steps)


_STEPS: dict[str, Callable[[str], Steps]] = {
    "path": _path_steps,
    "name": _name_steps,
    "address": _address_steps,
    "url": _url_steps,
}
