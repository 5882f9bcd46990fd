"""The patterns that a catalog protects. Only a grant inside one opens what it matches.

Matching is loose on purpose: a value is protected if some server could take it for one that is.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from rolegate.common.loose_paths import EXPANDED, folded_path, glob_ending, is_glob_match
from rolegate.common.text import loosely
from rolegate.model import limits
from rolegate.model.depth import to_grant
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, quoted
from rolegate.model.personal import USER

Steps = tuple[str, ...]  # the parts of a value or a pattern, the most general first

_GLOB = re.compile(r"[*?]").search
_PLAIN = re.compile(r"[A-Za-z/*_-]*+").fullmatch  # such a text has no number, space or quote
_NUMERAL = re.compile(r"[+-]?(?:\d[\d_]*+(?:\.\d*+)?|\.\d++)(?:e[+-]?0*\d{1,2})?")
_HEXADECIMAL = re.compile(r"0x[0-9a-f]{1,32}").fullmatch
_UUID = re.compile(r"(?:urn:uuid:)?\{?((?:[0-9a-f]-?){32})\}?").fullmatch
# Git reads "+topic:refs/heads/main" as the branch main, and "shop.git" as the repository shop.
_GIT_AFFIXES = re.compile(r"^\+?(?:.*:(?!/))?(?:(?:refs/)?(?:heads|tags)/)?|\.git$")
# Some servers cut a name at ";" or "#", or at both.
_CUTS = [re.compile(rf"(?<=[^/])[{signs}][^/]*+") for signs in (";", "#", ";#")]
_STREAM = re.compile(r"(?<=[^/]{2}):[^/]*+|(?<=/[^/]):[^/]*+")  # on Windows, a:b is a part of a
# A server that puts a path in a URL drops a segment that starts with ";", and all after a "#".
_DROPPED_IN_A_URL = re.compile(r"(?:^|/);[^/]*+|#.*")
_LOOPBACK = re.compile(r"127(?:\.\d++){3}|0\.0\.0\.0|\[::1?\]").fullmatch
_ORIGIN = re.compile(r"\w+://(?P<host>\[.*\]|[^:]*)(?P<port>:.*)?").fullmatch


class Reach(NamedTuple):
    """How everything begins that a tool could reach through some value."""

    folded: str
    written: str
    by_wildcard: bool
    ending: str = ""  # of the name that has the wildcard


class Protections:
    """One kind's protected patterns, indexed so that their number does not slow a check."""

    def __init__(self, family: str, patterns: Iterable[str]) -> None:
        """The patterns must come from `protectable`."""
        self.patterns = tuple(dict.fromkeys(patterns))
        self._family, self._is_path = family, family == "path"
        self._steps = lru_cache(maxsize=4)(_STEPS[family])  # a check asks twice about each value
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
        self._remembered = lru_cache(maxsize=1024)(self._over)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Protections) and set(self.patterns) == set(other.patterns)

    def __hash__(self) -> int:
        return hash(frozenset(self.patterns))

    def over(self, text: str) -> Sequence[str]:
        """Returns the protections that a value, or a whole pattern, lies in, the widest first."""
        return self._remembered(text) if len(text) <= limits.NAME else self._over(text)

    def cut_from(self, pattern: str) -> list[str]:
        """Returns the protections that a grant's wildcard reaches into, but does not open."""
        steps = self._steps(pattern)
        if pattern != ANY and not (steps and ANY in steps[-1]):
            return []
        stem, inside = "" if pattern == ANY else _joined(steps[:-1]), self.over(pattern)
        return [one for key, one in self._starting_with(stem) if key != stem and one not in inside]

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
        return chain.from_iterable(map(self.in_reach, self.reaches(value, shallow=shallow)))

    def reaches(self, value: str, *, shallow: bool) -> Iterator[Reach]:
        """Yields what `within` depends on. Many values have the same."""
        if self._wildcard is None:
            return
        for text in _readings(self._family, value):
            folded = _joined(self._steps(text))
            if wildcard := self._wildcard(folded):
                written = self._wildcard(text)
                stem = text[: written.start() if written else None]
                at = wildcard.start()
                yield Reach(folded[:at], stem, True, glob_ending(folded[at:]))
            elif self._is_path and not shallow:
                yield Reach(folded, "" if text == "." else text.removesuffix("/") + "/", False)

    def in_reach(self, reach: Reach) -> Iterator[tuple[str, bool]]:
        for key, pattern in self._starting_with(reach.folded):
            is_itself = not reach.by_wildcard and key == reach.folded + "**/"
            if not is_itself and is_glob_match(key, reach.folded, reach.ending):
                yield pattern, pattern.startswith(reach.written)

    def _over(self, text: str) -> Sequence[str]:
        found: list[str | None] = []
        for steps in map(self._steps, _readings(self._family, text)):
            found += [self._below.get(steps[:n]) for n in self._depths if n < len(steps)]
            found.append(self._exact.get(steps))
        return tuple(dict.fromkeys(filter(None, found)))

    def _starting_with(self, folded: str) -> Iterator[tuple[str, str]]:
        for at in range(bisect_left(self._sorted, (folded,)), len(self._sorted)):
            if not self._sorted[at][0].startswith(folded):
                return
            yield self._sorted[at]


def protectable(family: str, pattern: str) -> str:
    """Returns a canonical pattern as a protection. Raises Malformed if it cannot be one."""
    if family not in _STEPS or (family == "name" and pattern.lower() in ("true", "false")):
        what = "a number" if family == "number" else quoted(pattern)
        raise Malformed(f"{what} cannot be protected; grant only the values that are allowed")
    if pattern == ANY or not _STEPS[family](pattern.removesuffix("**")):
        raise Malformed(f"{quoted(pattern)} protects everything, and so nothing in particular")
    steps, written = _STEPS[family](pattern), [*filter(None, pattern.split("/"))]
    if family in ("path", "name") and (
        len(steps) < len(written) or "".join(steps).count(ANY) > pattern.count(ANY)
    ):
        raise Malformed(f"{quoted(pattern)} has a part that a server may ignore or expand")
    if USER in pattern:
        raise Malformed(
            f"{quoted(pattern)} holds {USER}, but a protection is the same for everyone"
        )
    if family == "url" and (origin := _ORIGIN(pattern)) and origin["port"]:
        raise Malformed(f"{quoted(pattern)} has a port, but a host is protected on every port")
    # A path stands for all that is below it.
    return to_grant(pattern.removesuffix("/**"), "deep") if family == "path" else pattern


def _readings(family: str, text: str) -> Iterable[str]:
    """Returns the text, and the other values that some servers would make of it."""
    if family not in ("path", "name"):
        return (text,)
    loose = text.lower() if text.isascii() and "%" not in text else loosely(text)
    others = []
    if "#" in loose or ";" in loose:  # a server may cut before it decodes, or after
        others = [cut.sub("", one) for one in dict.fromkeys((text.lower(), loose)) for cut in _CUTS]
    if family == "name":
        loose = loose.strip()
        others += [_GIT_AFFIXES.sub("", one.strip()) for one in (loose, *others)]
        # parseInt and MySQL read "42abc" as 42.
        if number := _NUMERAL.match(loose):
            others.append(number[0])
    else:
        if others:
            others += [
                _DROPPED_IN_A_URL.sub("", one) or "/" for one in (text.lower(), loose, *others)
            ]
        if ":" in loose[2:]:
            others.append(_STREAM.sub("", loose))
    return text, *(other for other in dict.fromkeys(others) if other and other != loose)


def _path_steps(text: str) -> Steps:
    steps = folded_path(text, cut=False).split("/")[1:-1]
    return tuple(steps if _PLAIN(text) else [step.lstrip(" \"'") for step in steps])


def _name_steps(text: str) -> Steps:
    steps = _path_steps(text)
    return steps if _PLAIN(text) else tuple(map(_name_step, steps))


def _name_step(step: str) -> str:
    """Servers read "042", "42.0" and "0x2a" as 42, and "#ops" as the channel ops."""
    step = step.lstrip("#@") or step
    if uuid := _UUID(step):
        step = uuid[1].replace("-", "")
    if _HEXADECIMAL(step):
        return str(int(step, 16))
    is_number = _NUMERAL.fullmatch(step)
    return format(Decimal(step.replace("_", "")).normalize(), "f") if is_number else step


def _address_steps(text: str) -> Steps:
    """Mail to kim+tag@ reaches kim@, and Gmail ignores dots."""
    local, _, domain = text.rpartition("@")
    local = loosely(local).partition("+")[0]
    if domain in ("gmail.com", "googlemail.com"):
        return "gmail.com", local.replace(".", "")
    return domain, local


def _url_steps(text: str) -> Steps:
    """Only the host counts, since the same server may answer on another scheme or port."""
    origin = _ORIGIN(text)
    host = origin["host"] if origin else text
    return ("localhost",) if _LOOPBACK(host) else tuple(reversed(host.split(".")))


def _joined(steps: Sequence[str]) -> str:
    return "/".join(steps) + "/" if steps else ""


_STEPS: dict[str, Callable[[str], Steps]] = {
    "path": _path_steps,
    "name": _name_steps,
    "address": _address_steps,
    "url": _url_steps,
}
