"""Looks up the keys and apps that callers claim. Each call asks the database, so none is stale."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

from rolegate.model.callers import Caller, Claim, Credential
from rolegate.model.restrictions import Restrictions
from rolegate.store.concurrency import Coalescer
from rolegate.store.membership.tracker import MembershipTracker
from rolegate.store.sql import locks
from rolegate.store.sql.database import Database
from rolegate.store.sql.direct import STATE_QUERIES, State, connect_directly, state_of
from rolegate.store.sql.features import REQUIRE_USABLE, UNKNOWN, UnknownFeature
from rolegate.store.sql.schema import now

_TIMEOUT = 30.0  # seconds; each request also stops waiting at its own deadline
_CACHED_ROWS = 2048

# $1 is the time. {first} and {second} compare with one value, or with a list that is sent as JSON.
# The last three columns are the owner, a mark, and the time at which the row expires. The mark is
# set if the rules have changed in a way that may call for a hold which has not been placed yet.
_MARK = """c.user_id, (SELECT 1 FROM rolegate_undo u
    WHERE u.user_id IN (c.user_id, '') AND (u.workspace = '*' OR u.workspace {}) LIMIT 1)"""
_KEY_MARK, _APP_MARK = _MARK.format("= c.workspace"), _MARK.format("{approved}")
_KEYS = f"""
    SELECT token_hash, id, workspace, scopes, addresses, holds, {_KEY_MARK}, expire_time
    FROM rolegate_api_key c
    WHERE token_hash {{first}} AND (expire_time IS NULL OR expire_time > $1)"""  # noqa: S608
_APPROVED = "c.app, c.workspaces, c.scopes, c.addresses, c.sole_workspace, c.holds"
_APPROVALS = f"""
    SELECT {_APPROVED}, {_APP_MARK}, expire_time FROM rolegate_approval c
    WHERE user_id {{first}} AND app {{second}}
        AND (expire_time IS NULL OR expire_time > $1)"""  # noqa: S608
_TOKENS = f"""
    SELECT t.token_hash, t.resource, t.workspaces, t.scopes, t.addresses, t.sole_workspace,
        {_APPROVED}, {_APP_MARK},
        CASE WHEN t.expire_time IS NULL OR c.expire_time < t.expire_time
            THEN c.expire_time ELSE t.expire_time END
    FROM rolegate_app_token t JOIN rolegate_approval c ON c.id = t.approval_id
    WHERE t.token_hash {{first}}
        AND (t.expire_time IS NULL OR t.expire_time > $1)
        AND (c.expire_time IS NULL OR c.expire_time > $1)"""  # noqa: S608
# Finds expired and revoked secrets. A row has either a key's workspace or a list of workspaces.
_DEAD = """
    SELECT token_hash, user_id, 'key', id, workspace, NULL FROM rolegate_api_key
    WHERE token_hash {first}
    UNION ALL SELECT t.token_hash, c.user_id, 'app', c.app, NULL, CAST(t.workspaces AS text)
    FROM rolegate_app_token t JOIN rolegate_approval c ON c.id = t.approval_id
    WHERE t.token_hash {first}
    UNION ALL SELECT token_hash, user_id, kind, id, NULL, CAST(workspaces AS text)
    FROM rolegate_ended_secret WHERE token_hash {first} AND expire_time > $1"""
_AMONG_IN_SQLITE = "IN (SELECT value FROM json_each({}))"
_AMONG_IN_POSTGRESQL = "= ANY (ARRAY(SELECT json_array_elements_text({})))"
# On PostgreSQL, the look-up itself checks that the database is usable, since a pooler or a failover
# could send a second query to another server.
_IF_USABLE = f"{{}} AND (SELECT {REQUIRE_USABLE})"
_WITH_STATE = f"SELECT * FROM ({{}}) found RIGHT JOIN ({STATE_QUERIES['postgresql']}) state ON true"  # noqa: S608
_SQLITE_STATE = f"SELECT data_version, {UNKNOWN['sqlite']} FROM pragma_data_version"  # noqa: S608

_Row = tuple[Any, ...]
_Name = str | tuple[str, str]  # of a row: a secret's digest, or a user and an app
_RESOURCE = 1  # a column of a token's row
_OWNER, _MARKED, _ENDS = -3, -2, -1  # columns of every live row
_BY_DIGEST, _BY_USER_AND_APP = itemgetter(0), itemgetter(_OWNER, 0)


class Live(NamedTuple):
    """The result of looking up some claims."""

    rows: Mapping[_Name, _Row]  # for the live claims, and perhaps for other requests' too
    state: object = None  # of the rules, as they were probed for these rows
    dead: Mapping[_Name, _Row] = {}  # for the secrets that have expired or been revoked

    def caller(self, claim: Claim) -> Caller | None:
        """Returns the claim's caller. If it is not live, that is None or a rejected caller."""
        if (row := self.rows.get(name := _name(claim))) is None:
            return Caller.claiming(claim, _dead(self.dead[name])) if name in self.dead else None
        if claim.token_hash and row[_RESOURCE] not in ("", claim.resource):
            return None
        read = _key if claim.key_hash else _token if claim.token_hash else _app
        caller, found = _holder(read, row)
        # A held app stays known, since an OAuth client throws away the tokens that get a 401.
        if found.held and claim.key_hash:
            return Caller.claiming(claim, found)
        return caller if claim.scopes is None else Caller.holding(found, claim.scopes)


class CredentialLookup:
    """Looks up claims. Concurrent requests share one query, which starts after they all arrived.

    If PostgreSQL also `holds_rules`, the query returns their state too, which saves a round trip.
    """

    def __init__(self, database: Database, holds_rules: bool, tracker: MembershipTracker) -> None:
        self._tracker, self._holds_rules = tracker, holds_rules
        self._direct = connect_directly(database, _TIMEOUT)
        self._is_sqlite = database.is_sqlite
        self._form = "{}" if database.is_sqlite else _WITH_STATE if holds_rules else _IF_USABLE
        self._wanted: dict[object, Collection[Claim]] = {}
        self._reading = Coalescer(self._read)
        self._kept: tuple[object, dict[_Name, _Row]] = (), {}

    def at_once(self, claims: Collection[Claim]) -> Live | None:
        """Looks up the claims without waiting, or returns None. Any thread may call this.

        Rows are cached until SQLite's data version changes, which any process's commit causes.
        """
        if not self._is_sqlite or (probed := self._tracker.probe()) is None:
            return None
        state = self._direct.at_once(_SQLITE_STATE)
        kept_at, kept = self._kept
        if state != kept_at:
            if not state or state[0][1]:  # it is busy, or has an unknown feature
                return None
            self._kept = state, (kept := {})
        unread = []
        for claim in claims:
            row = kept.get(_name(claim))
            if row is None or (row[_ENDS] and row[_ENDS] <= _moment()):
                unread.append(claim)
        if not unread:
            return Live(kept, probed)

        rows = {name: kept[name] for name in map(_name, set(claims).difference(unread))}
        for name_of, query, values in _queries(unread, True):
            if (found := self._direct.at_once(query, *values)) is None:
                return None
            rows.update(_named(name_of, found))
        if self._holds_rules and any(row[_MARKED] for row in rows.values()):
            return None  # `resolve` places the hold, so no marked row may be kept
        if len(kept) > _CACHED_ROWS:  # it is replaced, since other threads may be using its rows
            self._kept = state, (kept := {})
        kept.update(rows)
        dead_query = _dead_query(unread, rows, True)
        dead = dead_query and self._direct.at_once(dead_query[0], *dead_query[1])
        return Live(rows, probed, _named(_BY_DIGEST, dead or ()))

    async def resolve(self, claims: Collection[Claim]) -> Live:
        """Looks up the claims, after placing any holds that are due. Raises Outage."""
        if self._tracker.probe() is None:
            await self._tracker.catch_up_for(())
        live = await self._shared_reading(claims)
        rows = filter(None, (live.rows.get(_name(claim)) for claim in claims))
        marked = {row[_OWNER] for row in rows if row[_MARKED]}
        if marked and self._holds_rules:
            await self._tracker.catch_up_for(marked)
            return await self._shared_reading(claims)
        return live

    def close(self) -> None:
        self._direct.close()

    async def _shared_reading(self, claims: Collection[Claim]) -> Live:
        self._wanted[request := object()] = claims
        try:
            return await self._reading()
        finally:
            self._wanted.pop(request, None)

    async def _read(self) -> Live:
        claims = set[Claim]().union(*self._wanted.values())
        self._wanted = {}
        rows: dict[_Name, _Row] = {}
        state = None
        if self._is_sqlite and (feature := (await self._direct.ask(_SQLITE_STATE))[0][1]):
            raise UnknownFeature(feature)
        for name_of, query, values in _queries(claims, self._is_sqlite):
            found = await self._direct.ask(self._form.format(query), *values)
            if self._form is _WITH_STATE:  # if nothing is found, one row has the state and nulls
                state = state_of([found[0][-len(State._fields) :]])
                found = [row[: -len(state)] for row in found]
            rows.update(_named(name_of, found))
        dead_query = _dead_query(claims, rows, self._is_sqlite)
        dead = await self._direct.ask(dead_query[0], *dead_query[1]) if dead_query else ()
        return Live(rows, state, _named(_BY_DIGEST, dead))


def current(connection: sa.Connection, caller: Caller) -> Caller:
    """Looks up the caller's key or app, and locks out revocations and suspensions meanwhile."""
    locks.take(connection, locks.Lock.CREDENTIALS)
    return look_up(connection, caller)


def look_up(connection: sa.Connection, caller: Caller) -> Caller:
    """Returns the caller with their key or app as the transaction sees it."""
    if (claim := caller.claim) is None:
        return caller
    for name_of, query, values in _queries([claim], connection.dialect.name == "sqlite"):
        named = {f"p{number}": value for number, value in enumerate(values, 1)}
        found = connection.execute(sa.text(query.replace("$", ":p")), named)
        # psycopg has parsed the columns of JSON.
        rows = [tuple(json.dumps(c) if isinstance(c, list | dict) else c for c in r) for r in found]
        return Live(_named(name_of, rows)).caller(claim) or caller
    return caller


def _name(claim: Claim) -> _Name:
    """Returns the name of the claim's row. Keys and tokens differ in prefix, so none collide."""
    return claim.key_hash or claim.token_hash or (claim.user, claim.app)


def _named(name_of: Callable[[_Row], _Name], rows: Iterable[_Row]) -> dict[_Name, _Row]:
    return {name_of(row): row for row in rows}


def _moment() -> str:
    return now().isoformat(" ", "microseconds")  # SQLite compares it as text


def _queries(
    claims: Collection[Claim], is_sqlite: bool
) -> Iterator[tuple[Callable[[_Row], _Name], str, list[str]]]:
    """Yields, for each table to search, a function that names a row, a query and its values."""
    bound = partial(_bound_query, is_sqlite)
    if keys := [claim.key_hash for claim in claims if claim.key_hash]:
        yield _BY_DIGEST, *bound(_KEYS, keys)
    if tokens := [claim.token_hash for claim in claims if claim.token_hash]:
        yield _BY_DIGEST, *bound(_TOKENS, tokens)
    if apps := [claim for claim in claims if claim.app]:
        yield _BY_USER_AND_APP, *bound(_APPROVALS, [c.user for c in apps], [c.app for c in apps])


def _dead_query(
    claims: Collection[Claim], live: Mapping[_Name, _Row], is_sqlite: bool
) -> tuple[str, list[str]] | None:
    missing = [name for name in map(_name, claims) if name not in live and isinstance(name, str)]
    return _bound_query(is_sqlite, _DEAD, missing) if missing else None


def _bound_query(is_sqlite: bool, query: str, *lists: list[str]) -> tuple[str, list[str]]:
    several = len(lists[0]) > 1
    values = map(json.dumps, lists) if several else (only for (only,) in lists)
    return _text(query, several, is_sqlite), [_moment(), *values]


@cache
def _text(query: str, several: bool, is_sqlite: bool) -> str:
    listed = _AMONG_IN_SQLITE if is_sqlite else _AMONG_IN_POSTGRESQL
    among, approved = listed if several else "= {}", listed.format("c.workspaces")
    return query.format(first=among.format("$2"), second=among.format("$3"), approved=approved)


@lru_cache(_CACHED_ROWS)
def _holder(read: Callable[[_Row], Credential], row: _Row) -> tuple[Caller, Credential]:
    """Returns a row's credential with its caller, whom checks share and must not change."""
    return Caller.holding(found := read(row)), found


def _key(row: _Row) -> Credential:
    _, key_id, workspace, scopes, addresses, holds, user, *_ = row
    reach = (workspace,)
    if holds:
        return Credential(user, "key", key_id, reach, frozenset(), frozenset(), held=reach)
    return Credential(user, "key", key_id, reach, _set(scopes), _set(addresses), workspace)


def _app(row: _Row) -> Credential:
    app, workspaces, scopes, addresses, sole, holds, user, *_ = row
    approved, on_hold = json.loads(workspaces), json.loads(holds or "{}")
    return Credential(
        user,
        "app",
        app,
        tuple(name for name in approved if name not in on_hold),
        _set(scopes),
        _set(addresses),
        sole if approved == [sole] else "",
        tuple(name for name in approved if name in on_hold),
    )


def _token(row: _Row) -> Credential:
    """Returns the access that the token was issued with, as far as its approval still allows it."""
    (_, _, workspaces, scopes, addresses, sole), approved = row[:6], _app(row[6:])
    restrictions = Restrictions(approved.scopes, approved.addresses).within(
        Restrictions(_set(scopes), _set(addresses))
    )
    issued = json.loads(workspaces)
    return Credential(
        approved.user,
        "app",
        approved.id,
        tuple(name for name in approved.workspaces if name in issued),
        restrictions.scopes,
        restrictions.addresses,
        sole if sole == approved.default_workspace else "",
        tuple(name for name in approved.held if name in issued),
    )


def _dead(row: _Row) -> Credential:
    _, user, kind, name, workspace, workspaces = row
    reach = (workspace,) if workspace else tuple(json.loads(workspaces))
    return Credential(user, kind, name, reach, frozenset(), frozenset())


def _set(stored: str | None) -> frozenset[str] | None:
    return None if stored is None else frozenset(json.loads(stored))
