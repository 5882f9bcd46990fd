"""The Why? page, which explains step by step whether a person may make a call."""

from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from rolegate.client.requests import access_number
from rolegate.common.selectors import Step, parse
from rolegate.console import _words
from rolegate.console._screen import Screen
from rolegate.v1.analysis_pb2 import Binding, MatrixEntry
from rolegate.v1.policy_pb2 import KIND_PERMISSION

_SUGGESTED = 50


async def why_page(screen: Screen) -> Response:
    """Activity links here with what the log has: the refused value, but not the arguments."""
    user, matrix = screen.param("user"), await screen.ask("GetMatrix", page_size=1)
    asked_by_code = (MatrixEntry(name=one.name, kind=KIND_PERMISSION) for one in matrix.permissions)
    entries = [*matrix.entries, *asked_by_code]
    kind, name = _entry_named(screen.param("tool"))
    found = (one for one in entries if (_words.kind(one.kind), one.name) == (kind, name))
    entry = next(found, MatrixEntry(name=name))
    if kind == "resource":  # its arguments are parts of its URI
        del entry.bindings[:]
    bound = {one.argument for one in entry.bindings}
    for threshold in entry.approval.over:  # it decides whether the call needs approval
        if threshold.selector not in bound and kind != "resource":
            bound.add(threshold.selector)
            entry.bindings.add(argument=threshold.selector, selector=True)
    typed = {one.argument: screen.param(f"arg.{one.argument}") for one in entry.bindings}
    looked_up = {part: screen.param(part) for part in ("kind", "object")}
    looked_up["access"] = "write" if screen.param("access") == "write" else "read"
    if (argument := screen.param("argument")) in typed:
        typed[argument], looked_up["object"] = looked_up["object"], ""
    # Forget the chosen key or app when another person is chosen.
    via = screen.param("via") if screen.param("owner") in ("", user) else ""
    may_see_keys = "credentials" in screen.access.tasks
    same_entry = screen.param("uri_of") == name and kind == "resource"
    uri = screen.param("uri") if same_entry else ""

    answer, credentials = None, []
    if user and name:
        call = _call(screen, entry, typed, via if may_see_keys else "")
        call |= {"user": user, "tool": uri or name, "kind": _words.KINDS[kind]}
        call["plain_words"] = True
        if looked_up["object"]:
            call["resolved_objects"] = [looked_up | {"access": access_number(looked_up["access"])}]
        answer = await screen.search("Explain", **call)
        if answer and may_see_keys:
            credentials = (await screen.ask("ListCredentials", user=user)).credentials
    failed = [step for step in answer.steps if not step.passed] if answer else []
    return screen.render(
        "why.html",
        people=(await screen.ask("ListMembers", page_size=_SUGGESTED)).members,
        meant=await screen.people_like(user),
        entries=entries,
        labels=_words.labels_of(matrix.permissions),
        entry=entry,
        kind=kind,
        uri=uri or name,
        typed=typed,
        looked_up=looked_up,
        via=via,
        credentials=credentials,
        answer=answer,
        lacking=any(step.absent for step in failed),
        unfinished=bool(failed) and all(step.absent for step in failed),
    )


def _entry_named(choice: str) -> tuple[str, str]:
    """Splits a choice such as "prompt:summarize" into kind and name. The default is a tool."""
    kind, _, name = choice.partition(":")
    return (kind, name) if kind in _words.KINDS else ("tool", choice)


def _call(screen: Screen, entry: MatrixEntry, typed: dict[str, str], via: str) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for binding in entry.bindings:
        if values := _lines(typed[binding.argument]):
            _put(arguments, _steps(binding), values)
    call: dict[str, Any] = {name: bool(screen.param(name)) for name in ("confirmed", "approved")}
    call["arguments"] = arguments
    holder, _, name = via.partition(":")
    if holder in ("key", "app"):
        return call | {"key_id" if holder == "key" else "app": name}
    return call | {"groups": _lines(screen.param("groups"))}


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def _steps(binding: Binding) -> Sequence[Step]:
    return (binding.selector and parse(binding.argument)) or [Step(binding.argument)]


def _put(arguments: dict[str, Any], steps: Sequence[Step], values: list[str]) -> None:
    """Adds `values` to `arguments`, at the path where the selector's `steps` will find them."""
    (key, _, lists), *rest = steps
    held: Any = {} if rest else values if lists or len(values) > 1 else values[0]
    for _ in range(lists if rest else lists - 1):
        held = [held]
    inner = arguments.setdefault(key, held)
    while rest and isinstance(inner, list):
        inner = inner[0]
    if rest and isinstance(inner, dict):
        _put(inner, rest, values)
