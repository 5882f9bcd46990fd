"""Decides requests by a policy and credentials that are read after the requests arrive."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Protocol, TypeVar

from rolegate.app.context import CallContext, WaitLimit
from rolegate.app.spending import Spending, is_unsettled
from rolegate.decision.decide import caller_refusal, decide
from rolegate.decision.partial import PolicyView
from rolegate.decision.policy import Policy
from rolegate.model import names
from rolegate.model.callers import Caller
from rolegate.model.decision import Decision, Refusal
from rolegate.model.errors import Malformed
from rolegate.model.request import Request
from rolegate.model.selection import Selection
from rolegate.store.credentials.claims import CredentialLookup, Live
from rolegate.store.credentials.last_use import LastUse
from rolegate.store.fairness import Fairness, note_person
from rolegate.store.source import RuleSource

_T = TypeVar("_T")

Outcome = Decision | Malformed  # in a batch, a malformed check fails alone
Observer = Callable[[PolicyView, Sequence[Outcome]], None]
_Asked = Sequence[tuple[Caller, str | None]]  # who asks, and about which workspace


class Tracer(Protocol):
    def span(
        self, method: str, parent: str, seconds: float, policy: PolicyView, outcome: Outcome | None
    ) -> None:
        """Records an answer that took `seconds`, under the W3C traceparent `parent`."""


def read_each(read: Callable[[_T], Request], checks: Iterable[_T]) -> list[Request | Malformed]:
    """Reads the checks of a batch. One that cannot be read is replaced by its error."""
    requests: list[Request | Malformed] = []
    for check in checks:
        try:
            requests.append(read(check))
        except Malformed as error:
            requests.append(error.with_traceback(None))
    return requests


def is_final(outcome: Outcome) -> bool:
    """Returns whether a call runs or fails on this answer. Only those are logged and counted."""
    if isinstance(outcome, Malformed):
        return True
    return not outcome.request.probe and (outcome.allowed or not outcome.provisional)


def _outcome(policy: PolicyView, request: Request | Malformed) -> Outcome:
    try:
        return decide(policy, request) if isinstance(request, Request) else request
    except Malformed as error:
        return error.with_traceback(None)


def _is_allowed(outcome: Outcome) -> bool:
    return isinstance(outcome, Decision) and outcome.allowed


def _with_owner(outcome: Outcome) -> Outcome:
    """Names the owner of a revoked credential for the log, if it was used in its own workspace."""
    if isinstance(outcome, Malformed) or (dead := outcome.request.caller.dead) is None:
        return outcome
    if outcome.request.workspace not in (*dead.workspaces, *dead.held):
        return outcome
    owner = Caller(dead.user, credential=dead, rejected="invalid_token")
    return replace(outcome, request=replace(outcome.request, caller=owner))


def _concerned(asked: _Asked) -> Selection | None:
    """Selects the rules that the answers depend on. Returns None if they may depend on any."""
    selection = Selection()
    for caller, workspace in asked:
        if workspace is None and not (caller.credential or caller.rejected):
            return None
        reach = caller.credential.workspaces if caller.credential else ()
        for name in reach if workspace is None else (workspace,):
            with suppress(Malformed):  # `decide` reports it
                subjects = Selection.for_caller(caller, names.workspace(name))[name]
                selection.add(name, *subjects or ())
    return selection


@dataclass
class Checks:
    """Answers checks. With no `_claims` there is no database, and so no key or app is known.

    Credentials are read before the policy. An apply that renames a permission rewrites their
    scopes, and only the catalog from that apply knows both the old name and the new.
    """

    _rules: RuleSource
    _claims: CredentialLookup | None
    _last_use: LastUse | None
    _spending: Spending
    observers: Sequence[Observer]
    tracer: Tracer | None
    fairness: Fairness = field(default_factory=Fairness, init=False)
    # Checks have their own limits, so that a backlog of changes never delays one. There are two, so
    # that keys which wait for the database do not crowd out the checks of plain users.
    _waiting: WaitLimit = field(default_factory=WaitLimit, init=False)
    _looking_up: WaitLimit = field(default_factory=WaitLimit, init=False)

    async def decide_all(
        self,
        requests: Sequence[Request | Malformed],
        deadline: float | None,
        until: bool | None = None,
    ) -> tuple[PolicyView, list[Outcome]]:
        """Decides all the requests in order, by one policy. Raises Outage.

        If `until` is given, it stops after the first request with that verdict.
        """
        state = None
        if claiming := [r for r in requests if isinstance(r, Request) and r.caller.claim]:
            live = await self._look_up([request.caller for request in claiming], deadline)
            for request in claiming:
                request.caller = self._as_found(request.caller, request.workspace, live)
            state = live.state
        policy = self._rules.current(state) or await self._refreshed(
            [(r.caller, r.workspace) for r in requests if isinstance(r, Request)], deadline
        )
        outcomes = self._decide(policy, requests, until)
        if outcomes is None:
            outcomes = await self._decide_and_spend(policy, requests, until, deadline)
        return policy, outcomes

    def decide_at_once(self, request: Request) -> Outcome | None:
        """Decides a request if that needs no waiting, or returns None. Any thread may call it."""
        state = None
        if claim := request.caller.claim:
            if self._claims is None or (live := self._claims.at_once((claim,))) is None:
                return None
            request.caller = self._as_found(request.caller, request.workspace, live)
            state = live.state
        policy = self._rules.current(state)
        outcomes = None if policy is None else self._decide(policy, (request,))
        return outcomes[0] if outcomes else None

    async def report(
        self, request: Request, refusal: Refusal | None, deadline: float | None
    ) -> None:
        """Logs a call's outcome, as a front end reports it. Raises Outage."""
        policy, caller = await self.snapshot(request.caller, request.workspace, deadline)
        request.caller = caller
        if not (request.name or caller.dead):
            return  # anyone can send made-up keys, and must not fill the log that way
        if caller.dead and not request.workspace:
            request.workspace = next(iter((*caller.dead.workspaces, *caller.dead.held)), "")
        if caller.rejected or request.workspace:
            # Log another workspace's credential as refused, so that its owner is not shown here.
            refusal = refusal and (caller_refusal(policy, caller, request.workspace) or refusal)
        entry, _ = policy.catalog.find(request.kind, request.name, {})
        outcome = Decision(refusal is None, refusal, request, entry, policy.revision, ())
        for observe in self.observers:
            observe(policy, (_with_owner(outcome),))

    async def snapshot(
        self, caller: Caller, workspace: str | None, deadline: float | None
    ) -> tuple[PolicyView, Caller]:
        """Returns a fresh policy, and the caller with their key or app looked up. Raises Outage.

        The policy answers for the caller in `workspace`, or in all of theirs if that is None.
        """
        if caller.claim:
            caller = await self.resolve(caller, workspace, deadline)
        policy = self._rules.current() or await self._refreshed([(caller, workspace)], deadline)
        return policy, caller

    async def resolve(
        self, caller: Caller, workspace: str | None, deadline: float | None
    ) -> Caller:
        """Looks up the key or app, and returns the caller with its current scopes."""
        caller = self._as_found(caller, workspace, await self._look_up([caller], deadline))
        note_person(caller.user)
        return caller

    async def catalog_snapshot(self, deadline: float | None) -> PolicyView:
        """Returns a policy with a fresh catalog, which may answer for nobody. Raises Outage."""
        return self._rules.current() or await self._refreshed((), deadline)

    async def workspace_snapshot(self, workspace: str, deadline: float | None) -> Policy:
        """Returns a fresh policy that has all of one workspace. Raises Outage."""
        if policy := self._rules.current():
            return policy
        async with self._waiting.slot(deadline, workspace):
            found = await self._rules.refreshed_for(lambda: Selection({workspace: None}))
        return found.only(workspace)

    def trace(self, method: str, context: CallContext, started: float, policy: PolicyView) -> None:
        """Makes a span for an answer that is not a decision, if the call is part of a trace."""
        if self.tracer and context.traceparent:
            self.tracer.span(method, context.traceparent, perf_counter() - started, policy, None)

    def _decide(
        self, policy: PolicyView, requests: Sequence[Request | Malformed], until: bool | None = None
    ) -> list[Outcome] | None:
        """Returns None, and logs nothing, if a verdict depends on a count or an approval."""
        if self.fairness.running:
            self.fairness.note_meeting()
        outcomes: list[Outcome] = []
        for request in requests:
            outcome = _outcome(policy, request)
            if isinstance(outcome, Decision) and is_unsettled(outcome):
                return None
            outcomes.append(outcome)
            if until is not None and until == _is_allowed(outcome):
                break
        if self.observers:
            self._observe(policy, outcomes)
        return outcomes

    async def _decide_and_spend(
        self,
        policy: PolicyView,
        requests: Sequence[Request | Malformed],
        until: bool | None,
        deadline: float | None,
    ) -> list[Outcome]:
        async def policy_for(approver: Caller, workspace: str) -> PolicyView:
            return (await self.snapshot(approver, workspace, deadline))[0]

        outcomes: list[Outcome] = []
        # With `until`, each verdict says whether the next request may use anything up.
        for some in [requests] if until is None else ([request] for request in requests):
            outcomes += (new := [_outcome(policy, request) for request in some])
            if unsettled := [one for one in new if isinstance(one, Decision) and is_unsettled(one)]:
                await self._spending.settle(policy, unsettled, policy_for, deadline)
            if until == _is_allowed(outcomes[-1]):
                break
        self._observe(policy, outcomes)
        return outcomes

    def _observe(self, policy: PolicyView, outcomes: Sequence[Outcome]) -> None:
        if final := [*map(_with_owner, filter(is_final, outcomes))]:
            for observe in self.observers:
                observe(policy, final)

    async def _refreshed(self, asked: _Asked, deadline: float | None) -> PolicyView:
        async with self._waiting.slot(deadline, asked[0][0].user if asked else ""):
            return await self._rules.refreshed_for(partial(_concerned, asked))

    async def _look_up(self, callers: list[Caller], deadline: float | None) -> Live:
        claims = {caller.claim for caller in callers if caller.claim}
        if self._claims is None or not claims:
            return Live({})
        if live := self._claims.at_once(claims):
            return live
        async with self._looking_up.slot(deadline, callers[0].claim):
            return await self._claims.resolve(claims)

    def _as_found(self, caller: Caller, workspace: str | None, live: Live) -> Caller:
        """Returns the caller that the look-up found, and records the use of their credential."""
        caller = (caller.claim and live.caller(caller.claim)) or caller
        if self._last_use and (credential := caller.credential):
            # A key has one workspace, so its use counts there even if the call names none.
            only = credential.default_workspace if credential.kind == "key" else ""
            self._last_use.note(credential, workspace or only)
        return caller
