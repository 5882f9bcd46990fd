"""Shares one upstream subscription per resource URI among all the callers who want it."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from mcp import MCPError
from mcp.shared.subscriptions import ResourceUpdated, ServerEvent
from mcp.types import INVALID_REQUEST

from rolegate.mcp.proxy.upstream.connection import Connection, Request
from rolegate.mcp.proxy.upstream.reconnect import Upstream
from rolegate.mcp.proxy.upstream.settings import UpstreamError

_MOST_URIS = 200  # per subscriber
_PAUSE = 1  # second


class Subscriber:
    """One session or listen stream. Duplicate events that it has not yet read are merged."""

    def __init__(self) -> None:
        self.uris: set[str] = set()
        self._events: dict[ServerEvent, None] = {}
        self._wakeup = asyncio.Event()
        self._ended = False

    def tell(self, event: ServerEvent) -> None:
        self._events[event] = None
        self._wakeup.set()

    def end(self) -> None:
        self._ended = True
        self._wakeup.set()

    async def events(self) -> AsyncIterator[ServerEvent]:
        while not self._ended:
            await self._wakeup.wait()
            self._wakeup.clear()
            events, self._events = self._events, {}
            for event in events:
                yield event


@dataclass
class _Subscription:
    made: asyncio.Future[None]
    subscribers: set[Subscriber] = field(default_factory=set)
    task: asyncio.Task[None] = field(init=False)


class ResourceSubscriptions:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._subscriptions: dict[str, _Subscription] = {}
        upstream.on_update = self._tell

    def __bool__(self) -> bool:
        return bool(self._subscriptions)

    async def add(self, subscriber: Subscriber, uri: str) -> None:
        """Raises MCPError or UpstreamError if the upstream does not accept the subscription."""
        if len(subscriber.uris | {uri}) > _MOST_URIS:
            raise MCPError(INVALID_REQUEST, f"Over the limit of {_MOST_URIS} subscriptions")
        if not (subscription := self._subscriptions.get(uri)):
            subscription = _Subscription(asyncio.get_running_loop().create_future())
            subscription.task = self._upstream.spawn(self._stay_subscribed(uri, subscription.made))
            self._subscriptions[uri] = subscription
        subscriber.uris.add(uri)
        subscription.subscribers.add(subscriber)
        try:
            await asyncio.shield(subscription.made)
        except BaseException:
            self.remove(subscriber, [uri])
            raise

    def remove(self, subscriber: Subscriber, uris: Iterable[str]) -> None:
        for uri in subscriber.uris.intersection(uris):
            subscriber.uris.remove(uri)
            subscription = self._subscriptions[uri]
            subscription.subscribers.remove(subscriber)
            if not subscription.subscribers:
                self._subscriptions.pop(uri).task.cancel()
                if not subscription.made.done():  # a session's `add` may still be waiting
                    subscription.made.set_result(None)

    def _tell(self, uri: str) -> None:
        if subscription := self._subscriptions.get(uri):
            for subscriber in subscription.subscribers:
                subscriber.tell(ResourceUpdated(uri))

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
        connection = await self._upstream.connection()
        if connection.modern:
            wanted = {"notifications": {"resourceSubscriptions": [uri]}}
            stream = connection.start(Request("subscriptions/listen", wanted))
            try:
                acknowledged = await stream.next()
                yield
                if not isinstance(acknowledged, dict):
                    await stream.result()
            finally:
                stream.close()
            return
        await self._upstream.ask(Request("resources/subscribe", {"uri": uri}))
        connection = await self._upstream.connection()
        try:
            yield
            await connection.lost.wait()
        finally:
            if not connection.lost.is_set() and uri not in self._subscriptions:
                self._upstream.spawn(_unsubscribe(connection, uri))


async def _unsubscribe(connection: Connection, uri: str) -> None:
    with suppress(MCPError, UpstreamError):
        await connection.start(Request("resources/unsubscribe", {"uri": uri})).result()
