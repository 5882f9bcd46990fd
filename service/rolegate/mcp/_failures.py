"""The reasons why a request does not run, and how they reach the client and the logs."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from google.protobuf.json_format import MessageToDict
from mcp import MCPError

from rolegate.client import Decision, InvalidRequest, RolegateError, Unavailable
from rolegate.common.metering import METERED_CODES
from rolegate.v1.policy_pb2 import Refusal

logger = logging.getLogger("rolegate.mcp")

# These lie outside JSON-RPC's reserved range, because the SDK sends reserved codes with HTTP 400 or
# 404, on which clients drop the connection.
REFUSED = -31403
UNDECIDED = -31503

SUSPENDED = "suspended"  # a refusal's code

_SECONDS_BETWEEN_LINES = 60


def is_permitted(decision: Decision) -> bool:
    """Returns whether the call would be allowed, but for the tool's limit and approval."""
    return decision.refusal is None or decision.refusal.code in METERED_CODES


class Failure(MCPError):
    """A request that did not run. `data` holds the machine-readable details."""

    def result(self) -> dict[str, Any]:
        """Returns this failure as the result of a tool call, with the details in `_meta`."""
        # Clients validate `structuredContent` against the tool's output schema, even in an error.
        return {
            "content": [{"type": "text", "text": self.message}],
            "isError": True,
            "_meta": dict(self.data),
        }


class Refused(Failure):
    """The policy refuses the call. `refusal` holds the message and its details."""

    def __init__(self, refusal: Refusal) -> None:
        parts = MessageToDict(refusal, preserving_proto_field_name=True)
        parts.pop("reason", None)  # `code` says the same
        super().__init__(REFUSED, refusal.message, {"rolegate/refusal": parts})
        self.refusal = refusal


def refused(code: str, sentence: str, *arguments: str) -> Refused:
    """Builds a refusal of the guard's own, in the same format as the service's."""
    return Refused(Refusal(code=code, message=f"Refused ({code}): {sentence}", arguments=arguments))


def unknown_tool(name: str) -> Refused:
    """Builds the refusal for a tool that is in the catalog but not on this server."""
    return refused("unknown_tool", f'there is no tool named "{name}"')


class Undecided(Failure):
    """The request failed without a refusal, for example because access could not be checked."""

    def __init__(self, code: str, message: str, *, retryable: bool = False) -> None:
        parts = {"code": code, "retryable": retryable}
        super().__init__(UNDECIDED, message, {"rolegate/error": parts})


def undecided(error: RolegateError) -> Undecided:
    """Converts a client error. Hosts and status codes go to the log, and not to the model."""
    if isinstance(error, InvalidRequest):
        return Undecided("invalid_request", f"Invalid request: {error}")
    if isinstance(error, Unavailable):
        logger.warning("access could not be checked: %s", error)
        return unavailable()
    return misconfigured(f"the service answered {error.code.name}: {error}")


def unavailable() -> Undecided:
    message = "Unavailable: access could not be checked just now. Try again shortly."
    return Undecided("unavailable", message, retryable=True)


def misconfigured(cause: str) -> Undecided:
    """Logs the cause for the operator, and returns a failure that does not reveal it."""
    logger.error("access could not be checked: %s", cause)
    message = "Access could not be checked. The server's log tells its operator why."
    return Undecided("misconfigured", message)


class ThrottledLog:
    """Logs warnings that callers can trigger at will, without letting them flood the log."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._quiet_until: dict[str, float] = {}
        self._unlogged: Counter[str] = Counter()

    def warn(self, topic: str, line: str) -> None:
        """Logs at most one line a minute per topic. Never take `topic` from a request."""
        now = self._clock()
        if now < self._quiet_until.get(topic, now):
            self._unlogged[topic] += 1
            return
        self._quiet_until[topic] = now + _SECONDS_BETWEEN_LINES
        more = self._unlogged.pop(topic, 0)
        logger.warning("%s%s", line, f" ({more} more since the last such line)" if more else "")


_report_errors = ThrottledLog()


@contextmanager
def logging_report_errors() -> Iterator[None]:
    """Wraps `report_outcome`, so that a failure to report is logged and does not fail the call."""
    try:
        yield
    except InvalidRequest:  # for example, the workspace's name is not valid
        pass
    except RolegateError as error:
        line = f"the decision log was not told what became of a call: {error}"
        _report_errors.warn("outcome", line)
