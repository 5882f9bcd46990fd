"""Builds requests, leaving out every argument that the catalog does not bind."""

import sys
from collections.abc import Iterable, Mapping
from typing import Literal, TypeVar

from google.protobuf.struct_pb2 import NULL_VALUE, Value

from rolegate.client._errors import InvalidRequest
from rolegate.client._values import Caller
from rolegate.v1 import common_pb2, policy_pb2

Kind = Literal["tool", "prompt", "resource"]
Resolved = Iterable[tuple[str, Literal["read", "write"]]]
Described = TypeVar("Described", policy_pb2.ListAllowedToolsRequest, policy_pb2.WhoAmIRequest)

_KINDS = {
    "tool": policy_pb2.KIND_UNSPECIFIED,
    "prompt": policy_pb2.KIND_PROMPT,
    "resource": policy_pb2.KIND_RESOURCE,
}
_ACCESS = {"read": common_pb2.ACCESS_READ, "write": common_pb2.ACCESS_WRITE}
_MOST_REMEMBERED = 10_000
# The service's limits: it refuses anything longer, so the rest need not travel.
_MOST_ADDRESSES, _LONGEST_ADDRESS = 100, 1000


class Bindings:
    """Which arguments each tool binds, as last heard. If that is stale, the service says so."""

    def __init__(self) -> None:
        self._names: dict[tuple[int, str], tuple[str, ...]] = {}

    def request(
        self,
        caller: Caller,
        workspace: str,
        tool: str,
        arguments: Mapping[str, object] | None,
        resolved: Resolved,
        kind: Kind,
    ) -> policy_pb2.CheckInvokeRequest:
        try:
            request = policy_pb2.CheckInvokeRequest(
                workspace=workspace, tool=tool, kind=_KINDS[kind]
            )
            _fill(request.caller, caller)
            for address, access in resolved:
                request.resolved_addresses.add(address=address, access=_ACCESS[access])
        except (UnicodeError, TypeError, KeyError) as error:
            raise InvalidRequest(f"the check cannot be sent: {error}") from None
        if arguments:
            bound = self._names.get((request.kind, tool), ())
            _bind(request, bound, arguments)
            for name, value in arguments.items():
                if value is not None and name not in bound:
                    request.pruned = True
                    break
        request.traceparent = _traceparent()
        return request

    def amend(
        self,
        request: policy_pb2.CheckInvokeRequest,
        response: policy_pb2.CheckInvokeResponse,
        arguments: Mapping[str, object] | None,
    ) -> bool:
        """Adds the arguments that the service asked for. True if it is worth asking again."""
        refusal = response.refusal
        if not arguments or refusal.reason != policy_pb2.REFUSAL_REASON_ADDRESS_REQUIRED:
            return False
        self._remember(request.kind, request.tool, refusal.arguments)
        if not request.pruned:
            return False
        unsent = [name for name in refusal.arguments if name not in request.arguments.fields]
        _bind(request, unsent, arguments)
        return bool(unsent)

    def learn(self, listed: policy_pb2.ListAllowedToolsResponse) -> None:
        for kind, entries in (("tool", listed.tools), ("prompt", listed.prompts)):
            for entry in entries:
                self._remember(_KINDS[kind], entry.name, entry.address_arguments)

    def _remember(self, kind: int, tool: str, names: Iterable[str]) -> None:
        if len(self._names) >= _MOST_REMEMBERED:
            self._names.clear()
        self._names[kind, tool] = tuple(names)


def describe(request_type: type[Described], caller: Caller, workspace: str) -> Described:
    try:
        request = request_type(workspace=workspace)
        _fill(request.caller, caller)
    except (UnicodeError, TypeError) as error:
        raise InvalidRequest(f"the request cannot be sent: {error}") from None
    return request


def _fill(message: policy_pb2.Caller, caller: Caller) -> None:
    message.user = caller.user
    if caller.token:
        message.token = caller.token
        message.resource = caller.resource
    if caller.app is not None:
        message.app = caller.app
    if caller.scopes is not None:
        message.scopes.SetInParent()  # or an empty list would arrive as "not narrowed"
        message.scopes.permissions.extend(caller.scopes)


def _bind(
    request: policy_pb2.CheckInvokeRequest, names: Iterable[str], arguments: Mapping[str, object]
) -> None:
    """Sets every name, whatever it holds, so that none is asked for twice."""
    for name in names:
        value, field = arguments.get(name), request.arguments.fields[name]
        if value is None:
            field.null_value = NULL_VALUE
        elif isinstance(value, list | tuple):
            field.list_value.SetInParent()
            for item in value[: _MOST_ADDRESSES + 1]:
                _set_text(field.list_value.values.add(), item)
        else:
            _set_text(field, value)


def _set_text(field: Value, value: object) -> None:
    """What is not text travels as `false`, which the service refuses as no address."""
    if isinstance(value, str) and (value.isascii() or value.isprintable()):
        field.string_value = value[: _LONGEST_ADDRESS + 1]
    else:
        field.bool_value = False


def traced(metadata: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    parent = _traceparent()
    return (*metadata, ("traceparent", parent)) if parent else metadata


def _traceparent() -> str:
    # A front end that has not loaded OpenTelemetry has no span to join.
    if (trace := sys.modules.get("opentelemetry.trace")) is not None:
        span = trace.get_current_span().get_span_context()
        if span.is_valid:
            return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return ""
