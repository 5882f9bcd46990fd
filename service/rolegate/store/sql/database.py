"""Connections and transactions, on SQLite or PostgreSQL."""

import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from rolegate.common.text import printable
from rolegate.model.errors import Outage
from rolegate.store import migrations
from rolegate.store.sql import clock, features, forks, locks, sqlite_files
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.sqlite_files import SqliteFiles
from rolegate.store.sql.threads import Attempt, Threads
from rolegate.store.sql.urls import parse_url

_T = TypeVar("_T")
_LOG_WAIT = 1  # seconds, for a lock


def outage(error: BaseException) -> Outage:
    """The driver's first line only: the rest can quote a statement and its values."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    first, *rest = str(cause).split("\n")
    # With several hosts, psycopg lists why each failed.
    hosts = [line.partition(": connection ")[2] for line in rest if line.startswith("- host: ")]
    words = "; ".join(hosts) or first or "it did not answer in time"
    return Outage(f"the database cannot be used: {printable(words, 500)}")


class Database:
    """Every method raises Outage if the database cannot be used."""

    def __init__(self, url: str) -> None:
        self.url = parse_url(url)
        self.is_sqlite = self.url.drivername == "sqlite"
        self.name = self.url.set(
            drivername=self.url.get_backend_name(), query={}
        ).render_as_string()
        self.engine = self._new_engine(8, locks.LONGEST_WAIT)
        self._log_engine = self._new_engine(1, _LOG_WAIT)
        if self.is_sqlite:
            sa.event.listen(self._log_engine, "connect", _configure_sqlite_log)
        # Apart, so that writers who queue for one lock hold up nobody else.
        self._readers = Threads(4, "database-reader")
        self._writers = {
            Lock.RULES: Threads(1, "rule-writer"),
            Lock.CREDENTIALS: Threads(2, "credential-writer"),
        }
        self._files: tuple[SqliteFiles, Callable[[], None]] | None = None
        self._files_lock = threading.Lock()

    @property
    def file(self) -> Path:
        return Path(self.url.database or "")

    @property
    def files(self) -> SqliteFiles:
        """Of a SQLite database, which the first use opens or creates."""
        with self._files_lock:
            if self._files is None:
                try:
                    files = sqlite_files.open_files(self.file)
                except (OSError, sqlite3.Error) as error:
                    raise outage(error) from None
                close = weakref.finalize(self, files.close)
                close.atexit = False  # an engine's thread may still be at work
                self._files = files, close
            return self._files[0]

    def migrate(self) -> None:
        """Raises Error, with nothing touched, if the database is newer than this code."""
        with self.reading() as connection:
            current = migrations.is_current(connection)
        if self.is_sqlite:
            sqlite_files.make_private(self.file)
            self._use_write_ahead_log()
            if not self.files.has_wal:
                self._close_files()  # the next use finds all three
        if not current:
            with self._locked(Lock.RULES, Attempt()) as connection:
                locks.take(connection, Lock.CREDENTIALS)
                migrations.upgrade(connection)

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """A transaction that sees one moment, which on a standby may be long past."""
        with self._connect(self.engine, writes=False) as connection:
            if not self.is_sqlite:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def writing(
        self, lock: Lock = Lock.CREDENTIALS, attempt: Attempt | None = None
    ) -> Iterator[sa.Connection]:
        """A transaction that holds the lock, and is durable once the block ends."""
        with self._locked(lock, attempt or Attempt()) as connection:
            self._require_usable(connection)
            yield connection

    async def read(self, work: Callable[[sa.Connection], _T], *, rules: bool = False) -> _T:
        """It sees the present. Set `rules` if `work` reads their tables."""

        def run() -> _T:
            with self.reading() as connection:
                if rules:
                    locks.pin_rule_tables(connection)
                self._require_usable(connection)
                return work(connection)

        return await self._readers.run(run)

    async def write(self, work: Callable[[sa.Connection], _T], lock: Lock = Lock.CREDENTIALS) -> _T:
        attempt = Attempt()

        def run() -> _T:
            with self.writing(lock, attempt) as connection:
                return work(connection)

        try:
            return await self._writers[lock].run(run)
        finally:
            attempt.abandon()

    @contextmanager
    def appending(self) -> Iterator[sa.Connection]:
        """A transaction for the tables of a log, which gives up soon if it has to wait.

        It takes neither of the locks on PostgreSQL.
        """
        with self._connect(self._log_engine, writes=True) as connection:
            if not self.is_sqlite:
                connection.execution_options(isolation_level="READ COMMITTED")
                connection.exec_driver_sql(
                    f"SET LOCAL lock_timeout = '{_LOG_WAIT}s'; "
                    f"SET LOCAL idle_in_transaction_session_timeout = '{locks.LONGEST_WAIT}s'"
                )
            yield connection
            connection.commit()

    def close(self) -> None:
        """Waits for the work that is under way."""
        self._readers.close()
        for writers in self._writers.values():
            writers.close()
        with forks.delayed() if self.is_sqlite else nullcontext():
            self.engine.dispose()
            self._log_engine.dispose()
        self._close_files()

    def _close_files(self) -> None:
        with self._files_lock:
            opened, self._files = self._files, None
        if opened is not None:
            _, close = opened
            close()

    def _new_engine(self, connections: int, sqlite_wait: float) -> sa.Engine:
        engine = sa.create_engine(
            self.url,
            hide_parameters=True,
            pool_pre_ping=not self.is_sqlite,
            pool_size=connections,
            connect_args={"timeout": sqlite_wait, "isolation_level": None}
            if self.is_sqlite
            # A pooler may give each transaction another session, which lacks what was prepared.
            else {"prepare_threshold": None},
        )
        if self.is_sqlite:
            sa.event.listen(engine, "connect", _configure_sqlite)
        return engine

    @contextmanager
    def _locked(self, lock: Lock, attempt: Attempt) -> Iterator[sa.Connection]:
        with self._connect(self.engine, writes=True) as connection, attempt.on(connection):
            if not self.is_sqlite:
                # Each statement must see what the last holder of the lock wrote.
                connection.execution_options(isolation_level="READ COMMITTED")
                locks.take(connection, lock)
            yield connection
            attempt.require_caller()
            connection.commit()

    def _require_usable(self, connection: sa.Connection) -> None:
        if self.is_sqlite:
            features.check(connection)
        else:
            query = f"SELECT {clock.IN_POSTGRESQL}, {features.REQUIRE_USABLE}"
            clock.require_agreement(float(connection.exec_driver_sql(query).scalar_one()))

    @contextmanager
    def _connect(self, engine: sa.Engine, *, writes: bool) -> Iterator[sa.Connection]:
        """On SQLite, the transaction has begun."""
        try:
            opening = self.files.transaction(engine, writes) if self.is_sqlite else engine.connect()
            with opening as connection:
                yield connection
        except SQLAlchemyError as error:
            raise outage(error) from None

    def _use_write_ahead_log(self) -> None:
        """So that a probe never waits for a writer. SQLite will not wait for this lock itself."""
        for tries_left in reversed(range(100)):
            try:
                with forks.delayed(), closing(sqlite3.connect(self.file)) as connection:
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
    # A cell that is not UTF-8 then makes one invalid row, and does not fail the whole query.
    connection.text_factory = partial(str, encoding="utf-8", errors="surrogateescape")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA synchronous = FULL")


def _configure_sqlite_log(connection: sqlite3.Connection, _: Any) -> None:
    # It then does not wait for the disk under the lock. A power cut can lose its last commits.
    connection.execute("PRAGMA synchronous = NORMAL")
    # Each commit changes many of the same pages of the indexes.
    connection.execute("PRAGMA cache_size = -16000")
    # Sooner than the other connections, so that the work of a checkpoint never falls to a change.
    connection.execute("PRAGMA wal_autocheckpoint = 900")
