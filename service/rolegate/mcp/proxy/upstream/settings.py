"""The upstream's settings, and the errors and warnings that it can cause."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.metadata import version

import httpx2

from rolegate.mcp._failures import logger

MEBIBYTE = 1024 * 1024

# How the proxy introduces itself to an upstream or a token issuer.
CLIENT_INFO = {"name": "rolegate", "version": version("rolegate")}
USER_AGENT = "{name}/{version}".format_map(CLIENT_INFO)

# Begins the log's lines about an upstream, where there are several servers to tell apart.
log_label: ContextVar[str] = ContextVar("rolegate_server", default="")


@dataclass(frozen=True)
class UpstreamSettings:
    """How to reach the upstream: a command that speaks MCP on stdio, or a Streamable HTTP URL."""

    command: Sequence[str] = ()
    url: str = ""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    discover: bool = True  # whether it may be sent `server/discover`
    largest_message: int = 32 * MEBIBYTE
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # extra variables
    folder: str | None = None  # where the command starts; by default, where rolegate did
    stderr: int | None = None  # a file descriptor for the command; by default, rolegate's own
    auth: httpx2.Auth | None = field(default=None, repr=False)  # for one person's upstream
    label: str = ""  # its `log_label`


class UpstreamError(Exception):
    """The upstream failed. The caller sees `what`; `why` may name hosts, and is only logged."""

    def __init__(self, what: str, why: str = "", *, sent: bool = True, status: int = 0) -> None:
        super().__init__(f"the upstream {what}: {one_line(why)}" if why else f"the upstream {what}")
        self.what = what
        self.why = why
        self.sent = sent  # false only if the request certainly did not run
        self.status = status


def one_line(words: object) -> str:
    """Shortens and escapes the upstream's text, so that it cannot forge or flood log lines."""
    text = " ".join(str(words)[:400].split()) or type(words).__name__
    return text if text.isprintable() else ascii(text)


def warn_once(words: str) -> None:
    """Logs a warning only once, since an upstream repeats its faults on every request."""
    _warn(log_label.get() + one_line(words))


@lru_cache(maxsize=1000)
def _warn(words: str) -> None:
    logger.warning("%s", words)
