"""A file, pipe, socket or terminal that several writers share, each line on its own."""

import fcntl
import os
import select
import stat
import termios
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Lock

_PIPE_BYTES = 64 * 1024  # what an empty pipe takes without waiting
_TURN_TRIES = 500  # about a second

# `lockf` tells only processes apart, and both logs of one process may share a pipe.
_THREAD_TURNS: defaultdict[tuple[int, int], Lock] = defaultdict(Lock)


class LogFile:
    """It owns the descriptor, and closes it once no thread uses it."""

    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.status = os.fstat(descriptor)
        self.is_regular = stat.S_ISREG(self.status.st_mode)
        self._descriptor = descriptor
        self._torn = False  # by our own last write
        self._turn_is_stuck = False
        self._reader: int | None = None
        if self.is_regular:
            with suppress(OSError):
                self._reader = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                weakref.finalize(self, os.close, self._reader).atexit = False

    def write(self, lines: bytes) -> tuple[int, str]:
        """Returns how many of the lines were lost, and why. Only a regular file never waits."""
        data, done = lines, 0
        try:
            if self._ends_mid_line():
                data = b"\n" + lines
            while done < len(data):
                try:
                    done += os.write(self._descriptor, data[done:])
                except BlockingIOError:
                    self.is_ready(None)
        except OSError as error:
            if done:
                self._torn = not data.endswith(b"\n", 0, done)
            # A line that lacks only its line break gets it from the next write.
            return data.count(b"\n", done + 1), error.strerror or str(error)
        self._torn = False
        return 0, ""

    def is_ready(self, milliseconds: int | None) -> bool:
        """Waits until a write would begin, or fail, at once."""
        poll = select.poll()
        poll.register(self._descriptor, select.POLLOUT)
        return bool(poll.poll(milliseconds))

    @contextmanager
    def turn(self) -> Iterator[int]:
        """Gives the number of bytes that can now be written in one piece.

        A pipe splits a longer write, so writers take turns. That lets a long line through whole.
        """
        with _THREAD_TURNS[self.status.st_dev, self.status.st_ino]:
            if not self._lock():
                yield select.PIPE_BUF
                return
            try:
                yield _PIPE_BYTES if self._is_empty() else select.PIPE_BUF
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _lock(self) -> bool:
        """False if the worker that has the turn does not use it, or if there are no locks."""
        for _ in range(1 if self._turn_is_stuck else _TURN_TRIES):
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                if not self._turn_is_stuck:
                    time.sleep(0.002)
                    self.is_ready(None)  # a slow reader is not that worker's fault
            else:
                self._turn_is_stuck = False
                return True
        self._turn_is_stuck = True
        return False

    def _is_empty(self) -> bool:
        unread = termios.FIONREAD if stat.S_ISFIFO(self.status.st_mode) else termios.TIOCOUTQ
        try:
            return not any(fcntl.ioctl(self._descriptor, unread, bytes(4)))
        except OSError:
            return False

    def _ends_mid_line(self) -> bool:
        """A regular file is asked, since another worker or an earlier run may have torn a line."""
        if self._reader is None:
            return self._torn
        size = os.lseek(self._reader, 0, os.SEEK_END)
        if not size or os.pread(self._reader, 1, size - 1) in (b"\n", b""):
            return False
        os.write(self._descriptor, b"")  # waits, if another worker is in the middle of its write
        return os.lseek(self._reader, 0, os.SEEK_END) == size
