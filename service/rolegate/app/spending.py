"""The part of a verdict that depends on earlier calls: limits, and second approvers.

`decide` is pure, so it allows a call whatever its count, and refuses one that needs approval. This
module then uses up the count and the approval, in one transaction, or makes the call wait.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from rolegate.app.context import WaitLimit
from rolegate.app.messages import object_message, time_message
from rolegate.decision.approvers import approver_refusal, rule_of
from rolegate.decision.partial import PolicyView
from rolegate.model.approval_rule import ApprovalRule
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry, EntryName
from rolegate.model.decision import Decision, Refusal
from rolegate.model.errors import Malformed, Outage
from rolegate.model.names import quoted
from rolegate.model.waiting_calls import MOST_WAITING, CannotWait, Contents, WaitingCall
from rolegate.model.wording import counted
from rolegate.store.calls.counts import Counted, ProcessCounts, Wait
from rolegate.store.calls.store import CallStore, Ledger
from rolegate.v1 import waiting_call_pb2 as pb

OnWaiting = Callable[[pb.WaitingCall], None]
PolicyFor = Callable[[Caller, str], Awaitable[PolicyView]]  # a fresh one, for them in a workspace

_PEOPLE_AT_ONCE = 4  # of one batch, so that it leaves room for others
_PRUNE_EVERY = 60.0  # seconds
_PRUNE_WAIT = 10.0
_NO_WORKSPACE = ""


def is_unsettled(decision: Decision) -> bool:
    """Returns whether the verdict depends on earlier calls."""
    entry, refusal = decision.entry, decision.refusal
    if entry is None or decision.request.recheck:
        return False
    return refusal.code == "approval_required" if refusal else bool(entry.rates)


@dataclass(slots=True)
class _Call:
    decision: Decision
    entry: Entry
    contents: Contents | None  # if it needs approval

    @property
    def runs(self) -> bool:
        """False for a probe or a dry run, which is told the truth but changes nothing."""
        return not (self.decision.request.probe or self.decision.request.audit_only)

    @property
    def counted_as(self) -> str:
        return str(EntryName(self.decision.request.kind, self.entry.name))

    def unapproved(self, words: str, approval_id: str = "") -> Refusal:
        return _unapproved(self.decision, words, approval_id if self.runs else "")


class Spending:
    """With no `store` there is no database. `numbered` says that the rules are in it too."""

    def __init__(
        self, store: CallStore | None, on_waiting: OnWaiting | None, *, numbered: bool
    ) -> None:
        self.on_waiting = on_waiting  # called on the event loop, so it must not block
        self._store, self._numbered = store, numbered
        self._in_process = ProcessCounts()
        self._waiting = WaitLimit()
        self._prune_at = 0.0

    async def settle(
        self,
        policy: PolicyView,
        decisions: Sequence[Decision],
        policy_for: PolicyFor,
        deadline: float | None,
    ) -> None:
        """Gives unsettled decisions their final verdicts, in place. Raises Outage or Exhausted."""
        by_person: defaultdict[tuple[str, str], list[_Call]] = defaultdict(list)
        for decision in decisions:
            entry, request = decision.entry, decision.request
            assert entry is not None
            try:
                if decision.refusal and self._store is None:
                    raise CannotWait("rolegate has no database here, so nobody could approve it")
                contents = Contents.of(request) if decision.refusal else None
            except CannotWait as why:
                decision.refusal = _unapproved(decision, f"this call cannot wait for that: {why}")
                continue
            workspace = request.workspace
            # Anyone may use a public tool in any workspace, and must not gain by making some up.
            if entry.is_open_to_all and policy.member_for(request.caller, workspace) is None:
                workspace = _NO_WORKSPACE
            by_person[workspace, request.caller.user].append(_Call(decision, entry, contents))

        if (store := self._store) is None:
            for person, calls in by_person.items():
                for call in calls:
                    key = Counted(*person, call.counted_as)
                    wait = self._in_process.wait(key, call.entry.rates, count=call.runs)
                    _conclude(call, wait and _rate_limited(call, wait))
            return

        async def work() -> None:
            while by_person:
                person, calls = by_person.popitem()
                try:
                    async with self._waiting.slot(deadline, person[1]):
                        await self._settle_stored(store, policy, person, calls, policy_for)
                except BaseException:
                    by_person.clear()  # the batch fails, so spend no more on it
                    raise

        await asyncio.gather(*(work() for _ in range(min(len(by_person), _PEOPLE_AT_ONCE))))

    async def prune(self) -> None:
        """A background job, which forgets old counts and expired calls."""
        if monotonic() < self._prune_at:
            return
        self._prune_at = monotonic() + _PRUNE_EVERY
        self._in_process.prune()
        if self._store is None:
            return
        with suppress(Outage, TimeoutError):  # the monitor reports an outage
            while await asyncio.wait_for(self._store.prune(), _PRUNE_WAIT):  # noqa: ASYNC110
                await asyncio.sleep(0.02)  # so that other writers get SQLite's lock

    async def _settle_stored(
        self,
        store: CallStore,
        policy: PolicyView,
        person: tuple[str, str],
        calls: list[_Call],
        policy_for: PolicyFor,
    ) -> None:
        loop = asyncio.get_running_loop()

        def on_filed(call: WaitingCall) -> None:
            if self.on_waiting and (rule := rule_of(policy.catalog, call.tool)):
                with suppress(RuntimeError):  # the loop has been closed
                    loop.call_soon_threadsafe(self.on_waiting, waiting_message(call, rule))

        # 1. Find the approvals, and whether each approver could still give theirs.
        standing: dict[str, bool] = {}
        if digests := {call.contents.digest for call in calls if call.contents}:
            found = await store.run(*person, lambda one: one.find(digests), on_filed, writes=False)
            for filed in found.values():
                if filed.state == "approved":
                    standing[filed.id] = await _approval_stands(filed, policy, policy_for)

        # 2. Use up what the calls need, in their order.
        revision = int(policy.revision) if self._numbered else None

        def spend(ledger: Ledger) -> list[Refusal | None]:
            return [_spend(ledger, call, len(calls), standing, revision) for call in calls]

        writes = any(call.runs for call in calls)
        refusals = await store.run(*person, spend, on_filed, writes=writes)
        for call, refusal in zip(calls, refusals, strict=True):
            _conclude(call, refusal)


async def _approval_stands(call: WaitingCall, policy: PolicyView, policy_for: PolicyFor) -> bool:
    approver, workspace = Caller(call.decider, groups=call.decider_groups), call.workspace
    rule, theirs = rule_of(policy.catalog, call.tool), await policy_for(approver, workspace)
    try:
        return bool(rule and not approver_refusal(theirs, approver, workspace, rule, call.user))
    except Malformed:  # groups have been switched on, and the id now names one
        return False


def _spend(
    ledger: Ledger, call: _Call, calls: int, standing: Mapping[str, bool], revision: int | None
) -> Refusal | None:
    """Takes the call's count and its approval, or returns a refusal and takes neither."""
    filed = None
    if contents := call.contents:
        filed = ledger.find([contents.digest]).get(contents.digest)
        if filed and standing.get(filed.id) is False:  # so someone else must be asked
            if call.runs:
                ledger.drop(filed)
            filed = None
        if filed is None:
            return _ask(ledger, call, contents, revision)
        if filed.state == "denied":
            return _denied(call, filed)
        if filed.id not in standing:  # it waits, or did when its approver was looked for
            return _waits(call, filed.id)

    rates = call.entry.rates
    tally = ledger.tally(call.counted_as, rates, calls) if rates else None
    if tally and (wait := tally.wait(rates)):
        return _rate_limited(call, wait)
    if call.runs:
        if filed and not ledger.use(filed):
            return call.unapproved("its approval has just been withdrawn, so repeat the call")
        if tally:
            tally.add()
    return None


def _ask(ledger: Ledger, call: _Call, contents: Contents, revision: int | None) -> Refusal | None:
    if not call.runs:
        return call.decision.refusal
    if approval_id := ledger.file(call.decision.request, contents, revision):
        return _waits(call, approval_id)
    return call.unapproved(
        f"this call cannot wait for that: {MOST_WAITING} of yours are waiting already, "
        "so try again once some have been decided"
    )


def _conclude(call: _Call, refusal: Refusal | None) -> None:
    call.decision.allowed, call.decision.refusal = refusal is None, refusal
    call.decision.request.approved = refusal is None and call.contents is not None  # for the log


def _unapproved(decision: Decision, words: str, approval_id: str = "") -> Refusal:
    refusal = decision.refusal
    assert refusal is not None
    return refusal._replace(sentence=f"{refusal.sentence}; {words}", approval_id=approval_id)


def _waits(call: _Call, approval_id: str) -> Refusal:
    words = (
        f"this call has not run, and waits for up to an hour as {approval_id}; "
        "once it is approved, repeat it with exactly the same arguments"
    )
    return call.unapproved(words, approval_id)


def _denied(call: _Call, filed: WaitingCall) -> Refusal:
    reason = f', with the reason "{filed.reason}"' if filed.reason else ""
    sentence = f"an approver denied this call of {quoted(filed.tool)}{reason}; do not repeat it"
    return call.unapproved("", filed.id)._replace(code="approval_denied", sentence=sentence)


def _rate_limited(call: _Call, wait: Wait) -> Refusal:
    seconds, rate = math.ceil(wait.seconds), wait.rate
    when = counted(seconds, "second")
    if seconds > 120:
        hours, minutes = divmod(math.ceil(seconds / 60), 60)
        parts = ((hours, "hour"), (minutes, "minute"))
        when = " and ".join(counted(number, unit) for number, unit in parts if number)
    sentence = (
        f"you have reached the limit of {counted(rate.calls, 'call')} of "
        f"{quoted(call.entry.name)} per {rate.period}; try again in {when}"
    )
    return Refusal("rate_limited", sentence, retry_after=wait.seconds)


def waiting_message(call: WaitingCall, rule: ApprovalRule) -> pb.WaitingCall:
    return pb.WaitingCall(
        id=call.id,
        workspace=call.workspace,
        tool=call.tool,
        arguments_json=call.contents.arguments,
        objects=map(object_message, call.contents.objects),
        user=call.user,
        app=call.app,
        key_id=call.key_id,
        credential_name=call.credential_name,
        approver_permissions=rule.by,
        create_time=time_message(call.create_time),
        expire_time=time_message(call.expire_time),
    )
