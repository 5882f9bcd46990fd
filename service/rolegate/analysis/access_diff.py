"""Compares one person's or group's tools and grants under two policies, at one instant."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from functools import cache, cached_property, partial
from itertools import chain
from typing import NamedTuple, get_args

from rolegate.analysis.pattern_diff import (
    SOMEONE,
    GrantChange,
    Side,
    anchor,
    changes_of_kind,
    widest_first,
)
from rolegate.analysis.strictness import is_looser
from rolegate.analysis.subjects import Subject, entries_of, listed, roles_of
from rolegate.decision.holders import NO_HOLDER, Holder, parts_of
from rolegate.decision.member import Member
from rolegate.decision.roles import RoleSet
from rolegate.decision.workspace import Workspace
from rolegate.model.addresses import Access
from rolegate.model.catalog import Catalog, EntryName, Kind, by_new_names
from rolegate.model.names import GROUP_PREFIX
from rolegate.model.objects import ADDRESS_TYPE, TYPES, ObjectType
from rolegate.model.personal import USER, expanded
from rolegate.model.protections import Protections

_Anchor = tuple[str, str, str]  # a kind, the name of its type, and a pattern


class ToolChange(NamedTuple):
    gained: tuple[EntryName, ...] = ()
    lost: tuple[EntryName, ...] = ()
    # Membership matters even if the role has no tools, since grants count only for members.
    joined: bool = False
    left: bool = False
    # The entries that they keep, but whose limit or approval stops fewer calls, or more.
    loosened: tuple[EntryName, ...] = ()
    tightened: tuple[EntryName, ...] = ()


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


def permissions_to_compare(old: Catalog, new: Catalog) -> set[str]:
    """Returns the permissions that a diff lists, by their new names.

    It leaves out one that is added or removed together with the entries that require it.
    """
    renames = plain_renames(old, new)
    was, now = (by_new_names(catalog.permissions, renames) for catalog in (old, new))
    required = (p for catalog in (old, new) for _, e in entries_of(catalog) for p in e.requires)
    return {*(was & now), *((was ^ now) - by_new_names(required, renames))}


def tool_change(old: Catalog, new: Catalog, was: RoleSet | None, now: RoleSet | None) -> ToolChange:
    before, after = listed(old, was), listed(new, now)
    return ToolChange(_ordered(after - before), _ordered(before - after))


def whole_change(
    old: Catalog, new: Catalog, was: RoleSet | None, now: RoleSet | None
) -> ToolChange:
    """Adds limits, approvals and permissions to `tool_change`.

    A permission is access in itself, to `Can` and for approving calls. It is left out if an entry
    that requires it comes or goes with it, unless it is also an approver's.
    """
    renames, change = plain_renames(old, new), tool_change(old, new, was, now)
    before = by_new_names(filter(was.has, old.permissions) if was else (), renames)
    after = set(filter(now.has, new.permissions) if now else ())

    def with_permissions(
        catalog: Catalog, entries: tuple[EntryName, ...], permissions: Set[str]
    ) -> tuple[EntryName, ...]:
        told = {p for kind, name in entries for p in catalog.section(kind)[name].requires}
        told -= {p for tool in catalog.tools.values() if tool.approval for p in tool.approval.by}
        untold = permissions - by_new_names(told, renames)
        untold = untold and untold & permissions_to_compare(old, new)
        return *entries, *(EntryName("permission", name) for name in sorted(untold))

    kept = listed(old, was) & listed(new, now) if old is not new else ()
    sides = {one: [c.section(one.kind)[one.name] for c in (old, new)] for one in kept}
    return ToolChange(
        with_permissions(new, change.gained, after - before),
        with_permissions(old, change.lost, before - after),
        loosened=_ordered(one for one, (a, b) in sides.items() if is_looser(b, a, renames)),
        tightened=_ordered(one for one, (a, b) in sides.items() if is_looser(a, b, renames)),
    )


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
    return tuple(sorted(some, key=lambda entry: (get_args(Kind).index(entry.kind), entry.name)))


class _Holder:
    """A user's, group's or role's grants before and after, or none on a side where they do not
    count. They are filed under their anchors, each with the name of its type, so a change of type
    loses all and gains all anew.
    """

    def __init__(
        self, catalogs: Sequence[Catalog], moved: Mapping[str, Protections], *holders: Holder
    ) -> None:
        """`moved` has each kind's protections that only one of the catalogs has."""
        self._catalogs, self._holders = catalogs, holders
        self.edited: set[_Anchor] = set()
        if holders[0] is not holders[1] or catalogs[0] is not catalogs[1]:
            was, now = self.sides
            self.edited = {
                one
                for one in self.named
                if was.get(one) != now.get(one) or _meets(moved.get(one[0]), one[2])
            }

    @cached_property
    def sides(self) -> list[dict[_Anchor, set[tuple[str, Access]]]]:
        sides: list[dict[_Anchor, set[tuple[str, Access]]]] = [{}, {}]
        for side, catalog, holder in zip(sides, self._catalogs, self._holders, strict=True):
            for key, granted in holder.granted.items():
                kind, pattern = parts_of(key)
                type_ = catalog.type_of(kind)
                grants = side.setdefault((kind, type_.name, anchor(type_, pattern)), set())
                grants.update((pattern, access) for access in granted.accesses)
        return sides

    @cached_property
    def named(self) -> set[_Anchor]:
        return self.sides[0].keys() | self.sides[1].keys()

    @cached_property
    def under(self) -> dict[_Anchor, list[_Anchor]]:
        """Maps each pattern that would cover some of those that are named to them."""
        under: dict[_Anchor, list[_Anchor]] = {}
        for pattern in self.named:
            for wider in _over([pattern]):
                under.setdefault(wider, []).append(pattern)
        return under

    def overlaps(self, named: Set[_Anchor], over: Set[_Anchor]) -> bool:
        """Returns whether a grant covers one of `named`, or is covered by one."""
        return not (self.under.keys().isdisjoint(named) and over.isdisjoint(self.named))


class _Edit:
    """Some holders' edited grants, with those of theirs that overlap one."""

    def __init__(self, catalogs: Sequence[Catalog], holders: Collection[_Holder]) -> None:
        edited, near = _edited_in(holders)
        for holder in holders:
            near.update(*(holder.under[pattern] for pattern in holder.under.keys() & edited))
        self._kinds: dict[tuple[str, str], list[Side]] = {}
        for holder in holders:
            for pattern in holder.named & near:
                if (sides := self._kinds.get(pattern[:2])) is None:
                    sides = self._kinds[pattern[:2]] = _no_grants(catalogs, *pattern[:2])
                for side, filed in zip(sides, holder.sides, strict=True):
                    side.grants.update(filed.get(pattern, ()))
        self._changes: dict[str, GrantChanges] = {}

    def changes_for(self, user: str) -> GrantChanges:
        """All whose id makes no difference share one answer."""
        user = SOMEONE if user and not self._depends_on(user) else user
        if user not in self._changes:
            found = [
                change
                for (kind, _), (was, now) in self._kinds.items()
                for change in changes_of_kind(kind, was, now, user)
            ]
            found.sort(key=lambda one: (one.kind, widest_first(one.pattern), one.indirect))
            self._changes[user] = GrantChanges(found)
        return self._changes[user]

    def _depends_on(self, user: str) -> bool:
        for type_, pattern in self._personal:
            if (own := expanded(pattern, user)) is None:
                return True
            if (found := type_.protections) and (
                found.over(own) or next(found.within(own, shallow=False), None)
            ):
                return True
        return bool(self._personal) and user in self._text

    @cached_property
    def _personal(self) -> set[tuple[ObjectType, str]]:
        sides = chain.from_iterable(self._kinds.values())
        return {(t, p) for t, grants in sides for p, _ in grants if t.is_personal(p)}

    @cached_property
    def _text(self) -> str:
        sides = chain.from_iterable(self._kinds.values())
        return "\n".join(p.replace(USER, "\n") for side in sides for p, _ in side.grants)


class GrantComparison:
    """Compares grants under two catalogs. It looks only at those that overlap an edited one, and
    people share that work unless they differ in a group or a role that has such a grant.
    """

    def __init__(self, old: Catalog, new: Catalog) -> None:
        self._catalogs = catalogs = old, new
        self._new_holder = partial(_Holder, catalogs, _moved_protections(old, new))
        self._holder = cache(self._new_holder)
        self._edit = cache(partial(_Edit, catalogs))
        self._edited_in = cache(_edited_in)
        self._roles = cache(self._role_holders)

    def changes(
        self, subject: Subject, workspaces: Sequence[Workspace], members: Sequence[Member | None]
    ) -> list[GrantChanges]:
        """Returns the subject's changes, in parts that do not overlap.

        `members` is the subject before and after, or None where their grants do not count.
        """

        def holders(name: str, *counts: object) -> Iterator[Holder]:
            sides = zip(workspaces, counts, strict=True)
            return (workspace.holder(name) if it else NO_HOLDER for workspace, it in sides)

        user = "" if subject.is_group else subject.name
        own = self._new_holder(*holders(user, *(member and user for member in members)))
        was, now = (member.groups if member else frozenset() for member in members)
        shared = [self._holder(*holders(GROUP_PREFIX + g, g in was, g in now)) for g in was | now]
        shared += self._roles(*(member and roles_of(member) for member in members))
        changed = frozenset(holder for holder in shared if holder.edited)
        if not (changed or own.edited):
            return []
        if any(holder.overlaps(own.named, own.under.keys()) for holder in shared):
            return [_Edit(self._catalogs, [own, *shared]).changes_for(user)]
        edited = self._edited_in(changed)
        edits = [self._edit(frozenset(holder for holder in shared if holder.overlaps(*edited)))]
        edits += [_Edit(self._catalogs, [own])] if own.edited else []
        return [edit.changes_for(user) for edit in edits]

    def between_roles(self, was: RoleSet | None, now: RoleSet | None) -> GrantChanges:
        """Returns the changes for someone who has no grants but those of these roles."""
        return self._edit(frozenset(self._roles(was, now))).changes_for("")

    def _role_holders(self, *sides: RoleSet | None) -> list[_Holder]:
        was, now = ({one[:2]: one[2] for one in held.holders} if held else {} for held in sides)
        return [self._holder(was.get(key, NO_HOLDER), now.get(key, NO_HOLDER)) for key in was | now]


def _moved_protections(old: Catalog, new: Catalog) -> dict[str, Protections]:
    moved = {}
    for kind in old.objects.keys() & new.objects.keys():
        was, now = old.objects[kind], new.objects[kind]
        if was.name == now.name and was != now:
            before, after = (set(t.protected_patterns) for t in (was, now))
            moved[kind] = Protections(now.family, before ^ after)
    return moved


def _meets(protections: Protections | None, pattern: str) -> bool:
    return protections is not None and bool(
        protections.over(pattern)
        or protections.cut_from(pattern)
        or any(protections.within(pattern, shallow=False))
    )


def _no_grants(catalogs: Sequence[Catalog], kind: str, type_name: str) -> list[Side]:
    """A side on which the kind has another type, and so none of these grants, borrows this one."""
    types = (catalog.objects.get(kind, ADDRESS_TYPE) for catalog in catalogs)
    alike = [type_ for type_ in types if type_.name == type_name]
    return [Side(alike[0], set()), Side(alike[-1], set())]


def _over(anchors: Iterable[_Anchor]) -> set[_Anchor]:
    """Returns every pattern that would cover one of these."""
    return {(kind, t, wider) for kind, t, p in anchors for wider in TYPES[t].patterns_over(p)}


def _edited_in(holders: Collection[_Holder]) -> tuple[set[_Anchor], set[_Anchor]]:
    """Returns the edited patterns, and every pattern that would cover one of them."""
    edited = {pattern for holder in holders for pattern in holder.edited}
    return edited, _over(edited)
