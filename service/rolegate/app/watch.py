"""Works out whose tool lists may have changed, for WatchPolicy."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rolegate.decision.policy import Policy
from rolegate.decision.roles import Pairs
from rolegate.decision.workspace import Person, Workspace
from rolegate.v1.policy_pb2 import WatchPolicyResponse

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
        if _role_lines(was) != _role_lines(now):
            change.workspaces.add(name)
        before, after = (place.people if place else {} for place in (was, now))
        if before is not after:
            change.users.update(_members_unlike(before, after), _members_unlike(after, before))
    return change


def _role_lines(place: Workspace | None) -> tuple[Pairs, Pairs]:
    return (place.definitions.grants, place.definitions.links) if place else ((), ())


def _members_unlike(some: dict[str, Person], others: dict[str, Person]) -> Iterator[str]:
    for user, person in some.items():
        other = others.get(user)
        if other is not person and person.roles != (other.roles if other else ()):
            yield user


class ChangeFeed:
    def __init__(self) -> None:
        self.revision = ""
        self.watchers: set[Watcher] = set()

    def publish(self, change: AffectedLists) -> None:
        if change:
            for watcher in self.watchers.copy():
                watcher.pending.add(change)
                watcher.ready.set()

    @contextmanager
    def watch(self) -> Iterator["Watcher"]:
        """Any thread may start or end a watch. `Watcher.next` belongs to the event loop."""
        watcher = Watcher(self)
        self.watchers.add(watcher)
        try:
            yield watcher
        finally:
            self.watchers.discard(watcher)


class Watcher:
    def __init__(self, feed: ChangeFeed) -> None:
        self._feed = feed
        self.pending = AffectedLists(everyone=True)
        self.ready = asyncio.Event()
        self.ready.set()

    async def next(self) -> WatchPolicyResponse:
        await self.ready.wait()
        self.ready.clear()
        change, self.pending = self.pending, AffectedLists()
        return WatchPolicyResponse(
            revision=self._feed.revision,
            everyone=change.everyone,
            workspaces=sorted(change.workspaces),
            users=sorted(change.users),
        )
