"""Changes to what users and groups hold: roles, places in groups, addresses and objects.

`user` may be "group:NAME", except where someone joins or leaves a group.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import ClassVar, Final, Literal

from rolegate.changes.base import Change, Edit, StoredRules
from rolegate.decision.rights import FOREVER
from rolegate.model import expiry, rules
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.catalog import Task
from rolegate.model.errors import FailedPrecondition, Malformed
from rolegate.model.invitations import Assignments
from rolegate.model.names import GROUP_PREFIX, is_group, quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.rules import Grant, GroupMembership, Holding, Membership, Rule, has_ended
from rolegate.model.selection import Selection, user_of
from rolegate.model.spelling import Speller
from rolegate.model.wording import some_of

# When a role or a place in a group ends: at an instant, never (None), or as it did before.
End = datetime | None | Literal["keep"]
KEEP: Final = "keep"


@dataclass(frozen=True, slots=True)
class SetMember(Change):
    """Gives a user or a group exactly these roles.

    With KEEP, a role that they have keeps its end. A new role takes the end of the roles that it
    replaces or, if it replaces none, that of their membership.
    """

    task = "members"
    user: str
    roles: Mapping[str, End]

    def edit(self, stored: StoredRules) -> Edit:
        now, holdings = datetime.now(UTC), stored.holdings_of(self.user, self.workspace)
        old = {line for line in holdings if isinstance(line, Membership)}
        replaced = [r for r in old if r.role not in self.roles and not has_ended(r, now)]

        def kept_end(role: str) -> datetime | None:
            what = f"role {quoted(role)}"
            if same := [line.until for line in old if line.role == role]:
                return _last_if_to_come(what, same)
            ends = {_last(r.until for r in replaced if r.role == line.role) for line in replaced}
            if len(ends) > 1:
                raise needs_an_end(what, "the roles that it replaces do not all end together")
            return _last_if_to_come(what, ends or role_ends(stored, holdings))

        ends = {role: _stated(end) for role, end in self.roles.items() if end != KEEP}
        ends |= {role: kept_end(role) for role in self.roles if role not in ends}
        new = {Membership(self.user, role, self.workspace, end) for role, end in ends.items()}
        return Edit.replacing(old, new)


@dataclass(frozen=True, slots=True)
class RemoveMember(Change):
    """Removes all of a user's rules and ends their keys and app access, or empties a group."""

    task: ClassVar[Task | None] = "members"
    user: str

    def edit(self, stored: StoredRules) -> Edit:
        return removals(stored, self.workspace, {self.user})[self.user]


@dataclass(frozen=True, slots=True)
class Leave(RemoveMember):
    """A member removes themselves, which needs no permission."""

    task = None


@dataclass(frozen=True, slots=True)
class Join(Change):
    """Gives a user what an invitation offers. It never shortens or narrows what they have."""

    task = "members"
    user: str
    roles: Assignments
    groups: Assignments
    grants: Iterable[tuple[str, str, Access]]

    def edit(self, stored: StoredRules) -> Edit:
        user, workspace = self.user, self.workspace
        added: set[Rule] = set()
        removed: set[Rule] = set()

        offered: list[Holding] = [Membership(user, r, workspace, _stated(e)) for r, e in self.roles]
        offered += (GroupMembership(user, g, workspace, _stated(e)) for g, e in self.groups)
        holdings = stored.holdings_of(user, workspace)
        for new in offered:
            same = {old for old in holdings if replace(old, until=new.until) == new}
            if all((old.until or FOREVER) < (new.until or FOREVER) for old in same):
                added.add(new)
                removed |= same

        for kind, pattern, access in self.grants:
            grant = Grant(user, workspace, kind, canonical_pattern(stored, kind, pattern), access)
            had = stored.grants_of(user, workspace, kind, grant.pattern)
            if had.isdisjoint([grant, replace(grant, access=WRITE)]):
                added.add(grant)
                removed |= had
        # If one pattern is offered twice, writing includes reading.
        writes = [line for line in added if isinstance(line, Grant) and line.access == WRITE]
        return Edit(added - {replace(line, access=READ) for line in writes}, removed)


@dataclass(frozen=True, slots=True)
class AddGroupMember(Change):
    """With KEEP, the user keeps their end in the group, or takes that of their membership."""

    task = "members"
    user: str
    group: str
    end: End

    def edit(self, stored: StoredRules) -> Edit:
        holdings = stored.holdings_of(self.user, self.workspace)
        old = _places_in(self.group, holdings)
        if self.end == KEEP:
            ends = [line.until for line in old] or role_ends(stored, holdings)
            end = _last_if_to_come(f"their place in {quoted(self.group)}", ends)
        else:
            end = _stated(self.end)
        return Edit.replacing(old, {GroupMembership(self.user, self.group, self.workspace, end)})


@dataclass(frozen=True, slots=True)
class RemoveGroupMember(Change):
    task = "members"
    user: str
    group: str

    def edit(self, stored: StoredRules) -> Edit:
        return Edit(removed=_places_in(self.group, stored.holdings_of(self.user, self.workspace)))


@dataclass(frozen=True, slots=True)
class SetGrant(Change):
    """Grants a pattern of addresses or objects or, with no `access`, revokes it."""

    task: ClassVar[Task | None] = "members"
    user: str
    kind: str
    pattern: str
    access: Access | None

    def line(self, pattern: str, access: Access) -> Rule:
        return Grant(self.user, self.workspace, self.kind, pattern, access)

    def edit(self, stored: StoredRules) -> Edit:
        whose = self.user, self.workspace, self.kind
        try:
            canonical = canonical_pattern(stored, self.kind, self.pattern)
        except Malformed:
            # A row that the catalog does not accept must be revocable, or it could count again.
            if self.access is None and (old := stored.grants_of(*whose, self.pattern)):
                return Edit(removed=old)
            raise
        new = {self.line(canonical, self.access)} if self.access else set()
        return Edit.replacing(stored.grants_of(*whose, self.pattern, canonical), new)


def removals(stored: StoredRules, workspace: str, subjects: Set[str]) -> dict[str, Edit]:
    """Returns the edit that removes each user or group. It reads all of their rules at once."""
    removed: dict[str, set[Rule]] = {subject: set() for subject in subjects}
    for rule in stored.rules_for(Selection({workspace: {*subjects}})):
        if user_of(rule) in removed:  # the rest are the rules of their groups
            removed[user_of(rule)].add(rule)
    if groups := [*filter(is_group, subjects)]:
        for link in stored.links_to(groups, workspace):
            if isinstance(link, GroupMembership):
                removed[GROUP_PREFIX + link.group].add(link)
    return {subject: Edit(removed=own, revoked_users={subject}) for subject, own in removed.items()}


def canonical_pattern(stored: StoredRules, kind: str, pattern: str) -> str:
    """Raises Malformed. An address is canonical already, since it needs no catalog to be read."""
    if kind == ADDRESS:
        return pattern
    types = stored.catalog.objects
    if kind not in types:
        kinds = [ADDRESS, *types]
        hint = Speller().did_you_mean(kind, kinds) or f"the kinds are {some_of(kinds, 20)}"
        raise Malformed(f"unknown kind {quoted(kind)}; {hint}")
    return rules.storable_pattern(types[kind].pattern(pattern))


def _places_in(group: str, holdings: Set[Holding]) -> set[GroupMembership]:
    return {line for line in holdings if isinstance(line, GroupMembership) and line.group == group}


def role_ends(stored: StoredRules, holdings: Iterable[Holding]) -> list[datetime | None]:
    """Returns the end of each role that some lines give or gave, directly or through a group."""
    ends: list[datetime | None] = []
    for line in holdings:
        if isinstance(line, Membership):
            ends.append(line.until)
            continue
        for role in stored.holdings_of(GROUP_PREFIX + line.group, line.workspace):
            if isinstance(role, Membership):
                ends.append(min(filter(None, (line.until, role.until)), default=None))
    return ends


def _stated(end: datetime | None) -> datetime | None:
    """Checked here, and not when the request is read, so that a late retry still succeeds."""
    return end and expiry.in_the_future(end).replace(microsecond=0)


def _last(ends: Iterable[datetime | None]) -> datetime | None:
    """Returns None, for never, if that is one of the ends or there are none."""
    return max(ends, key=lambda end: end or FOREVER, default=None)


def _last_if_to_come(what: str, ends: Iterable[datetime | None]) -> datetime | None:
    if (end := _last(ends)) and end <= datetime.now(UTC):
        raise needs_an_end(what, f"the one that it would keep passed on {end:%Y-%m-%d}")
    return end


def needs_an_end(what: str, why: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"say when {what} ends, since {why}; give an end (--expires-in), or none (--permanent)",
        plain=f"say when {what} ends, or that it has no end, since {why}",
    )
