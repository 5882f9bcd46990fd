"""What the readers of every policy file share: lines, and how one is shown in a problem."""

import re

from rolegate.common.text import printable

CONFLICT = "a merge-conflict marker"
CONFLICT_FIX = "finish the merge: keep the right lines and delete the markers"

is_conflict_marker = re.compile(r'[\s"]*+(?:<{7}|>{7}|\|{7}|={7}(?!=))').match


def split_lines(text: str) -> list[str]:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.split("\n")


def shown(line: str) -> str:
    return printable(line, 200)
