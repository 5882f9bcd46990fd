"""AuthZEN's five endpoints. Each takes a valid workspace's name, and raises Error."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

from rolegate.app.authzen import answers, questions, searches
from rolegate.app.authzen.questions import Json
from rolegate.app.checks import Checks, Outcome, read_each
from rolegate.app.context import CallContext
from rolegate.app.policy_service import Tracer
from rolegate.app.waiting import WaitLimit
from rolegate.decision.partial import PolicyView
from rolegate.model.errors import Malformed, Unanswerable
from rolegate.store.concurrency import Threads

# For each `evaluations_semantic`, the verdict at which a batch stops.
_ENDS_AT = {"execute_all": None, "deny_on_first_deny": False, "permit_on_first_permit": True}


class AuthzenService:
    def __init__(self, checks: Checks, tracer: Tracer | None) -> None:
        self._checks = checks
        self._tracer = tracer
        # A search may try every member, so it has its own threads and its own concurrency limit.
        self._searchers = Threads(2, "search")
        self._waiting = WaitLimit()

    async def evaluation(self, workspace: str, body: Json, context: CallContext) -> bytes:
        (outcome,) = await self._evaluate(workspace, (body,), context, None)
        if type(outcome) is Malformed:  # one that is only Unanswerable gets a false decision
            raise outcome
        return answers.decision(outcome)

    async def evaluations(self, workspace: str, body: Json, context: CallContext) -> bytes:
        semantic = questions.optional_object(body, "options").get("evaluations_semantic")
        if semantic not in (None, *_ENDS_AT):
            raise Malformed(f"options.evaluations_semantic is none of {', '.join(_ENDS_AT)}")
        if not (items := questions.evaluations_of(body)):
            return await self.evaluation(workspace, body, context)
        outcomes = await self._evaluate(workspace, items, context, _ENDS_AT.get(semantic or ""))
        return b'{"evaluations":[%b]}' % b",".join(map(answers.decision, outcomes))

    async def search_subject(self, workspace: str, body: Json, context: CallContext) -> bytes:
        type_ = questions.text(questions.entity(body, "subject"), "subject", "type")
        action, resource = questions.read_action(body), questions.read_resource(body)
        results = searches.Results(workspace, body)
        policy = await self._checks.workspace_snapshot(workspace, context.deadline)
        if type_ not in questions.USER_TYPES:
            why = Unanswerable('only subjects of the type "user" or "identity" can be found')
            return answers.encoded(searches.nothing(why))
        search = partial(searches.subjects, policy, workspace, type_, action, *resource)
        return await self._page("SearchSubject", policy, search, results, context)

    async def search_resource(self, workspace: str, body: Json, context: CallContext) -> bytes:
        type_ = questions.text(questions.entity(body, "resource"), "resource", "type")
        search = partial(searches.resources, action=questions.read_action(body), type_=type_)
        return await self._search_for_subject("SearchResource", search, workspace, body, context)

    async def search_action(self, workspace: str, body: Json, context: CallContext) -> bytes:
        type_, id_ = questions.read_resource(body)
        search = partial(searches.actions, type_=type_, id_=id_)
        return await self._search_for_subject("SearchAction", search, workspace, body, context)

    async def _evaluate(
        self, workspace: str, items: Sequence[Json], context: CallContext, until: bool | None
    ) -> list[Outcome]:
        started = perf_counter()
        requests = read_each(partial(questions.read_evaluation, workspace), items)
        policy, outcomes = await self._checks.decide_all(requests, context.deadline, until)
        if self._tracer:
            parents = [context.traceparent] * len(outcomes)
            self._tracer.checked(parents, perf_counter() - started, policy, outcomes)
        return outcomes

    async def _search_for_subject(
        self,
        method: str,
        search: Callable[..., searches.Search],
        workspace: str,
        body: Json,
        context: CallContext,
    ) -> bytes:
        results = searches.Results(workspace, body)
        try:
            caller = questions.read_subject(body)
        except Unanswerable as why:
            return answers.encoded(searches.nothing(why))
        policy, caller = await self._checks.snapshot(caller, workspace, context.deadline)
        return await self._page(
            method, policy, partial(search, policy, caller, workspace), results, context
        )

    async def _page(
        self,
        method: str,
        policy: PolicyView,
        search: Callable[[], searches.Search],
        results: searches.Results,
        context: CallContext,
    ) -> bytes:
        started = perf_counter()
        async with self._waiting.slot(context.deadline):
            page = await self._searchers.run(lambda: results.of(policy, search(), context.deadline))
        if self._tracer:
            self._tracer.answered(method, context.traceparent, perf_counter() - started, policy)
        return answers.encoded(page)
