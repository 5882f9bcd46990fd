"""Rebuilds one person or group at a time as they were, with only what bears on one question.

Most changes in a history bear on few subjects, or on no part of the question. So each subject has
their own list of the instants at which something that concerns them changed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache
from itertools import chain, pairwise
from typing import Any, Literal

from rolegate.analysis.access_test import AccessTest, Given, Target, needs_of
from rolegate.analysis.past import AccessFact, Past, subject_of
from rolegate.analysis.subjects import Subject
from rolegate.analysis.timelines import Edit, EditedSet, Steps, by_subject
from rolegate.analysis.who_can import Question
from rolegate.common.protected import Protected
from rolegate.decision.compiler import compile_policy
from rolegate.decision.directory import Directory
from rolegate.decision.holders import NO_GROUPS, NO_HOLDER, Groups, Holder, holders_of
from rolegate.decision.policy import Policy
from rolegate.decision.roles import RoleDefinitions
from rolegate.decision.validation import Validator, subject_problem
from rolegate.decision.workspace import Workspace
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.errors import Malformed, NotFound
from rolegate.model.names import GROUP_PREFIX, is_group
from rolegate.model.objects import ADDRESS
from rolegate.model.people import (
    EVERYONE,
    HASH_PREFIX,
    DirectoryLink,
    InGroup,
    ManagedGroup,
    Suspension,
    hashed_id,
)
from rolegate.model.rules import Grant, GroupMembership, Membership, Rule
from rolegate.model.selection import ROLE_LINES, user_of
from rolegate.model.spelling import Speller

_Line = Rule | AccessFact
# Which grants a record keeps: those that bear on the verdict, also those that a row lists, or also
# every address, since an app's row shows what they leave of its allowlist.
Detail = Literal["verdict", "row", "app"]


@dataclass(frozen=True, slots=True)
class Era:
    """The catalog and the roles. Two eras are equal if the question cannot tell them apart."""

    reading: object  # all in the catalog that bears on the question
    roles: dict[str, Given]  # for each role that exists
    test: AccessTest | None = field(compare=False)  # None if nobody could make such a call
    policy: Policy = field(compare=False)
    definitions: RoleDefinitions = field(compare=False)


@dataclass(slots=True)
class Record:
    """The lines and facts of one subject that bear on the question."""

    subject: Subject
    lines: EditedSet[_Line]
    groups: dict[str, "Record"]  # that a person was ever in
    times: set[datetime]  # when anything about them or those groups may have changed
    can_be_suspended: bool
    made: tuple[object, Holder] | None = None  # the last index, after what it was made from


class AsItWas:
    def __init__(self, past: Past, question: Question, protected: Protected) -> None:
        self._past, self._speller = past, Speller()
        self._rule_edits = by_subject((change[:3] for change in past.changes), user_of)
        self.fact_edits = by_subject(past.directory_changes, subject_of)
        facts = chain(*past.facts.values(), *(change.added for change in past.directory_changes))
        self.suspended = {fact.user for fact in facts if isinstance(fact, Suspension)}
        self.has_hashes = any(name.startswith(HASH_PREFIX) for name in self.suspended)
        self.eras = Steps(self._eras(question, protected))
        self.tests = [*filter(None, dict.fromkeys(era.test for era in self.eras.values))]
        self._group = cache(self._record)
        shown = {kind for test in self.tests if not test.target for kind in needs_of(test.tool)}
        self._kinds = {"verdict": set(), "row": shown, "app": {*shown, ADDRESS}}

        self._common_times = {past.period.start}
        self._role_times = defaultdict[str, list[datetime]](list)
        for (_, old), (time, new) in pairwise(self.eras):
            if old.reading != new.reading:
                self._common_times.add(time)
            for role, _ in old.roles.items() ^ new.roles.items():
                self._role_times[role].append(time)

    def record(self, subject: Subject, detail: Detail = "verdict") -> Record:
        return (self._group if subject.is_group else self._record)(subject, detail)

    def is_as_at_present(self, subject: str) -> bool:
        """Returns whether the subject's lines differed only in grants that decide no verdict."""
        past = self._past
        lines = past.rules_of(subject) ^ past.present_rules_of(subject)
        lines.update(edit.item for edit in self._rule_edits.get(subject, ()))
        return all(isinstance(line, Grant) and not self._decides(line) for line in lines)

    def times(self, record: Record, *more: Iterable[datetime | None]) -> list[datetime]:
        """Returns the period's start, and each later instant at which the subject may differ."""
        period = self._past.period
        later = (t for t in record.times.union(self._common_times, *more) if t and t > period.start)
        return [period.start, *sorted(filter(period.has_begun, later))]

    def workspace(self, record: Record, time: datetime) -> Workspace:
        """Returns the workspace of that instant, with only the subject and their groups in it."""
        era, (name, of_group) = self.eras.at(time), record.subject
        own, people = self._holder(record, era, time), {}
        if of_group:
            groups = {name: own}
        else:
            names = (link.group for link in own.links if isinstance(link, GroupMembership))
            groups = {group: self._holder(record.groups[group], era, time) for group in names}
            people[name] = own
        index = Groups(groups) if groups else NO_GROUPS
        return Workspace(self._past.workspace, era.definitions, people, index)

    def is_suspended(self, record: Record, workspace: Workspace, time: datetime) -> bool:
        if not record.can_be_suspended:
            return False
        facts = (fact for fact in record.lines.at(time) if isinstance(fact, Suspension))
        directory, name = Directory.of(facts, self._past.hash_key), workspace.name
        policy = self.eras.at(time).policy
        policy = replace(policy, workspaces={name: workspace}, directory=directory, at=time)
        policy = policy.seen_from(name) if self._past.own_only else policy
        user = EVERYONE if record.subject.is_group else record.subject.name
        return policy.suspension(name, user) is not None

    def is_managed(self, record: Record, time: datetime) -> bool:
        return any(isinstance(fact, ManagedGroup) for fact in record.lines.at(time))

    def _eras(self, question: Question, protected: Protected) -> Iterator[tuple[datetime, Era]]:
        past, test = self._past, None
        lines = EditedSet(past.rules_of(ROLE_LINES), self._rule_edits.get(ROLE_LINES, []))
        catalogs = {past.period.start: past.catalog}
        catalogs |= {change.time: change.catalog for change in past.changes if change.catalog}
        catalog, reading = past.catalog, object()
        for time in cancellable(sorted({*catalogs, *(edit.time for edit in lines.edits)})):
            if time in catalogs:
                catalog, meaning = catalogs[time], meaning_of(question, catalogs[time])
                if (new := (meaning, catalog.groups, catalog.objects, catalog.renamed)) != reading:
                    reading, test = new, meaning and AccessTest(catalog, protected, *meaning)
            policy = compile_policy(catalog, lines.at(time), past.present.enforcers)
            definitions = policy.workspace(past.workspace).definitions
            roles = Validator(catalog, policy.shared).roles_beside(definitions)
            held = {role: definitions.role_set((role,)) for role in roles}
            given = {role: test.given_by(held[role]) for role in roles} if test else {}
            yield time, Era(reading, given, test, policy, definitions)

    def _record(self, subject: Subject, detail: Detail) -> Record:
        past, name, kinds = self._past, str(subject), self._kinds[detail]

        def matters(line: _Line) -> bool:
            if isinstance(line, Grant):
                return line.kind in kinds or self._decides(line)
            # Most of a directory's groups are named by no rule.
            return not isinstance(line, InGroup) or self._is_named(GROUP_PREFIX + line.group)

        first: list[_Line] = [*past.rules_of(name)] if name else []
        edits: list[Edit[Any]] = [*self._rule_edits.get(name, ())] if name else []
        hashed = [hashed_id(name, past.hash_key)] if self.has_hashes else []
        for whom in {name, EVERYONE, *hashed}:
            first += past.facts_of(whom)
            edits += self.fact_edits.get(whom, ())
        edits = sorted((edit for edit in edits if matters(edit.item)), key=lambda edit: edit.time)
        lines = EditedSet([*filter(matters, first)], edits)

        record = Record(subject, lines, {}, {edit.time for edit in edits}, False)
        for line in lines.ever():
            if until := getattr(line, "until", None):
                record.times.add(until)
            if isinstance(line, Membership):
                record.times.update(self._role_times.get(line.role, ()))
            elif isinstance(line, Suspension):
                record.can_be_suspended = True
            elif isinstance(line, GroupMembership | InGroup) and not subject.is_group:
                record.groups[line.group] = self._group(Subject(line.group, True), detail)
        record.times.update(*(group.times for group in record.groups.values()))
        return record

    def _decides(self, grant: Grant) -> bool:
        return any(test.bears_on(grant.kind, grant.pattern) for test in self.tests)

    def _is_named(self, group: str) -> bool:
        if (rules := self._past.rules.get(group)) is not None:
            return bool(rules) or any(edit.adds for edit in self._rule_edits.get(group, ()))
        return self._past.present.workspace(self._past.workspace).holder(group) is not NO_HOLDER

    def _holder(self, record: Record, era: Era, time: datetime) -> Holder:
        """Indexes the subject's lines that were valid then. It keeps the last index for reuse."""
        lines, name, catalog = record.lines.at(time), str(record.subject), era.policy.catalog
        version = record.lines.version, era
        if record.made is None or record.made[0] != version:
            valid: list[Rule] = []
            # Unless the catalog has groups, "group:NAME" is a user like any other.
            exists = record.subject.is_group == (catalog.groups and is_group(name))
            for line in lines if exists else ():
                if isinstance(line, InGroup):
                    link = DirectoryLink(name, line.group, line.workspace, line.until, line.source)
                    valid += [link] * catalog.groups
                elif isinstance(line, Rule) and self._is_valid(line, era):
                    valid.append(line)
            record.made = version, holders_of(valid).get(name, NO_HOLDER)
        return record.made[1]

    def _is_valid(self, rule: Rule, era: Era) -> bool:
        if isinstance(rule, Membership) and rule.role not in era.roles:
            return False
        return subject_problem(rule, era.policy.catalog, self._speller) is None


def meaning_of(question: Question, catalog: Catalog) -> tuple[Entry, Target | None] | None:
    with suppress(NotFound, Malformed):  # then nobody could make such a call
        return question.by(catalog)
    return None
