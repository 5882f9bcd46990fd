"""A snapshot of the whole policy. A change compiles a new one, which is swapped in."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rolegate.decision.enforcers import Enforcers
from rolegate.decision.roles import RoleDefinitions, RoleDefinitionsPool, RoleSet
from rolegate.decision.workspace import Person, Workspace
from rolegate.model.catalog import Catalog
from rolegate.model.names import ANY
from rolegate.model.problems import RuleProblem
from rolegate.model.rules import Definition, Rule
from rolegate.model.selection import Selection


@dataclass(frozen=True, slots=True, eq=False)
class Policy:
    catalog: Catalog
    revision: str
    workspaces: Mapping[str, Workspace]
    problems: Mapping[str, Sequence[RuleProblem]]  # the rules that give nothing, by workspace
    enforcers: Enforcers
    pool: RoleDefinitionsPool

    @property
    def shared(self) -> RoleDefinitions:
        """The role definitions for "*"."""
        return self.pool.shared

    def member(self, user: str, workspace: str) -> Person | None:
        place = self.workspaces.get(workspace)
        person = place.people.get(user) if place is not None else None
        return person if person is not None and person.roles else None

    def role_set(self, user: str, workspace: str) -> RoleSet | None:
        """None if the user is no member."""
        place = self.workspaces.get(workspace)
        if place is None or (person := place.people.get(user)) is None or not person.roles:
            return None
        return place.definitions.role_set(person.roles)

    def memberships(
        self, user: str, among: Iterable[str] | None = None
    ) -> dict[str, tuple[str, ...]]:
        """Workspace → roles, sorted by workspace."""
        if among is None:
            among = [name for name, place in self.workspaces.items() if user in place.people]
        found = ((name, self.member(user, name)) for name in sorted(among))
        return {name: person.roles for name, person in found if person is not None}

    def definitions(self, workspace: str) -> list[Definition]:
        """The lines that define roles in one workspace alone, or with "*" in all."""
        if workspace == ANY:
            return self.shared.rules(ANY)
        place = self.workspaces.get(workspace)
        return place.definitions.rules(workspace) if place else []

    def rules_in(self, selection: Selection) -> Iterator[Rule]:
        for name, users in selection.items():
            if selection.has_role_lines(name):
                yield from self.definitions(name)
            if place := self.workspaces.get(name):
                yield from place.rules_of(place.people if users is None else users)

    def rule_count(self) -> int:
        shared = len(self.shared.grants) + len(self.shared.links)
        return shared + sum(place.rule_count for place in self.workspaces.values())

    def all_problems(self) -> list[RuleProblem]:
        return [problem for found in self.problems.values() for problem in found]
