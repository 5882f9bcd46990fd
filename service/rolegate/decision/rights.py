"""What some lines give, and until when: the measure by which an admin's change is judged."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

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


def permissions_of(catalog: Catalog, place: Workspace, role: str) -> list[str]:
    """In the catalog's order. "*" comes last, and stands for the permissions of later releases."""
    held = place.definitions.role_set((role,))
    return [*filter(held.has, catalog.permissions), *([ANY] if held.way_to(ANY) else [])]


class Rights:
    """Each right that outlasts `now`, with the instant at which it ends."""

    def __init__(self, catalog: Catalog, now: datetime) -> None:
        self.ends: dict[Right, datetime] = {}
        self._catalog = catalog
        self._now = now

    def add(self, right: Right, end: datetime) -> None:
        if end > self.ends.get(right, self._now):
            self.ends[right] = end

    def add_lines(
        self, place: Workspace, lines: Iterable[Rule], at_most: datetime = FOREVER
    ) -> "Rights":
        """At face value, so a grant counts even if its holder is no member."""
        for line in lines:
            if isinstance(line, Grant):
                self.add(Right(line.pattern, line.kind, line.access), at_most)
            elif isinstance(line, Membership):
                for permission in permissions_of(self._catalog, place, line.role):
                    self.add(Right(permission), min(at_most, line.until or FOREVER))
            elif isinstance(line, GroupMembership):
                its_lines = place.rules_of([GROUP_PREFIX + line.group])
                self.add_lines(place, its_lines, line.until or FOREVER)
        return self

    def in_effect(self) -> "Rights":
        """A grant counts only while its holder has some role."""
        last = max((self.ends[Right(name)] for name in self.permissions()), default=self._now)
        rights = Rights(self._catalog, self._now)
        for right, end in self.ends.items():
            rights.add(right, min(end, last))
        return rights

    def permissions(self) -> list[str]:
        return [right.name for right in self.ends if not right.kind]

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
