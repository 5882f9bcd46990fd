"""Writes a log's lines without ever waiting for a reader or raising, and counts those it loses."""

import errno
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Condition, Thread
from typing import TextIO

from rolegate.app.logs.log_file import LogFile
from rolegate.app.logs.losses import Losses
from rolegate.store.source import Logger

BUFFER_BYTES = 4 * 1024 * 1024
_BACKLOG = BUFFER_BYTES // 4
_PACE = 20e6  # bytes a second, well below what the thread can send
_LAST_WAIT = 1.0  # seconds


class LineWriter:
    """A regular file has each line when `write` returns. Anything else gets it from a thread.

    Losses are reported to `log`, under `name`. `target` is a path, or a standard stream, which is
    None if it was closed. Raises OSError if the path cannot be opened.
    """

    def __init__(self, name: str, target: str | TextIO | None, log: Logger) -> None:
        self.gaps = 0  # rises when a reader of the next line may lack earlier ones
        self._losses = Losses(name, log)
        self._closed = False
        self._name = name
        self._path = target if isinstance(target, str) else None
        self._file: LogFile | None = None  # None until a FIFO has a reader
        self._changed = Condition()
        self._buffer = bytearray()
        self._thread: Thread | None = None
        if isinstance(target, str):
            self._open(target)
        else:
            self._file = LogFile(
                os.dup(target.fileno()) if target else os.open(os.devnull, os.O_WRONLY)
            )

    def write(self, lines: bytes) -> None:
        """Takes whole lines, from any thread."""
        if sys.is_finalizing():  # no other thread runs any more, so to wait for one would hang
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
        """Finishes, and lets the thread and a pipe go. A regular file still takes a late line."""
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
            # Or opening a FIFO would wait for its reader.
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
            file = LogFile(os.open(path, flags, 0o600))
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
            if isinstance(file, LogFile) and file.is_ready(500):  # or look for a rotated one
                with file.turn() as room:
                    lines = self._first_lines(room)
                    lost, cause = file.write(lines)
                with self._changed:
                    del self._buffer[: len(lines)]
                    if lost or not self._buffer:
                        self._note(lost, cause)
                    self._changed.notify_all()

    def _first_lines(self, room: int) -> bytes:
        """As many as fit, and at least one."""
        with self._changed:
            end = self._buffer.rfind(b"\n", 0, room) + 1 or self._buffer.find(b"\n") + 1
            return bytes(self._buffer[:end])

    def _note(self, lost: int, cause: str) -> None:
        if lost:
            self.gaps += 1
            self._losses.add(lost, cause)
        else:
            self._losses.report()
