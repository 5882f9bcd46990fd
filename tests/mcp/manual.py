"""The code blocks of a page under docs/, so that tests run what readers copy."""

import re

from tests.support.processes import ROOT

ADDRESS = "127.0.0.1:50051"


def blocks(page, language=r"\w+"):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def block(page, words):
    [found] = [each for each in blocks(page) if words in each]
    return found


def write_files(page, home):
    """Saves each block whose first line is a comment that names a file."""
    for each in blocks(page):
        if named := re.match(r"# ([\w/]+\.\w+)\n", each):
            (home / named[1]).parent.mkdir(exist_ok=True)
            (home / named[1]).write_text(each)
