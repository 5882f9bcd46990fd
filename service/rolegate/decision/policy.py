"""A snapshot of the whole policy. A change compiles a new one, which is swapped in."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from rolegate.common.protected import NOTHING, Protected
from rolegate.decision.enforcers import Enforcers
from rolegate.decision.member import Member
from rolegate.decision.roles import RoleDefinitions, RoleDefinitionsPool
from rolegate.decision.workspace import Workspace
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, GROUP_PREFIX, has_prefix, quoted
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
    at: datetime | None = None  # the instant by which `g2` lines are judged, if not the present
    protected: Protected = NOTHING  # rolegate's own files, which whoever read the rules knows

    @property
    def shared(self) -> RoleDefinitions:
        """The role definitions for "*"."""
        return self.pool.shared

    def place(self, workspace: str) -> Workspace:
        """An empty one, if no rule names it."""
        return self.workspaces.get(workspace) or Workspace(workspace, self.pool.of(()), {})

    def member(self, user: str, workspace: str, groups: Collection[str] = ()) -> Member | None:
        """None if the user has no role there. `groups` are those that a front end asserts."""
        if (place := self.workspaces.get(workspace)) is None:
            return None
        member = Member(place, user, groups, self.at)
        return member if member.roles else None

    def member_for(self, caller: Caller, workspace: str) -> Member | None:
        """Raises Malformed for a user whose id is a group's."""
        if self.catalog.groups and has_prefix(caller.user, GROUP_PREFIX):
            raise Malformed(f'user {quoted(caller.user)} may not start with "{GROUP_PREFIX}"')
        return self.member(caller.user, workspace, caller.groups)

    def memberships(
        self, user: str, among: Iterable[str] | None = None, groups: Collection[str] = ()
    ) -> dict[str, tuple[str, ...]]:
        """Workspace → roles, sorted by workspace."""
        if among is None:
            among = [
                name
                for name, place in self.workspaces.items()
                if user in place.people or (groups and place.groups.by_name)
            ]
        found = ((name, self.member(user, name, groups)) for name in among)
        return dict(sorted((name, member.roles) for name, member in found if member))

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
                yield from place.rules_of(place.subjects() if users is None else users)

    def everything(self) -> Selection:
        return Selection(dict.fromkeys([ANY, *self.workspaces, *self.problems]))

    def rule_count(self) -> int:
        shared = len(self.shared.grants) + len(self.shared.links)
        return shared + sum(place.rule_count for place in self.workspaces.values())

    def all_problems(self) -> list[RuleProblem]:
        return [problem for found in self.problems.values() for problem in found]
