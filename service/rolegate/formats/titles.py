"""Tells a title or header above the first rule from a rule with a mistake in it.

In doubt a line is a broken rule: that error is mended with a "#", while a rule skipped as a
title would take someone's access away.
"""

import re
from collections.abc import Container

_WORDS = re.compile(r"[^\W_]+")
_CELLS = re.compile(r"[,;\t|]")
_COLUMN_WORDS = re.compile(
    "p?type|kind|rule|policy|v[0-9]|user|who|member|sub(ject)?|role|parent|included|workspace|"
    "mailbox|dom(ain)?|tenant|permission|obj(ect)?|act(ion)?|address|email|access|name|id|or"
)
_RULE_SIGNS = re.compile(
    r"""
    ^\W*+[pg]\d?\b(?![&'.-]\w)           # it starts as a rule does
    | ^\W*+[^\W\d]{1,2}\W*?[,;\t].*[,;\t] # or with a slip of the finger, and has cells
    | role\s?:
    | [,;\t]\W*?\*                        # a wildcard
    | [,;\t][\s"]*+[^\s,;@]++@            # an address
    | [,;\t][\s"]*+[a-z]++:[a-z]          # a permission
    | [,;\t][\s"]*+(read|write)[\s",;]*+$
    | [@*]\S*+\s++(read|write)\b
    """,
    re.IGNORECASE | re.VERBOSE,
)
LONGEST = 1000


def names_columns(line: str) -> bool:
    """Whether the line is made of nothing but the usual names of columns."""
    words = _WORDS.findall(line.lower())
    if words[:1] in (["p"], ["g"]):
        del words[0]
    return len(words) > 2 and "role:" not in line.lower() and all(map(_is_column, words))


def could_be_title(line: str, known: Container[str]) -> bool:
    """`known` has the names that the file's rules use."""
    cells = {cell.strip().strip('"') for cell in _CELLS.split(line)}
    data = [cell for cell in cells if cell in known and not _is_column(cell.lower())]
    return len(data) < 2 and not _RULE_SIGNS.search(line)


def _is_column(word: str) -> bool:
    return _COLUMN_WORDS.fullmatch(word) is not None
