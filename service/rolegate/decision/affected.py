"""Compares two policies, to find the people whose roles or permissions may differ."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rolegate.decision.holders import NO_HOLDER, Holder
from rolegate.decision.policy import Policy
from rolegate.decision.roles import Pairs
from rolegate.decision.workspace import Workspace

# Past this many names a change concerns "everyone", so a slow reader holds little memory.
MOST_NAMES = 1000


@dataclass(slots=True)
class AffectedLists:
    everyone: bool = False
    workspaces: set[str] = field(default_factory=set)
    users: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.everyone or self.workspaces or self.users)

    def add(self, other: "AffectedLists") -> None:
        self.workspaces |= other.workspaces
        self.users |= other.users
        if self.everyone or other.everyone or len(self.workspaces) + len(self.users) >= MOST_NAMES:
            self.everyone, self.workspaces, self.users = True, set(), set()


def between(old: Policy, new: Policy) -> AffectedLists:
    if old.catalog != new.catalog or not old.shared.same_as(new.shared):
        return AffectedLists(everyone=True)
    change = AffectedLists()
    for name in old.workspaces.keys() | new.workspaces.keys():
        was, now = old.workspaces.get(name), new.workspaces.get(name)
        if was is now:
            continue
        groups = (workspace.groups.by_name if workspace else {} for workspace in (was, now))
        # A front end may assert a group for anyone, so nobody knows whom its roles concern.
        if _role_lines(was) != _role_lines(now) or any(_unlike(*groups)):
            change.workspaces.add(name)
        change.users.update(
            _unlike(*(workspace.people if workspace else {} for workspace in (was, now)))
        )
    return change


def _role_lines(workspace: Workspace | None) -> tuple[Pairs, Pairs]:
    return (workspace.definitions.grants, workspace.definitions.links) if workspace else ((), ())


def _unlike(before: dict[str, Holder], after: dict[str, Holder]) -> Iterator[str]:
    """Those whose roles or groups differ."""
    for some, others in ((before, after), (after, before)) if before is not after else ():
        for name, holder in some.items():
            other = others.get(name, NO_HOLDER)
            if other is not holder and (holder.roles, holder.links) != (other.roles, other.links):
                yield name
