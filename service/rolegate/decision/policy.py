"""A snapshot of the whole policy. A change makes a new one, which is swapped in."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from rolegate.decision.enforcers import Enforcers
from rolegate.decision.workspace import Person, RoleDefinitionsPool, Workspace
from rolegate.model.catalog import Catalog
from rolegate.model.names import ANY
from rolegate.model.rules import Rule


@dataclass(frozen=True, slots=True, eq=False)
class Policy:
    catalog: Catalog
    revision: str
    shared: Workspace  # the role definitions for "*"
    workspaces: Mapping[str, Workspace]
    enforcers: Enforcers
    books: RoleDefinitionsPool

    @classmethod
    def build(
        cls, catalog: Catalog, rules: Iterable[Rule], enforcers: Enforcers, revision: str = ""
    ) -> "Policy":
        """Indexes rules in which `validation.faults` finds no error."""
        grouped: defaultdict[str, list[Rule]] = defaultdict(list)
        for rule in rules:
            grouped[rule.workspace].append(rule)
        books = RoleDefinitionsPool(grouped.pop(ANY, ()), enforcers)
        empty = cls(catalog, revision, Workspace(ANY, (), books.shared), {}, enforcers, books)
        return empty.replacing(grouped.items(), revision)

    def replacing(self, changed: Iterable[tuple[str, Collection[Rule]]], revision: str) -> "Policy":
        """This policy with some workspaces' rules replaced. The others keep their memos."""
        workspaces = dict(self.workspaces)
        for name, rules in changed:
            if rules:
                workspaces[name] = Workspace(name, rules, self.books.of(rules))
            else:
                workspaces.pop(name, None)
        return replace(self, workspaces=workspaces, revision=revision)

    def member(self, user: str, workspace: str) -> Person | None:
        place = self.workspaces.get(workspace)
        person = place.people.get(user) if place is not None else None
        return person if person is not None and person.standing.roles else None

    def memberships(
        self, user: str, among: Iterable[str] | None = None
    ) -> dict[str, tuple[str, ...]]:
        """Workspace → roles, sorted by workspace."""
        if among is None:
            among = [name for name, place in self.workspaces.items() if user in place.people]
        found = ((name, self.member(user, name)) for name in sorted(among))
        return {name: person.standing.roles for name, person in found if person is not None}

    def rules(self) -> Iterator[Rule]:
        for place in (self.shared, *self.workspaces.values()):
            yield from place.rules()

    def rule_count(self) -> int:
        return sum(place.rule_count for place in (self.shared, *self.workspaces.values()))
