"""One JSON line for each check. It never holds a token, or an argument but a refused address."""

import fcntl
import os
import stat
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from json.encoder import encode_basestring_ascii as _json

import structlog

from rolegate.app.checks import Outcome
from rolegate.decision.policy import Policy
from rolegate.model import limits
from rolegate.model.errors import Error, Malformed
from rolegate.server.telemetry.metrics import Metrics
from rolegate.store.credentials.secret import SECRET

log = structlog.get_logger()


class DecisionLog:
    """`target` is a file to append to, or "-" for standard output."""

    def __init__(self, target: str, metrics: Metrics | None) -> None:
        self._metrics = metrics
        self._target = target
        self._failing = False
        try:
            self._open()
        except OSError as error:
            raise Error(f"cannot write the decision log {target}: {error.strerror}") from None

    def record(self, policy: Policy, outcomes: Sequence[Outcome]) -> None:
        """A full disk stops no one's work, but it is reported."""
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        now = f"{_second(seconds)}.{nanoseconds // 1000:06}Z"
        head = f'{{"time":"{now}","revision":"{policy.revision}"'
        lines = "".join([_line(head, outcome) for outcome in outcomes])
        data = SECRET.sub(r"\1...", lines).encode()  # a key may be given as a user by mistake
        try:
            self._append(data)
        except OSError as error:
            if not self._failing:
                log.error("cannot write the decision log", cause=error.strerror)
            self._failing = True
            if self._metrics:
                self._metrics.unlogged(len(outcomes))
        else:
            self._failing = False

    def follow_rotation(self) -> None:
        """Opens the file again if it has been moved away."""
        if self._target == "-":
            return
        with suppress(OSError):
            if not os.path.exists(self._target) or not os.path.samestat(
                os.stat(self._target), os.fstat(self._file)
            ):
                moved = self._file
                self._open()
                os.close(moved)

    def _open(self) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        self._file = (
            sys.stdout.fileno() if self._target == "-" else os.open(self._target, flags, 0o600)
        )
        self._appends_whole = stat.S_ISREG(os.fstat(self._file).st_mode)

    def _append(self, data: bytes) -> None:
        # A pipe splits long writes, so there the workers take turns.
        if not self._appends_whole:
            fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            while data:
                data = data[os.write(self._file, data) :]
        finally:
            if not self._appends_whole:
                fcntl.lockf(self._file, fcntl.LOCK_UN)


@lru_cache(maxsize=1)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def _line(head: str, outcome: Outcome) -> str:
    """Written by hand, since json.dumps would cost more than the decision does."""
    if isinstance(outcome, Malformed):
        # Any field of a malformed check might be a secret in the wrong place.
        return f'{head},"allowed":false,"code":"malformed"}}\n'
    request, refusal = outcome.request, outcome.refusal
    who = f'"user":{_json(request.caller.user)}'
    if credential := request.caller.credential:
        who += f',"{credential.kind}":{_json(credential.id)}'
    what = request.name
    if request.kind == "resource":  # a URI can hold arguments, so only its catalog entry is named
        what = outcome.entry.name if outcome.entry else ""
    verdict = '"allowed":true'
    if refusal is not None:
        verdict = f'"allowed":false,"code":"{refusal.code}"'
        if refusal.address:
            verdict += f',"address":{_json(refusal.address)}'
    return (
        f'{head},"caller":{{{who}}},"workspace":{_json(request.workspace)},'
        f'"{request.kind}":{_json(what[: limits.NAME])},{verdict}}}\n'
    )
