"""AuthZEN's five endpoints. Each takes a valid workspace's name, and raises Error.

A search tries each of its candidates with `decide`, so it always agrees with checks.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from hashlib import sha256
from itertools import islice
from json import dumps
from time import monotonic, perf_counter
from types import SimpleNamespace
from typing import NamedTuple

from rolegate.analysis.candidates import members_who_might
from rolegate.app.authzen import messages
from rolegate.app.authzen.messages import (
    ENTRY_METHODS,
    Action,
    Json,
    Resource,
    optional_object,
    question,
)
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
from rolegate.model.personal import expanded
from rolegate.model.request import Request
from rolegate.model.target import access_to
from rolegate.store.concurrency import Threads
from rolegate.store.fairness import Party

_PAGE = 1000
# A page token has the search's digest, its limit and the last name.
_TOKEN = re.compile(r"([0-9a-f]{16})\.(1000|[0-9]{1,3})\.(.*)").fullmatch
# For each `evaluations_semantic`, the verdict at which a batch stops.
_ENDS_AT = {"execute_all": None, "deny_on_first_deny": False, "permit_on_first_permit": True}


class _Search(NamedTuple):
    candidates: Callable[[str], Iterable[str]]  # in order; it may skip those before this name
    question: Callable[[str], Request]
    result: Callable[[str], Json]
    context: Json


class _Results:
    """One page of a search. A page token is valid only for the search and limit that gave it."""

    def __init__(self, workspace: str, body: Json) -> None:
        page = optional_object(body, "page")
        limit, token = page.get("limit"), page.get("token") or ""
        if limit is not None and (type(limit) is not int or limit < 0):
            raise Malformed("page.limit must be a whole number that is not negative")
        asked = [workspace, *map(body.get, ("subject", "action", "resource", "context"))]
        digest = sha256(dumps(asked, sort_keys=True).encode()).hexdigest()[:16]
        self._size, after = _PAGE if limit is None else min(limit, _PAGE), ""
        if token:
            if not (isinstance(token, str) and (parts := _TOKEN(token)) and parts[1] == digest):
                raise Malformed("page.token is not one that this search gave out")
            earlier, after = int(parts[2]), parts[3]
            if limit is not None and self._size != earlier:
                raise Malformed("page.limit must be the same for every page of a search")
            if limit == 0:  # or a client that follows the tokens would never finish
                raise Malformed("page.limit is 0, so no page has results; leave it out")
            if limit is None:  # as in the specification's own example
                self._size = earlier or _PAGE
        self._after = Page(SimpleNamespace(page_size=0, page_token=after)).after
        self._start = f"{digest}.{self._size}."
        self.workspace = workspace

    def of(self, policy: PolicyView, search: _Search, deadline: float | None) -> Json:
        def found(candidate: str) -> bool:
            if deadline is not None and monotonic() > deadline:
                raise Outage("the search took too long")
            return _is_open(policy, search.question(candidate))

        later = (name for name in cancellable(search.candidates(self._after)) if name > self._after)
        matches = filter(found, later)
        names = [*islice(matches, self._size)]
        last = names[-1] if names else self._after
        token = self._start + Page.token(last) if next(matches, None) else ""
        page = {"next_token": token, "count": len(names)}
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
        call = question(Caller(""), workspace, action, resource)
        if resource.properties:  # the answer may then need no grant of the resource itself
            call.target = None
        search = _Search(
            partial(members_who_might, policy, call),
            lambda user: question(Caller(user), workspace, action, resource),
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
                candidates, patterns = _granted(policy, caller, workspace, action, type_)
                notes = notes or patterns
            return _Search(
                partial(_later, candidates),
                lambda id_: question(caller, workspace, action, Resource(type_, id_)),
                lambda id_: {"type": type_, "id": id_},
                notes,
            )

        return await self._search_for_subject("SearchResource", search, workspace, body, context)

    async def search_action(self, workspace: str, body: Json, context: CallContext) -> bytes:
        resource = messages.read_resource(body)

        def search(policy: PolicyView, caller: Caller) -> _Search:
            methods = (method for method, of in ENTRY_METHODS if of == resource.type)
            return _Search(
                partial(_later, {*policy.catalog.tools, *methods}),
                lambda name: question(caller, workspace, Action(name), resource),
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
    """Returns whether a call is allowed, or lacks only its arguments or someone's agreement."""
    request.confirmed = request.approved = True  # nothing runs on the answer
    try:
        decision = decide(policy, request)
    except Unanswerable:
        return False
    if decision.refusal is None:
        return True
    bare = request.selectors is not None and request.target is None
    return bare and decision.refusal.code in ("address_required", "object_required")


def _granted(
    policy: PolicyView, caller: Caller, workspace: str, tool: Action, kind: str
) -> tuple[list[str], Json]:
    """Returns the single objects with which the caller might call the tool, and a `context`.

    rolegate knows grants but not objects, so the context has each wildcard and range as it is.
    """
    entry, member = policy.catalog.tools.get(tool.name), policy.member_for(caller, workspace)
    if not (entry and member and any(binding.kind == kind for binding in entry.bindings)):
        return [], {}
    call = Action("tools/call", tool.arguments), Resource("tool", tool.name)
    is_enough = tool.arguments is not None or len(entry.bindings) == 1
    if not (is_enough and _is_open(policy, question(caller, workspace, *call))):
        return [], {}

    type_, access = policy.catalog.type_of(kind), access_to(entry, kind)
    allowlist = caller.credential.addresses if caller.credential else None
    single, wide = set[str](), set[str]()
    for written, granted in member.granted(allowlist).get(kind, {}).items():
        pattern = expanded(written, caller.user) if type_.personal else written
        if pattern is None or granted not in (access, WRITE):
            continue
        if ANY not in written and not (type_.family == "number" and ".." in pattern):
            single.add(pattern)
        elif pattern == written or member.may_use(kind, type_, pattern, access):
            wide.add(pattern)
    cut = {one for p in wide for one in type_.protections.cut_from(p)} if type_.protections else ()
    closed = [one for one in cut if not member.may_use(kind, type_, one, access)]
    notes = {"patterns": sorted(wide), "protected": sorted(closed)}
    return [*single], {name: patterns for name, patterns in notes.items() if patterns}


def _why_nothing(policy: PolicyView, caller: Caller, workspace: str) -> Json:
    refusal = caller_refusal(policy, caller, workspace)
    return messages.refusal_parts(refusal) if refusal else {}
