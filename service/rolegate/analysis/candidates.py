"""Narrows a question down to those who might pass a test, so that the others cost nothing."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import replace
from functools import cached_property
from heapq import merge
from itertools import combinations, groupby

from rolegate.analysis.access_test import AccessTest, Given, Part, Target, one_value
from rolegate.common.protected import NOTHING
from rolegate.decision.holders import parts_of
from rolegate.decision.policy import Policy
from rolegate.decision.workspace import Workspace
from rolegate.model import limits
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import Entry
from rolegate.model.objects import ADDRESS, TYPES
from rolegate.model.personal import USER
from rolegate.model.request import Request

_MOST_MERGED = 200  # lists; if they also hold most people, it is quicker to try everyone


class Candidates:
    """`roles` maps each role to what it gives, if not as in the workspace."""

    def __init__(
        self, test: AccessTest, workspace: Workspace, roles: Mapping[str, Given] | None = None
    ) -> None:
        if roles is None:
            role_set = workspace.definitions.role_set
            roles = {role: test.given_by(role_set((role,))) for role in workspace.roles()}
        self._test, self._workspace, self._roles = test, workspace, roles
        self._granted: set[str] = set()  # the groups with a grant that bears on the target
        self._personal: set[str] = set()  # those whose grant does so only for some id
        if test.target:
            kind, type_ = test.target.kind, test.type
            by_pattern = workspace.groups.granted.get(kind, {})
            patterns = [pattern for _, pattern in map(parts_of, test.keys)]
            if type_.family == "number" or type_.personal:
                unindexed = (p for p in by_pattern if USER in p or type_.family == "number")
                patterns += (p for p in cancellable(unindexed) if test.bears_on(kind, p))
            for pattern in patterns:
                groups = self._personal if type_.is_personal(pattern) else self._granted
                groups.update(by_pattern.get(pattern, ()))

    def groups(self) -> set[str]:
        """Returns at least the groups that pass `has_a_part`."""
        groups, roles = self._workspace.groups, self._roles_with(self._test.listed)
        if self._test.target:
            roles = {role for role, given in self._roles.items() if given.grants}
            if not roles:
                return self._granted | self._personal
        by_role = (name for name, own in groups.roles.items() if not roles.isdisjoint(own))
        return self._granted.union(self._personal, groups.timed, by_role)

    def unlike_groups(self, among: Collection[str]) -> set[str]:
        """Returns enough of these groups that each of the rest has the same parts as one."""
        groups = self._workspace.groups
        special = self._granted.union(self._personal, groups.timed).intersection(among)
        return special.union({groups.roles.get(g): g for g in among if g not in special}.values())

    def people(self, clues: Iterable[Set[Part]], first: str = "") -> Iterator[str]:
        """Yields in order, from `first` on, at least the people who have a part of every clue."""
        roster, everyone = self._workspace.roster, len(self._workspace.people)
        lists = min(map(self._lists, clues), key=_size, default=None)
        if lists is None or (len(lists) > _MOST_MERGED and _size(lists) > everyone / 2):
            lists = [roster.everyone]
        return merged(lists, first)

    def _lists(self, parts: Set[Part]) -> list[list[str]]:
        roster = self._workspace.roster
        lists = [roster.by_role.get(role) for role in self._roles_with(parts)]
        if not all(isinstance(part, str) for part in parts):
            lists += self._grantees
        return [*filter(None, lists)]

    @cached_property
    def _grantees(self) -> list[list[str] | None]:
        """The people whom a grant of their own, of a group or with {user} may give the target."""
        test, roster = self._test, self._workspace.roster
        assert test.target
        (kind, value), keys = test.target, set(test.keys)
        if test.type.family == "number":
            ranges = (key for key in roster.by_grant if isinstance(key, tuple) and key[0] == kind)
            keys.update(key for key in cancellable(ranges) if test.bears_on(*key))
        named = self._workspace.people.keys() & _ids_in(value) if test.type.personal else ()
        by_group = map(roster.by_group.get, self._granted)
        return [*map(roster.by_grant.get, keys), *by_group, sorted(named)]

    def _roles_with(self, parts: Set[Part]) -> set[str]:
        return {role for role, given in self._roles.items() if not parts.isdisjoint(given.parts)}


def members_who_might(policy: Policy, call: Request, first: str) -> Iterator[str]:
    """Yields at least the members who have the call's permissions, and a grant over its target."""
    catalog, workspace, target = policy.catalog, policy.workspace(call.workspace), None
    entry, _ = catalog.find(call.kind, call.name, call.arguments)
    if entry is None:
        return
    if call.target and call.target[0] in (ADDRESS, *catalog.objects):
        kind, value = call.target
        if canonical := one_value(catalog.type_of(kind), value):
            target = Target(kind, canonical)
    # The tool may stay on the surface of a path, and then needs no protected pattern below it.
    catalog = replace(catalog, objects={k: TYPES[t.name] for k, t in catalog.objects.items()})
    test = AccessTest(catalog, NOTHING, Entry(entry.name, entry.requires), target)
    people = Candidates(test, workspace).people(test.clues(frozenset()), first)
    yield from (user for user in people if policy.member(user, workspace.name))


def merged(lists: Iterable[list[str]], first: str) -> Iterator[str]:
    """Yields each name in these sorted lists once and in order, from `first` on."""
    tails = (
        map(names.__getitem__, range(bisect_left(names, first), len(names))) for names in lists
    )
    return once_each(*tails)


def once_each(*streams: Iterable[str]) -> Iterator[str]:
    return cancellable(name for name, _ in groupby(merge(*streams)))


def _ids_in(value: str) -> Iterator[str]:
    """Yields each text that {user} could stand for in a value."""
    for segment in value[: 2 * limits.NAME].split("/"):
        yield from (segment[start:end] for start, end in combinations(range(len(segment) + 1), 2))


def _size(lists: list[list[str]]) -> int:
    return sum(map(len, lists))
