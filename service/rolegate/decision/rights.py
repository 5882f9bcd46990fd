"""Works out which rights some rules give and until when, to judge an admin's change."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

from rolegate.decision.holders import Holder
from rolegate.decision.member import Member
from rolegate.decision.pattern_index import PatternIndex
from rolegate.decision.roles import RoleSet
from rolegate.decision.workspace import Workspace
from rolegate.model.addresses import WRITE, Access
from rolegate.model.catalog import Catalog
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.numbers import bounds
from rolegate.model.personal import USER, expanded
from rolegate.model.rules import Grant, GroupMembership, Membership, Rule

FOREVER = datetime.max.replace(tzinfo=UTC)


class Right(NamedTuple):
    """A permission or, with a `kind`, access to a pattern of addresses or objects."""

    name: str
    kind: str = ""
    access: Access | None = None


# A role's objects, by the role whose lines give them, and whether those lines are for "*".
RoleObjects = dict[tuple[str, bool], tuple[Right, ...]]


class Rights:
    """A set of rights that have not ended, each with the time at which it will.

    {user} is compared as it is written. Only if these are the rights of one known `user` does
    "/home/{user}/**" also cover "/home/kim/a".
    """

    def __init__(self, catalog: Catalog, now: datetime, user: str = "") -> None:
        self.ends: dict[Right, datetime] = {}
        self._catalog = catalog
        self._now = now
        self._user = user
        self._personal: dict[tuple[str, str], set[str]] = {}  # by kind and expansion
        self._ranges: dict[str, list[PatternIndex]] = {}  # by kind, made on first use

    def add(self, right: Right, end: datetime) -> None:
        if end > self.ends.get(right, self._now):
            self.ends[right] = end
            self._ranges.clear()
            own = self._user and USER in right.name and expanded(right.name, self._user)
            if own and USER not in own:  # an id such as "a{user}" must not become a pattern
                self._personal.setdefault((right.kind, own), set()).add(right.name)

    def until(self, right: Right) -> datetime | None:
        """Returns until when a right is held, itself or by a wider pattern, or None."""
        if not right.kind:
            return self.ends.get(right)
        if self.ends.get(right) == FOREVER:
            return FOREVER
        type_ = self._catalog.type_of(right.kind)
        ends = (
            end
            for pattern in self._candidates(right)
            for access in {right.access, WRITE}
            if (end := self.ends.get(Right(pattern, right.kind, access)))
            and type_.opens(pattern, right.name, self._user)
        )
        return max(ends, default=None)

    def beyond(self, other: "Rights") -> Iterator[tuple[Right, datetime]]:
        """Yields the rights that `other` lacks, or has for a shorter time."""
        return ((r, end) for r, end in self.ends.items() if (other.until(r) or self._now) < end)

    def _candidates(self, right: Right) -> set[str]:
        """Returns the patterns that may open a right, so that no other need be tried."""
        type_ = self._catalog.type_of(right.kind)
        if type_.family == "number":
            low, high = bounds(right.name)
            return {*filter(None, (one.range_over(low, high) for one in self._indexes(right.kind)))}
        over = set(type_.patterns_over(right.name))
        return over.union(*(self._personal.get((right.kind, pattern), ()) for pattern in over))

    def _indexes(self, kind: str) -> list[PatternIndex]:
        """Indexes ranges by access and end, since an index drops those that lie in another."""
        if kind not in self._ranges:
            alike = defaultdict(list)
            for right, end in self.ends.items():
                if right.kind == kind:
                    alike[right.access, end].append(right.name)
            type_ = self._catalog.type_of(kind)
            self._ranges[kind] = [PatternIndex(type_, some) for some in alike.values()]
        return self._ranges[kind]


def permissions_of(catalog: Catalog, held: RoleSet) -> tuple[str, ...]:
    """Returns the roles' permissions in the catalog's order, and then "*" if they have it."""
    return *filter(held.has, catalog.permissions), *([ANY] if held.way_to(ANY) else [])


class WorkspaceRights:
    """Works out the rights that lines give in one state of a workspace, at one instant."""

    def __init__(
        self, catalog: Catalog, workspace: Workspace, now: datetime, with_grants: bool = True
    ) -> None:
        self._with_grants = with_grants
        self.catalog = catalog
        self.workspace = workspace
        self.now = now
        self.permissions = cache(self._permissions)  # many members have the same roles
        self._group_end = cache(self.membership_end)  # and the same groups
        self._objects_in = cache(_objects_in)  # and many roles include the same one

    def rights(self, lines: Iterable[Rule], at_most: datetime = FOREVER) -> Rights:
        """Returns what the lines give. A grant counts here even if its holder is not a member."""
        rights = Rights(self.catalog, self.now)
        for line in lines:
            for right, end in self._worth(line):
                rights.add(right, min(end, at_most))
        return rights

    def objects(self, role: str) -> RoleObjects:
        """Returns the objects of a role and of those that it includes, if the role exists."""
        holders = self.workspace.definitions.role_set((role,)).holders
        if not (holders and self.permissions((role,))):
            return {}
        return {(name, is_shared): self._objects_in(holder) for name, is_shared, holder in holders}

    def holding(self, objects: Iterable[Right]) -> Rights:
        """Returns these objects as rights that have no end."""
        rights = Rights(self.catalog, self.now)
        for right in objects:
            rights.add(right, FOREVER)
        return rights

    def lines_of(self, subject: str) -> Iterable[Rule]:
        if self._with_grants:
            return self.workspace.rules_of([subject])
        return self.workspace.holder(subject).holdings(subject, self.workspace.name)

    def roles(self, subject: str) -> tuple[str, ...]:
        """Returns the roles that a user or a group holds at present."""
        group = subject.removeprefix(GROUP_PREFIX)
        if subject not in self.workspace.people and group != subject:
            return Member(self.workspace, "", (group,), self.now).roles
        return Member(self.workspace, subject, (), self.now).roles

    def member_until(self, lines: Iterable[Rule]) -> datetime:
        """Returns when the last role that these lines give ends, or now if they give none."""
        last = self.now
        for line in lines:
            if isinstance(line, Membership):
                last = max(last, line.until or FOREVER)
            elif isinstance(line, GroupMembership):
                its = self._group_end(GROUP_PREFIX + line.group)
                last = max(last, min(its, line.until or FOREVER))
        return last

    def membership_end(self, subject: str) -> datetime:
        """Returns when a user's or a group's last role ends, or now if they have none."""
        holder = self.workspace.holder(subject)
        return self.member_until(holder.holdings(subject, self.workspace.name))

    def _permissions(self, roles: tuple[str, ...]) -> tuple[str, ...]:
        return permissions_of(self.catalog, self.workspace.definitions.role_set(roles))

    def _worth(self, line: Rule) -> Iterator[tuple[Right, datetime]]:
        if isinstance(line, Grant):
            yield Right(line.pattern, line.kind, line.access), FOREVER
        elif isinstance(line, Membership):
            end = line.until or FOREVER
            yield from ((Right(p), end) for p in self.permissions((line.role,)))
            for objects in self.objects(line.role).values():
                yield from ((right, end) for right in objects)
        elif isinstance(line, GroupMembership):
            its_lines = self.lines_of(GROUP_PREFIX + line.group)
            yield from self.rights(its_lines, line.until or FOREVER).ends.items()


def _objects_in(holder: Holder) -> tuple[Right, ...]:
    return tuple(Right(line.pattern, line.kind, line.access) for line in holder.grants("", ""))


def only_in(some: RoleObjects, others: RoleObjects) -> list[Right]:
    """Returns the objects that a role has by some line in one state, and not in another."""
    found: list[Right] = []
    for source, objects in some.items():
        if (had := others.get(source, ())) != objects:
            found += sorted(set(objects).difference(had))
    return found
