"""How one person's or group's tools and grants differ between two policies, at one instant."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from rolegate.analysis.subjects import access_to, entries_of, listed
from rolegate.decision.member import Member
from rolegate.decision.roles import RoleSet
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.catalog import KINDS, Catalog, EntryName
from rolegate.model.names import ANY
from rolegate.model.objects import ADDRESS, ObjectType

_RANK = {None: 0, READ: 1, WRITE: 2}

# What someone is granted under one policy. None stands for nothing.
Side = tuple[Catalog, Member | None]


class ToolChange(NamedTuple):
    gained: tuple[EntryName, ...] = ()
    lost: tuple[EntryName, ...] = ()
    # A role that opens no tool still makes a member, for whom a group's grants count.
    joined: bool = False
    left: bool = False


class GrantChange(NamedTuple):
    """Access to each value that `pattern` covers, apart from those that `excepted` cover."""

    pattern: str
    before: Access | None
    after: Access | None
    excepted: tuple[str, ...] = ()
    kind: str = ADDRESS

    @property
    def gain(self) -> bool:
        return _RANK[self.after] > _RANK[self.before]


def tool_change(old: Catalog, was: RoleSet | None, new: Catalog, now: RoleSet | None) -> ToolChange:
    before, after = listed(old, was), listed(new, now)
    return ToolChange(_ordered(after - before), _ordered(before - after))


def partial_change(
    old: Catalog, was: RoleSet | None, new: Catalog, now: RoleSet | None
) -> ToolChange:
    """What the roles open under neither policy, but bring nearer or further with other roles."""
    gained, lost = [], []
    for name, entry in entries_of(new):
        earlier = old.section(name.kind).get(name.name)
        if entry.disabled or earlier is None or set(earlier.requires) != set(entry.requires):
            continue  # nobody has it, or it is among the changes to the catalog
        before, after = (
            set(r.missing(entry.requires) if r else entry.requires) for r in (was, now)
        )
        if before and after:
            gained += [name] if before - after else []
            lost += [name] if after - before else []
    if gained or lost or any(tool_change(old, was, new, now)):
        return ToolChange(_ordered(gained), _ordered(lost))
    return ToolChange(joined=bool(now and not was), left=bool(was and not now))


def _ordered(some: Iterable[EntryName]) -> tuple[EntryName, ...]:
    return tuple(sorted(some, key=lambda entry: (KINDS.index(entry.kind), entry.name)))


def grant_changes(old: Side, new: Side) -> list[GrantChange]:
    """By kind. One whose type has changed is lost whole, and gained anew."""
    before, after = _granted(*old), _granted(*new)
    found: list[GrantChange] = []
    for key in before | after:
        was, now = before.get(key, {}), after.get(key, {})
        if was != now:
            members = old[1] if was else None, new[1] if now else None
            found += _changes_of_kind(*key, was, now, members)
    return sorted(found, key=lambda change: (change.kind, _widest_first(change.pattern)))


def _granted(
    catalog: Catalog, member: Member | None
) -> dict[tuple[str, ObjectType], dict[str, Access]]:
    kinds = member.granted() if member else {}
    return {(kind, catalog.type_of(kind)): patterns for kind, patterns in kinds.items()}


def _changes_of_kind(
    kind: str,
    type_: ObjectType,
    before: Mapping[str, Access],
    after: Mapping[str, Access],
    members: tuple[Member | None, Member | None],
) -> Iterator[GrantChange]:
    edited = {pattern for pattern, _ in before.items() ^ after.items()}
    over = {
        pattern: wider
        for pattern in {*before, *after}
        if not edited.isdisjoint(wider := type_.patterns_over(pattern))
    }
    # Asking about a pattern asks about every value under it that no narrower grant names.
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
