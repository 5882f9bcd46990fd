"""`report_outcome`, which every client and engine has."""

from typing import Any

from rolegate.client._values import Caller
from rolegate.client.requests import KIND_NUMBERS, Kind, describe
from rolegate.v1.policy_pb2 import ReportOutcomeRequest


class Reporting:
    def report_outcome(
        self: Any,
        caller: Caller,
        workspace: str,
        tool: str,
        outcome: str,
        *,
        kind: Kind = "tool",
        call_id: str = "",
        argument: str = "",
    ) -> None:
        """Tells the decision log what became of a call, if that is not what its last check said.

        `outcome` is "allowed" if the call ran, or else the code of its refusal. `argument` is the
        bound argument that the refusal is about.
        """
        request = _request(caller, workspace, kind, tool, outcome, call_id, argument)
        self.call(self.policy.ReportOutcome, request)


class AsyncReporting:
    async def report_outcome(
        self: Any,
        caller: Caller,
        workspace: str,
        tool: str,
        outcome: str,
        *,
        kind: Kind = "tool",
        call_id: str = "",
        argument: str = "",
    ) -> None:
        """See `Client.report_outcome`."""
        request = _request(caller, workspace, kind, tool, outcome, call_id, argument)
        await self.call(self.policy.ReportOutcome, request)


def _request(
    caller: Caller, workspace: str, kind: Kind, tool: str, outcome: str, call_id: str, argument: str
) -> ReportOutcomeRequest:
    fields = {"tool": tool, "outcome": outcome, "call_id": call_id, "argument": argument}
    return describe(ReportOutcomeRequest, caller, workspace, kind=KIND_NUMBERS[kind], **fields)
