"""Which upstream serves a request: one for each person, or one for all."""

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
from rolegate.mcp.proxy.upstream.source import UpstreamError

# A person needs a further upstream only for a client that must be introduced to it differently.
_MOST_PER_USER = 4


@dataclass(frozen=True)
class Pooling:
    most: int
    idle: float  # seconds
    per_caller: bool = False  # a person's sessions, keys and apps are kept apart too

    @property
    def share(self) -> int:
        """The most upstreams that one person gets, so that they cannot shut the others out."""
        half = max(1, self.most // 2)
        return half if self.per_caller else min(half, _MOST_PER_USER)


class Pool(Protocol):
    def lease(self, downstream: Downstream) -> AbstractAsyncContextManager[CallerSession]: ...

    def own(self, downstream: Downstream) -> CallerSession | None:
        """The caller's own upstream, if there is one already."""

    async def aclose(self) -> None: ...


class SinglePool:
    def __init__(self, upstream: Upstream) -> None:
        self._caller_session = CallerSession(upstream)
        self._options_known = not self._caller_session.private

    @asynccontextmanager
    async def lease(self, downstream: Downstream) -> AsyncIterator[CallerSession]:
        if not self._options_known:  # it was started before its client had said all that it can do
            self._options_known = True
            self._caller_session.upstream.use_options(
                HandshakeOptions(downstream.modern, downstream.capabilities)
            )
        with self._caller_session.used_by(downstream) as caller_session:
            yield caller_session

    def own(self, downstream: Downstream) -> CallerSession | None:
        return self._caller_session if self._caller_session.private else None

    async def aclose(self) -> None:
        await self._caller_session.upstream.aclose()


class _Owner(NamedTuple):
    user: str | None
    caller: Hashable  # None if all the user's keys and apps share the upstream
    session: Hashable  # None if all their sessions do
    # An older upstream is told at its start what the client can answer. None for a newer one.
    capabilities: str | None


class PerUserPool:
    def __init__(
        self,
        template: Upstream,
        pooling: Pooling,
        on_change: Callable[[Callable[[Downstream], bool], Section], None],
    ) -> None:
        """`model` has shown which revision the server speaks."""
        self._template = template
        self._speaks_modern = template.options.modern
        self._pooling = pooling
        self._on_change = on_change
        self._caller_sessions: dict[_Owner, CallerSession] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def lease(self, downstream: Downstream) -> AsyncIterator[CallerSession]:
        owner = self._owner(downstream)
        while owner not in self._caller_sessions:
            self._make_room(owner.user)
            if len(self._caller_sessions) + len(self._closing) < self._pooling.most:
                self._open(owner, downstream)
            else:
                await asyncio.wait(self._closing, return_when=asyncio.FIRST_COMPLETED)
        with self._caller_sessions[owner].used_by(downstream) as caller_session:
            yield caller_session

    def own(self, downstream: Downstream) -> CallerSession | None:
        return self._caller_sessions.get(self._owner(downstream))

    async def aclose(self) -> None:
        for owner in list(self._caller_sessions):
            self._drop(owner)
        await asyncio.gather(*self._closing)

    def _owner(self, downstream: Downstream) -> _Owner:
        apart, modern = self._pooling.per_caller, downstream.modern and self._speaks_modern
        # A server keeps the roots that a session gives it.
        own_session = apart or downstream.can_answer("roots/list")
        return _Owner(
            downstream.user,
            downstream.caller if apart else None,
            downstream.session if own_session else None,
            None if modern else json.dumps(downstream.capabilities),
        )

    def _open(self, owner: _Owner, downstream: Downstream) -> None:
        options = HandshakeOptions(owner.capabilities is None, downstream.capabilities)
        upstream = Upstream(
            self._template.source, options, private=True, on_event=self._template.on_event
        )
        caller_session = self._caller_sessions[owner] = CallerSession(upstream)
        upstream.spawn(self._drop_when_idle(owner, caller_session))
        upstream.on_change = partial(self._announce, owner, upstream)
        if downstream.session and owner.session:
            downstream.session.exit_stack.callback(self._drop, owner)

    def _announce(self, owner: _Owner, upstream: Upstream, section: Section) -> None:
        """To the owner's streams, and to their sessions."""
        self._on_change(lambda downstream: self._owner(downstream) == owner, section)
        assert upstream.unsolicited
        upstream.unsolicited.put(Notification(f"notifications/{section}/list_changed", {}), 0)

    def _make_room(self, user: str | None) -> None:
        held = Counter(owner.user for owner in self._caller_sessions)
        at_own_limit = held[user] >= self._pooling.share
        if not at_own_limit and len(self._caller_sessions) < self._pooling.most:
            return

        def eviction_order(owner: _Owner) -> tuple[bool, int, float]:
            caller_session = self._caller_sessions[
                owner
            ]  # one that has run no call has no state to lose
            return (
                caller_session.last_check is not None,
                -held[owner.user],
                caller_session.last_used,
            )

        idle = [
            owner
            for owner, caller_session in self._caller_sessions.items()
            if not caller_session.busy
        ]
        if not (idle := [owner for owner in idle if owner.user == user or not at_own_limit]):
            why = "every upstream that this user may have is busy; see --max-upstreams"
            raise UpstreamError("has no room for another caller", why, sent=False)
        self._drop(min(idle, key=eviction_order))

    def _drop(self, owner: _Owner) -> None:
        if caller_session := self._caller_sessions.pop(owner, None):
            closing = asyncio.create_task(caller_session.upstream.aclose())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    async def _drop_when_idle(self, owner: _Owner, caller_session: CallerSession) -> None:
        now, left = asyncio.get_running_loop().time, self._pooling.idle
        while left > 0:
            await asyncio.sleep(left)
            left = self._pooling.idle - (
                0 if caller_session.busy else now() - caller_session.last_used
            )
        self._drop(owner)
