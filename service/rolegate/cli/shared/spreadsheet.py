"""Prints CSV in which every cell stays text in a spreadsheet."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

from rolegate.cli.shared.options import flag
from rolegate.model.errors import Error
from rolegate.model.names import printable

Csv = Annotated[bool, flag("--csv", "Print CSV, for a spreadsheet.")]

# What a spreadsheet would run, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d",
    re.IGNORECASE,
).match


def require_one_form(as_csv: bool, json: bool) -> None:
    if as_csv and json:
        raise Error("give --csv or --json, not both")


def print_csv(rows: Iterable[Sequence[str]]) -> None:
    table = io.StringIO()
    csv.writer(table).writerows([*map(_as_text, row)] for row in rows)
    text = table.getvalue()
    # Without a BOM, Excel reads anything beyond ASCII in a legacy code page.
    sys.stdout.buffer.write(text.encode("ascii" if text.isascii() else "utf-8-sig"))
    sys.stdout.flush()


def _as_text(name: str) -> str:
    # Where a spreadsheet splits at ";", each part of a name starts a cell.
    parts = printable(name, len(name)).split(";")
    return ";".join(f"'{part}" if _NOT_TEXT(part) else part for part in parts)
