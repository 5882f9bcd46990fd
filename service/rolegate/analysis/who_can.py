"""Who, and which role, can reach what."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

from rolegate.analysis.subjects import (
    NOBODY,
    Subject,
    access_to,
    ends_of,
    listed,
    opens,
    roles_of,
    subjects_in,
)
from rolegate.decision.member import Member
from rolegate.decision.policy import Policy
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.catalog import Catalog, Entry, EntryName
from rolegate.model.names import ANY
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess


class Target(NamedTuple):
    kind: str
    value: str  # in its canonical spelling


class Allowed(NamedTuple):
    subject: Subject
    roles: tuple[str, ...]
    through: tuple[str, ...]  # a person's stored groups that give a part of it
    until: datetime | None
    granted: list[ObjectAccess]
    conditional: bool  # they hold only a part, and the rest can come with an asserted group


def accesses_of(tool: Entry) -> dict[str, set[Access]]:
    """For each kind that the tool binds, the accesses that its arguments need."""
    needs: dict[str, set[Access]] = {}
    for _, access in tool.addresses:
        needs.setdefault(ADDRESS, set()).add(access)
    for binding in tool.objects:
        needs.setdefault(binding.kind, set()).add(binding.access)
    return needs


def who_can(
    policy: Policy, tool: Entry, workspace: str, target: Target | None = None
) -> list[Allowed]:
    """The groups and people who may call `tool` on `target`, or without one, who have it listed.

    `target` goes in every argument of its kind. Where there is none, it must be readable.
    """
    place, at = policy.workspaces[workspace], policy.at or datetime.now(UTC)
    question = _Question(policy.catalog, tool, target)
    members = {subject: subject.member(place, at) for subject in subjects_in(place)}
    unable = dict.fromkeys(s for s, member in members.items() if not question.allows(member))
    others = [subject.name for subject in unable if subject.is_group]

    @cache
    def completed(subject: Subject) -> bool:
        """Whether they can with all the groups that cannot alone. Anyone may be in a group."""
        if subject.is_group:
            return any(map(completed, [Subject(NOBODY), *(s for s in unable if not s.is_group)]))
        return question.allows(subject.member(place, at, others))

    @cache
    def helps(group: str) -> bool:
        member = Subject(group, True).member(place, at)
        return question.has_a_permission(member) or bool(question.granted(member))

    def until(subject: Subject, holds: Callable[[Member], bool]) -> datetime | None:
        ends = ends_of(members[subject])
        return next((end for end in ends if not holds(subject.member(place, end))), None)

    found = []
    for subject, member in members.items():
        conditional = subject in unable
        if conditional and not (others and question.has_a_part(member) and completed(subject)):
            continue
        through = () if subject.is_group else tuple(filter(helps, sorted(member.groups)))
        end = until(subject, question.has_a_part if conditional else question.allows)
        granted = question.granted(member)
        found.append(Allowed(subject, member.roles, through, end, granted, conditional))
    return found


class _Question:
    def __init__(self, catalog: Catalog, tool: Entry, target: Target | None) -> None:
        self._catalog, self._tool, self._target = catalog, tool, target
        self._needs = accesses_of(tool)

    def allows(self, member: Member) -> bool:
        if not (member.roles and opens(self._catalog, roles_of(member), self._tool)):
            return False
        return self._target is None or bool(self.granted(member))

    def has_a_permission(self, member: Member) -> bool:
        held, requires = roles_of(member), self._tool.requires
        return held is not None and (not requires or any(map(held.has, requires)))

    def has_a_part(self, member: Member) -> bool:
        return bool(self.granted(member)) if self._target else self.has_a_permission(member)

    def granted(self, member: Member) -> list[ObjectAccess]:
        """The access to the target, if it is enough; or else the grants that the tool could use."""
        if self._target is None:
            return sorted(
                ObjectAccess(kind, pattern, access)
                for kind, patterns in (member.granted() if self._needs else {}).items()
                for pattern, access in patterns.items()
                if self._needs.get(kind, set()) & {access, READ}
            )
        kind, value = self._target
        most = access_to(member, kind, self._catalog.type_of(kind), value)
        if most is None or (most == READ and WRITE in self._needs.get(kind, ())):
            return []
        return [ObjectAccess(kind, value, most)]


def entries_by_role(policy: Policy, workspace: str = ANY) -> dict[str, frozenset[EntryName]]:
    """What someone who held just one role would see listed, for each role of a workspace."""
    roles = {rule.role for where in (ANY, workspace) for rule in policy.definitions(where)}
    definitions = policy.place(workspace).definitions
    return {role: listed(policy.catalog, definitions.role_set((role,))) for role in sorted(roles)}
