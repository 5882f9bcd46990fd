"""The flag --csv, and printing for it."""

import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

from rolegate.cli.shared.options import flag
from rolegate.common.text import csv_text
from rolegate.model.errors import Error

Csv = Annotated[bool, flag("--csv", "Print CSV, for a spreadsheet.")]


def require_one_form(as_csv: bool, json: bool) -> None:
    if as_csv and json:
        raise Error("give --csv or --json, not both")


def print_csv(rows: Iterable[Sequence[str]]) -> None:
    text = csv_text(rows)
    # Without a BOM, Excel reads anything beyond ASCII in a legacy code page.
    sys.stdout.buffer.write(text.encode("ascii" if text.isascii() else "utf-8-sig"))
    sys.stdout.flush()
