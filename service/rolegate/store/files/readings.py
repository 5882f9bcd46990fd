"""One reading of a policy folder, with what is needed to tell who has left a workspace."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from rolegate.decision.policy import Policy
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.rule_file import FILES
from rolegate.model.problems import errors_in
from rolegate.model.selection import Selection
from rolegate.store.files.folder import Folder

_ROLES = FILES["roles"]
_TICK = 0.02  # seconds by which the file system's clock may lag


@dataclass(frozen=True, eq=False)
class Reading:
    policy: Policy  # the policy that this reading put in force
    folder: Folder
    valid: bool
    saved: datetime  # when roles.csv last changed
    changed: datetime  # when anything that affects membership last changed
    time: datetime  # when it was read
    trusted_from: float  # until then, by time.monotonic(), roles.csv may be half saved

    @property
    def roles(self) -> str:
        return self.folder.texts[_ROLES]

    def reaches_end_of(self, earlier: "Reading") -> bool:
        """Returns whether roles.csv has the earlier last line, and so was saved to its end."""
        last = earlier.roles.rstrip().rpartition("\n")[2]
        return self.roles.count(last) >= earlier.roles.count(last)

    def is_trusted(self) -> bool:
        return time.monotonic() >= self.trusted_from

    def means_to_keep(self, workspace: str, user: str) -> bool:
        """Returns whether this person may lack a role only because the folder has an error.

        For example, `g, mina, role:Veiwer, acme` is a typing mistake, and not a removal of mina.
        """
        if self.valid:
            return False
        own = (line for line in self._wrong_lines if _names(line, user))
        return self._named.has(workspace, user) or any(
            _names(line, workspace) or not any(_names(line, other) for other in self._named)
            for line in own
        )

    @cached_property
    def _named(self) -> Selection:
        return Selection.of(
            rule for f in self.folder.files if f.model == "roles" for rule in f.rules()
        )

    @cached_property
    def _wrong_lines(self) -> list[str]:
        return [error.text for error in errors_in(self.folder.problems) if error.source == _ROLES]


def _names(line: str, name: str) -> bool:
    """Returns whether the line has the name as a whole word, even if a comma is missing."""
    apart = r"""[^\s,;"']"""
    return name in line and bool(re.search(f"(?<!{apart}){re.escape(name)}(?!{apart})", line))


def last_change(folder: Path) -> datetime | None:
    """Returns when membership may last have changed, counting renames and swapped symlinks."""
    with suppress(OSError):
        own = [folder, folder / _ROLES, folder / CATALOG]
        links = filter(Path.is_symlink, [*own, *folder.absolute().parents])
        last = max(status.st_ctime for status in (*map(Path.stat, own), *map(Path.lstat, links)))
        return datetime.fromtimestamp(last + _TICK, UTC)
    return None
