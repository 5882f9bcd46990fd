"""Finds what a workspace's admins can give now, and none of them could give after an edit.

An admin gives only what they hold with no end, so only the operator could then give it back.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Set
from datetime import UTC, datetime
from functools import cache

from rolegate.decision.holders import NO_HOLDER, Holder
from rolegate.decision.policy import Policy
from rolegate.decision.rights import FOREVER, Right, Rights, RoleObjects, WorkspaceRights
from rolegate.decision.roster import RoleEnds, role_ends
from rolegate.decision.workspace import Workspace
from rolegate.model.callers import Caller
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import Task
from rolegate.model.names import GROUP_PREFIX
from rolegate.model.objects import ADDRESS
from rolegate.model.people import DirectoryLink
from rolegate.model.rules import GroupMembership, Membership, Rule, has_ended

_TASKS: tuple[Task, ...] = "members", "roles"


def last_rights(
    policy: Policy, before: Workspace, after: Workspace, edited: Set[str], caller: Caller | None
) -> set[Right]:
    """Returns the rights that nobody could give any more, at once or when their roles have ended.

    `edited` are the users and groups whose lines differ. Of the others, it reads only the admins.
    """
    now = policy.at or datetime.now(UTC)
    was, will = (_Admins(policy, workspace, now, caller) for workspace in (before, after))
    roster = before.roster
    admins = set[str]().union(*(roster.by_role.get(role, ()) for role in was.roles | will.roles))
    touched = set(edited)
    for group in edited - before.people.keys():
        touched.update(roster.by_group.get(group.removeprefix(GROUP_PREFIX), ()))
    if caller and caller.groups:  # the roster knows nothing of asserted groups
        admins.add(caller.user)
        touched.add(caller.user)
    losers = admins & touched
    for role in () if before.definitions.same_as(after.definitions) else before.roles():
        if was.given_by(role) != will.given_by(role):
            losers |= admins.intersection(roster.by_role.get(role, ()))

    lost: set[Right] = set()
    for until in (now, FOREVER):
        rights = was.givable(losers, until).ends.keys() - lost
        # Most edits leave the losers all that they could give. The last are any new admins.
        for people in (losers, admins - losers, touched - admins):
            rights = rights and will.cannot_give(rights, people, until)
        lost |= rights
    return lost


class _Admins:
    """Pools what several admins can give. `AdminRights` would take too long for each of them."""

    def __init__(
        self, policy: Policy, workspace: Workspace, now: datetime, caller: Caller | None
    ) -> None:
        self._directory, self._caller = policy.directory, caller
        self._state = state = WorkspaceRights(policy.catalog, workspace, now)
        needs = policy.catalog.admin.permissions
        self._roles_for = {
            task: {r for r in workspace.roles() if needs.get(task) in state.permissions((r,))}
            for task in _TASKS
        }
        self.roles = set[str]().union(*self._roles_for.values())
        self._tasks = cache(self._tasks_of)  # many people have the same roles
        self._pool = cache(self._pool_of)  # most admins stay so for good

    def given_by(self, role: str) -> tuple[tuple[str, ...], RoleObjects]:
        return self._state.permissions((role,)), self._state.objects(role)

    def givable(self, people: Iterable[str], until: datetime, user: str = "") -> Rights:
        """Returns what those of the people who stay admins `until` then hold with no end."""
        here = self._state.workspace
        admins = frozenset(
            (person, "members" in tasks)
            for person in cancellable(people)
            if (tasks := self._tasks(role_ends(self._holder(person), here.groups), until))
            if not self._directory.suspension(here.name, person)
        )
        return self._pool(admins, user)

    def cannot_give(
        self, rights: Set[Right], people: Collection[str], until: datetime
    ) -> set[Right]:
        pooled = self.givable(people, until)
        left = {right for right in cancellable(rights) if not pooled.until(right)}
        # "/home/{user}/**" lets kim give "/home/kim/a" too, which the pool cannot know.
        patterns = "\n".join(right.name for right in left if right.kind not in ("", ADDRESS))
        for user in (user for user in cancellable(people) if user in patterns):
            own = self.givable([user], until, user)
            left -= {right for right in left if user in right.name and own.until(right)}
        return left

    def _pool_of(self, admins: Iterable[tuple[str, bool]], user: str) -> Rights:
        """Each admin comes with whether they may grant addresses, which no role can have."""
        state, lines = self._state, defaultdict[bool, set[Rule]](set)
        for person, with_addresses in cancellable(admins):
            lines[with_addresses].update(_lasting(self._holder(person), state.workspace.name))
        rights = Rights(state.catalog, state.now, user)
        for with_addresses, some in lines.items():
            for right, end in state.rights(some).ends.items():
                if end == FOREVER and (with_addresses or right.kind != ADDRESS):
                    rights.add(right, end)
        return rights

    def _tasks_of(self, ends: RoleEnds, until: datetime) -> list[Task]:
        if all(end for _, end in ends):  # their grants end with their membership
            return []
        held = {role for role, end in ends if end is None or end > until}
        return [task for task, roles in self._roles_for.items() if not roles.isdisjoint(held)]

    def _holder(self, user: str) -> Holder:
        """Adds the groups that their sign-in asserts, which have no end while they are an admin."""
        here, now = self._state.workspace, self._state.now
        own = here.people.get(user, NO_HOLDER)
        groups = [
            link.group
            for link in own.links
            if isinstance(link, DirectoryLink) and not has_ended(link, now)
            if link.source == "sign_in"
        ]
        if self._caller and self._caller.user == user:
            groups += self._caller.groups
        if not groups:
            return own
        asserted = self._directory.assertable(here.name, groups)
        links = (GroupMembership(user, group, here.name) for group in asserted)
        return Holder(own.roles, (*own.links, *links), own.granted)


def _lasting(holder: Holder, workspace: str) -> Iterator[Rule]:
    """Yields the lines that have no end, without their user so that equal ones count once."""
    yield from (Membership("", role, workspace) for role in holder.roles)
    for link in holder.links:
        if isinstance(link, GroupMembership) and link.until is None:
            yield GroupMembership("", link.group, workspace)
    yield from holder.grants("", workspace)
