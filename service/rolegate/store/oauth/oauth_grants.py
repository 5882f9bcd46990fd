"""OAuth grants. A grant is the code from one consent, and all the tokens that descend from it.

A refresh token has the form CHAIN.LINK. All of a grant's refresh tokens share the secret CHAIN, so
a spent one is recognized without being stored. Each LINK is derived from the previous token and a
random salt, so a repeated refresh gets the same successor. If it got another, a thief and the real
client could each keep a working token, and the theft would go unnoticed.

Writes must hold the lock on credentials.
"""

import json
import secrets
from abc import abstractmethod
from base64 import urlsafe_b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from hashlib import sha256
from typing import Any, NamedTuple

import sqlalchemy as sa

from rolegate.model.errors import Forbidden, NotFound
from rolegate.model.events import TokensIssued, TokensRevoked
from rolegate.model.restrictions import Restrictions
from rolegate.store.credentials import renames, tables
from rolegate.store.credentials.changes import ApproveApp
from rolegate.store.credentials.renames import Renamed
from rolegate.store.credentials.secret import derived_secret, digest, new_secret
from rolegate.store.credentials.store import CredentialChange, Write
from rolegate.store.oauth import oauth_clients
from rolegate.store.oauth.oauth_clients import Authorization, AuthorizationClaim, ClientClaim
from rolegate.store.people.suspensions import is_suspended_in_all
from rolegate.store.sql.schema import app_tokens, approvals, grants, keep_newest, live, now

CODE_LIFETIME = timedelta(minutes=5)
ACCESS_LIFETIME = timedelta(hours=1)
REFRESH_LIFETIME = timedelta(days=30)
REFRESH_GRACE = timedelta(minutes=2)
GRANTS_PER_APPROVAL = 100
ACCESS_TOKENS_PER_GRANT = 100

OAuthGrant = sa.Row[Any]  # with its approval's user_id and app


@dataclass(frozen=True, slots=True)
class Tokens:
    access_token: str = field(repr=False)
    refresh_token: str = field(repr=False)
    restrictions: Restrictions


@dataclass(frozen=True, slots=True)
class Replay:
    """Says that a spent secret was presented again, and that its grant was therefore ended.

    It is returned instead of raised, since an exception would roll back the ending.
    """

    user: str
    app: str


class _Access(NamedTuple):
    workspaces: Sequence[str]
    sole_workspace: str | None
    restrictions: Restrictions


class CodeBinding(NamedTuple):
    code_challenge: str
    redirect_uri: str
    redirect_uri_omitted: bool


@dataclass(frozen=True, kw_only=True)
class Exchange(CredentialChange[Tokens | Replay]):
    """Spends a code or a refresh token, in return for new tokens."""

    client: ClientClaim
    resource: str
    or_below: bool = False

    def has_scopes(self) -> bool:
        return True

    def check(self, connection: sa.Connection) -> OAuthGrant:
        """Returns the grant, or raises if it cannot be used. It writes nothing."""
        oauth_clients.authenticate(connection, self.client)
        grant = self._grant(connection)
        below = self.or_below and grant.resource.startswith(f"{self.resource}/")
        if grant.resource != self.resource and not below:
            raise NotFound("the grant is for another resource")
        if is_suspended_in_all(connection, grant.user_id, grant.workspaces):
            # The statuses of the other errors tell a client to discard its tokens.
            raise Forbidden("this user's access is suspended", "SUSPENDED")
        return grant

    @abstractmethod
    def is_replay(self, grant: OAuthGrant) -> bool:
        """Returns whether the secret is spent, so that presenting it ends the grant."""

    @abstractmethod
    def _grant(self, connection: sa.Connection) -> OAuthGrant: ...

    def _renamed_grant(self, connection: sa.Connection, renamed: Renamed) -> OAuthGrant:
        """Updates renamed permissions in the grant and its approval, and returns the grant."""
        grant = self.check(connection)
        renames.rewrite_app(connection, renamed, grant.user_id, grant.app)
        if renamed.keys().isdisjoint(grant.scopes or ()):
            return grant
        return _find(connection, grant.app, grants.c.id == grant.id) or grant


@dataclass(frozen=True, kw_only=True)
class CodeExchange(Exchange):
    code: str = field(repr=False)
    verifier: str = field(repr=False)
    redirect_uri: str

    def _grant(self, connection: sa.Connection) -> OAuthGrant:
        grant = of_code(connection, self.client.id, self.code)
        challenge = urlsafe_b64encode(sha256(self.verifier.encode()).digest()).rstrip(b"=")
        if challenge.decode() != grant.code_challenge:
            raise NotFound("code_verifier does not match the challenge")
        omitted = grant.redirect_uri_omitted and not self.redirect_uri
        if not omitted and self.redirect_uri != grant.redirect_uri:
            raise NotFound("redirect_uri is not the one to which the code was sent")
        return grant

    def is_replay(self, grant: OAuthGrant) -> bool:
        return bool(grant.code_spent)

    def apply(self, write: Write) -> Tokens | Replay:
        connection, renamed = write.connection, write.renamed()
        grant = self._renamed_grant(connection, renamed)
        if self.is_replay(grant):
            return _replayed(write, grant, "its code was used twice")
        refreshes = oauth_clients.get(connection, self.client.id).refreshes
        added = (TokensIssued(w, Restrictions.of(grant), grant.app, True) for w in grant.workspaces)
        write.record(grant.user_id, added=added)
        refresh_token = new_secret(f"{new_secret('rgr_')}.") if refreshes else ""
        _advance(connection, grant, refresh_token, None)
        return _issue(connection, grant, refresh_token, None)


@dataclass(frozen=True, kw_only=True)
class RefreshExchange(Exchange):
    token: str = field(repr=False)
    scopes: frozenset[str] | None

    def _grant(self, connection: sa.Connection) -> OAuthGrant:
        grant = _find(connection, self.client.id, grants.c.chain_hash == digest(_chain(self.token)))
        if grant is None:
            raise NotFound("the refresh token is unknown, expired or revoked")
        return grant

    def is_replay(self, grant: OAuthGrant) -> bool:
        if digest(self.token) == grant.refresh_hash:
            return False
        # An app's windows share a token and refresh it at once, and answers get lost.
        successor = self._successor(grant.refresh_salt or "")
        return bool(
            digest(successor) != grant.refresh_hash or now() > grant.use_time + REFRESH_GRACE
        )

    def apply(self, write: Write) -> Tokens | Replay:
        connection, renamed = write.connection, write.renamed()
        grant = self._renamed_grant(connection, renamed)
        if self.is_replay(grant):
            return _replayed(write, grant, "a refresh token was used twice")
        if digest(self.token) == grant.refresh_hash:
            salt = secrets.token_hex(32)
            successor = self._successor(salt)
            _advance(connection, grant, successor, salt)
        else:
            successor = self._successor(grant.refresh_salt or "")
        # No history: nothing that the app may do has changed, and it happens every hour.
        asked = renames.up_to_date(Restrictions(self.scopes), renamed)
        return _issue(connection, grant, successor, asked.scopes)

    def _successor(self, salt: str) -> str:
        return derived_secret(f"{_chain(self.token)}.", self.token, salt)


@dataclass(frozen=True)
class Consent(CredentialChange[str]):
    """Records a person's approval of an authorization request, and returns the code."""

    authorization: AuthorizationClaim
    user: str
    workspaces: Sequence[str]
    scopes: frozenset[str] | None
    keep_other_resources: bool = False

    needs_rules = True

    def has_scopes(self) -> bool:
        return True

    def apply(self, write: Write) -> str:
        connection, user, scopes = write.connection, self.user, self.scopes
        write.require_member(user, *self.workspaces)
        chosen = user, list(self.workspaces), None if scopes is None else sorted(scopes)
        answer = digest(json.dumps(chosen))
        asked, client = oauth_clients.get_authorization(connection, self.authorization, answer)
        if asked.answer:
            # A repeat approves nothing, so it cannot undo a narrowing. It gets a code of its own,
            # since the app may have spent the first, and spending that again would end its tokens.
            first = _find(connection, client.id, grants.c.id == asked.grant_id)
            if first is None:
                raise NotFound("what was approved has ended")
            access = _Access(first.workspaces, first.sole_workspace, Restrictions.of(first))
            return _start(connection, asked, first.approval_id, access)[1]

        if not client.stored:
            oauth_clients.store(connection, client)
        renamed = write.renamed()
        renames.rewrite_app(connection, renamed, user, client.id)
        ceiling = Restrictions(None if asked.scopes is None else frozenset(asked.scopes))
        limits = renames.up_to_date(Restrictions(scopes), renamed)
        limits = limits.within(renames.up_to_date(ceiling, renamed))
        workspaces, approved = self.workspaces, limits
        if self.keep_other_resources:
            workspaces, approved = self._with_other_grants(write, client.id, asked.resource, limits)
        lifted = ["scopes"]  # consent does not ask about addresses or expiry
        approval = ApproveApp(
            user, client.id, approved, client.name, workspaces, lifted, asked.redirect_uri
        ).approve(write)
        sole = self.workspaces[0] if len(self.workspaces) == 1 else None
        limits = replace(Restrictions.of(approval), scopes=limits.scopes)
        access = _Access(list(self.workspaces), sole, limits)
        grant_id, code = _start(connection, asked, approval.id, access)
        oauth_clients.close_authorization(
            connection, self.authorization, client, asked, answer, grant_id
        )
        return code

    def _with_other_grants(
        self, write: Write, app: str, resource: str, limits: Restrictions
    ) -> tuple[list[str], Restrictions]:
        """Returns the workspaces and scopes that cover this answer and other resources' grants.

        The approval then cannot narrow this resource's grants, so it ends those that allow more.
        """
        workspaces, scopes = list(self.workspaces), limits.scopes
        own = _usable(app).add_columns(approvals.c.holds).where(approvals.c.user_id == self.user)
        for grant in write.connection.execute(own).all():
            given = Restrictions.of(grant)
            if grant.resource == resource:
                if given.within(limits) != given or not {*grant.workspaces} <= {*self.workspaces}:
                    _end(write, grant, "its owner approved less")
            elif kept := [name for name in grant.workspaces if name not in (grant.holds or ())]:
                workspaces += kept
                scopes = None if scopes is None or given.scopes is None else scopes | given.scopes
        return list(dict.fromkeys(workspaces)), Restrictions(scopes)


@dataclass(frozen=True)
class RevokeToken(CredentialChange[bool]):
    """Ends the token's grant. A token from IssueAppToken has no grant, and ends alone."""

    client_id: str
    token: str = field(repr=False)

    def apply(self, write: Write) -> bool:
        grant, access = _named_by(write.connection, self.client_id, self.token)
        if grant:
            return _end(write, grant, "the app gave them up")
        if access:
            this = app_tokens.c.token_hash == digest(self.token)
            tables.remember_tokens(write.connection, access.user_id, this)
            write.connection.execute(app_tokens.delete().where(this))
            why = "the app gave it up"
            removed = (TokensRevoked(w, self.client_id, False, why) for w in access.workspaces)
            write.record(access.user_id, removed=removed)
        return access is not None


def of_code(connection: sa.Connection, client_id: str, code: str) -> OAuthGrant:
    if (grant := _find(connection, client_id, grants.c.code_hash == digest(code))) is None:
        raise NotFound("the code is unknown, expired or revoked")
    return grant


def knows_token(connection: sa.Connection, client: ClientClaim, token: str) -> bool:
    oauth_clients.authenticate(connection, client)
    return any(_named_by(connection, client.id, token))


def _named_by(
    connection: sa.Connection, client_id: str, token: str
) -> tuple[OAuthGrant | None, sa.Row[Any] | None]:
    """Returns the grant of an access or refresh token, and an access token's own row."""
    query = sa.select(app_tokens, approvals.c.user_id).join_from(app_tokens, approvals)
    own = app_tokens.c.token_hash == digest(token), approvals.c.app == client_id
    access = connection.execute(query.where(*own)).first()
    chained = grants.c.chain_hash == digest(_chain(token))
    grant = _find(connection, client_id, grants.c.id == access.grant_id if access else chained)
    return grant, access


def _end(write: Write, grant: OAuthGrant, why: str) -> bool:
    """Deletes a grant. The foreign key deletes its access tokens."""
    connection = write.connection
    tables.remember_tokens(connection, grant.user_id, app_tokens.c.grant_id == grant.id)
    if not connection.execute(grants.delete().where(grants.c.id == grant.id)).rowcount:
        return False
    removed = (TokensRevoked(name, grant.app, True, why) for name in grant.workspaces)
    write.record(grant.user_id, removed=removed)
    return True


def _replayed(write: Write, grant: OAuthGrant, why: str) -> Replay:
    """Ends the grant, since one of the secret's two holders is a thief and we cannot tell which."""
    _end(write, grant, why)
    return Replay(grant.user_id, grant.app)


def _start(
    connection: sa.Connection, asked: Authorization, approval_id: str, access: _Access
) -> tuple[str, str]:
    """Creates a grant, and returns its id and code."""
    connection.execute(grants.delete().where(grants.c.use_by <= now()))
    own = grants.c.approval_id == approval_id
    keep_newest(connection, grants.c.use_time, GRANTS_PER_APPROVAL - 1, own)
    grant_id, code = secrets.token_hex(16), new_secret("rgc_")
    insert = grants.insert().values(
        id=grant_id,
        approval_id=approval_id,
        code_hash=digest(code),
        code_spent=False,
        code_challenge=asked.code_challenge,
        redirect_uri=asked.redirect_uri,
        redirect_uri_omitted=asked.redirect_uri_omitted,
        resource=asked.resource,
        use_time=now(),
        use_by=now() + CODE_LIFETIME,
        workspaces=access.workspaces,
        sole_workspace=access.sole_workspace,
        **access.restrictions.columns(),
    )
    connection.execute(insert)
    return grant_id, code


def _advance(
    connection: sa.Connection, grant: OAuthGrant, refresh_token: str, salt: str | None
) -> None:
    """Spends the grant's code or refresh token, and makes `refresh_token`, if any, the next one."""
    time = now()
    update = grants.update().values(
        code_spent=True,
        chain_hash=digest(_chain(refresh_token)) if refresh_token else None,
        refresh_hash=digest(refresh_token) if refresh_token else None,
        refresh_salt=salt,
        use_time=time,
        use_by=time + (REFRESH_LIFETIME if refresh_token else ACCESS_LIFETIME),
    )
    connection.execute(update.where(grants.c.id == grant.id))
    # The access tokens of the previous exchange stay, for calls that are still in flight.
    older = app_tokens.c.grant_id == grant.id, app_tokens.c.create_time < grant.use_time
    connection.execute(app_tokens.delete().where(*older))


def _issue(
    connection: sa.Connection, grant: OAuthGrant, refresh_token: str, scopes: frozenset[str] | None
) -> Tokens:
    own = app_tokens.c.grant_id == grant.id
    keep_newest(connection, app_tokens.c.create_time, ACCESS_TOKENS_PER_GRANT - 1, own)
    asked = Restrictions(scopes, None, now() + ACCESS_LIFETIME)
    limits = Restrictions.of(grant).within(asked)
    token = tables.add_token(connection, grant.approval_id, grant, limits, grant.resource, grant.id)
    return Tokens(token, refresh_token, limits)


def _find(
    connection: sa.Connection, client_id: str, which: sa.ColumnElement[bool]
) -> OAuthGrant | None:
    return connection.execute(_usable(client_id).where(which)).first()


def _usable(client_id: str) -> sa.Select[Any]:
    query = sa.select(grants, approvals.c.user_id, approvals.c.app).join_from(grants, approvals)
    usable = live(approvals), live(grants), grants.c.use_by > now()
    return query.where(approvals.c.app == client_id, *usable)


def _chain(refresh_token: str) -> str:
    return refresh_token.partition(".")[0]
