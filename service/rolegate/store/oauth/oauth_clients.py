"""OAuth clients, and their requests that await a person's answer.

Anyone can make both, so each is kept in pools that drop their oldest. What a person has approved
is never in the same pool as what nobody has. Writes hold the lock on credentials.
"""

import hmac
import secrets
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from rolegate.model.errors import FailedPrecondition, NotFound
from rolegate.store.credentials.secret import digest, new_secret
from rolegate.store.sql.schema import approvals, authorizations, clients, keep_newest, live, now

POOL = 10_000
TIME_TO_ANSWER = timedelta(minutes=30)
PUBLIC = "none"

Client = sa.Row[Any]
Authorization = sa.Row[Any]


@dataclass(frozen=True, slots=True)
class ClientClaim:
    id: str
    secret: str = field(repr=False)

    def proves(self, client: Client) -> bool:
        public: bool = client.auth_method == PUBLIC
        return public or hmac.compare_digest(client.secret_hash, digest(self.secret))


@dataclass(frozen=True, slots=True, kw_only=True)
class AuthorizationRequest:
    redirect_uri: str
    redirect_uri_omitted: bool
    code_challenge: str
    resource: str
    state: str | None
    scopes: list[str] | None


def register(
    connection: sa.Connection,
    name: str,
    redirect_uris: list[str],
    auth_method: str,
    refreshes: bool,
) -> tuple[str, Client]:
    keep_newest(connection, clients.c.time, POOL - 1, clients.c.standing == "new")
    secret = "" if auth_method == PUBLIC else new_secret("rgs_")
    insert = clients.insert().values(
        id=f"client_{secrets.token_hex(16)}",
        name=name,
        redirect_uris=redirect_uris,
        auth_method=auth_method,
        secret_hash=secret and digest(secret),
        refreshes=refreshes,
        standing="new",
        time=now(),
    )
    return secret, connection.execute(insert.returning(clients)).one()


def get(connection: sa.Connection, client_id: str) -> Client:
    client = _find(connection, client_id)
    if client is None:
        raise NotFound("there is no such client")
    return client


def authenticate(connection: sa.Connection, claim: ClientClaim) -> Client:
    client = _find(connection, claim.id)
    if client is None or not claim.proves(client):
        raise FailedPrecondition("the client's id or secret is wrong")
    return client


def note_approved(connection: sa.Connection, app: str) -> None:
    update = clients.update().where(clients.c.id == app, clients.c.standing != "approved")
    connection.execute(update.values(standing="approved", time=now()))


def note_removed(connection: sa.Connection, apps: Collection[str]) -> None:
    """A client outlives its last approval, since it will ask again under the same id."""
    if not apps:
        return
    unapproved = ~sa.exists().where(approvals.c.app == clients.c.id)
    update = clients.update().where(clients.c.id.in_(apps), unapproved)
    if connection.execute(update.values(standing="removed", time=now())).rowcount:
        keep_newest(connection, clients.c.time, POOL, clients.c.standing == "removed")


def start_authorization(
    connection: sa.Connection, client_id: str, asked: AuthorizationRequest
) -> str:
    approved = get(connection, client_id).standing == "approved"
    pool, expiry = authorizations.c.client_approved == approved, authorizations.c.expire_time
    connection.execute(authorizations.delete().where(pool, expiry <= now()))
    keep_newest(connection, expiry, POOL - 1, pool)
    secret = new_secret("")
    connection.execute(
        authorizations.insert().values(
            id_hash=digest(secret),
            client_id=client_id,
            client_approved=approved,
            expire_time=now() + TIME_TO_ANSWER,
            **asdict(asked),
        )
    )
    return secret


def get_authorization(connection: sa.Connection, secret: str) -> tuple[Authorization, Client]:
    named = authorizations.c.id_hash == digest(secret)
    found = connection.execute(sa.select(authorizations).where(named, live(authorizations))).first()
    if found is None:
        raise NotFound("the authorization is unknown, expired or already answered")
    return found, get(connection, found.client_id)


def take_authorization(connection: sa.Connection, secret: str) -> tuple[Authorization, Client]:
    """So that it is answered only once."""
    found, client = get_authorization(connection, secret)
    connection.execute(authorizations.delete().where(authorizations.c.id_hash == found.id_hash))
    return found, client


def _find(connection: sa.Connection, client_id: str) -> Client | None:
    return connection.execute(sa.select(clients).where(clients.c.id == client_id)).first()
