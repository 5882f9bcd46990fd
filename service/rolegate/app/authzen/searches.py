"""AuthZEN's searches. Each tries its candidates with `decide`, so it agrees with checks."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from json import dumps
from time import monotonic
from typing import NamedTuple

from rolegate.app.authzen.answers import error, refusal_parts
from rolegate.app.authzen.questions import ENTRY_METHODS, Action, Json, optional_object, question
from rolegate.app.paging import Page
from rolegate.decision.decide import credential_refusal, decide
from rolegate.decision.identity import identify
from rolegate.decision.partial import PolicyView
from rolegate.decision.policy import Policy
from rolegate.model.addresses import WRITE
from rolegate.model.callers import Caller
from rolegate.model.errors import Malformed, Outage, Unanswerable
from rolegate.model.names import ANY
from rolegate.model.objects import ADDRESS
from rolegate.model.request import Request, access_to, binds_one

_PAGE = 1000


class Search(NamedTuple):
    candidates: Iterable[str]
    question: Callable[[str], Request]
    result: Callable[[str], Json]
    context: Json


def subjects(
    policy: Policy, workspace: str, subject_type: str, action: Action, type_: str, id_: str
) -> Search:
    people = policy.workspace(workspace).people
    return Search(
        (user for user, held in people.items() if held.roles or policy.member(user, workspace)),
        lambda user: question(Caller(user), workspace, action, type_, id_),
        lambda user: {"type": subject_type, "id": user},
        {},
    )


def resources(
    policy: PolicyView, caller: Caller, workspace: str, action: Action, type_: str
) -> Search:
    context = _why_nothing(policy, caller, workspace)
    candidates: Iterable[str]
    if kind := ENTRY_METHODS.get((action.name, type_)):
        candidates = policy.catalog.section(kind)
    else:
        granted = _granted(policy, caller, workspace, action, type_)
        candidates = (pattern for pattern in granted if ANY not in pattern)
        # rolegate knows grants but not objects, so it cannot list what a wildcard covers.
        if wildcards := sorted(pattern for pattern in granted if ANY in pattern):
            context = {"patterns": wildcards}
    return Search(
        candidates,
        lambda id_: question(caller, workspace, action, type_, id_),
        lambda id_: {"type": type_, "id": id_},
        context,
    )


def actions(policy: PolicyView, caller: Caller, workspace: str, type_: str, id_: str) -> Search:
    return Search(
        {*policy.catalog.tools, *(method for method, of in ENTRY_METHODS if of == type_)},
        lambda name: question(caller, workspace, Action(name), type_, id_),
        lambda name: {"name": name},
        _why_nothing(policy, caller, workspace),
    )


@dataclass(slots=True)
class _Wanted:
    page_size: int
    page_token: str


class Results:
    """One page of a search. A page token is valid only for the search that gave it out."""

    def __init__(self, workspace: str, body: Json) -> None:
        page = optional_object(body, "page")
        limit, token = page.get("limit") or _PAGE, page.get("token") or ""
        if type(limit) is not int or limit < 0:
            raise Malformed("page.limit must be a whole number that is not negative")
        asked = [workspace, *map(body.get, ("subject", "action", "resource", "context"))]
        self._search = sha256(dumps(asked, sort_keys=True).encode()).hexdigest()[:16]
        if not isinstance(token, str) or (token and not token.startswith(self._search)):
            raise Malformed("page.token is not one that this search gave out")
        self._page = Page(_Wanted(limit, token.removeprefix(self._search)))

    def of(self, policy: PolicyView, search: Search, deadline: float | None) -> Json:
        def found(candidate: str) -> bool:
            if deadline is not None and monotonic() > deadline:
                raise Outage("the search took too long")
            return _is_open(policy, search.question(candidate))

        later = sorted(name for name in search.candidates if name > self._page.after)
        names, token = self._page.cut([*islice(filter(found, later), self._page.fetch)], str)
        page = {"next_token": token and self._search + token, "count": len(names)}
        answer = {"page": page, "results": [*map(search.result, names)]}
        return answer | {"context": search.context} if search.context else answer


def nothing(why: Unanswerable) -> Json:
    return {"page": {"next_token": "", "count": 0}, "results": [], "context": error(400, str(why))}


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
        me = identify(policy, caller, workspace, False)
        held = {use.object: use.access for use in me.objects if use.kind == kind}
        with suppress(Unanswerable):
            needed = access_to(entry, kind)
            patterns = me.addresses if kind == ADDRESS else held
            return [pattern for pattern, access in patterns.items() if access in (needed, WRITE)]
    return []


def _why_nothing(policy: PolicyView, caller: Caller, workspace: str) -> Json:
    refusal = credential_refusal(policy, caller, workspace)
    return refusal_parts(refusal) if refusal else {}
