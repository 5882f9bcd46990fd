"""What a person reads before they confirm a call. A model wrote its values, so trust none."""

import json
from collections.abc import Iterable, Sequence

from rolegate.mcp.guard.call import Target
from rolegate.v1.common_pb2 import ACCESS_WRITE, ObjectAccess

_MOST_LINES = 50  # of each list
_LONGEST_VALUE = 500


def question(target: Target, workspace: str, objects: Iterable[ObjectAccess]) -> str:
    writes_first = sorted(objects, key=lambda each: each.access != ACCESS_WRITE)
    touched = [
        f"{each.kind} {_code(each.object)} ({'write' if each.access == ACCESS_WRITE else 'read'})"
        for each in writes_first
    ]
    arguments = [
        f"{_code(name)}: {_code(json.dumps(value, ensure_ascii=False))}"
        for name, value in target.arguments.items()
    ]
    parts = [
        f"Allow this call of {_code(target.name)} in {_code(workspace)}?",
        _list("It will touch:", touched),
        _list("Its arguments:", arguments),
    ]
    return "\n\n".join(filter(None, parts))


def _list(title: str, items: Sequence[str]) -> str:
    shown = list(items[:_MOST_LINES])
    if more := len(items) - len(shown):
        shown.append(f"and {more:,} more, NOT SHOWN")
    return "\n- ".join([title, *shown]) if shown else ""


def _code(text: str) -> str:
    """On one line, and between backticks, since some clients read a question as Markdown."""
    shown = "".join(map(_visible, text[:_LONGEST_VALUE]))
    more = len(text) - _LONGEST_VALUE
    return f"`{shown or ' '}`" + (f" and {more:,} more characters, NOT SHOWN" if more > 0 else "")


def _visible(character: str) -> str:
    if character == "`":
        return r"\u0060"
    return character if character.isprintable() else json.dumps(character)[1:-1]
