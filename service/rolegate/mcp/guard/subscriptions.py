"""Notifies each client when its own lists change, from a single WatchPolicy stream.

A client hears on its session or on its `subscriptions/listen` stream. Updates of a resource reach
it only while it may read that resource.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import anyio
from mcp.server import OutgoingMiddleware
from mcp.server.connection import Connection
from mcp.server.context import CallNext, HandlerResult
from mcp.shared import subscriptions as events
from mcp.types import SubscriptionsListenRequestParams

from rolegate.client import RolegateError, Unavailable
from rolegate.client.interface import PolicyClient
from rolegate.common.semaphores import Semaphores
from rolegate.mcp._failures import Failure, logger
from rolegate.mcp._time_shares import detached, wait_for_turn
from rolegate.mcp.guard.call import CallChecker, Target
from rolegate.mcp.guard.lists import AllowedLists, Section, allowed_lists, readable
from rolegate.mcp.guard.protocol import Context
from rolegate.mcp.guard.requesters import Requester
from rolegate.v1.policy_pb2 import WatchPolicyResponse

# A policy-wide change makes every listener refresh, and checks must not queue behind them all.
_REFRESHES_AT_ONCE = 16
MOST_STREAMS = 100  # of `subscriptions/listen` for one person, whose oldest then ends
_PAUSE = 2.0  # seconds; longer than WatchPolicy lags

Notify = Callable[[Section], Awaitable[None]]
EVENTS: dict[Section, events.ServerEvent] = {
    "tools": events.ToolsListChanged(),
    "prompts": events.PromptsListChanged(),
    "resources": events.ResourcesListChanged(),
}
_LISTENER = "rolegate.listener"


class ListChangeNotifier:
    """Wakes the listeners that a policy change affects. It watches only while there are some."""

    def __init__(self, client: PolicyClient) -> None:
        self._client = client
        self._listeners: set[Listener] = set()
        self._streams: dict[str, list[anyio.CancelScope]] = {}  # by user, with the oldest first
        self._watch: asyncio.Task[None] | None = None
        self._slots = asyncio.Semaphore(_REFRESHES_AT_ONCE)
        self._own_slots = Semaphores()  # or others would wait for all of one person's listeners

    def listener_of(self, session: Connection, requester: Requester) -> "Listener":
        """Returns the session's listener, creating one that lasts as long as the session."""

        async def notify(section: Section) -> None:
            await session.notify(f"notifications/{section}/list_changed", None)

        if _LISTENER not in session.state:
            session.state[_LISTENER] = self._add(requester, notify)
            session.exit_stack.callback(self._drop, session.state[_LISTENER])
        return cast(Listener, session.state[_LISTENER])

    def follow_token(self, session: Connection, requester: Requester) -> None:
        """Refreshes a session's lists if a new token has changed its caller's groups or scopes."""
        listener: Listener | None = session.state.get(_LISTENER)
        if listener and listener.requester.caller != requester.caller:
            listener.requester = replace(listener.requester, caller=requester.caller)
            listener.wake()

    async def serve_listen(
        self, ctx: Context, call_next: CallNext, requester: Requester
    ) -> HandlerResult:
        """Serves `subscriptions/listen`, adding this caller's list changes to the stream.

        They cannot go on the SDK's notification bus, which broadcasts to every listener.
        """
        params = dict(ctx.params or {})
        request = SubscriptionsListenRequestParams.model_validate(params, by_name=False)
        wanted = request.notifications
        acknowledged, meta = asyncio.Event(), {events.SUBSCRIPTION_ID_META_KEY: ctx.request_id}

        async def notify(section: Section) -> None:
            await acknowledged.wait()  # the acknowledgement must be the first message
            event = events.event_to_notification(EVENTS[section], meta)
            await ctx.session.send_notification(event, related_request_id=ctx.request_id)

        listener = self._add(requester, notify)
        try:
            sections = [section for section in EVENTS if getattr(wanted, f"{section}_list_changed")]
            allowed = await listener.show(requester, sections)
            if uris := wanted.resource_subscriptions:
                kept = await readable(self._client, allowed.requester, allowed.listed, uris)
                narrowed = {"resourceSubscriptions": [uri for uri in uris if uri in kept]}
                params["notifications"] = params["notifications"] | narrowed
            serve = filtering_updates(self._client, allowed.requester, call_next, acknowledged)
            with self._share_of_streams(allowed.user):
                return await serve(replace(ctx, params=params))
            return {"resultType": "complete", "_meta": meta}
        finally:
            self._drop(listener)

    @contextmanager
    def _share_of_streams(self, user: str) -> Iterator[None]:
        """Ends the block early, if the same person opens too many streams after it."""
        streams = self._streams.setdefault(user, [])
        with anyio.CancelScope() as stream:
            streams.append(stream)
            for oldest in streams[:-MOST_STREAMS]:
                oldest.cancel()
            try:
                yield
            finally:
                streams.remove(stream)
                if not streams:
                    del self._streams[user]

    def announce(self, section: Section, user: str | None = None, workspace: str = "") -> None:
        """Tells every listener, or one user's in a workspace, that a server's list has changed."""
        for listener in self._listeners:
            is_theirs = listener.user == user and listener.requester.workspace == workspace
            if section in listener.shown and (user is None or is_theirs):
                listener.shown[section] = None
                listener.wake()

    def _add(self, requester: Requester, notify: Notify) -> "Listener":
        if self._watch is None or self._watch.done():
            # A semaphore is tied to its event loop, which may be a new one.
            self._slots = asyncio.Semaphore(_REFRESHES_AT_ONCE)
            self._watch = asyncio.create_task(self._follow(), context=contextvars.Context())
        listener = Listener(self._client, requester, notify, self._slots, self._own_slots)
        self._listeners.add(listener)
        return listener

    def _drop(self, listener: "Listener") -> None:
        listener.stop()
        self._listeners.discard(listener)
        if not self._listeners and self._watch is not None:
            self._watch.cancel()
            self._watch = None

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
            requester, user = listener.requester, listener.user
            anywhere = requester.lists_every_workspace and workspaces
            there = anywhere or requester.workspace in workspaces
            if change.everyone or there or user is None or user in users:
                listener.wake()


class Listener:
    """Notifies one session or listen stream, in its own task so that it delays no other."""

    def __init__(
        self,
        client: PolicyClient,
        requester: Requester,
        notify: Notify,
        slots: asyncio.Semaphore,
        own_slots: Semaphores,
    ) -> None:
        self.requester = requester
        self.user: str | None = None  # known once a list has been fetched
        self._client = client
        self._notify = notify
        self._slots, self._own_slots = slots, own_slots
        self.shown: dict[Section, int | None] = {}  # a fingerprint, or None if outdated
        self._wakeup = asyncio.Event()
        self._later: asyncio.TimerHandle | None = None
        # Held while a list is fetched, so that a concurrent change is compared with the new list.
        self._fetching = asyncio.Lock()
        self._task = detached(self._run())

    async def show(self, requester: Requester, sections: Sequence[Section]) -> AllowedLists:
        """Returns what the caller may use, and notifies them later if these sections change."""
        async with self._fetching:
            self.requester = requester
            try:
                allowed = await allowed_lists(self._client, requester)
            except Unavailable:
                # A client that got no list will not ask again unless it is told to.
                self.shown |= dict.fromkeys(sections)
                self._wake_later()
                raise
            self._remember(allowed, sections)
            return allowed

    def wake(self) -> None:
        self._wakeup.set()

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
                async with self._own_slots.of(self.user or self):
                    await wait_for_turn()
                    async with self._slots, self._fetching:
                        allowed = await allowed_lists(self._client, self.requester)
                        changed = self._remember(allowed, list(self.shown))
                for section in changed:
                    await self._notify(section)
            except Unavailable:
                self._wake_later()
            except RolegateError as error:
                logger.debug("a list could not be refreshed: %s", error)

    def _remember(self, allowed: AllowedLists, sections: Sequence[Section]) -> list[Section]:
        """Stores the sections' fingerprints, and returns the sections that have changed."""
        now = {section: allowed.fingerprint(section) for section in sections}
        changed = [section for section in sections if self.shown.get(section) != now[section]]
        self.user = allowed.user
        self.shown |= now
        if changed:
            # Look again soon: the watch samples the policy, so it can miss a quick undo.
            self._wake_later()
        return changed


def filtering_updates(
    client: PolicyClient, requester: Requester, serve: CallNext, sent: asyncio.Event | None = None
) -> CallNext:
    """Wraps `serve`, to drop a resource's updates once the caller may not read it."""

    async def filter_updates(message: Any, send: Any) -> HandlerResult:
        if message.method == "notifications/resources/updated":
            target = Target("resource", message.params["uri"])
            try:
                await CallChecker(client, requester.refreshed(), probe=True).check(target)
            except Failure:
                return None
        result: HandlerResult = await send(message)
        if sent is not None:
            sent.set()
        return result

    return lambda ctx: OutgoingMiddleware(filter_updates)(ctx, serve)
