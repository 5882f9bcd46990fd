"""Looks up the keys and apps that callers claim. Nothing is cached, so nothing is stale."""

import json
from collections.abc import Collection, Iterable, Iterator

import sqlalchemy as sa

from rolegate.model.callers import Caller, Claim, Credential
from rolegate.store.coalescer import Coalescer
from rolegate.store.credentials.restrictions import Restrictions
from rolegate.store.credentials.workspaces import default_of, default_of_approval
from rolegate.store.sql.database import Database
from rolegate.store.sql.direct import Rows, connect_directly
from rolegate.store.sql.schema import now

_PATIENCE = 30.0  # each request stops waiting by its own deadline

# $1 is the time. {first} and {second} test for being in a list, which is sent as JSON.
_KEYS = """
    SELECT token_hash, user_id, id, workspace, scopes, addresses FROM rolegate_api_key
    WHERE token_hash {first} AND (expire_time IS NULL OR expire_time > $1)"""
_APPROVALS = """
    SELECT user_id, app, workspaces, scopes, addresses, default_workspace FROM rolegate_approval
    WHERE user_id {first} AND app {second} AND (expire_time IS NULL OR expire_time > $1)"""
_TOKENS = """
    SELECT t.token_hash, t.resource, t.workspaces, t.scopes, t.addresses,
        coalesce(t.default_workspace,
            (SELECT g.default_workspace FROM rolegate_oauth_grant g WHERE g.id = t.grant_id)),
        a.default_workspace,
        a.user_id, a.app, a.workspaces, a.scopes, a.addresses, a.default_workspace
    FROM rolegate_app_token t JOIN rolegate_approval a ON a.id = t.approval_id
    WHERE t.token_hash {first}
        AND (t.expire_time IS NULL OR t.expire_time > $1)
        AND (a.expire_time IS NULL OR a.expire_time > $1)"""
_AMONG_IN_SQLITE = "IN (SELECT value FROM json_each({}))"
_AMONG_IN_POSTGRESQL = "= ANY (ARRAY(SELECT json_array_elements_text({})))"


class Claims:
    """Requests that wait together share a reading, which starts after each of them has asked."""

    def __init__(self, database: Database) -> None:
        self._direct = connect_directly(database, _PATIENCE)
        self._is_sqlite = database.is_sqlite
        # In each query, since a pooler or a failover can send the next one to another server.
        self._on_primary = "" if database.is_sqlite else " AND (SELECT rolegate_require_primary())"
        self._wanted: dict[object, Collection[Claim]] = {}
        self._reading = Coalescer(self._read)

    async def resolve(self, claims: Collection[Claim]) -> dict[Claim, Caller]:
        """The caller for each of `claims` that is live, among others. Raises Outage."""
        self._wanted[request := object()] = claims
        try:
            return await self._reading()
        finally:
            self._wanted.pop(request, None)

    def close(self) -> None:
        self._direct.close()

    async def _read(self) -> dict[Claim, Caller]:
        claims = set[Claim]().union(*self._wanted.values())
        self._wanted = {}
        found = [
            await self._direct.ask(query + self._on_primary, *values) if values else []
            for query, values in _queries(claims, self._is_sqlite)
        ]
        return _callers(claims, *found)


def resolve_in(connection: sa.Connection, claim: Claim) -> Caller | None:
    """As one transaction sees it. None if the claim is not live."""

    def ask(query: str, values: list[str]) -> Rows:
        named = {f"p{number}": value for number, value in enumerate(values, 1)}
        rows = connection.execute(sa.text(query.replace("$", ":p")), named)
        # psycopg has parsed the columns of JSON.
        return [tuple(json.dumps(c) if isinstance(c, list) else c for c in row) for row in rows]

    queries = _queries([claim], connection.dialect.name == "sqlite")
    found = (ask(query, values) if values else [] for query, values in queries)
    return _callers([claim], *found).get(claim)


def _queries(claims: Collection[Claim], is_sqlite: bool) -> Iterator[tuple[str, list[str]]]:
    """Those for `_callers`, each with its values. One with no values would find nothing."""
    among = _AMONG_IN_SQLITE if is_sqlite else _AMONG_IN_POSTGRESQL
    for query, *wanted in (
        (_KEYS, {claim.key_hash for claim in claims}),
        (_TOKENS, {claim.token_hash for claim in claims}),
        (_APPROVALS, {claim.user for claim in claims}, {claim.app for claim in claims}),
    ):
        lists = [list(filter(None, values)) for values in wanted]
        if not all(lists):
            yield "", []
            continue
        moment = now().isoformat(" ", "microseconds")  # SQLite compares it as text
        text = query.format(first=among.format("$2"), second=among.format("$3"))
        yield text, [moment, *map(json.dumps, lists)]


def _callers(
    claims: Iterable[Claim], key_rows: Rows, token_rows: Rows, approval_rows: Rows
) -> dict[Claim, Caller]:
    keys = {}
    for key_hash, user, key_id, workspace, *narrowed in key_rows:
        scopes, addresses = map(_set, narrowed)
        keys[key_hash] = Credential(user, "key", key_id, (workspace,), scopes, addresses, workspace)
    tokens = {row[0]: (row[1], _within(_approval(*row[7:]), *row[2:7])) for row in token_rows}
    apps = {row[:2]: _approval(*row) for row in approval_rows}

    callers = {}
    for claim in claims:
        if claim.app:
            found = apps.get((claim.user, claim.app))
        elif claim.key_hash:
            found = keys.get(claim.key_hash)
        else:
            resource, found = tokens.get(claim.token_hash, ("", None))
            if resource not in ("", claim.resource):
                found = None
        if found is not None:
            callers[claim] = Caller.holding(found, claim.scopes)
    return callers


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
