"""Works out whose tool lists may have changed, for WatchPolicy."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime

from rolegate.decision.holders import NO_HOLDER, Holder
from rolegate.decision.policy import Policy
from rolegate.decision.roles import Pairs
from rolegate.decision.workspace import Workspace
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
        groups = (place.groups.by_name if place else {} for place in (was, now))
        # A front end may assert a group for anyone, so a group's roles may concern anyone.
        if _role_lines(was) != _role_lines(now) or any(_unlike(*groups)):
            change.workspaces.add(name)
        change.users.update(_unlike(*(place.people if place else {} for place in (was, now))))
    return change


class Expiries:
    """Notices roles that end. That changes tool lists, although the policy stays the same."""

    def __init__(self) -> None:
        self._looked = datetime.now(UTC)
        self._policy: Policy | None = None
        self._next: datetime | None = None

    def due(self, policy: Policy) -> bool:
        """Returns whether `ended` could find anything."""
        return policy is not self._policy or bool(self._next and self._next <= datetime.now(UTC))

    def ended(self, policy: Policy) -> AffectedLists:
        """Returns whose roles or groups have ended since the last call."""
        since, now = self._looked, datetime.now(UTC)
        change, coming = AffectedLists(), []
        for place in policy.workspaces.values():
            for line in place.timed_lines() if place.timed else ():
                if line.until and line.until > now:
                    coming.append(line.until)
                elif line.until and line.until > since:
                    if line.user in place.people:
                        change.users.add(line.user)
                    else:
                        change.workspaces.add(place.name)
        self._looked, self._policy, self._next = now, policy, min(coming, default=None)
        return change


def _role_lines(place: Workspace | None) -> tuple[Pairs, Pairs]:
    return (place.definitions.grants, place.definitions.links) if place else ((), ())


def _unlike(before: dict[str, Holder], after: dict[str, Holder]) -> Iterator[str]:
    """Yields the names of those whose roles or groups differ."""
    for some, others in ((before, after), (after, before)) if before is not after else ():
        for name, holder in some.items():
            other = others.get(name, NO_HOLDER)
            if other is not holder and (holder.roles, holder.links) != (other.roles, other.links):
                yield name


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
