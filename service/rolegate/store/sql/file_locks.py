"""Read locks on byte ranges that belong to one file handle instead of the process. Linux only.

SQLite uses POSIX locks, and a process loses all of those on a file as soon as it closes any handle
on it. Open file description (OFD) locks survive that, and conflict with POSIX locks even within one
process.
"""

import fcntl
import os
import struct
import threading
from pathlib import Path
from typing import Self

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

# Closing these would drop SQLite's locks, so they wait here to be used again.
_spare: list["Handle"] = []
_spare_lock = threading.RLock()


class Handle:
    """Get one from `take`, and give it back with `release`. A length of 0 means all the rest."""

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

    def release(self) -> None:
        self.unlock()
        with _spare_lock:
            _spare.append(self)

    def _send(self, command: int, kind: int, start: int, length: int) -> int:
        request = _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
        return int(_FLOCK.unpack(fcntl.fcntl(self.descriptor, command, request))[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def take(path: Path) -> Handle:
    file = path.stat()
    with _spare_lock:
        for handle in _spare:
            if os.path.samestat(file, handle._file):
                _spare.remove(handle)
                return handle
    return Handle(path)


def close_spare_handles() -> None:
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
