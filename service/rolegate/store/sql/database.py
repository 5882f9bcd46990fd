"""Connections and transactions, on SQLite or PostgreSQL.

Every write holds one database-wide lock, so changes happen one after another and none needs to
think about the others.
"""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from threading import Event
from typing import Any, Self, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from rolegate.model.errors import Error, Outage
from rolegate.model.names import printable
from rolegate.store import migrations

_T = TypeVar("_T")

# The triggers take the same lock for plain SQL.
_POSTGRESQL_LOCK = "SELECT pg_advisory_xact_lock(8245928625453036645)"
_LOCK_SECONDS = 60
# Without these, a connection to a host that vanished would hang for many minutes.
_POSTGRESQL_DEFAULTS = {
    "application_name": "rolegate",
    "connect_timeout": "2",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}


def default_url(state: Path) -> str:
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    return sa.URL.create("sqlite", database=str(state.resolve() / "rolegate.db")).render_as_string()


def absolute_url(url: str) -> str:
    """One that names the same SQLite file after the working folder has changed."""
    parsed = _parse(url)
    if parsed.drivername != "sqlite":
        return url
    return parsed.set(database=str(Path(parsed.database or "").absolute())).render_as_string()


def outage(error: BaseException) -> Outage:
    """The driver's first line only: the rest can quote a statement and its values."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    words = str(cause).partition("\n")[0] or "it did not answer in time"
    return Outage(f"the database cannot be used: {printable(words, 300)}")


class _Threads:
    """Work waits here, and not in the pool's queue, which would keep it after its caller left."""

    def __init__(self, count: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(count, name)
        self._free = asyncio.Semaphore(count)

    async def run(self, work: Callable[[], _T]) -> _T:
        await self._free.acquire()
        loop, running = asyncio.get_running_loop(), self._pool.submit(work)
        running.add_done_callback(lambda _: loop.call_soon_threadsafe(self._free.release))
        return await asyncio.wrap_future(running)

    def close(self) -> None:
        self._pool.shutdown()


class Database:
    """Every method raises Outage if the database cannot be used."""

    def __init__(self, url: str) -> None:
        self.url = _parse(url)
        self.is_sqlite = self.url.drivername == "sqlite"
        self.name = self.url.set(
            drivername=self.url.get_backend_name(), query={}
        ).render_as_string()
        self.engine = sa.create_engine(
            self.url,
            hide_parameters=True,
            pool_pre_ping=not self.is_sqlite,
            pool_size=8,
            connect_args={"timeout": _LOCK_SECONDS, "isolation_level": None}
            if self.is_sqlite
            else {},
        )
        if self.is_sqlite:
            sa.event.listen(self.engine, "connect", _configure_sqlite)
        # Apart, so that writers queueing for the lock never hold up a check.
        self._readers = _Threads(4, "database-reader")
        self._writers = _Threads(2, "database-writer")
        self._inode: int | None = None

    @property
    def file(self) -> Path:
        return Path(self.url.database or "")

    def migrate(self) -> None:
        """Raises Error, with nothing touched, if the database is newer than this code."""
        with self.reading() as connection:
            current = migrations.is_current(connection)
        if self.is_sqlite:
            self._use_write_ahead_log()
        if not current:
            with self.writing() as connection:
                migrations.upgrade(connection)

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """A transaction that sees one moment."""
        with self._connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """A transaction that holds the write lock, and is durable once the block ends."""
        with self._connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                # Each statement must see what the last holder of the lock wrote.
                connection.execution_options(isolation_level="READ COMMITTED")
                connection.exec_driver_sql(
                    f"SET LOCAL lock_timeout = '{_LOCK_SECONDS}s'; "
                    f"SET LOCAL idle_in_transaction_session_timeout = '{_LOCK_SECONDS}s'; "
                    + _POSTGRESQL_LOCK
                )
            yield connection
            connection.commit()

    async def read(self, work: Callable[[sa.Connection], _T]) -> _T:
        def run() -> _T:
            with self.reading() as connection:
                return work(connection)

        return await self._readers.run(run)

    async def write(self, work: Callable[[sa.Connection], _T]) -> _T:
        abandoned = Event()

        def run() -> _T:
            with self.writing() as connection:
                result = work(connection)
                # Or a grant that timed out could land after the revocation that followed it.
                if abandoned.is_set():
                    raise Outage("the caller gave up")
                return result

        try:
            return await self._writers.run(run)
        finally:
            abandoned.set()

    def close(self) -> None:
        """Waits for the work that is under way."""
        self._readers.close()
        self._writers.close()
        self.engine.dispose()

    def require_same_file(self) -> None:
        """Open connections would go on reading a SQLite file that is no longer there."""
        try:
            inode = os.stat(self.url.database or "").st_ino
        except OSError:
            inode = None
        if self._inode is None:
            self._inode = inode
        elif inode != self._inode:
            raise Outage("the database file was replaced or removed; restart the service")

    @contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        if self.is_sqlite:
            self.require_same_file()
        try:
            with self.engine.connect() as connection:
                yield connection
        except SQLAlchemyError as error:
            raise outage(error) from None

    def _use_write_ahead_log(self) -> None:
        """So that a probe never waits for a writer. SQLite will not wait for this lock itself."""
        for tries_left in reversed(range(100)):
            try:
                with closing(sqlite3.connect(self.file)) as connection:
                    connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not tries_left:
                    raise outage(error) from None
                time.sleep(0.05)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _configure_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA synchronous = FULL")


def _parse(text: str) -> sa.URL:
    # No message quotes the URL, which can hold a password.
    try:
        url = sa.make_url(text)
    except (ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return sa.URL.create("sqlite", database=url.database)
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise Error("a database URL is sqlite:///FILE or postgresql://USER@HOST/NAME")
    if find_spec("psycopg") is None:
        raise Error("PostgreSQL needs rolegate's `postgres` extra: pip install '.[postgres]'")
    return url.set(drivername="postgresql+psycopg", query=_POSTGRESQL_DEFAULTS | dict(url.query))
