"""Forwards resource updates, and a private upstream's list changes, to subscribed clients."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

from mcp import MCPError, types
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY, event_matches, event_to_notification

from rolegate.mcp.guard.lists import Section
from rolegate.mcp.guard.protocol import Context, Json
from rolegate.mcp.guard.subscriptions import EVENTS
from rolegate.mcp.proxy.downstream import Downstream
from rolegate.mcp.proxy.pool import Pool
from rolegate.mcp.proxy.upstream.updates import ResourceSubscriptions, Subscriber

_MOST_STREAMS = 1024
_STATE = "rolegate.subscriptions"


class ListenStreams:
    """Serves `subscriptions/listen`. The guard filters each stream and adds policy changes."""

    def __init__(self) -> None:
        self._open: dict[Subscriber, Downstream] = {}

    def announce(self, concerns: Callable[[Downstream], bool], section: Section) -> None:
        for subscriber, downstream in self._open.items():
            if concerns(downstream):
                subscriber.tell(EVENTS[section])

    def end(self) -> None:
        """Ends all streams at shutdown. They would otherwise stay open for ever."""
        for subscriber in self._open:
            subscriber.end()

    async def serve(
        self, pool: Pool, ctx: Context, downstream: Downstream, wanted: types.SubscriptionFilter
    ) -> Json:
        if len(self._open) >= _MOST_STREAMS:
            raise MCPError(types.INTERNAL_ERROR, "Subscription limit reached")
        subscriber, meta = Subscriber(), {SUBSCRIPTION_ID_META_KEY: ctx.request_id}
        async with AsyncExitStack() as stack:
            self._open[subscriber] = downstream
            stack.callback(self._open.pop, subscriber)
            if uris := wanted.resource_subscriptions:
                updates = (await stack.enter_async_context(pool.lease(downstream))).updates
                stack.callback(updates.remove, subscriber, uris)
                for uri in uris:
                    with suppress(MCPError):  # the acknowledgement says which were accepted
                        await updates.add(subscriber, uri)
            accepted = [uri for uri in uris or () if uri in subscriber.uris] or None
            wanted = wanted.model_copy(update={"resource_subscriptions": accepted})
            params = types.SubscriptionsAcknowledgedNotificationParams(
                notifications=wanted, _meta=meta
            )
            send = ctx.session.send_notification
            await send(types.SubscriptionsAcknowledgedNotification(params=params), ctx.request_id)
            async for event in subscriber.events():
                if event_matches(wanted, frozenset(accepted or ()), event):
                    await send(event_to_notification(event, meta), ctx.request_id)
        return {"resultType": "complete", "_meta": meta}


class SessionSubscriptions:
    """Holds one session's `resources/subscribe` subscriptions, until the session ends."""

    def __init__(self) -> None:
        self._subscriber = Subscriber()
        self._updates: ResourceSubscriptions | None = None
        self._ctx: Context
        self._task = asyncio.create_task(self._relay())

    @classmethod
    def of(cls, downstream: Downstream) -> "SessionSubscriptions":
        if (session := downstream.session) is None:
            raise MCPError(types.INVALID_REQUEST, "A subscription needs a session")
        if _STATE not in session.state:
            session.state[_STATE] = cls()
            session.exit_stack.callback(session.state[_STATE]._end)
        found: SessionSubscriptions = session.state[_STATE]
        return found

    async def add(self, ctx: Context, updates: ResourceSubscriptions, uri: str) -> None:
        # The guard checks each update that is sent through a subscribing request's context.
        self._ctx, self._updates = ctx, updates
        await updates.add(self._subscriber, uri)

    def remove(self, *uris: str) -> None:
        if self._updates is not None:
            self._updates.remove(self._subscriber, uris)

    def _end(self) -> None:
        self._task.cancel()
        self.remove(*self._subscriber.uris)

    async def _relay(self) -> None:
        async for event in self._subscriber.events():
            await self._ctx.session.send_notification(event_to_notification(event, {}))
