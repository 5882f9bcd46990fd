"""The proxy's log: plain lines on standard error, which never wait for their reader."""

import logging
import sys
from contextlib import suppress
from typing import Any, cast

from rolegate.app.logs.line_writer import LineWriter
from rolegate.app.logs.losses import SERVICE_LOG


class PlainLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._writer = LineWriter(SERVICE_LOG, sys.__stderr__, cast(Any, self))

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(TypeError, ValueError):  # a message that does not fit its arguments
            self._write(self.format(record))

    def flush(self) -> None:
        self._writer.finish()

    def error(self, event: str, **fields: object) -> None:
        """Takes the writer's report of lost lines."""
        self._write(f"{fields['lines']} lines of this log were lost")

    def _write(self, line: str) -> None:
        self._writer.write(f"{line}\n".encode(errors="backslashreplace"))
