"""The operator's changes to SCIM, for `CredentialStore.commit`. scim.proto says what each does."""

from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.model.errors import Exhausted, FailedPrecondition, NotFound
from rolegate.model.people import InGroup, ManagedGroup, Profile
from rolegate.model.scim import ScimDisconnected, ScimToken, ScimTokenRotated
from rolegate.model.selection import Selection
from rolegate.store.credentials.secret import digest, new_secret
from rolegate.store.credentials.store import CredentialChange, Write
from rolegate.store.people.changes import edit_directory
from rolegate.store.scim import tables
from rolegate.store.scim.tables import StoredToken
from rolegate.store.sql import directory
from rolegate.store.sql.schema import now, scim_tokens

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


@dataclass(frozen=True)
class Disconnect(CredentialChange[Disconnection]):
    workspace: str
    dry_run: bool

    needs_rules = True

    def apply(self, write: Write) -> Disconnection:
        connection, workspace = write.connection, self.workspace
        places = [f for f in directory.about(connection, InGroup, workspace) if f.source == "scim"]
        managed = [*directory.about(connection, ManagedGroup, workspace)]
        tokens = len(tables.tokens_of(connection, workspace))
        found = Disconnection(
            tokens, *tables.counts(connection, workspace), len(places), len(managed)
        )
        if any(found) and not self.dry_run:
            profiles = directory.about(connection, Profile, workspace)
            kept = [replace(profile, by_scim=False) for profile in profiles if profile.by_scim]
            edit_directory(write, added=kept, removed=[*places, *managed])
            revoked = tables.clear(connection, workspace)
            write.record("", added=[ScimDisconnected(workspace)], removed=revoked)
        return found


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
