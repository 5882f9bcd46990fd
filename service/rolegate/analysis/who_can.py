"""Finds the people, groups, keys, apps and roles that may call a tool at present."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache, cached_property, partial
from itertools import chain
from typing import NamedTuple

from rolegate.analysis import subjects
from rolegate.analysis.access_test import AccessTest, Allowed, Part, Target, needs_of, one_value
from rolegate.analysis.candidates import Candidates
from rolegate.analysis.subjects import FIRST, NOBODY, Issued, Subject
from rolegate.decision.policy import Policy
from rolegate.model.approval_rule import ApprovalRule
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import Catalog, Entry, EntryName, Kind
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.people import EVERYWHERE
from rolegate.model.rates import Rate
from rolegate.model.spelling import require_known, with_hint


class Question(NamedTuple):
    """A question as the user asked it. `kind_field` is what errors should call `kind`."""

    tool: str
    value: str | None = None
    kind: str = ""
    kind_field: str = "object_kind"
    section: Kind = "tool"  # or "permission"

    def by(self, catalog: Catalog) -> tuple[Entry, Target | None]:
        """Looks up the tool and the target in a catalog. Raises NotFound or Malformed."""
        entries = catalog.section(self.section)
        tool = entries[require_known(self.section, self.tool, entries)]
        if self.value is None:
            return tool, None
        kind = self.kind or self._only_kind(tool)
        type_ = catalog.type_of(require_known("kind", kind, [ADDRESS, *catalog.objects]))
        if (canonical := one_value(type_, self.value)) is None:
            if type_.split and len(type_.split(self.value)) > 1:
                raise Malformed(f"{quoted(self.value)} holds several values; ask about one")
            hint = f"{self.kind_field} names another kind" if catalog.objects else ""
            raise Malformed(with_hint(f"{quoted(self.value)} is not {type_.described}", hint))
        return tool, Target(kind, canonical)

    def _only_kind(self, tool: Entry) -> str:
        bound = list(needs_of(tool))
        if not bound or ADDRESS in bound:
            return ADDRESS
        if len(bound) > 1:
            kinds = " and ".join(map(quoted, bound))
            raise Malformed(f"the tool binds {kinds}, so give {self.kind_field}")
        return bound[0]


class Answer(NamedTuple):
    holders: Iterable[Allowed]  # in order, and possibly computed lazily
    kinds: list[str]  # the kinds of grant that the holders list
    public: bool
    anyone: bool  # non-members may call it too
    confirm: bool
    disabled: str
    suspended: Collection[str] = ()  # the people who are left out for that reason alone
    workspace_suspended: bool = False
    rates: Sequence[Rate] = ()
    approval: ApprovalRule | None = None
    protected: Sequence[tuple[str, str]] = ()  # of the kinds that the holders list, with no target

    @classmethod
    def about(
        cls, catalog: Catalog, tool: Entry, target: Target | None, holders: Iterable[Allowed]
    ) -> "Answer":
        kinds = [target.kind] if target else list(needs_of(tool))
        anyone = tool.is_open_to_all and not target
        answer = cls(holders, kinds, not tool.requires, anyone, tool.confirm, tool.disabled)
        protected = [] if target else [p for p in subjects.protections_of(catalog) if p[0] in kinds]
        return answer._replace(rates=tool.rates, approval=tool.approval, protected=protected)

    def noting(self, suspended: Iterable[str], workspace_suspended: bool) -> "Answer":
        """Returns the answer with what suspensions have taken out of it."""
        return self._replace(
            anyone=self.anyone and not workspace_suspended,
            suspended=sorted(suspended),
            workspace_suspended=workspace_suspended,
        )


def who_can(
    policy: Policy,
    tool: Entry,
    workspace: str,
    target: Target | None = None,
    credentials: Iterable[Issued] = (),
) -> Answer:
    """Returns the whole answer, whose holders are worked out as they are consumed."""
    search = Search(policy, tool, workspace, target)
    return search.answer(search.subjects(), credentials)


class Search:
    """Answers one question in two steps, so that only a page's keys and apps have to be read."""

    def __init__(self, policy: Policy, tool: Entry, workspace: str, target: Target | None) -> None:
        self._directory, self._at = policy.directory, policy.at or datetime.now(UTC)
        self._catalog = policy.catalog
        self._workspace = compiled = policy.workspace(workspace)
        self._test = test = AccessTest(policy.catalog, policy.protected, tool, target)
        self._candidates = Candidates(test, compiled)
        self._helps = cache(partial(test.helps, workspace=compiled, at=self._at))

    def subjects(self, first: Subject = FIRST) -> Iterator[Subject]:
        """Yields the groups and then the people who may call, from `first` on."""
        if self._is_suspended(NOBODY):
            return
        if first.is_group:
            names = sorted(name for name in self._candidates.groups() if name >= first.name)
            yield from filter(self._is_listed, (Subject(name, True) for name in cancellable(names)))
        for user in self._people("" if first.is_group else first.name):
            if self._is_listed(Subject(user)) and not self._is_suspended(user):
                yield Subject(user)

    def allows(self, subject: Subject) -> bool:
        """Returns whether the subject needs no other group."""
        return self._test.allows(subject.member(self._workspace, self._at))

    def answer(self, found: Iterable[Subject], credentials: Iterable[Issued]) -> Answer:
        """Describes subjects that `subjects` gave, each followed by their keys and apps."""
        test, rows = self._test, self._rows(found, credentials)
        answer = Answer.about(self._catalog, test.tool, test.target, rows)
        return answer.noting(self._left_out(), self._is_suspended(NOBODY))

    def _rows(self, found: Iterable[Subject], credentials: Iterable[Issued]) -> Iterator[Allowed]:
        test, compiled = self._test, self._workspace
        owned: defaultdict[Subject, list[Issued]] = defaultdict(list)
        for issued in sorted(credentials, key=lambda issued: issued[:3]):
            if issued.expire_time is None or issued.expire_time > self._at:
                owned[Subject(issued.user)].append(issued)
        for subject in cancellable(found):
            member = subject.member(compiled, self._at)
            row = test.row(subject, member, compiled, not test.allows(member), self._helps)
            is_managed = subject.is_group and not self._is_assertable(subject.name)
            yield row._replace(managed=True) if is_managed else row
            for issued in cancellable(owned[subject]) if subject in owned else ():
                if narrowed := test.credential_row(row, member, compiled, issued):
                    yield narrowed

    def _left_out(self) -> list[str]:
        """Returns the people whom `subjects` would yield if they were not suspended."""
        if self._directory.hash_key or self._is_suspended(NOBODY):  # it could be anyone
            people = self._people()
        else:
            places = self._workspace.name, EVERYWHERE
            named = {user for one in places for user in self._directory.suspensions.get(one, ())}
            people = cancellable(filter(self._workspace.people.__contains__, named))
        return [u for u in people if self._is_suspended(u) and self._is_listed(Subject(u))]

    def _people(self, first: str = "") -> Iterator[str]:
        return self._candidates.people([*self._test.clues(self._spare), self._test.listed], first)

    def _is_listed(self, subject: Subject) -> bool:
        test, member = self._test, subject.member(self._workspace, self._at)
        if test.allows(member):
            return True
        if not test.has_a_part(member):
            return False
        if subject.is_group:
            return self._is_assertable(subject.name) and self._someone_is_completed
        return test.is_completed(member, self._spare)

    @cached_property
    def _spare(self) -> frozenset[Part]:
        """The parts that anyone could get from asserted groups that are not enough alone."""
        compiled = self._workspace
        assertable = self._directory.assertable(compiled.name, compiled.groups.by_name)
        names = cancellable(self._candidates.unlike_groups(assertable))
        groups = (Subject(name, True).member(compiled, self._at) for name in names)
        parts = (self._test.parts(group) for group in groups if not self._test.allows(group))
        return frozenset(chain.from_iterable(parts))

    @cached_property
    def _someone_is_completed(self) -> bool:
        test = self._test
        for user in chain([NOBODY], self._candidates.people(test.clues(self._spare))):
            member = Subject(user).member(self._workspace, self._at)
            is_completed = not test.allows(member) and test.is_completed(member, self._spare)
            if is_completed and not self._is_suspended(user):
                return True
        return False

    def _is_assertable(self, group: str) -> bool:
        return bool(self._directory.assertable(self._workspace.name, [group]))

    def _is_suspended(self, user: str) -> bool:
        return self._directory.suspension(self._workspace.name, user) is not None


def approvers(policy: Policy, workspace: str, rule: ApprovalRule, asker: str) -> Iterator[Subject]:
    """Yields the groups and then the people who could approve a call of the asker's."""
    search = Search(policy, Entry("", rule.by), workspace, None)
    return (one for one in search.subjects() if one != Subject(asker) and search.allows(one))


def entries_by_role(policy: Policy, workspace: str = ANY) -> dict[str, frozenset[EntryName]]:
    """Returns each role of a workspace, with the entries that it alone would allow."""
    compiled = policy.workspace(workspace)
    held = {role: compiled.definitions.role_set((role,)) for role in sorted(compiled.roles())}
    return {role: subjects.listed(policy.catalog, held[role]) for role in held}
