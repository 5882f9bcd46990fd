"""How far below a path a tool reaches.

A path stands for all that is below it. But rolegate cannot see whether a path is a file or a
folder, and the exact grant of a file must open it. So a binding has one of three depths:

- "shallow": the tool stays on the surface, so nothing below the path matters.
- "deep": the tool takes along what is below, so that must be granted too.
- "unknown": an exact grant opens the path, and nothing protected may lie below it.
"""

import re
from typing import Literal

Depth = Literal["shallow", "unknown", "deep"]
DEPTHS: tuple[Depth, ...] = ("shallow", "unknown", "deep")  # each needs more than the one before

WORD = re.compile(r"[A-Z]{2,}s?(?![a-z])|[A-Z]?[a-z]+")

_MOVES = {"move", "mv", "rename", "copy", "cp", "sync", "recursive", "recursively"}
_FOLDERS = {"directory", "directories", "dir", "dirs", "folder", "folders", "tree"}
# Tools with these words also work on folders, unless their name says "file".
_SWEEPS = {
    *("walk", "search", "find", "grep", "glob", "archive", "backup", "compress", "tar", "zip"),
    *("delete", "remove", "rm", "rmdir", "trash", "purge", "wipe"),
}


def implied_depth(tool: str, selector: str, *, transfers: bool) -> Depth:
    """Guesses the depth of a binding that states none, from the names of the tool and argument.

    The guess is never "shallow", so it can only make a check stricter. `transfers` is true if the
    tool binds several paths and writes one of them, as a move or a copy does.
    """
    own_name = tool.rpartition("/")[2]  # without its server's
    words = {word.lower() for word in WORD.findall(f"{own_name} {selector}")}
    sweeps = words & _SWEEPS and words.isdisjoint({"file", "filename", "filepath"})
    return "deep" if transfers or words & (_MOVES | _FOLDERS) or sweeps else "unknown"


def to_grant(path: str, depth: Depth) -> str:
    """Returns what a grant has to cover: "/a" itself or, for a deep binding, "/a/**"."""
    return path.removesuffix("/") + "/**" if depth == "deep" else path
