"""Works out what one person has in a workspace, and which role or group gives them each part."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from heapq import merge
from itertools import chain
from typing import NamedTuple, TypeVar

from rolegate.analysis.subjects import (
    Source,
    entries_of,
    grants_in,
    highest,
    opens,
    roles_of,
    source_of,
)
from rolegate.decision.holders import Holder, key_of
from rolegate.decision.member import Member
from rolegate.decision.partial import PolicyView
from rolegate.decision.rights import FOREVER
from rolegate.decision.roles import RoleSet
from rolegate.decision.workspace import Workspace
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import Catalog, Entry, EntryName
from rolegate.model.names import GROUP_PREFIX
from rolegate.model.rules import GroupMembership, Membership

_K = TypeVar("_K")


class HeldRole(NamedTuple):
    group: str  # empty for a role of their own
    name: str
    until: datetime  # FOREVER if it has no end


class Place(NamedTuple):
    group: str
    source: Source
    until: datetime


class HeldGrant(NamedTuple):
    kind: str
    pattern: str
    group: str  # this and `role` are empty for a grant of their own
    role: str
    access: Access


class Reach(NamedTuple):
    """What someone has, suspensions aside. Without `roles`, none of their grants counts."""

    roles: list[HeldRole]
    places: list[Place]
    permissions: dict[str, list[HeldRole]]
    entries: list[tuple[EntryName, Entry, list[HeldRole]]]
    holders: list[str]  # whose grants they have: their own id, and "group:NAME"s
    role_set: RoleSet | None = None


def reach_of(policy: PolicyView, workspace: str, user: str, asserted: Collection[str]) -> Reach:
    catalog, index = policy.catalog, policy.workspace_for(workspace, user)
    asserted = index.groups.by_name.keys() & policy.directory.assertable(workspace, asserted)
    member = Member(index, user, asserted, policy.at or datetime.now(UTC))
    lines = member.holdings()

    links = (line for line in lines if isinstance(line, GroupMembership))
    ends = _latest(((line.group, source_of(line)), line.until) for line in links)
    places = [Place(*place, end) for place, end in ends.items()]
    places += (Place(group, "asserted", FOREVER) for group in asserted)
    in_group = _latest((place.group, place.until) for place in places)

    given = (line for line in lines if isinstance(line, Membership))
    held = _latest(((group_of(line.user, user), line.role), line.until) for line in given)
    roles = sorted(
        HeldRole(group, role, min(end, in_group.get(group, FOREVER)))
        for (group, role), end in held.items()
    )

    role_names = {role.name for role in roles}

    def giving(permissions: Collection[str]) -> list[HeldRole]:
        role_set = index.definitions.role_set
        names = {name for name in role_names if any(map(role_set((name,)).has, permissions))}
        return [role for role in roles if role.name in names] if names else []

    return Reach(
        roles,
        sorted(places),
        {name: through for name in catalog.permissions if (through := giving([name]))},
        [
            (name, entry, giving(entry.requires))
            for name, entry in cancellable(entries_of(catalog))
            if opens(catalog, roles_of(member), entry)
        ],
        [user, *(GROUP_PREFIX + group for group in member.groups)],
        roles_of(member),
    )


def grants_of(
    catalog: Catalog, index: Workspace, user: str, reach: Reach, search: str, after: Sequence[str]
) -> Iterator[HeldGrant]:
    """Yields in order the grants whose pattern contains `search`, and which sort after `after`."""

    def own(subject: str) -> Iterator[HeldGrant]:
        granted, group = index.holder(subject).granted, group_of(subject, user)
        start = (subject, *after[:2])
        keys = index.grant_index.grants(subject, search, start)
        # The last page may have ended at a pattern that this group has too.
        if len(after) > 1 and key_of(*after[:2]) in granted:
            keys = chain([start], keys)
        for _, kind, pattern in keys:
            access = WRITE if WRITE in granted[key_of(kind, pattern)].accesses else READ
            yield HeldGrant(kind, pattern, group, "", access)

    # A role may have lines for "*" as well as for this workspace.
    by_role = defaultdict[str, list[Holder]](list)
    for role, _, holder in reach.role_set.holders if reach.role_set else ():
        by_role[role].append(holder)

    def of_role(role: str) -> Iterator[HeldGrant]:
        grants = chain.from_iterable(map(grants_in, by_role[role]))
        for kind, pattern, access in highest(g for g in grants if search in g.object.casefold()):
            yield HeldGrant(kind, pattern, "", role, access)

    every = merge(*map(own, reach.holders), *map(of_role, by_role))
    later = (one for one in every if one[:4] > tuple(after))
    return (one for one in later if catalog.type_of(one.kind).for_person(one.pattern, user))


def group_of(subject: str, user: str) -> str:
    """Returns the name of a group that the user is in, or "" for the user themselves."""
    return "" if subject == user else subject.removeprefix(GROUP_PREFIX)


def _latest(ends: Iterable[tuple[_K, datetime | None]]) -> dict[_K, datetime]:
    latest: dict[_K, datetime] = {}
    for key, until in ends:
        end = until or FOREVER
        latest[key] = max(end, latest.get(key, end))
    return latest
