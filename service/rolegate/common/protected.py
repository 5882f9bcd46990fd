"""Tells whether a path could reach a protected file or folder, however the path is spelled.

The decision and the proxy share this module. It does no I/O.
"""

import re
from collections.abc import Iterable
from functools import cached_property

from rolegate.common.loose_paths import EXPANDED, folded_path, glob_ending, is_glob_match

_LEADING_PARAMETERS = re.compile(r"^(?:;[^/]*+/)*+")  # a server that builds a URL may drop them
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:").match
# WSL has Windows's drives in /mnt, and shows its own files to Windows as a share.
_WSL_DRIVE = re.compile(r"^/mnt/([a-z])(?=/)")
_WSL_SHARE = re.compile(r"^/wsl(?:\$|\.localhost)/[^/]++")
# A process's folder has its environment, and links to its open files and to the root.
_PROCESS = re.compile(r"/proc/(?:\d++|self|thread-self)/").match


class Protected:
    """A set of absolute paths. No grant opens them, or anything below them."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self.paths = tuple(dict.fromkeys(paths))
        folded = [*map(folded_path, self.paths)]
        self._folded = tuple({*folded, *(_WSL_DRIVE.sub(r"/\1:", path) for path in folded)})
        self._above = frozenset(
            path[: slash.end()] for path in self._folded for slash in re.finditer("/", path)
        )

    def is_reached(self, path: str, *, shallow: bool) -> bool:
        """Returns whether a tool that is given this path could reach a protected one.

        A path counts with everything below it, unless it is `shallow`. So if /etc/rolegate is
        protected, /etc reaches it, but a shallow /etc does not. A relative path
        may start in any folder, so "rolegate" and "etc/rolegate" both reach it.
        """
        if not self.paths:
            return False
        if path[:1] != "/" and not _ABSOLUTE(path):
            return self._endings.is_reached(_LEADING_PARAMETERS.sub("/", path), shallow=shallow)
        if (folded := folded_path(path)).startswith("/wsl"):
            folded = _WSL_SHARE.sub("", folded)
        if special := EXPANDED(folded):
            start, ending = folded[: special.start()], glob_ending(folded[special.start() :])
            if any(is_glob_match(own, start, ending) for own in self._folded):
                return True
        if folded.startswith(self._folded) or _PROCESS(folded):
            return True
        return not shallow and folded in self._above

    def holds(self, pattern: str) -> bool:
        """Returns whether a path, or everything that a grant's pattern covers, is protected."""
        own = self if _ABSOLUTE(pattern) else self._endings
        return folded_path(pattern.removesuffix("/**")).startswith(own._folded)

    def is_inside(self, path: str) -> bool:
        """Returns whether a path is protected, or lies in a process's folder under /proc."""
        return self.holds(path) or bool(_PROCESS(folded_path(path)))

    def is_above(self, path: str) -> bool:
        """Returns whether a path is protected, or has something protected below it."""
        return folded_path(path) in self._above

    @cached_property
    def _endings(self) -> "Protected":
        """The protected paths as seen from each folder above them."""
        starts = ((path, found) for path in self._folded for found in re.finditer("/.", path))
        return Protected(path[found.start() :] for path, found in starts)


NOTHING = Protected()
