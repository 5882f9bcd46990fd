"""Converts between model values and the messages of rolegate.v1. Readers raise Malformed.

`caller_of` and `request_of` take plain values, for the transports that have no such messages.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from hashlib import sha256
from typing import cast, get_args

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct, Value
from google.protobuf.timestamp_pb2 import Timestamp

from rolegate.model import limits, names
from rolegate.model.addresses import READ, WRITE, Access, pattern
from rolegate.model.callers import Caller, Claim
from rolegate.model.catalog import Entry, Kind
from rolegate.model.decision import Refusal, RefusalCode
from rolegate.model.errors import Malformed
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess, Request
from rolegate.store.credentials.secret import KEY_PREFIX, digest
from rolegate.v1 import common_pb2, policy_pb2

_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch
_OUTCOME = re.compile("[a-z_]{1,40}").fullmatch
GROUP_SOURCE_NUMBERS = {
    "rule": common_pb2.GROUP_SOURCE_RULE,
    "scim": common_pb2.GROUP_SOURCE_SCIM,
    "sign_in": common_pb2.GROUP_SOURCE_SIGN_IN,
    "asserted": common_pb2.GROUP_SOURCE_ASSERTED,
}
ACCESS_NUMBERS = {READ: common_pb2.ACCESS_READ, WRITE: common_pb2.ACCESS_WRITE}
_ACCESS = {number: access for access, number in ACCESS_NUMBERS.items()}
KIND_NUMBERS = {kind: policy_pb2.Kind.Value(f"KIND_{kind.upper()}") for kind in get_args(Kind)}
KINDS_BY_NUMBER: dict[int, Kind] = {number: kind for kind, number in KIND_NUMBERS.items()}
KINDS_BY_NUMBER[policy_pb2.KIND_UNSPECIFIED] = "tool"

# Looking up a message's method costs as much as calling it, and these run for every check.
_caller_has = policy_pb2.Caller.HasField
_check_has = policy_pb2.CheckInvokeRequest.HasField


def caller_of(
    user: str,
    scopes: Collection[str] | None,
    app: str | None,
    token: str,
    resource: str,
    groups: Collection[str] = (),
) -> Caller:
    if len(groups) > limits.GROUPS:
        raise Malformed(f"groups are over the limit of {limits.GROUPS:,}")
    narrowed = None if scopes is None else scopes_of(scopes)
    if token:
        if user or app is not None:
            raise Malformed("a caller with a token has no user or app; the token says both")
        if token.startswith(KEY_PREFIX):
            return Caller.claiming(Claim(narrowed, key_hash=digest(token)))
        return Caller.claiming(Claim(narrowed, token_hash=digest(token), resource=resource))
    if not user:
        raise Malformed("the caller needs a user or a token")
    if app is not None:
        return Caller.claiming(Claim(narrowed, user=names.user(user), app=names.name(app, "app")))
    return Caller(names.user(user), narrowed, None, None, None, groups)


def scopes_of(scopes: Collection[str]) -> frozenset[str]:
    if len(scopes) > limits.SCOPES:
        raise Malformed(f"scopes are over the limit of {limits.SCOPES:,}")
    return frozenset(scopes)


def read_allowlist(allowlist: common_pb2.AddressAllowlist) -> dict[str, str]:
    """Maps each item, as it was sent, to its canonical pattern."""
    if len(allowlist.addresses) > limits.ADDRESSES:
        limit = f"over the limit of {limits.ADDRESSES} addresses"
        raise Malformed(f"the allowlist is {limit}", plain=f"that list is {limit}")
    return {sent: pattern(sent) for sent in allowlist.addresses}


def call_id_of(text: str) -> str:
    if not _CALL_ID(text):
        raise Malformed('call_id takes up to 64 letters, digits, "-" and "_"')
    return text


def request_of(
    caller: Caller,
    workspace: str,
    name: str,
    arguments: Mapping[str, object],
    addresses: Sequence[tuple[str, Access]],
    objects: Sequence[ObjectAccess],
    kind: Kind | None,
) -> Request:
    if not name:
        raise Malformed(f"{'permission' if kind == 'permission' else 'tool'} is empty")
    if kind is None:
        raise Malformed("kind is unknown")
    if len(objects) > limits.RESOLVED_OBJECTS:
        raise Malformed(f"resolved_objects is over the limit of {limits.RESOLVED_OBJECTS} objects")
    request = Request(caller, workspace, name, arguments, objects, kind)
    if addresses:
        if len(addresses) > limits.ADDRESSES:
            raise Malformed(f"resolved_addresses is over the limit of {limits.ADDRESSES} addresses")
        request.resolved = [*(ObjectAccess(ADDRESS, *pair) for pair in addresses), *objects]
        request.resolved_addresses = len(addresses)
    return request


def read_check(message: policy_pb2.CheckInvokeRequest) -> Request:
    resolved, objects = message.resolved_addresses, message.resolved_objects
    # A list that is long enough to be refused is cut, unless an approver may have to see it all.
    most = None if message.all_arguments else limits.OBJECTS + 1
    request = request_of(
        read_caller(message.caller),
        message.workspace,
        message.tool,
        _read_arguments(message.arguments, most) if _check_has(message, "arguments") else {},
        [(entry.address, read_access(entry.access)) for entry in resolved] if resolved else (),
        _read_objects(objects[: limits.RESOLVED_OBJECTS + 1]) if objects else (),
        KINDS_BY_NUMBER.get(message.kind),
    )
    request.pruned, request.confirmed = message.pruned, message.confirmed
    request.audit_only, request.probe = message.audit_only, message.probe
    request.drops_empty, request.preliminary = message.drops_empty, message.preliminary
    if message.recheck:
        request.recheck = request.approved = True
    if call_id := message.call_id:
        request.call_id = call_id_of(call_id)
    if message.all_arguments:
        request.selectors = None
    elif selectors := message.selectors:
        request.selectors, request.exact_booleans = frozenset(selectors[:]), message.exact_booleans
    return request


def read_outcome(message: policy_pb2.ReportOutcomeRequest) -> tuple[Request, Refusal | None]:
    if not _OUTCOME(message.outcome):
        raise Malformed('outcome is "allowed", or a code of up to 40 lower-case letters and "_"')
    if message.kind not in KINDS_BY_NUMBER:
        raise Malformed("kind is unknown")
    request = Request(
        read_caller(message.caller),
        message.workspace and names.workspace(message.workspace),
        message.tool,
        kind=KINDS_BY_NUMBER[message.kind],
        call_id=message.call_id and call_id_of(message.call_id),
        reported=True,
    )
    if message.outcome == "allowed":
        return request, None
    arguments = (message.argument[: limits.NAME],) if message.argument else ()
    return request, Refusal(cast(RefusalCode, message.outcome), "", arguments=arguments)


def read_caller(message: policy_pb2.Caller) -> Caller:
    token, groups = message.token, message.groups
    return caller_of(
        message.user,
        message.scopes.permissions[: limits.SCOPES + 1] if _caller_has(message, "scopes") else None,
        message.app if _caller_has(message, "app") else None,
        token,
        token and message.resource,
        groups[: limits.GROUPS + 1] if groups else (),
    )


def _read_objects(uses: Iterable[common_pb2.ObjectAccess]) -> list[ObjectAccess]:
    return [ObjectAccess(use.kind, use.object, read_access(use.access)) for use in uses]


def read_access(number: common_pb2.Access.ValueType) -> Access:
    if number not in _ACCESS:
        raise Malformed("access must be ACCESS_READ or ACCESS_WRITE")
    return _ACCESS[number]


def _read_arguments(arguments: Struct, most: int | None) -> dict[str, object]:
    fields, values = arguments.fields, {}
    for name in fields:
        values[name] = fields[name].string_value or _value(fields[name], most)
    return values


def _value(value: Value, most: int | None) -> object:
    """Converts a Value to JSON's types. It keeps the first `most` items of each list."""
    match value.WhichOneof("kind"):
        case "string_value":
            return ""
        case "number_value":
            return value.number_value
        case "struct_value":
            return _read_arguments(value.struct_value, most)
        case "null_value" | None:
            return None
        case "list_value":
            items = value.list_value.values[:most]
            return [item.string_value or _value(item, most) for item in items]
    return value.bool_value


def read_time(time: Timestamp) -> datetime:
    try:
        return time.ToDatetime(UTC)
    except ValueError:
        raise Malformed("expire_time is not a valid time") from None


def read_search(search: str) -> str:
    """Returns the search text case-folded, to be compared with case-folded names."""
    return names.label(search, "search").casefold()


def fingerprint(text: str, *parts: Message) -> str:
    encoded = (part.SerializeToString(deterministic=True) for part in parts)
    return sha256(b"".join((text.encode(), *encoded))).hexdigest()


@lru_cache(maxsize=1024)
def refusal_message(refusal: Refusal) -> policy_pb2.Refusal:
    """Returns a cached message, which callers must copy and not change."""
    return policy_pb2.Refusal(
        message=refusal.message,
        reason=policy_pb2.RefusalReason.Value(f"REFUSAL_REASON_{refusal.code.upper()}"),
        code=refusal.code,
        roles=refusal.roles,
        permission=refusal.permission,
        missing_permissions=refusal.missing,
        address=refusal.address,
        access=ACCESS_NUMBERS[refusal.access] if refusal.access else common_pb2.ACCESS_UNSPECIFIED,
        arguments=refusal.arguments,
        selectors=refusal.selectors,
        kind=refusal.kind,
        all_arguments=refusal.all_arguments,
        retry_after=_duration(refusal.retry_after) if refusal.retry_after else None,
        approval_id=refusal.approval_id,
    )


def write_refusal(message: policy_pb2.Refusal, refusal: Refusal) -> None:
    if not (refusal.address or refusal.object or refusal.objects):
        message.CopyFrom(refusal_message(refusal))
        return
    # Addresses and objects seldom repeat, so only the other parts are cached.
    code, _, roles, permission, missing, address, access, arguments = refusal[:8]
    kind, value, used = refusal.kind, refusal.object, refusal.objects
    shared = Refusal(code, "", roles, permission, missing, "", access, arguments, (), kind)
    message.CopyFrom(refusal_message(shared))
    message.message, message.address, message.object = refusal.message, address, value
    if used:
        message.objects.extend(map(object_message, used))


def object_message(use: ObjectAccess) -> common_pb2.ObjectAccess:
    access = ACCESS_NUMBERS[use.access]
    return common_pb2.ObjectAccess(kind=use.kind, object=use.object, access=access)


def time_message(time: datetime | None) -> Timestamp | None:
    if time is None:
        return None
    message = Timestamp()
    message.FromDatetime(time)
    return message


def _duration(seconds: float) -> Duration:
    message = Duration()
    message.FromTimedelta(timedelta(seconds=seconds))
    return message


def scopes_message(scopes: Iterable[str] | None) -> common_pb2.Scopes | None:
    return None if scopes is None else common_pb2.Scopes(permissions=sorted(scopes))


def allowlist_message(addresses: Iterable[str] | None) -> common_pb2.AddressAllowlist | None:
    return None if addresses is None else common_pb2.AddressAllowlist(addresses=sorted(addresses))


def tool_message(entry: Entry) -> policy_pb2.Tool:
    return policy_pb2.Tool(
        name=entry.name,
        address_arguments=[argument for argument, _ in entry.addresses],
        requires=entry.requires,
        selectors=entry.selectors,
        confirm=entry.confirm,
        limits=map(str, entry.rates),
        approval=entry.approval is not None,
        approval_selectors=entry.approval_selectors,
    )
