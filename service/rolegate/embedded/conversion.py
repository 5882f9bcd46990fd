"""Converts a client's check into the model's request, and the model's decision back."""

from itertools import starmap

from rolegate import client
from rolegate.app import messages
from rolegate.app.checks import Outcome
from rolegate.app.requests import call_id_of, caller_of, request_of
from rolegate.client.requests import Check
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.catalog import KINDS
from rolegate.model.errors import Malformed
from rolegate.model.request import ObjectAccess, Request
from rolegate.v1 import policy_pb2

_NONE = (), ()


def read_request(check: Check) -> Request:
    """Raises Malformed if the check is invalid, or holds a value that a client could not send."""
    caller, workspace, tool, arguments = check.caller, check.workspace, check.tool, check.arguments
    looked_up = (check.resolved, check.resolved_objects) != _NONE
    try:
        addresses, objects = _read_resolved(check) if looked_up else _NONE
        # Like protobuf, this raises for anything that is not a string of valid Unicode.
        "".join((workspace, tool, *caller.groups, *(caller.scopes or ()))).encode()
        who = caller_of(
            caller.user, caller.scopes, caller.app, caller.token, caller.resource, caller.groups
        )
        kind = check.kind if check.kind in KINDS else None
        request = request_of(who, workspace, tool, dict(arguments or ()), addresses, objects, kind)
        request.call_id = call_id_of(check.call_id) if check.call_id else ""
    except (TypeError, UnicodeError) as error:
        raise Malformed(f"the check cannot be read: {error}") from None
    request.selectors = () if arguments is None else None
    request.confirmed, request.audit_only = check.confirmed is True, check.audit_only is True
    request.probe = check.probe is True
    return request


def _read_resolved(check: Check) -> tuple[list[tuple[str, Access]], list[ObjectAccess]]:
    addresses, objects = list(check.resolved), list(starmap(ObjectAccess, check.resolved_objects))
    for *texts, access in (*addresses, *objects):
        "".join(texts).encode()
        if access not in (READ, WRITE):
            raise Malformed('access must be "read" or "write"')
    return addresses, objects


def client_decision(outcome: Outcome) -> client.Decision:
    """Returns the verdict as a client would. Raises the outcome if it is an error."""
    if isinstance(outcome, Malformed):
        raise outcome
    refusal = None
    if outcome.refusal is not None:
        messages.write_refusal(refusal := policy_pb2.Refusal(), outcome.refusal)
    return client.Decision(outcome.allowed, refusal, outcome.request.caller.user, outcome.revision)
