"""Keeps a SQLite database locked even if the process loses its POSIX locks. Linux only.

SQLite relies on POSIX locks. A process loses them when it closes any handle on the file, as it does
when it copies the database, and a forked child does not inherit them. Another process could then
delete the -wal file while it is in use. This module therefore backs each lock that matters with an
open file description (OFD) lock, which belongs to one handle and so cannot be lost that way. The
two kinds conflict with each other, even within one process.

The offsets below are part of SQLite's file format, so they are the same in every version.
"""

import fcntl
import os
import secrets
import sqlite3
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

import sqlalchemy as sa

from rolegate.model.errors import Outage
from rolegate.store.sql import forks
from rolegate.store.sql.locks import LONGEST_WAIT
from rolegate.store.sql.sqlite_files import MOVED, OVERWRITTEN, SqliteFiles, all_three

_T = TypeVar("_T")

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

# Closing these would drop SQLite's locks, so they wait here to be used again.
_spare: list["_Handle"] = []
_spare_lock = threading.RLock()

_SHARED_LOCK = 0x40000002, 510  # in FILE; held by every process that has it open
_WRITE_LOCK, _CHECKPOINT_LOCK, _OPEN_LOCK = 120, 121, 128  # in FILE-shm
_READ_LOCKS = 123, 2  # in FILE-shm; they block a checkpoint, and a restart of the log
_INDEX_HEADER = 136  # bytes at the start of FILE-shm, which change with every commit
_SALT, _COPIED, _BEING_COPIED = slice(32, 40), slice(96, 100), slice(128, 132)
_IN_USE = 1 << 40  # rolegate's own lock, on both files, where SQLite locks nothing

# The first pages hold the counters that every change to a rule or a credential advances.
_CHECKSUMMED = 4 << 20  # bytes
_SETTLING = 2.0  # seconds that another process gets to finish opening or closing


class _Handle:
    """Takes read locks on byte ranges. Get one from `_take`. A length of 0 means all the rest."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        self._file = os.fstat(self.descriptor)

    def lock(self, start: int, length: int = 1, *, wait: bool = False) -> None:
        """Raises BlockingIOError if someone has a write lock there."""
        self._send(fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, fcntl.F_RDLCK, start, length)

    def unlock(self) -> None:
        self._send(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)

    def lock_for_process(self, start: int, length: int = 1) -> None:
        """Takes a POSIX read lock, as SQLite does. It replaces this process's write lock there."""
        self._send(fcntl.F_SETLK, fcntl.F_RDLCK, start, length)

    def unlock_for_process(self, start: int) -> None:
        self._send(fcntl.F_SETLK, fcntl.F_UNLCK, start, 1)

    def is_locked(self, start: int, length: int = 1) -> bool:
        """Returns whether the range has any lock other than this handle's own."""
        return self._send(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, length) != fcntl.F_UNLCK

    def _send(self, command: int, kind: int, start: int, length: int) -> int:
        request = _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
        return int(_FLOCK.unpack(fcntl.fcntl(self.descriptor, command, request))[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unlock()
        with _spare_lock:
            _spare.append(self)


def _take(path: Path) -> _Handle:
    file = path.stat()
    with _spare_lock:
        for handle in _spare:
            if os.path.samestat(file, handle._file):
                _spare.remove(handle)
                return handle
    return _Handle(path)


def _close_spare_handles() -> None:
    """Closes the spare handles on files that nobody has locked, so that no lock is lost."""
    with _spare_lock:
        for handle in [handle for handle in _spare if not handle.is_locked(0, 0)]:
            _spare.remove(handle)
            os.close(handle.descriptor)


def _after_fork() -> None:
    """Closes the spare handles in a child, which would otherwise share its parent's OFD locks."""
    while _spare:
        os.close(_spare.pop().descriptor)


os.register_at_fork(after_in_child=_after_fork)


class LockedFiles(SqliteFiles):
    """Also backs up SQLite's locks, and notices when the database is overwritten in place."""

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        super().__init__(path, connection)
        with ExitStack() as locks:
            self._database = locks.enter_context(_take(self._file))
            self._index = locks.enter_context(_take(self._shm))
            self._database.lock(*_SHARED_LOCK)
            self._index.lock(_OPEN_LOCK)
            self._database.lock(_IN_USE)
            self._index.lock(_IN_USE)
            self._locks = locks.pop_all()
        _, copied, being_copied = self._last_checkpoint()
        if copied != being_copied:  # as after a crash, which would hide an overwrite
            with suppress(sqlite3.Error):
                connection.execute("PRAGMA wal_checkpoint").fetchall()
        self._shm_path = os.fspath(self._shm)
        self._verified: object = None
        self._checkpoint = self._modified = self._contents = object()

    def version(self) -> object:
        """Runs before every check, so it makes only three system calls while nothing changes."""
        try:
            header = os.pread(self._index.descriptor, _INDEX_HEADER, 0)
            file = os.stat(self._path)
            found = header, file.st_ino, file.st_mtime_ns, os.stat(self._shm_path).st_ino
        except OSError:
            found = None
        if found is None or found != self._verified or self._fault:
            with forks.delayed(), self._lock:
                self._require_same_files()
                self._require_same_contents()
                self._verified = found
        return found or object()

    def read(self, statement: Callable[[], _T]) -> _T:
        """Repeats the query if a checkpoint ran meanwhile, which can corrupt an unlocked read."""
        while True:
            before = self._last_checkpoint()
            try:
                result = statement()
                if self._last_checkpoint() == before:
                    return result
            except sqlite3.DatabaseError:
                if self._last_checkpoint() == before:
                    raise

    @contextmanager
    def _begun(self, connection: sa.Connection, writes: bool) -> Iterator[None]:
        try:
            handle = _take(self._shm)
        except OSError as error:
            self._require_same_files()
            raise Outage(f"the database cannot be used: {error.strerror}") from None
        with handle, (_writing if writes else _reading)(connection, handle):
            yield

    def _close(self) -> None:
        # SQLite deletes the -wal and -shm files only if it finds no lock but its own.
        with suppress(OSError):
            self._database.lock_for_process(*_SHARED_LOCK)
            self._index.lock_for_process(_OPEN_LOCK)
        self._locks.close()
        super()._close()
        _close_spare_handles()

    def _last_checkpoint(self) -> tuple[bytes, bytes, bytes]:
        header = os.pread(self._index.descriptor, _INDEX_HEADER, 0)
        return header[_SALT], header[_COPIED], header[_BEING_COPIED]

    def _require_same_contents(self) -> None:
        """Raises Outage if the file changed without a checkpoint, since SQLite never does that."""
        before = self._last_checkpoint()
        file = os.fstat(self._database.descriptor)
        if (before, file.st_mtime_ns) == (self._checkpoint, self._modified):
            return
        start = os.pread(self._database.descriptor, min(file.st_size, _CHECKSUMMED), 0)
        contents = file.st_size, zlib.crc32(start)  # so that a mere `touch` does no harm
        _, copied, being_copied = after = self._last_checkpoint()
        if contents != self._contents and after == self._checkpoint and copied == being_copied:
            self._fault = OVERWRITTEN
            raise Outage(self._fault)
        self._checkpoint, self._modified, self._contents = before, file.st_mtime_ns, contents


@contextmanager
def _reading(connection: sa.Connection, handle: _Handle) -> Iterator[None]:
    handle.lock(*_READ_LOCKS, wait=True)
    connection.exec_driver_sql("BEGIN")
    yield


@contextmanager
def _writing(connection: sa.Connection, handle: _Handle) -> Iterator[None]:
    canary = _IN_USE + 1 + secrets.randbits(48)  # a POSIX lock that would be lost with SQLite's
    deadline = time.monotonic() + LONGEST_WAIT
    try:
        while not _begin_writing(connection, handle, canary):
            connection.commit()  # it is empty, and a rollback would edit the index unlocked
            handle.unlock()
            if time.monotonic() > deadline:
                raise Outage("the database cannot be used: this process keeps losing its locks")
        yield
        if not handle.is_locked(canary):
            # A commit can end in a checkpoint, and another may then have begun beside it. The
            # next writer would overwrite the log that the second one is still copying.
            handle.lock(_CHECKPOINT_LOCK, wait=True)
    finally:
        connection.rollback()  # of what was not committed, while the handle has the lock
        handle.unlock_for_process(canary)


def _begin_writing(connection: sa.Connection, handle: _Handle, canary: int) -> bool:
    """Begins a write and moves SQLite's write lock to `handle`, or returns False if it was lost.

    The handle cannot lock a byte that SQLite has locked for writing, so that lock is first turned
    into a read lock. Either kind keeps out every other writer.
    """
    handle.lock_for_process(canary)
    try:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        handle.lock_for_process(_WRITE_LOCK)
        handle.lock(_WRITE_LOCK)
    except (BlockingIOError, sa.exc.DatabaseError):  # with no locks, SQLite can misread a page
        if handle.is_locked(canary):
            raise
    return handle.is_locked(canary)


def require_one_set(path: Path) -> None:
    """Raises Outage if a running rolegate has some of these files open, but not all three."""
    file, wal, shm = all_three(path)
    deadline = time.monotonic() + _SETTLING
    while (used := _is_in_use(file)) != _is_in_use(shm) or (used and not wal.exists()):
        if time.monotonic() > deadline:
            raise Outage(MOVED)
        time.sleep(0.02)


def _is_in_use(file: Path) -> bool:
    with suppress(FileNotFoundError), _take(file) as handle:
        return handle.is_locked(_IN_USE)
    return False
