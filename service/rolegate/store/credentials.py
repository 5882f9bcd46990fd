"""What keys and apps have in common, and how a caller's claim to one is looked up.

Credentials are read from the database for every request. Nothing is cached, so nothing is stale.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from typing import Any, NamedTuple

import sqlalchemy as sa

from rolegate.core.addresses import overlap
from rolegate.core.callers import Caller, Credential, both
from rolegate.store.schema import api_keys, app_tokens, approvals, live

KEY_PREFIX, APP_TOKEN_PREFIX = "rgk_", "rga_"
SECRET = re.compile(r"(rg[a-z]_)[A-Za-z0-9_-]{43}")  # whatever `new_secret` makes


@dataclass(frozen=True, slots=True)
class Reach:
    """How a credential narrows its owner. None does not narrow; an empty set leaves nothing."""

    scopes: frozenset[str] | None = None
    addresses: frozenset[str] | None = None
    expire_time: datetime | None = None

    @classmethod
    def of(cls, row: sa.Row[Any]) -> "Reach":
        return cls(_set(row.scopes), _set(row.addresses), row.expire_time)

    def within(self, other: "Reach") -> "Reach":
        if self.addresses is None or other.addresses is None:
            addresses = both(self.addresses, other.addresses)
        else:
            addresses = overlap(self.addresses, other.addresses)
        expiries = (time for time in (self.expire_time, other.expire_time) if time)
        return Reach(both(self.scopes, other.scopes), addresses, min(expiries, default=None))

    def columns(self) -> dict[str, Any]:
        return {
            "scopes": None if self.scopes is None else sorted(self.scopes),
            "addresses": None if self.addresses is None else sorted(self.addresses),
            "expire_time": self.expire_time,
        }

    def __str__(self) -> str:
        lists = (("scopes", self.scopes), ("addresses", self.addresses))
        parts = [
            f"{what} [{' '.join(sorted(words))}]" for what, words in lists if words is not None
        ]
        if self.expire_time:
            parts.append(f"until {self.expire_time.isoformat(timespec='seconds')}")
        return ", ".join(parts) or "all that the role allows"


def new_secret(prefix: str) -> str:
    return prefix + secrets.token_urlsafe(32)


def digest(secret: str) -> str:
    """A secret has 256 random bits, so a fast hash with no salt is enough."""
    return sha256(secret.encode()).hexdigest()


class Claim(NamedTuple):
    """A caller whose credential has yet to be looked up: a token's digest, or a user and an app."""

    scopes: frozenset[str] | None
    token_hash: str = ""
    resource: str = ""
    user: str = ""
    app: str = ""


def resolve(connection: sa.Connection, claims: Collection[Claim]) -> dict[Claim, Caller]:
    tokens = _tokens(connection, {claim.token_hash for claim in claims if claim.token_hash})
    apps = _approved(connection, {(claim.user, claim.app) for claim in claims if claim.app})
    callers = {}
    for claim in claims:
        if claim.token_hash:
            credential, resource = tokens.get(claim.token_hash, (None, ""))
            if credential is None or resource not in ("", claim.resource):
                callers[claim] = Caller("", fault="invalid_token")
                continue
        elif (credential := apps.get((claim.user, claim.app))) is None:
            callers[claim] = Caller(claim.user, fault="app_not_approved")
            continue
        callers[claim] = Caller.holding(credential, claim.scopes)
    return callers


def _tokens(connection: sa.Connection, hashes: set[str]) -> dict[str, tuple[Credential, str]]:
    found: dict[str, tuple[Credential, str]] = {}
    if hashes:
        for key in _live_rows(connection, api_keys, api_keys.c.token_hash.in_(hashes)):
            credential = Credential(
                key.user_id, "key", key.id, (key.workspace,), _set(key.scopes), _set(key.addresses)
            )
            found[key.token_hash] = credential, ""
    if rest := hashes - found.keys():
        tokens = _live_rows(connection, app_tokens, app_tokens.c.token_hash.in_(rest))
        ids = {token.approval_id for token in tokens}
        rows = _live_rows(connection, approvals, approvals.c.id.in_(ids)) if ids else []
        approved = {row.id: row for row in rows}
        for token in tokens:
            if (approval := approved.get(token.approval_id)) is not None:
                found[token.token_hash] = _app(approval, token), token.resource
    return found


def _approved(
    connection: sa.Connection, pairs: set[tuple[str, str]]
) -> dict[tuple[str, str], Credential]:
    if not pairs:
        return {}
    users, apps = map(set, zip(*pairs, strict=True))
    named = approvals.c.user_id.in_(users) & approvals.c.app.in_(apps)
    return {
        (row.user_id, row.app): _app(row, row) for row in _live_rows(connection, approvals, named)
    }


def _app(approval: sa.Row[Any], issued: sa.Row[Any]) -> Credential:
    """What is approved now ∩ what was approved at issue."""
    reach = Reach.of(approval).within(Reach.of(issued))
    workspaces = tuple(name for name in approval.workspaces if name in issued.workspaces)
    return Credential(
        approval.user_id, "app", approval.app, workspaces, reach.scopes, reach.addresses
    )


def _live_rows(
    connection: sa.Connection, table: sa.Table, where: sa.ColumnElement[bool]
) -> list[sa.Row[Any]]:
    return list(connection.execute(sa.select(table).where(where, live(table))))


def _set(words: Iterable[str] | None) -> frozenset[str] | None:
    return None if words is None else frozenset(words)
