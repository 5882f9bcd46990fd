"""Chooses the upstream for a request, one for all or one for each user, and keeps its state."""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import NamedTuple

from mcp import MCPError

from rolegate.mcp._failures import Failure
from rolegate.mcp.guard.lists import Section
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.downstream import Downstream
from rolegate.mcp.proxy.subscriptions import ListenStreams, ResourceUpdates
from rolegate.mcp.proxy.upstream.connection import Request
from rolegate.mcp.proxy.upstream.inventory import pages
from rolegate.mcp.proxy.upstream.messages import Check, InputRequest, MessageQueue, Notification
from rolegate.mcp.proxy.upstream.reconnect import HandshakeOptions, Upstream
from rolegate.mcp.proxy.upstream.settings import UpstreamError, warn_once

_SCHEMA_TTL = 5.0  # seconds
# A user needs an extra upstream only for a client with other capabilities or its own roots.
_MOST_PER_USER = 4


class CallerSession:
    """An upstream with its cached tools, paused calls and subscriptions.

    A private one belongs to one user, and may span several of their MCP sessions. Otherwise all
    callers share it.
    """

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.updates = ResourceUpdates(upstream)
        # The calls that stay open upstream until the client repeats them with an answer, by state.
        self.paused: dict[str, tuple[MessageQueue, InputRequest, asyncio.TimerHandle]] = {}
        self.schemas: dict[str, Json] = {}  # the input schemas of its tools, by name
        self.last_check: Check | None = None  # checks the latest call again
        self.last_caller: Downstream | None = None  # who made that call
        self.last_used = 0.0
        self._requests = 0
        self._sessions: dict[Hashable, Downstream] = {}  # MCP sessions and their latest requests
        self._first_used = asyncio.Event()
        self._listed_at = -1
        self._fresh_until = 0.0
        self._listing: asyncio.Task[None] | None = None
        if upstream.unsolicited:
            upstream.spawn(self._relay_unsolicited(upstream.unsolicited))

    @property
    def private(self) -> bool:
        return self.upstream.unsolicited is not None

    @property
    def busy(self) -> bool:
        return bool(self._requests or self.paused or self.updates)

    @contextmanager
    def used_by(self, downstream: Downstream) -> Iterator["CallerSession"]:
        """Marks this session as busy for the length of one request."""
        if self.private and (session := downstream.session):
            if session not in self._sessions:
                session.exit_stack.callback(self._sessions.pop, session)
            self._sessions[session] = downstream
        self._first_used.set()
        self._requests += 1
        try:
            yield self
        finally:
            self._requests -= 1
            self.last_used = asyncio.get_running_loop().time()

    @property
    def has_list(self) -> bool:
        return self._listed_at >= 0

    def knows(self, tool: str) -> bool:
        """Returns whether the tool is cached, and the upstream has announced no change since."""
        return tool in self.schemas and self._listed_at == self.upstream.changes

    def recent_schema(self, tool: str) -> Json | None:
        """Returns the cached schema. For a URL it expires, since a server can change silently."""
        # While a call is paused the upstream may answer nothing else, so the cache must do.
        is_recent = self.paused or self.upstream.source.command or monotonic() < self._fresh_until
        return self.schemas.get(tool) if is_recent and (self.paused or self.knows(tool)) else None

    async def serves(self, tool: str, downstream: Downstream, *, fresh: bool = False) -> bool:
        """Returns whether the upstream has the tool. `fresh` also requires a recent schema.

        On a cache miss the tools are listed again, since not every server announces new ones.
        """
        earlier = self._listing if self._listing and not self._listing.done() else None
        # A listing that is under way may predate the tool, so wait and look again.
        if earlier and (fresh or not self.knows(tool)):
            await asyncio.wait([earlier])
        is_known = self.recent_schema(tool) is not None if fresh else self.knows(tool)
        if not is_known and not (earlier and not self.has_list):
            await self.upstream.connection()
            if self._listing is None or self._listing.done():
                self._listing = self.upstream.spawn(self._list(downstream.capabilities))
            await asyncio.wait([self._listing])
        # If the list cannot be read, forward the call and let the upstream answer.
        return tool in self.schemas or not self.has_list

    async def _list(self, capabilities: Json) -> None:
        changes, request = self.upstream.changes, Request("tools/list", capabilities=capabilities)
        try:
            tools = [tool async for page in pages(self.upstream, request) for tool in page["tools"]]
        except (MCPError, UpstreamError) as error:
            warn_once(f"the upstream's tools cannot be listed: {error}")
            self._listed_at = -1
        else:
            self.schemas = {tool["name"]: tool["inputSchema"] for tool in tools}
            self._listed_at, self._fresh_until = changes, monotonic() + _SCHEMA_TTL

    async def _relay_unsolicited(self, unsolicited: MessageQueue) -> None:
        """Relays messages that belong to no call. The only such request allowed is for roots."""
        await self._first_used.wait()  # on stdio, the upstream is ready before its client is
        while True:
            item = await unsolicited.next()
            sessions = list(self._sessions.values())
            if isinstance(item, InputRequest):
                # An MCP session with roots has an upstream to itself.
                if sessions and item.method == "roots/list":
                    item.ask(sessions[0].ask(item.method, item.params, during_request=False))
                else:
                    item.decline("The client can be asked only during a call")
            elif isinstance(item, Notification):
                with suppress(Failure):
                    await self._tell(item, sessions)

    async def _tell(self, notification: Notification, sessions: list[Downstream]) -> None:
        """Sends a list change to every MCP session, and anything else to the latest caller's.

        Such a message probably concerns the latest call, so that call is checked again first.
        """
        if not notification.method.endswith("/list_changed") and (caller := self.last_caller):
            sessions = [each for each in sessions if each.session is caller.session]
            if sessions and self.last_check:
                await self.last_check()
        for each in sessions:
            await each.tell(notification, during_request=False)


@dataclass(frozen=True)
class Pooling:
    most: int
    idle: float  # seconds
    per_caller: bool = False  # also separate a user's sessions, keys and apps

    @property
    def share(self) -> int:
        """The most upstreams that one user may hold, so that they cannot lock others out."""
        half = max(1, self.most // 2)
        return half if self.per_caller else min(half, _MOST_PER_USER)


class SinglePool:
    """Serves every request from one upstream."""

    def __init__(self, upstream: Upstream) -> None:
        self._session = CallerSession(upstream)
        self._options_known = not self._session.private

    @asynccontextmanager
    async def lease(self, downstream: Downstream) -> AsyncIterator[CallerSession]:
        if not self._options_known:  # it started before the client's capabilities were known
            self._options_known = True
            options = HandshakeOptions(downstream.modern, downstream.capabilities)
            self._session.upstream.use_options(options)
        with self._session.used_by(downstream) as session:
            yield session

    def own(self, downstream: Downstream) -> CallerSession | None:
        return self._session if self._session.private else None

    async def aclose(self) -> None:
        await self._session.upstream.aclose()


class _Owner(NamedTuple):
    """The key of a pooled upstream. Requests with equal keys share one."""

    user: str | None
    caller: Hashable  # None if all the user's keys and apps share the upstream
    session: Hashable  # None if all their sessions do
    # An older upstream learns the client's capabilities once, at its start. None for a modern one.
    capabilities: str | None


class PerUserPool:
    """Starts an upstream for each user on demand, and stops it when idle or evicted."""

    def __init__(self, template: Upstream, pooling: Pooling, streams: ListenStreams) -> None:
        """`template` has connected once, which showed the revision that the server speaks."""
        self._template = template
        self._pooling = pooling
        self._streams = streams
        self._sessions: dict[_Owner, CallerSession] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def lease(self, downstream: Downstream) -> AsyncIterator[CallerSession]:
        owner = self._owner(downstream)
        while owner not in self._sessions:
            self._make_room(owner.user)
            if len(self._sessions) + len(self._closing) < self._pooling.most:
                self._open(owner, downstream)
            else:
                await asyncio.wait(self._closing, return_when=asyncio.FIRST_COMPLETED)
        with self._sessions[owner].used_by(downstream) as session:
            yield session

    def own(self, downstream: Downstream) -> CallerSession | None:
        """Returns the caller's private session if one exists, without starting an upstream."""
        return self._sessions.get(self._owner(downstream))

    async def aclose(self) -> None:
        for owner in list(self._sessions):
            self._drop(owner)
        await asyncio.gather(*self._closing)

    def _owner(self, downstream: Downstream) -> _Owner:
        apart = self._pooling.per_caller
        modern = downstream.modern and self._template.options.modern
        # A server remembers roots, so a session that has them needs an upstream of its own.
        own_session = apart or downstream.can_answer("roots/list")
        return _Owner(
            downstream.user,
            downstream.caller if apart else None,
            downstream.session if own_session else None,
            None if modern else json.dumps(downstream.capabilities),
        )

    def _open(self, owner: _Owner, downstream: Downstream) -> None:
        options = HandshakeOptions(owner.capabilities is None, downstream.capabilities)
        template = self._template
        upstream = Upstream(template.source, options, private=True, on_event=template.on_event)
        session = self._sessions[owner] = CallerSession(upstream)
        upstream.spawn(self._drop_when_idle(owner, session))
        upstream.on_change = partial(self._announce, owner, upstream)
        if downstream.session and owner.session:
            downstream.session.exit_stack.callback(self._drop, owner)

    def _announce(self, owner: _Owner, upstream: Upstream, section: Section) -> None:
        """Tells the owner's listen streams and sessions that a list has changed."""
        self._streams.announce(lambda downstream: self._owner(downstream) == owner, section)
        assert upstream.unsolicited
        upstream.unsolicited.put(Notification(f"notifications/{section}/list_changed", {}), 0)

    def _make_room(self, user: str | None) -> None:
        """Evicts an idle upstream if a limit is reached. Raises UpstreamError if all are busy."""
        held = Counter(owner.user for owner in self._sessions)
        at_own_limit = held[user] >= self._pooling.share
        if not at_own_limit and len(self._sessions) < self._pooling.most:
            return

        def eviction_order(owner: _Owner) -> tuple[bool, int, float]:
            # An upstream that has run no call goes first, since it has no state to lose.
            session = self._sessions[owner]
            return (session.last_check is not None, -held[owner.user], session.last_used)

        idle = [owner for owner, session in self._sessions.items() if not session.busy]
        if not (idle := [owner for owner in idle if owner.user == user or not at_own_limit]):
            why = "every upstream that this user may have is busy; see --max-upstreams"
            raise UpstreamError("has no room for another caller", why, sent=False)
        self._drop(min(idle, key=eviction_order))

    def _drop(self, owner: _Owner) -> None:
        if session := self._sessions.pop(owner, None):
            closing = asyncio.create_task(session.upstream.aclose())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    async def _drop_when_idle(self, owner: _Owner, session: CallerSession) -> None:
        now, left = asyncio.get_running_loop().time, self._pooling.idle
        while left > 0:
            await asyncio.sleep(left)
            left = self._pooling.idle - (0 if session.busy else now() - session.last_used)
        self._drop(owner)


Pool = SinglePool | PerUserPool
