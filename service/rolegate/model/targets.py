"""Turns AuthZEN's question, "may they use this tool on that object?", into an ordinary call."""

from dataclasses import replace

from rolegate.common.selectors import Step
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.catalog import Entry
from rolegate.model.errors import Unanswerable
from rolegate.model.names import quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess, Request


def with_target_as_object(entry: Entry, request: Request, kind: str, value: str) -> Request:
    """Returns the request with its target as an object that the call uses. Raises Unanswerable.

    If the tool has just one binding and no arguments were sent, the target becomes that argument.
    Otherwise the target must be granted in addition to whatever the arguments name.
    """
    access = access_to(entry, kind)
    if not binds_one(entry) or request.selectors is None:
        resolved, is_address = [ObjectAccess(kind, value, access)], int(kind == ADDRESS)
        return replace(request, target=None, resolved=resolved, resolved_addresses=is_address)
    (only,) = entry.bindings
    return replace(request, target=None, arguments=_holding(only.steps, value), selectors=None)


def binds_one(entry: Entry) -> bool:
    return len(entry.bindings) == 1


def access_to(entry: Entry, kind: str) -> Access:
    """Returns the least access with which a tool uses this kind. Raises Unanswerable."""
    found = {binding.access for binding in entry.bindings if binding.kind == kind}
    if not found:
        raise Unanswerable(f"{quoted(entry.name)} takes no object of the kind {quoted(kind)}")
    return READ if READ in found else WRITE


def _holding(steps: tuple[Step, ...], value: str) -> dict[str, object]:
    """Builds arguments in which `steps` find this value and no other."""
    step, rest = steps[0], steps[1:]
    held: object = _holding(rest, value) if rest else value
    for _ in range(step.lists):
        held = [held]
    return {step.key: held}
