"""Decides requests by a policy and credentials that are read after the requests arrived."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from rolegate.app.waiting import WaitLimit
from rolegate.decision.decide import credential_refusal, decide
from rolegate.decision.policy import Policy
from rolegate.model import names
from rolegate.model.callers import Caller
from rolegate.model.decision import Decision, Refusal
from rolegate.model.errors import Malformed
from rolegate.model.request import Request
from rolegate.model.selection import Selection
from rolegate.store.credentials.claims import Claims, Live
from rolegate.store.credentials.last_use import LastUse
from rolegate.store.source import RuleSource

_T = TypeVar("_T")

Outcome = Decision | Malformed  # in a batch, a malformed check fails alone
Observer = Callable[[Policy, Sequence[Outcome]], None]
_Asked = Iterable[tuple[Caller, str | None]]  # who asks, and about which workspace


def read_each(read: Callable[[_T], Request], checks: Iterable[_T]) -> list[Request | Malformed]:
    """For `decide_all`. A check that cannot be read has its error in its place."""
    requests: list[Request | Malformed] = []
    for check in checks:
        try:
            requests.append(read(check))
        except Malformed as error:
            requests.append(error.with_traceback(None))
    return requests


def is_final(outcome: Outcome) -> bool:
    """Only these are logged, counted and traced: the answers that a call runs or fails on."""
    if isinstance(outcome, Malformed):
        return True
    return not outcome.request.probe and (outcome.allowed or not outcome.provisional)


def _with_owner(outcome: Outcome) -> Outcome:
    """For the log alone: whose key or token an ended one was, if it was used in its workspace."""
    if isinstance(outcome, Malformed) or (dead := outcome.request.caller.dead) is None:
        return outcome
    if outcome.request.workspace not in (*dead.workspaces, *dead.held):
        return outcome
    owner = Caller(dead.user, credential=dead, rejected="invalid_token")
    return replace(outcome, request=replace(outcome.request, caller=owner))


def _allows(outcome: Outcome) -> bool:
    return isinstance(outcome, Decision) and outcome.allowed


def _concerned(asked: _Asked) -> Selection | None:
    """The rules that the answers can depend on. None for a plain user's in every workspace."""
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


class Checks:
    """With no `claims` there is no database, and so no key or app is known.

    Credentials are read before the policy. A release can rewrite their scopes, and only its own
    catalog knows both the old names and the new.
    """

    def __init__(
        self,
        rules: RuleSource,
        claims: Claims | None,
        last_use: LastUse | None,
        observers: Sequence[Observer],
    ) -> None:
        self._rules = rules
        self._claims = claims
        self._last_use = last_use
        self._observers = observers
        # Checks have places of their own, so that a queue of changes cannot crowd them out.
        self._waiting = WaitLimit()

    async def decide_all(
        self,
        requests: Sequence[Request | Malformed],
        deadline: float | None,
        until: bool | None = None,
    ) -> tuple[Policy, list[Outcome]]:
        """An outcome for each, in order, all by one policy. Raises Outage.

        They end early with the first whose verdict is `until`.
        """
        state = None
        if claiming := [r for r in requests if isinstance(r, Request) and r.caller.claim]:
            live = await self._look_up([request.caller for request in claiming], deadline)
            for request in claiming:
                request.caller = self._as_found(request.caller, request.workspace, live)
            state = live.state
        policy = self._rules.current(state) or await self._refreshed(
            ((r.caller, r.workspace) for r in requests if isinstance(r, Request)), deadline
        )
        return policy, self._decide(policy, requests, until)

    def decide_at_once(self, request: Request) -> Outcome | None:
        """None if `decide_all` would have to wait. Any thread may call this."""
        state = None
        if claim := request.caller.claim:
            if self._claims is None or (live := self._claims.at_once((claim,))) is None:
                return None
            request.caller = self._as_found(request.caller, request.workspace, live)
            state = live.state
        policy = self._rules.current(state)
        return None if policy is None else self._decide(policy, (request,))[0]

    async def report(
        self, request: Request, refusal: Refusal | None, deadline: float | None
    ) -> None:
        """Logs what a front end says became of a call. Raises Outage."""
        policy, caller = await self.snapshot(request.caller, request.workspace, deadline)
        request.caller = caller
        if not (request.name or caller.dead):
            return  # anyone can send made-up keys, and must not fill the log that way
        if caller.dead and not request.workspace:
            request.workspace = next(iter((*caller.dead.workspaces, *caller.dead.held)), "")
        if caller.rejected or request.workspace:
            # Logged as such, since a workspace is not shown whose key a foreign one is.
            refusal = refusal and (credential_refusal(policy, caller, request.workspace) or refusal)
        entry, _ = policy.catalog.find(request.kind, request.name, {})
        outcome = Decision(refusal is None, refusal, request, entry, policy.revision, ())
        for observe in self._observers:
            observe(policy, (_with_owner(outcome),))

    async def snapshot(
        self, caller: Caller, workspace: str | None, deadline: float | None
    ) -> tuple[Policy, Caller]:
        """The policy, and the caller as their credential now stands. Raises Outage.

        The policy is right for the caller in `workspace` or, if that is None, wherever they reach.
        """
        if caller.claim:
            caller = await self.resolve(caller, workspace, deadline)
        policy = self._rules.current() or await self._refreshed([(caller, workspace)], deadline)
        return policy, caller

    async def resolve(
        self, caller: Caller, workspace: str | None, deadline: float | None
    ) -> Caller:
        """The caller as their credential now stands, which counts as a use of it. Raises Outage."""
        return self._as_found(caller, workspace, await self._look_up([caller], deadline))

    async def catalog_snapshot(self, deadline: float | None) -> Policy:
        """A policy of which only the catalog and the revision may be read. Raises Outage."""
        return self._rules.current() or await self._refreshed((), deadline)

    async def workspace_snapshot(self, workspace: str, deadline: float | None) -> Policy:
        """A policy that is right for everyone in one workspace. Raises Outage."""
        if policy := self._rules.current():
            return policy
        async with self._waiting.slot(deadline):
            return await self._rules.refreshed_for(lambda: Selection({workspace: None}))

    def _decide(
        self, policy: Policy, requests: Sequence[Request | Malformed], until: bool | None = None
    ) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for request in requests:
            try:
                outcomes.append(
                    decide(policy, request) if isinstance(request, Request) else request
                )
            except Malformed as error:
                outcomes.append(error.with_traceback(None))
            if until is not None and _allows(outcomes[-1]) == until:
                break
        if self._observers and (final := [_with_owner(o) for o in outcomes if is_final(o)]):
            for observe in self._observers:
                observe(policy, final)
        return outcomes

    async def _refreshed(self, asked: _Asked, deadline: float | None) -> Policy:
        async with self._waiting.slot(deadline):
            return await self._rules.refreshed_for(partial(_concerned, asked))

    async def _look_up(self, callers: list[Caller], deadline: float | None) -> Live:
        claims = {caller.claim for caller in callers if caller.claim}
        if self._claims is None or not claims:
            return Live({})
        if live := self._claims.at_once(claims):
            return live
        async with self._waiting.slot(deadline):
            return await self._claims.resolve(claims)

    def _as_found(self, caller: Caller, workspace: str | None, live: Live) -> Caller:
        """Notes the use of a credential. A caller whose claim is not live stays rejected."""
        caller = (caller.claim and live.caller(caller.claim)) or caller
        if self._last_use and (credential := caller.credential):
            # A key has one workspace. An app that names none may be about to use any of its own.
            only = credential.default_workspace if credential.kind == "key" else ""
            self._last_use.note(credential, workspace or only)
        return caller
