"""Turns AuthZEN's question, "may they use this tool on that object?", into an ordinary call."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from rolegate.common.selectors import Fault, Step
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.catalog import Entry
from rolegate.model.errors import Malformed, Unanswerable
from rolegate.model.names import quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess, Request


def with_target_as_object(entry: Entry, request: Request, kind: str, value: str) -> Request:
    """Returns the call that a question with a target stands for. Raises Malformed.

    The target's properties count as arguments, where the entry binds them. If no arguments were
    sent and one binding is left, the target fills it. Otherwise the target must be granted too.
    """
    bound = _bound(entry, kind, request.properties) if request.properties else {}
    for key in bound.keys() & request.arguments.keys():
        if not _is_same(bound[key], request.arguments[key]):
            raise Malformed(f"{quoted(key)} differs between the arguments and the resource")
    arguments = {**bound, **request.arguments} if bound else request.arguments

    resolved = []
    # An entry may judge a resource by its properties alone, such as its owner.
    if not bound or any(binding.kind == kind for binding in entry.bindings):
        access = access_to(entry, kind)
        left = [binding for binding in entry.bindings if binding.steps[0].key not in bound]
        if request.selectors is not None and [binding.kind for binding in left] == [kind]:
            arguments = bound | _holding(left[0].steps, value)
        else:
            resolved = [ObjectAccess(kind, value, access)]

    # Only whole arguments let an optional one be absent, and can ask for an approval or use one.
    stated: Collection[str] | None = None
    if request.selectors is not None:
        stated = [
            binding.selector for binding in entry.objects if binding.steps[0].key in arguments
        ]
    elif entry.approval and value not in _named(entry, arguments, kind):
        stated = entry.selectors  # an approver would not see which object this is about
    return replace(
        request,
        target=None,
        arguments=arguments,
        selectors=stated,
        resolved=resolved,
        resolved_addresses=len(resolved) if kind == ADDRESS else 0,
    )


def access_to(entry: Entry, kind: str) -> Access:
    """Returns the least access with which a tool uses this kind. Raises Unanswerable."""
    found = {binding.access for binding in entry.bindings if binding.kind == kind}
    if not found:
        raise Unanswerable(f"{quoted(entry.name)} takes no object of the kind {quoted(kind)}")
    return READ if READ in found else WRITE


def _bound(entry: Entry, kind: str, properties: Mapping[str, object]) -> dict[str, object]:
    """Returns the properties that the entry binds, and that hold something.

    If it has one binding of the target's own kind, that is for the target's id.
    """
    own = [binding.steps[0].key for binding in entry.bindings if binding.kind == kind]
    keys = (key for key in entry.tree.below if own != [key])
    return {key: properties[key] for key in keys if properties.get(key) not in (None, "", [], {})}


def _is_same(one: object, other: object) -> bool:
    """5 is 5.0, but 1 is not true, though Python says so."""
    return repr(one) == repr(other) or ({type(one), type(other)} == {int, float} and one == other)


def _named(entry: Entry, arguments: Mapping[str, object], kind: str) -> list[str]:
    found: list[tuple[Fault | None, object]] = []
    for binding in entry.bindings:
        if binding.kind == kind:
            entry.tree.select(binding.steps, arguments, found)
    return [str(given) for fault, given in found if fault is None]


def _holding(steps: tuple[Step, ...], value: str) -> dict[str, object]:
    """Builds arguments in which `steps` find this value and no other."""
    step, rest = steps[0], steps[1:]
    held: object = _holding(rest, value) if rest else value
    for _ in range(step.lists):
        held = [held]
    return {step.key: held}
