"""Converts a call's whole arguments to JSON's types, for a person to approve.

The approver must see what will run, so nothing is rounded, cut or left out.
"""

from collections.abc import Mapping
from decimal import Decimal
from math import isfinite
from typing import Any

from rolegate.common.selectors import EXACT_IN_JSON, as_float
from rolegate.common.text import printable

DEEPEST = 25  # protobuf refuses a Struct that is nested much deeper


def exact_json(arguments: Mapping[str, object]) -> dict[str, Any]:
    """Returns a copy that a protobuf Struct holds exactly. Raises ValueError if there is none."""
    exact = {}
    for name, value in arguments.items():
        try:
            exact[_text(name)] = _exact(value, DEEPEST)
        except ValueError as error:
            raise ValueError(
                f'an approver must see "{printable(str(name), 80)}" exactly, but it holds {error}'
            ) from None
    return exact


def _exact(value: object, depth: int) -> object:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, int | float | Decimal):
        return _number(value)
    if depth == 0:
        raise ValueError(f"more than {DEEPEST} levels")
    if isinstance(value, Mapping):
        return {_text(key): _exact(held, depth - 1) for key, held in value.items()}
    if isinstance(value, list | tuple):
        return [_exact(item, depth - 1) for item in value]
    raise ValueError(f"a {type(value).__name__}, which is not JSON")


def _number(value: float | Decimal) -> float:
    near = as_float(value) if isinstance(value, Decimal) else value
    if near is None or not (abs(near) < EXACT_IN_JSON if isinstance(near, int) else isfinite(near)):
        raise ValueError("a number that JSON would not keep; send it as a string")
    return near


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("a key that is not a string")
    try:
        value.encode()
    except UnicodeError:
        raise ValueError("text that is not valid Unicode") from None
    return value
