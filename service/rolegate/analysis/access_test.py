"""Tests people and groups against one call, and says how those who may make it come to."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from datetime import datetime
from decimal import InvalidOperation
from functools import cache, lru_cache
from typing import NamedTuple

from rolegate.analysis import subjects
from rolegate.analysis.subjects import (
    AnyoneIn,
    Issued,
    Source,
    Subject,
    grants_in,
    highest,
    roles_of,
    source_of,
)
from rolegate.common.protected import Protected
from rolegate.decision.decide import entry_refusal
from rolegate.decision.holders import NO_HOLDER, Holder, Key, key_of
from rolegate.decision.member import Member
from rolegate.decision.roles import RoleSet
from rolegate.decision.workspace import Workspace
from rolegate.model import addresses, limits
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.depth import Depth, to_grant
from rolegate.model.names import ANY
from rolegate.model.objects import ADDRESS, ObjectType, within_allowlist
from rolegate.model.people import Profile
from rolegate.model.personal import USER
from rolegate.model.request import ObjectAccess
from rolegate.model.rules import GroupMembership

# Some access to the target at a depth, or to a protected pattern that the call reaches through it.
Need = tuple[Access, str]

# One thing that a call needs: MEMBERSHIP, a permission, or a need. Someone has a part if they or
# any of their groups has it, so the parts of several groups simply add up.
Part = str | Need
MEMBERSHIP: Part = ""
_TO_READ: set[tuple[Access, Depth]] = {(READ, "unknown")}


class Target(NamedTuple):
    kind: str
    value: str  # in its canonical spelling


class Allowed(NamedTuple):
    """A person, group, key or app that may make the call."""

    subject: Subject
    roles: tuple[str, ...]
    through: tuple[str, ...]  # the person's groups that give part of the access
    until: datetime | None
    granted: list[ObjectAccess]
    conditional: bool  # they have only part of it, and an asserted group could give the rest
    credential: Issued | None = None  # set if this is one of the subject's keys or apps
    profile: Profile | None = None  # only the command fills this in
    # For a question about a period: when this access began and, if it did, when it ended.
    start: datetime | None = None
    end: datetime | None = None
    sources: tuple[tuple[str, Source], ...] = ()  # what puts them in each group of `through`
    managed: bool = False  # SCIM manages this group, so it stands only for the people listed


class Given(NamedTuple):
    """All about a role that bears on a question."""

    parts: frozenset[Part] = frozenset()  # at least those that it gives to everyone who has it
    grants: frozenset[ObjectAccess] = frozenset()

    def joined(self, other: "Given") -> "Given":
        return Given(self.parts | other.parts, self.grants | other.grants)


def one_value(type_: ObjectType, text: str) -> str | None:
    """Returns the canonical value, or None if the text holds none or several."""
    first, *others = type_.split(text) if type_.split else [text]
    return None if others else type_.canonical(first)


def needs_of(tool: Entry) -> dict[str, set[tuple[Access, Depth]]]:
    """Returns the access and depth that the tool needs, for each kind of object that it binds."""
    needs: dict[str, set[tuple[Access, Depth]]] = {}
    for binding in tool.bindings:
        needs.setdefault(binding.kind, set()).add((binding.access, binding.depth))
    return needs


class AccessTest:
    """With a `target`, a member must be able to call the tool with it in every argument of its kind
    or, if the tool has no such argument, to read it. Without one, the tool must be in their list.
    """

    def __init__(
        self, catalog: Catalog, protected: Protected, tool: Entry, target: Target | None
    ) -> None:
        self.tool, self.target = tool, target
        self._catalog, self._protected, self._needs = catalog, protected, needs_of(tool)
        self._opens = cache(lambda held: subjects.opens(catalog, held, tool))
        self.bearing_grants = lru_cache(maxsize=1024)(self._bearing_grants)
        self._opens_for_someone = lru_cache(maxsize=1024)(self._opens_for_some_id)

        self._direct: set[Need] = set()
        self.protections: set[Need] = set()
        self._wanted: dict[Need, str] = {}  # what a grant must cover, where a grant can help
        self.keys: set[Key] = set()  # of the plain grants that bear on the target
        self.type = catalog.type_of(target.kind if target else ADDRESS)
        if target:
            for access, depth in self._needs.get(target.kind) or _TO_READ:
                self._add_need(target, access, depth)
        needs = self._direct | self.protections
        self.needed = frozenset[Part]((MEMBERSHIP, *tool.requires, *needs))
        # Whoever passes `has_a_part` has at least one of these.
        self.listed = frozenset[Part](needs or tool.requires or [MEMBERSHIP])

    def _add_need(self, target: Target, access: Access, depth: Depth) -> None:
        (kind, value), type_, shallow = target, self.type, depth == "shallow"
        self._direct.add((access, depth))
        if type_.family == "path" and self._protected.is_reached(value, shallow=shallow):
            return
        wanted: dict[Need, str] = {(access, depth): to_grant(value, depth)}
        within = type_.protections.within(value, shallow=shallow) if type_.protections else ()
        for pattern, is_spelled_alike in within:
            if not is_spelled_alike:  # then no grant can help
                return
            wanted[access, f"protected {pattern}"] = pattern
        self.protections.update(wanted.keys() - self._direct)
        self._wanted |= wanted
        for one in wanted.values():
            self.keys.update(key_of(kind, p) for p in type_.literal_patterns_opening(one))

    def allows(self, member: Member) -> bool:
        if not (member.roles and self._opens(member.role_set())):
            return False
        return self.target is None or self.listed <= self._needs_met(member).keys()

    def has_a_part(self, member: Member) -> bool:
        """Returns whether the member has the target, or a protected pattern below it. Without a
        target, returns whether they have one of the permissions.
        """
        if self.target is None:
            return self._has_a_permission(member)
        met = self._needs_met(member).keys() | self._personal_needs(member).keys()
        return self._direct <= met or not self.protections.isdisjoint(met)

    def bears_on(self, kind: str, pattern: str) -> bool:
        """Returns whether a grant could help someone to the target."""
        if key_of(kind, pattern) in self.keys:
            return True
        if not (self._wanted and self.target and kind == self.target.kind):
            return False
        if self.type.family == "number":
            with suppress(InvalidOperation):  # a line from the past may be of another type
                return self.type.opens(pattern, self.target.value)
        return self.type.is_personal(pattern) and any(
            self._opens_for_someone(pattern, wanted) for wanted in self._wanted.values()
        )

    def parts(self, member: Member) -> frozenset[Part]:
        needs = self._needs_met(member), self._personal_needs(member)
        return self.parts_in(roles_of(member)).union(*needs)

    def given_by(self, held: RoleSet) -> Given:
        grants = frozenset(
            one for *_, holder in held.holders for one in self.bearing_grants(holder)
        )
        for_all = self.target and any(not self.type.is_personal(one.object) for one in grants)
        return Given(self.parts_in(held).union(self._wanted if for_all else ()), grants)

    def parts_in(self, held: RoleSet | None) -> frozenset[Part]:
        if held is None:
            return frozenset()
        return frozenset((MEMBERSHIP, *filter(held.has, self.tool.requires)))

    def is_completed(self, member: Member, spare: Set[Part]) -> bool:
        """Returns whether the member could make the call if they had the `spare` parts too."""
        return not self.tool.disabled and self.needed - spare <= self.parts(member)

    def clues(self, spare: Set[Part]) -> list[Set[Part]]:
        """Returns sets of parts. Whoever `spare` completes has at least one part of each set."""
        return [set()] if self.tool.disabled else [{part} for part in self.needed - spare]

    def helps(self, group: str, workspace: Workspace, at: datetime) -> bool:
        """Returns whether a group gives its people anything that bears on the call."""
        subject = Subject(group, True)
        member = subject.member(workspace, at)
        if self._has_a_permission(member):
            return True
        if self.target:
            return self.has_a_part(member)
        return any(map(self.bearing_grants, _holders(subject, member, workspace)))

    def row(
        self,
        subject: Subject,
        member: Member,
        workspace: Workspace,
        conditional: bool,
        helps: Callable[[str], bool],
    ) -> Allowed:
        """Describes a subject who passes `allows` or, if `conditional`, `has_a_part`."""
        holds, lines = self.has_a_part if conditional else self.allows, member.holdings()
        until = None
        if ends := sorted({line.until for line in lines if line.until}):
            # Rules only ever end, so access that is gone at one end is gone at all later ones.
            index = bisect_left(ends, True, key=lambda t: not holds(subject.member(workspace, t)))
            until = ends[index] if index < len(ends) else None
        through = set() if subject.is_group else set(filter(helps, member.groups))
        places = (line for line in lines if isinstance(line, GroupMembership))
        sources = {(line.group, source_of(line)) for line in places if line.group in through}
        granted = self._granted(subject, member, workspace)
        return Allowed(
            subject,
            member.roles,
            tuple(sorted(through)),
            until,
            granted,
            conditional,
            sources=tuple(sorted(sources)),
        )

    def credential_row(
        self, owner: Allowed, member: Member, workspace: Workspace, issued: Issued
    ) -> Allowed | None:
        """Returns the owner's access within a key's or app's limits, if any is left."""
        caller = Caller(issued.user, issued.scopes)
        # A key or an app has no asserted groups.
        if owner.conditional or entry_refusal(self._catalog, caller, roles_of(member), self.tool):
            return None
        granted, allowlist = owner.granted, issued.addresses
        if allowlist is not None:
            left = {
                ObjectAccess(kind, narrow, access)
                for kind, pattern, access in granted
                for narrow in within_allowlist(kind, pattern, allowlist)
            }
            granted = sorted(left)
            if self.target and not granted:
                return None
            if issued.kind == "app":  # the rest of its allowlist may be for other workspaces
                holders = _holders(owner.subject, member, workspace)
                own = {key for one in holders for key in one.granted if isinstance(key, str)}
                issued = issued._replace(addresses=addresses.overlap(own, allowlist))
        until = min(filter(None, (owner.until, issued.expire_time)), default=None)
        return owner._replace(until=until, granted=granted, credential=issued)

    def _has_a_permission(self, member: Member) -> bool:
        held, requires = roles_of(member), self.tool.requires
        return held is not None and (not requires or any(map(held.has, requires)))

    def _needs_met(self, member: Member) -> dict[Need, Access]:
        """Returns the needs for the target that the member meets, each with their access."""
        met = {}
        for need, wanted in self._wanted.items():
            assert self.target
            most = subjects.access_to(member, self.target.kind, self.type, wanted)
            if most and most in (need[0], WRITE):
                met[need] = most
        return met

    def _personal_needs(self, member: Member) -> dict[Need, str]:
        """Returns the needs that a group meets for someone with the right id, and by what grant."""
        if not (self.target and isinstance(member, AnyoneIn)):
            return {}
        return {
            need: pattern
            for need, wanted in self._wanted.items()
            for pattern in member.personal_patterns(self.target.kind, self.type, need[0])
            if self._opens_for_someone(pattern, wanted)
        }

    def _opens_for_some_id(self, pattern: str, value: str) -> bool:
        start = pattern.index(USER)
        segment = value[start:].partition("/")[0][: limits.NAME]
        ids = (segment[:end] for end in range(1, len(segment) + 1))
        return value.startswith(pattern[:start]) and any(
            self.type.opens(pattern, value, user) for user in ids
        )

    def _granted(self, subject: Subject, member: Member, index: Workspace) -> list[ObjectAccess]:
        """Returns their access to the target or, without one, the grants that the tool can use."""
        if self.target:
            kind, met = self.target.kind, self._needs_met(member)
            if self._direct <= met.keys():
                most = READ if any(met[need] == READ for need in self._direct) else WRITE
                return [ObjectAccess(*self.target, most)]
            partly = {need: self._wanted[need] for need in met} | self._personal_needs(member)
            return highest(ObjectAccess(kind, one, need[0]) for need, one in partly.items())
        holders = _holders(subject, member, index) if self._needs else ()
        grants = (one for holder in holders for one in self.bearing_grants(holder))
        return highest(grants if subject.is_group else self._filled_in(grants, subject.name))

    def _filled_in(self, grants: Iterable[ObjectAccess], user: str) -> Iterator[ObjectAccess]:
        for grant in grants:
            if own := self._catalog.type_of(grant.kind).for_person(grant.object, user):
                yield grant if own == grant.object else grant._replace(object=own)

    def _bearing_grants(self, holder: Holder) -> list[ObjectAccess]:
        """Returns the grants that bear on the target or, without one, that the tool can use."""
        if self.target:
            return [one for one in grants_in(holder) if self.bears_on(one.kind, one.object)]
        return sorted(one for one in grants_in(holder) if self._could_use(*one))

    def _could_use(self, kind: str, pattern: str, granted: Access) -> bool:
        return any(
            access in (granted, READ) and (depth != "deep" or ANY in pattern)
            for access, depth in self._needs.get(kind, ())
        ) and not (self._catalog.type_of(kind).family == "path" and self._protected.holds(pattern))


def _holders(subject: Subject, member: Member, workspace: Workspace) -> Iterator[Holder]:
    if not subject.is_group:
        yield workspace.people.get(subject.name, NO_HOLDER)
    yield from (workspace.groups.by_name.get(name, NO_HOLDER) for name in member.groups)
    yield from (holder for *_, holder in member.role_set().holders)
