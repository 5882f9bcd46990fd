"""Works out which rights some rules give and until when, to judge an admin's change."""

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
    """A permission or, with a `kind`, access to a pattern of addresses or objects."""

    name: str
    kind: str = ""
    access: Access | None = None


class Rights:
    """A set of rights that have not ended, each with the time at which it will."""

    def __init__(self, catalog: Catalog, now: datetime) -> None:
        self.ends: dict[Right, datetime] = {}
        self._catalog = catalog
        self._now = now

    def add(self, right: Right, end: datetime) -> None:
        if end > self.ends.get(right, self._now):
            self.ends[right] = end

    def until(self, right: Right) -> datetime | None:
        """Returns until when a right is held, itself or by a wider pattern, or None."""
        if not right.kind:
            return self.ends.get(right)
        patterns = self._catalog.type_of(right.kind).patterns_over(right.name)
        over = (Right(p, right.kind, access) for p in patterns for access in (right.access, WRITE))
        return max(filter(None, map(self.ends.get, over)), default=None)

    def beyond(self, other: "Rights") -> Iterator[tuple[Right, datetime]]:
        """Yields the rights that `other` lacks, or has for a shorter time."""
        return ((r, end) for r, end in self.ends.items() if (other.until(r) or self._now) < end)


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

    def rights(self, lines: Iterable[Rule], at_most: datetime = FOREVER) -> Rights:
        """Returns what the lines give. A grant counts here even if its holder is not a member."""
        rights = Rights(self.catalog, self.now)
        for line in lines:
            for right, end in self._worth(line):
                rights.add(right, min(end, at_most))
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
            yield from ((Right(p), line.until or FOREVER) for p in self.permissions((line.role,)))
        elif isinstance(line, GroupMembership):
            its_lines = self.lines_of(GROUP_PREFIX + line.group)
            yield from self.rights(its_lines, line.until or FOREVER).ends.items()
