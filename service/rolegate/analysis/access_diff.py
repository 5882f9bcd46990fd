"""Compares one person's or group's tools and grants under two policies, at one instant."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rolegate.analysis.subjects import NOBODY, Subject, access_to, entries_of, listed
from rolegate.decision.member import Member
from rolegate.decision.roles import RoleSet
from rolegate.decision.workspace import Workspace
from rolegate.model.addresses import READ, WRITE, Access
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


GrantChanges = tuple[GrantChange, ...]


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


class GrantComparison:
    """Compares grants in one workspace. People who are in the same groups share that work."""

    def __init__(
        self, catalogs: tuple[Catalog, Catalog], workspaces: tuple[Workspace, Workspace]
    ) -> None:
        self._catalogs, self._workspaces = catalogs, workspaces
        self._shared: dict[object, tuple[set[_Pattern], set[_Pattern], GrantChanges]] = {}

    def changes(self, subject: Subject, members: _Members) -> list[GrantChanges]:
        """Returns the subject's changes, in parts that do not overlap.

        `members` is the subject before and after, or None where their grants do not count.
        """
        own = self._granted([() if not m or subject.is_group else [subject.name] for m in members])
        groups = tuple(frozenset(member.groups if member else ()) for member in members)
        if not any(groups):
            return [_changes(own, members)]
        if groups not in self._shared:
            shared = self._granted([[GROUP_PREFIX + name for name in some] for some in groups])
            sides = zip(self._workspaces, groups, strict=True)
            holders = [Member(workspace, NOBODY, some, None) for workspace, some in sides]
            self._shared[groups] = (*_named_and_over(shared), _changes(shared, holders))
        their_named, their_over, their_changes = self._shared[groups]
        named, over = _named_and_over(own)
        if named.isdisjoint(their_over) and over.isdisjoint(their_named):
            return [their_changes, _changes(own, members)]
        both = [[subject.name, *(GROUP_PREFIX + g for g in m.groups)] if m else () for m in members]
        return [_changes(self._granted(both), members)]

    def _granted(self, holders: Sequence[Iterable[str]]) -> _Granted:
        """Groups grants by kind and type, so a change of type loses all and gains all anew."""
        granted: _Granted = {}
        for side, workspace in enumerate(self._workspaces):
            for holder in holders[side]:
                for grant in workspace.holder(holder).grants(holder, workspace.name):
                    key = grant.kind, self._catalogs[side].type_of(grant.kind)
                    granted.setdefault(key, (set(), set()))[side].add((grant.pattern, grant.access))
        return granted


def _named_and_over(granted: _Granted) -> tuple[set[_Pattern], set[_Pattern]]:
    """Returns the granted patterns, and every pattern that would cover one of them."""
    named = {(*key, pattern) for key, (was, now) in granted.items() for pattern, _ in was | now}
    return named, {(kind, t, wider) for kind, t, p in named for wider in t.patterns_over(p)}


def _changes(granted: _Granted, members: _Members) -> GrantChanges:
    found: list[GrantChange] = []
    for (kind, type_), (was, now) in granted.items():
        if was != now:
            asked = members[0] if was else None, members[1] if now else None
            found += _changes_of_kind(kind, type_, was, now, asked)
    return tuple(sorted(found, key=lambda change: (change.kind, _widest_first(change.pattern))))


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
    moves = {p: [access_to(m, kind, type_, p) if m else None for m in members] for p in over}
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
