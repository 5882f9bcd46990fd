"""Serves rules from a folder, which an admin may be editing at any moment."""

import asyncio
import json
import os
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Final

from rolegate.common.protected import NOTHING
from rolegate.decision.compiler import recompile
from rolegate.decision.policy import Policy
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.rule_file import FILES
from rolegate.model.errors import Error, Outage
from rolegate.model.names import escaped
from rolegate.model.problems import InvalidPolicy, Problem, errors_in
from rolegate.model.selection import Selection
from rolegate.store.concurrency import Coalescer
from rolegate.store.files.folder import (
    EDITED_FILES,
    Folder,
    files_read_under,
    protected_with,
    read_texts,
)
from rolegate.store.files.partial_save import PartialSaveGuard, Signature
from rolegate.store.shipped import MODEL_FILES
from rolegate.store.source import Logger, Wanted

# Longer than a tick of the file system's clock, so any write after a reading changes the ctime.
_STILL = 0.025
# A longer wait for a file that looks half saved, in which "acme-test" might read as "acme".
_STILL_IF_UNFINISHED = 0.3
_STILL_IF_WHOLE_SECONDS = 2.1
_GIVE_UP = 10.0
_TICK = 0.02  # seconds by which the file system's clock may lag
_ROLES = FILES["roles"]
_UNREADABLE = "the policy cannot be read"
_INVALID = "the policy is invalid; `rolegate validate` lists every problem"

_SIGNED = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size", "st_ino", "st_dev")
_Signature = list[Signature | None]  # for each file
_Texts = tuple[dict[str, str], list[Problem]]


@dataclass(frozen=True, eq=False)
class Reading:
    """One reading of the folder, with what is needed to tell who has left a workspace."""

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
        (roles,) = (file for file in self.folder.files if file.model == "roles")
        return Selection.of(roles.rules())

    @cached_property
    def _wrong_lines(self) -> list[str]:
        return [error.text for error in errors_in(self.folder.problems) if error.source == _ROLES]


@dataclass(frozen=True, slots=True)
class _Loaded:
    """The result of one reading. It is replaced as a whole, so no thread sees parts of two."""

    signature: _Signature
    probed: list[bytes]  # the files that each request looks at
    policy: Policy | None = None
    outage: str = ""  # why there is no policy
    problems: Callable[[], Sequence[Problem]] = tuple  # computed on demand, since that is slow
    unread: Sequence[Problem] = ()  # the problems that kept a file from being read
    until: float | None = None  # the time.monotonic() at which to reload even with no change

    def has_lapsed(self) -> bool:
        return self.until is not None and time.monotonic() >= self.until


class FileSource:
    """A RuleSource for a folder. Raises InvalidPolicy if it has no valid policy to start with.

    While the CSV files have errors, it serves those rules of the last valid policy that are still
    in the files. A broken edit can thus take access away, but never give any.

    - `keep` is a file in which a worker saves the last valid policy for its replacement.
    - `own` are the process's other files, which tools may not touch either.
    - With `queue_readings`, each reading is added to `readings` before it takes effect, and stays
      there until the membership tracker takes it.
    - Unless the policy is `needed`, a folder that is invalid from the start is only an outage.
    """

    kind: Final = "files"

    def __init__(
        self,
        path: Path,
        log: Logger,
        keep: Path | None = None,
        own: Sequence[Path] = (),
        *,
        queue_readings: bool = False,
        needed: bool = True,
    ) -> None:
        self.name = str(path)
        self.revision = ""
        self.protected = NOTHING
        self.readings: deque[Reading] = deque()
        self.on_reading: Callable[[], Awaitable[None]] | None = None
        self._queue_readings = queue_readings
        self._path = path
        self._own = [*own, keep.parent] if keep else own
        self._log = log
        self._keep = keep
        self._paths = [os.fsencode(path / name) for name in (*EDITED_FILES, *MODEL_FILES)]
        self._guard = PartialSaveGuard(path)
        self._folder = Folder()  # the last reading that could be compiled
        self._last_good: Policy | None = None
        self._since_good = Selection()
        if keep is not None and keep.exists():
            self._take((json.loads(keep.read_bytes()), []), [])
        self._loaded = _Loaded([], [])
        self._load()
        if self._last_good is None and needed:
            problems = self._loaded.problems()
            raise InvalidPolicy(problems) if problems else Error(self._loaded.outage)
        self._inspected: tuple[object, Sequence[Problem]] = None, ()
        self.refreshed: Coalescer[Policy] = Coalescer(self._refresh)
        self.problems = Coalescer(self._inspect)

    def current(self, probed: object = None) -> Policy | None:
        if isinstance(probed, Policy):  # this method has returned it since the call arrived
            return probed
        loaded = self._loaded
        if signature_of(loaded.probed) != loaded.signature[: len(loaded.probed)]:
            return None
        return None if loaded.until and loaded.has_lapsed() else loaded.policy

    def refreshed_for(self, wanted: Wanted) -> Awaitable[Policy]:
        """Returns the whole policy, since an error anywhere in an edit holds back all of it."""
        return self.refreshed()

    def close(self) -> None:
        """Nothing is held open."""

    async def _refresh(self) -> Policy:
        before = self._loaded
        changed = signature_of(self._paths) != before.signature or before.has_lapsed()
        if changed or await self._reads_differently():
            await asyncio.to_thread(self._load)
        if (policy := self._loaded.policy) is None:
            raise Outage(self._loaded.outage or _INVALID)
        if self._loaded is not before and self.on_reading:
            await self.on_reading()
        return policy

    async def _inspect(self) -> Sequence[Problem]:
        if (find := self._loaded.problems) is not self._inspected[0]:
            self._inspected = find, await asyncio.to_thread(find)
        return self._inspected[1]

    async def _reads_differently(self) -> bool:
        """Retries a failed read, since a lack of file handles, say, can pass by itself."""
        if not self._loaded.unread:
            return False
        try:
            return (await asyncio.to_thread(read_texts, self._path))[1] != self._loaded.unread
        except Error:
            return True

    def _load(self) -> None:
        signature, reading = self._read_when_still()
        if isinstance(reading, Error):
            self._loaded = _Loaded(signature, self._paths, outage=f"{_UNREADABLE}: {reading}")
            return
        loaded = self._loaded = self._take(reading, signature)
        if loaded.policy is not None:
            self.revision = loaded.policy.revision
            count = loaded.policy.rule_count()
            self._log.info("policy loaded", revision=self.revision, rules=count)

    def _take(self, reading: _Texts, signature: _Signature) -> _Loaded:
        guard, (texts, unread) = self._guard, reading
        texts = guard.whole_lines(texts, dict(zip(EDITED_FILES, signature, strict=False)))
        folder, changed = self._folder.edited(texts, unread)
        valid, policy, outage = folder.is_valid(), None, ""
        if folder.compiled is None:
            # An outage is reported by its first problem, which must be one that caused it.
            survivable = texts.keys() - {CATALOG}
            cause = min(errors_in(folder.problems), key=lambda p: p.source in survivable)
            outage = f"{_UNREADABLE}: {cause}"
        else:
            self._folder = folder
            policy = self._in_force(folder.compiled, changed, valid)
        if valid and not guard.warnings and signature:
            self._save_last_good(texts)
        held = guard.warnings
        # At each reading, since an admin may have swapped a symlink to the folder.
        protected = self.protected = protected_with(self._path, *self._own)
        policy = policy and replace(policy, protected=protected)
        if self._queue_readings and policy and signature:
            self._queue(policy, signature)

        def problems() -> list[Problem]:
            return [*folder.parsed(protected).problems, *held]

        # A stray model file changes no verdict, so it is probed only while it may be the error.
        probed = self._paths[: len(files_read_under(folder.catalog))] if valid else self._paths
        return _Loaded(signature, probed, policy, outage, problems, unread, guard.until)

    def _queue(self, policy: Policy, signature: _Signature) -> None:
        if roles := signature[EDITED_FILES.index(_ROLES)]:
            now = datetime.now(UTC)
            reading = Reading(
                policy,
                self._folder,
                valid=self._last_good is self._folder.compiled,
                saved=min(datetime.fromtimestamp(roles[0] / 1e9, UTC), now),
                changed=min(_last_change(self._path) or now, now),
                time=now,
                trusted_from=self._guard.trusted_from(_ROLES),
            )
            self.readings.append(reading)

    def _in_force(self, compiled: Policy, changed: Selection, valid: bool) -> Policy | None:
        """Returns `compiled` if it is valid, or else what remains of the last valid policy."""
        catalog = self._guard.whole_catalog(compiled.catalog)
        revision = compiled.revision + ("-held" if catalog is not compiled.catalog else "")
        if valid:
            self._last_good, self._since_good = compiled, Selection()
            return replace(compiled, catalog=catalog, revision=revision)
        if (good := self._last_good) is None:
            return None
        for workspace, users in changed.items():
            self._since_good.add(workspace, *users or ())
        doubted = self._since_good if catalog.reads_rules_as(good.catalog) else good.everything()
        present = {
            r for r in self._folder.rules_in(doubted) if catalog.reads_alike(good.catalog, r)
        }
        return recompile(
            good,
            doubted,
            (rule for rule in good.rules_in(doubted) if rule in present),
            f"{good.revision}-{revision}",
            good.catalog.narrowed_by(catalog),
        )

    def _read_when_still(self) -> tuple[_Signature, _Texts | Error]:
        deadline = time.monotonic() + _GIVE_UP
        while time.monotonic() < deadline:
            signature = signature_of(self._paths)
            time.sleep(_STILL_IF_WHOLE_SECONDS if _coarse(signature) else _STILL)
            if signature_of(self._paths) != signature:
                continue
            reading: _Texts | Error
            try:
                reading = read_texts(self._path)
            except Error as error:
                reading = error
            if self._unfinished(reading, signature):
                time.sleep(_STILL_IF_UNFINISHED)
            if signature_of(self._paths) == signature:
                return signature, reading
        raise Outage(f"{_UNREADABLE}: its files do not stop changing")

    def _unfinished(self, reading: _Texts | Error, signature: _Signature) -> bool:
        if isinstance(reading, Error):
            return True
        before = dict(zip(EDITED_FILES, self._loaded.signature, strict=False))
        now = zip(EDITED_FILES, signature, strict=False)
        changed = [name for name, signed in now if signed != before.get(name)]
        return any(not reading[0].get(name, "").endswith(("\n", "\r")) for name in changed)

    def _save_last_good(self, texts: Mapping[str, str]) -> None:
        if self._keep is not None:
            draft = self._keep.with_suffix(f".{os.getpid()}")
            try:
                draft.write_text(json.dumps(texts))
                draft.replace(self._keep)
            except OSError as error:
                self._log.warning("cannot keep the last good policy", cause=str(error))


def signature_of(paths: Sequence[bytes | Path]) -> _Signature:
    """Returns a value that changes when a file is written, replaced, or linked elsewhere."""
    signature: _Signature = []
    remaining = map(_SIGNED, map(os.stat, paths))
    while True:
        try:
            signature.extend(remaining)
            return signature
        except OSError:  # the files before it were added, and `remaining` goes on after it
            signature.append(None)


def _coarse(signature: _Signature) -> bool:
    """Returns whether a file has just changed on a file system whose times are whole seconds."""
    recently = time.time_ns() - 10 * 10**9
    return any(file and file[0] % 10**9 == 0 and file[0] > recently for file in signature)


def _names(line: str, name: str) -> bool:
    """Returns whether the line has the name as a whole word, even if a comma is missing."""
    apart = r"""[^\s,;"']"""
    spellings = (one for one in {name, name.replace('"', '""'), escaped(name)} if one in line)
    return any(re.search(f"(?<!{apart}){re.escape(one)}(?!{apart})", line) for one in spellings)


def _last_change(folder: Path) -> datetime | None:
    """Returns when membership may last have changed, counting renames and swapped symlinks."""
    with suppress(OSError):
        own = [folder, folder / _ROLES, folder / CATALOG]
        links = filter(Path.is_symlink, [*own, *folder.absolute().parents])
        last = max(status.st_ctime for status in (*map(Path.stat, own), *map(Path.lstat, links)))
        return datetime.fromtimestamp(last + _TICK, UTC)
    return None
