"""Decides logged calls again under a draft policy, and groups those with the same outcome."""

from bisect import bisect_right, insort
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal, NamedTuple, get_args

from rolegate.analysis.conditions import limit_words
from rolegate.analysis.strictness import allows_more
from rolegate.common.uri_templates import variables_of
from rolegate.decision.decide import decide
from rolegate.decision.policy import Policy
from rolegate.model import limits, logged_call
from rolegate.model.catalog import Entry, EntryName, Kind
from rolegate.model.decision import CREDENTIAL_CODES
from rolegate.model.errors import Malformed
from rolegate.model.logged_call import LoggedCall, Part, Verdict
from rolegate.model.names import quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.rates import Rate
from rolegate.model.request import ObjectAccess, Request

# How a call's verdict changes, in the order that reports use.
Change = Literal[
    "newly_allowed",
    "newly_refused",
    "newly_asks",
    "other_reason",
    "cannot_tell",
    "still_refused",
    "still_asks",
    "still_allowed",
]
CHANGES: tuple[Change, ...] = get_args(Change)
DIFFERENCES = CHANGES[:4]

_MOST_OPEN = 50_000  # calls kept in memory in case the log has more checks of them

ASKS, WAITS = "confirmation_required", "approval_required"
_PASSES = ("allowed", ASKS, WAITS)
_LIMITED = Verdict("rate_limited")
# The refusals that `decide` can give before it looks at permissions, at scopes, and at values.
_BEFORE_PERMISSIONS = ("suspended", "unknown_tool", "tool_disabled")
_BEFORE_SCOPES = (*_BEFORE_PERMISSIONS, "not_a_member", "missing_permission")
_BEFORE_VALUES = (*_BEFORE_SCOPES, "missing_scope")

_DRY_RUN = "make a dry run with the draft's catalog"
_EXPLAIN = "ask `rolegate explain` about such a call"
_LACKS: dict[Part, str] = {
    "names": f"a name was cut short, or masked since it looks like a secret; {_EXPLAIN}",
    "groups": "the caller's groups are not in this part of the log, or were too long to log; "
    "replay the whole file",
    "scopes": "the caller's scopes are not logged, as in a log of rolegate 0.1; " + _DRY_RUN,
    "allowlist": f"the key's or app's addresses were too long to log, or masked; {_EXPLAIN}",
    "resolved": f"the addresses and objects that the handler looked up are not logged; {_DRY_RUN}",
    "arguments": f"the arguments were too long to log, or masked as a likely secret; {_EXPLAIN}",
}
_NO_URI = f"a URI is not logged, and may fit another of the draft's resources; {_DRY_RUN}"


class Answer(NamedTuple):
    """The draft's verdict on one call."""

    verdict: Verdict | None  # None if the log does not tell
    sentence: str = ""  # the refusal's sentence, or why the log does not tell
    roles: tuple[str, ...] = ()
    permission: str = ""  # the one that is missing
    values: tuple[ObjectAccess, ...] = ()  # the refused value, or else all that the call uses


class Heading(NamedTuple):
    """What the calls of a group share."""

    change: Change
    workspace: str
    roles: tuple[str, ...]  # under the draft
    code: str  # the draft's verdict; empty if the log does not tell
    cause: str  # separates calls that need different fixes


class Row(NamedTuple):
    user: str
    entry: EntryName
    was: str
    values: tuple[ObjectAccess, ...]


@dataclass(slots=True)
class Group:
    heading: Heading
    sentence: str  # the sentence for its first call
    rows: Counter[Row] = field(default_factory=Counter)


@dataclass(frozen=True, slots=True)
class Replay:
    counts: Counter[Change]
    groups: list[Group]  # the largest first; none for calls that are still allowed

    @property
    def different(self) -> bool:
        return any(self.counts[change] for change in DIFFERENCES)


class _Finding(NamedTuple):
    """The logged verdict and the draft's, for one check or for a whole call."""

    was: Verdict
    answer: Answer

    @property
    def change(self) -> Change:
        """Needing someone's agreement is no refusal, but ceasing to need it is newly allowed."""
        was, now = self.was, self.answer.verdict
        if now is None:
            return "cannot_tell"
        if now.code == "allowed":
            return "still_allowed" if was.code == "allowed" else "newly_allowed"
        if now.code in (ASKS, WAITS):
            if was.code not in _PASSES:
                return "newly_allowed"
            return "still_asks" if was.code == now.code else "newly_asks"
        if was.code in _PASSES:
            return "newly_refused"
        return "still_refused" if was == now else "other_reason"


class _Call(NamedTuple):
    id: str
    workspace: str
    user: str
    entry: EntryName


def replay(policy: Policy, checks: Iterable[LoggedCall]) -> Replay:
    counts = Counter[Change]()
    groups: dict[Heading, Group] = {}
    for call, finding in _by_call(Draft(policy), checks):
        counts[change := finding.change] += 1
        if change == "still_allowed":
            continue
        answer = finding.answer
        code, cause = "", answer.sentence
        if answer.verdict:
            code, cause = answer.verdict.code, answer.verdict.kind or answer.permission
        heading = Heading(change, call.workspace, answer.roles, code, cause)
        group = groups.setdefault(heading, Group(heading, answer.sentence))
        group.rows[Row(call.user, call.entry, finding.was.code, answer.values)] += 1
    return Replay(counts, sorted(groups.values(), key=lambda group: -group.rows.total()))


def _by_call(draft: "Draft", checks: Iterable[LoggedCall]) -> Iterator[tuple[_Call, _Finding]]:
    """Yields one finding for each call. A call's checks share its id, workspace, user and tool."""
    recent: OrderedDict[_Call, list[_Finding]] = OrderedDict()
    for check in checks:
        request, finding = check.request, _Finding(check.verdict, draft.answer(check))
        entry = EntryName(request.kind, request.name)
        call = _Call(request.call_id, request.workspace, request.caller.user, entry)
        if not call.id:
            yield call, finding
            continue
        recent[call] = findings = recent.pop(call, [])
        findings.append(finding)
        if len(recent) > _MOST_OPEN:
            call, findings = recent.popitem(last=False)
            yield call, _of_whole_call(findings)
    yield from ((call, _of_whole_call(findings)) for call, findings in recent.items())


def _of_whole_call(findings: list[_Finding]) -> _Finding:
    """Combines a call's checks: the first refusal wins, then a question, then an allow."""
    was = min((finding.was for finding in findings), key=_leniency)
    answer = min((finding.answer for finding in findings), key=lambda a: _leniency(a.verdict))
    if answer.verdict and answer.verdict.code in _PASSES:
        values = (value for finding in findings for value in finding.answer.values)
        answer = answer._replace(values=tuple(dict.fromkeys(values)))
    whole = _Finding(was, answer)
    if whole.change in DIFFERENCES:
        return whole
    # A handler may catch a refusal and go on, so report any one check that differs or is unknown.
    first = min(findings, key=lambda finding: CHANGES.index(finding.change))
    return first if first.change in (*DIFFERENCES, "cannot_tell") else whole


def _leniency(verdict: Verdict | None) -> int:
    return {ASKS: 1, WAITS: 1, "allowed": 2}.get(verdict.code, 0) if verdict else 0


class Draft:
    def __init__(self, policy: Policy) -> None:
        self._policy, catalog = policy, policy.catalog
        self._templates = logged_call.templates_of(catalog)
        # The log holds a resource as its template and variables, not as a URI. That is the shape of
        # a tool call, so such entries are decided with the resources posing as tools.
        self._by_template = replace(policy, catalog=replace(catalog, tools=catalog.resources))
        # When each person's calls of each entry with a limit would have run under the draft.
        self._ran = defaultdict[tuple[str, str, EntryName], list[datetime]](list)
        self._counted: set[tuple[object, str]] = set()

    def answer(self, call: LoggedCall) -> Answer:
        policy, request = self._policy, call.request
        if call.verdict.code == "suspended":
            return Answer(call.verdict, "the user or workspace was suspended, whatever the policy")
        if call.verdict.code in CREDENTIAL_CODES:
            return Answer(call.verdict, "the key or app itself was refused, whatever the policy")
        if "names" in call.lacks or self._may_be_cut_short(request.kind, request.name):
            return Answer(None, _LACKS["names"])
        is_template = request.kind == "resource" and variables_of(request.name)
        if is_template or (request.kind == "resource" and not request.name):
            if call.templates != self._templates:
                return Answer(None, _NO_URI)
            if is_template:
                policy, request = self._by_template, replace(request, kind="tool")

        policy = replace(policy, at=call.time)
        entry, _ = policy.catalog.find(request.kind, request.name, request.arguments)
        answer = _answer(policy, request)
        assert answer.verdict is not None
        code = answer.verdict.code
        # If a resource was logged by its whole URI, that URI holds its arguments.
        if doubt := self._doubt(call, entry, code, request.kind == "resource"):
            return Answer(None, doubt)
        if entry and code in _PASSES:
            answer = self._after_earlier_calls(call, entry, answer)
            if answer.verdict and answer.verdict.code == code != call.verdict.code:
                return answer._replace(values=logged_call.objects_used(policy.catalog, request))
        return answer

    def _after_earlier_calls(self, call: LoggedCall, entry: Entry, answer: Answer) -> Answer:
        """Adds what `decide` cannot know: an approver's denial, and the count of earlier calls.

        A log may hold only some of the calls. So its own verdict stands, unless the draft has moved
        the limit in the direction that could overturn it, or a dry run counted nothing.
        """
        request, was = call.request, call.verdict
        if answer.verdict == Verdict(WAITS) and was.code == "approval_denied":
            return answer._replace(verdict=was, sentence="an approver denied this very call")
        key = request.caller.user, request.workspace, EntryName(request.kind, entry.name)
        if not entry.rates or request.recheck or (key, request.call_id) in self._counted:
            return answer
        ran = self._ran[key]
        would_run, is_dry = answer.verdict == Verdict("allowed"), call.bound is not None
        if was == _LIMITED and not allows_more(entry.rates, call.rates):
            is_over = True
        elif was == _LIMITED or (would_run and (is_dry or allows_more(call.rates, entry.rates))):
            is_over = any(_count(ran, call.time, rate) >= rate.calls for rate in entry.rates)
        else:
            is_over = False
        if is_over:
            sentence = f"the limit of {limit_words(entry.rates)} is used up"
            return answer._replace(verdict=_LIMITED, sentence=sentence)
        if would_run:
            insort(ran, call.time)
            if request.call_id and not call.rates:  # its later checks had no need of `recheck`
                self._counted.add((key, request.call_id))
        return answer

    def _may_be_cut_short(self, kind: Kind, name: str) -> bool:
        if len(name) < limits.NAME:
            return False
        entries = self._policy.catalog.section(kind)
        return kind == "resource" or any(entry.startswith(name) for entry in entries)

    def _doubt(self, call: LoggedCall, entry: Entry | None, code: str, has_uri: bool) -> str:
        """Returns why the verdict could depend on something that the log lacks, or else ""."""
        lacks = call.lacks
        if code in _BEFORE_PERMISSIONS:
            return ""
        # Groups only ever add access.
        if "groups" in lacks and self._policy.catalog.groups and code not in _PASSES:
            return _LACKS["groups"]
        if code in _BEFORE_SCOPES or entry is None:
            return ""
        if "scopes" in lacks and entry.requires:
            return _LACKS["scopes"]
        if code in _BEFORE_VALUES:
            return ""
        if code == WAITS and call.verdict.code == "object_required":
            return f"the front end may not have sent all the arguments; {_DRY_RUN}"
        if entry.approval and call.request.approved:  # then no threshold matters
            entry = replace(entry, approval=None)
        if not has_uri and (wanted := logged_call.key_paths(entry)):
            if call.bound is None:
                return f"only a dry run logs the arguments that the draft binds; {_DRY_RUN}"
            if absent := [quoted(name) for keys, name in wanted.items() if keys not in call.bound]:
                return f"the draft binds {', '.join(absent)}, which the log lacks; {_DRY_RUN}"
            if "arguments" in lacks:
                return _LACKS["arguments"]
        return next((_LACKS[part] for part in ("resolved", "allowlist") if part in lacks), "")


def _count(times: list[datetime], end: datetime, rate: Rate) -> int:
    return bisect_right(times, end) - bisect_right(times, end - timedelta(seconds=rate.seconds))


def _answer(policy: Policy, request: Request) -> Answer:
    try:
        refusal = decide(policy, request).refusal
    except Malformed as error:
        return Answer(Verdict("malformed"), str(error))
    if refusal is None:
        member = policy.member_for(request.caller, request.workspace)
        return Answer(Verdict("allowed"), roles=member.roles if member else ())
    kind, value = (ADDRESS, refusal.address) if refusal.address else (refusal.kind, refusal.object)
    values = (ObjectAccess(kind, value, refusal.access),) if refusal.access else ()
    missing = refusal.permission if refusal.missing else ""
    verdict = Verdict(refusal.code, kind, value)
    return Answer(verdict, refusal.sentence, refusal.roles, missing, values)
