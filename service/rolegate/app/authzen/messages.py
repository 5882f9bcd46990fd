"""Reads AuthZEN's JSON into requests, and encodes decisions as JSON. Readers raise Malformed."""

import json
from collections.abc import Mapping
from functools import lru_cache
from math import ceil
from typing import Any, NamedTuple

from rolegate.app.checks import Outcome
from rolegate.app.messages import call_id_of, caller_of
from rolegate.model import limits
from rolegate.model.callers import Caller
from rolegate.model.catalog import Kind
from rolegate.model.decision import Refusal
from rolegate.model.errors import Malformed, Unanswerable
from rolegate.model.names import quoted
from rolegate.model.request import Request

Json = Mapping[str, Any]

USER_TYPES = ("user", "identity")
# The MCP methods that use an entry of the catalog, each with its type of resource.
ENTRY_METHODS: dict[tuple[str, str], Kind] = {
    ("tools/call", "tool"): "tool",
    ("prompts/get", "prompt"): "prompt",
    ("resources/read", "resource"): "resource",
    ("resources/subscribe", "resource"): "resource",
    ("resources/unsubscribe", "resource"): "resource",
    ("completion/complete", "prompt"): "prompt",
    ("completion/complete", "resource"): "resource",
}

_ENTITIES = ("subject", "action", "resource")
_NOTHING: Json = {}
_ALLOWED = b'{"decision":true}'
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Action(NamedTuple):
    name: str
    arguments: Json | None = None  # None if the front end did not say


class Resource(NamedTuple):
    type: str
    id: str
    properties: Json = _NOTHING


def read_evaluation(workspace: str, body: Json) -> Request:
    action, resource = read_action(body), read_resource(body)
    context = optional_object(body, "context")
    request = question(read_subject(body), workspace, action, resource)
    if context:
        request.confirmed = context.get("confirmed") is True
        request.probe = context.get("probe") is True
        request.recheck = request.approved = context.get("recheck") is True
        if context.get("call_id") is not None:
            request.call_id = call_id_of(text(context, "context", "call_id"))
    return request


def question(caller: Caller, workspace: str, action: Action, resource: Resource) -> Request:
    type_, id_, properties = resource
    if kind := ENTRY_METHODS.get((action.name, type_)):
        request = Request(caller, workspace, id_, _NOTHING, (), kind)
    else:
        request = Request(caller, workspace, action.name, _NOTHING, target=(type_, id_))
        request.properties = properties
    if action.arguments is not None and kind != "resource":
        request.arguments, request.selectors = action.arguments, None
    return request


def evaluations_of(body: Json) -> list[Json]:
    """Returns each evaluation of a batch, with the batch's defaults filled in."""
    items = body.get("evaluations")
    if items is None:
        return []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise Malformed("evaluations must be a list of objects")
    if len(items) > limits.BATCH_CHECKS:
        raise Malformed(f"the batch is over the limit of {limits.BATCH_CHECKS:,} checks")
    defaults = {key: found for key in _ENTITIES if (found := optional_object(body, key))}
    # A default is examined once for each use, so a small request could cause a lot of work.
    repeated = sum(
        len(json.dumps(default)) * sum(key not in item for item in items)
        for key, default in defaults.items()
    )
    if repeated > limits.REQUEST_BYTES:
        raise Malformed(
            f"the defaults, counted for each evaluation that takes them, are over the limit of "
            f"{limits.REQUEST_BYTES:,} bytes"
        )
    defaults["context"] = optional_object(body, "context")
    return [defaults | item for item in items]


def read_subject(body: Json) -> Caller:
    subject = entity(body, "subject")
    type_, id_ = text(subject, "subject", "type"), text(subject, "subject", "id")
    scopes = app = None
    groups, resource = None, ""
    if properties := optional_object(subject, "properties", "subject."):
        # Leaving out these two widens the caller's access, so null is an error and not an absence.
        if "scopes" in properties:
            scopes = _texts(properties, "scopes")
        if "app" in properties:
            app = text(properties, "subject.properties", "app")
        if properties.get("groups") is not None:
            groups = _texts(properties, "groups")
        if properties.get("resource") is not None:
            resource = text(properties, "subject.properties", "resource")
    if type_ in USER_TYPES:
        return caller_of(id_, scopes, app, "", "", groups or ())
    if type_ == "token":
        return caller_of("", scopes, app, id_, resource)
    raise Unanswerable(f'subject.type {quoted(type_)} is not "user", "identity" or "token"')


def read_action(body: Json) -> Action:
    action = entity(body, "action")
    arguments = optional_object(action, "properties", "action.").get("arguments")
    if not (arguments is None or isinstance(arguments, dict)):
        raise Malformed("action.properties.arguments must be an object")
    return Action(text(action, "action", "name"), arguments)


def read_resource(body: Json) -> Resource:
    resource = entity(body, "resource")
    type_, id_ = text(resource, "resource", "type"), text(resource, "resource", "id")
    properties = resource.get("properties")
    return Resource(type_, id_, properties if isinstance(properties, dict) else _NOTHING)


def entity(body: Json, key: str) -> Json:
    if not isinstance(found := body.get(key), dict):
        raise Malformed(f"{key} is missing" if found is None else f"{key} must be an object")
    return found


def optional_object(parent: Json, key: str, path: str = "") -> Json:
    if (found := parent.get(key)) is None:
        return _NOTHING
    if not isinstance(found, dict):
        raise Malformed(f"{path}{key} must be an object")
    return found


def text(parent: Json, path: str, key: str) -> str:
    if not (isinstance(found := parent.get(key), str) and found):
        raise Malformed(f"{path}.{key} must be a string that is not empty")
    return found


def _texts(properties: Json, key: str) -> list[str]:
    found = properties[key]
    if not isinstance(found, list) or not all(isinstance(item, str) for item in found):
        raise Malformed(f"subject.properties.{key} must be a list of strings")
    return found


def encoded(value: object) -> bytes:
    return _to_json(value).encode()


def encoded_decision(outcome: Outcome) -> bytes:
    if isinstance(outcome, Malformed):
        return encoded({"decision": False, "context": error_body(400, str(outcome))})
    caller = outcome.request.caller
    user = caller.user if caller.credential else ""  # a token alone does not tell the front end
    if (refusal := outcome.refusal) is None:
        return b'{"decision":true,"context":{"user":%b}}' % encoded(user) if user else _ALLOWED
    # A refusal that names an object, a time or an approval seldom repeats, so it is not cached.
    named = refusal.address or refusal.object or refusal.objects or refusal.approval_id
    fields = (_refusal_json if named or refusal.retry_after else _cached_refusal_json)(refusal)
    owner = b'"user":%b,' % encoded(user) if user else b""
    return b'{"decision":false,"context":{%b%b}}' % (owner, fields)


def error_body(status: int, message: str) -> dict[str, object]:
    return {"error": {"status": status, "message": message}}


def refusal_parts(refusal: Refusal) -> dict[str, object]:
    """Returns the refusal's fields that are not empty, named as in the gRPC message."""
    parts = {
        "code": refusal.code,
        "message": refusal.message,
        "roles": refusal.roles,
        "permission": refusal.permission,
        "missing_permissions": refusal.missing,
        "address": refusal.address,
        "access": refusal.access,
        "arguments": refusal.arguments,
        "selectors": refusal.selectors,
        "kind": refusal.kind,
        "object": refusal.object,
        "objects": [use._asdict() for use in refusal.objects],
        "all_arguments": refusal.all_arguments,
        "retry_after": ceil(refusal.retry_after),
        "approval_id": refusal.approval_id,
    }
    return {name: part for name, part in parts.items() if part}


def _refusal_json(refusal: Refusal) -> bytes:
    """Encodes a refusal's fields without the braces around them."""
    return encoded(refusal_parts(refusal))[1:-1]


_cached_refusal_json = lru_cache(maxsize=1024)(_refusal_json)
