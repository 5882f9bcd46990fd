"""Between the client's values and the model's."""

from collections.abc import Mapping

from rolegate import client
from rolegate.app import messages
from rolegate.app.checks import Outcome
from rolegate.app.requests import caller_of, request_of
from rolegate.client._requests import Kind, Resolved
from rolegate.model.addresses import READ, WRITE
from rolegate.model.catalog import KINDS
from rolegate.model.errors import Malformed
from rolegate.model.request import Request
from rolegate.v1 import policy_pb2


def read_request(
    caller: client.Caller,
    workspace: str,
    tool: str,
    arguments: Mapping[str, object] | None,
    resolved: Resolved,
    kind: Kind,
) -> Request:
    """Raises Malformed, also for a value that the client could not have sent."""
    try:
        looked_up = list(resolved)
        for text in (workspace, tool, *(address for address, _ in looked_up)):
            str.encode(text)
        if any(access not in (READ, WRITE) for _, access in looked_up):
            raise Malformed('access must be "read" or "write"')
        who = caller_of(caller.user, caller.scopes, caller.app, caller.token, caller.resource)
        return request_of(
            who, workspace, tool, dict(arguments or ()), looked_up, kind if kind in KINDS else None
        )
    except (TypeError, UnicodeError) as error:
        raise Malformed(f"the check cannot be read: {error}") from None


def client_decision(outcome: Outcome) -> client.Decision:
    if isinstance(outcome, Malformed):
        raise outcome
    refusal = None
    if outcome.refusal is not None:
        messages.write_refusal(refusal := policy_pb2.Refusal(), outcome.refusal)
    return client.Decision(outcome.allowed, refusal, outcome.request.caller.user, outcome.revision)
