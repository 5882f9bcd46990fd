"""Rules from a folder that an admin is editing."""

import asyncio
import json
import os
import time
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from rolegate.decision.policy import Policy
from rolegate.formats.catalog_file import CATALOG
from rolegate.model.errors import Error, Outage
from rolegate.model.problems import InvalidPolicy, Problem, errors_in
from rolegate.store.coalescer import Coalescer
from rolegate.store.files.folder import POLICY_FILES, Folder, parse_folder, read_texts
from rolegate.store.shipped import MODEL_FILES, enforcers
from rolegate.store.source import log, report

# Longer than a tick of the file system's clock, so any write after a reading changes the ctime.
_STILL = 0.025
# For a file that looks half saved. Cut short, "acme-test" would be another workspace.
_STILL_IF_UNFINISHED = 0.3
_STILL_IF_WHOLE_SECONDS = 2.1
_GIVE_UP = 10.0

_SIGNED = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size", "st_ino", "st_dev")
_Signature = list[tuple[int, int, int, int, int] | None]  # for each file: ctime first
_Reading = tuple[dict[str, str], list[Problem]]


class FileSource:
    """While the CSV files have errors, it serves what they still hold of the last good policy.

    `keep` is a file in which workers leave the last good policy for the workers that replace them.
    """

    def __init__(self, folder: Path, keep: Path | None = None) -> None:
        self.name = str(folder)
        self.revision = ""  # of the last policy that was in force
        self._folder = folder
        self._keep = keep
        self._paths = [os.fsencode(folder / name) for name in (*POLICY_FILES, *MODEL_FILES)]
        self._watched = self._paths
        self._signature: _Signature = []
        self._policy: Policy | None = None
        self._last_good: Policy | None = None
        self._outage = ""
        self._unread: list[Problem] = []
        self._problems: Sequence[Problem] = ()
        self.refreshed = Coalescer(self._refresh)

    async def start(self) -> Policy:
        """Raises InvalidPolicy if the folder is invalid, and there is no last good policy."""
        if self._keep is not None and self._keep.exists():
            self._last_good = parse_folder(json.loads(self._keep.read_bytes()), []).policy()
        await self._load()
        if self._last_good is None:
            raise InvalidPolicy(self._problems) if self._problems else Error(self._outage)
        return self._policy or self._last_good

    def current(self) -> Policy | None:
        watched = self._watched
        return self._policy if _sign(watched) == self._signature[: len(watched)] else None

    def problems(self) -> Sequence[Problem]:
        return self._problems

    async def _refresh(self) -> Policy:
        if _sign(self._paths) != self._signature or await self._reads_differently():
            await self._load()
            report(self._problems)
        if self._policy is None:
            raise Outage(self._outage)
        return self._policy

    async def _reads_differently(self) -> bool:
        """A failure to read, such as for want of file handles, can pass with no file changing."""
        if not self._unread:
            return False
        try:
            return (await asyncio.to_thread(read_texts, self._folder))[1] != self._unread
        except Error:
            return True

    async def _load(self) -> None:
        signature, reading = await self._read_when_still()
        self._unread = [] if isinstance(reading, Error) else reading[1]
        try:
            if isinstance(reading, Error):
                raise reading
            policy, problems = await asyncio.to_thread(self._in_force, reading)
            outage = f"{errors_in(problems)[0]}" if policy is None else ""
        except Error as error:
            policy, problems, outage = None, [], str(error)
        self._signature, self._policy, self._problems = signature, policy, problems
        self._outage = outage and f"the policy cannot be read: {outage}"
        # A stray model file changes no verdict, so it is probed only while it may be the error.
        self._watched = self._paths if errors_in(problems) else self._paths[: len(POLICY_FILES)]
        if policy is not None:
            self.revision = policy.revision
            log.info("policy loaded", revision=policy.revision, rules=policy.rule_count())

    async def _read_when_still(self) -> tuple[_Signature, _Reading | Error]:
        deadline = time.monotonic() + _GIVE_UP
        while time.monotonic() < deadline:
            signature = _sign(self._paths)
            await asyncio.sleep(_STILL_IF_WHOLE_SECONDS if _coarse(signature) else _STILL)
            if _sign(self._paths) != signature:
                continue
            reading: _Reading | Error
            try:
                reading = await asyncio.to_thread(read_texts, self._folder)
            except Error as error:
                reading = error
            if self._unfinished(reading, signature):
                await asyncio.sleep(_STILL_IF_UNFINISHED)
            if _sign(self._paths) == signature:
                return signature, reading
        raise Outage("the policy cannot be read: its files do not stop changing")

    def _unfinished(self, reading: _Reading | Error, signature: _Signature) -> bool:
        if isinstance(reading, Error):
            return True
        changed = {
            name
            for index, name in enumerate(POLICY_FILES)
            if signature[index : index + 1] != self._signature[index : index + 1]
        }
        return any(not reading[0].get(name, "").endswith(("\n", "\r")) for name in changed)

    def _in_force(self, reading: _Reading) -> tuple[Policy | None, list[Problem]]:
        folder = parse_folder(*reading)
        if not errors_in(folder.problems):
            self._last_good = folder.policy()
            self._leave_for_others(folder)
            return self._last_good, folder.problems
        good = self._last_good
        if good is None or folder.catalog is None or not folder.readable:
            # An outage is reported by its first problem, which must be one that caused it.
            survivable = folder.texts.keys() - {CATALOG}
            folder.problems.sort(
                key=lambda problem: (problem.warning, problem.source in survivable)
            )
            return None, folder.problems
        policy = Policy.build(
            good.catalog.narrowed_by(folder.catalog),
            (rule for rule in good.rules() if rule in folder.rules),
            enforcers(),
            f"{good.revision}-{folder.revision}",
        )
        return policy, folder.problems

    def _leave_for_others(self, folder: Folder) -> None:
        if self._keep is not None:
            draft = self._keep.with_suffix(f".{os.getpid()}")
            try:
                draft.write_text(json.dumps(folder.texts))
                draft.replace(self._keep)
            except OSError as error:
                log.warning("cannot keep the last good policy", cause=str(error))


def _sign(paths: list[bytes]) -> _Signature:
    signature: _Signature = []
    for path in paths:
        try:
            signature.append(_SIGNED(os.stat(path)))
        except OSError:
            signature.append(None)
    return signature


def _coarse(signature: _Signature) -> bool:
    """Whether a file has just changed on a file system that keeps whole seconds."""
    recently = time.time_ns() - 10 * 10**9
    return any(file and file[0] % 10**9 == 0 and file[0] > recently for file in signature)
