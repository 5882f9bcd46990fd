"""Converts a client's check into the model's request, and the model's decision back."""

from itertools import starmap

from rolegate import client
from rolegate.app import messages
from rolegate.app.checks import Outcome
from rolegate.app.messages import call_id_of, caller_of, request_of
from rolegate.client.requests import Check
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.catalog import KINDS
from rolegate.model.errors import Malformed
from rolegate.model.request import ObjectAccess, Request
from rolegate.v1 import policy_pb2


def read_request(check: Check) -> Request:
    """Raises Malformed if the check is invalid, or holds a value that a client could not send."""
    caller, arguments = check.caller, check.arguments
    try:
        looked_up = check.resolved != () or check.resolved_objects != ()
        addresses, objects = _read_resolved(check) if looked_up else ((), ())
        # Like protobuf, these raise for anything that is not a string of valid Unicode.
        "".join((check.workspace, check.tool)).encode()
        if caller.groups or caller.scopes:
            "".join((*caller.groups, *(caller.scopes or ()))).encode()
        who = caller_of(
            caller.user, caller.scopes, caller.app, caller.token, caller.resource, caller.groups
        )
        given = dict(arguments or ())
        kind = check.kind if check.kind in KINDS else None
        request = request_of(who, check.workspace, check.tool, given, addresses, objects, kind)
        if check.call_id:
            request.call_id = call_id_of(check.call_id)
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
