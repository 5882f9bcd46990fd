"""Compares what two sets of grants of one kind open, and says it in as few patterns as it can."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from decimal import Decimal
from itertools import groupby
from typing import NamedTuple

from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.cancellation import cancellable
from rolegate.model.names import ANY
from rolegate.model.numbers import bounds, range_of
from rolegate.model.objects import ADDRESS, ObjectType
from rolegate.model.personal import USER, expanded

# Stands for each person whose id is in no pattern. It is a private-use character.
SOMEONE = "\ue000"
_RANK = {None: 0, READ: 1, WRITE: 2}


class GrantChange(NamedTuple):
    """A change of access to the values that match `pattern`, except those matching `excepted`."""

    pattern: str
    before: Access | None
    after: Access | None
    excepted: tuple[str, ...] = ()
    kind: str = ADDRESS
    # It is instead about the other values that the protection `pattern` guards: its other
    # spellings, and the paths above it.
    indirect: bool = False

    @property
    def gain(self) -> bool:
        return _RANK[self.after] > _RANK[self.before]

    def reversed(self) -> "GrantChange":
        return self._replace(before=self.after, after=self.before)


class Side(NamedTuple):
    """Someone's grants of one kind, under one policy."""

    type: ObjectType
    grants: set[tuple[str, Access]]


def anchor(type_: ObjectType, pattern: str) -> str:
    """Returns a pattern that covers this one for everyone, and that `patterns_over` can place."""
    if type_.family == "number":
        return ANY
    if not type_.is_personal(pattern):
        return pattern
    return next(wider for wider in type_.patterns_over(pattern) if USER not in wider)


def changes_of_kind(kind: str, before: Side, after: Side, user: str) -> list[GrantChange]:
    """`user` fills in {user}. It is empty for a group or a role, which anyone could have."""
    if before == after:
        return []
    if before.type.family == "number":
        changes = _range_changes(before, after)
    else:
        changes = _pattern_changes(_Opened(before, user), _Opened(after, user))
    return [change._replace(kind=kind) for change in changes]


def widest_first(pattern: str) -> tuple[bool, bool, str]:
    return pattern != ANY, ANY not in pattern, pattern


class _Opened:
    """What one side opens to one person."""

    def __init__(self, side: Side, user: str) -> None:
        self.type, self._user, self._is_anyone = side.type, user or SOMEONE, not user
        self.protected = frozenset(side.type.protected_patterns)
        # Each grant as it applies to the person, as it is written, and its access.
        self.lines: set[tuple[str, str, Access]] = set()
        self._by_own = defaultdict[str, list[tuple[str, Access]]](list)
        for written, access in side.grants:
            if own := expanded(written, self._user) if side.type.personal else written:
                self.lines.add((own, written, access))
                self._by_own[own].append((written, access))

    def access(self, pattern: str) -> Access | None:
        """Returns the access to every value under the pattern that has no narrower grant."""
        lines = (one for p in self.type.patterns_over(pattern) for one in self._by_own.get(p, ()))
        return _highest(a for written, a in lines if self.type.opens(written, pattern, self._user))

    def cut_from(self, pattern: str) -> list[str]:
        return self.type.protections.cut_from(pattern) if self.type.protections else []

    def guarding(self, own: str, written: str, access: Access) -> Iterator[str]:
        """Yields the protections that would keep some value from a grant."""
        if (protections := self.type.protections) is None:
            return
        yield from protections.cut_from(anchor(self.type, written) if self._is_anyone else own)
        yield from set(protections.over(own)).difference(protections.over(written))
        for pattern, is_alike in () if ANY in own else protections.within(own, shallow=False):
            if not is_alike or _RANK[self.access(pattern)] < _RANK[access]:
                yield pattern


def _pattern_changes(was: _Opened, now: _Opened) -> Iterator[GrantChange]:
    # 1. Find the patterns under those that were edited, protections included.
    lines = sorted(was.lines | now.lines)
    edited_lines, moved = was.lines ^ now.lines, was.protected ^ now.protected
    edited = {own for own, _, _ in edited_lines} | moved
    cut = (one for side in (was, now) for pattern in edited for one in side.cut_from(pattern))
    over = {
        pattern: wider
        for pattern in {*(own for own, _, _ in lines), *moved, *cut}
        if not edited.isdisjoint(wider := was.type.patterns_over(pattern))
    }
    moves = {pattern: (was.access(pattern), now.access(pattern)) for pattern in cancellable(over)}

    # 2. Keep those whose access moves differently from that of the nearest one above them.
    excepted: dict[str, list[str]] = {}
    for pattern in sorted(over, key=lambda p: len(over.keys() & over[p])):  # the widest first
        nearest = next((p for p in over[pattern] if p in excepted), None)
        if nearest is None or moves[nearest] != moves[pattern]:
            excepted[pattern] = []
            if nearest is not None:
                excepted[nearest].append(pattern)

    # 3. Write {user} again, so that everyone's change reads the same.
    spelled = {own: written for own, written, _ in (*lines, *sorted(edited_lines))}
    for pattern, narrower in excepted.items():
        if len(set(moves[pattern])) > 1:
            others = sorted((spelled.get(one, one) for one in narrower), key=widest_first)
            yield GrantChange(spelled.get(pattern, pattern), *moves[pattern], tuple(others))

    yield from _indirect_gains(was, now, was.protected - now.protected)
    yield from map(GrantChange.reversed, _indirect_gains(now, was, now.protected - was.protected))


def _indirect_gains(was: _Opened, now: _Opened, lifted: Set[str]) -> Iterator[GrantChange]:
    """A protection guards more than its pattern matches, so lifting one can give more than that."""
    freed = defaultdict[str, list[Access]](list)
    for own, written, access in now.lines if lifted else ():
        for pattern in filter(lifted.__contains__, was.guarding(own, written, access)):
            if not now.type.protections or now.type.protections.admitted([written], pattern):
                freed[pattern].append(access)
    for pattern, accesses in freed.items():
        most = _highest(accesses)
        if not _RANK[was.access(pattern)] < _RANK[most] <= _RANK[now.access(pattern)]:
            yield GrantChange(pattern, None, most, indirect=True)


def _range_changes(before: Side, after: Side) -> Iterator[GrantChange]:
    """Cuts the number line at each end of a range, and joins the pieces that move alike."""
    patterns = {pattern for pattern, _ in before.grants | after.grants}
    ends = sorted({end for pattern in patterns - {ANY} for end in bounds(pattern)})
    moves = [*zip(_along(before, ends), _along(after, ends), strict=True)]
    runs = [(move, [*run]) for move, run in groupby(range(len(moves)), moves.__getitem__)]

    def span(first: int, last: int) -> tuple[str, tuple[str, ...]]:
        """Returns the range around some pieces, and those of its ends that they leave out."""
        low, high = f"{ends[(first - 1) // 2]:f}", f"{ends[last // 2]:f}"
        left_out = (end for end, piece in ((low, first), (high, last)) if piece % 2 == 0)
        return range_of(low, high), tuple(left_out)

    # Only "*" reaches past the ends, so the first run and the last move alike.
    outside, inside = runs[0][0], runs[1:-1]
    hull: tuple[str, ...] = ()
    if inside:
        whole, left_out = span(inside[0][1][0], inside[-1][1][-1])
        hull = (whole,)
    if outside[0] != outside[1]:
        yield GrantChange(ANY, *outside, hull)
        yield from (GrantChange(end, *outside) for end in (left_out if inside else ()))
    for (was, now), pieces in inside:
        if was != now:
            pattern, left_out = span(pieces[0], pieces[-1])
            yield GrantChange(pattern, was, now, left_out)


def _along(side: Side, ends: list[Decimal]) -> Iterator[Access | None]:
    """Yields the access to each piece: below the first end, at it, up to the next, and so on."""
    ranges = sorted(((*bounds(pattern), access) for pattern, access in side.grants), reverse=True)
    reach: dict[Access, Decimal] = {}  # how far the ranges that have begun go
    everywhere = _highest(access for pattern, access in side.grants if pattern == ANY)
    yield everywhere
    for end in ends:
        while ranges and ranges[-1][0] <= end:
            _, high, access = ranges.pop()
            reach[access] = max(high, reach.get(access, high))
        yield _highest(access for access, high in reach.items() if high >= end)
        yield _highest(access for access, high in reach.items() if high > end)


def _highest(accesses: Iterable[Access]) -> Access | None:
    return max(accesses, key=_RANK.__getitem__, default=None)
