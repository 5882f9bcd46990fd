"""The proxy's and the console's log: plain lines on standard error that never wait for a reader."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from rolegate.app.logs.line_writer import LineWriter
from rolegate.app.logs.losses import SERVICE_LOG
from rolegate.app.logs.stray_output import catch_stray_output, finish_children_output


@contextmanager
def plain_log(server: str | None = None) -> Iterator[None]:
    """Sets up logging, unless the process has already done so. Each line names `server`."""
    label = f" [{server}]" if server else ""
    layout = f"%(asctime)s %(levelname)s %(name)s{label}: %(message)s"
    logging.basicConfig(format=layout, handlers=[log := PlainLog()])
    if log in logging.root.handlers:
        catch_stray_output()
    try:
        yield
    finally:
        finish_children_output()
        log.flush()


class PlainLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._writer = LineWriter(SERVICE_LOG, sys.__stderr__, cast(Any, self))

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(TypeError, ValueError):  # a message that does not fit its arguments
            self.write(self.format(record))

    def flush(self) -> None:
        self._writer.finish()

    def error(self, event: str, **fields: object) -> None:
        """Takes the writer's report of lost lines."""
        self.write(f"{fields['lines']} lines of this log were lost")

    def write(self, line: str) -> None:
        self._writer.write(f"{line}\n".encode(errors="backslashreplace"))
