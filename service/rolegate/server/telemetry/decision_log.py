"""One JSON line for each check. It never holds a token, or an argument but a refused address."""

import sys
import time
from collections.abc import Sequence
from functools import lru_cache
from json.encoder import encode_basestring_ascii as _json

from rolegate.app.checks import Outcome
from rolegate.decision.policy import Policy
from rolegate.model import limits
from rolegate.model.errors import Error, Malformed
from rolegate.server.telemetry.line_writer import LineWriter
from rolegate.store.credentials.secret import SECRET


class DecisionLog:
    """`target` is a file to append to, or "-" for standard output."""

    def __init__(self, target: str) -> None:
        try:
            self.writer = LineWriter("decision log", sys.__stdout__ if target == "-" else target)
        except OSError as error:
            raise Error(f"cannot write the decision log {target}: {error.strerror}") from None

    def record(self, policy: Policy, outcomes: Sequence[Outcome]) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        now = f"{_second(seconds)}.{nanoseconds // 1000:06}Z"
        head = f'{{"time":"{now}","revision":"{policy.revision}"'
        lines = "".join([_line(head, outcome) for outcome in outcomes])
        # A key may be given as a user by mistake.
        self.writer.write(SECRET.sub(r"\1...", lines).encode())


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
