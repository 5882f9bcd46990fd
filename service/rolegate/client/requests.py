"""The values that go into a check and come out of it, and the requests that clients send."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import Any, Literal, TypeVar

from google.protobuf.message_factory import GetMessageClass

from rolegate.client.errors import InvalidRequest
from rolegate.common.exact_json import exact_json
from rolegate.common.selectors import Tree
from rolegate.v1 import admin_pb2, common_pb2
from rolegate.v1 import policy_pb2 as pb

Kind = Literal["tool", "prompt", "resource", "permission"]
Access = Literal["read", "write"]
Resolved = Iterable[tuple[str, Access]]
ResolvedObjects = Iterable[tuple[str, str, Access]]
_About = TypeVar(
    "_About",
    pb.ListAllowedToolsRequest,
    pb.WhoAmIRequest,
    pb.ReportOutcomeRequest,
    pb.FilterRequest,
)

KIND_NUMBERS = {
    "tool": pb.KIND_UNSPECIFIED,
    "prompt": pb.KIND_PROMPT,
    "resource": pb.KIND_RESOURCE,
    "permission": pb.KIND_PERMISSION,
}
_ACCESS = {"read": common_pb2.ACCESS_READ, "write": common_pb2.ACCESS_WRITE}
_ADMIN_METHODS = admin_pb2.DESCRIPTOR.services_by_name["AdminService"].methods_by_name
_MAX_REMEMBERED = 10_000
_ASKS_FOR_ARGUMENTS = (pb.REFUSAL_REASON_ADDRESS_REQUIRED, pb.REFUSAL_REASON_OBJECT_REQUIRED)


class _Readable:
    """Lets an engine keep its reading of a Caller. Not being a field, it is never copied."""

    __slots__ = ("_as_read",)


@dataclass(frozen=True, slots=True)
class Caller(_Readable):
    """For whom a call is made: a `user` whom you have verified, or a key's or app's `token`.

    `scopes` narrows the user's role to these permissions. None narrows nothing, and an empty list
    leaves nothing. `app` goes with `user`, and names a connected app whose approval is then
    checked. `resource` goes with `token`, and is the URL to which the token was presented. `groups`
    are the user's groups that you have verified; they do not count for a key or an app.
    """

    user: str = ""
    _: KW_ONLY
    scopes: Sequence[str] | None = None
    app: str | None = None
    token: str = field(default="", repr=False)
    resource: str = ""
    groups: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.scopes, str):
            raise TypeError("`scopes` is a list of permissions, not one string")
        if isinstance(self.groups, str):
            raise TypeError("`groups` is a list of names, not one string")
        if type(self.groups) is not tuple:
            object.__setattr__(self, "groups", tuple(self.groups))
        if self.scopes is not None:
            object.__setattr__(self, "scopes", tuple(self.scopes))


@dataclass(frozen=True, slots=True)
class Decision:
    """A verdict, which is true only if the call is allowed. Otherwise `refusal` says why.

    `empty_selectors` and `preliminary` are set only if the check asked for them; see `check`.
    """

    allowed: bool
    refusal: pb.Refusal | None
    user: str
    revision: str
    empty_selectors: tuple[str, ...] = ()
    preliminary: bool = False

    def __bool__(self) -> bool:
        return self.allowed

    @property
    def retry_after(self) -> float:
        """For `rate_limited`, the seconds until the limit allows another call. Otherwise 0."""
        return self.refusal.retry_after.ToNanoseconds() / 1e9 if self.refusal else 0

    @property
    def approval_id(self) -> str:
        """For `approval_required` and `approval_denied`, the id of the call. Otherwise ""."""
        return self.refusal.approval_id if self.refusal else ""


@lru_cache(maxsize=1024)  # a frozen value is slow to make, and safe to share
def allowed_decision(user: str, revision: str) -> Decision:
    return Decision(True, None, user, revision)


def read_decision(response: pb.CheckInvokeResponse) -> Decision:
    """Returns the verdict. Raises InvalidRequest if the service found the check malformed."""
    allowed = response.allowed
    if not allowed and response.HasField("error"):
        raise InvalidRequest(response.error.message)
    refusal = None if allowed else response.refusal
    empty = tuple(selectors) if (selectors := response.empty_selectors) else ()
    return Decision(allowed, refusal, response.user, response.revision, empty, response.preliminary)


@dataclass(slots=True)
class Check:
    """The arguments of a call to `check`."""

    caller: Caller
    workspace: str
    tool: str
    arguments: Mapping[str, object] | None
    resolved: Resolved
    resolved_objects: ResolvedObjects
    kind: Kind = "tool"
    confirmed: bool = False
    audit_only: bool = False
    call_id: str = ""
    probe: bool = False
    recheck: bool = False
    preliminary: bool = False
    drops_empty: bool = False


class _Bound:
    """The arguments that a check of one tool must send.

    They are those that the catalog binds or, if a call can need `approval`, all of them.
    """

    def __init__(
        self, addresses: Iterable[str] = (), selectors: Iterable[str] = (), approval: bool = False
    ) -> None:
        self.addresses, self.selectors = frozenset(addresses), tuple(selectors)
        self.approval = approval
        self.tree = Tree.of(self.selectors, self.addresses)

    def fill(self, request: pb.CheckInvokeRequest, given: Mapping[str, object]) -> None:
        if self.approval and not request.recheck:
            # If they cannot all be sent, the service may still refuse the call for another reason.
            with suppress(ValueError):
                request.arguments.update(exact_json(given))
                request.all_arguments = True
                return
        kept: dict[str, Any] = {}
        if self.tree.below:
            # An absent address is sent as null, so that the service does not ask for it again.
            kept.update(dict.fromkeys(self.addresses) | self.tree.prune(given))
            request.arguments.update(kept)
        if given.keys() <= self.addresses and kept == given:
            request.all_arguments = True
            return
        request.pruned = True
        if self.selectors:
            request.selectors.extend(self.selectors)
            request.exact_booleans = True


_UNBOUND = _Bound()
_bound = lru_cache(maxsize=1024)(_Bound)  # every list of tools repeats the same bindings


class Bindings:
    """Remembers which arguments each tool binds, so that a check sends only those.

    If that knowledge is missing or stale, the service refuses the check and names the arguments
    that it needs. `amend` then adds them, and the client asks again.
    """

    def __init__(self) -> None:
        self._bound: dict[tuple[int, str], _Bound] = {}
        self._metered: set[tuple[int, str]] = set()

    def is_metered(self, request: pb.CheckInvokeRequest) -> bool:
        """Returns whether the tool had a limit or an approval when the client last heard of it."""
        return bool(self._metered) and _entry_key(request.kind, request.tool) in self._metered

    def note_metered(self, kind: int, tool: str, metered: bool) -> None:
        if not metered:
            self._metered.discard((kind, tool))
        elif len(self._metered) < _MAX_REMEMBERED:
            self._metered.add(_entry_key(kind, tool))

    def request(self, check: Check) -> pb.CheckInvokeRequest:
        try:
            request = pb.CheckInvokeRequest(
                workspace=check.workspace, tool=check.tool, kind=KIND_NUMBERS[check.kind]
            )
            if check.call_id:
                request.call_id = check.call_id
            fill_caller(request.caller, check.caller)
            for address, access in check.resolved:
                request.resolved_addresses.add(address=address, access=_ACCESS[access])
            for kind, value, access in check.resolved_objects:
                request.resolved_objects.add(kind=kind, object=value, access=_ACCESS[access])
        except (UnicodeError, TypeError, KeyError) as error:
            raise InvalidRequest(f"the check cannot be sent: {error}") from None
        request.confirmed, request.audit_only = check.confirmed is True, check.audit_only is True
        if check.probe is True:
            request.probe = True
        if check.recheck is True:
            request.recheck = True
        if check.preliminary is True:
            request.preliminary = True
        if check.drops_empty is True:
            request.drops_empty = True
        if check.arguments is not None:
            self._bound.get((request.kind, check.tool), _UNBOUND).fill(request, check.arguments)
        request.traceparent = _traceparent()
        return request

    def amend(
        self,
        request: pb.CheckInvokeRequest,
        response: pb.CheckInvokeResponse,
        arguments: Mapping[str, object] | None,
    ) -> bool:
        """Adds the arguments that the service asked for. Returns whether to ask again.

        Raises InvalidRequest if it asked for all of them, and they cannot be sent as they are.
        """
        refusal = response.refusal
        if arguments is None or refusal.reason not in _ASKS_FOR_ARGUMENTS:
            return False
        bound = self._remember(
            request.kind, request.tool, refusal.arguments, refusal.selectors, refusal.all_arguments
        )
        if not request.pruned:
            return False
        if is_last := bound.approval and not request.recheck:
            try:
                exact_json(arguments)
            except ValueError as error:
                if not request.audit_only:  # a dry run goes on, and logs the service's refusal
                    raise InvalidRequest(str(error)) from None
        else:
            sent = all(name in request.arguments.fields for name in bound.addresses)
            if sent and set(request.selectors).issuperset(bound.selectors):
                return False
        request.ClearField("arguments")
        request.ClearField("selectors")
        request.ClearField("pruned")
        bound.fill(request, arguments)
        if is_last:
            request.pruned = False
        return True

    def learn(self, listed: pb.ListAllowedToolsResponse) -> None:
        for kind, entries in (("tool", listed.tools), ("prompt", listed.prompts)):
            for entry in entries:
                needs = entry.address_arguments, entry.selectors, entry.approval
                self._remember(KIND_NUMBERS[kind], entry.name, *needs)
                self.note_metered(
                    KIND_NUMBERS[kind], entry.name, bool(entry.limits or entry.approval)
                )

    def _remember(
        self,
        kind: int,
        tool: str,
        addresses: Iterable[str],
        selectors: Iterable[str],
        approval: bool,
    ) -> _Bound:
        if len(self._bound) >= _MAX_REMEMBERED:
            self._bound.clear()
        bound = self._bound[kind, tool] = _bound(tuple(addresses), tuple(selectors), approval)
        return bound


def _entry_key(kind: int, name: str) -> tuple[int, str]:
    """Takes all resources as one, since a URI does not tell which entry it belongs to."""
    return kind, "" if kind == pb.KIND_RESOURCE else name


def describe(request_type: type[_About], caller: Caller, workspace: str, **fields: Any) -> _About:
    """Returns a request about one caller in one workspace."""
    with sendable():
        request = request_type(workspace=workspace, **fields)
        fill_caller(request.caller, caller)
    return request


def admin_request(method: str, **fields: Any) -> Any:
    """Returns the request for the RPC of AdminService that has this name."""
    with sendable():
        return GetMessageClass(_ADMIN_METHODS[method].input_type)(**fields)


@contextmanager
def sendable() -> Iterator[None]:
    """Raises InvalidRequest if protobuf rejects a value, such as None or invalid Unicode."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"the request cannot be sent: {error}") from None


def access_number(access: str) -> common_pb2.Access.ValueType:
    """Returns the proto's value for "read" or "write". Raises InvalidRequest for anything else."""
    if access not in ("read", "write"):
        raise InvalidRequest('access must be "read" or "write"')
    return _ACCESS[access]


def fill_caller(message: pb.Caller, caller: Caller) -> None:
    message.user = caller.user
    if caller.token:
        message.token = caller.token
        message.resource = caller.resource
    if caller.app is not None:
        message.app = caller.app
    if caller.groups:
        message.groups.extend(caller.groups)
    if caller.scopes is not None:
        message.scopes.SetInParent()  # or an empty list would arrive as "not narrowed"
        message.scopes.permissions.extend(caller.scopes)


def traced(metadata: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    """Returns the metadata with the current span's W3C traceparent added, if there is one."""
    parent = _traceparent()
    return (*metadata, ("traceparent", parent)) if parent else metadata


def _traceparent() -> str:
    # A front end that has not loaded OpenTelemetry has no span to join.
    if (trace := sys.modules.get("opentelemetry.trace")) is not None:
        span = trace.get_current_span().get_span_context()
        if span.is_valid:
            return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return ""
