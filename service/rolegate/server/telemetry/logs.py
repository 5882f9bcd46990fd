"""The service's own log, on standard error: JSON lines, or readable lines on a terminal."""

import logging
import os
import sys
from contextlib import suppress
from functools import cache
from typing import NoReturn

import structlog
from structlog.typing import EventDict, Processor

from rolegate.app.logs.line_writer import LineWriter
from rolegate.app.logs.losses import SERVICE_LOG
from rolegate.app.logs.stray_output import catch_stray_output

log = structlog.get_logger()


@cache
def standard_error() -> LineWriter:
    return LineWriter(SERVICE_LOG, sys.__stderr__, log)


def configure_logs(level: str) -> None:
    writer = standard_error()

    def add_pid(_: object, __: str, event: EventDict) -> EventDict:
        return {**event, "pid": os.getpid()}

    def write(_: object, __: str, rendered: object) -> NoReturn:
        writer.write(f"{rendered}\n".encode(errors="backslashreplace"))
        raise structlog.DropEvent

    render: list[Processor] = (
        [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
        if os.isatty(2)
        else [add_pid, structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    )
    lowest = logging.getLevelNamesMapping()[level.upper()]
    # This bypasses the `logging` module, since building a Casbin enforcer reconfigures that.
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            *render,
            write,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(lowest),
        logger_factory=structlog.ReturnLoggerFactory(),
    )
    # Redirect whatever else writes to standard error, since it would block if nobody reads that.
    logging.basicConfig(handlers=[_Libraries(logging.WARNING)], force=True)
    catch_stray_output()


class _Libraries(logging.Handler):
    """Puts what libraries log into the service's log."""

    def emit(self, record: logging.LogRecord) -> None:
        level = logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING
        with suppress(TypeError, ValueError):  # a message that does not fit its arguments
            log.log(level, record.getMessage(), logger=record.name, exc_info=record.exc_info)
