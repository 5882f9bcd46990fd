"""The one spelling in which rolegate shows a rule's cells, as in previews and the history."""

import re
from collections.abc import Iterable

# A "#" that stands alone starts a comment in any unquoted cell, unlike that of "#general".
LONE_HASH = re.compile(r"(?<!\S)#(?!\S)")

_NEEDS_QUOTES = re.compile(f'[,"]|{LONE_HASH.pattern}').search
_CELL = re.compile(r'(?:^|, )(?:"((?:[^"]|"")*+)"|(.*?))(?=, |\Z)', re.DOTALL)


def in_quotes(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def join_line(cells: Iterable[str]) -> str:
    return ", ".join([in_quotes(cell) if _NEEDS_QUOTES(cell) else cell for cell in cells])


def split_line(line: str) -> list[str]:
    """Undoes `join_line`. For lines that people wrote, use `formats.cells.split_cells`."""
    if '"' not in line:
        return line.split(", ")
    return [quoted.replace('""', '"') or bare for quoted, bare in _CELL.findall(line)]
