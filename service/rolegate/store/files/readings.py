"""Hands on every reading of a folder, for whoever must not miss one that was soon replaced."""

import re
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from rolegate.decision.policy import Policy
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.rule_file import FILES
from rolegate.model.errors import Outage
from rolegate.model.problems import errors_in
from rolegate.model.selection import Selection
from rolegate.store.files.folder import EDITED_FILES, Folder
from rolegate.store.files.source import FileSource, _Loaded, _Reading, _Signature

_ROLES = FILES["roles"]
_TICK = 0.02  # seconds by which the file system's clock may lag


@dataclass(frozen=True, eq=False)
class Reading:
    policy: Policy  # the one that it put in force
    folder: Folder
    valid: bool
    saved: datetime  # when roles.csv last changed
    changed: datetime  # when anything last did that bears on who is a member
    time: datetime
    trusted_from: float  # until then, by time.monotonic(), roles.csv may be half saved

    @property
    def roles(self) -> str:
        return self.folder.texts[_ROLES]

    def reaches_end_of(self, earlier: "Reading") -> bool:
        """Whether its roles.csv has the earlier one's last line, which a save writes last."""
        last = earlier.roles.rstrip().rpartition("\n")[2]
        return self.roles.count(last) >= earlier.roles.count(last)

    def is_trusted(self) -> bool:
        return time.monotonic() >= self.trusted_from

    def means_to_keep(self, workspace: str, user: str) -> bool:
        """Whether it may be only an error in the folder that leaves this person without a role."""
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


class RecordingFileSource(FileSource):
    """A reading is in `readings` before its policy is in force, and stays until it is taken out."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        self.readings: deque[Reading] = deque()
        self.on_reading: Callable[[], Awaitable[None]] | None = None
        self.outage = ""  # set while the database has restrictions that this release cannot read
        super().__init__(*arguments, **settings)

    def current(self, probed: object = None) -> Policy | None:
        """`probed` may be what this returned since the call arrived, which saves a second look."""
        if self.outage:
            return None
        return probed if isinstance(probed, Policy) else super().current()

    async def _refresh(self) -> Policy:
        if self.outage:
            raise Outage(self.outage)
        before = self._loaded
        policy = await super()._refresh()
        if self._loaded is not before and self.on_reading:
            await self.on_reading()
        return policy

    def _take(self, reading: _Reading, signature: _Signature) -> _Loaded:
        loaded = super()._take(reading, signature)
        if loaded.policy and signature and (roles := signature[EDITED_FILES.index(_ROLES)]):
            now, saved = datetime.now(UTC), datetime.fromtimestamp(roles[0] / 1e9, UTC)
            valid = self._last_good is self._folder.compiled
            trusted_from = self._guard.trusted_from(_ROLES)
            times = min(saved, now), min(_last_change(self._path) or now, now), now
            self.readings.append(Reading(loaded.policy, self._folder, valid, *times, trusted_from))
        return loaded


def _names(line: str, name: str) -> bool:
    """As a whole word, in a line that may have lost a comma."""
    apart = r"""[^\s,;"']"""
    return name in line and bool(re.search(f"(?<!{apart}){re.escape(name)}(?!{apart})", line))


def _last_change(folder: Path) -> datetime | None:
    """A rename or a symlink can bring old files back, so those count too."""
    with suppress(OSError):
        own = [folder, folder / _ROLES, folder / CATALOG]
        links = filter(Path.is_symlink, [*own, *folder.absolute().parents])
        last = max(status.st_ctime for status in (*map(Path.stat, own), *map(Path.lstat, links)))
        return datetime.fromtimestamp(last + _TICK, UTC)
    return None
