"""Shows a waiting call's arguments to its approver: whole, and with nothing hidden in them.

A model wrote them, perhaps at an attacker's bidding. They are shown as JSON, in which quotes tell
"5" from 5, and no text can pass for another argument.
"""

import json
import re
from unicodedata import category

# Python counts these as printable, but they draw nothing: fillers, variation selectors and such.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    r"\U0001d159\U000e0100-\U000e01ef]"
).match
_PART = re.compile(r'"(?:[^"\\]++|\\.)*+"|\[\s*+\]|\{\s*+\}|[\[\]{},:]|[^\s\[\]{},:"]++')
_MOST_INDENTS = 16
_MOST_MARKS = 3  # on one letter; a taller stack could draw over other text


def shown_arguments(arguments_json: str) -> list[tuple[str, str]]:
    """Returns each argument's name and value, as indented JSON that `visible` has escaped.

    It lays the parts out without parsing them, so no number is rounded, however deep it lies.
    """
    arguments: list[list[str]] = [[]]
    depth = 0

    def new_line() -> str:
        return "\n" + "  " * min(depth, _MOST_INDENTS)

    for part in _PART.findall(arguments_json.strip()[1:-1]):
        if part == "," and not depth:
            arguments.append([])
            continue
        if part in ("[", "{", ","):
            depth += part != ","
            part += new_line()
        elif part in ("]", "}"):
            depth -= 1
            part = new_line() + part
        elif part.startswith('"'):
            part = visible(json.dumps(json.loads(part), ensure_ascii=False))
        arguments[-1].append(": " if part == ":" else part)
    return [(parts[0], "".join(parts[2:])) for parts in arguments if parts]


def visible(text: str) -> str:
    """Writes each character that is invisible, or that steers the others, as a JSON escape."""
    if text.isascii() and text.isprintable():
        return text
    shown, marks = [], 0
    for char in text:
        marks = marks + 1 if category(char).startswith("M") else 0
        is_plain = char.isprintable() and marks <= _MOST_MARKS and not _BLANK(char)
        shown.append(char if is_plain else json.dumps(char)[1:-1])
    return "".join(shown)
