"""OAuth clients, and their authorization requests that await a person's answer.

Anyone can create both, and nothing tells a flood from a person's sign-in. So only a few of each are
stored in a given time, too few to push out a sign-in that has begun. The rest get a signed id that
carries them, and are stored when a person answers. Writes must hold the lock on credentials.
"""

import hmac
import re
import secrets
from collections.abc import Collection
from dataclasses import asdict, astuple, dataclass, field, fields, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Self

import sqlalchemy as sa

from rolegate.model import limits
from rolegate.model.errors import Exhausted, FailedPrecondition, NotFound
from rolegate.store.credentials.secret import digest, new_secret
from rolegate.store.oauth import signed_ids
from rolegate.store.sql.schema import approvals, authorizations, clients, keep_newest, live, now

POOL = 10_000
# At this rate it takes 100 minutes to fill a pool, however many replicas there are.
STORED_PER_WINDOW, WINDOW = 200, timedelta(minutes=2)
TIME_TO_ANSWER = timedelta(minutes=30)
TIME_TO_REPEAT = timedelta(minutes=2)
PUBLIC = "none"
DENIED = "denied"
_USED = "used"  # the answer in a row which only says that a signed id is not open
_SIGNED_CLIENT, _SIGNED_REQUEST = "client_s", "request."  # the start of no random id
_HASH_DIGITS = 32  # of a secret's hash, as a signed id has no room for more


@dataclass(frozen=True, slots=True)
class Client:
    id: str
    name: str
    redirect_uris: list[str]
    auth_method: str
    refreshes: bool
    approved: bool  # whether anyone has an approval for it at present
    secret_hash: str = field(repr=False)
    stored: bool = True

    @classmethod
    def of(cls, row: sa.Row[Any]) -> Self:
        described = row.name, row.redirect_uris, row.auth_method, row.refreshes
        return cls(row.id, *described, row.standing == "approved", row.secret_hash)

    def redirects_to(self, uri: str) -> bool:
        return _without_loopback_port(uri) in map(_without_loopback_port, self.redirect_uris)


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

    def client(self, client_id: str, secret_hash: str = "") -> Client:
        """Returns the client as it is before it is stored."""
        described = self.name, self.redirect_uris, self.auth_method, self.refreshes
        return Client(client_id, *described, False, secret_hash, stored=False)


@dataclass(frozen=True, slots=True)
class ClientClaim:
    """The id and secret that a client presents."""

    id: str
    secret: str = field(repr=False)

    def proves(self, client: Client) -> bool:
        expected, given = client.secret_hash[:_HASH_DIGITS], digest(self.secret)[:_HASH_DIGITS]
        return client.auth_method == PUBLIC or hmac.compare_digest(expected, given)


@dataclass(frozen=True, slots=True, kw_only=True)
class AuthorizationRequest:
    redirect_uri: str
    redirect_uri_omitted: bool
    code_challenge: str
    resource: str
    state: str | None
    scopes: list[str] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Authorization(AuthorizationRequest):
    """A request, and its answer if it has one."""

    expire_time: datetime
    answer: str | None = None
    grant_id: str | None = None


@dataclass(frozen=True, slots=True)
class AuthorizationClaim:
    """Identifies an open request, or one that was answered with the same `repeat_key`."""

    secret: str = field(repr=False)
    repeat_key: str = field(repr=False)

    @property
    def answered_hash(self) -> str:
        """The id under which an answered request is stored, which its secret alone cannot find."""
        return f"{digest(self.secret)}.{digest(self.repeat_key)}"

    @property
    def used_hash(self) -> str:
        """The id of the row which says that a request with a signed id has been answered."""
        return f"{digest(self.secret)}.{_USED}"


def register(connection: sa.Connection, new: Registration) -> tuple[str, Client] | None:
    """Returns the secret and the client, or None if too many have been stored lately.

    A metadata document's client is updated if it exists.
    """
    if new.document_url:
        described = {"name": new.name, "redirect_uris": new.redirect_uris}
        update = clients.update().where(clients.c.id == new.document_url).returning(clients)
        if known := connection.execute(update.values(refreshes=new.refreshes, **described)).first():
            return "", Client.of(known)
    pool = clients.c.standing == "new"
    if _is_full(connection, pool, clients.c.time > now() - WINDOW):
        return None
    keep_newest(connection, clients.c.time, POOL - 1, pool)
    secret = "" if new.auth_method == PUBLIC else new_secret("rgs_")
    client_id = new.document_url or f"client_{secrets.token_hex(16)}"
    return secret, store(connection, new.client(client_id, secret and digest(secret)))


def register_unstored(key: str, new: Registration) -> tuple[str, Client]:
    """Returns the secret and a client whose id is signed. Raises Exhausted if it does not fit."""
    secret = new_secret("rgs_")
    secret_hash = digest(secret)[:_HASH_DIGITS]  # it also makes a public client's id unique
    client_id = signed_ids.sign(key, _SIGNED_CLIENT, [*astuple(new), secret_hash])
    if len(client_id) > limits.NAME:
        raise Exhausted("too many apps are registering; try again, or with fewer redirect URIs")
    return "" if new.auth_method == PUBLIC else secret, new.client(client_id, secret_hash)


def store(connection: sa.Connection, client: Client) -> Client:
    insert = clients.insert().values(
        id=client.id,
        name=client.name,
        redirect_uris=client.redirect_uris,
        auth_method=client.auth_method,
        refreshes=client.refreshes,
        secret_hash=client.secret_hash,
        standing="new",
        time=now(),
    )
    return Client.of(connection.execute(insert.returning(clients)).one())


def find(connection: sa.Connection, client_id: str) -> Client | None:
    if row := connection.execute(sa.select(clients).where(clients.c.id == client_id)).first():
        return Client.of(row)
    if signed := signed_ids.read(connection, _SIGNED_CLIENT, client_id):
        return Registration(*signed[:-1]).client(client_id, signed[-1])
    return None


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
) -> str | None:
    """Returns the request's secret id, or None if too many have been stored lately."""
    approved = get(connection, client_id).approved
    pool, expiry = authorizations.c.client_approved == approved, authorizations.c.expire_time
    recent = authorizations.c.answer.is_(None), expiry > now() + TIME_TO_ANSWER - WINDOW
    if _is_full(connection, pool, *recent):
        return None
    secret = new_secret("")
    waiting = Authorization(expire_time=now() + TIME_TO_ANSWER, **asdict(asked))
    _insert(connection, digest(secret), client_id, waiting, approved=approved)
    return secret


def start_unstored(
    key: str, client_id: str, asked: AuthorizationRequest, document: Registration | None
) -> str:
    """Returns a signed id. It carries the client's `document` too, if that is given."""
    expiry, nonce = int((now() + TIME_TO_ANSWER).timestamp()), secrets.token_urlsafe(16)
    values = [client_id, expiry, document and astuple(document), astuple(asked), nonce]
    return signed_ids.sign(key, _SIGNED_REQUEST, values)


def get_authorization(
    connection: sa.Connection, claim: AuthorizationClaim, answer: str | None = None
) -> tuple[Authorization, Client]:
    """Raises NotFound, also if `answer` is given and the request was answered differently."""
    named = authorizations.c.id_hash.in_([digest(claim.secret), claim.answered_hash])
    row = connection.execute(sa.select(authorizations).where(named, live(authorizations))).first()
    if row and not (answer and row.answer not in (None, answer)):
        values = {each.name: getattr(row, each.name) for each in fields(Authorization)}
        return Authorization(**values), get(connection, row.client_id)
    if row is None and (found := _signed_authorization(connection, claim)):
        return found
    raise NotFound("the authorization is unknown, expired or already answered")


def close_authorization(
    connection: sa.Connection,
    claim: AuthorizationClaim,
    client: Client,
    asked: Authorization,
    answer: str,
    grant_id: str | None = None,
) -> None:
    """Closes the request. Only the same answer with the same `repeat_key` is accepted again."""
    still_open = authorizations.c.id_hash == digest(claim.secret)
    connection.execute(authorizations.delete().where(still_open))
    if claim.secret.startswith(_SIGNED_REQUEST):
        # The row below would not do, since it ends early, and with its grant.
        used, expiry = authorizations.c.answer == _USED, authorizations.c.expire_time
        keep_newest(connection, expiry, POOL - 1, used & ~authorizations.c.client_approved)
        _insert(connection, claim.used_hash, client.id, replace(asked, answer=_USED))
    if claim.repeat_key:
        until = now() + TIME_TO_REPEAT
        answered = replace(asked, answer=answer, grant_id=grant_id, expire_time=until)
        _insert(connection, claim.answered_hash, client.id, answered)


def deny(connection: sa.Connection, claim: AuthorizationClaim) -> None:
    """A denial stores no client, or one person's denials could push other clients out."""
    asked, client = get_authorization(connection, claim, DENIED)
    if client.stored and not asked.answer:
        close_authorization(connection, claim, client, asked, DENIED)


def _signed_authorization(
    connection: sa.Connection, claim: AuthorizationClaim
) -> tuple[Authorization, Client] | None:
    if not (signed := signed_ids.read(connection, _SIGNED_REQUEST, claim.secret)):
        return None
    client_id, expiry, document, values, _ = signed
    names = (each.name for each in fields(AuthorizationRequest))
    expire_time = datetime.fromtimestamp(expiry, UTC)
    asked = Authorization(expire_time=expire_time, **dict(zip(names, values, strict=True)))
    used = sa.exists().where(authorizations.c.id_hash == claim.used_hash)
    if expire_time <= now() or connection.scalar(sa.select(used)):
        return None
    client = find(connection, client_id) or (document and Registration(*document).client(client_id))
    return (asked, client) if client and client.redirects_to(asked.redirect_uri) else None


def _insert(
    connection: sa.Connection,
    id_hash: str,
    client_id: str,
    asked: Authorization,
    *,
    approved: bool = False,
) -> None:
    """Adds a row, and deletes the expired ones of its pool."""
    pool, expiry = authorizations.c.client_approved == approved, authorizations.c.expire_time
    connection.execute(authorizations.delete().where(pool, expiry <= now()))
    row = {"id_hash": id_hash, "client_id": client_id, "client_approved": approved}
    connection.execute(authorizations.insert().values(row | asdict(asked)))


def _is_full(connection: sa.Connection, *recent: sa.ColumnElement[bool]) -> bool:
    count = sa.select(sa.func.count()).where(*recent)
    return connection.execute(count).scalar_one() >= STORED_PER_WINDOW


def _without_loopback_port(uri: str) -> str:
    """Drops the port of an http URI, which is always on loopback.

    A native app listens on whichever port is free (RFC 8252, section 7.3).
    """
    return re.sub(r"^(http://[^/?]+):[0-9]+(?=[/?]|$)", r"\1", uri)
