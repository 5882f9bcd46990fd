"""Who could call a tool at an instant in the past, or at any instant of a period."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal, NamedTuple

from rolegate.analysis.subjects import Issued, Subject, rank, subjects_in
from rolegate.analysis.who_can import Allowed, Answer, Question, Target, who_can
from rolegate.common.protected import NOTHING, Protected
from rolegate.decision.compiler import compile_policy, recompile
from rolegate.decision.enforcers import Enforcers
from rolegate.decision.policy import Policy
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.errors import Malformed, NotFound
from rolegate.model.names import is_group
from rolegate.model.rules import Holding, Rule
from rolegate.model.selection import ROLE_LINES, Selection, user_of

NO_CATALOG = Catalog({}, {})
FIRST = Subject("", True)  # sorts before every other subject

Doubt = Literal[
    "plain_sql",
    "tables_altered",
    "pruned",
    "older_release",
    "before_history",
    "before_workspace",
    "files",
]
FROM_FILES = "rules come from files, which have no history, so the present ones were used"


class Period(NamedTuple):
    start: datetime
    end: datetime | None = None  # the first instant that is not meant; None for `start` alone

    def has_begun(self, time: datetime) -> bool:
        """Returns True if a change made at `time` is in force at some instant of the period."""
        return time <= self.start or (self.end is not None and time < self.end)

    def meets(self, start: datetime, end: datetime) -> bool:
        return self.has_begun(start) and end > self.start and end > start


class Change(NamedTuple):
    time: datetime
    added: Collection[Rule]
    removed: Collection[Rule]
    catalog: Catalog | None  # the new one, if it changed


class Span(NamedTuple):
    """A key or an app, and the time during which it was unchanged."""

    issued: Issued
    start: datetime
    end: datetime


@dataclass(slots=True)
class Past:
    """One workspace with the shared roles at the start of a period, and what happened during it."""

    workspace: str
    period: Period
    present_catalog: Catalog
    catalog: Catalog = NO_CATALOG
    rules: set[Rule] = field(default_factory=set)
    changes: list[Change] = field(default_factory=list)  # in order
    credentials: list[Span] = field(default_factory=list)
    doubts: dict[Doubt, str] = field(default_factory=dict)  # why this may be wrong, in words


def who_could(
    past: Past,
    question: Question,
    enforcers: Enforcers,
    first: Subject = FIRST,
    protected: Protected = NOTHING,
) -> Answer:
    """Answers the question for the subjects from `first` on.

    Raises NotFound or Malformed if the question fits neither the past catalogs nor the present one.
    """
    catalogs = [past.catalog, *filter(None, (change.catalog for change in past.changes))]
    meanings = filter(None, (_meaning(question, catalog) for catalog in catalogs))
    answers = [Answer.about(tool, target, ()) for tool, target in meanings]
    if not answers:
        question.by(past.present_catalog)
        return Answer((), [], False, False, False, "")
    policy = compile_policy(past.catalog, past.rules, enforcers)
    states = _states(past, replace(policy, protected=protected))
    return Answer(
        _holders(question, past.workspace, next(states), first)
        if past.period.end is None
        else _over_time(question, past.workspace, states, first),
        list(dict.fromkeys(kind for answer in answers for kind in answer.kinds)),
        any(answer.public for answer in answers),
        any(answer.anyone for answer in answers),
        all(answer.confirm for answer in answers),
        answers[0].disabled if all(answer.disabled for answer in answers) else "",
    )


def _meaning(question: Question, catalog: Catalog) -> tuple[Entry, Target | None] | None:
    with suppress(NotFound, Malformed):  # then nobody could make such a call
        return question.by(catalog)
    return None


class _State(NamedTuple):
    policy: Policy  # its `at` is the time of this state
    credentials: list[Issued]  # of those who are `touched`
    touched: set[str] | None  # the people who may differ from the state before; None for anyone


def _states(past: Past, policy: Policy) -> Iterator[_State]:
    """Yields the state at the period's start, and at each instant when something changed."""
    period, lines = past.period, defaultdict[tuple[str, str], set[Rule]](set)
    touched = _touched(past) if period.end else {}
    changes = defaultdict[datetime, list[Change]](list)
    for change in past.changes:
        changes[change.time].append(change)
    for rule in past.rules if changes else ():
        lines[rule.workspace, user_of(rule)].add(rule)
    spans = defaultdict[str, list[Span]](list)
    for span in past.credentials:
        spans[span.issued.user].append(span)

    for time in (period.start, *sorted(touched)):
        for _, added, removed, catalog in changes[time]:
            for rule in removed:
                lines[rule.workspace, user_of(rule)].discard(rule)
            for rule in added:
                lines[rule.workspace, user_of(rule)].add(rule)
            chosen = Selection.of([*added, *removed])
            rules = [r for at, users in chosen.items() for u in users or () for r in lines[at, u]]
            policy = recompile(policy, chosen, rules, catalog=catalog)
        some = touched.get(time, {ROLE_LINES})
        users = None if ROLE_LINES in some or any(map(is_group, some)) else some
        owned = (span for user in (spans if users is None else users) for span in spans[user])
        credentials = [span.issued for span in owned if span.start <= time < span.end]
        yield _State(replace(policy, at=time), credentials, users)


def _touched(past: Past) -> dict[datetime, set[str]]:
    """Returns, by time, whose rules or credentials changed or expired. ROLE_LINES is everyone."""
    events: list[tuple[datetime | None, str]] = []
    for time, added, removed, catalog in past.changes:
        events += ((time, user_of(rule)) for rule in (*added, *removed))
        events += [(time, ROLE_LINES)] * (catalog is not None)
    for rules in (past.rules, *(change.added for change in past.changes)):
        events += ((r.until, r.user) for r in rules if isinstance(r, Holding) and r.until)
    for issued, start, end in past.credentials:
        events += ((time, issued.user) for time in (start, end, issued.expire_time))
    touched = defaultdict[datetime, set[str]](set)
    for when, user in events:
        if when and when > past.period.start and past.period.has_begun(when):
            touched[when].add(user)
    return touched


def _holders(
    question: Question, workspace: str, state: _State, first: Subject
) -> Iterable[Allowed]:
    if (meaning := _meaning(question, state.policy.catalog)) is None:
        return ()
    compiled = state.policy.workspace(workspace)
    if state.touched is None:
        subjects = subjects_in(compiled)
    else:  # whether a group is of use to anyone depends on the people
        groups = [Subject(name, True) for name in compiled.groups.by_name]
        subjects = groups + [Subject(user) for user in state.touched if user in compiled.people]
    among = (subject for subject in subjects if rank(subject) >= rank(first))
    return who_can(state.policy, meaning[0], workspace, meaning[1], state.credentials, among)


def _over_time(
    question: Question, workspace: str, states: Iterable[_State], first: Subject
) -> list[Allowed]:
    """Returns a row for each holder and each interval in which their access stayed the same."""
    ended: list[Allowed] = []
    lasting: dict[Subject, list[Allowed]] = {}
    groups: set[Subject] = set()
    for state in states:
        found, time = defaultdict[Subject, list[Allowed]](list), state.policy.at
        for one in _holders(question, workspace, state, first):
            found[one.subject].append(one)
        asked = lasting if state.touched is None else [*groups, *map(Subject, state.touched)]
        for subject in {*asked, *found}:
            before = {_which(one): one for one in lasting.pop(subject, ())}
            for one in found.get(subject, ()):
                same = (old := before.get(_which(one))) and old._replace(start=None) == one
                row = before.pop(_which(one)) if same else one._replace(start=time)
                lasting.setdefault(subject, []).append(row)
            ended += (one._replace(end=time) for one in before.values())
        groups = {subject for subject in found if subject.is_group}
    rows = ended + [one for some in lasting.values() for one in some]
    return sorted(rows, key=lambda one: (rank(one.subject), _which(one), one.start))


def _which(one: Allowed) -> tuple[str, ...]:
    return (one.credential.kind, one.credential.id) if one.credential else ()
