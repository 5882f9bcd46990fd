"""Writes a log's lines without waiting for a reader or raising, and counts the lines it loses."""

import errno
import fcntl
import os
import select
import stat
import sys
import termios
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Condition, Lock, Thread
from typing import TYPE_CHECKING, TextIO

from rolegate.app.logs.losses import Losses

if TYPE_CHECKING:
    from rolegate.store.source import Logger

BUFFER_BYTES = 4 * 1024 * 1024
_BACKLOG = BUFFER_BYTES // 4
_PACE = 20e6  # bytes a second, well below what the thread can send
_LAST_WAIT = 1.0  # seconds
_PIPE_BYTES = 64 * 1024  # what an empty pipe takes without waiting
_TURN_TRIES = 500  # about a second

# `lockf` tells only processes apart, and both logs of one process may share a pipe.
_THREAD_TURNS: defaultdict[tuple[int, int], Lock] = defaultdict(Lock)


class LineWriter:
    """Writes to a regular file directly, and to a pipe, socket or terminal from a thread.

    `target` is a path, a standard stream, or None for a stream that was closed. Losses are reported
    to `log` under `name`. The constructor raises OSError if the path cannot be opened.
    """

    def __init__(self, name: str, target: str | TextIO | None, log: "Logger") -> None:
        self.gaps = 0  # increases after a loss or a rotation, when readers may lack earlier lines
        self._losses = Losses(name, log)
        self._closed = False
        self._name = name
        self._path = target if isinstance(target, str) else None
        self._file: _Output | None = None  # None until a FIFO has a reader
        self._changed = Condition()
        self._buffer = bytearray()
        self._thread: Thread | None = None
        if isinstance(target, str):
            self._open(target)
        else:
            self._file = _Output(
                os.dup(target.fileno()) if target else os.open(os.devnull, os.O_WRONLY)
            )

    def write(self, lines: bytes) -> None:
        """Writes whole lines. Any thread may call this."""
        if sys.is_finalizing():  # other threads have stopped, so waiting for one would hang
            return
        with self._changed:
            if self._file and self._file.is_regular and not self._buffer:
                self._note(*self._file.write(lines))
                return
            if self._closed:
                self._note(lines.count(b"\n"), "it is closed")
                return
            fits = lines.rfind(b"\n", 0, BUFFER_BYTES - len(self._buffer)) + 1
            self._buffer += lines[:fits]
            if self._thread is None:
                self._thread = Thread(target=self._send, name=self._name, daemon=True)
                self._thread.start()
            self._changed.notify_all()
            if fits < len(lines):
                self._note(lines.count(b"\n", fits), "its reader is not keeping up")
            if len(self._buffer) > _BACKLOG and self._file and self._file.is_ready(0):
                # The reader has room, so the thread is short of the GIL. Lend it for a moment.
                self._changed.wait_for(lambda: len(self._buffer) <= _BACKLOG, len(lines) / _PACE)

    def count_losses(self, count: Callable[[int], None]) -> None:
        with self._changed:
            self._losses.count_with(count)

    def follow_rotation(self) -> None:
        """Opens the path again if the file has been moved away, or a FIFO had no reader."""
        if (path := self._path) is None:
            return
        with suppress(OSError):
            if self._file and os.path.samestat(os.stat(path), self._file.status):
                return
        with suppress(OSError):
            self._open(path)

    def finish(self) -> None:
        """Before the process ends, gives the reader a moment to take what is left."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._buffer, _LAST_WAIT):
                self._note(self._buffer.count(b"\n"), "its reader is not keeping up")
            self._losses.report()

    def close(self) -> None:
        """Finishes, stops the thread and closes a pipe. A regular file still accepts late lines."""
        self.finish()
        with self._changed:
            self._closed, self._path = True, None
            self._buffer.clear()
            if self._file and not self._file.is_regular:
                self._file = None
            self._changed.notify_all()

    def _open(self, path: str) -> None:
        file = None
        try:
            # Without O_NONBLOCK, opening a FIFO would wait for its reader.
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
            file = _Output(os.open(path, flags, 0o600))
        except OSError as error:
            if error.errno != errno.ENXIO or not stat.S_ISFIFO(os.stat(path).st_mode):
                raise
        with self._changed:
            self._file = file
            self.gaps += 1
            self._changed.notify_all()

    def _send(self) -> None:
        while not self._closed:
            with self._changed:
                file = self._changed.wait_for(lambda: self._closed or (self._buffer and self._file))
            if isinstance(file, _Output) and file.is_ready(500):  # times out to notice a rotation
                with file.turn() as room:
                    lines = self._first_lines(room)
                    lost, cause = file.write(lines)
                with self._changed:
                    del self._buffer[: len(lines)]
                    if lost or not self._buffer:
                        self._note(lost, cause)
                    self._changed.notify_all()

    def _first_lines(self, room: int) -> bytes:
        """Returns as many whole lines as fit in `room` bytes, and at least one."""
        with self._changed:
            end = self._buffer.rfind(b"\n", 0, room) + 1 or self._buffer.find(b"\n") + 1
            return bytes(self._buffer[:end])

    def _note(self, lost: int, cause: str) -> None:
        if lost:
            self.gaps += 1
            self._losses.add(lost, cause)
        else:
            self._losses.report()


class _Output:
    """A file, pipe, socket or terminal that several processes write to, without mixing lines.

    It owns the descriptor, and closes it when it is garbage collected.
    """

    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.status = os.fstat(descriptor)
        self.is_regular = stat.S_ISREG(self.status.st_mode)
        self._descriptor = descriptor
        self._torn = False  # whether our own last write ended in the middle of a line
        self._turn_is_stuck = False
        self._reader: int | None = None
        if self.is_regular:
            with suppress(OSError):
                self._reader = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                weakref.finalize(self, os.close, self._reader).atexit = False

    def write(self, lines: bytes) -> tuple[int, str]:
        """Returns how many lines were lost, and why. It may block, except on a regular file."""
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
        """Waits for this writer's turn, and yields how many bytes it can write in one piece.

        A pipe splits a long write, so without turns another writer could break into a long line.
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
        """Returns False if the lock's holder seems to be stuck, or the output supports no locks."""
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
        """Reads the end of a regular file, since another process may have left half a line."""
        if self._reader is None:
            return self._torn
        size = os.lseek(self._reader, 0, os.SEEK_END)
        if not size or os.pread(self._reader, 1, size - 1) in (b"\n", b""):
            return False
        os.write(self._descriptor, b"")  # waits, if another worker is in the middle of its write
        return os.lseek(self._reader, 0, os.SEEK_END) == size
