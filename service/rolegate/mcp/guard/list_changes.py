"""Tells each client when its own lists have changed, from one WatchPolicy stream."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Sequence

from rolegate.client import RolegateError, Unavailable
from rolegate.client.interface import PolicyClient
from rolegate.mcp._failures import logger
from rolegate.mcp.guard.lists import AllowedLists, Section, allowed_lists
from rolegate.mcp.guard.requesters import Requester
from rolegate.v1.policy_pb2 import WatchPolicyResponse

# A change for everyone has every listener ask again, and checks must not queue behind them all.
_REFRESHES_AT_ONCE = 16
_PAUSE = 2.0  # seconds; longer than WatchPolicy lags

Notify = Callable[[Section], Awaitable[None]]


class ListChangeNotifier:
    """The watch runs only while someone listens."""

    def __init__(self, client: PolicyClient) -> None:
        self._client = client
        self._listeners: set[Listener] = set()
        self._watch: asyncio.Task[None] | None = None
        self._slots = asyncio.Semaphore(_REFRESHES_AT_ONCE)

    def listen(self, requester: Requester, notify: Notify) -> "Listener":
        if self._watch is None or self._watch.done():
            self._slots = asyncio.Semaphore(_REFRESHES_AT_ONCE)  # it may be another event loop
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
        """The server's own list has changed."""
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
    """One session or listen stream. It has its own task, so a slow client delays no other."""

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
        # Held while a list is fetched, so that a change meanwhile is compared with that list.
        self._fetching = asyncio.Lock()
        self._task = _detached(self._run())

    def depends_on(self, workspaces: set[str]) -> bool:
        """Where the lists name the caller's workspaces, a group's new role may add any to them."""
        if self.requester.lists_every_workspace:
            return bool(workspaces)
        return self.requester.workspace in workspaces

    async def show(self, requester: Requester, sections: Sequence[Section]) -> AllowedLists:
        """What the caller may use now. They will be told when these sections differ from it."""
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
            return self._remember(
                await allowed_lists(self._client, self.requester), list(self._shown)
            )

    def _remember(self, allowed: AllowedLists, sections: Sequence[Section]) -> list[Section]:
        """Returns the sections that differ from what was last shown."""
        now = {section: allowed.fingerprint(section) for section in sections}
        changed = [section for section in sections if self._shown.get(section) != now[section]]
        self.user = allowed.user
        self._shown |= now
        if changed:
            # The watch samples the policy, so it misses an edit that is undone at once.
            self._wake_later()
        return changed


def _detached(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """A task that keeps nothing of the request that happened to start it."""
    return asyncio.create_task(work, context=contextvars.Context())
