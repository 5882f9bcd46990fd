"""Chooses the upstream that serves a request: a single one for all, or one for each user."""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from rolegate.mcp.guard.lists import Section
from rolegate.mcp.proxy.caller_session import CallerSession
from rolegate.mcp.proxy.downstream import Downstream
from rolegate.mcp.proxy.upstream.handshake import HandshakeOptions
from rolegate.mcp.proxy.upstream.messages import Notification
from rolegate.mcp.proxy.upstream.reconnect import Upstream
from rolegate.mcp.proxy.upstream.settings import UpstreamError

# A user needs an extra upstream only for a client with other capabilities or its own roots.
_MOST_PER_USER = 4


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


class Pool(Protocol):
    def lease(self, downstream: Downstream) -> AbstractAsyncContextManager[CallerSession]: ...

    def own(self, downstream: Downstream) -> CallerSession | None:
        """Returns the caller's private session if one exists, without starting an upstream."""

    async def aclose(self) -> None: ...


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

    def __init__(
        self,
        template: Upstream,
        pooling: Pooling,
        on_change: Callable[[Callable[[Downstream], bool], Section], None],
    ) -> None:
        """`template` has connected once, which showed the revision that the server speaks."""
        self._template = template
        self._speaks_modern = template.options.modern
        self._pooling = pooling
        self._on_change = on_change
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
        return self._sessions.get(self._owner(downstream))

    async def aclose(self) -> None:
        for owner in list(self._sessions):
            self._drop(owner)
        await asyncio.gather(*self._closing)

    def _owner(self, downstream: Downstream) -> _Owner:
        apart, modern = self._pooling.per_caller, downstream.modern and self._speaks_modern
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
        self._on_change(lambda downstream: self._owner(downstream) == owner, section)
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
