"""Makes the upstream's results valid for the client's revision, keeping all that is usable.

A schema with no type gets "object". An invalid optional field is dropped, and so is an entry that
cannot be repaired; in a tool's result, a short note replaces it. A missing `resultType` or
`content`, or a list that is null, is filled in.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, get_args

from mcp.types import InputRequiredResult, methods
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel, ValidationError

from rolegate.mcp.guard.lists import LISTS
from rolegate.mcp.guard.protocol import Json, as_plain_call, needs_tasks
from rolegate.mcp.proxy.upstream.settings import UpstreamError, warn_once

_ENTRIES = {method: key for method, (_, key, _) in LISTS.items()} | {
    "tools/call": "content",
    "prompts/get": "messages",
    "resources/read": "contents",
}
# An entry needs these fields. Any other can be dropped if it is invalid.
_ESSENTIAL = {"name", "uri", "uriTemplate", "inputSchema", "role", "content", "resource"}
_ESSENTIAL |= {"type", "text", "data", "blob"}
_LEFT_OUT = {"type": "text", "text": "[The server sent content that is not valid MCP.]"}
_ENVELOPE = {"resultType": "complete", "cacheScope": "private", "ttlMs": 0}
_USUAL_FIELDS = {"content", "structuredContent", "isError", "resultType"}


def fitted(method: str, version: str, result: Json) -> Json:
    """Returns the result with only the fields of the client's revision, repaired if need be."""
    if method == "tools/call" and _is_only_text(result):
        result.pop("resultType", None)
        return result
    model = _model(method, version)
    is_plain = result.get("resultType") in (None, "complete") and method != "completion/complete"
    if is_plain and type(result.get("isError", False)) is bool:
        with suppress(ValidationError):  # nearly every result is valid, so try it as it is
            return _dumped(model, result | _ENVELOPE)
    return _dumped(model, repaired(method, version, result))


def _is_only_text(result: Json) -> bool:
    """Returns whether a tool's result has the usual shape, which is valid in every revision."""
    content = result.get("content")
    if type(content) is not list or not result.keys() <= _USUAL_FIELDS:
        return False
    for block in content:
        is_text = type(block) is dict and len(block) == 2 and block.get("type") == "text"
        if not (is_text and type(block.get("text")) is str):
            return False
    return (
        type(result.get("isError", False)) is bool
        and type(result.get("structuredContent", {})) is dict
        and result.get("resultType", "complete") == "complete"
    )


def _dumped(model: type[BaseModel], result: Json) -> Json:
    valid = model.model_validate(result, by_name=False)
    return valid.model_dump(by_alias=True, mode="json", exclude_none=True)


@cache
def _model(method: str, version: str) -> Any:
    """Returns the union's first member, since nearly anything passes as InputRequiredResult."""
    surface = methods.SERVER_RESULTS[method, version]
    return (get_args(surface) or [surface])[0]


def repaired(method: str, version: str, result: Json) -> Json:
    """Returns a valid copy of the result. Raises UpstreamError if it cannot be repaired."""
    if result.get("resultType") not in (None, "complete"):
        raise UpstreamError("answered wrongly", f"its resultType is {result['resultType']!r}")

    def valid(candidate: Json) -> bool:
        return _fits(_model(method, version), candidate | _ENVELOPE)

    key = _ENTRIES.get(method, "completion")
    given = result.get(key)
    if method == "completion/complete":
        core: Json = {key: _completion(given)}
    elif given is None or isinstance(given, list):  # Go writes an empty list as null
        core = {key: _entries(method, given or [], lambda entries: valid({key: entries}))}
    else:
        raise UpstreamError("answered wrongly", f"in {method}, {key} is not a list")

    rest = {name: value for name, value in result.items() if name not in (key, *_ENVELOPE)}
    if "isError" in rest:  # dropping an invalid value would turn a failure into a success
        rest["isError"] = rest["isError"] not in (None, False, "false")
    older = version not in MODERN_PROTOCOL_VERSIONS
    if older and not isinstance(rest.get("structuredContent"), dict):
        rest.pop("structuredContent", None)  # older revisions allow only an object
    bare: Json = {key: {"values": []} if key == "completion" else []}
    return _valid_part(bare, rest, valid, f"a result of {method}") | core | _ENVELOPE


def is_valid_input_request(result: Json) -> bool:
    """Validates without repairing, since a repair might change what a person agrees to."""
    return _fits(InputRequiredResult, result)


def _fits(model: type[BaseModel], value: Json) -> bool:
    try:
        model.model_validate(value, by_name=False)
    except ValidationError:
        return False
    return True


def _entries(method: str, entries: list[Any], valid: Callable[[list[Any]], bool]) -> list[Any]:
    if method == "tools/list":
        entries = [_tool(tool) for tool in entries if not _runs_only_as_task(tool)]
    if valid(entries):
        return entries
    kept = []
    for entry in entries:
        if (usable := _entry(method, entry, lambda one: valid([one]))) is not None:
            kept.append(usable)
            continue
        warn_once(f"{_label(method, entry)} is not valid MCP, and is left out")
        if method == "tools/call":  # the model should know that something is missing
            kept.append(_LEFT_OUT)
    return kept


def _entry(method: str, entry: object, valid: Callable[[Json], bool]) -> Json | None:
    if not isinstance(entry, dict):
        return None
    if valid(entry):
        return entry
    if method in LISTS and not isinstance(entry.get("name"), str):
        entry = entry | {"name": entry.get("uri") or entry.get("uriTemplate")}
    essential = _ESSENTIAL | ({"mimeType"} if entry.get("type") in ("image", "audio") else set())
    core = {name: value for name, value in entry.items() if name in essential}
    return _valid_part(core, entry, valid, _label(method, entry)) if valid(core) else None


def _valid_part(core: Json, fields: Json, valid: Callable[[Json], bool], label: str) -> Json:
    """Returns `core` plus those of `fields` that are valid."""
    if valid(core | fields):
        return core | fields
    faulty = [name for name in list(fields)[:100] if not valid(core | {name: fields[name]})]
    warn_once(f"{label} is passed on without its {' and '.join(faulty)}")
    kept = core | {name: fields[name] for name in list(fields)[:100] if name not in faulty}
    return kept if valid(kept) else core


def _runs_only_as_task(tool: Any) -> bool:
    if needs := isinstance(tool, dict) and needs_tasks(tool):
        warn_once(f"{_label('tools/list', tool)} runs only as a task, and is left out")
    return needs


def _tool(tool: Any) -> Any:
    """Repairs a tool's input schema, which must describe an object."""
    if not isinstance(tool, dict):
        return tool
    given = tool.get("inputSchema")
    schema = (given if isinstance(given, dict) else {}) | {"type": "object"}
    if isinstance(properties := schema.pop("properties", None), dict):
        schema["properties"] = {
            name: each if isinstance(each, dict | bool) else {} for name, each in properties.items()
        }
    if isinstance(required := schema.pop("required", None), list):
        schema["required"] = [name for name in required if isinstance(name, str)]
    if not isinstance(schema.get("$schema", ""), str):
        del schema["$schema"]
    if schema != given:
        warn_once(f"{_label('tools/list', tool)} has an inputSchema that had to be mended")
    return as_plain_call(tool) | {"inputSchema": schema}


def _completion(given: object) -> Json:
    given = given if isinstance(given, dict) else {}
    values = given["values"] if isinstance(given.get("values"), list) else []
    completion: Json = {"values": [value for value in values if isinstance(value, str)][:100]}
    if isinstance(given.get("total"), int):
        completion["total"] = given["total"]
    if "hasMore" in given or len(values) > 100:
        completion["hasMore"] = bool(given.get("hasMore")) or len(values) > 100
    return completion


def _label(method: str, entry: object) -> str:
    name = entry.get("name") if isinstance(entry, dict) and method in LISTS else None
    return f"in the upstream's {method}, " + (f"{name!r:.80}" if name else "an entry")
