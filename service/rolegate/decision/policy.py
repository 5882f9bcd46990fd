"""A snapshot of the whole policy. A change compiles a new one, which is swapped in."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from rolegate.common.protected import NOTHING, Protected
from rolegate.decision.directory import NO_DIRECTORY, Directory, Scope
from rolegate.decision.enforcers import Enforcers
from rolegate.decision.member import Member
from rolegate.decision.roles import RoleDefinitions, RoleDefinitionsPool
from rolegate.decision.workspace import Workspace
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, GROUP_PREFIX, has_prefix, quoted
from rolegate.model.problems import RuleProblem
from rolegate.model.rules import Definition, Rule, has_ended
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
    protected: Protected = NOTHING  # rolegate's own files, which no grant opens
    directory: Directory = NO_DIRECTORY  # see linking.py

    @property
    def shared(self) -> RoleDefinitions:
        """The role definitions for "*"."""
        return self.pool.shared

    def workspace(self, workspace: str) -> Workspace:
        """Returns a workspace's rules, which are empty if no rule names it."""
        return self.workspaces.get(workspace) or Workspace(workspace, self.pool.of(()), {})

    def workspace_for(self, workspace: str, *subjects: str) -> Workspace:
        """Returns `workspace`, for code that will ask only about its roles and these subjects."""
        return self.workspace(workspace)

    def only(self, workspace: str) -> "Policy":
        """Returns a policy without the other workspaces."""
        index, problems = self.workspaces.get(workspace), self.problems.get(workspace)
        return replace(
            self,
            workspaces={workspace: index} if index else {},
            problems={workspace: problems} if problems else {},
        )

    def seen_from(self, workspace: str) -> "Policy":
        """Returns the policy as a workspace's admins may see it. It must never judge a real call.

        It hides a suspension everywhere unless the person has a role or a group in the workspace.
        A grant is not enough, since an admin can give one to any user id.
        """
        index, now = self.workspace(workspace), self.at or datetime.now(UTC)

        def is_stranger(user: str) -> bool:
            lines = index.holder(user).holdings(user, workspace)
            return all(has_ended(line, now) for line in lines)

        return replace(self, directory=replace(self.directory, hides=is_stranger))

    def knows(self, workspace: str, user: str = "") -> bool:
        """Returns whether the rules at hand name the workspace and, if given, the user there."""
        index = self.workspaces.get(workspace)
        return index is not None and (not user or user in index.people)

    def member(self, user: str, workspace: str, groups: Collection[str] = ()) -> Member | None:
        """Returns None if the user has no role there. `groups` are asserted by a front end."""
        if (index := self.workspaces.get(workspace)) is None:
            return None
        member = Member(
            index, user, groups and self.directory.assertable(workspace, groups), self.at
        )
        return member if member.roles else None

    def member_for(self, caller: Caller, workspace: str) -> Member | None:
        """Returns `member` for a caller. Raises Malformed if their id starts with "group:"."""
        if self.catalog.groups and has_prefix(caller.user, GROUP_PREFIX):
            raise Malformed(f'user {quoted(caller.user)} may not start with "{GROUP_PREFIX}"')
        return self.member(caller.user, workspace, caller.groups)

    def suspension(self, workspace: str, user: str) -> Scope | None:
        return self.directory.suspension(workspace, user)

    def memberships(
        self, user: str, among: Iterable[str] | None = None, groups: Collection[str] = ()
    ) -> dict[str, tuple[str, ...]]:
        """Returns the user's roles in each workspace, or in each of `among`, sorted by name."""
        if among is None:
            among = [
                name
                for name, workspace in self.workspaces.items()
                if user in workspace.people
                or (groups and not workspace.groups.by_name.keys().isdisjoint(groups))
            ]
        found = ((name, self.member(user, name, groups)) for name in among)
        return dict(sorted((name, member.roles) for name, member in found if member))

    def definitions(self, workspace: str) -> list[Definition]:
        """Returns the lines that define one workspace's own roles or, for "*", the shared ones."""
        lines = self.shared if workspace == ANY else self.workspace(workspace).definitions
        return lines.rules(workspace)

    def rules_in(self, selection: Selection) -> Iterator[Rule]:
        for name, users in selection.items():
            if selection.has_role_lines(name):
                yield from self.definitions(name)
            if workspace := self.workspaces.get(name):
                yield from workspace.rules_of(workspace.subjects() if users is None else users)

    def everything(self) -> Selection:
        return Selection(dict.fromkeys([ANY, *self.workspaces, *self.problems]))

    def rule_count(self) -> int:
        return self.shared.line_count + sum(one.rule_count for one in self.workspaces.values())

    def all_problems(self) -> list[RuleProblem]:
        return [problem for found in self.problems.values() for problem in found]
