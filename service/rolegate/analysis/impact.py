"""Works out whom adding and removing some rules would affect in one workspace.

People who hold the same roles until the same time are handled together. So unlike `diff`, it does
not look at each member.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from datetime import UTC, datetime
from functools import cache, partial
from itertools import islice
from typing import Literal, NamedTuple

from rolegate.analysis.access_diff import GrantComparison
from rolegate.analysis.last_grants import last_rights
from rolegate.analysis.pattern_diff import GrantChange
from rolegate.analysis.subjects import Subject, listed, loses_last_owner
from rolegate.decision.policy import Policy
from rolegate.decision.rights import FOREVER, Right, permissions_of
from rolegate.decision.roles import RoleSet
from rolegate.decision.roster import RoleEnds, for_good, role_ends
from rolegate.decision.workspace import Workspace
from rolegate.model.callers import Caller
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import Kind
from rolegate.model.names import GROUP_PREFIX, is_group
from rolegate.model.rules import Definition, Grant, Rule

MOST_NAMED = 50


class Period(NamedTuple):
    before: RoleSet | None  # None for no member
    after: RoleSet | None


class Cohort(NamedTuple):
    """People, or groups, whose roles change in the same way."""

    names: list[str]  # the first few, as rules write them
    size: int
    are_groups: bool
    ends: list[datetime]  # when each period but the last ends
    periods: tuple[Period, ...]


class Held(NamedTuple):
    """One thing that a role gives: membership, a permission, or an entry of the catalog."""

    what: Literal["membership", "permission"] | Kind
    name: str = ""


_Given = Held | GrantChange  # a change of objects is written as a gain, even where it is lost


class Effect(NamedTuple):
    gained: tuple[_Given, ...]
    lost: tuple[_Given, ...]
    start: datetime | None
    until: datetime | None


class Impact:
    """The effects of an edit. Its rules must be valid, and belong to one workspace."""

    def __init__(
        self, policy: Policy, workspace: str, added: Collection[Rule], removed: Collection[Rule]
    ) -> None:
        self._catalog, self._at = policy.catalog, policy.at or datetime.now(UTC)
        self._policy = policy
        self._grants = GrantComparison(policy.catalog, policy.catalog)
        self._before = before = policy.workspace(workspace)
        self._lines = [line for line in (*added, *removed) if not isinstance(line, Definition)]
        edited = {line.user for line in self._lines}
        lines = {*before.definitions.rules(workspace), *before.rules_of(edited)}
        lines = lines.difference(removed).union(added)
        roles = {line for line in lines if isinstance(line, Definition)}
        # Unlike `with_edit`, this validates nobody's lines again, and so looks at no other member.
        definitions = policy.pool.of(roles)
        # Only `before` is searched, so the edited copy need not keep its indexes up to date.
        bare = Workspace(workspace, definitions, before.people, before.groups)
        self._after = bare.changed(definitions, edited, lines - roles, policy.catalog.groups)

    def effects(self) -> list[tuple[Effect, list[str], int]]:
        """Returns each effect with a few names and a count. The soonest and widest come first."""
        effects_of = cache(partial(_effects, only_in=cache(self._only_in)))
        names: defaultdict[Effect, list[str]] = defaultdict(list)
        counts: Counter[Effect] = Counter()
        for cohort in self.cohorts():
            times = None, *cohort.ends, None
            for gained, lost, start, until in effects_of(cohort.periods):
                names[effect := Effect(gained, lost, times[start], times[until])] += cohort.names
                counts[effect] += cohort.size
        found = [(effect, sorted(names[effect])[:MOST_NAMED], n) for effect, n in counts.items()]
        return sorted(found, key=lambda one: (one[0].start or self._at, -one[2], one[1]))

    def leaves_no_owner(self) -> bool:
        def owners(workspace: Workspace, also: Iterable[str] = ()) -> list[str]:
            roles = workspace.roles_including(self._catalog.admin.owner_role)
            people = set(also).union(*(self._before.roster.by_role.get(r, ()) for r in roles))
            return [one for one in cancellable(people) if for_good(roles, _ends(workspace, one))]

        loses = partial(
            loses_last_owner, self._policy.directory, self._before.name, owners(self._before)
        )
        # Only if all the present owners go is it worth looking for new ones.
        touched = self._touched() & self._after.people.keys()
        return loses(owners(self._after)) and loses(owners(self._after, touched))

    def last_rights(self, caller: Caller | None) -> set[Right]:
        """Returns what no admin could give any more. The caller counts with asserted groups."""
        edited = {line.user for line in self._lines}
        return last_rights(self._policy, self._before, self._after, edited, caller)

    def grant_changes(self, name: str) -> list[GrantChange]:
        """Returns how one user's or "group:NAME"'s grants would change at once."""
        group = self._is_group(name)
        subject = Subject(name.removeprefix(GROUP_PREFIX) if group else name, group)
        workspaces = self._before, self._after
        members = [subject.member(workspace, self._at) for workspace in workspaces]
        # A group's grants count for its people even if their roles come from elsewhere.
        counting = [member if member.roles or group else None for member in members]
        parts = self._grants.changes(subject, workspaces, counting)
        return [change for part in parts for change in part]

    def cohorts(self, apart_from: str = "") -> Iterator[Cohort]:
        """Yields the cohorts whose roles, or what their roles give, may change."""
        before, after = self._before, self._after
        touched, edited = self._touched(), self._edited_roles()
        if edited:
            groups = before.groups
            named = (name for name, own in groups.roles.items() if not edited.isdisjoint(own))
            touched.update(GROUP_PREFIX + name for name in (*named, *groups.timed))

        alike: defaultdict[tuple[RoleEnds, RoleEnds, bool], list[str]] = defaultdict(list)
        for name in cancellable(sorted(touched - {apart_from})):
            alike[_ends(before, name), _ends(after, name), self._is_group(name)].append(name)
        for (was, now, are_groups), names in cancellable(alike.items()):
            yield Cohort(names[:MOST_NAMED], len(names), are_groups, *self._periods(was, now))
        if edited:
            yield from self._untouched(touched | {apart_from}, edited)

    def _touched(self) -> set[str]:
        """Returns the subjects whose roles may change, and the people of such groups."""
        touched = {line.user for line in self._lines if not isinstance(line, Grant)}
        for name in filter(self._is_group, list(touched)):
            touched.update(self._before.roster.by_group.get(name.removeprefix(GROUP_PREFIX), ()))
        return touched

    def _edited_roles(self) -> set[str]:
        """Returns the roles whose permissions or objects change, perhaps by an included role."""
        sides = self._before.definitions, self._after.definitions
        if sides[0].same_as(sides[1]):
            return set()

        def is_edited(role: str) -> bool:
            was, now = (side.role_set((role,)) for side in sides)
            same = permissions_of(self._catalog, was) == permissions_of(self._catalog, now)
            return not same or bool(self._grants.between_roles(was, now))

        return set(filter(is_edited, cancellable(self._before.roles() | self._after.roles())))

    def _untouched(self, touched: Collection[str], edited: Set[str]) -> Iterator[Cohort]:
        workspace = self._before
        people = (name for name in cancellable(touched) if name in workspace.people)
        left_out = Counter(_ends(workspace, name) for name in people)
        for ends, users in cancellable(workspace.roster.by_roles.items()):
            if any(role in edited for role, _ in ends) and (count := len(users) - left_out[ends]):
                names = list(islice((user for user in users if user not in touched), MOST_NAMED))
                yield Cohort(names, count, False, *self._periods(ends, ends))

    def _periods(self, was: RoleEnds, now: RoleEnds) -> tuple[list[datetime], tuple[Period, ...]]:
        before, after = _latest(was), _latest(now)
        ends = sorted({e for e in (*before.values(), *after.values()) if self._at < e < FOREVER})
        return ends, tuple(
            Period(_held(self._before, before, at), _held(self._after, after, at))
            for at in (self._at, *ends)
        )

    def _only_in(self, roles: RoleSet | None, others: RoleSet | None) -> list[_Given]:
        theirs = set(self._given_by(others))
        objects = (change for change in self._grants.between_roles(others, roles) if change.gain)
        return [*(one for one in self._given_by(roles) if one not in theirs), *objects]

    def _given_by(self, roles: RoleSet | None) -> list[Held]:
        held = [Held(*entry) for entry in sorted(listed(self._catalog, roles))]
        if roles:
            held += (Held("permission", name) for name in permissions_of(self._catalog, roles))
            held.append(Held("membership"))
        return held

    def _is_group(self, name: str) -> bool:
        return self._catalog.groups and is_group(name)


def _effects(
    periods: Sequence[Period], only_in: Callable[[RoleSet | None, RoleSet | None], list[_Given]]
) -> list[tuple[tuple[_Given, ...], tuple[_Given, ...], int, int]]:
    """Returns what is gained and lost together, with the number of its first period and of the one
    after its last. Rules only ever end, so each gain is one span, and each loss lasts.
    """
    spans: dict[tuple[_Given, bool], tuple[int, int]] = {}
    for number, (before, after) in enumerate(periods):
        for one in only_in(after, before):
            spans[one, True] = spans.get((one, True), (number,))[0], number + 1
        for one in only_in(before, after):
            spans.setdefault((one, False), (number, len(periods)))

    def during(span: tuple[int, int], gains: bool) -> tuple[_Given, ...]:
        return tuple(one for (one, side), when in spans.items() if (side, when) == (gains, span))

    return [(during(s, True), during(s, False), *s) for s in dict.fromkeys(spans.values())]


def _ends(workspace: Workspace, subject: str) -> RoleEnds:
    return role_ends(workspace.holder(subject), workspace.groups)


def _latest(ends: RoleEnds) -> dict[str, datetime]:
    """Returns when each role ends, in the order of their names."""
    return dict(sorted((role, end or FOREVER) for role, end in ends))


def _held(workspace: Workspace, ends: dict[str, datetime], at: datetime) -> RoleSet | None:
    roles = tuple(role for role, end in ends.items() if end > at)
    return workspace.definitions.role_set(roles) if roles else None
