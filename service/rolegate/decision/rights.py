"""What lines give, and until when: the measure by which an admin's change is judged."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

from rolegate.decision.member import Member
from rolegate.decision.roles import RoleSet
from rolegate.decision.workspace import Workspace
from rolegate.model.addresses import WRITE, Access
from rolegate.model.catalog import Catalog
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.rules import Grant, GroupMembership, Membership, Rule

FOREVER = datetime.max.replace(tzinfo=UTC)


class Right(NamedTuple):
    """A permission or, with a `kind`, an access to a pattern of addresses or objects."""

    name: str
    kind: str = ""
    access: Access | None = None


class Rights:
    """Each right that outlasts `now`, with the instant at which it ends."""

    def __init__(self, catalog: Catalog, now: datetime) -> None:
        self.ends: dict[Right, datetime] = {}
        self._catalog = catalog
        self._now = now

    def add(self, right: Right, end: datetime) -> None:
        if end > self.ends.get(right, self._now):
            self.ends[right] = end

    def until(self, right: Right) -> datetime | None:
        """When the last of the rights that cover it ends. None if there is none."""
        if not right.kind:
            return self.ends.get(right)
        patterns = self._catalog.type_of(right.kind).patterns_over(right.name)
        over = (Right(p, right.kind, access) for p in patterns for access in (right.access, WRITE))
        return max(filter(None, map(self.ends.get, over)), default=None)

    def beyond(self, other: "Rights") -> Iterator[tuple[Right, datetime]]:
        """Those that `other` lacks, or has for less long."""
        return ((r, end) for r, end in self.ends.items() if (other.until(r) or self._now) < end)


def permissions_of(catalog: Catalog, held: RoleSet) -> tuple[str, ...]:
    """In the catalog's order. "*" comes last, and stands for those of later releases."""
    return *filter(held.has, catalog.permissions), *([ANY] if held.way_to(ANY) else [])


class Valuer:
    """Tells what lines are worth in one state of a workspace. Many members share the answers."""

    def __init__(self, catalog: Catalog, place: Workspace, now: datetime) -> None:
        self.place = place
        self.permissions = cache(self._permissions)
        self._catalog = catalog
        self._now = now

    def rights(self, lines: Iterable[Rule], at_most: datetime = FOREVER) -> Rights:
        """At face value, so a grant counts even if its holder is no member."""
        rights = Rights(self._catalog, self._now)
        for line in lines:
            for right, end in self._worth(line):
                rights.add(right, min(end, at_most))
        return rights

    def roles(self, subject: str) -> tuple[str, ...]:
        """Those that a user or a group holds at present."""
        group = subject.removeprefix(GROUP_PREFIX)
        if subject not in self.place.people and group != subject:
            return Member(self.place, "", (group,), self._now).roles
        return Member(self.place, subject, (), self._now).roles

    def member_until(self, lines: Iterable[Rule]) -> datetime:
        """When the last role that these lines give ends, or now. Their grants end with it."""
        last = self._now
        for line in lines:
            if isinstance(line, Membership):
                last = max(last, line.until or FOREVER)
            elif isinstance(line, GroupMembership):
                group = GROUP_PREFIX + line.group
                its = self.member_until(self.place.holder(group).holdings(group, self.place.name))
                last = max(last, min(its, line.until or FOREVER))
        return last

    def _permissions(self, roles: tuple[str, ...]) -> tuple[str, ...]:
        return permissions_of(self._catalog, self.place.definitions.role_set(roles))

    def _worth(self, line: Rule) -> Iterator[tuple[Right, datetime]]:
        if isinstance(line, Grant):
            yield Right(line.pattern, line.kind, line.access), FOREVER
        elif isinstance(line, Membership):
            yield from ((Right(p), line.until or FOREVER) for p in self.permissions((line.role,)))
        elif isinstance(line, GroupMembership):
            its_lines = self.place.rules_of([GROUP_PREFIX + line.group])
            yield from self.rights(its_lines, line.until or FOREVER).ends.items()
