"""Connections and transactions, on SQLite or PostgreSQL."""

import asyncio
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from rolegate.common.text import printable
from rolegate.model.cancellation import raise_if_cancelled
from rolegate.model.errors import Outage
from rolegate.store import migrations
from rolegate.store.concurrency import Threads
from rolegate.store.fairness import note_lock_taken
from rolegate.store.sql import features, forks, locks, sqlite_files
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.sqlite_files import SqliteFiles
from rolegate.store.sql.urls import parse_url

if TYPE_CHECKING:
    from rolegate.store.sql.watchdog import Watchdog

_T = TypeVar("_T")
_LOG_WAIT = 1  # seconds that the decision log waits for a lock
_DELAY = "rolegate_delay"
_SQLITE_STEPS = 1_000_000  # some tens of milliseconds of a statement's work
_MOST_SKEW = 300  # seconds by which this machine's clock may differ from the database's

POSTGRESQL_TIME = "extract(epoch FROM clock_timestamp())"  # in seconds since 1970
# With this, a SQLite cell that is not UTF-8 makes one invalid row, and fails no query.
lenient_text = partial(str, encoding="utf-8", errors="surrogateescape")


def clock_skew(database_time: float) -> Outage | None:
    """Returns the Outage to raise if this machine's clock is far from the database's.

    A replica that is behind would allow what has expired. One that is ahead would delete too early.
    """
    if abs(skew := datetime.now(UTC).timestamp() - database_time) <= _MOST_SKEW:
        return None
    return Outage(
        f"this machine's clock is {abs(skew) / 60:,.0f} minutes "
        f"{'ahead of' if skew > 0 else 'behind'} the database's; set the one that is wrong"
    )


def outage(error: BaseException) -> Outage:
    """Makes an Outage from the first line of a driver's error, since the rest can quote values."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    first, *rest = str(cause).split("\n")
    # With several hosts, psycopg lists why each failed.
    hosts = [line.partition(": connection ")[2] for line in rest if line.startswith("- host: ")]
    words = "; ".join(hosts) or first or "it did not answer in time"
    return Outage(f"the database cannot be used: {printable(words, 500)}")


def delay_return(connection: sa.Connection, seconds: float) -> None:
    """Makes `Database.write` wait this long after the commit, when it no longer holds a lock."""
    connection.info[_DELAY] = seconds


class Database:
    """Every method raises Outage if the database cannot be used."""

    watchdog: "Watchdog"  # only on PostgreSQL

    def __init__(self, url: str) -> None:
        self.url = parse_url(url)
        self.is_sqlite = self.url.drivername == "sqlite"
        backend = self.url.get_backend_name()
        self.name = self.url.set(drivername=backend, query={}).render_as_string()
        self.engine = self._new_engine(8, locks.LONGEST_WAIT)
        self._log_engine = self._new_engine(1, _LOG_WAIT)
        if self.is_sqlite:
            sa.event.listen(self._log_engine, "connect", _configure_sqlite_log)
        else:
            from rolegate.store.sql.watchdog import Watchdog

            self.watchdog = Watchdog(dict(self.engine.dialect.create_connect_args(self.url)[1]))
            for engine in (self.engine, self._log_engine):
                sa.event.listen(engine, "do_connect", self.watchdog.connect)
        # Separate pools, so that writers who wait for one lock delay nobody else.
        self._readers = Threads(4, "database-reader")
        self._slow_reader = Threads(1, "database-slow-reader")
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
        """The files of a SQLite database. The first use opens or creates them."""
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
        """Upgrades the schema. Raises Error, and changes nothing, if it is newer than this code."""
        with self.reading() as connection:
            current = migrations.is_current(connection)
        if self.is_sqlite:
            sqlite_files.make_private(self.file)
            self._use_write_ahead_log()
            if not self.files.has_wal:
                self._close_files()  # the next use opens them with the new -wal and -shm files
        if not current:
            with self._locked(Lock.RULES) as connection:
                locks.take(connection, Lock.CREDENTIALS)
                migrations.upgrade(connection)

    @contextmanager
    def reading(self, *, rules: bool = False) -> Iterator[sa.Connection]:
        """Opens a transaction that sees one snapshot, which on a standby may be stale.

        Set `rules` if it reads the tables of rules.
        """
        with self._connect(self.engine, writes=False) as connection:
            if not self.is_sqlite:
                connection.execution_options(isolation_level="REPEATABLE READ")
            if rules:
                locks.pin_rule_tables(connection)
            yield connection

    @contextmanager
    def writing(self, lock: Lock | str = Lock.CREDENTIALS) -> Iterator[sa.Connection]:
        """Opens a transaction that holds the lock, and commits it durably when the block ends."""
        with self._locked(lock) as connection:
            self._require_usable(connection)
            yield connection

    async def read(
        self, work: Callable[[sa.Connection], _T], *, rules: bool = False, slow: bool = False
    ) -> _T:
        """Runs `work` in a thread, on current data. `rules` is as for `reading`.

        Work that can take seconds must be marked `slow`, so that it takes no thread from checks.
        """

        def run() -> _T:
            with self.reading(rules=rules) as connection, _interruptible(connection):
                self._require_usable(connection)
                return work(connection)

        return await (self._slow_reader if slow else self._readers).run(run)

    async def write(self, work: Callable[[sa.Connection], _T], lock: Lock = Lock.CREDENTIALS) -> _T:
        """Runs `work` in a thread, under the lock. Cancelling the call rolls the work back."""

        def run() -> tuple[_T, float]:
            with self.writing(lock) as connection:
                note_lock_taken()
                delay_return(connection, 0)
                done, delay = work(connection), connection.info[_DELAY]
            return done, time.monotonic() + delay

        done, due = await self._writers[lock].run(run)
        while (left := due - time.monotonic()) > 0:  # noqa: ASYNC110  a timer can be early
            await asyncio.sleep(left)
        return done

    @contextmanager
    def appending(self) -> Iterator[sa.Connection]:
        """Opens a transaction for the decision log, which gives up after a short wait for a lock.

        On PostgreSQL it takes neither of rolegate's locks.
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

    def empty_write_ahead_log(self) -> bool:
        """Drops SQLite's old versions of pages. Returns False if a reader still needs them."""
        self.files.version()
        for _ in range(10):  # each try is short, since writers wait for it
            try:
                with (
                    forks.delayed(),
                    closing(sqlite3.connect(self.file, timeout=0.1)) as connection,
                ):
                    if not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                        return True
            except sqlite3.Error as error:
                raise outage(error) from None
            time.sleep(0.05)
        return False

    def close(self) -> None:
        """Waits for running work to finish, and closes the connections."""
        self._readers.close()
        self._slow_reader.close()
        for writers in self._writers.values():
            writers.close()
        if not self.is_sqlite:
            self.watchdog.close()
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
            else {},
        )
        sa.event.listen(engine, "before_cursor_execute", lambda *_: raise_if_cancelled())
        if self.is_sqlite:
            sa.event.listen(engine, "connect", _configure_sqlite)
        return engine

    @contextmanager
    def _locked(self, lock: Lock | str) -> Iterator[sa.Connection]:
        with self._connect(self.engine, writes=True) as connection:
            if not self.is_sqlite:
                # Each statement must see what the last holder of the lock wrote.
                connection.execution_options(isolation_level="READ COMMITTED")
                locks.take(connection, lock)
            yield connection
            raise_if_cancelled()
            connection.commit()

    def _require_usable(self, connection: sa.Connection) -> None:
        if self.is_sqlite:
            features.check(connection)
        else:
            query = f"SELECT {POSTGRESQL_TIME}, {features.REQUIRE_USABLE}"
            if skew := clock_skew(float(connection.exec_driver_sql(query).scalar_one())):
                raise skew

    @contextmanager
    def _connect(self, engine: sa.Engine, *, writes: bool) -> Iterator[sa.Connection]:
        """Yields a connection. On SQLite, its transaction has already begun."""
        try:
            opening = self.files.transaction(engine, writes) if self.is_sqlite else engine.connect()
            with opening as connection:
                yield connection
        except SQLAlchemyError as error:
            raise outage(error) from None

    def _use_write_ahead_log(self) -> None:
        """Switches to WAL mode, so that readers never wait for a writer.

        It retries by hand, since SQLite's busy timeout does not apply to this lock.
        """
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


@contextmanager
def _interruptible(connection: sa.Connection) -> Iterator[None]:
    """Ends a long SQLite statement when its caller has gone, as the watchdog does on PostgreSQL."""
    driver = connection.connection.driver_connection
    if not isinstance(driver, sqlite3.Connection):
        yield
        return
    driver.set_progress_handler(raise_if_cancelled, _SQLITE_STEPS)
    try:
        yield
    finally:
        with suppress(sqlite3.ProgrammingError):  # it has been closed
            driver.set_progress_handler(None, 0)


def _configure_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    connection.text_factory = lenient_text
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA synchronous = FULL")
    # Free pages would otherwise keep what was deleted, even after a person has been erased.
    connection.execute("PRAGMA secure_delete = ON")


def _configure_sqlite_log(connection: sqlite3.Connection, _: Any) -> None:
    # The log does not wait for the disk under the lock, so a power cut can lose its last commits.
    connection.execute("PRAGMA synchronous = NORMAL")
    # Each commit changes many of the same pages of the indexes.
    connection.execute("PRAGMA cache_size = -16000")
    # Checkpoint sooner than the other connections do, so that a change never has that work.
    connection.execute("PRAGMA wal_autocheckpoint = 900")
