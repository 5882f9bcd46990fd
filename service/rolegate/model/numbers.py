"""Reads numbers, and the ranges that grant them. Both are compared as exact decimals.

A number is refused if rolegate and the server could read it as different values.
"""

import re
from decimal import Decimal

from rolegate.common.selectors import EXACT_IN_JSON, as_float
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, quoted

_DIGITS = 15  # a decimal with this many survives the trip through a float

# No sign but "-", exponent, separator or leading zero, since servers disagree on those.
_PLAIN = re.compile(r"-?(?:0|[1-9][0-9]{0,15})(?:\.[0-9]{1,30})?").fullmatch
_RANGE = re.compile(r"(?:(?:<=|\u2264)|(?P<low>[^.\s]\S*?)\s*\.\.)\s*(?P<high>\S+)").fullmatch
# Half of the world reads "1.250" as a thousand and more, so a pattern spells it "1.2500".
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}").fullmatch
_EVERY = Decimal("-Infinity"), Decimal("Infinity")


def number(given: object) -> str | None:
    """Returns a number as plain digits with no needless zeros, or None if it is doubtful."""
    if isinstance(given, Decimal):
        given = as_float(given)
    if isinstance(given, bool):
        return None
    if isinstance(given, int) or (isinstance(given, float) and given.is_integer()):
        return str(int(given)) if abs(given) < EXACT_IN_JSON else None
    text = format(Decimal(repr(given)), "f") if isinstance(given, float) else given
    if not isinstance(text, str) or not _PLAIN(text):
        return None
    whole, _, fraction = text.partition(".")
    if not (fraction := fraction.rstrip("0")):
        return number(int(whole))
    return f"{whole}.{fraction}" if len((whole + fraction).lstrip("-0")) <= _DIGITS else None


def pattern(text: str) -> str:
    """Returns a grant's pattern in canonical form: a number, `LOW..HIGH` or `*`."""
    if text == ANY:
        return text
    parts = _RANGE(text)
    written = (parts["low"] or "0", parts["high"]) if parts else (text, text)
    low, high = map(number, written)
    if low is None or high is None:
        how = f"write plain digits, at most {_DIGITS}, with a dot before any decimals"
        raise Malformed(
            f"{quoted(text)} is not a number, LOW..HIGH, <=HIGH or *; {how}",
            plain=f"{quoted(text)} is not a number or a range, as in 0..500; {how}",
        )
    if doubtful := next(filter(_GROUPED, written), None):
        meant = f"{doubtful.replace('.', '')} or {doubtful}0"
        raise Malformed(f"{quoted(doubtful)} could be read in two ways; write {meant}")
    if Decimal(low) > Decimal(high):
        raise Malformed(f"{quoted(text)} holds no number, since {low} is above {high}")
    return range_of(low, high)


def range_of(low: str, high: str) -> str:
    """Returns the pattern for two canonical numbers and all between them."""
    low, high = (f"{end}0" if _GROUPED(end) else end for end in (low, high))
    return low if low == high else f"{low}..{high}"


def bounds(canonical: str) -> tuple[Decimal, Decimal]:
    """Returns the least and the greatest number that a value or a pattern stands for."""
    if canonical == ANY:
        return _EVERY
    low, _, high = canonical.partition("..")
    return Decimal(low), Decimal(high or low)


def in_range(inner: str, outer: str) -> bool:
    (low, high), (least, most) = bounds(inner), bounds(outer)
    return least <= low and high <= most
