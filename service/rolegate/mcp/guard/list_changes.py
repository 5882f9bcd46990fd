"""Notifies each client when its own lists change, from a single WatchPolicy stream."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Sequence

from rolegate.client import RolegateError, Unavailable
from rolegate.client.interface import PolicyClient
from rolegate.mcp._failures import logger
from rolegate.mcp.guard.lists import AllowedLists, Section, allowed_lists
from rolegate.mcp.guard.requesters import Requester
from rolegate.v1.policy_pb2 import WatchPolicyResponse

# A policy-wide change makes every listener refresh, and checks must not queue behind them all.
_REFRESHES_AT_ONCE = 16
_PAUSE = 2.0  # seconds; longer than WatchPolicy lags

Notify = Callable[[Section], Awaitable[None]]


class ListChangeNotifier:
    """Wakes the listeners that a policy change affects. It watches only while there are some."""

    def __init__(self, client: PolicyClient) -> None:
        self._client = client
        self._listeners: set[Listener] = set()
        self._watch: asyncio.Task[None] | None = None
        self._slots = asyncio.Semaphore(_REFRESHES_AT_ONCE)

    def listen(self, requester: Requester, notify: Notify) -> "Listener":
        if self._watch is None or self._watch.done():
            # A semaphore is tied to its event loop, which may be a new one.
            self._slots = asyncio.Semaphore(_REFRESHES_AT_ONCE)
            self._watch = _detached(self._follow())
        listener = Listener(self._client, requester, notify, self._slots)
        self._listeners.add(listener)
        return listener

    def drop(self, listener: "Listener") -> None:
        listener.stop()
        self._listeners.discard(listener)
        if not self._listeners and self._watch is not None:
            self._watch.cancel()
            self._watch = None

    def announce(self, section: Section) -> None:
        """Tells every listener that the server's own list has changed."""
        for listener in self._listeners:
            listener.announce(section)

    async def _follow(self) -> None:
        while True:
            try:
                async for change in self._client.watch():
                    self._wake_affected(change)
                return  # the client was closed
            except RolegateError as error:
                logger.error("clients will not hear of policy changes: %s", error)
                await asyncio.sleep(30)

    def _wake_affected(self, change: WatchPolicyResponse) -> None:
        workspaces, users = set(change.workspaces), set(change.users)
        for listener in self._listeners:
            unknown = listener.user is None
            named = listener.user in users or listener.depends_on(workspaces)
            if change.everyone or unknown or named:
                listener.wake()


class Listener:
    """Notifies one session or listen stream, in its own task so that it delays no other."""

    def __init__(
        self, client: PolicyClient, requester: Requester, notify: Notify, slots: asyncio.Semaphore
    ) -> None:
        self.requester = requester
        self.user: str | None = None
        self._client = client
        self._notify = notify
        self._slots = slots
        self._shown: dict[Section, int | None] = {}  # a fingerprint, or None if outdated
        self._wakeup = asyncio.Event()
        self._later: asyncio.TimerHandle | None = None
        # Held while a list is fetched, so that a concurrent change is compared with the new list.
        self._fetching = asyncio.Lock()
        self._task = _detached(self._run())

    def depends_on(self, workspaces: set[str]) -> bool:
        """Returns whether a change in these workspaces could affect this listener's lists."""
        if self.requester.lists_every_workspace:
            return bool(workspaces)
        return self.requester.workspace in workspaces

    async def show(self, requester: Requester, sections: Sequence[Section]) -> AllowedLists:
        """Returns what the caller may use, and notifies them later if these sections change."""
        async with self._fetching:
            self.requester = requester
            try:
                allowed = await allowed_lists(self._client, requester)
            except Unavailable:
                # A client that got no list will not ask again unless it is told to.
                self._shown |= dict.fromkeys(sections)
                self._wake_later()
                raise
            self._remember(allowed, sections)
            return allowed

    def wake(self) -> None:
        self._wakeup.set()

    def announce(self, section: Section) -> None:
        if section in self._shown:
            self._shown[section] = None
            self.wake()

    def stop(self) -> None:
        self._task.cancel()
        if self._later:
            self._later.cancel()

    def _wake_later(self) -> None:
        if self._later:
            self._later.cancel()
        self._later = asyncio.get_running_loop().call_later(_PAUSE, self.wake)

    async def _run(self) -> None:
        while True:
            await self._wakeup.wait()
            self._wakeup.clear()
            try:
                for section in await self._changed():
                    await self._notify(section)
            except Unavailable:
                self._wake_later()
            except RolegateError as error:
                logger.debug("a list could not be refreshed: %s", error)

    async def _changed(self) -> list[Section]:
        async with self._slots, self._fetching:
            allowed = await allowed_lists(self._client, self.requester)
            return self._remember(allowed, list(self._shown))

    def _remember(self, allowed: AllowedLists, sections: Sequence[Section]) -> list[Section]:
        """Stores the sections' fingerprints, and returns the sections that have changed."""
        now = {section: allowed.fingerprint(section) for section in sections}
        changed = [section for section in sections if self._shown.get(section) != now[section]]
        self.user = allowed.user
        self._shown |= now
        if changed:
            # Look again soon: the watch samples the policy, so it can miss a quick undo.
            self._wake_later()
        return changed


def _detached(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """Starts a task that does not inherit the current request's context variables."""
    return asyncio.create_task(work, context=contextvars.Context())
