"""The operator's changes to SCIM, for `CredentialStore.commit`. scim.proto says what each does."""

from dataclasses import asdict, dataclass, replace
from itertools import repeat
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.decision.policy import Policy
from rolegate.model.errors import Exhausted, FailedPrecondition, NotFound
from rolegate.model.people import InGroup, ManagedGroup, Profile
from rolegate.model.scim import ScimDisconnected, ScimToken, ScimTokenRotated
from rolegate.model.selection import Selection
from rolegate.store.credentials import holds
from rolegate.store.credentials.secret import digest, new_secret
from rolegate.store.credentials.store import CredentialChange, CredentialStore, Write
from rolegate.store.people.changes import Prepared, commit_prepared, edit_directory, prepare
from rolegate.store.scim import tables
from rolegate.store.scim.tables import StoredToken
from rolegate.store.sql import directory
from rolegate.store.sql.history import Author
from rolegate.store.sql.schema import in_groups, managed_groups, now, scim_tokens

TOKEN_PREFIX = "rgs_"  # noqa: S105
MOST_TOKENS = 100  # in a workspace


@dataclass(frozen=True)
class CreateToken(CredentialChange[tuple[str, StoredToken]]):
    """Returns the secret and the token."""

    token: ScimToken

    def apply(self, write: Write) -> tuple[str, StoredToken]:
        connection, token, secret = write.connection, self.token, new_secret(TOKEN_PREFIX)
        require_agreement(connection, token)
        if len(tables.tokens_of(connection, token.workspace)) >= MOST_TOKENS:
            raise Exhausted(f"this workspace is at the limit of {MOST_TOKENS} SCIM tokens")
        stored = StoredToken(token, digest(secret), now(), None)
        row = asdict(token) | {"token_hash": stored.token_hash, "create_time": stored.create_time}
        connection.execute(scim_tokens.insert(), row)
        if tables.provisioning(connection, token.workspace, "")[0]:  # for a gateway to notice
            directory.add_revision(connection, Selection({token.workspace: None}))
        write.record("", added=[token])
        return secret, stored


@dataclass(frozen=True)
class RotateToken(CredentialChange[tuple[str, StoredToken]]):
    """Returns the new secret and the token."""

    workspace: str
    id: str

    def apply(self, write: Write) -> tuple[str, StoredToken]:
        for stored in tables.tokens_of(write.connection, self.workspace):
            if stored.token.id == self.id:
                secret = new_secret(TOKEN_PREFIX)
                update = scim_tokens.update().where(scim_tokens.c.id == self.id)
                write.connection.execute(update.values(token_hash=digest(secret), use_time=None))
                write.record("", added=[ScimTokenRotated(self.workspace, self.id)])
                return secret, stored._replace(use_time=None)
        raise NotFound("this workspace has no SCIM token with that id")


@dataclass(frozen=True)
class RevokeToken(CredentialChange[bool]):
    workspace: str
    id_or_secret: str  # a leak shows only the secret

    def apply(self, write: Write) -> bool:
        for token, token_hash, *_ in tables.tokens_of(write.connection, self.workspace):
            if token.id == self.id_or_secret or token_hash == digest(self.id_or_secret):
                write.connection.execute(scim_tokens.delete().where(scim_tokens.c.id == token.id))
                write.record("", removed=[token])
                return True
        return False


class Disconnection(NamedTuple):
    """How much a disconnection deletes."""

    token_count: int
    user_count: int
    group_count: int
    membership_count: int
    managed_name_count: int


async def disconnect(
    store: CredentialStore, author: Author, workspace: str, *, dry_run: bool
) -> Disconnection:
    """Disconnects a large workspace in steps. If it is interrupted, a repeat does the rest."""

    def count(connection: sa.Connection) -> Disconnection:
        managed = sa.select(sa.func.count()).where(managed_groups.c.workspace == workspace)
        return Disconnection(
            len(tables.tokens_of(connection, workspace)),
            *tables.counts(connection, workspace),
            *(connection.scalar(query) or 0 for query in (_count_places(workspace), managed)),
        )

    def plan(connection: sa.Connection, rules: Policy | None) -> _RemovePlaces:
        places = [*directory.find(connection, InGroup, *_scim_places(workspace))]
        return _RemovePlaces(workspace, prepare(connection, rules, (), places))

    if not any(found := await store.read(count)) or dry_run:
        return found
    if found.membership_count > holds.STEP:  # everyone leaves at once, and so shares one hold
        await store.commit(_RevokeTokens(workspace), author)
        await store.commit(await store.prepare(workspace, plan), author)
    async for step in holds.paced(repeat(_DisconnectSome(workspace))):
        if await store.commit(step, author):
            break
    return found


@dataclass(frozen=True)
class _RevokeTokens(CredentialChange[None]):
    workspace: str

    def apply(self, write: Write) -> None:
        write.record("", removed=tables.delete_tokens(write.connection, self.workspace))


@dataclass(frozen=True)
class _RemovePlaces(CredentialChange[None]):
    """Does nothing if a new token, an erasure or another disconnection has outdated it."""

    workspace: str
    prepared: Prepared

    needs_rules = True

    def apply(self, write: Write) -> None:
        connection, planned = write.connection, len(self.prepared.difference.written.removed)
        places = _count_places(self.workspace)
        if connection.scalar(places) == planned and not tables.tokens_of(
            connection, self.workspace
        ):
            commit_prepared(write, self.prepared)


@dataclass(frozen=True)
class _DisconnectSome(CredentialChange[bool]):
    """Returns whether it has finished.

    The groups' names go last, so that no front end can assert one while a place in it is left.
    """

    workspace: str

    needs_rules = True

    def apply(self, write: Write) -> bool:
        connection, workspace = write.connection, self.workspace
        _RevokeTokens(workspace).apply(write)
        places = [*directory.find(connection, InGroup, *_scim_places(workspace), limit=holds.STEP)]
        edit_directory(write, removed=places)
        if len(places) == holds.STEP:
            return False

        users = tables.delete_some(connection, workspace, "User", holds.STEP)
        profiles = directory.about(connection, Profile, workspace, users)
        edit_directory(write, added=[replace(profile, by_scim=False) for profile in profiles])
        if len(users) == holds.STEP:
            return False
        if len(tables.delete_some(connection, workspace, "Group", holds.STEP)) == holds.STEP:
            return False

        own = managed_groups.c.workspace == workspace
        names = [*directory.find(connection, ManagedGroup, own, limit=holds.STEP)]
        edit_directory(write, removed=names)
        if finished := len(names) < holds.STEP:
            write.record("", added=[ScimDisconnected(workspace)])
        return finished


def _count_places(workspace: str) -> sa.Select[int]:
    return sa.select(sa.func.count()).where(*_scim_places(workspace))


def _scim_places(workspace: str) -> tuple[sa.ColumnElement[bool], ...]:
    return in_groups.c.workspace == workspace, in_groups.c.source == "scim"


def require_agreement(connection: sa.Connection, token: ScimToken) -> None:
    """Raises FailedPrecondition if the workspace's users have ids from the other attribute."""
    used = tables.user_id_attribute(connection, token.workspace)
    if used not in (None, token.user_id_attribute):
        raise FailedPrecondition(
            f"this workspace's SCIM users have their ids from {used}, so its tokens must too; "
            "`rolegate scim disconnect` starts afresh"
        )


def note_use(connection: sa.Connection, token_hash: str) -> None:
    update = scim_tokens.update().where(scim_tokens.c.token_hash == token_hash)
    connection.execute(update.values(use_time=now()))
