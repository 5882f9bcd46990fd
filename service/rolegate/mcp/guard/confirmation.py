"""Asks the person before a tool with `confirm = true` runs, and ties a call's rounds together.

Before revision 2026-07-28, the guard sends an elicitation request in the middle of the call. From
that revision on, it returns the question as the call's result, and the client repeats the call with
the answer and a `requestState`. That state is valid once, for the same call only.

A handler can ask its own questions in that way. If the call was confirmed, or has used up a count
or an approval, the guard wraps the handler's state in its own, and the next round needs neither.
"""

import hashlib
import json
import re
import secrets
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from time import monotonic

import anyio
from mcp import MCPError, types
from mcp.types.methods import is_input_required
from pydantic import ValidationError

from rolegate.mcp._failures import Refused, refused
from rolegate.mcp.guard.call import CallChecker, Target
from rolegate.mcp.guard.protocol import Context, Json, is_modern
from rolegate.mcp.guard.requesters import principal_of
from rolegate.v1.common_pb2 import ACCESS_WRITE, ObjectAccess

REQUIRED = "confirmation_required"
ANSWER_WITHIN = 600  # seconds
_MOST_OPEN = 1000  # unanswered questions per caller
_MOST_LINES = 50  # per list in a question
_LONGEST_VALUE = 500
# The rounds that one count or approval pays for, so that a call cannot stay open for ever.
_MOST_ROUNDS = 10

# A `requestState` has the call's stage, how many rounds have run on its count, its id and a random
# word, and then any state of the handler's.
_ASKED, _CONFIRMED, _COUNTED = "confirmation", "confirmed", "counted"
_STATE = re.compile(
    rf"rolegate ({_ASKED}|{_CONFIRMED}|{_COUNTED}) (\d\d?) (\S+) [^:]+(?::(.*))?", re.DOTALL
).fullmatch
_KEY = "rolegate_confirmation"
_STALE = "this answer has been used, has expired or is for another call; make the call anew"
_NO_FIELDS: Json = {"type": "object", "properties": {}}
_FORMS = types.ClientCapabilities(
    elicitation=types.ElicitationCapability(form=types.FormElicitationCapability())
)


class PendingConfirmations:
    """The states that await an answer. They are kept in memory so that each works only once."""

    def __init__(self) -> None:
        # Maps each caller to their states' digests and deadlines. Both keep the newest last.
        self._open: OrderedDict[str, dict[bytes, float]] = OrderedDict()

    def issue(self, owner: str, digest: bytes) -> None:
        now, own = monotonic(), self._open.pop(owner, {})
        while self._open and max(next(iter(self._open.values())).values(), default=now) <= now:
            self._open.popitem(last=False)
        if len(own) >= _MOST_OPEN:
            del own[next(iter(own))]
        own[digest] = now + ANSWER_WITHIN
        self._open[owner] = own

    def redeem(self, owner: str, digest: bytes) -> bool:
        deadline = self._open.get(owner, {}).pop(digest, None)
        return deadline is not None and monotonic() < deadline


class Confirmation:
    """Handles the guard's part of one round. Make it before the handler runs.

    Pass `ctx` on: it has the guard's state and answer removed.
    """

    def __init__(
        self, pending: PendingConfirmations, ctx: Context, checker: CallChecker, target: Target
    ) -> None:
        self.ctx = ctx
        self.given = False  # whether the person has agreed
        self._pending = pending
        self._checker = checker
        self._target = target
        self._modern = is_modern(ctx)
        self._rounds = 0
        self._state = (ctx.params or {}).get("requestState") if self._modern else None
        # This is taken now, because a handler may mutate its arguments.
        call = [checker.requester.workspace, target.kind, target.name, target.arguments]
        self._call = json.dumps(call, sort_keys=True)

    def read_answer(self) -> None:
        """Reads the request's answer, if any. Raises Refused unless it approves this very call."""
        if not (isinstance(self._state, str) and (found := _STATE(self._state))):
            return
        stage, rounds, call_id, own = found.groups()
        if self._pending.redeem(self._owner, self._digest(self._state)):
            if int(rounds) < _MOST_ROUNDS:
                self._checker.call_id = call_id  # the repeated call keeps the first round's id
                self._rounds = int(rounds)
                self._checker.counted = self._checker.is_metered = self._rounds > 0
        elif stage != _COUNTED:  # such a round is a new call, which counts or needs approval anew
            raise self._refused(_STALE)
        params = dict(self.ctx.params or {})
        del params["requestState"]
        if stage == _ASKED:
            answers = params.pop("inputResponses", None)
            answer = answers.get(_KEY) if isinstance(answers, dict) else None
            self._accept(answer.get("action") if isinstance(answer, dict) else None)
        elif own is not None:
            params["requestState"] = own
        self.given |= stage == _CONFIRMED
        self.ctx = replace(self.ctx, params=params)

    async def ask(self, needed: Refused, shown_name: str) -> Json | None:
        """Asks the person. Returns None if they agreed, and raises Refused if they did not.

        On revision 2026-07-28, it returns the question instead, as a result to send.
        """
        session = self.ctx.session
        reachable = self._modern or session.can_send_request
        if not (reachable and session.check_client_capability(_FORMS)):
            raise self._refused("this client or connection cannot ask them (elicitation)")
        if self._state is not None:  # this state is not one that the guard issued
            raise self._refused(_STALE)
        target = replace(self._target, name=shown_name)
        message = question(target, self._checker.requester.workspace, needed.refusal.objects)
        if self._modern:
            params = {"mode": "form", "message": message, "requestedSchema": _NO_FIELDS}
            return {
                "resultType": "input_required",
                "inputRequests": {_KEY: {"method": "elicitation/create", "params": params}},
                "requestState": self._new_state(_ASKED),
                "_meta": dict(needed.data),
            }
        self._accept(await self._ask_now(message))
        return None

    def carry_forward(self, result: Json) -> Json:
        """Lets the call go on as it is, when the handler returns a question of its own."""
        needs_state = self.given or self._checker.is_metered
        if not (needs_state and self._modern and is_input_required(result)):
            return result
        stage = _CONFIRMED if self.given else _COUNTED
        return result | {"requestState": self._new_state(stage, result.get("requestState"))}

    async def _ask_now(self, message: str) -> str | None:
        try:
            with anyio.fail_after(ANSWER_WITHIN):
                asking = self.ctx.session.elicit_form(message, _NO_FIELDS, self.ctx.request_id)
                return (await asking).action
        except (MCPError, ValidationError, TimeoutError):
            return None

    def _accept(self, action: object) -> None:
        if action == "decline":
            raise self._refused("they declined this one; do not repeat it unless they ask")
        if action == "cancel":
            raise self._refused("they closed the question without an answer")
        if action != "accept":
            raise self._refused("the client gave no valid answer in time")
        self.given = True

    def _new_state(self, stage: str, own: str | None = None) -> str:
        checker = self._checker
        rounds = self._rounds + 1 if checker.is_metered and checker.counted else 0
        state = f"rolegate {stage} {rounds} {checker.call_id} {secrets.token_urlsafe(16)}"
        state += "" if own is None else f":{own}"
        self._pending.issue(self._owner, self._digest(state))
        return state

    def _digest(self, state: str) -> bytes:
        return hashlib.sha256(json.dumps([state, self._call]).encode()).digest()

    @property
    def _owner(self) -> str:
        return principal_of(self.ctx, self._checker.requester.caller)

    def _refused(self, why: str) -> Refused:
        name = json.dumps(self._target.name, ensure_ascii=False)
        return refused(REQUIRED, f"the person must confirm each call of {name}, and {why}")


def question(target: Target, workspace: str, objects: Iterable[ObjectAccess]) -> str:
    """Returns the text that the person reads. A model wrote the values, so each is escaped."""
    writes_first = sorted(objects, key=lambda each: each.access != ACCESS_WRITE)
    touched = [
        f"{each.kind} {_code(each.object)} ({'write' if each.access == ACCESS_WRITE else 'read'})"
        for each in writes_first
    ]
    arguments = [
        f"{_code(name)}: {_code(json.dumps(value, ensure_ascii=False))}"
        for name, value in target.arguments.items()
    ]
    parts = [
        f"Allow this call of {_code(target.name)} in {_code(workspace)}?",
        _list("It will touch:", touched),
        _list("Its arguments:", arguments),
    ]
    return "\n\n".join(filter(None, parts))


def _list(title: str, items: Sequence[str]) -> str:
    shown = list(items[:_MOST_LINES])
    if more := len(items) - len(shown):
        shown.append(f"and {more:,} more, NOT SHOWN")
    return "\n- ".join([title, *shown]) if shown else ""


def _code(text: str) -> str:
    """Quotes text on one line in backticks, since some clients render a question as Markdown."""
    shown = "".join(map(_visible, text[:_LONGEST_VALUE]))
    more = len(text) - _LONGEST_VALUE
    return f"`{shown or ' '}`" + (f" and {more:,} more characters, NOT SHOWN" if more > 0 else "")


def _visible(character: str) -> str:
    if character == "`":
        return r"\u0060"
    return character if character.isprintable() else json.dumps(character)[1:-1]
