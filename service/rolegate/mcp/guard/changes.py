"""Tells each client when its own lists have changed, from one WatchPolicy stream."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Sequence

from rolegate.client import RolegateError, Unavailable
from rolegate.client.interface import PolicyClient
from rolegate.mcp._failures import logger
from rolegate.mcp.guard.actors import Actor
from rolegate.mcp.guard.lists import Section
from rolegate.mcp.guard.views import View, view_of
from rolegate.v1.policy_pb2 import WatchPolicyResponse

# A change for everyone has every listener ask again, and checks must not queue behind them all.
_REFRESHES_AT_ONCE = 16
_PAUSE = 2.0  # seconds; longer than WatchPolicy lags

Notify = Callable[[Section], Awaitable[None]]


class ListChanges:
    """The watch runs only while someone listens."""

    def __init__(self, client: PolicyClient) -> None:
        self._client = client
        self._listeners: set[Listener] = set()
        self._watch: asyncio.Task[None] | None = None
        self._turns = asyncio.Semaphore(_REFRESHES_AT_ONCE)

    def listen(self, actor: Actor, notify: Notify) -> "Listener":
        if self._watch is None or self._watch.done():
            self._turns = asyncio.Semaphore(_REFRESHES_AT_ONCE)  # it may be another event loop
            self._watch = _detached(self._follow())
        listener = Listener(self._client, actor, notify, self._turns)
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
                    self._spread(change)
                return  # the client was closed
            except RolegateError as error:
                logger.error("clients will not hear of policy changes: %s", error)
                await asyncio.sleep(30)

    def _spread(self, change: WatchPolicyResponse) -> None:
        workspaces, users = set(change.workspaces), set(change.users)
        for listener in self._listeners:
            unknown = listener.user is None
            named = listener.user in users or listener.depends_on(workspaces)
            if change.everyone or unknown or named:
                listener.stir()


class Listener:
    """One session or listen stream. It has its own task, so a slow client delays no other."""

    def __init__(
        self, client: PolicyClient, actor: Actor, notify: Notify, turns: asyncio.Semaphore
    ) -> None:
        self.actor = actor
        self.user: str | None = None
        self._client = client
        self._notify = notify
        self._turns = turns
        self._shown: dict[Section, int | None] = {}  # a fingerprint, or None if outdated
        self._stirred = asyncio.Event()
        self._later: asyncio.TimerHandle | None = None
        # Held while a list is fetched, so that a change meanwhile is compared with that list.
        self._fetching = asyncio.Lock()
        self._task = _detached(self._run())

    def depends_on(self, workspaces: set[str]) -> bool:
        """Where the lists name the caller's workspaces, a group's new role may add any to them."""
        if self.actor.lists_every_workspace:
            return bool(workspaces)
        return self.actor.workspace in workspaces

    async def show(self, actor: Actor, sections: Sequence[Section]) -> View:
        """What the caller may use now. They will be told when these sections differ from it."""
        async with self._fetching:
            self.actor = actor
            try:
                view = await view_of(self._client, actor)
            except Unavailable:
                # A client that got no list will not ask again unless it is told to.
                self._shown |= dict.fromkeys(sections)
                self._stir_later()
                raise
            self._note(view, sections)
            return view

    def stir(self) -> None:
        self._stirred.set()

    def announce(self, section: Section) -> None:
        if section in self._shown:
            self._shown[section] = None
            self.stir()

    def stop(self) -> None:
        self._task.cancel()
        if self._later:
            self._later.cancel()

    def _stir_later(self) -> None:
        if self._later:
            self._later.cancel()
        self._later = asyncio.get_running_loop().call_later(_PAUSE, self.stir)

    async def _run(self) -> None:
        while True:
            await self._stirred.wait()
            self._stirred.clear()
            try:
                for section in await self._changed():
                    await self._notify(section)
            except Unavailable:
                self._stir_later()
            except RolegateError as error:
                logger.debug("a list could not be refreshed: %s", error)

    async def _changed(self) -> list[Section]:
        async with self._turns, self._fetching:
            return self._note(await view_of(self._client, self.actor), list(self._shown))

    def _note(self, view: View, sections: Sequence[Section]) -> list[Section]:
        """Returns the sections that differ from what was last shown."""
        now = {section: view.fingerprint(section) for section in sections}
        changed = [section for section in sections if self._shown.get(section) != now[section]]
        self.user = view.user
        self._shown |= now
        if changed:
            # The watch samples the policy, so it misses an edit that is undone at once.
            self._stir_later()
        return changed


def _detached(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """A task that keeps nothing of the request that happened to start it."""
    return asyncio.create_task(work, context=contextvars.Context())
