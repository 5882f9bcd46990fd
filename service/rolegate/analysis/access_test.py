"""Tests people and groups against one call, and says how those who may make it come to."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Set
from datetime import datetime
from functools import cache, lru_cache
from typing import NamedTuple

from rolegate.analysis import subjects
from rolegate.analysis.subjects import Issued, Source, Subject, roles_of, source_of
from rolegate.common.protected import Protected
from rolegate.decision.decide import entry_refusal
from rolegate.decision.holders import NO_HOLDER, Holder, Key, key_of, parts_of
from rolegate.decision.member import Member
from rolegate.decision.roles import RoleSet
from rolegate.decision.workspace import Workspace
from rolegate.model import addresses
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.depth import Depth, to_grant
from rolegate.model.names import ANY
from rolegate.model.objects import within_allowlist
from rolegate.model.people import Profile
from rolegate.model.request import ObjectAccess
from rolegate.model.rules import GroupMembership

Need = tuple[Access, Depth]

# One thing that a call needs: MEMBERSHIP, a permission, or some access to the target. Someone has
# a part if they or any of their groups has it, so the parts of several groups simply add up.
Part = str | Need
MEMBERSHIP: Part = ""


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


def needs_of(tool: Entry) -> dict[str, set[Need]]:
    """Returns the access and depth that the tool needs, for each kind of object that it binds."""
    needs: dict[str, set[Need]] = {}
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
        self._usable = lru_cache(maxsize=1024)(self._usable_grants)

        needs = (self._needs.get(target.kind) or {(READ, "unknown")}) if target else set()
        self.needed = frozenset[Part]((MEMBERSHIP, *tool.requires, *needs))
        # Whoever passes `has_a_part` has at least one of these.
        self.listed = frozenset[Part](needs or tool.requires or [MEMBERSHIP])
        self.keys: set[Key] = set()  # of the grants that bear on the target
        self._wanted: dict[Need, str] = {}  # what a grant must cover, where a grant can help
        if target:
            type_ = catalog.type_of(target.kind)
            for access, depth in needs:
                shallow = depth == "shallow"
                if not (
                    type_.family == "path" and protected.is_reached(target.value, shallow=shallow)
                ):
                    wanted = self._wanted[access, depth] = to_grant(target.value, depth)
                    self.keys.update(key_of(target.kind, p) for p in type_.patterns_over(wanted))
        self._target_needs = needs

    def allows(self, member: Member) -> bool:
        if not (member.roles and self._opens(member.role_set())):
            return False
        return self.target is None or self._access(member) is not None

    def has_a_part(self, member: Member) -> bool:
        """Returns whether the member has the target or, without one, one of the permissions."""
        return self._access(member) is not None if self.target else self._has_a_permission(member)

    def parts(self, member: Member) -> frozenset[Part]:
        return self.parts_in(roles_of(member)).union(self._needs_met(member))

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
        member = Subject(group, True).member(workspace, at)
        if self._has_a_permission(member):
            return True
        if self.target:
            return self._access(member) is not None
        return bool(self._usable(workspace.groups.by_name.get(group, NO_HOLDER)))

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
            kind = self.target.kind
            most = subjects.access_to(member, kind, self._catalog.type_of(kind), wanted)
            if most and most in (need[0], WRITE):
                met[need] = most
        return met

    def _access(self, member: Member) -> Access | None:
        """Returns the member's access to the target, or None if it is not enough."""
        if len(met := self._needs_met(member)) < len(self._target_needs):
            return None
        return READ if READ in met.values() else WRITE

    def _granted(self, subject: Subject, member: Member, index: Workspace) -> list[ObjectAccess]:
        """Returns their access to the target or, without one, the grants that the tool can use."""
        if self.target:
            access = self._access(member)
            return [ObjectAccess(*self.target, access)] if access else []
        if not self._needs:
            return []
        grants = (
            one for holder in _holders(subject, member, index) for one in self._usable(holder)
        )
        return list({one[:2]: one for one in sorted(grants)}.values())  # "write" comes last

    def _usable_grants(self, holder: Holder) -> list[ObjectAccess]:
        grants = (
            ObjectAccess(*parts_of(key), WRITE if WRITE in granted.accesses else READ)
            for key, granted in holder.granted.items()
        )
        return sorted(grant for grant in grants if self._could_use(*grant))

    def _could_use(self, kind: str, pattern: str, granted: Access) -> bool:
        return any(
            access in (granted, READ) and (depth != "deep" or ANY in pattern)
            for access, depth in self._needs.get(kind, ())
        ) and not (self._catalog.type_of(kind).family == "path" and self._protected.holds(pattern))


def _holders(subject: Subject, member: Member, workspace: Workspace) -> Iterator[Holder]:
    if not subject.is_group:
        yield workspace.people.get(subject.name, NO_HOLDER)
    yield from (workspace.groups.by_name.get(name, NO_HOLDER) for name in member.groups)
