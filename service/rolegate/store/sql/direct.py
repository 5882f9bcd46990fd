"""Small queries on the path of a check. For speed, they bypass SQLAlchemy and the threads."""

import asyncio
import json
import sqlite3
from collections.abc import Mapping
from hashlib import sha224
from threading import Lock
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import sqlalchemy as sa

from rolegate.common.sockets import readable
from rolegate.model.errors import Outage
from rolegate.model.names import ANY
from rolegate.model.people import EVERYWHERE
from rolegate.store.sql import forks
from rolegate.store.sql.database import POSTGRESQL_TIME, Database, clock_skew, lenient_text, outage
from rolegate.store.sql.features import UNKNOWN, UnknownFeature

if TYPE_CHECKING:
    from psycopg.pq.abc import PGconn

Rows = list[tuple[Any, ...]]  # PostgreSQL gives every value as text

# For each kind of database, the query whose one row has the fields of a State.
STATE_QUERIES = {
    "sqlite": f"""
        SELECT revision, stamp, (SELECT schema_version FROM pragma_schema_version), NULL,
            {UNKNOWN["sqlite"]}
        FROM rolegate_revision ORDER BY revision DESC LIMIT 1""",  # noqa: S608
    "postgresql": f"SELECT *, {UNKNOWN['postgresql']} FROM rolegate_rules_state()",  # noqa: S608
}
# The same for the state of the directory, which has no triggers and so no layout.
DIRECTORY_QUERIES = {
    dialect: f"""SELECT revision, stamp, NULL, {lag}, {UNKNOWN[dialect]}
        FROM rolegate_directory_revision ORDER BY revision DESC LIMIT 1"""  # noqa: S608
    for dialect, lag in (("sqlite", "NULL"), ("postgresql", "rolegate_lag()"))
}
# The first revisions from $1 on, each with what it touched.
_REVISIONS = "SELECT revision, stamp, {} FROM {} WHERE revision >= $1 ORDER BY revision LIMIT 200"
_RULE_REVISIONS = _REVISIONS.format("workspace", "rolegate_revision")
_DIRECTORY_REVISIONS = _REVISIONS.format("touched", "rolegate_directory_revision")
_NO_ROW: tuple[Any, ...] = (None,) * 5
_PROBE_TIMEOUT = 2.0  # seconds
_BUSY_PAUSE = 0.02
_WATCH_PAUSE = 0.1


class State(NamedTuple):
    """A small value that differs after any change to the rules."""

    revision: int
    stamp: str  # random, to tell it from a revision with the same number in a restored database
    layout: object  # differs if the triggers may have been off, and so recorded no revision
    # A row with either of these makes no State, so it never equals one.
    lag: None = None
    unknown_feature: None = None


class Lagging(Outage):
    """The database is a copy of another, so it may still hold access that was revoked."""


class Probe:
    def __init__(self, database: Database, queries: Mapping[str, str] = STATE_QUERIES) -> None:
        self._of_directory = queries is DIRECTORY_QUERIES
        self._query = queries[database.engine.dialect.name]
        self._direct = connect_directly(database, _PROBE_TIMEOUT)

    def is_at(self, state: State) -> bool:
        """Returns True if the database is in that state, and this can be seen without waiting."""
        return self._direct.at_once(self._query) == [state]

    async def ask(self) -> State:
        """Returns the state, or raises Outage within seconds. Calls must not overlap."""
        return state_of(await self._direct.ask(self._query))

    async def workspaces_changed(self, old: State, new: State) -> set[str] | None:
        """Returns the workspaces that differ between two states, or None if any may."""
        query = _DIRECTORY_REVISIONS if self._of_directory else _RULE_REVISIONS
        rows = await self._direct.ask(query, str(old.revision))
        seen = [(int(revision), stamp) for revision, stamp, _ in rows]
        if old.layout != new.layout or seen[:1] != [old[:2]] or new[:2] not in seen:
            return None
        touched = [what for *_, what in rows[1:]]
        if self._of_directory:
            touched = [name for text in touched for name in json.loads(text or "null") or [ANY]]
        return None if ANY in touched or EVERYWHERE in touched else set(touched)

    def close(self) -> None:
        self._direct.close()


def state_in(connection: sa.Connection, queries: Mapping[str, str] = STATE_QUERIES) -> State:
    """Returns the state as the connection's transaction sees it."""
    rows = connection.exec_driver_sql(queries[connection.dialect.name])
    return state_of(list(map(tuple, rows)))


def state_of(rows: Rows) -> State:
    """Reads the result of a state query. Raises Outage if no answer may rest on this database."""
    revision, stamp, layout, lag, unknown_feature = rows[0] if rows else _NO_ROW
    if lag:
        raise Lagging(f"the database cannot be used: {lag}")
    if unknown_feature:
        raise UnknownFeature(unknown_feature)
    if revision is None:
        raise Outage("the database cannot be used: a table of revisions has been emptied")
    return State(int(revision), stamp, layout)


class DirectConnection(Protocol):
    def at_once(self, query: str, *values: str) -> Rows | None:
        """Returns the rows, or None if that would mean waiting. Any thread may call this."""

    async def ask(self, query: str, *values: str) -> Rows:
        """Returns the rows, or raises Outage. `values` fill $1, $2… Calls must not overlap."""

    def close(self) -> None: ...


def connect_directly(database: Database, patience: float) -> DirectConnection:
    return (_Sqlite if database.is_sqlite else _Postgresql)(database, patience)


class _Sqlite:
    def __init__(self, database: Database, patience: float) -> None:
        self._files = database.files
        self._patience = patience
        with forks.delayed():
            self._cursor = sqlite3.connect(
                database.file, timeout=0, isolation_level=None, check_same_thread=False
            ).cursor()
        self._cursor.connection.text_factory = lenient_text
        # Threads that shared the cursor, or its view of the database, could read an old revision.
        self._lock = Lock()
        self._last: tuple[object, str, Rows] = None, "", []

    def at_once(self, query: str, *values: str) -> Rows | None:
        """A query without values is not run again until something has been committed."""
        try:
            version = self._files.version()
            last_version, last_query, rows = self._last
            if values or version != last_version or query != last_query:
                rows = self._run(query, values)
                if not values:
                    self._last = version, query, rows
            return rows
        except (sqlite3.Error, Outage):
            return None

    async def ask(self, query: str, *values: str) -> Rows:
        for _ in range(round(self._patience / _BUSY_PAUSE)):
            self._files.version()
            try:
                return self._run(query, values)
            except sqlite3.Error as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                    raise outage(error) from None
            await asyncio.sleep(_BUSY_PAUSE)
        raise outage(TimeoutError())

    def close(self) -> None:
        with forks.delayed(), self._lock:
            self._cursor.connection.close()
            self._last = None, "", []

    def _run(self, query: str, values: tuple[str, ...]) -> Rows:
        named = dict(zip("123456789", values, strict=False))  # to SQLite, $1 is named "1"
        with forks.delayed(), self._lock:
            return self._files.read(lambda: self._cursor.execute(query, named).fetchall())


class _Postgresql:
    """Drives libpq directly, since cancelling psycopg's async API waits for a hung server."""

    def __init__(self, database: Database, patience: float) -> None:
        import psycopg

        self._driver = psycopg
        self._patience = patience
        _, self._settings = database.engine.dialect.create_connect_args(database.url)
        self._settings = {**self._settings, "client_encoding": "UTF8"}
        self._connection: psycopg.AsyncConnection | None = None
        self._watchdog = database.watchdog
        self._prepared: dict[str, bytes] | None = None  # each query's name; None behind a pooler
        self._clock_offset = 0.0  # the database's time, less `monotonic()`

    def at_once(self, query: str, *values: str) -> None:
        return None

    async def ask(self, query: str, *values: str) -> Rows:
        try:
            async with asyncio.timeout(self._patience):
                # If the clocks seem to differ, a new connection reads the database's again.
                if clock_skew(monotonic() + self._clock_offset):
                    self.close()
                if self._connection is not None:
                    try:
                        return await self._query(self._connection.pgconn, query, values)
                    except self._driver.OperationalError:
                        self._abandon()  # the connection may be stale although the server is up
                return await self._query(await self._connect(), query, values)
        except (self._driver.Error, TimeoutError) as error:
            self._abandon()
            raise outage(error) from None
        except asyncio.CancelledError:
            self._abandon()  # otherwise the next query would get this one's answer
            raise

    async def _connect(self) -> "PGconn":
        self._connection = await self._driver.AsyncConnection.connect(**self._settings)
        pgconn, self._prepared, self._watch = self._connection.pgconn, None, self._watchdog.watch()
        # Planning a look-up costs more than running it, so statements are prepared. That is unsafe
        # behind a pooler, which we recognize because it reports a made-up process id.
        query = f"SELECT pg_backend_pid(), {POSTGRESQL_TIME}"
        ((process, time),) = await self._query(pgconn, query, ())
        if process == str(pgconn.backend_pid):
            self._prepared = {}
        self._clock_offset = float(time) - monotonic()
        if skew := clock_skew(float(time)):
            raise skew
        return pgconn

    async def _query(self, pgconn: "PGconn", query: str, values: tuple[str, ...]) -> Rows:
        encoded = [value.encode() for value in values]
        if self._prepared is None:
            pgconn.send_query_params(self._tagged(query), encoded)
            return await self._answer(pgconn)
        if query not in self._prepared:
            # Named by its text, so that a name could never run another client's query.
            name = self._prepared[query] = sha224(query.encode()).hexdigest().encode()
            pgconn.send_prepare(name, self._tagged(query))
            await self._answer(pgconn)
        pgconn.send_query_prepared(self._prepared[query], encoded)
        return await self._answer(pgconn)

    def _tagged(self, query: str) -> bytes:
        """A tag in the application_name would cost each query a further statement in pgbouncer."""
        return f"/* {self._watch.tag} */ {query}".encode()

    async def _answer(self, pgconn: "PGconn") -> Rows:
        self._watch.reset()
        while pgconn.flush():  # only a very large batch fills the socket
            await asyncio.sleep(_BUSY_PAUSE)
            self._watch.check()
        answer = None
        while True:
            while pgconn.is_busy():
                if await readable(pgconn.socket, _WATCH_PAUSE):
                    self._watch.reset()
                pgconn.consume_input()  # in any case, since a busy loop may run the timer first
                if pgconn.is_busy():
                    self._watch.check()
            if (result := pgconn.get_result()) is None:
                break
            answer = result
        status = self._driver.pq.ExecStatus
        if answer is None or answer.status not in (status.TUPLES_OK, status.COMMAND_OK):
            said = answer and answer.error_field(self._driver.pq.DiagnosticField.MESSAGE_PRIMARY)
            message = said.decode() if said else pgconn.get_error_message()
            raise self._driver.OperationalError(message)
        columns, value = range(answer.nfields), answer.get_value
        return [
            tuple(None if (cell := value(row, at)) is None else cell.decode() for at in columns)
            for row in range(answer.ntuples)
        ]

    def _abandon(self) -> None:
        self.close(cleanly=False)

    def close(self, *, cleanly: bool = True) -> None:
        if self._connection is not None:
            self._connection.pgconn.finish()
            self._watch.close(cleanly=cleanly)
            self._connection = None
