"""AuthZEN's five endpoints. Each takes a valid workspace's name, and raises Error.

A search tries each of its candidates with `decide`, so it always agrees with checks.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from json import dumps
from time import monotonic, perf_counter
from types import SimpleNamespace
from typing import NamedTuple

from rolegate.analysis.candidates import members_who_might
from rolegate.app.authzen import messages
from rolegate.app.authzen.messages import ENTRY_METHODS, Action, Json, optional_object, question
from rolegate.app.checks import Checks, Outcome, read_each
from rolegate.app.context import CallContext, WaitLimit
from rolegate.app.paging import Page
from rolegate.decision.decide import caller_refusal, decide
from rolegate.decision.partial import PolicyView
from rolegate.model.addresses import WRITE
from rolegate.model.callers import Caller
from rolegate.model.cancellation import cancellable
from rolegate.model.errors import Malformed, Outage, Unanswerable
from rolegate.model.names import ANY
from rolegate.model.request import Request, access_to, binds_one
from rolegate.store.concurrency import Threads
from rolegate.store.fairness import Party

_PAGE = 1000
# For each `evaluations_semantic`, the verdict at which a batch stops.
_ENDS_AT = {"execute_all": None, "deny_on_first_deny": False, "permit_on_first_permit": True}


class _Search(NamedTuple):
    candidates: Callable[[str], Iterable[str]]  # in order; it may skip those before this name
    question: Callable[[str], Request]
    result: Callable[[str], Json]
    context: Json


class _Results:
    """One page of a search. A page token is valid only for the search that gave it out."""

    def __init__(self, workspace: str, body: Json) -> None:
        page = optional_object(body, "page")
        limit, token = page.get("limit") or _PAGE, page.get("token") or ""
        if type(limit) is not int or limit < 0:
            raise Malformed("page.limit must be a whole number that is not negative")
        asked = [workspace, *map(body.get, ("subject", "action", "resource", "context"))]
        self._digest = sha256(dumps(asked, sort_keys=True).encode()).hexdigest()[:16]
        if not isinstance(token, str) or (token and not token.startswith(self._digest)):
            raise Malformed("page.token is not one that this search gave out")
        token = token.removeprefix(self._digest)
        self._page = Page(SimpleNamespace(page_size=limit, page_token=token))
        self.workspace = workspace

    def of(self, policy: PolicyView, search: _Search, deadline: float | None) -> Json:
        def found(candidate: str) -> bool:
            if deadline is not None and monotonic() > deadline:
                raise Outage("the search took too long")
            return _is_open(policy, search.question(candidate))

        after = self._page.after
        later = (name for name in cancellable(search.candidates(after)) if name > after)
        names, token = self._page.cut(filter(found, later), str)
        page = {"next_token": token and self._digest + token, "count": len(names)}
        answer = {"page": page, "results": [*map(search.result, names)]}
        return answer | {"context": search.context} if search.context else answer


class AuthzenService:
    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        # A search may try every member, so it has its own threads and its own concurrency limit.
        self._searchers = Threads(2, "search")
        self._waiting = WaitLimit()

    async def evaluation(self, workspace: str, body: Json, context: CallContext) -> bytes:
        (outcome,) = await self._evaluate(workspace, (body,), context, None)
        if type(outcome) is Malformed:  # one that is only Unanswerable gets a false decision
            raise outcome
        return messages.encoded_decision(outcome)

    async def evaluations(self, workspace: str, body: Json, context: CallContext) -> bytes:
        semantic = optional_object(body, "options").get("evaluations_semantic")
        if semantic not in (None, *_ENDS_AT):
            raise Malformed(f"options.evaluations_semantic is none of {', '.join(_ENDS_AT)}")
        if not (items := messages.evaluations_of(body)):
            return await self.evaluation(workspace, body, context)
        outcomes = await self._evaluate(workspace, items, context, _ENDS_AT.get(semantic or ""))
        return b'{"evaluations":[%b]}' % b",".join(map(messages.encoded_decision, outcomes))

    async def search_subject(self, workspace: str, body: Json, context: CallContext) -> bytes:
        type_ = messages.text(messages.entity(body, "subject"), "subject", "type")
        action, resource = messages.read_action(body), messages.read_resource(body)
        results = _Results(workspace, body)
        policy = await self._checks.workspace_snapshot(workspace, context.deadline)
        if type_ not in messages.USER_TYPES:
            return _no_results('only subjects of the type "user" or "identity" can be found')
        search = _Search(
            partial(members_who_might, policy, question(Caller(""), workspace, action, *resource)),
            lambda user: question(Caller(user), workspace, action, *resource),
            lambda user: {"type": type_, "id": user},
            {},
        )
        return await self._page("SearchSubject", policy, lambda: search, results, context)

    async def search_resource(self, workspace: str, body: Json, context: CallContext) -> bytes:
        type_ = messages.text(messages.entity(body, "resource"), "resource", "type")
        action = messages.read_action(body)

        def search(policy: PolicyView, caller: Caller) -> _Search:
            notes = _why_nothing(policy, caller, workspace)
            candidates: Iterable[str]
            if kind := ENTRY_METHODS.get((action.name, type_)):
                candidates = policy.catalog.section(kind)
            else:
                granted = _granted(policy, caller, workspace, action, type_)
                candidates = (pattern for pattern in granted if ANY not in pattern)
                # rolegate knows grants but not objects, so it cannot list what a wildcard covers.
                if wildcards := sorted(pattern for pattern in granted if ANY in pattern):
                    notes = {"patterns": wildcards}
            ask = partial(question, caller, workspace, action, type_)
            return _Search(
                partial(_later, candidates), ask, lambda id_: {"type": type_, "id": id_}, notes
            )

        return await self._search_for_subject("SearchResource", search, workspace, body, context)

    async def search_action(self, workspace: str, body: Json, context: CallContext) -> bytes:
        type_, id_ = messages.read_resource(body)

        def search(policy: PolicyView, caller: Caller) -> _Search:
            methods = (method for method, of in ENTRY_METHODS if of == type_)
            return _Search(
                partial(_later, {*policy.catalog.tools, *methods}),
                lambda name: question(caller, workspace, Action(name), type_, id_),
                lambda name: {"name": name},
                _why_nothing(policy, caller, workspace),
            )

        return await self._search_for_subject("SearchAction", search, workspace, body, context)

    async def _evaluate(
        self, workspace: str, items: Sequence[Json], context: CallContext, until: bool | None
    ) -> list[Outcome]:
        started = perf_counter()
        requests = read_each(partial(messages.read_evaluation, workspace), items)
        policy, outcomes = await self._checks.decide_all(requests, context.deadline, until)
        if (tracer := self._checks.tracer) and context.traceparent:
            seconds = perf_counter() - started
            for outcome in outcomes:
                tracer.span("CheckInvoke", context.traceparent, seconds, policy, outcome)
        return outcomes

    async def _search_for_subject(
        self,
        method: str,
        search: Callable[[PolicyView, Caller], _Search],
        workspace: str,
        body: Json,
        context: CallContext,
    ) -> bytes:
        results = _Results(workspace, body)
        try:
            caller = messages.read_subject(body)
        except Unanswerable as why:
            return _no_results(str(why))
        policy, caller = await self._checks.snapshot(caller, workspace, context.deadline)
        return await self._page(method, policy, partial(search, policy, caller), results, context)

    async def _page(
        self,
        method: str,
        policy: PolicyView,
        search: Callable[[], _Search],
        results: _Results,
        context: CallContext,
    ) -> bytes:
        started = perf_counter()
        party = Party(("search", results.workspace), results.workspace, paced=False)
        async with (
            self._waiting.slot(context.deadline, party.person) as deadline,
            self._checks.fairness.ticket(party, deadline),
        ):
            page = await self._searchers.run(
                lambda: messages.encoded(results.of(policy, search(), context.deadline))
            )
        self._checks.trace(method, context, started, policy)
        return page


def _later(names: Iterable[str], first: str) -> list[str]:
    return sorted(name for name in names if name >= first)


def _no_results(why: str) -> bytes:
    page = {"next_token": "", "count": 0}
    return messages.encoded({"page": page, "results": [], "context": messages.error_body(400, why)})


def _is_open(policy: PolicyView, request: Request) -> bool:
    """Returns whether a call is allowed, or lacks only a confirmation or its arguments."""
    try:
        decision = decide(policy, request)
    except Unanswerable:
        return False
    if decision.refusal is None or decision.refusal.code == "confirmation_required":
        return True
    bare = request.selectors is not None and request.target is None
    return bare and decision.refusal.code in ("address_required", "object_required")


def _granted(
    policy: PolicyView, caller: Caller, workspace: str, tool: Action, kind: str
) -> list[str]:
    """Returns the caller's patterns with which they could call the tool."""
    entry = policy.catalog.tools.get(tool.name)
    call = question(caller, workspace, Action("tools/call", tool.arguments), "tool", tool.name)
    if entry and (tool.arguments is not None or binds_one(entry)) and _is_open(policy, call):
        member = policy.member_for(caller, workspace)
        allowlist = caller.credential.addresses if caller.credential else None
        with suppress(Unanswerable):
            enough = access_to(entry, kind), WRITE
            patterns = member.granted(allowlist).get(kind, {}) if member else {}
            return [pattern for pattern, access in patterns.items() if access in enough]
    return []


def _why_nothing(policy: PolicyView, caller: Caller, workspace: str) -> Json:
    refusal = caller_refusal(policy, caller, workspace)
    return messages.refusal_parts(refusal) if refusal else {}
