"""Splits one line of a rule file into cells, however an editor or a spreadsheet saved it.

Each line is read on its own, and its separator is detected on its own, so a mistake in one line
cannot change how another is read. The csv module does not fit: it either repairs a broken quote
silently, or rejects a space next to a quote.
"""

import re
from collections.abc import Mapping

from rolegate.common.rule_lines import LONE_HASH
from rolegate.model.rules import BadRule

# All whitespace, and the invisible characters that pasting and joining files leave. No name starts
# or ends with one.
BLANK = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u2060\ufeff"

_SPACE = "[" + BLANK.replace("\t", "") + "]"
_ANY_SPACE = f"[{BLANK}]"
# A tab beside a comma or a semicolon is only padding.
_SEPARATOR = re.compile(rf'{_ANY_SPACE}*+(?:"[^"]*+")*+[^,;\t]*+(?:{_ANY_SPACE}*+([,;])|\t)')
_CELL = {
    separator: re.compile(rf'{space}*+(?:"((?:[^"]++|"")*+)"{space}*+|(?!")([^{separator}]*+))')
    for separator, space in ((",", _ANY_SPACE), (";", _ANY_SPACE), ("\t", _SPACE))
}
_COMMENT = re.compile(r"(?:^|\s)#")
# A spreadsheet may put a comment inside the last cell's quotes. "Team #2" is still a name.
_QUOTED_COMMENT = re.compile(r"^\s*+#|\s#(?!\S)")
_ONLY_SEPARATORS = re.compile(rf'(?:[,;{BLANK}]|"{_ANY_SPACE}*+")*+').fullmatch
_OTHER_LINE_BREAK = re.compile("[\v\f\x85\u2028\u2029]").search
_SPREADSHEET_ERROR = re.compile(r"\s*+(#(?:[A-Z/0]{3,7}[!?]|N/A|##++))\s*+").fullmatch
_QUOTED_TWICE = re.compile(r'\s++"((?:[^"]++|"")*+)("\s*+)?').fullmatch

# A fast path for the usual line: plain words, with all of them quoted or none.
_WORD = re.compile(r"[\w.@|+*:-]++")
_PLAIN = re.compile(rf'("?)(?:p|g2?)\1(?=([,;\t]))(?:\2 ?\1{_WORD.pattern}\1)++\2*+').fullmatch


def split_cells(line: str, widths: Mapping[str, int] | None = None) -> list[str]:
    """Returns the cells without padding, quotes, a comment or trailing empty cells.

    `widths` has the number of cells in each type of line. Before the last of them a comment would
    cut the rule short, so there "#general" is a name. It needs no quotes, which spreadsheets drop.

    Raises BadRule if the line is ambiguous.
    """
    if _PLAIN(line):
        return _WORD.findall(line)
    line = line.strip(BLANK)
    if "\0" in line:
        raise BadRule("the line holds NUL bytes, as UTF-16 without a BOM does", "save it as UTF-8")
    if _OTHER_LINE_BREAK(line):
        # Some editors show two lines here, and the second could pass as part of a comment.
        raise BadRule("the line holds a line break that is not CR or LF", "type the break again")
    if _ONLY_SEPARATORS(line):
        return []
    cells = _split(line, widths or {})
    if len(cells) == 1 and line.startswith('"'):
        # A spreadsheet that expects another separator keeps the whole line in one cell.
        return _split(cells[0], widths or {})
    return cells


def _split(line: str, widths: Mapping[str, int]) -> list[str]:
    found = _SEPARATOR.match(line)
    separator = (found[1] or "\t") if found else ","
    cells: list[str] = []
    last_is_bare = False
    position = 0
    while position < len(line):
        cell = _CELL[separator].match(line, position)
        if cell is None:
            raise BadRule("a quote is not closed", 'close it on this line, or remove the "')
        bare = cell[1] is None
        text = cell[2] if bare else cell[1].replace('""', '"')
        if cells and len(cells) + 1 < widths.get(cells[0].lower(), 0):
            text, comment = _inner_cell(text, bare=bare), None
        else:
            comment = (_COMMENT if bare else _QUOTED_COMMENT).search(text)
        cells.append(text[: comment.start() if comment else None].strip(BLANK))
        last_is_bare = bare if cells[-1] else last_is_bare
        position = cell.end() + 1
        if comment or line.startswith("#", cell.end()):
            break
        if line[cell.end() : position] not in ("", separator):
            if _ONLY_SEPARATORS(line, cell.end()):
                break
            raise BadRule("text follows a closing quote", "put quotes around whole cells only")
    while cells and not cells[-1]:
        cells.pop()
    if len(cells) > 1 and last_is_bare and cells[-1].endswith(";"):
        raise BadRule(
            'the last ";" could be a separator or part of a name',
            "remove it, or put the name in double quotes",
        )
    return cells


def _inner_cell(text: str, *, bare: bool) -> str:
    """Returns the name in a cell that is neither the first of its rule nor the last."""
    if error := _SPREADSHEET_ERROR(text):
        fix = "type the cell again, in a column that is formatted as text"
        raise BadRule(f"{error[1]} is a spreadsheet's error, and not a name", fix)
    if bare and "#" in text and LONE_HASH.search(text):
        fix = 'finish the rule first or, if the "#" is part of a name, put quotes around its cell'
        raise BadRule('a cell is missing, since a lone "#" starts a comment', fix)
    if '"' not in text:
        return text
    if bare:
        raise BadRule(
            "a double quote is inside a cell that has none around it",
            'put quotes around the whole cell, and double any inside it, as in "27"" monitors"',
        )
    # A spreadsheet takes a quote after a space for text, and saves it inside quotes of its own.
    if not (inner := _QUOTED_TWICE(text)):
        return text
    if not inner[2]:
        raise BadRule(
            "a spreadsheet has split a quoted cell at its comma",
            "join its parts again, and leave no space before an opening quote",
        )
    return inner[1].replace('""', '"')
