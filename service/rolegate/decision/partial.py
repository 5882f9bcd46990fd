"""A policy that was read for a few callers, and refuses to answer about anyone else.

A change is judged by one, so that its cost does not grow with the workspace. Checks use one while a
change to someone else's rules is still being loaded.
"""

from collections.abc import Collection, Iterable, Set
from dataclasses import replace

from rolegate.decision.compiler import recompile, with_edit
from rolegate.decision.directory import Directory, Scope
from rolegate.decision.linking import link
from rolegate.decision.member import Member
from rolegate.decision.policy import Policy
from rolegate.decision.workspace import Workspace
from rolegate.model.callers import Caller
from rolegate.model.names import ANY
from rolegate.model.problems import RuleProblem
from rolegate.model.rules import Definition, Rule
from rolegate.model.selection import ROLE_LINES, Selection


class NotSelected(LookupError):
    """A bug in rolegate, which fails the call: its answer could have been wrong."""


class PartialPolicy:
    """Has the methods of `Policy` that name whom they ask about.

    The `policy` inside must be right for the catalog, the roles for "*", the subjects in
    `selection` and their stored groups. It may be incomplete or out of date for all else.
    """

    def __init__(self, policy: Policy, selection: Selection) -> None:
        self.catalog, self.revision = policy.catalog, policy.revision
        self.at, self.protected, self.shared = policy.at, policy.protected, policy.shared
        self.directory = policy.directory
        self._policy, self._selection = policy, selection

    def member_for(self, caller: Caller, workspace: str) -> Member | None:
        self._require(Selection.for_caller(caller, workspace))
        return self._policy.member_for(caller, workspace)

    def suspension(self, workspace: str, user: str) -> Scope | None:
        self._require(Selection({workspace: {user}}))
        return self._policy.suspension(workspace, user)

    def memberships(
        self, user: str, among: Iterable[str] | None, groups: Collection[str] = ()
    ) -> dict[str, tuple[str, ...]]:
        if among is None:
            raise NotSelected("not every workspace was read")
        for workspace in (among := list(among)):
            self._require(Selection.for_caller(Caller(user, groups=groups), workspace))
        return self._policy.memberships(user, among, groups)

    def workspace_for(self, workspace: str, *subjects: str) -> Workspace:
        self._require(Selection({workspace: {ROLE_LINES, *subjects}}))
        return self._policy.workspace(workspace)

    def definitions(self, workspace: str) -> list[Definition]:
        if workspace != ANY:
            self._require(Selection({workspace: {ROLE_LINES}}))
        return self._policy.definitions(workspace)

    def only(self, workspace: str) -> Policy:
        self._require(Selection({workspace: None}))
        return self._policy.only(workspace)

    def seen_from(self, workspace: str) -> "PartialPolicy":
        return PartialPolicy(self._policy.seen_from(workspace), self._selection)

    def knows(self, workspace: str, user: str = "") -> bool:
        return self._policy.knows(workspace, user)

    def all_problems(self) -> list[RuleProblem]:
        return self._policy.all_problems()

    def linked(self, directory: Directory) -> "PartialPolicy":
        """Adds a directory, whose groups must be among the subjects that were read."""
        return PartialPolicy(link(self._policy, directory), self._selection)

    def linked_as(self, rules: Policy, linked: Policy) -> "PartialPolicy | None":
        """`linked` is `rules` with a directory. It serves for this too, if those rules are ours."""
        own = self._policy
        if own.catalog is not rules.catalog or own.pool is not rules.pool:
            return None
        for name in self._selection:
            ours = own.workspaces.get(name)
            # An excerpt lacks a workspace too if the caller has only a directory's groups there.
            if ours is not rules.workspaces.get(name) or (not ours and name in linked.workspaces):
                return None
        return PartialPolicy(replace(linked, revision=self.revision), self._selection)

    def extended(
        self, selection: Selection, rules: Collection[Rule], directory: Directory
    ) -> "PartialPolicy":
        """Returns one that is right for `selection` too, given all that bears on it."""
        policy = recompile(self._policy, selection.union(Selection.of(rules)), rules, self.revision)
        policy = link(policy, self.directory.updated(selection, directory))
        return PartialPolicy(policy, self._selection.union(selection))

    def edited(self, added: Set[Rule], removed: Set[Rule]) -> "PartialPolicy":
        return PartialPolicy(with_edit(self._policy, added, removed), self._selection)

    def _require(self, selection: Selection) -> None:
        if not self._selection.covers(selection):
            raise NotSelected("the rules that this question needs were not read")


PolicyView = Policy | PartialPolicy  # for code that asks only about the callers it was given
