"""Works out whose tool lists may have changed, for WatchPolicy."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from rolegate.decision.affected import AffectedLists
from rolegate.decision.policy import Policy
from rolegate.v1.policy_pb2 import WatchPolicyResponse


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
        for workspace in policy.workspaces.values():
            for line in workspace.timed_lines() if workspace.timed else ():
                if line.until and line.until > now:
                    coming.append(line.until)
                elif line.until and line.until > since:
                    if line.user in workspace.people:
                        change.users.add(line.user)
                    else:
                        change.workspaces.add(workspace.name)
        self._looked, self._policy, self._next = now, policy, min(coming, default=None)
        return change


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
