"""Decides requests by a policy and credentials that are read after the requests arrived."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from rolegate.app.waiting import WaitLimit
from rolegate.decision.decide import decide
from rolegate.decision.policy import Policy
from rolegate.model import names
from rolegate.model.callers import Caller
from rolegate.model.decision import Decision
from rolegate.model.errors import Malformed
from rolegate.model.request import Request
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.credentials.claims import Claims
from rolegate.store.source import RuleSource

Outcome = Decision | Malformed  # in a batch, a malformed check fails alone
Observer = Callable[[Policy, Sequence[Outcome]], None]
_Asked = Iterable[tuple[Caller, str | None]]  # who asks, and about which workspace


def is_final(outcome: Outcome) -> bool:
    """Only these are logged, counted and traced, so that each call appears once."""
    return isinstance(outcome, Malformed) or outcome.allowed or not outcome.provisional


def _subjects_of(groups: Iterable[str]) -> Iterator[str]:
    for group in groups:
        with suppress(Malformed):  # no rule can name it
            yield names.GROUP_PREFIX + names.group(group)


class Checks:
    """With no `claims` there is no database, and so no key or app is known."""

    def __init__(
        self, rules: RuleSource, claims: Claims | None, observers: Sequence[Observer]
    ) -> None:
        self._rules = rules
        self._claims = claims
        self._observers = observers
        # Checks have places of their own, so that a queue of changes cannot crowd them out.
        self._waiting = WaitLimit()

    async def decide_all(
        self, requests: Sequence[Request | Malformed], deadline: float | None
    ) -> tuple[Policy, list[Outcome]]:
        """An outcome for each, in order, all by one policy. Raises Outage."""
        policy = self._rules.current() or await self._refreshed(
            ((r.caller, r.workspace) for r in requests if isinstance(r, Request)), deadline
        )
        if claiming := [r for r in requests if isinstance(r, Request) and r.caller.claim]:
            callers = await self._look_up([request.caller for request in claiming], deadline)
            for request, caller in zip(claiming, callers, strict=True):
                request.caller = caller
        return policy, self._decide(policy, requests)

    def decide_at_once(self, request: Request) -> Outcome | None:
        """None if `decide_all` would have to wait. Any thread may call this."""
        policy = None if request.caller.claim else self._rules.current()
        return None if policy is None else self._decide(policy, (request,))[0]

    async def snapshot(
        self, caller: Caller, workspace: str | None, deadline: float | None
    ) -> tuple[Policy, Caller]:
        """The policy, and the caller as their credential now stands. Raises Outage.

        The policy is right for the caller in `workspace` or, if that is None, wherever they reach.
        """
        policy = self._rules.current() or await self._refreshed([(caller, workspace)], deadline)
        return policy, (await self._look_up([caller], deadline))[0] if caller.claim else caller

    async def catalog_snapshot(self, deadline: float | None) -> Policy:
        """A policy of which only the catalog and the revision may be read. Raises Outage."""
        return self._rules.current() or await self._refreshed((), deadline)

    def _decide(self, policy: Policy, requests: Sequence[Request | Malformed]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for request in requests:
            try:
                outcomes.append(
                    decide(policy, request) if isinstance(request, Request) else request
                )
            except Malformed as error:
                outcomes.append(error.with_traceback(None))
        if self._observers and (final := list(filter(is_final, outcomes))):
            for observe in self._observers:
                observe(policy, final)
        return outcomes

    async def _refreshed(self, asked: _Asked, deadline: float | None) -> Policy:
        async with self._waiting.place(deadline):
            return await self._rules.refreshed_for(partial(self._concerned, asked, deadline))

    async def _concerned(self, asked: _Asked, deadline: float | None) -> Selection | None:
        """The rules that the answers can depend on. None for a plain user's in every workspace."""
        asked, selection = list(asked), Selection()
        callers = await self._look_up([caller for caller, _ in asked], deadline)
        for caller, (claimed, workspace) in zip(callers, asked, strict=True):
            if workspace is None and not claimed.claim:
                return None
            reach = caller.credential.workspaces if caller.credential else ()
            for name in reach if workspace is None else (workspace,):
                with suppress(Malformed):  # `decide` reports it
                    selection.add(names.workspace(name), caller.user, ROLE_LINES)
                    selection.add(name, *_subjects_of(caller.groups))
        return selection

    async def _look_up(self, callers: list[Caller], deadline: float | None) -> list[Caller]:
        """A caller whose claim is not live stays as it is: rejected."""
        claims = {caller.claim for caller in callers if caller.claim}
        if self._claims is None or not claims:
            return callers
        async with self._waiting.place(deadline):
            live = await self._claims.resolve(claims)
        return [live.get(caller.claim, caller) if caller.claim else caller for caller in callers]
