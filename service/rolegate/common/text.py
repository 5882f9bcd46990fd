"""Makes untrusted text safe to show, compare or export."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from unicodedata import normalize
from urllib.parse import unquote

Cell = str | int | datetime

# What a spreadsheet would run, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"[^\w*/]|\d|(true|false) *$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d",
    re.IGNORECASE,
).match
# What starts like a number or a date, but stays text all the same.
_STILL_TEXT = re.compile(
    r"""
    \d{4}-\d\d-\d\d[ T][\d:.]+Z         # a time with its zone
    | (?![\d-]+(e[\d-]+)?$)             # an id, unless it reads as 1234 or 12e34
      (?!\d{0,8}-?[a-z]+[\d-]{0,8}$)    # or as 12-dec-2030
      [a-z\d][\w-]{7,}
    """,
    re.ASCII | re.IGNORECASE | re.VERBOSE,
).fullmatch
_ACCENTS = re.compile("[\u0300-\u036f]")


def printable(text: str, most: int) -> str:
    """Returns text that is safe for a model, a log or a terminal.

    It is cut to `most` characters, and unprintable characters are escaped.
    """
    if len(text) > most:
        text = text[:most] + "…"
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def loosely(text: str) -> str:
    """Returns the text without differences that a URL parser or a file system might ignore."""
    for _ in range(3):  # some servers decode more than once
        text, before = unquote(normalize("NFKD", text)).casefold(), text
        if text == before:
            break
    return normalize("NFKD", text)


def folded(text: str) -> str:
    """Returns the text as a search of names compares it: without letter case or accents."""
    if text.isascii():
        return text.lower()
    # A Turkish dotless i has the capital I, which folds to the dotted one.
    return _ACCENTS.sub("", normalize("NFKD", text).casefold()).replace("\u0131", "i")


def csv_text(rows: Iterable[Sequence[Cell]]) -> str:
    """Returns CSV whose cells a spreadsheet will not run as formulas, or turn into numbers."""
    table = io.StringIO()
    csv.writer(table).writerows([*map(_cell, row)] for row in rows)
    return table.getvalue()


def _cell(value: Cell) -> str:
    if not isinstance(value, str):
        return f"{value:%Y-%m-%d %H:%M:%S}" if isinstance(value, datetime) else str(value)
    # Where a spreadsheet splits at ";", each part of a name starts a cell.
    parts = printable(value, len(value)).split(";")
    return ";".join(part if _stays_text(part.lstrip(" ")) else f"'{part}" for part in parts)


def _stays_text(text: str) -> bool:
    return not _NOT_TEXT(text) or bool(_STILL_TEXT(text))
