"""OAuth clients, and their authorization requests that await a person's answer.

Anyone can create both, so each kind is kept in pools of a fixed size, which drop their oldest row.
Approved clients and their requests never share a pool with the others, so a flood cannot push them
out. Writes must hold the lock on credentials.
"""

import hmac
import secrets
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from datetime import timedelta
from typing import Any, Self

import sqlalchemy as sa

from rolegate.model.errors import FailedPrecondition, NotFound
from rolegate.store.credentials.secret import digest, new_secret
from rolegate.store.sql.schema import approvals, authorizations, clients, keep_newest, live, now

POOL = 10_000
TIME_TO_ANSWER = timedelta(minutes=30)
TIME_TO_REPEAT = timedelta(minutes=2)
PUBLIC = "none"
DENIED = "denied"

Authorization = sa.Row[Any]  # an AuthorizationRequest, and its answer if it has one


@dataclass(frozen=True, slots=True)
class Client:
    id: str
    name: str
    redirect_uris: list[str]
    auth_method: str
    refreshes: bool
    approved: bool  # whether anyone has an approval for it at present
    secret_hash: str = field(repr=False)

    @classmethod
    def of(cls, row: sa.Row[Any]) -> Self:
        described = row.name, row.redirect_uris, row.auth_method, row.refreshes
        return cls(row.id, *described, row.standing == "approved", row.secret_hash)


@dataclass(frozen=True, slots=True)
class Registration:
    """What a client says about itself when it registers."""

    name: str
    redirect_uris: list[str]
    auth_method: str
    refreshes: bool
    document_url: str  # set if the other fields come from a Client ID Metadata Document

    def describes(self, client: Client) -> bool:
        stored = client.name, client.redirect_uris, client.refreshes
        return stored == (self.name, self.redirect_uris, self.refreshes)


@dataclass(frozen=True, slots=True)
class ClientClaim:
    """The id and secret that a client presents."""

    id: str
    secret: str = field(repr=False)

    def proves(self, client: Client) -> bool:
        public = client.auth_method == PUBLIC
        return public or hmac.compare_digest(client.secret_hash, digest(self.secret))


@dataclass(frozen=True, slots=True, kw_only=True)
class AuthorizationRequest:
    redirect_uri: str
    redirect_uri_omitted: bool
    code_challenge: str
    resource: str
    state: str | None
    scopes: list[str] | None

    @classmethod
    def of(cls, row: Authorization) -> Self:
        return cls(**{each.name: getattr(row, each.name) for each in fields(cls)})


@dataclass(frozen=True, slots=True)
class AuthorizationClaim:
    """Identifies an open request, or one that was answered with the same `repeat_key`."""

    secret: str = field(repr=False)
    repeat_key: str = field(repr=False)

    @property
    def answered_hash(self) -> str:
        """The id under which an answered request is stored, which its secret alone cannot find."""
        return f"{digest(self.secret)}.{digest(self.repeat_key)}"


def register(connection: sa.Connection, new: Registration) -> tuple[str, Client]:
    """Returns the secret and the client. A metadata document's client is updated if it exists."""
    described = {"name": new.name, "redirect_uris": new.redirect_uris, "refreshes": new.refreshes}
    if new.document_url:
        update = clients.update().where(clients.c.id == new.document_url).values(described)
        if known := connection.execute(update.returning(clients)).first():
            return "", Client.of(known)
    keep_newest(connection, clients.c.time, POOL - 1, clients.c.standing == "new")
    secret = "" if new.auth_method == PUBLIC else new_secret("rgs_")
    insert = clients.insert().values(
        id=new.document_url or f"client_{secrets.token_hex(16)}",
        auth_method=new.auth_method,
        secret_hash=secret and digest(secret),
        standing="new",
        time=now(),
        **described,
    )
    return secret, Client.of(connection.execute(insert.returning(clients)).one())


def find(connection: sa.Connection, client_id: str) -> Client | None:
    row = connection.execute(sa.select(clients).where(clients.c.id == client_id)).first()
    return Client.of(row) if row else None


def get(connection: sa.Connection, client_id: str) -> Client:
    if (client := find(connection, client_id)) is None:
        raise NotFound("there is no such client")
    return client


def authenticate(connection: sa.Connection, claim: ClientClaim) -> Client:
    client = find(connection, claim.id)
    if client is None or not claim.proves(client):
        raise FailedPrecondition("the client's id or secret is wrong")
    return client


def note_approved(connection: sa.Connection, app: str) -> None:
    update = clients.update().where(clients.c.id == app, clients.c.standing != "approved")
    connection.execute(update.values(standing="approved", time=now()))


def note_removed(connection: sa.Connection, apps: Collection[str]) -> None:
    """Marks the clients that have lost their last approval. They stay, as they will ask again."""
    unapproved = ~sa.exists().where(approvals.c.app == clients.c.id)
    update = clients.update().where(clients.c.id.in_(apps), unapproved)
    if connection.execute(update.values(standing="removed", time=now())).rowcount:
        keep_newest(connection, clients.c.time, POOL, clients.c.standing == "removed")


def start_authorization(
    connection: sa.Connection, client_id: str, asked: AuthorizationRequest
) -> str:
    approved = get(connection, client_id).approved
    pool, expiry = authorizations.c.client_approved == approved, authorizations.c.expire_time
    connection.execute(authorizations.delete().where(pool, expiry <= now()))
    keep_newest(connection, expiry, POOL - 1, pool)
    secret = new_secret("")
    insert = authorizations.insert().values(
        id_hash=digest(secret),
        client_id=client_id,
        client_approved=approved,
        expire_time=now() + TIME_TO_ANSWER,
        **asdict(asked),
    )
    connection.execute(insert)
    return secret


def get_authorization(
    connection: sa.Connection, claim: AuthorizationClaim, answer: str | None = None
) -> tuple[Authorization, Client]:
    """Raises NotFound, also if `answer` is given and the request was answered differently."""
    named = authorizations.c.id_hash.in_([digest(claim.secret), claim.answered_hash])
    found = connection.execute(sa.select(authorizations).where(named, live(authorizations))).first()
    if found is None or (answer and found.answer not in (None, answer)):
        raise NotFound("the authorization is unknown, expired or already answered")
    return found, get(connection, found.client_id)


def close_authorization(
    connection: sa.Connection, claim: AuthorizationClaim, answer: str, grant_id: str | None = None
) -> None:
    """Closes the request. Only the same answer with the same `repeat_key` is accepted again."""
    still_open = authorizations.c.id_hash == digest(claim.secret)
    if not claim.repeat_key:
        connection.execute(authorizations.delete().where(still_open))
        return
    update = authorizations.update().where(still_open).values(answer=answer, grant_id=grant_id)
    until = now() + TIME_TO_REPEAT
    connection.execute(update.values(id_hash=claim.answered_hash, expire_time=until))


def deny(connection: sa.Connection, claim: AuthorizationClaim) -> None:
    get_authorization(connection, claim, DENIED)
    close_authorization(connection, claim, DENIED)
