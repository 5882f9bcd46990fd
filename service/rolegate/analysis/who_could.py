"""Who could call a tool at an instant in the past, or at any instant of a period.

Each holder is worked out on their own and when they are needed, so a page costs only its own rows.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from datetime import UTC, datetime
from functools import cached_property, lru_cache, partial
from itertools import chain, filterfalse
from typing import NamedTuple

from rolegate.analysis.access_test import AccessTest, Allowed, Given, Part
from rolegate.analysis.as_it_was import AsItWas, Record, meaning_of
from rolegate.analysis.candidates import Candidates, merged, once_each
from rolegate.analysis.past import Past, Span
from rolegate.analysis.subjects import FIRST, NOBODY, Issued, Subject
from rolegate.analysis.timelines import Steps, union
from rolegate.analysis.who_can import Answer, Question
from rolegate.common.protected import NOTHING, Protected
from rolegate.decision.member import Member
from rolegate.decision.workspace import Workspace
from rolegate.model.cancellation import cancellable
from rolegate.model.names import GROUP_PREFIX, is_group
from rolegate.model.people import hashed_id
from rolegate.model.selection import ROLE_LINES

_NONE: frozenset[Part] = frozenset()


class Position(NamedTuple):
    """A place in the order of an answer's rows."""

    subject: Subject = FIRST
    credential: tuple[str, ...] = ()  # its kind and its id
    start: datetime = datetime.min.replace(tzinfo=UTC)


class _Moment(NamedTuple):
    """One subject at one instant."""

    record: Record
    time: datetime
    test: AccessTest
    workspace: Workspace
    member: Member


class PastSearch:
    """Answers one question, from any position and as often as asked, but in one thread at a time.

    Raises NotFound or Malformed if the question fits neither the past catalogs nor the present one.
    """

    def __init__(self, past: Past, question: Question, protected: Protected = NOTHING) -> None:
        catalogs = [past.catalog, *filter(None, (change.catalog for change in past.changes))]
        meanings = ((catalog, meaning_of(question, catalog)) for catalog in catalogs)
        self._answers = [Answer.about(catalog, *it, ()) for catalog, it in meanings if it]
        if not self._answers:
            question.by(past.present.catalog)
        self.doubts, self._period = past.doubts, past.period
        self._past, self._was = past, AsItWas(past, question, protected)
        self._present = past.present.workspace(past.workspace)
        self._spans = defaultdict[str, dict[tuple[str, ...], list[Span]]](dict)
        for span in cancellable(past.credentials):
            self._spans[span.issued.user].setdefault(span.issued[1:3], []).append(span)

        # The present indexes find those whom no change names, by what their roles ever gave.
        roles = defaultdict[str, Given](Given)
        for era in self._was.eras.values:
            for role, given in era.roles.items():
                roles[role] = roles[role].joined(given)
        self._candidates = {t: Candidates(t, self._present, roles) for t in self._was.tests}
        edited = cancellable(past.rules.keys() - {ROLE_LINES})
        named = past.placed.union(filterfalse(self._was.is_as_at_present, edited))
        if not all(catalog.reads_rules_as(past.present.catalog) for catalog in catalogs):
            named.update(
                self._present.subjects(), past.present.directory.links.get(past.workspace, ())
            )
        has_groups = all(catalog.groups for catalog in catalogs)
        self._changed_people = sorted(name for name in named if not (has_groups and is_group(name)))
        self._changed_groups = set(_group_names(named))

    def answer(self, first: Position = Position()) -> Answer:  # noqa: B008
        """Returns the answer with the rows from `first` on, which are made as they are consumed."""
        if not (answers := self._answers):
            return Answer((), [], False, False, False, "")
        always_protected = set(answers[0].protected).intersection(*(a.protected for a in answers))
        return Answer(
            self._rows(first),
            list(dict.fromkeys(kind for answer in answers for kind in answer.kinds)),
            any(answer.public for answer in answers),
            any(answer.anyone for answer in answers),
            all(answer.confirm for answer in answers),
            answers[0].disabled if all(answer.disabled for answer in answers) else "",
            rates=[rate for rate in answers[0].rates if all(rate in one.rates for one in answers)],
            approval=answers[0].approval if len({one.approval for one in answers}) == 1 else None,
            protected=[one for one in answers[0].protected if one in always_protected],
        ).noting(self._left_out, self._was_closed)

    def _rows(self, first: Position) -> Iterator[Allowed]:
        name, from_group = first.subject
        groups = (Subject(group, True) for group in merged([self._groups], name))
        people = map(Subject, self._people(listed=True, first="" if from_group else name))
        for subject in chain(groups if from_group else (), people):
            yield from self._rows_of(subject, first if subject == first.subject else Position())

    def _rows_of(self, subject: Subject, first: Position) -> Iterator[Allowed]:
        """Yields a row for each interval in which the access of the subject, or of one of their
        keys and apps, stayed the same.
        """
        owned = {} if subject.is_group else self._spans.get(subject.name, {})
        limits = (s.issued.addresses for which in owned if which[0] == "app" for s in owned[which])
        record = self._was.record(subject, "app" if any(limits) else "row")
        times = self._times(record)
        own: Callable[[datetime], tuple[_Moment, Allowed] | None] = partial(self._own_row, record)
        own = lru_cache(maxsize=64)(own) if owned else own

        def narrowed(issued: Issued, time: datetime) -> Allowed | None:
            if (found := own(time)) is None:
                return None
            moment, row = found
            return moment.test.credential_row(row, moment.member, moment.workspace, issued)

        def steps(
            which: tuple[str, ...], since: datetime
        ) -> Iterator[tuple[datetime, Allowed | None]]:
            if not which:
                for time in cancellable(times[bisect_left(times, since) :]):
                    yield time, (found := own(time)) and found[1]
                return
            spans = owned[which]
            for span, following in zip(spans, [*spans[1:], None], strict=True):
                start = max(span.start, self._period.start, since)
                end = min(span.end, span.issued.expire_time or span.end)
                if start >= end:
                    continue
                index = bisect_right(times, start)
                yield start, narrowed(span.issued, times[index - 1])
                for time in cancellable(times[index : bisect_left(times, end)]):
                    yield time, narrowed(span.issued, time)
                if self._period.has_begun(end) and not (following and following.start == end):
                    yield end, None

        for which in cancellable([(), *sorted(owned)]):
            if which >= first.credential:
                since = first.start if which == first.credential else Position().start
                yield from self._joined(steps(which, since))

    def _joined(self, steps: Iterable[tuple[datetime, Allowed | None]]) -> Iterator[Allowed]:
        """Joins equal steps into one row. Only the rows about a period say when they applied."""
        start, last = None, None
        for time, row in steps:
            if row != last:
                if last:
                    yield last._replace(start=start, end=time)
                start, last = time, row
        if last:
            yield last._replace(start=start) if self._period.end else last

    def _times(self, record: Record) -> list[datetime]:
        """Returns the instants at which the subject's own row may change."""
        if not record.subject.is_group:
            return self._was.times(record, self._spare.times)
        if any(map(_has_only_a_part, self._moments(self._was.record(record.subject)))):
            return self._was.times(record, self._someone_is_completed.times)
        return self._was.times(record)

    def _own_row(self, record: Record, time: datetime) -> tuple[_Moment, Allowed] | None:
        moment = self._moment(record, time)
        if not moment or not self._is_listed(moment) or self._is_suspended(moment):
            return None
        _, _, test, workspace, member = moment
        helps = partial(test.helps, workspace=workspace, at=time)
        row = test.row(record.subject, member, workspace, not test.allows(member), helps)
        is_managed = record.subject.is_group and self._was.is_managed(record, time)
        return moment, row._replace(managed=True) if is_managed else row

    def _is_listed(self, moment: _Moment) -> bool:
        record, time, test, _, member = moment
        if test.allows(member):
            return True
        if not test.has_a_part(member):
            return False
        if record.subject.is_group:
            is_assertable = not self._was.is_managed(record, time)
            return is_assertable and bool(self._someone_is_completed.at(time))
        return test.is_completed(member, self._spare.at(time))

    def _is_suspended(self, moment: _Moment) -> bool:
        return self._was.is_suspended(moment.record, moment.workspace, moment.time)

    def _moment(self, record: Record, time: datetime) -> _Moment | None:
        if (test := self._was.eras.at(time).test) is None:
            return None
        workspace = self._was.workspace(record, time)
        return _Moment(record, time, test, workspace, record.subject.member(workspace, time))

    def _moments(self, record: Record, *more: Iterable[datetime]) -> Iterator[_Moment]:
        times = cancellable(self._was.times(record, *more))
        return filter(None, (self._moment(record, time) for time in times))

    def _steps(
        self, subject: Subject, value: Callable[[_Moment], frozenset[Part]], *more: list[datetime]
    ) -> Steps[frozenset[Part]]:
        record = self._was.record(subject)
        moments = (
            (t, self._moment(record, t)) for t in cancellable(self._was.times(record, *more))
        )
        return Steps((time, value(moment) if moment else _NONE) for time, moment in moments)

    @cached_property
    def _spare(self) -> Steps[frozenset[Part]]:
        """The parts that anyone could get from asserted groups that were not enough alone."""

        def spare(moment: _Moment) -> frozenset[Part]:
            record, time, test, _, member = moment
            is_spare = not (self._was.is_managed(record, time) or test.allows(member))
            return test.parts(member) if is_spare else _NONE

        names = self._changed_groups.union(_group_names(self._was.fact_edits))
        rest = self._present.groups.by_name.keys() - names - set(_group_names(self._past.facts))
        names.update(*(one.unlike_groups(rest) for one in self._candidates.values()))
        return union(self._period.start, (self._steps(Subject(g, True), spare) for g in names))

    @cached_property
    def _someone_is_completed(self) -> Steps[frozenset[Part]]:
        """It is empty whenever the spare parts completed nobody's access."""

        def completed(moment: _Moment) -> frozenset[Part]:
            _, time, test, _, member = moment
            is_completed = not test.allows(member) and test.is_completed(
                member, self._spare.at(time)
            )
            return frozenset([NOBODY]) if is_completed and not self._is_suspended(moment) else _NONE

        found = []
        for user in chain([NOBODY], self._people(listed=False)):
            found.append(steps := self._steps(Subject(user), completed, self._spare.times))
            if all(steps.values):
                break
        return union(self._period.start, found)

    @cached_property
    def _groups(self) -> list[str]:
        """At least the groups that are in the answer, in order."""
        return sorted(self._changed_groups.union(*(c.groups() for c in self._candidates.values())))

    def _people(self, *, listed: bool, first: str = "") -> Iterator[str]:
        """Yields at least those who could call with the spare parts, or who are also `listed`."""
        spare: Set[Part] = _NONE.union(*self._spare.values)
        unchanged = (
            candidates.people([*test.clues(spare), *[test.listed] * listed], first)
            for test, candidates in self._candidates.items()
        )
        return once_each(merged([self._changed_people, self._in_changed_groups], first), *unchanged)

    @cached_property
    def _in_changed_groups(self) -> list[str]:
        """The present people of the changed groups that ever gave a part."""

        def gave_a_part(group: str) -> bool:
            moments = self._moments(self._was.record(Subject(group, True)))
            return any(test.parts(member) for _, _, test, _, member in moments)

        by_group = self._present.roster.by_group
        groups = filter(gave_a_part, self._changed_groups & by_group.keys())
        return sorted({user for group in groups for user in by_group[group]})

    @cached_property
    def _left_out(self) -> list[str]:
        """The people who would have had a row at some time, if they had not been suspended."""
        named, key = self._was.suspended, self._past.hash_key
        people: Iterable[str] = cancellable(named)
        if NOBODY in named:  # the whole workspace
            people = self._people(listed=True)
        elif self._was.has_hashes:
            people = (u for u in self._people(listed=True) if {u, hashed_id(u, key)} & named)

        def was_left_out(user: str) -> bool:
            moments = self._moments(self._was.record(Subject(user)), self._spare.times)
            return any(self._is_listed(one) and self._is_suspended(one) for one in moments)

        return list(filter(was_left_out, people))

    @cached_property
    def _was_closed(self) -> bool:
        """Whether the whole workspace was suspended throughout."""
        record = self._was.record(Subject(NOBODY))
        return all(record.lines.at(time) for time in self._was.times(record))


def _has_only_a_part(moment: _Moment) -> bool:
    return moment.test.has_a_part(moment.member) and not moment.test.allows(moment.member)


def _group_names(subjects: Iterable[str]) -> Iterator[str]:
    return (subject.removeprefix(GROUP_PREFIX) for subject in subjects if is_group(subject))
