"""Helpers that the analyses share for asking what a person or a group has at some instant."""

from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import Literal, NamedTuple

from rolegate.decision.decide import entry_refusal
from rolegate.decision.directory import Directory
from rolegate.decision.holders import Holder, parts_of
from rolegate.decision.member import Member
from rolegate.decision.roles import RoleSet
from rolegate.decision.workspace import Workspace
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.callers import Caller
from rolegate.model.catalog import KINDS, Catalog, Entry, EntryName
from rolegate.model.names import GROUP_PREFIX
from rolegate.model.objects import ObjectType
from rolegate.model.people import EVERYWHERE, DirectoryLink, GroupSource
from rolegate.model.request import ObjectAccess
from rolegate.model.rules import GroupMembership

NOBODY = ""  # no user can have this name, so no rule is about it
_ANYONE = Caller(NOBODY)

Source = Literal["rule", "asserted"] | GroupSource  # what puts someone in a group
SOURCE_NAMES: dict[str, str] = {
    "rule": "a rule",
    "asserted": "the front end",
    "scim": "SCIM",
    "sign_in": "their sign-in",
}


class AnyoneIn(Member):
    """Whoever is in a group. Their id is unknown, so a grant with {user} opens nothing to them."""

    __slots__ = ()

    def personal_patterns(self, kind: str, type_: ObjectType, access: Access) -> Iterator[str]:
        indexes = self._indexes(kind, type_, access) if type_.personal else ()
        return (pattern for index in indexes for pattern in index.patterns)


class Subject(NamedTuple):
    """A person, or a group. A group stands for a caller who has nothing but that group."""

    name: str
    is_group: bool = False

    def __str__(self) -> str:
        return GROUP_PREFIX + self.name if self.is_group else self.name

    def member(
        self, workspace: Workspace, at: datetime | None, also: Collection[str] = ()
    ) -> Member:
        """Returns what the subject has at `at`, if the groups in `also` are asserted too."""
        if self.is_group:
            return AnyoneIn(workspace, NOBODY, (self.name, *also), at)
        return Member(workspace, self.name, also, at)


FIRST = Subject("", True)  # sorts before every other subject


class Issued(NamedTuple):
    """A key or an app, as seen from one workspace. `user`, `kind` and `id` identify it."""

    user: str
    kind: Literal["key", "app"]
    id: str
    scopes: frozenset[str] | None
    addresses: frozenset[str] | None
    expire_time: datetime | None
    held: bool = False


def subjects_in(*workspaces: Workspace) -> list[Subject]:
    """Returns the groups and then the people, each sorted by name."""
    groups = sorted({name for workspace in workspaces for name in workspace.groups.by_name})
    people = sorted({name for workspace in workspaces for name in workspace.people})
    return [*(Subject(name, True) for name in groups), *map(Subject, people)]


def ends_of(*members: Member) -> list[datetime]:
    """Returns the instants at which a role or a group of these members expires, in order."""
    return sorted({line.until for member in members for line in member.holdings() if line.until})


def source_of(line: GroupMembership) -> Source:
    return line.source if isinstance(line, DirectoryLink) else "rule"


def loses_last_owner(
    directory: Directory, workspace: str, before: Collection[str], after: Collection[str]
) -> bool:
    """Returns whether a change removes the last owner, or the last who is not suspended.

    A suspension of the whole workspace is left aside, since it needs an owner once it is resumed.
    """

    def is_active(owner: str) -> bool:
        return not any(directory.suspenders(where, owner) for where in (workspace, EVERYWHERE))

    if not after:
        return bool(before)
    return any(map(is_active, before)) and not any(map(is_active, after))


def roles_of(member: Member) -> RoleSet | None:
    return member.role_set() if member.roles else None


def entries_of(catalog: Catalog) -> Iterable[tuple[EntryName, Entry]]:
    for kind in KINDS:
        for name, entry in catalog.section(kind).items():
            yield EntryName(kind, name), entry


def protections_of(catalog: Catalog) -> Iterator[tuple[str, str]]:
    """Yields each protected pattern after its kind."""
    for kind, type_ in catalog.objects.items():
        yield from ((kind, one) for one in type_.protected_patterns)


def role_grants(held: RoleSet) -> list[ObjectAccess]:
    """Returns what is granted to the roles, and to those that they include."""
    return highest(one for *_, holder in held.holders for one in grants_in(holder))


def highest(grants: Iterable[ObjectAccess]) -> list[ObjectAccess]:
    """Returns the patterns in order, each with its highest access."""
    return list({one[:2]: one for one in sorted(grants)}.values())  # "write" comes last


def grants_in(holder: Holder) -> Iterator[ObjectAccess]:
    for key, granted in holder.granted.items():
        yield ObjectAccess(*parts_of(key), WRITE if WRITE in granted.accesses else READ)


def opens(catalog: Catalog, held: RoleSet | None, entry: Entry) -> bool:
    """Returns whether someone with these roles and no scopes has the entry in their list."""
    return entry_refusal(catalog, _ANYONE, held, entry) is None


def listed(catalog: Catalog, held: RoleSet | None) -> frozenset[EntryName]:
    return frozenset(name for name, entry in entries_of(catalog) if opens(catalog, held, entry))


def access_to(member: Member, kind: str, type_: ObjectType, value: str) -> Access | None:
    """Returns the member's highest access to a value, or to everything that a pattern covers."""
    return next((a for a in (WRITE, READ) if member.may_use(kind, type_, value, a)), None)
