"""An identity provider's changes to groups. Each is one transaction, however large the group.

A change to many people is worked out before the lock is taken. Under the lock it is verified for
just those whose facts have changed meanwhile, and then stored.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import sqlalchemy as sa

from rolegate.decision.policy import Policy
from rolegate.model.errors import Conflict, Forbidden, Malformed
from rolegate.model.names import GROUP_PREFIX, quoted
from rolegate.model.people import Fact, GroupSource, InGroup, ManagedGroup
from rolegate.model.scim import ScimToken
from rolegate.store.credentials import holds
from rolegate.store.credentials.store import CredentialStore, Write
from rolegate.store.people.changes import Prepared, commit_prepared, edit_directory, prepare
from rolegate.store.scim import tables
from rolegate.store.scim.changes import Draft, ScimChange, mark_updated, save
from rolegate.store.scim.tables import Resource
from rolegate.store.sql import directory
from rolegate.store.sql.history import Author
from rolegate.store.sql.schema import in_groups, scim_resources

_T = TypeVar("_T")

_MOST_VERIFIED = 1000  # people; if more have changed, the change is worked out again


@dataclass
class MemberEdit:
    """What some operations, taken in order, do to a group's members. It holds resource ids."""

    clears: bool = False  # all the members go, except for those in `added`
    added: set[str] = field(default_factory=set)
    removed: set[str] = field(default_factory=set)

    def add(self, ids: Set[str]) -> None:
        self.added |= ids
        self.removed -= ids

    def remove(self, ids: Set[str]) -> None:
        self.added -= ids
        self.removed |= ids

    def clear(self) -> None:
        self.clears, self.added, self.removed = True, set(), set()


class _Edit(NamedTuple):
    """What a change does to the directory."""

    added: Collection[Fact]
    removed: Collection[Fact]
    groups: Set[str]  # the group's names, before and after
    users: Mapping[str, str] = {}  # the user id for each resource id that the request lists


class _Plan(NamedTuple):
    """A difference, with all that it was worked out from."""

    prepared: Prepared
    groups: Set[str]
    places: Mapping[str, Set[InGroup]]  # in those groups, by user
    ids: Mapping[str, str]  # the resource id of each user whom the request lists

    def verify(self, connection: sa.Connection, token: ScimToken) -> None:
        """Raises Conflict unless the difference would still come out the same."""
        touched = directory.touched_since(connection, *self.prepared.revision)
        users = None if touched is None else touched.get(token.workspace, set())
        if users is not None and len(users) <= _MOST_VERIFIED:
            found = directory.about(connection, InGroup, token.workspace, users)
            places = {place for place in found if place.group in self.groups}
            listed = {self.ids[user]: user for user in users if user in self.ids}
            if (
                places == {place for user in users for place in self.places.get(user, ())}
                and listed == tables.names_of(connection, token, listed)["User"]
                and users.isdisjoint(GROUP_PREFIX + name for name in self.groups)
            ):
                return
        raise Conflict("another request has changed its members")


class _TooLarge(Exception):
    """Rolls back a change that concerns too many people to be worked out under the lock."""


@dataclass(frozen=True)
class _GroupChange(ScimChange[_T]):
    """Raises Conflict if another request came in between, and must then be made again."""

    plan: _Plan | None = field(default=None, kw_only=True)

    async def commit(self, store: CredentialStore, author: Author) -> _T:
        with suppress(_TooLarge):
            return await super().commit(store, author)
        plan = await store.prepare(self.sender.token.workspace, self._planned)
        return await store.commit(replace(self, plan=plan), author)

    @abstractmethod
    def edit(self, connection: sa.Connection, token: ScimToken, most: int | None) -> _Edit:
        """Raises _TooLarge before it reads more than about `most` people."""

    def move_members(self, write: Write, token: ScimToken) -> bool:
        """Returns whether that has changed anything."""
        if self.plan:
            self.plan.verify(write.connection, token)
            return bool(commit_prepared(write, self.plan.prepared))
        added, removed, *_ = self.edit(write.connection, token, holds.STEP)
        return bool(edit_directory(write, added, removed))

    def _planned(self, connection: sa.Connection, rules: Policy | None) -> _Plan:
        token = self.sender.token
        added, removed, groups, users = self.edit(connection, token, None)
        own = in_groups.c.workspace == token.workspace, in_groups.c.group_name.in_(groups)
        places: dict[str, set[InGroup]] = {}
        for place in directory.find(connection, InGroup, *own):
            places.setdefault(place.user, set()).add(place)
        ids = {user: id for id, user in users.items()}
        return _Plan(prepare(connection, rules, added, removed), groups, places, ids)


@dataclass(frozen=True)
class SaveGroup(_GroupChange[Resource]):
    """Creates a group, or changes `old`. The result lacks its members."""

    old: Resource | None
    new: Draft
    members: MemberEdit

    def make(self, write: Write, token: ScimToken) -> Resource:
        saved = save(write.connection, token, "Group", self.old, self.new)
        if self.move_members(write, token) and self.old:
            return mark_updated(write.connection, saved)
        return saved

    def edit(self, connection: sa.Connection, token: ScimToken, most: int | None) -> _Edit:
        workspace, edit, old, name = token.workspace, self.members, self.old, self.new.name
        if most and len(edit.added) + len(edit.removed) > most:
            raise _TooLarge

        # 1. Find the people. A member that is a group gives no access, and is not kept.
        known = tables.names_of(connection, token, edit.added | edit.removed)
        unknown = edit.added.difference(*known.values())
        if old and (edit.clears or edit.removed):
            # A provider goes on listing someone who was erased. That must not block a removal.
            unknown = {id for id in unknown if not tables.is_id(id)}
        if unknown:
            raise Malformed(f"the member {quoted(min(unknown))} is no user of this workspace")
        joining = {user for id, user in known["User"].items() if id in edit.added}
        leaving = {user for id, user in known["User"].items() if id in edit.removed}

        # 2. Only a new name or a replacement reads the present members.
        added: list[Fact] = []
        removed: list[Fact] = []
        if old is None or old.name != name:
            added.append(ManagedGroup(workspace, name))
            removed += _members(connection, workspace, name, most, "sign_in")
        if old and old.name != name:
            moving = _members(connection, workspace, old.name, most)
            _require_reach(token, moving)
            removed += moving
            joining |= set() if edit.clears else {place.user for place in moving} - leaving
        elif old and edit.clears:
            present = {place.user for place in _members(connection, workspace, name, most)}
            joining, leaving = joining - present, {*filter(token.allows, present - joining)}
        added += (InGroup(workspace, user, name, "scim") for user in joining)
        removed += (InGroup(workspace, user, name, "scim") for user in leaving)
        return _Edit(added, removed, {name, old.name if old else name}, known["User"])


@dataclass(frozen=True)
class DeleteGroup(_GroupChange[None]):
    id: str

    def make(self, write: Write, token: ScimToken) -> None:
        connection = write.connection
        if self.plan and self.plan.groups != {tables.get(connection, token, "Group", self.id).name}:
            raise Conflict("another request has renamed it")
        self.move_members(write, token)
        connection.execute(scim_resources.delete().where(scim_resources.c.id == self.id))

    def edit(self, connection: sa.Connection, token: ScimToken, most: int | None) -> _Edit:
        name = tables.get(connection, token, "Group", self.id).name
        _require_reach(token, places := _members(connection, token.workspace, name, most))
        return _Edit((), places, {name})


def _members(
    connection: sa.Connection,
    workspace: str,
    group: str,
    most: int | None,
    source: GroupSource = "scim",
) -> list[InGroup]:
    table = in_groups.c
    own = table.workspace == workspace, table.group_name == group, table.source == source
    found = [*directory.find(connection, InGroup, *own, limit=most and most + 1)]
    if most and len(found) > most:
        raise _TooLarge
    return found


def _require_reach(token: ScimToken, members: Iterable[InGroup]) -> None:
    if not all(token.allows(place.user) for place in members):
        raise Forbidden(f"this token is for {token.allowed_ids()}, and the group has others")
