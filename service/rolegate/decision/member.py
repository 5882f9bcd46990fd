"""What one user holds in one workspace at one instant, directly and through groups.

It is worked out again for each call, so that no cache can outlive a role that ends.
"""

from collections.abc import Collection, Iterator, Set
from datetime import UTC, datetime

from rolegate.decision.holders import NO_HOLDER, Holder, key_of
from rolegate.decision.roles import RoleSet
from rolegate.decision.workspace import Workspace
from rolegate.model.addresses import WRITE, Access
from rolegate.model.names import GROUP_PREFIX
from rolegate.model.objects import ObjectType, within_allowlist
from rolegate.model.rules import Grant, Holding, Membership

_NONE: Set[str] = frozenset()


class Member:
    """A user in a workspace. With no `roles` they are not a member, and no grant counts."""

    __slots__ = ("_at", "_own", "_user", "_workspace", "groups", "roles")

    def __init__(
        self, workspace: Workspace, user: str, asserted: Collection[str], at: datetime | None
    ) -> None:
        """If `at` is None, the clock is read only when a line with an end is met."""
        own = self._own = workspace.people.get(user, NO_HOLDER)
        self._workspace, self._user, self._at = workspace, user, at
        self.roles, self.groups = own.roles, _NONE
        if own.links or asserted:
            self._follow_links(asserted)

    def role_set(self) -> RoleSet:
        return self._workspace.definitions.role_set(self.roles)

    def may_use(self, kind: str, type_: ObjectType, value: str, access: Access) -> bool:
        """Returns whether a grant covers a canonical value, or all that a pattern matches."""
        patterns, enforcers = type_.patterns_over(value), self._workspace.definitions.enforcers
        if own := self._own.granted:
            for pattern in patterns:
                granted = own.get(key_of(kind, pattern))
                if granted and granted.covers(kind, type_, pattern, value, access, enforcers):
                    return True
        if self.groups and (shared := self._workspace.groups.granted.get(kind)):
            for pattern in filter(shared.__contains__, patterns):
                holders = shared[pattern]
                for group in holders.keys() & self.groups:
                    if holders[group].covers(kind, type_, pattern, value, access, enforcers):
                        return True
        return False

    def grants(self) -> Iterator[Grant]:
        """Yields the user's own grants, and then those of their groups."""
        for subject, holder in self._holders():
            yield from holder.grants(subject, self._workspace.name)

    def grant_count(self) -> int:
        return sum(len(holder.granted) for _, holder in self._holders())

    def granted(self, allowlist: Collection[str] | None = None) -> dict[str, dict[str, Access]]:
        """Maps each kind to its granted patterns, and each of those to the highest access."""
        kinds: dict[str, dict[str, Access]] = {}
        for grant in self.grants():
            patterns = kinds.setdefault(grant.kind, {})
            for pattern in within_allowlist(grant.kind, grant.pattern, allowlist):
                patterns[pattern] = WRITE if patterns.get(pattern) == WRITE else grant.access
        return kinds

    def holdings(self, *, ended: bool = False) -> list[Holding]:
        """Returns the lines that give the user roles and groups or, with `ended`, once did."""
        here = self._workspace.name
        lines = (line for who, holder in self._holders() for line in holder.holdings(who, here))
        return [line for line in lines if self._has_ended(line) == ended]

    def _holders(self) -> Iterator[tuple[str, Holder]]:
        yield self._user, self._own
        for name in sorted(self.groups):
            yield GROUP_PREFIX + name, self._workspace.groups.by_name.get(name, NO_HOLDER)

    def _follow_links(self, asserted: Collection[str]) -> None:
        known = self._workspace.groups
        roles, groups = set(self.roles), known.by_name.keys() & asserted
        self._take(self._own, roles, groups)
        roles.update(*filter(None, set(map(known.roles.get, groups))))
        for name in known.timed & groups:
            self._take(known.by_name[name], roles, groups)
        self.roles, self.groups = tuple(sorted(roles)), groups

    def _take(self, holder: Holder, roles: set[str], groups: set[str]) -> None:
        for link in holder.links:
            if self._has_ended(link):
                continue
            if isinstance(link, Membership):
                roles.add(link.role)
            else:
                groups.add(link.group)

    def _has_ended(self, line: Holding) -> bool:
        if line.until is None:
            return False
        if self._at is None:
            self._at = datetime.now(UTC)
        return line.until <= self._at


def is_member(workspace: Workspace, user: str, at: datetime) -> bool:
    """Returns whether one of the workspace's people has a role, asserted groups aside."""
    return bool(workspace.people[user].roles or Member(workspace, user, (), at).roles)
