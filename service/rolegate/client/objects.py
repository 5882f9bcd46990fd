"""Writes the values that a program looked up itself, such as a row's id, as a check takes them."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import PurePath
from uuid import UUID

from rolegate.client.errors import InvalidRequest
from rolegate.common.selectors import EXACT_IN_JSON, LONGEST_VALUE, MOST_VALUES

Object = str | int | float | Decimal | PurePath | UUID | None

_INVALID = ""  # no kind has this value, so it is never granted
_MOST_BYTES = 512 * 1024  # half of a request, which leaves room for the caller's groups
_MOST_DIGITS = 100


def object_text(value: Object) -> str:
    """Returns the value as text. Raises InvalidRequest for a type that no kind has."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | Decimal):
        return _number_text(value)
    if value is None:
        return _INVALID
    if not isinstance(value, str | PurePath | UUID):
        raise InvalidRequest(f"a {type(value).__name__} cannot name an object")
    text = value if isinstance(value, str) else str(value)
    try:
        text.encode()
    except UnicodeError:  # as for a file whose name is not UTF-8
        return _INVALID
    return text if len(text) <= LONGEST_VALUE else _INVALID


def _number_text(value: float | Decimal) -> str:
    """Writes plain digits, so that 7, 7.0 and Decimal("7.00") are the same object."""
    if isinstance(value, float) and abs(value) >= EXACT_IN_JSON:  # it may have been rounded already
        return _INVALID
    exact = Decimal(repr(float(value)) if isinstance(value, float) else value)
    if not exact.is_finite() or abs(exact.adjusted()) > _MOST_DIGITS:
        return _INVALID
    whole, _, fraction = format(exact or Decimal(), "f").partition(".")
    return f"{whole}.{fraction}".rstrip("0").removesuffix(".")


def in_requests(texts: Iterable[str]) -> Iterator[list[str]]:
    """Splits the values of a filter into at least one part. Each fits in a request."""
    part, room = list[str](), _MOST_BYTES
    for text in texts:
        size = len(text.encode())
        if len(part) == MOST_VALUES or size > room:
            yield part
            part, room = [], _MOST_BYTES
        part.append(text)
        room -= size
    yield part
