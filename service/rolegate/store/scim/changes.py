"""An identity provider's changes to users, and how its changes are committed."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn, TypeVar
from uuid import UUID

import sqlalchemy as sa

from rolegate.changes.base import Submission
from rolegate.changes.make import make_change
from rolegate.changes.members import RemoveMember
from rolegate.model.errors import AlreadyExists, Conflict
from rolegate.model.names import quoted
from rolegate.model.people import Fact, InGroup, Profile, Suspension
from rolegate.model.scim import ScimToken
from rolegate.model.selection import Selection
from rolegate.store.credentials import holds
from rolegate.store.credentials.store import CredentialChange, CredentialStore, Write
from rolegate.store.credentials.tables import revoke_members
from rolegate.store.people.changes import edit_directory
from rolegate.store.scim import tables
from rolegate.store.scim.tables import Json, Kind, Resource, StoredToken, Term
from rolegate.store.scim.tokens import require_agreement
from rolegate.store.sql import directory, invitations, rule_transaction
from rolegate.store.sql.history import Author
from rolegate.store.sql.schema import (
    api_keys,
    approvals,
    now,
    scim_resources,
    scim_terms,
    vault_items,
)

_T = TypeVar("_T")

# The reasons of SCIM's suspensions.
_DEACTIVATED, _DELETED, _RENAMED = "deactivated", "deleted", "their id was changed"

_INSERT, _INSERT_TERMS = scim_resources.insert(), scim_terms.insert()
_UPDATE = scim_resources.update().where(scim_resources.c.id == sa.bindparam("resource"))
_HAS_CREDENTIALS = sa.select(
    sa.exists().where(api_keys.c.user_id == sa.bindparam("user"))
    | sa.exists().where(approvals.c.user_id == sa.bindparam("user"))
    | sa.exists().where(vault_items.c.user_id == sa.bindparam("user"))
)


@dataclass(frozen=True)
class Draft:
    """A user or a group as it is to be stored."""

    name: str  # the user id, or the group's name
    document: Json
    terms: Set[Term]
    unique: Term  # no other resource of its kind in the workspace may have this one


@dataclass(frozen=True)
class ScimChange(CredentialChange[_T]):
    sender: StoredToken

    needs_rules = True

    async def commit(self, store: CredentialStore, author: Author) -> _T:
        """Waits for the rules only if the change turns out to depend on them.

        Most changes do not, so a deactivation works while the rules are locked or unreadable.
        """
        if not self.removes_rules():
            with suppress(_NeedsRules):
                return await store.commit(_WithoutRules(self), author)
        return await store.commit(self, author)

    def removes_rules(self) -> bool:
        return False

    def apply(self, write: Write) -> _T:
        # The token may have been revoked, or its workspace deleted, while the request waited.
        workspace, token_hash = self.sender.token.workspace, self.sender.token_hash
        return self.make(write, tables.authenticate(write.connection, workspace, token_hash).token)

    @abstractmethod
    def make(self, write: Write, token: ScimToken) -> _T: ...


class _NeedsRules(Exception):
    """Rolls back a change that has asked for the policy."""


@dataclass(frozen=True)
class _WithoutRules(CredentialChange[_T]):
    change: ScimChange[_T]

    def apply(self, write: Write) -> _T:
        def refuse(_: object) -> NoReturn:
            raise _NeedsRules

        return self.change.apply(replace(write, policy_for=refuse))


@dataclass(frozen=True)
class SaveUser(ScimChange[Resource]):
    """Creates a user, or replaces `old`. Raises Conflict if that has changed since it was read."""

    old: Resource | None
    new: Draft
    profile: Profile
    active: bool | None  # None lifts no suspension

    def removes_rules(self) -> bool:
        return self.old is not None and self.old.name != self.new.name

    def make(self, write: Write, token: ScimToken) -> Resource:
        connection, workspace = write.connection, token.workspace
        old, user = self.old, self.new.name
        require_agreement(connection, token)
        if old is None and tables.user_id_attribute(connection, workspace) is None:
            # The first user closes the workspace at a gateway, which follows these revisions.
            directory.add_revision(connection, Selection({workspace: {user}}))
        saved = save(connection, token, "User", old, self.new)

        added: list[Fact] = [self.profile]
        suspension = tables.suspensions_of(connection, workspace, [user]).get(user)
        if old is None or old.name != user:
            _revoke_inherited(write, workspace, user, suspension)
        former = old.name if old and old.name != user else None
        if former:
            added += (replace(place, user=user) for place in _places(connection, workspace, former))
        # While someone has a resource, their suspension does not say that they have left.
        stays_out = self.active is None and bool(suspension or (old and old.suspension))
        deactivated = Suspension(workspace, user, "scim", _DEACTIVATED)
        if self.active is False or stays_out:
            edit_directory(write, added=[*added, deactivated])
            saved = replace(saved, suspension=deactivated)
        else:
            edit_directory(write, added, removed=[deactivated] if suspension else [])
        if former:
            _leave(write, workspace, former, _RENAMED)
        return tables.get(connection, token, "User", saved.id) if old else saved


@dataclass(frozen=True)
class DeleteUser(ScimChange[None]):
    id: str

    def removes_rules(self) -> bool:
        return True

    def make(self, write: Write, token: ScimToken) -> None:
        user = tables.get(write.connection, token, "User", self.id).name
        write.connection.execute(scim_resources.delete().where(scim_resources.c.id == self.id))
        _leave(write, token.workspace, user, _DELETED)


def save(
    connection: sa.Connection, token: ScimToken, kind: Kind, old: Resource | None, new: Draft
) -> Resource:
    """Writes a resource's row and its terms. The result may lack its links and its suspension."""
    workspace, id = token.workspace, old.id if old else _new_id()
    if old and tables.get(connection, token, kind, id) != old:
        raise Conflict("another request has changed it")
    if old and (old.name, old.document) == (new.name, new.document):
        return old
    if tables.matching(connection, token, kind, [new.unique], 2) - {id}:
        attribute, value = new.unique
        raise AlreadyExists(f"another {kind.lower()} has the {attribute} {quoted(value)}")
    if tables.id_named(connection, workspace, kind, new.name) not in (None, id):
        raise AlreadyExists(f"another user has the {token.user_id_attribute} {quoted(new.name)}")

    at = now()
    row = {"name": new.name, "document": new.document, "update_time": at}
    if old:
        connection.execute(_UPDATE, row | {"resource": id})
        connection.execute(scim_terms.delete().where(scim_terms.c.resource_id == id))
    else:
        row |= {"id": id, "workspace": workspace, "kind": kind, "create_time": at}
        row["collection"] = tables.collection(workspace, kind)
        row["user_id_attribute"] = token.user_id_attribute
        connection.execute(_INSERT, row)
    terms = [{"digest": term.digest(workspace, kind), "resource_id": id} for term in new.terms]
    connection.execute(_INSERT_TERMS, terms)
    return Resource(id, kind, new.name, new.document, old.create_time if old else at, at)


def mark_updated(connection: sa.Connection, resource: Resource) -> Resource:
    connection.execute(_UPDATE, {"resource": resource.id, "update_time": (at := now())})
    return replace(resource, update_time=at)


def _new_id() -> str:
    """Ids grow with time, so that a new resource does not shift the pages of a list."""
    return str(UUID(int=time.time_ns() << 64 | secrets.randbits(64)))


def _revoke_inherited(
    write: Write, workspace: str, user: str, suspension: Suspension | None
) -> None:
    """Revokes the keys and apps of an id that joins, unless it is that of a present member."""
    if not write.connection.scalar(_HAS_CREDENTIALS, {"user": user}):
        return
    owner = holds.Owner(workspace, user)
    # A policy file may still list someone whom the provider has deleted.
    has_left = suspension is not None and suspension.reason != _DEACTIVATED
    policy = write.policy_for(holds.selection_of([owner]))
    if has_left or not holds.member_until(policy, owner, now()):
        write.record(user, removed=revoke_members(write.connection, workspace, [user]))


def _leave(write: Write, workspace: str, user: str, reason: str) -> None:
    """Takes away all that a user id has in the workspace, and keeps it out."""
    connection = write.connection
    ended = revoke_members(connection, workspace, [user])
    write.record(
        user, removed=[*ended, *invitations.delete_with_members(connection, workspace, [user])]
    )
    gone: list[Fact] = [Profile(workspace, user)]
    gone += directory.about(connection, InGroup, workspace, [user])
    edit_directory(write, [Suspension(workspace, user, "scim", reason)], gone)
    if write.folder is None:
        removal = Submission(RemoveMember(workspace, user))
        make_change(rule_transaction.begin(connection, write.author), removal)


def _places(connection: sa.Connection, workspace: str, user: str) -> list[InGroup]:
    found = directory.about(connection, InGroup, workspace, [user])
    return [place for place in found if place.source == "scim"]
