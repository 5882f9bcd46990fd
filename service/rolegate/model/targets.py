"""Turns "this tool, on that object" into an ordinary call."""

from dataclasses import replace

from rolegate.common.selectors import Step
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.catalog import Binding, Entry
from rolegate.model.errors import Unanswerable
from rolegate.model.names import quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess, Request


def aimed(entry: Entry, request: Request, kind: str, value: str) -> Request:
    """The request without its target. Raises Unanswerable.

    The object stands in for the arguments only if it is all that the tool binds. Otherwise it must
    be granted beside all that the arguments name.
    """
    access = access_to(entry, kind)
    if not binds_one(entry) or request.selectors is None:
        resolved, is_address = [ObjectAccess(kind, value, access)], int(kind == ADDRESS)
        return replace(request, target=None, resolved=resolved, resolved_addresses=is_address)
    (only,) = _bindings(entry)
    return replace(request, target=None, arguments=_holding(only.steps, value), selectors=None)


def binds_one(entry: Entry) -> bool:
    return len(entry.addresses) + len(entry.objects) == 1


def access_to(entry: Entry, kind: str) -> Access:
    """The least with which the tool uses an object of this kind. Raises Unanswerable."""
    found = {binding.access for binding in _bindings(entry) if binding.kind == kind}
    if not found:
        raise Unanswerable(f"{quoted(entry.name)} takes no object of the kind {quoted(kind)}")
    return READ if READ in found else WRITE


def _bindings(entry: Entry) -> list[Binding]:
    addresses = (Binding(name, (Step(name),), ADDRESS, access) for name, access in entry.addresses)
    return [*addresses, *entry.objects]


def _holding(steps: tuple[Step, ...], value: str) -> dict[str, object]:
    """The arguments in which `steps` find this value and no other."""
    step, rest = steps[0], steps[1:]
    held: object = _holding(rest, value) if rest else value
    for _ in range(step.lists):
        held = [held]
    return {step.key: held}
