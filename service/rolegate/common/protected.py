"""Tells whether a path could reach a protected file or folder, however the path is spelled.

The decision and the proxy share this module. It does no I/O.
"""

import re
from collections.abc import Iterable

from rolegate.common.text import loosely

_PLAIN = re.compile(r"(?:/[A-Za-z0-9_.@+-]++(?<!\.))++").fullmatch
# Some servers cut a name at ";" or "#". Some file systems ignore invisible characters.
_IGNORED = re.compile(r"(?<!/)[;#][^/]*+|[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_TRIMMED = ". \t\"'"  # from the end of a name, by some servers and by Windows
EXPANDED = re.compile(r"[*?\[{$]").search  # a wildcard or a variable
# A process's folder has its environment, and links to its open files and to the root.
_PROCESS = re.compile(r"/proc/(?:\d++|self|thread-self)/").match


class Protected:
    """A set of absolute paths. No grant opens them, or anything below them."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self.paths = tuple(dict.fromkeys(paths))
        self._folded = tuple(map(folded_path, self.paths))
        self._above = frozenset(
            path[: slash.end()] for path in self._folded for slash in re.finditer("/", path)
        )

    def is_reached(self, path: str, *, shallow: bool) -> bool:
        """Returns whether a tool that is given this absolute path could reach a protected one.

        A path counts with everything below it, unless it is `shallow`. So if /etc/rolegate is
        protected, /etc reaches it, but a shallow /etc does not.
        """
        if not self.paths:
            return False
        if (special := EXPANDED(folded := folded_path(path))) and any(
            own.startswith(folded[: special.start()]) for own in self._folded
        ):
            return True
        if folded.startswith(self._folded) or _PROCESS(folded):
            return True
        return not shallow and folded in self._above

    def holds(self, pattern: str) -> bool:
        """Returns whether a path, or everything that a grant's pattern covers, is protected."""
        return folded_path(pattern.removesuffix("/**")).startswith(self._folded)

    def is_inside(self, path: str) -> bool:
        """Returns whether a path is protected, or lies in a process's folder under /proc."""
        return self.holds(path) or bool(_PROCESS(folded_path(path)))

    def is_above(self, path: str) -> bool:
        """Returns whether a path is protected, or has something protected below it."""
        return folded_path(path) in self._above


def folded_path(path: str) -> str:
    """Returns one spelling, ending with a slash, for all paths that could name the same file."""
    if _PLAIN(path):
        return path.lower() + "/"
    names = (name.rstrip(_TRIMMED) for name in _IGNORED.sub("", loosely(path)).split("/"))
    return "/" + "".join(f"{name}/" for name in names if name)


NOTHING = Protected()
