"""The service's own log, on standard error: JSON lines, or readable lines on a terminal."""

import logging
import os
import sys

import structlog


def configure_logs(level: str) -> None:
    def add_pid(
        _: object, __: str, event: structlog.typing.EventDict
    ) -> structlog.typing.EventDict:
        event["pid"] = os.getpid()
        return event

    render: list[structlog.typing.Processor] = (
        [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
        if sys.stderr.isatty()
        else [add_pid, structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    )
    # Apart from the `logging` module, which building a Casbin enforcer reconfigures.
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            *render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.getLevelNamesMapping()[level.upper()]
        ),
        # One write a line, so that workers' lines do not mix.
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
