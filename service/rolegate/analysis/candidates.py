"""Narrows a question down to those who might pass a test, so that the others cost nothing."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from heapq import merge
from itertools import groupby

from rolegate.analysis.access_test import AccessTest, Part, Target
from rolegate.common.protected import NOTHING
from rolegate.decision.holders import parts_of
from rolegate.decision.policy import Policy
from rolegate.decision.workspace import Workspace
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import Entry
from rolegate.model.objects import ADDRESS
from rolegate.model.request import Request

_MOST_MERGED = 200  # lists; if they also hold most people, it is quicker to try everyone


class Candidates:
    """`role_parts` maps each role to the parts that it gives, if not as in the workspace."""

    def __init__(
        self,
        test: AccessTest,
        workspace: Workspace,
        role_parts: Mapping[str, Set[Part]] | None = None,
    ) -> None:
        if role_parts is None:
            role_set = workspace.definitions.role_set
            role_parts = {role: test.parts_in(role_set((role,))) for role in workspace.roles()}
        self._workspace, self._role_parts, self._keys = workspace, role_parts, test.keys
        self._listed = test.listed
        self._granted: set[str] = set()  # the groups with a grant that bears on the target
        for kind, pattern in map(parts_of, test.keys):
            self._granted.update(workspace.groups.granted.get(kind, {}).get(pattern, ()))

    def groups(self) -> set[str]:
        """Returns at least the groups that pass `has_a_part`."""
        if self._keys:
            return self._granted
        groups, roles = self._workspace.groups, self._roles_with(self._listed)
        return {*groups.timed, *(g for g, own in groups.roles.items() if not roles.isdisjoint(own))}

    def unlike_groups(self, among: Collection[str]) -> set[str]:
        """Returns enough of these groups that each of the rest has the same parts as one."""
        groups = self._workspace.groups
        special = self._granted.union(groups.timed).intersection(among)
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
            lists += map(roster.by_grant.get, self._keys)
            lists += map(roster.by_group.get, self._granted)
        return [*filter(None, lists)]

    def _roles_with(self, parts: Set[Part]) -> set[str]:
        return {role for role, given in self._role_parts.items() if not parts.isdisjoint(given)}


def members_who_might(policy: Policy, call: Request, first: str) -> Iterator[str]:
    """Yields at least the members who have the call's permissions, and a grant over its target."""
    catalog, workspace, target = policy.catalog, policy.workspace(call.workspace), None
    entry, _ = catalog.find(call.kind, call.name, call.arguments)
    if entry is None:
        return
    if call.target and call.target[0] in (ADDRESS, *catalog.objects):
        kind, value = call.target
        if canonical := catalog.type_of(kind).canonical(value):
            target = Target(kind, canonical)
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


def _size(lists: list[list[str]]) -> int:
    return sum(map(len, lists))
