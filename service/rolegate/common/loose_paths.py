"""Compares paths as loosely as any server might, to tell whether one could be taken for another."""

import re

from rolegate.common.text import loosely

_PLAIN = re.compile(r"(?:/[A-Za-z0-9_.@*+-]++(?<!\.))++").fullmatch
# Some servers cut a name at ";" or "#". Some file systems ignore invisible characters.
_CUT = re.compile(r"(?<!/)[;#][^/]*+")
_IGNORED = re.compile(r"[\xad\u034f\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff]")
_TRIMMED = ". \t\u1680\"'"  # from the end of a name, by some servers and by Windows
EXPANDED = re.compile(r"[*?\[{$]|[!@+]\(").search  # a wildcard or a variable
# Git lets a bracket match "/", so this leaves out those that could: [!a], [^a] and [.-0].
_BRACKETS = r"\[(?![!^])(?:(?![ -.]-)[^][{}$(/])++\]|\{[^][{}$(*?/]++\}"
_AFTER_BRACKETS = re.compile(rf"(?:{_BRACKETS})([^][{{}}$()*?/]*+)/").match
_LONG_PATH = re.compile(r"//\?/(?:unc/)?")  # a prefix that Windows allows before any path


def glob_ending(rest: str) -> str:
    """Returns how each name must end that a folded path's first wildcard could expand to.

    `rest` begins with that wildcard. So "[draft] plan.md/" is no way to reach "payroll/".
    """
    found = _AFTER_BRACKETS(rest)
    return found[1] if found else ""


def is_glob_match(path: str, start: str, ending: str) -> bool:
    """Returns whether a folded path has this start, and this ending in the name that follows."""
    return path.startswith(start) and path[len(start) :].partition("/")[0].endswith(ending)


def folded_path(path: str, *, cut: bool = True) -> str:
    """Returns one spelling, ending with a slash, for all paths that could name the same file.

    With `cut`, each name also loses what follows a ";" or a "#".
    """
    if _PLAIN(rooted := path if path[:1] == "/" else f"/{path}"):
        return rooted.lower() + "/"
    # A dotless i has the capital I, so some servers take it for a plain one.
    loose = _LONG_PATH.sub("/", loosely(rooted).replace("\\", "/").replace("\u0131", "i"))
    loose = _IGNORED.sub("", _CUT.sub("", loose) if cut else loose)
    names = (name.rstrip(_TRIMMED) for name in loose.split("/"))
    return "/" + "".join(f"{name}/" for name in names if name)
