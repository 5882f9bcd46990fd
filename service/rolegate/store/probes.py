"""Asks the database for its newest revision. This precedes every answer, so it skips SQLAlchemy."""

import asyncio
import sqlite3
from typing import TYPE_CHECKING, Protocol

from rolegate.core.errors import Outage
from rolegate.store.database import Database, outage

if TYPE_CHECKING:
    import psycopg

Mark = tuple[int, str]  # a revision and its stamp

_QUERY = "SELECT revision, stamp FROM rolegate_revision ORDER BY revision DESC LIMIT 1"
_PATIENCE = 2.0
_EMPTIED = "the database cannot be used: the table rolegate_revision has been emptied"


class Probe(Protocol):
    def at_once(self) -> Mark | None:
        """The newest revision, if it can be had without waiting."""

    async def ask(self) -> Mark:
        """The newest revision, or Outage within seconds. One call at a time."""


def probe_for(database: Database) -> Probe:
    return _SqliteProbe(database) if database.is_sqlite else _PostgresqlProbe(database)


class _SqliteProbe:
    def __init__(self, database: Database) -> None:
        database.require_same_file()
        self._database = database
        self._cursor = sqlite3.connect(database.file, timeout=0, isolation_level=None).cursor()

    def at_once(self) -> Mark | None:
        try:
            return self._read()
        except (sqlite3.Error, Outage):
            return None

    async def ask(self) -> Mark:
        for _ in range(100):
            try:
                return self._read()
            except sqlite3.Error as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                    raise outage(error) from None
            await asyncio.sleep(_PATIENCE / 100)
        raise outage(TimeoutError())

    def _read(self) -> Mark:
        self._database.require_same_file()
        rows: list[Mark] = self._cursor.execute(_QUERY).fetchall()
        if not rows:
            raise Outage(_EMPTIED)
        return rows[0]


class _PostgresqlProbe:
    """Drives libpq from the event loop. psycopg's own async waits on a hung server to cancel."""

    def __init__(self, database: Database) -> None:
        import psycopg

        self._driver = psycopg
        _, self._settings = database.engine.dialect.create_connect_args(database.url)
        self._connection: psycopg.AsyncConnection | None = None

    def at_once(self) -> None:
        return None

    async def ask(self) -> Mark:
        try:
            async with asyncio.timeout(_PATIENCE):
                if self._connection is not None:
                    try:
                        return await self._query(self._connection.pgconn)
                    except self._driver.OperationalError:
                        self._disconnect()  # it may have died long ago, and the server be well
                self._connection = await self._driver.AsyncConnection.connect(**self._settings)
                return await self._query(self._connection.pgconn)
        except (self._driver.Error, TimeoutError) as error:
            self._disconnect()
            raise outage(error) from None
        except asyncio.CancelledError:
            self._disconnect()  # or the next probe would take this one's answer
            raise

    async def _query(self, link: "psycopg.pq.abc.PGconn") -> Mark:
        loop, socket, readable = asyncio.get_running_loop(), link.socket, asyncio.Event()
        link.send_query(_QUERY.encode())
        link.flush()
        answer = None
        loop.add_reader(socket, readable.set)
        try:
            while True:
                while link.is_busy():
                    await readable.wait()
                    readable.clear()
                    link.consume_input()
                if (result := link.get_result()) is None:
                    break
                answer = result
        finally:
            loop.remove_reader(socket)
        if answer is None or answer.status != self._driver.pq.ExecStatus.TUPLES_OK:
            raise self._driver.OperationalError(link.get_error_message())
        if not answer.ntuples:
            raise Outage(_EMPTIED)
        return int(answer.get_value(0, 0) or 0), (answer.get_value(0, 1) or b"").decode()

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.pgconn.finish()
            self._connection = None
