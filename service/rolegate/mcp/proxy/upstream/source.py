"""Where the upstream is, and how asking it can fail."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.metadata import version

from rolegate.mcp._failures import UNDECIDED, Failure, logger

MEBIBYTE = 1024 * 1024

# How the proxy introduces itself to an upstream or a token issuer.
CLIENT_INFO = {"name": "rolegate", "version": version("rolegate")}
USER_AGENT = "{name}/{version}".format_map(CLIENT_INFO)


@dataclass(frozen=True)
class Source:
    """A command that speaks MCP on stdio, or else a Streamable HTTP URL with its own headers."""

    command: Sequence[str] = ()
    url: str = ""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    discover: bool = True  # whether it may be sent `server/discover`
    largest_message: int = 32 * MEBIBYTE
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # beside the harmless ones


class UpstreamError(Exception):
    """`what` is for the caller. `why` is for the operator alone, and may name hosts and paths."""

    def __init__(self, what: str, why: str = "", *, sent: bool = True, status: int = 0) -> None:
        super().__init__(f"the upstream {what}: {one_line(why)}" if why else f"the upstream {what}")
        self.what = what
        self.why = why
        self.sent = sent  # false only if the request certainly did not run
        self.status = status

    def failure(self) -> Failure:
        parts = {"code": "upstream_unavailable", "retryable": not self.sent}
        advice = "The call may have run." if self.sent else "The call did not run."
        message = f"Unavailable: the server behind this proxy {self.what}. {advice}"
        return Failure(UNDECIDED, message, {"rolegate/error": parts})


def one_line(words: object) -> str:
    """The upstream's words must not forge a line of the log, or fill it."""
    text = " ".join(str(words)[:400].split()) or type(words).__name__
    return text if text.isprintable() else ascii(text)


def warn_once(words: str) -> None:
    """An oddity comes back with every list or call, and one line says it all."""
    _warn(one_line(words))


@lru_cache(maxsize=1000)
def _warn(words: str) -> None:
    logger.warning("%s", words)
