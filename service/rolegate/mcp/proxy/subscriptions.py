"""Forwards resource updates to subscribed clients. Here, a URI has its catalog prefix."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from mcp import MCPError, types
from mcp.shared import subscriptions as sdk
from mcp.types import SubscriptionFilter

from rolegate.client import RolegateError
from rolegate.mcp._time_shares import detached, wait_for_turn
from rolegate.mcp.guard.protocol import Context, Json, session_of
from rolegate.mcp.proxy.upstream.connection import Connection, Request
from rolegate.mcp.proxy.upstream.reconnect import Upstream
from rolegate.mcp.proxy.upstream.settings import UpstreamError

_MOST_URIS = 200  # per subscriber
_PAUSE = 1  # second
_STATE = "rolegate.subscriptions"


class Subscriber:
    """One session or listen stream. Duplicate events that it has not yet read are merged."""

    def __init__(self) -> None:
        self.uris: dict[str, ResourceUpdates] = {}  # each with the upstream that serves it
        self._events: dict[sdk.ServerEvent, None] = {}
        self._wakeup = asyncio.Event()
        self._ended = False

    def tell(self, event: sdk.ServerEvent) -> None:
        self._events[event] = None
        self._wakeup.set()

    def unsubscribe(self, *uris: str) -> None:
        for uri in self.uris.keys() & uris:
            self.uris.pop(uri).remove(self, uri)

    def lose(self, uri: str) -> None:
        """Takes note that an upstream has been stopped. A stream ends, for its client to reopen."""
        self.unsubscribe(uri)
        self.end()

    def end(self) -> None:
        self._ended = True
        self._wakeup.set()

    async def events(self) -> AsyncIterator[sdk.ServerEvent]:
        while not self._ended:
            await self._wakeup.wait()
            self._wakeup.clear()
            events, self._events = self._events, {}
            for event in events:
                await wait_for_turn()
                yield event


@dataclass
class _Subscription:
    made: asyncio.Future[None]
    subscribers: set[Subscriber] = field(default_factory=set)
    task: asyncio.Task[None] = field(init=False)


class ResourceUpdates:
    """Shares one upstream subscription per resource URI among all the callers who want it."""

    def __init__(self, upstream: Upstream, prefix: str) -> None:
        self._upstream = upstream
        self._prefix = prefix
        self._subscriptions: dict[str, _Subscription] = {}
        upstream.on_update = lambda uri: self._tell(prefix + uri)

    def __bool__(self) -> bool:
        return bool(self._subscriptions)

    async def add(self, subscriber: Subscriber, uri: str) -> None:
        """Raises MCPError or UpstreamError if the upstream does not accept the subscription."""
        if len({*subscriber.uris, uri}) > _MOST_URIS:
            raise MCPError(types.INVALID_REQUEST, f"Over the limit of {_MOST_URIS} subscriptions")
        if subscriber.uris.get(uri, self) is not self:  # the caller has another upstream by now
            subscriber.unsubscribe(uri)
        if not (subscription := self._subscriptions.get(uri)):
            subscription = _Subscription(asyncio.get_running_loop().create_future())
            subscription.task = self._upstream.spawn(self._stay_subscribed(uri, subscription.made))
            self._subscriptions[uri] = subscription
        subscriber.uris[uri] = self
        subscription.subscribers.add(subscriber)
        try:
            await asyncio.shield(subscription.made)
        except BaseException:
            subscriber.unsubscribe(uri)
            raise

    def remove(self, subscriber: Subscriber, uri: str) -> None:
        subscription = self._subscriptions[uri]
        subscription.subscribers.remove(subscriber)
        if not subscription.subscribers:
            self._subscriptions.pop(uri).task.cancel()
            if not subscription.made.done():  # a session's `add` may still be waiting
                subscription.made.set_result(None)

    def close(self) -> None:
        for uri, subscription in list(self._subscriptions.items()):
            for subscriber in list(subscription.subscribers):
                subscriber.lose(uri)

    def _tell(self, uri: str) -> None:
        if subscription := self._subscriptions.get(uri):
            event = sdk.ResourceUpdated(uri)
            for subscriber in subscription.subscribers:
                subscriber.tell(event)

    async def _stay_subscribed(self, uri: str, made: asyncio.Future[None]) -> None:
        while True:
            try:
                async with self._subscribed(uri):
                    if made.done():
                        self._tell(uri)  # it may have changed while the upstream was away
                    else:
                        made.set_result(None)
            except (MCPError, UpstreamError) as error:
                if not made.done():
                    return made.set_exception(error)
            await asyncio.sleep(_PAUSE)

    @asynccontextmanager
    async def _subscribed(self, uri: str) -> AsyncIterator[None]:
        """Subscribes on entry. On exit, it waits until the subscription is lost."""
        connection, own_uri = await self._upstream.connection(), uri.removeprefix(self._prefix)
        if connection.modern:
            wanted = {"notifications": {"resourceSubscriptions": [own_uri]}}
            stream = connection.start(Request("subscriptions/listen", wanted))
            try:
                acknowledged = await stream.next()
                yield
                if not isinstance(acknowledged, dict):
                    await stream.result()
            finally:
                stream.close()
            return
        await self._upstream.ask(Request("resources/subscribe", {"uri": own_uri}))
        connection = await self._upstream.connection()
        try:
            yield
            await connection.lost.wait()
        finally:
            if not connection.lost.is_set() and uri not in self._subscriptions:
                self._upstream.spawn(_unsubscribe(connection, own_uri))


async def _unsubscribe(connection: Connection, uri: str) -> None:
    with suppress(MCPError, UpstreamError):
        await connection.start(Request("resources/unsubscribe", {"uri": uri})).result()


class ListenStreams:
    """Serves `subscriptions/listen`. The guard limits and filters them, and adds list changes."""

    def __init__(self) -> None:
        self._open: set[Subscriber] = set()

    def end(self) -> None:
        """Ends all streams at shutdown. They would otherwise stay open for ever."""
        for subscriber in self._open:
            subscriber.end()

    async def serve(
        self, ctx: Context, subscribe: Callable[[Subscriber, str], Awaitable[None]]
    ) -> Json:
        """Serves one stream until it ends."""
        given = (ctx.params or {})["notifications"]
        wanted = SubscriptionFilter.model_validate(given, by_name=False)
        subscriber, uris = Subscriber(), wanted.resource_subscriptions or ()
        send, meta = ctx.session.send_notification, {sdk.SUBSCRIPTION_ID_META_KEY: ctx.request_id}

        async def try_to_add(uri: str) -> None:
            # The acknowledgement says which were accepted.
            with suppress(MCPError, RolegateError, TimeoutError):
                await subscribe(subscriber, uri)

        self._open.add(subscriber)
        try:
            async with asyncio.TaskGroup() as group:
                for uri in list(dict.fromkeys(uris))[:_MOST_URIS]:
                    group.create_task(try_to_add(uri))
            accepted = [uri for uri in uris if uri in subscriber.uris]
            wanted = wanted.model_copy(update={"resource_subscriptions": accepted or None})
            params = types.SubscriptionsAcknowledgedNotificationParams(
                notifications=wanted, _meta=meta
            )
            await send(types.SubscriptionsAcknowledgedNotification(params=params), ctx.request_id)
            async for event in subscriber.events():
                if sdk.event_matches(wanted, frozenset(accepted), event):
                    await send(sdk.event_to_notification(event, meta), ctx.request_id)
        finally:
            subscriber.unsubscribe(*uris)
            self._open.remove(subscriber)
        return {"resultType": "complete", "_meta": meta}


class SessionSubscriber(Subscriber):
    """Holds one session's `resources/subscribe` subscriptions, until the session ends."""

    # The guard checks each update that is sent through a subscribing request's context.
    ctx: Context

    @classmethod
    def of(cls, ctx: Context) -> "SessionSubscriber":
        if (session := session_of(ctx)) is None:
            raise MCPError(types.INVALID_REQUEST, "A subscription needs a session")
        subscriber: SessionSubscriber | None = session.state.get(_STATE)
        if subscriber is None:
            subscriber = session.state[_STATE] = cls()
            session.exit_stack.callback(lambda: subscriber.unsubscribe(*subscriber.uris))
            session.exit_stack.callback(detached(subscriber._relay()).cancel)
        return subscriber

    def lose(self, uri: str) -> None:
        """Sends a last update, since MCP has no way to tell a session that a subscription ended."""
        self.unsubscribe(uri)
        self.tell(sdk.ResourceUpdated(uri))

    async def _relay(self) -> None:
        async for event in self.events():
            await self.ctx.session.send_notification(sdk.event_to_notification(event, {}))
