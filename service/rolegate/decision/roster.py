"""Keeps a workspace's people sorted, so that a page of them is cheap however many there are."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import compress, repeat
from operator import contains
from typing import TypeVar

from rolegate.decision.holders import NO_HOLDER, Groups, Holder, Key
from rolegate.model.cancellation import cancellable
from rolegate.model.rules import GroupMembership, Membership

# The roles that someone holds, directly or through a stored group, each with its end or None.
RoleEnds = frozenset[tuple[str, datetime | None]]

_Key = TypeVar("_Key")
MOST_MOVED = 1000  # after a larger change, a new index is made when it is next needed
_SLICE = 2000  # items that a search compares before it lets other threads run


@dataclass(frozen=True, slots=True, eq=False)
class Roster:
    """Every list is sorted, and includes people whose roles have ended."""

    _people: Mapping[str, Holder]
    _groups: Groups
    _users: list[str]
    _folded: list[str]  # `_users`, for searching
    by_roles: dict[RoleEnds, list[str]]
    by_group: dict[str, list[str]]
    by_role: dict[str, list[str]]  # held directly or through a stored group
    by_grant: dict[Key, list[str]]  # their own grants only
    _group_names: list[str]  # of those that have people, roles or grants

    @property
    def everyone(self) -> list[str]:
        return self._users

    @classmethod
    def of(cls, people: Mapping[str, Holder], groups: Groups) -> "Roster":
        users = sorted(people)
        made = cls(people, groups, users, [*map(fold, users)], {}, {}, {}, {}, [])
        for user in users:
            made.by_roles.setdefault(ends := role_ends(people[user], groups), []).append(user)
            for role in {role for role, _ in ends}:
                made.by_role.setdefault(role, []).append(user)
            for key in people[user].granted:
                made.by_grant.setdefault(key, []).append(user)
            for group in _groups_of(people[user]):
                made.by_group.setdefault(group, []).append(user)
        made._group_names.extend(sorted({*groups.by_name, *made.by_group}))
        return made

    def users(self, search: str = "", after: str = "", role: str = "") -> Iterator[str]:
        """Yields the users after `after` whose id contains `search`, which is case-folded."""
        if role:
            return _matching(self.by_role.get(role, []), search, after)
        later = range(bisect_right(self._users, after), len(self._users))
        return containing(search, self._users, self._folded, later)

    def users_in(self, group: str, search: str = "", after: str = "") -> Iterator[str]:
        return _matching(self.by_group.get(group, []), search, after)

    def groups(self, search: str, start: str) -> Iterator[str]:
        """Yields the groups from `start` on whose name contains `search`."""
        names = self._group_names
        later = map(names.__getitem__, range(bisect_left(names, start), len(names)))
        return (name for name in later if search in name.casefold())

    def member_count(self, at: datetime) -> int:
        return sum(
            len(users)
            for ends, users in self.by_roles.items()
            if any(end is None or end > at for _, end in ends)
        )

    def changed(
        self,
        people: Mapping[str, Holder],
        groups: Groups,
        edited_users: Collection[str],
        edited_groups: Collection[str],
    ) -> "Roster | None":
        """Returns the roster after an edit, or None if it is cheaper to make a new one."""
        moved = set(edited_users)
        for name in edited_groups:
            was, now = (some.by_name.get(name, NO_HOLDER) for some in (self._groups, groups))
            if role_ends(was, groups) != role_ends(now, groups):
                moved.update(self.by_group.get(name, ()))
        if len(moved) > MOST_MOVED:
            return None
        users, folded = self._users, self._folded
        if came_or_went := [user for user in moved if (user in people) != (user in self._people)]:
            users, folded = users.copy(), folded.copy()
        for user in came_or_went:
            position = bisect_left(users, user)
            if user in people:
                users.insert(position, user)
                folded.insert(position, fold(user))
            else:
                del users[position], folded[position]

        def roles(everyone: Mapping[str, Holder], known: Groups) -> set[tuple[RoleEnds, str]]:
            return {(role_ends(everyone[user], known), user) for user in moved if user in everyone}

        def group_members(everyone: Mapping[str, Holder]) -> set[tuple[str, str]]:
            return {(g, user) for user in moved for g in _groups_of(everyone.get(user, NO_HOLDER))}

        def grants(everyone: Mapping[str, Holder]) -> set[tuple[Key, str]]:
            return {(key, u) for u in edited_users for key in everyone.get(u, NO_HOLDER).granted}

        old, new = roles(self._people, self._groups), roles(people, groups)
        by_roles = _moved(self.by_roles, old, new)
        each = ({(role, user) for ends, user in some for role, _ in ends} for some in (old, new))
        by_role = _moved(self.by_role, *each)
        by_grant = _moved(self.by_grant, grants(self._people), grants(people))
        by_group = _moved(self.by_group, group_members(self._people), group_members(people))
        names = self._group_names
        if groups is not self._groups or by_group.keys() != self.by_group.keys():
            names = sorted({*groups.by_name, *by_group})
        return Roster(people, groups, users, folded, by_roles, by_group, by_role, by_grant, names)


def _matching(users: list[str], search: str, after: str) -> Iterator[str]:
    later = map(users.__getitem__, range(bisect_right(users, after), len(users)))
    return (user for user in later if search in user.casefold())


def containing(search: str, items: Sequence[_Key], texts: list[str], span: range) -> Iterator[_Key]:
    """Yields the items at the positions in `span` whose texts contain `search`."""
    for start in cancellable(span[::_SLICE]):
        part = slice(start, min(start + _SLICE, span.stop))
        yield from compress(items[part], map(contains, texts[part], repeat(search)))


def role_ends(holder: Holder, groups: Groups) -> RoleEnds:
    ends: list[tuple[str, datetime | None]] = [(role, None) for role in holder.roles]
    for link in holder.links:
        if isinstance(link, Membership):
            ends.append((link.role, link.until))
            continue
        for role, end in role_ends(groups.by_name.get(link.group, NO_HOLDER), groups):
            ends.append((role, min(filter(None, (end, link.until)), default=None)))
    return frozenset(ends)


def for_good(roles: Collection[str], ends: RoleEnds) -> bool:
    """Returns whether one of the roles is held with no end."""
    return any(end is None and role in roles for role, end in ends)


def _groups_of(person: Holder) -> set[str]:
    return {link.group for link in person.links if isinstance(link, GroupMembership)}


def fold(name: str) -> str:
    """Most names are in lower case already, and need no second copy."""
    return name if (folded := name.casefold()) == name else folded


def _moved(
    lists: dict[_Key, list[str]], old: set[tuple[_Key, str]], new: set[tuple[_Key, str]]
) -> dict[_Key, list[str]]:
    """Returns a copy with the entries moved. It shares the lists that did not change."""
    if old == new:
        return lists
    edited = {key: lists.get(key, []).copy() for key, _ in old ^ new}
    for key, user in old - new:
        del edited[key][bisect_left(edited[key], user)]
    for key, user in new - old:
        insort(edited[key], user)
    lists = lists | edited
    for key in [key for key, users in edited.items() if not users]:
        del lists[key]
    return lists
