"""Why a request did not run, in the two forms that MCP has: a tool result, and an error."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

from google.protobuf.json_format import MessageToDict
from mcp import MCPError

from rolegate.client import AdminRefused, Caller, InvalidRequest, RolegateError, Unavailable
from rolegate.client.interface import PolicyClient
from rolegate.client.requests import Kind
from rolegate.v1.policy_pb2 import Refusal

logger = logging.getLogger("rolegate.mcp")

# Outside JSON-RPC's reserved range, whose codes the SDK sends with HTTP 400 or 404.
REFUSED = -31403
UNDECIDED = -31503


class Failure(MCPError):
    """`data` holds its parts, under the key that a tool result's `_meta` has them."""

    def result(self) -> dict[str, Any]:
        # Not structuredContent: clients hold that to the tool's output schema, even in an error.
        return {
            "content": [{"type": "text", "text": self.message}],
            "isError": True,
            "_meta": dict(self.data),
        }


class Refused(Failure):
    """The policy says no. `refusal` has the sentence and its parts."""

    def __init__(self, refusal: Refusal) -> None:
        parts = MessageToDict(refusal, preserving_proto_field_name=True)
        parts.pop("reason", None)  # `code` says the same
        super().__init__(REFUSED, refusal.message, {"rolegate/refusal": parts})
        self.refusal = refusal


def refused(code: str, sentence: str, *arguments: str) -> Refused:
    """A refusal that the guard makes itself, worded as the service words its own."""
    return Refused(Refusal(code=code, message=f"Refused ({code}): {sentence}", arguments=arguments))


def unknown_tool(name: str) -> Refused:
    """For a tool of the catalog's that this server lacks."""
    return refused("unknown_tool", f'there is no tool named "{name}"')


class Undecided(Failure):
    """There is no verdict, so nothing runs."""

    @classmethod
    def of(cls, code: str, message: str) -> Self:
        parts = {"code": code, "retryable": code == "unavailable"}
        return cls(UNDECIDED, message, {"rolegate/error": parts})


def undecided(error: RolegateError) -> Undecided:
    """The cause goes to the log: a model has no use for hosts and status codes."""
    if isinstance(error, InvalidRequest):
        return Undecided.of("invalid_request", f"Invalid request: {error}")
    if isinstance(error, Unavailable):
        logger.warning("access could not be checked: %s", error)
        return unavailable()
    return misconfigured(f"the service answered {error.code.name}: {error}")


def unavailable() -> Undecided:
    return Undecided.of(
        "unavailable", "Unavailable: access could not be checked just now. Try again shortly."
    )


def admin_failure(error: RolegateError) -> Failure:
    """Why a handler's request to AdminService failed."""
    if isinstance(error, AdminRefused):
        return Refused(error.refusal)
    if error.code.name in ("NOT_FOUND", "ALREADY_EXISTS", "FAILED_PRECONDITION"):
        return Undecided.of("invalid_request", f"Nothing was changed: {error}")
    return undecided(error)


def misconfigured(cause: str) -> Undecided:
    logger.error("access could not be checked: %s", cause)
    return Undecided.of(
        "misconfigured", "Access could not be checked. The server's log tells its operator why."
    )


_SECONDS_BETWEEN_LINES = 60


class ThrottledLog:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._quiet_until: dict[str, float] = {}
        self._unlogged: Counter[str] = Counter()

    def warn(self, topic: str, line: str) -> None:
        """Each topic gets one line a minute, and hides no other. Callers must not choose topics."""
        now = self._clock()
        if now < self._quiet_until.get(topic, now):
            self._unlogged[topic] += 1
            return
        self._quiet_until[topic] = now + _SECONDS_BETWEEN_LINES
        more = self._unlogged.pop(topic, 0)
        logger.warning("%s%s", line, f" ({more} more since the last such line)" if more else "")


_report_errors = ThrottledLog()


async def report_outcome(
    client: PolicyClient,
    caller: Caller,
    workspace: str,
    name: str,
    outcome: str,
    *,
    kind: Kind = "tool",
    call_id: str = "",
    argument: str = "",
) -> None:
    """It never fails, since the call has its answer either way."""
    try:
        await client.report_outcome(
            caller, workspace, name, outcome, kind=kind, call_id=call_id, argument=argument
        )
    except InvalidRequest:  # such as a workspace that is no valid name
        pass
    except RolegateError as error:
        _report_errors.warn(
            "outcome", f"the decision log was not told what became of a call: {error}"
        )
