"""Asks the person before a tool with `confirm = true` runs.

Before revision 2026-07-28, the guard sends an elicitation request in the middle of the call. From
that revision on, it returns the question as the call's result, and the client repeats the call with
the answer and a `requestState`. That state is valid once, for the same call only.
"""

import hashlib
import json
import secrets
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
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

# A `requestState` is this prefix, the call's id and a random word. If the handler asks its own
# question after the person has agreed, ":" and the handler's state follow.
_STATE_PREFIX = "rolegate confirmation "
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
    """Handles confirmation for one request. Pass `ctx` on: it has the guard's answer removed."""

    def __init__(
        self, pending: PendingConfirmations, ctx: Context, checker: CallChecker, target: Target
    ) -> None:
        self.ctx = ctx
        self.given = False  # whether the person has agreed
        self._pending = pending
        self._checker = checker
        self._target = target
        self._modern = is_modern(ctx)
        self._state = (ctx.params or {}).get("requestState") if self._modern else None

    def read_answer(self) -> None:
        """Reads the request's answer, if any. Raises Refused unless it approves this very call."""
        state = self._state
        if not (isinstance(state, str) and state.startswith(_STATE_PREFIX)):
            return
        if not self._pending.redeem(self._owner, self._digest(state)):
            raise self._refused(_STALE)
        # The repeated call keeps the id of the request that asked.
        self._checker.call_id = state.removeprefix(_STATE_PREFIX).partition(" ")[0]
        params = dict(self.ctx.params or {})
        del params["requestState"]
        if own := state.partition(":")[2]:
            self.given = True
            if own != "null":
                params["requestState"] = json.loads(own)
        else:
            answers = params.pop("inputResponses", None)
            answer = answers.get(_KEY) if isinstance(answers, dict) else None
            self._accept(answer.get("action") if isinstance(answer, dict) else None)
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
                "requestState": self._new_state(""),
                "_meta": dict(needed.data),
            }
        self._accept(await self._ask_now(message))
        return None

    def carry_forward(self, result: Json) -> Json:
        """Keeps the person's approval valid when the handler returns a question of its own."""
        if not (self.given and self._modern and is_input_required(result)):
            return result
        own = json.dumps(result.get("requestState"))
        return result | {"requestState": self._new_state(f":{own}")}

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

    def _new_state(self, rest: str) -> str:
        state = f"{_STATE_PREFIX}{self._checker.call_id} {secrets.token_urlsafe(16)}{rest}"
        self._pending.issue(self._owner, self._digest(state))
        return state

    def _digest(self, state: str) -> bytes:
        return hashlib.sha256(json.dumps([state, self._call]).encode()).digest()

    @cached_property
    def _call(self) -> str:
        """The call as JSON. It is cached because a handler may mutate its arguments."""
        call = [self._checker.requester.workspace, self._target.name, self._target.arguments]
        return json.dumps(call, sort_keys=True)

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
