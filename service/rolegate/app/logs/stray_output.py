"""Keeps what libraries and child processes write to standard error from waiting for its reader."""

import logging
import os
import select
import stat
import sys
import threading
import time
from functools import cache
from typing import Any, cast

from rolegate.app.logs.line_writer import LineWriter
from rolegate.app.logs.losses import SERVICE_LOG

_CHUNK = 64 * 1024
_PAUSE = 0.005  # seconds between chunks, so that a child that floods takes little of our time

_logger = logging.getLogger("rolegate")


def catch_stray_output() -> None:
    """Sends warnings and uncaught errors to `logging`, whose handler must never block."""

    def log(uncaught: Any) -> None:
        if not isinstance(uncaught.exc_value, SystemExit):
            _logger.error("internal error", exc_info=uncaught.exc_value)

    logging.captureWarnings(True)
    sys.unraisablehook = threading.excepthook = log
    # gRPC's core writes there for each failed handshake, and can only be silenced.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


def stderr_for_children() -> int | None:
    """Returns a descriptor for a child's standard error, or None if it can safely share ours."""
    try:
        mode = os.fstat(2).st_mode
    except OSError:
        return None
    return _relay().inlet if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) else None


def finish_children_output() -> None:
    """Before the process ends, passes on its children's last words."""
    if _relay.cache_info().currsize:
        _relay().finish()


class _Relay:
    """A pipe that is always read. It has its own buffer, so a child cannot crowd out our log."""

    def __init__(self) -> None:
        self._outlet, self.inlet = os.pipe()
        os.set_blocking(self._outlet, False)
        self._writer = LineWriter(SERVICE_LOG, sys.__stderr__, cast(Any, self))
        self._half_line, self._lock = b"", threading.Lock()
        threading.Thread(target=self._run, name="children's stderr", daemon=True).start()

    def error(self, event: str, **fields: object) -> None:
        """Takes the writer's report of lost lines."""
        _logger.warning("%s lines of the upstreams' standard error were lost", fields["lines"])

    def finish(self) -> None:
        self._copy(last=True)
        self._writer.finish()

    def _run(self) -> None:
        poll = select.poll()
        poll.register(self._outlet, select.POLLIN)
        while poll.poll():
            self._copy()
            time.sleep(_PAUSE)

    def _copy(self, *, last: bool = False) -> None:
        with self._lock:
            try:
                text = self._half_line + os.read(self._outlet, _CHUNK)
            except BlockingIOError:
                text = self._half_line
            lines, end, self._half_line = text.rpartition(b"\n")
            if self._half_line and (last or len(self._half_line) >= _CHUNK):
                lines, end, self._half_line = text, b"\n", b""
            if end:
                self._writer.write(lines + end)


_relay = cache(_Relay)
