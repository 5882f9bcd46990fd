"""Rules from a folder that an admin is editing."""

import asyncio
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Final

from rolegate.decision.compiler import compile_policy
from rolegate.decision.policy import Policy
from rolegate.formats.catalog_file import CATALOG
from rolegate.model.errors import Error, Outage
from rolegate.model.problems import InvalidPolicy, Problem, errors_in
from rolegate.store.coalescer import Coalescer
from rolegate.store.files.folder import POLICY_FILES, parse_folder, read_texts
from rolegate.store.parsed_policy import ParsedPolicy
from rolegate.store.shipped import MODEL_FILES, enforcers
from rolegate.store.source import Logger, report

# Longer than a tick of the file system's clock, so any write after a reading changes the ctime.
_STILL = 0.025
# For a file that looks half saved. Cut short, "acme-test" would be another workspace.
_STILL_IF_UNFINISHED = 0.3
_STILL_IF_WHOLE_SECONDS = 2.1
_GIVE_UP = 10.0

_SIGNED = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size", "st_ino", "st_dev")
_Signature = list[tuple[int, int, int, int, int] | None]  # for each file: ctime first
_Reading = tuple[dict[str, str], list[Problem]]


@dataclass(frozen=True, slots=True)
class _Loaded:
    """One reading of the folder. It is replaced whole, so that no thread sees parts of two."""

    signature: _Signature
    probed: list[bytes]  # the files that each request looks at
    policy: Policy | None = None
    outage: str = ""  # why there is no policy
    problems: Sequence[Problem] = ()
    unread: Sequence[Problem] = ()  # those of `problems` that kept a file from being read


class FileSource:
    """While the CSV files have errors, it serves what they still hold of the last good policy.

    `keep` is a file in which workers leave the last good policy for the workers that replace them.
    Raises InvalidPolicy if the folder is invalid, and there is no last good policy.
    """

    kind: Final = "files"

    def __init__(self, folder: Path, log: Logger, keep: Path | None = None) -> None:
        self.name = str(folder)
        self.revision = ""
        self._folder = folder
        self._log = log
        self._keep = keep
        self._paths = [os.fsencode(folder / name) for name in (*POLICY_FILES, *MODEL_FILES)]
        self._last_good: Policy | None = None
        if keep is not None and keep.exists():
            self._last_good = parse_folder(json.loads(keep.read_bytes()), []).policy()
        self._loaded = _Loaded([], [])
        self._load()
        if self._last_good is None:
            problems = self._loaded.problems
            raise InvalidPolicy(problems) if problems else Error(self._loaded.outage)
        report(log, self._loaded.problems)
        self.refreshed = Coalescer(self._refresh)

    def current(self) -> Policy | None:
        loaded = self._loaded
        return (
            loaded.policy
            if _sign(loaded.probed) == loaded.signature[: len(loaded.probed)]
            else None
        )

    def problems(self) -> Sequence[Problem]:
        return self._loaded.problems

    async def audit(self) -> None:
        """Nothing to do: every probe looks at the files themselves."""

    def close(self) -> None:
        """Nothing is held open."""

    async def _refresh(self) -> Policy:
        if _sign(self._paths) != self._loaded.signature or await self._reads_differently():
            await asyncio.to_thread(self._load)
            report(self._log, self._loaded.problems)
        if self._loaded.policy is None:
            raise Outage(self._loaded.outage)
        return self._loaded.policy

    async def _reads_differently(self) -> bool:
        """A failure to read, such as for want of file handles, can pass with no file changing."""
        if not self._loaded.unread:
            return False
        try:
            return (await asyncio.to_thread(read_texts, self._folder))[1] != self._loaded.unread
        except Error:
            return True

    def _load(self) -> None:
        signature, reading = self._read_when_still()
        unread = [] if isinstance(reading, Error) else reading[1]
        try:
            if isinstance(reading, Error):
                raise reading
            policy, problems = self._in_force(reading)
            cause = f"{errors_in(problems)[0]}" if policy is None else ""
        except Error as error:
            policy, problems, cause = None, [], str(error)
        outage = cause and f"the policy cannot be read: {cause}"
        # A stray model file changes no verdict, so it is probed only while it may be the error.
        probed = self._paths if errors_in(problems) else self._paths[: len(POLICY_FILES)]
        self._loaded = _Loaded(signature, probed, policy, outage, problems, unread)
        if policy is not None:
            self.revision = policy.revision
            self._log.info("policy loaded", revision=policy.revision, rules=policy.rule_count())

    def _read_when_still(self) -> tuple[_Signature, _Reading | Error]:
        deadline = time.monotonic() + _GIVE_UP
        while time.monotonic() < deadline:
            signature = _sign(self._paths)
            time.sleep(_STILL_IF_WHOLE_SECONDS if _coarse(signature) else _STILL)
            if _sign(self._paths) != signature:
                continue
            reading: _Reading | Error
            try:
                reading = read_texts(self._folder)
            except Error as error:
                reading = error
            if self._unfinished(reading, signature):
                time.sleep(_STILL_IF_UNFINISHED)
            if _sign(self._paths) == signature:
                return signature, reading
        raise Outage("the policy cannot be read: its files do not stop changing")

    def _unfinished(self, reading: _Reading | Error, signature: _Signature) -> bool:
        if isinstance(reading, Error):
            return True
        changed = {
            name
            for index, name in enumerate(POLICY_FILES)
            if signature[index : index + 1] != self._loaded.signature[index : index + 1]
        }
        return any(not reading[0].get(name, "").endswith(("\n", "\r")) for name in changed)

    def _in_force(self, reading: _Reading) -> tuple[Policy | None, list[Problem]]:
        folder = parse_folder(*reading)
        if not errors_in(folder.problems):
            self._last_good = folder.policy()
            self._leave_for_others(folder)
            return self._last_good, folder.problems
        good, readable = self._last_good, folder.texts.keys() >= set(POLICY_FILES)
        if good is None or folder.catalog is None or not readable:
            # An outage is reported by its first problem, which must be one that caused it.
            survivable = folder.texts.keys() - {CATALOG}
            folder.problems.sort(
                key=lambda problem: (problem.warning, problem.source in survivable)
            )
            return None, folder.problems
        policy = compile_policy(
            good.catalog.narrowed_by(folder.catalog),
            (rule for rule in good.rules() if rule in folder.rules),
            enforcers(),
            f"{good.revision}-{folder.revision}",
        )
        return policy, folder.problems

    def _leave_for_others(self, folder: ParsedPolicy) -> None:
        if self._keep is not None:
            draft = self._keep.with_suffix(f".{os.getpid()}")
            try:
                draft.write_text(json.dumps(folder.texts))
                draft.replace(self._keep)
            except OSError as error:
                self._log.warning("cannot keep the last good policy", cause=str(error))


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
