"""Splits policy files into lines, and recognizes conflict markers, titles and column headers.

If a line could be either a title or a mistyped rule, it counts as a rule and is an error. That is
easy to fix with a "#", while a rule that was skipped as a title would take someone's access away.
"""

import re
from collections.abc import Callable, Container

from rolegate.common.text import printable

CONFLICT = "a merge-conflict marker"
CONFLICT_FIX = "finish the merge: keep the right lines and delete the markers"

is_conflict_marker = re.compile(r'[\s"]*+(?:<{7}|>{7}|\|{7}|={7}(?!=))').match

_WORDS = re.compile(r"[^\W_]+")
_CELLS = re.compile(r"[,;\t|]")
_is_column = re.compile(
    "p?type|kind|rule|policy|v[0-9]|user|who|member|sub(ject)?|role|parent|included|workspace|"
    "mailbox|dom(ain)?|tenant|permission|obj(ect)?|act(ion)?|address|email|access|name|id|or|"
    "group|pattern|until|expir(y|es)"
).fullmatch
_RULE_SIGNS = re.compile(
    r"""
    ^\W*+[pg]\d?\b(?![&'.-]\w)           # it starts as a rule does
    | ^\W*+[^\W\d]{1,2}\W*?[,;\t].*[,;\t] # or with a typo, and has cells
    | role\s?: | \bgroup:\S
    | [,;\t]\W*?\*                        # a wildcard
    | [,;\t][\s"]*+[^\s,;@]++@            # an address
    | [,;\t][\s"]*+[a-z]++:[a-z]          # a permission
    | [,;\t][\s"]*+(read|write)[\s",;]*+$
    | [@*]\S*+\s++(read|write)\b
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LONGEST_TITLE = 1000


def split_lines(text: str) -> list[str]:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.split("\n")


def shown(line: str) -> str:
    """Returns a line as a problem quotes it: escaped, and cut to 200 characters."""
    return printable(line, 200)


def is_title(line: str, *, prose: bool, known: Callable[[], Container[str]] = set) -> bool:
    """Returns whether a line names the usual columns or, with `prose`, shows no sign of a rule.

    `known` returns the names that the file's rules use. It is slow, so it is called only if needed.
    """
    if len(line) > _LONGEST_TITLE or is_conflict_marker(line):
        return False
    if _names_columns(line):
        return True
    if not prose or _RULE_SIGNS.search(line):
        return False
    cells = {cell.strip().strip('"') for cell in _CELLS.split(line)}
    words = [cell for cell in cells if cell and not _is_column(cell.lower())]
    return len(words) < 2 or sum(word in known() for word in words) < 2


def _names_columns(line: str) -> bool:
    words = _WORDS.findall(line.lower())
    if words[:1] in (["p"], ["g"], ["g2"]):
        del words[0]
    prefixed = "role:" in line.lower() or "group:" in line.lower()
    return len(words) > 2 and not prefixed and all(map(_is_column, words))
