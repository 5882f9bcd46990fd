"""One workspace's rules, indexed.

The index is immutable. A change makes a new one, which shares the users and groups that it left
alone, and so keeps their cached verdicts.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from rolegate.decision.grant_index import GrantIndex
from rolegate.decision.holders import NO_GROUPS, NO_HOLDER, Groups, Holder, holders_of
from rolegate.decision.roles import RoleDefinitions
from rolegate.decision.roster import MOST_MOVED, Roster, for_good, role_ends
from rolegate.model.names import GROUP_PREFIX, is_group
from rolegate.model.people import DirectoryLink
from rolegate.model.rules import Grant, Holding, Membership, Rule


@dataclass(frozen=True, slots=True, eq=False)
class Workspace:
    """A subject is a user or "group:NAME", as a rule writes it."""

    name: str
    definitions: RoleDefinitions
    people: dict[str, Holder]  # includes users with grants but no role, who are not members
    groups: Groups = NO_GROUPS
    timed: tuple[str, ...] = ()  # the subjects of `g2` lines
    subject_rule_count: int = 0
    link_count: int = 0  # how many of those are the directory's links, which are no rules
    _roster: Roster | None = None
    _grant_index: GrantIndex | None = None
    _version: object = None  # stands for these people and groups, without keeping them in memory
    _last_edit: tuple[object, tuple[str, ...]] | None = None  # the version before, and who changed

    @property
    def roster(self) -> Roster:
        """The people in order. No check needs it, so it is made on first use."""
        if (made := self._roster) is None:
            made = Roster.of(self.people, self.groups)
            object.__setattr__(self, "_roster", made)
        return made

    @property
    def has_roster(self) -> bool:
        return self._roster is not None

    @property
    def grant_index(self) -> GrantIndex:
        """The grants in order. Like the roster, it is made on first use."""
        if (made := self._grant_index) is None:
            made = GrantIndex.of((one, self.holder(one)) for one in sorted(self.subjects()))
            object.__setattr__(self, "_grant_index", made)
        return made

    @property
    def rule_count(self) -> int:
        return self.definitions.line_count + self.subject_rule_count - self.link_count

    def subjects(self) -> list[str]:
        return [*self.people, *(GROUP_PREFIX + name for name in self.groups.by_name)]

    def holder(self, subject: str) -> Holder:
        if subject not in self.people and is_group(subject):
            return self.groups.by_name.get(subject.removeprefix(GROUP_PREFIX), NO_HOLDER)
        return self.people.get(subject, NO_HOLDER)

    def rules_of(self, subjects: Iterable[str]) -> Iterator[Holding | Grant]:
        for subject in subjects:
            holder = self.holder(subject)
            yield from holder.holdings(subject, self.name)
            yield from holder.grants(subject, self.name)

    def roles(self) -> set[str]:
        """Returns the roles that are defined for this workspace or for "*"."""
        grants, links = self.definitions.in_force()
        return {role for role, _ in (*grants, *links)}

    def roles_including(self, role: str) -> set[str]:
        """Returns the role, if it is defined, and the roles that include it."""
        role_set = self.definitions.role_set
        return {other for other in self.roles() if role in role_set((other,)).reached()}

    def permanent_holders(self, role: str) -> tuple[set[str], set[str]]:
        """Returns the users and the "group:NAME"s that have the role with no end."""
        roles = self.roles_including(role)
        subjects = self.subjects()
        found = {s for s in subjects if for_good(roles, role_ends(self.holder(s), self.groups))}
        return found & self.people.keys(), found - self.people.keys()

    def timed_lines(self) -> Iterator[Holding]:
        """Yields the `g2` lines, whether they have ended or not."""
        return (link for subject in self.timed for link in self.holder(subject).links if link.until)

    def roles_named(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Yields subjects with the roles that their own lines name. A subject may repeat."""
        yield from ((user, person.roles) for user, person in self.people.items())
        yield from ((GROUP_PREFIX + name, roles) for name, roles in self.groups.roles.items())
        for line in self.timed_lines():
            if isinstance(line, Membership):
                yield line.user, (line.role,)

    def changed(
        self,
        definitions: RoleDefinitions,
        subjects: Collection[str],
        rules: Collection[Rule],
        has_groups: bool,
    ) -> "Workspace":
        """Returns a copy without the lines about `subjects`, and with `rules`."""
        if not subjects and not rules:
            return replace(self, definitions=definitions)
        old = list(self.rules_of(subjects))
        count = self.subject_rule_count - len(old) + len(rules)
        links = self.link_count - _count_links(old) + _count_links(rules)
        new = dict.fromkeys(subjects, NO_HOLDER) | holders_of(rules)
        edit = (self._version, tuple(new)) if self._version and len(new) <= MOST_MOVED else None
        grants = self._grant_index and self._grant_index.changed(
            {
                s: one
                for s, one in new.items()
                if one.granted.keys() != self.holder(s).granted.keys()
            }
        )
        timed = [subject for subject in self.timed if subject not in new]
        timed += (s for s, one in new.items() if one.links and any(r.until for r in one.links))
        named = [subject for subject in new if is_group(subject)] if has_groups else []
        groups = {subject.removeprefix(GROUP_PREFIX): new.pop(subject) for subject in named}
        people = _updated(self.people, new) if new else self.people
        all_groups = self.groups
        if groups:
            all_groups = Groups(_updated(all_groups.by_name, groups), all_groups)
        roster = self._roster and self._roster.changed(people, all_groups, new, groups)
        return Workspace(
            self.name,
            definitions,
            people,
            all_groups,
            tuple(timed),
            count,
            links,
            roster,
            grants,
            object(),
            edit,
        )

    def changed_since(self, earlier: "Workspace") -> Iterator[str]:
        """Yields the subjects whose lines were compiled again. All others keep their Holder."""
        if self._last_edit and self._last_edit[0] is earlier._version:
            yield from self._last_edit[1]
            return
        for prefix, old, new in (
            ("", earlier.people, self.people),
            (GROUP_PREFIX, earlier.groups.by_name, self.groups.by_name),
        ):
            if old is not new:
                yield from (prefix + name for name, _ in old.items() ^ new.items())


def _count_links(rules: Iterable[Rule]) -> int:
    return sum(isinstance(rule, DirectoryLink) for rule in rules)


def _updated(old: dict[str, Holder], new: Mapping[str, Holder]) -> dict[str, Holder]:
    holders = old.copy()
    for name, holder in new.items():
        if holder is NO_HOLDER:
            holders.pop(name, None)
        else:
            holders[name] = holder
    return holders
