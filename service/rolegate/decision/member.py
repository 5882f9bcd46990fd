"""What one user holds in one workspace at one instant, directly and through groups.

It is worked out again for each call, so that no cache can outlive a role that ends.
"""

from collections.abc import Callable, Collection, Iterator, Sequence, Set
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from typing import Any, TypeVar, cast

from rolegate.decision.holders import NO_HOLDER, Granted, Holder, Key, key_of
from rolegate.decision.pattern_index import PatternIndex
from rolegate.decision.roles import RoleSet
from rolegate.decision.workspace import Workspace
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.numbers import bounds
from rolegate.model.objects import ADDRESS, ObjectType, within_allowlist
from rolegate.model.personal import USER, expanded, spellings
from rolegate.model.protections import Reach
from rolegate.model.rules import AnyGrant, Holding, Membership, RoleGrant

_T = TypeVar("_T")
_FEW = 8
_NONE: Set[str] = frozenset()


class Member:
    """A user in a workspace. With no `roles` they are not a member, and no grant counts."""

    __slots__ = ("_at", "_known", "_own", "_user", "_workspace", "groups", "roles")

    def __init__(
        self, workspace: Workspace, user: str, asserted: Collection[str], at: datetime | None
    ) -> None:
        """If `at` is None, the clock is read only when a line with an end is met."""
        own = self._own = workspace.people.get(user, NO_HOLDER)
        self._workspace, self._user, self._at = workspace, user, at
        self.roles, self.groups = own.roles, _NONE
        self._known: dict[object, Any] | None = None
        if own.links or asserted:
            self._follow_links(asserted)

    def role_set(self) -> RoleSet:
        return self._workspace.definitions.role_set(self.roles)

    def may_use(self, kind: str, type_: ObjectType, value: str, access: Access) -> bool:
        """Returns whether a grant opens a canonical value, or all that a pattern matches.

        {user} in `value` is plain text. It does not look at protections below a path.
        """
        if kind == ADDRESS:
            return self._holds(kind, type_, type_.patterns_over(value), value, value, access)
        if self._holds(kind, type_, type_.literal_patterns_over(value), value, value, access):
            return True
        if type_.family != "number" and self._user not in value:
            return False
        for patterns, spelled in self._indexed(kind, type_, value, access):
            if self._holds(kind, type_, patterns, value, spelled, access):
                return True
        return False

    def protection_against(
        self, kind: str, type_: ObjectType, value: str, access: Access, *, shallow: bool
    ) -> str:
        """Returns a protection that is not granted, though a tool could reach it by the value."""
        if (protections := type_.protections) is None:
            return ""

        def holds(pattern: str) -> bool:
            return self._once(
                (kind, access, pattern), partial(self.may_use, kind, type_, pattern, access)
            )

        def first_lack(reach: Reach) -> str:
            within = protections.in_reach(reach)
            return next((one for one, is_alike in within if not (is_alike and holds(one))), "")

        for reach in protections.reaches(value, shallow=shallow):
            if lack := self._once((kind, access, reach), partial(first_lack, reach)):
                return lack
        return ""

    def grants_over(self, kind: str, type_: ObjectType, value: str) -> Iterator[AnyGrant]:
        """Yields the grants that match a value, in the order of `grants`, and looks at no others.

        They may give too little access, or lie outside a protection.
        """
        patterns = {*type_.literal_patterns_over(value)}
        for access in (READ, WRITE) if kind != ADDRESS else ():
            patterns.update(*(some for some, _ in self._indexed(kind, type_, value, access)))
        keys = {key_of(kind, pattern) for pattern in patterns}

        def matching(holder: Holder) -> Holder:
            found: Collection[Key] = holder.granted.keys() & keys
            if len(found) > 1:
                found = [*filter(found.__contains__, holder.granted)]
            return Holder((), (), {key: holder.granted[key] for key in found})

        return self._grants(matching)

    def grants(self) -> Iterator[AnyGrant]:
        """Yields the user's own grants, then those of their groups, and then of their roles."""
        return self._grants(lambda holder: holder)

    def grant_count(self) -> int:
        return sum(len(holder.granted) for holder in self._all_holders())

    def granted(self, allowlist: Collection[str] | None = None) -> dict[str, dict[str, Access]]:
        """Maps each kind to its granted patterns, and each of those to the highest access.

        {user} stays as it is written.
        """
        kinds: dict[str, dict[str, Access]] = {}
        for grant in self.grants():
            patterns = kinds.setdefault(grant.kind, {})
            for pattern in within_allowlist(grant.kind, grant.pattern, allowlist):
                patterns[pattern] = WRITE if patterns.get(pattern) == WRITE else grant.access
        return kinds

    def extent(self, kind: str, type_: ObjectType, access: Access, most: int) -> list[str]:
        """Returns up to `most` of the ranges, or of the patterns with {user}, filled in."""
        # Every refusal asks this, so only one of a number pays for looking at each group.
        holders = self._all_holders(with_groups=type_.family == "number")
        if not (indexes := _indexes_of(holders, kind, type_, access)):
            return []
        if type_.family == "number":
            ranges = chain.from_iterable(index.patterns[:most] for index in indexes)
            return PatternIndex(type_, ranges).patterns[:most]
        own = (
            type_.for_person(one, self._user) for index in indexes for one in index.patterns[:most]
        )
        # An id may not be in its type's spelling, as with a capital in an address.
        usable = (one for one in own if one and (ANY in one or type_.canonical(one) == one))
        return [*dict.fromkeys(usable)][:most]

    def holdings(self, *, ended: bool = False) -> list[Holding]:
        """Returns the lines that give the user roles and groups or, with `ended`, once did."""
        here = self._workspace.name
        lines = (line for who, holder in self._holders() for line in holder.holdings(who, here))
        return [line for line in lines if self._has_ended(line) == ended]

    def _holds(
        self,
        kind: str,
        type_: ObjectType,
        patterns: Sequence[str],
        value: str,
        spelled: str,
        access: Access,
    ) -> bool:
        """Returns whether a grant of one of the patterns opens the value, and Casbin agrees.

        `spelled` is the value as the patterns match it, which may be with {user}. The id is not
        filled in to judge a protection, or a user named "payroll" would get that folder.
        """
        enforcers, protections = self._workspace.definitions.enforcers, type_.protections
        for pattern, granted in self._granted(kind, patterns):
            if granted.covers(kind, type_, pattern, spelled, access, enforcers) and (
                protections is None or protections.admitted((pattern,), value)
            ):
                return True
        return False

    def _granted(self, kind: str, patterns: Sequence[str]) -> list[tuple[str, Granted]]:
        """Returns the grants of these patterns to the user, their roles and their groups."""
        found = []
        if own := self._own.granted:
            for pattern in patterns:
                if granted := own.get(key_of(kind, pattern)):
                    found.append((pattern, granted))
        if kind != ADDRESS and self._workspace.definitions.has_objects:
            keys = {key_of(kind, pattern): pattern for pattern in patterns}
            for _, _, role in self.role_set().holders:
                both = role.granted.keys() & keys.keys()  # this loops over the smaller
                found += [(keys[key], role.granted[key]) for key in both]
        if self.groups and (shared := self._workspace.groups.granted.get(kind)):
            for pattern in filter(shared.__contains__, patterns):
                groups = shared[pattern]
                for name in groups.keys() & self.groups:
                    found.append((pattern, groups[name]))
        return found

    def _indexed(
        self, kind: str, type_: ObjectType, value: str, access: Access
    ) -> Iterator[tuple[list[str], str]]:
        """Yields ranges or patterns with {user} that cover the value, with its spelling there."""
        user = self._user
        if type_.family == "number":
            low, high = bounds(value)
            ranges = (index.range_over(low, high) for index in self._indexes(kind, type_, access))
            yield [*filter(None, ranges)], value
        elif type_.personal and user and user in value:
            starts = self._once((kind, access, None), partial(self._starts, kind, type_, access))
            over = set(type_.patterns_over(value)) if starts else ()
            for spelled in spellings(value, user, lambda start: any(start in s for s in starts)):
                own = [p for p in type_.patterns_over(spelled) if USER in p]
                yield [pattern for pattern in own if expanded(pattern, user) in over], spelled

    def _indexes(self, kind: str, type_: ObjectType, access: Access) -> list[PatternIndex]:
        return self._once(
            (kind, access), lambda: _indexes_of(self._all_holders(), kind, type_, access)
        )

    def _starts(self, kind: str, type_: ObjectType, access: Access) -> list[frozenset[str]]:
        """Merges all but the largest few, so that neither many holders nor large ones are slow."""
        sets = sorted((index.starts for index in self._indexes(kind, type_, access)), key=len)
        return sets if len(sets) < _FEW else [frozenset().union(*sets[:-_FEW]), *sets[-_FEW:]]

    def _once(self, key: object, work: Callable[[], _T]) -> _T:
        """Remembers an answer, so that a call's cost is not its values times the policy's size."""
        if self._known is None:
            self._known = {}
        if key not in self._known:
            self._known[key] = work()
        return cast(_T, self._known[key])

    def _all_holders(self, *, with_groups: bool = True) -> list[Holder]:
        holders = [self._own]
        if self.groups and with_groups:
            groups = self._workspace.groups.by_name
            holders += [groups.get(name, NO_HOLDER) for name in self.groups]
        if roles := self.role_set().holders:
            holders += [holder for _, _, holder in roles]
        return holders

    def _grants(self, part_of: Callable[[Holder], Holder]) -> Iterator[AnyGrant]:
        here = self._workspace.name
        for subject, holder in self._holders():
            yield from part_of(holder).grants(subject, here)
        for role, is_shared, holder in self.role_set().holders:
            for line in part_of(holder).grants(role, ANY if is_shared else here):
                yield RoleGrant(role, line.workspace, line.kind, line.pattern, line.access)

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


def _indexes_of(
    holders: list[Holder], kind: str, type_: ObjectType, access: Access
) -> list[PatternIndex]:
    found = []
    for holder in holders:
        if holder.granted and (index := holder.index(kind, type_, access)).patterns:
            found.append(index)
    return found


def is_member(workspace: Workspace, user: str, at: datetime) -> bool:
    """Returns whether one of the workspace's people has a role, asserted groups aside."""
    return bool(workspace.people[user].roles or Member(workspace, user, (), at).roles)
