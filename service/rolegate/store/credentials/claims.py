"""Looks up the keys and apps that callers claim. Each call asks the database, so none is stale."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

from rolegate.model.callers import Caller, Claim, Credential
from rolegate.store.coalescer import Coalescer
from rolegate.store.credentials.restrictions import Restrictions
from rolegate.store.credentials.workspaces import default_of, default_of_approval
from rolegate.store.sql.database import Database
from rolegate.store.sql.direct import connect_directly
from rolegate.store.sql.probe import State, state_of
from rolegate.store.sql.schema import now

_PATIENCE = 30.0  # each request stops waiting by its own deadline
_KEPT = 2048  # rows

# $1 is the time. {first} and {second} compare with one value, or with a list that is sent as JSON.
# The last column is when the row stops being live.
_KEYS = """
    SELECT token_hash, user_id, id, workspace, scopes, addresses, expire_time FROM rolegate_api_key
    WHERE token_hash {first} AND (expire_time IS NULL OR expire_time > $1)"""
_APPROVALS = """
    SELECT user_id, app, workspaces, scopes, addresses, default_workspace, expire_time
    FROM rolegate_approval
    WHERE user_id {first} AND app {second} AND (expire_time IS NULL OR expire_time > $1)"""
_TOKENS = """
    SELECT t.token_hash, t.resource, t.workspaces, t.scopes, t.addresses,
        coalesce(t.default_workspace,
            (SELECT g.default_workspace FROM rolegate_oauth_grant g WHERE g.id = t.grant_id)),
        a.user_id, a.app, a.workspaces, a.scopes, a.addresses, a.default_workspace,
        CASE WHEN t.expire_time IS NULL OR a.expire_time < t.expire_time
            THEN a.expire_time ELSE t.expire_time END
    FROM rolegate_app_token t JOIN rolegate_approval a ON a.id = t.approval_id
    WHERE t.token_hash {first}
        AND (t.expire_time IS NULL OR t.expire_time > $1)
        AND (a.expire_time IS NULL OR a.expire_time > $1)"""
_AMONG_IN_SQLITE = "IN (SELECT value FROM json_each({}))"
_AMONG_IN_POSTGRESQL = "= ANY (ARRAY(SELECT json_array_elements_text({})))"
# Each is part of the query, since a pooler or a failover can send the next one to another server.
_ON_PRIMARY = "{} AND (SELECT rolegate_require_primary())"
_WITH_STATE = "SELECT * FROM ({}) found RIGHT JOIN rolegate_state() state ON true"

_Row = tuple[Any, ...]
_Name = str | tuple[str, str]  # of a row: a secret's digest, or a user and an app
_RESOURCE, _ENDS = 1, -1  # columns: of a token's row, and of every row
_BY_DIGEST, _BY_USER_AND_APP = itemgetter(0), itemgetter(0, 1)


class Live(NamedTuple):
    rows: Mapping[_Name, _Row]  # for each of the claims that is live, among others
    state: State | None = None  # of the rules, read no earlier than these rows

    def caller(self, claim: Claim) -> Caller | None:
        row = self.rows.get(_name(claim))
        if row is None or (claim.token_hash and row[_RESOURCE] not in ("", claim.resource)):
            return None
        read = _key if claim.key_hash else _token if claim.token_hash else _app
        return Caller.holding(read(row), claim.scopes)


class Claims:
    """Requests that wait together share a reading, which starts after each of them has asked.

    If PostgreSQL `holds_rules`, their state comes with the reading, which saves a round trip.
    """

    def __init__(self, database: Database, holds_rules: bool) -> None:
        self._direct = connect_directly(database, _PATIENCE)
        self._is_sqlite = database.is_sqlite
        self._form = "{}" if database.is_sqlite else _WITH_STATE if holds_rules else _ON_PRIMARY
        self._wanted: dict[object, Collection[Claim]] = {}
        self._reading = Coalescer(self._read)
        self._kept: tuple[object, dict[_Name, _Row]] = None, {}

    def at_once(self, claims: Collection[Claim]) -> Live | None:
        """None if `resolve` would have to wait. Any thread may call this.

        SQLite's data version changes with every commit, by any process. Until it does, reading a
        row again would give the same row.
        """
        if not self._is_sqlite or not (version := self._direct.at_once("PRAGMA data_version")):
            return None
        kept_at, kept = self._kept
        if kept_at != version or len(kept) > _KEPT:
            self._kept = version, (kept := {})
        rows, unread, moment = {}, [], ""
        for claim in claims:
            row = kept.get(name := _name(claim))
            if row and (row[_ENDS] is None or row[_ENDS] > (moment := moment or _moment())):
                rows[name] = row
            else:
                unread.append(claim)
        if unread:
            for name_of, query, values in _queries(unread, True):
                if (found := self._direct.at_once(query, *values)) is None:
                    return None
                rows.update(_named(name_of, found))
            kept.update(rows)
        return Live(rows)

    async def resolve(self, claims: Collection[Claim]) -> Live:
        """Raises Outage."""
        self._wanted[request := object()] = claims
        try:
            return await self._reading()
        finally:
            self._wanted.pop(request, None)

    def close(self) -> None:
        self._direct.close()

    async def _read(self) -> Live:
        claims = set[Claim]().union(*self._wanted.values())
        self._wanted = {}
        rows: dict[_Name, _Row] = {}
        state = None
        for name_of, query, values in _queries(claims, self._is_sqlite):
            found = await self._direct.ask(self._form.format(query), *values)
            if self._form is _WITH_STATE:  # if nothing is found, one row has the state and nulls
                state = state_of([found[0][-len(State._fields) :]])  # raises unless on the primary
                found = [row[: -len(state)] for row in found]
            rows.update(_named(name_of, found))
        return Live(rows, state)


def resolve_in(connection: sa.Connection, claim: Claim) -> Caller | None:
    """As one transaction sees it. None if the claim is not live."""
    for name_of, query, values in _queries([claim], connection.dialect.name == "sqlite"):
        named = {f"p{number}": value for number, value in enumerate(values, 1)}
        found = connection.execute(sa.text(query.replace("$", ":p")), named)
        # psycopg has parsed the columns of JSON.
        rows = [tuple(json.dumps(c) if isinstance(c, list) else c for c in row) for row in found]
        return Live(_named(name_of, rows)).caller(claim)
    return None


def _name(claim: Claim) -> _Name:
    """A key's digest is never a token's, since the secret's prefix tells which it is."""
    return claim.key_hash or claim.token_hash or (claim.user, claim.app)


def _named(name_of: Callable[[_Row], _Name], rows: Iterable[_Row]) -> dict[_Name, _Row]:
    return {name_of(row): row for row in rows}


def _moment() -> str:
    return now().isoformat(" ", "microseconds")  # SQLite compares it as text


def _queries(
    claims: Collection[Claim], is_sqlite: bool
) -> Iterator[tuple[Callable[[_Row], _Name], str, list[str]]]:
    """For each table in which some of the claims are: what names a row, a query and its values."""

    def asking(query: str, *lists: list[str]) -> tuple[str, list[str]]:
        several = len(lists[0]) > 1
        values = map(json.dumps, lists) if several else (only for (only,) in lists)
        return _text(query, several, is_sqlite), [_moment(), *values]

    if keys := [claim.key_hash for claim in claims if claim.key_hash]:
        yield _BY_DIGEST, *asking(_KEYS, keys)
    if tokens := [claim.token_hash for claim in claims if claim.token_hash]:
        yield _BY_DIGEST, *asking(_TOKENS, tokens)
    if apps := [claim for claim in claims if claim.app]:
        yield _BY_USER_AND_APP, *asking(_APPROVALS, [c.user for c in apps], [c.app for c in apps])


@cache
def _text(query: str, several: bool, is_sqlite: bool) -> str:
    among = (_AMONG_IN_SQLITE if is_sqlite else _AMONG_IN_POSTGRESQL) if several else "= {}"
    return query.format(first=among.format("$2"), second=among.format("$3"))


@lru_cache(_KEPT)
def _key(row: _Row) -> Credential:
    _, user, key_id, workspace, scopes, addresses, _ = row
    return Credential(user, "key", key_id, (workspace,), _set(scopes), _set(addresses), workspace)


@lru_cache(_KEPT)
def _token(row: _Row) -> Credential:
    _, _, workspaces, scopes, addresses, default, *approval, _ = row
    inherited = approval[-1]  # its default workspace, as it is stored
    return _within(_approval(*approval), workspaces, scopes, addresses, default, inherited)


@lru_cache(_KEPT)
def _app(row: _Row) -> Credential:
    return _approval(*row[:-1])


def _approval(
    user: str,
    app: str,
    workspaces: str,
    scopes: str | None,
    addresses: str | None,
    default: str | None,
) -> Credential:
    held = tuple(json.loads(workspaces))
    default = default_of_approval(default, held)
    return Credential(user, "app", app, held, _set(scopes), _set(addresses), default)


def _within(
    approved: Credential,
    workspaces: str,
    scopes: str | None,
    addresses: str | None,
    default: str | None,
    inherited: str | None,
) -> Credential:
    """What is approved now ∩ what a token was issued for."""
    restrictions = Restrictions(approved.scopes, approved.addresses).within(
        Restrictions(_set(scopes), _set(addresses))
    )
    issued = json.loads(workspaces)
    kept = tuple(name for name in approved.workspaces if name in issued)
    default = default_of(default, issued, inherited, approved.workspaces)
    return Credential(
        approved.user,
        "app",
        approved.id,
        kept,
        restrictions.scopes,
        restrictions.addresses,
        default,
    )


def _set(stored: str | None) -> frozenset[str] | None:
    return None if stored is None else frozenset(json.loads(stored))
