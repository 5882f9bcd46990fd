"""Opens a SQLite database's three files, keeps them private, and notices if one is replaced.

In write-ahead mode, the newest changes are in FILE-wal, and processes share an index of them in
FILE-shm. The last process to close the database deletes both. On Linux, sqlite_linux.py adds
protection against lost locks.
"""

import os
import sqlite3
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from rolegate.model.errors import Outage
from rolegate.store.sql import forks
from rolegate.store.sql.locks import LONGEST_WAIT
from rolegate.store.sql.urls import parse_url

_T = TypeVar("_T")

_ENDS = "", "-wal", "-shm"
MOVED = (
    "the database file, or its -wal or -shm file, was replaced or removed while in use; "
    "stop every process that has it open, then start them again"
)
OVERWRITTEN = (
    "the database file was overwritten while in use; stop every process that has it open, "
    "move it away with its -wal and -shm files, and copy the backup in again"
)

_open: set["SqliteFiles"] = set()


def paths_of(url: str | None) -> list[Path]:
    """Returns every path that a SQLite database's files may have, with and without symlinks."""
    if url is None or (parsed := parse_url(url)).drivername != "sqlite":
        return []
    file = Path(parsed.database or "")
    return [Path(f"{name}{end}") for name in (file, file.resolve()) for end in (*_ENDS, "-journal")]


def open_files(path: Path) -> "SqliteFiles":
    """Creates the database if there is none. Raises Outage, OSError or sqlite3.Error."""
    forks.require_clean_fork()
    with forks.delayed(), ExitStack() as on_failure:
        for other in list(_open):
            if not other.release() and other.identity == _identity(path):
                other.version()  # SQLite would give a new connection the same index
        kind = SqliteFiles
        if sys.platform == "linux":
            from rolegate.store.sql import sqlite_linux

            sqlite_linux.require_one_set(path)
            kind = sqlite_linux.LockedFiles
        _create(path)
        connection = sqlite3.connect(path, timeout=LONGEST_WAIT, check_same_thread=False)
        on_failure.callback(connection.close)
        connection.execute("PRAGMA schema_version").fetchall()  # this opens the other two files
        has_wal = connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
        files = (kind if has_wal else SqliteFiles)(path.absolute(), connection)
        _open.add(files)
        on_failure.pop_all()
        return files


def make_private(path: Path) -> None:
    """Removes other users' access to the files, and the group's unless it was given on purpose.

    A umask of 022 lets the owner's own group read, so that is not on purpose. Another group, a
    group's right to write, or a mode that already excludes other users is.
    """
    if os.name != "posix":
        return
    for file in all_three(path):
        with suppress(OSError):  # it is absent, or another user's, whose next start will do this
            found = file.stat()
            if found.st_mode & stat.S_IRWXO:
                shared = found.st_mode & stat.S_IWGRP or found.st_gid != _own_group(found.st_uid)
                file.chmod(found.st_mode & (0o770 if shared else 0o700))


class SqliteFiles:
    """Notices that a file was removed or replaced. From then on, every use raises Outage."""

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self._process, self._forks = os.getpid(), forks.watch()
        self.identity = _identity(path)
        self._path = os.fspath(path)
        self._file, self._wal, self._shm = all_three(path)
        self._identities = {file: _identity(file) for file in (self._wal, self._shm)}
        self.has_wal = self._identities[self._wal] is not None
        self._connection = connection  # keeps the files open, and is the last to close
        self._lock = threading.RLock()
        self._fault = ""
        self._closed = False

    def version(self) -> object:
        """Returns a value that changes with every commit. Raises Outage if a file was replaced."""
        self._require_same_files()
        return object()

    def read(self, statement: Callable[[], _T]) -> _T:
        """Runs one query outside a transaction."""
        return statement()

    @contextmanager
    def transaction(self, engine: sa.Engine, writes: bool) -> Iterator[sa.Connection]:
        """Begins a transaction. Whatever the block has not committed is rolled back."""
        with forks.delayed():
            self.version()
            with engine.connect() as connection, self._begun(connection, writes):
                yield connection
            if writes:  # never report success for a change that went to a replaced file
                self._require_same_files()

    def close(self) -> None:
        """Closes the files. Call it after closing the connections."""
        with forks.delayed():
            with suppress(Outage):
                self.version()
            inherited = self._process != os.getpid()
            self._closed = not inherited
            shared = inherited or forks.any_child_since(self._forks)
            if self._fault != OVERWRITTEN and (self._fault or shared):
                self._save_changes()
            if self._closed and not self.release():
                with suppress(RuntimeError):  # the interpreter is exiting
                    threading.Thread(target=self._release_later, daemon=True).start()

    def release(self) -> bool:
        """Releases the locks of closed files if it can, and returns whether they are released.

        A forked child still uses its parent's view of the files, so the locks stay while it lives.
        """
        with forks.delayed(), self._lock:
            if self._closed and self in _open and not forks.any_child_since(self._forks):
                self._close()
                _open.discard(self)
            return self not in _open

    def _release_later(self) -> None:
        while not self.release():
            time.sleep(0.1)

    @contextmanager
    def _begun(self, connection: sa.Connection, writes: bool) -> Iterator[None]:
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
        yield

    def _close(self) -> None:
        self._connection.close()

    def _require_same_files(self) -> None:
        with forks.delayed(), self._lock:
            expected = [(Path(self._path), self.identity), *self._identities.items()]
            if not self._fault and any(was and was != _identity(file) for file, was in expected):
                self._fault = MOVED
                self._save_changes()
            if self._fault:
                raise Outage(self._fault)

    def _save_changes(self) -> None:
        """Checkpoints the open -wal file into the open database, even if either has been moved.

        Otherwise the changes would be lost with a removed -wal file, or be mixed into a database
        that replaced ours.
        """
        with suppress(OSError):
            if _identity(self._wal) != self._identities[self._wal] and self._wal.stat().st_size:
                return  # another program has begun a log of its own
        with self._lock, suppress(sqlite3.Error):
            self._connection.execute("PRAGMA busy_timeout = 100")
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _create(path: Path) -> None:
    """Creates a private, empty database. SQLite gives the -wal and -shm files the same mode."""
    with suppress(FileExistsError):
        path.resolve().touch(0o600, exist_ok=False)


def all_three(path: Path) -> list[Path]:
    return [Path(f"{path.resolve()}{end}") for end in _ENDS]  # SQLite follows a symlink too


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        file = path.stat()
    except OSError:
        return None
    return file.st_dev, file.st_ino


def _own_group(user: int) -> int:
    import pwd  # only Unix has it

    try:
        return pwd.getpwuid(user).pw_gid
    except KeyError:  # as in many containers
        return os.getegid()
