"""Compares one person's or group's tools and grants under two policies, at one instant."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from functools import cache, cached_property
from typing import NamedTuple

from rolegate.analysis.subjects import NOBODY, Subject, access_to, entries_of, listed
from rolegate.decision.holders import NO_HOLDER, Holder, parts_of
from rolegate.decision.member import Member
from rolegate.decision.roles import RoleSet
from rolegate.decision.workspace import Workspace
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import KINDS, Catalog, EntryName, by_new_names
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.objects import ADDRESS, ObjectType

_RANK = {None: 0, READ: 1, WRITE: 2}

_Members = Sequence[Member | None]  # before and after
_Grants = set[tuple[str, Access]]
_Granted = dict[tuple[str, ObjectType], tuple[_Grants, _Grants]]
_Pattern = tuple[str, ObjectType, str]


class ToolChange(NamedTuple):
    gained: tuple[EntryName, ...] = ()
    lost: tuple[EntryName, ...] = ()
    # Membership matters even if the role has no tools, since grants count only for members.
    joined: bool = False
    left: bool = False


class GrantChange(NamedTuple):
    """A change of access to the values that match `pattern`, except those matching `excepted`."""

    pattern: str
    before: Access | None
    after: Access | None
    excepted: tuple[str, ...] = ()
    kind: str = ADDRESS

    @property
    def gain(self) -> bool:
        return _RANK[self.after] > _RANK[self.before]


class GrantChanges(tuple[GrantChange, ...]):
    """All the people of a group share one of these, so it computes its hash only once."""

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


def plain_renames(old: Catalog, new: Catalog) -> dict[str, str]:
    """Returns old name → new name for the permissions that are only renamed, and not merged."""
    moved = {name: to for name, to in new.renamed.items() if name in old.permissions}
    sources = Counter(moved.values())
    merged = {to for to, count in sources.items() if count > 1 or to in old.permissions}
    return {name: to for name, to in moved.items() if to not in merged}


def tool_change(old: Catalog, new: Catalog, was: RoleSet | None, now: RoleSet | None) -> ToolChange:
    before, after = listed(old, was), listed(new, now)
    return ToolChange(_ordered(after - before), _ordered(before - after))


def partial_change(
    old: Catalog, new: Catalog, was: RoleSet | None, now: RoleSet | None
) -> ToolChange:
    """Finds the tools for which the roles gain or lose some of the required permissions.

    The roles alone allow these tools under neither policy. The change still matters to someone who
    gets the other permissions from an asserted group.
    """
    gained, lost, renames = [], [], plain_renames(old, new)
    for name, entry in entries_of(new):
        earlier = old.section(name.kind).get(name.name)
        if entry.disabled or earlier is None:
            continue
        if by_new_names(earlier.requires, renames) != set(entry.requires):
            continue  # the diff reports this as a change to the catalog
        before = by_new_names(was.missing(earlier.requires) if was else earlier.requires, renames)
        after = set(now.missing(entry.requires) if now else entry.requires)
        if before and after:
            gained += [name] if before - after else []
            lost += [name] if after - before else []
    if gained or lost or any(tool_change(old, new, was, now)):
        return ToolChange(_ordered(gained), _ordered(lost))
    return ToolChange(joined=bool(now and not was), left=bool(was and not now))


def _ordered(some: Iterable[EntryName]) -> tuple[EntryName, ...]:
    return tuple(sorted(some, key=lambda entry: (KINDS.index(entry.kind), entry.name)))


class _Holder:
    """One user's or group's grants before and after, or none for a side where they do not count.

    A pattern includes its type, so a change of type loses all and gains all anew.
    """

    def __init__(self, catalogs: Sequence[Catalog], holders: Sequence[Holder]) -> None:
        self._catalogs, self._holders = catalogs, holders
        self.edited: set[_Pattern] = set()
        if holders[0] is not holders[1] or catalogs[0] is not catalogs[1]:
            was, now = self.sides
            self.edited = {one for one in self.named if was.get(one) != now.get(one)}

    @cached_property
    def sides(self) -> list[dict[_Pattern, set[Access]]]:
        sides: list[dict[_Pattern, set[Access]]] = [{}, {}]
        for side, catalog, holder in zip(sides, self._catalogs, self._holders, strict=True):
            for key, granted in holder.granted.items():
                kind, pattern = parts_of(key)
                side[kind, catalog.type_of(kind), pattern] = {*granted.accesses}
        return sides

    @cached_property
    def named(self) -> set[_Pattern]:
        return self.sides[0].keys() | self.sides[1].keys()

    @cached_property
    def under(self) -> dict[_Pattern, list[_Pattern]]:
        """Maps each pattern that would cover some of those that are named to them."""
        under: dict[_Pattern, list[_Pattern]] = {}
        for pattern in self.named:
            for wider in _over([pattern]):
                under.setdefault(wider, []).append(pattern)
        return under

    def overlaps(self, named: Set[_Pattern], over: Set[_Pattern]) -> bool:
        """Returns whether a grant covers one of `named`, or is covered by one."""
        return not (self.under.keys().isdisjoint(named) and over.isdisjoint(self.named))


class GrantComparison:
    """Compares grants in one workspace. It looks only at those that overlap an edited one, and
    people share that work unless they differ in a group that has such a grant.
    """

    def __init__(
        self, catalogs: tuple[Catalog, Catalog], workspaces: tuple[Workspace, Workspace]
    ) -> None:
        self._catalogs, self._workspaces = catalogs, workspaces
        self._group = cache(self._holder)
        self._edited_in = cache(_edited_in)
        self._shared: dict[frozenset[_Holder], GrantChanges] = {}

    def changes(self, subject: Subject, members: _Members) -> list[GrantChanges]:
        """Returns the subject's changes, in parts that do not overlap.

        `members` is the subject before and after, or None where their grants do not count.
        """
        own = self._holder(subject.name, *(bool(m and not subject.is_group) for m in members))
        was, now = (member.groups if member else frozenset() for member in members)
        groups = [self._group(GROUP_PREFIX + name, name in was, name in now) for name in was | now]
        changed = frozenset(group for group in groups if group.edited)
        if not (changed or own.edited):
            return []
        if any(group.overlaps(own.named, own.under.keys()) for group in groups):
            return [_changes([own, *groups], members)]
        edited = self._edited_in(changed)
        key = frozenset(group for group in groups if group.overlaps(*edited))
        if key not in self._shared:
            sides = zip(self._workspaces, (was, now), strict=True)
            self._shared[key] = _changes(
                key, [Member(ws, NOBODY, some, None) for ws, some in sides]
            )
        return [self._shared[key], _changes([own], members)]

    def _holder(self, name: str, *counts: bool) -> _Holder:
        sides = zip(self._workspaces, counts, strict=True)
        return _Holder(self._catalogs, [ws.holder(name) if it else NO_HOLDER for ws, it in sides])


def _over(patterns: Iterable[_Pattern]) -> set[_Pattern]:
    """Returns every pattern that would cover one of these."""
    return {(kind, t, wider) for kind, t, p in patterns for wider in t.patterns_over(p)}


def _edited_in(holders: Collection[_Holder]) -> tuple[set[_Pattern], set[_Pattern]]:
    """Returns the edited patterns, and every pattern that would cover one of them."""
    edited = {pattern for holder in holders for pattern in holder.edited}
    return edited, _over(edited)


def _changes(holders: Collection[_Holder], members: _Members) -> GrantChanges:
    edited, near = _edited_in(holders)
    for holder in holders:
        near.update(*(holder.under[pattern] for pattern in holder.under.keys() & edited))
    granted: _Granted = {}
    for holder in holders:
        for pattern in holder.named & near:
            both = granted.setdefault(pattern[:2], (set(), set()))
            for grants, side in zip(both, holder.sides, strict=True):
                grants.update((pattern[2], access) for access in side.get(pattern, ()))
    found: list[GrantChange] = []
    for (kind, type_), (was, now) in granted.items():
        if was != now:
            asked = members[0] if was else None, members[1] if now else None
            found += _changes_of_kind(kind, type_, was, now, asked)
    found.sort(key=lambda change: (change.kind, _widest_first(change.pattern)))
    return GrantChanges(found)


def _changes_of_kind(
    kind: str, type_: ObjectType, before: _Grants, after: _Grants, members: _Members
) -> Iterator[GrantChange]:
    edited = {pattern for pattern, _ in before ^ after}
    over = {
        pattern: wider
        for pattern, _ in before | after
        if not edited.isdisjoint(wider := type_.patterns_over(pattern))
    }
    # The access to a pattern is the access to every value under it that has no narrower grant.
    moves = {
        p: [access_to(m, kind, type_, p) if m else None for m in members] for p in cancellable(over)
    }
    excepted: dict[str, list[str]] = {}
    for pattern in sorted(over, key=lambda p: len(over.keys() & over[p])):  # the widest first
        nearest = next((p for p in over[pattern] if p in excepted), None)
        if nearest is None or moves[nearest] != moves[pattern]:
            excepted[pattern] = []
            if nearest is not None:
                excepted[nearest].append(pattern)
    for pattern, narrower in excepted.items():
        was, now = moves[pattern]
        if was != now:
            yield GrantChange(pattern, was, now, tuple(sorted(narrower, key=_widest_first)), kind)


def _widest_first(pattern: str) -> tuple[bool, bool, str]:
    return pattern != ANY, ANY not in pattern, pattern
