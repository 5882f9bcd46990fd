"""Between the client's values and the model's."""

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
    """Raises Malformed, also for a value that the client could not have sent."""
    caller, workspace, tool, arguments, resolved, of_objects, kind, confirmed, audit_only = check[
        :9
    ]
    try:
        addresses, objects = _read_resolved(check) if (resolved, of_objects) != _NONE else _NONE
        "".join((workspace, tool, *caller.groups, *(caller.scopes or ()))).encode()
        who = caller_of(
            caller.user, caller.scopes, caller.app, caller.token, caller.resource, caller.groups
        )
        known = kind if kind in KINDS else None
        request = request_of(who, workspace, tool, dict(arguments or ()), addresses, objects, known)
        request.call_id = call_id_of(check.call_id) if check.call_id else ""
    except (TypeError, UnicodeError) as error:
        raise Malformed(f"the check cannot be read: {error}") from None
    request.selectors = () if arguments is None else None
    request.confirmed, request.audit_only = confirmed is True, audit_only is True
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
    if isinstance(outcome, Malformed):
        raise outcome
    refusal = None
    if outcome.refusal is not None:
        messages.write_refusal(refusal := policy_pb2.Refusal(), outcome.refusal)
    return client.Decision(outcome.allowed, refusal, outcome.request.caller.user, outcome.revision)
