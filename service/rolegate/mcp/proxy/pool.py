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
from rolegate.mcp.proxy.downstream import Downstream
from rolegate.mcp.proxy.seat import Seat
from rolegate.mcp.proxy.upstream.handshake import Hello
from rolegate.mcp.proxy.upstream.inbox import Notice
from rolegate.mcp.proxy.upstream.reconnect import Upstream
from rolegate.mcp.proxy.upstream.source import UpstreamError

# A person needs a further upstream only for a client that must be introduced to it differently.
_MOST_FOR_A_PERSON = 4


@dataclass(frozen=True)
class Pooling:
    most: int
    idle: float  # seconds
    per_caller: bool = False  # a person's sessions, keys and apps are kept apart too

    @property
    def share(self) -> int:
        """The most upstreams that one person gets, so that they cannot shut the others out."""
        half = max(1, self.most // 2)
        return half if self.per_caller else min(half, _MOST_FOR_A_PERSON)


class Pool(Protocol):
    def lease(self, downstream: Downstream) -> AbstractAsyncContextManager[Seat]: ...

    def own(self, downstream: Downstream) -> Seat | None:
        """The caller's own upstream, if there is one already."""

    async def aclose(self) -> None: ...


class One:
    def __init__(self, upstream: Upstream) -> None:
        self._seat = Seat(upstream)
        self._met = not self._seat.private

    @asynccontextmanager
    async def lease(self, downstream: Downstream) -> AsyncIterator[Seat]:
        if not self._met:  # it was started before its client had said all that it can do
            self._met = True
            self._seat.upstream.greet_as(Hello(downstream.modern, downstream.capabilities))
        with self._seat.taken_by(downstream) as seat:
            yield seat

    def own(self, downstream: Downstream) -> Seat | None:
        return self._seat if self._seat.private else None

    async def aclose(self) -> None:
        await self._seat.upstream.aclose()


class _Owner(NamedTuple):
    user: str | None
    caller: Hashable  # None if all the user's keys and apps share the upstream
    session: Hashable  # None if all their sessions do
    # An older upstream is told at its start what the client can answer. None for a newer one.
    capabilities: str | None


class PerPerson:
    def __init__(
        self,
        model: Upstream,
        pooling: Pooling,
        on_change: Callable[[Callable[[Downstream], bool], Section], None],
    ) -> None:
        """`model` has shown which revision the server speaks."""
        self._model = model
        self._speaks_modern = model.hello.modern
        self._pooling = pooling
        self._on_change = on_change
        self._seats: dict[_Owner, Seat] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def lease(self, downstream: Downstream) -> AsyncIterator[Seat]:
        owner = self._owner(downstream)
        while owner not in self._seats:
            self._make_room(owner.user)
            if len(self._seats) + len(self._closing) < self._pooling.most:
                self._open(owner, downstream)
            else:
                await asyncio.wait(self._closing, return_when=asyncio.FIRST_COMPLETED)
        with self._seats[owner].taken_by(downstream) as seat:
            yield seat

    def own(self, downstream: Downstream) -> Seat | None:
        return self._seats.get(self._owner(downstream))

    async def aclose(self) -> None:
        for owner in list(self._seats):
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
        hello = Hello(owner.capabilities is None, downstream.capabilities)
        upstream = Upstream(self._model.source, hello, private=True, on_event=self._model.on_event)
        seat = self._seats[owner] = Seat(upstream)
        upstream.spawn(self._drop_when_idle(owner, seat))
        upstream.on_change = partial(self._announce, owner, upstream)
        if downstream.session and owner.session:
            downstream.session.exit_stack.callback(self._drop, owner)

    def _announce(self, owner: _Owner, upstream: Upstream, section: Section) -> None:
        """To the owner's streams, and to their sessions."""
        self._on_change(lambda downstream: self._owner(downstream) == owner, section)
        assert upstream.outside
        upstream.outside.put(Notice(f"notifications/{section}/list_changed", {}), 0)

    def _make_room(self, user: str | None) -> None:
        held = Counter(owner.user for owner in self._seats)
        at_own_limit = held[user] >= self._pooling.share
        if not at_own_limit and len(self._seats) < self._pooling.most:
            return

        def worth(owner: _Owner) -> tuple[bool, int, float]:
            seat = self._seats[owner]  # one that has run no call has no state to lose
            return seat.last_check is not None, -held[owner.user], seat.last_used

        idle = [owner for owner, seat in self._seats.items() if not seat.busy]
        if not (idle := [owner for owner in idle if owner.user == user or not at_own_limit]):
            why = "every upstream that this user may have is busy; see --max-upstreams"
            raise UpstreamError("has no room for another caller", why, sent=False)
        self._drop(min(idle, key=worth))

    def _drop(self, owner: _Owner) -> None:
        if seat := self._seats.pop(owner, None):
            closing = asyncio.create_task(seat.upstream.aclose())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    async def _drop_when_idle(self, owner: _Owner, seat: Seat) -> None:
        now, left = asyncio.get_running_loop().time, self._pooling.idle
        while left > 0:
            await asyncio.sleep(left)
            left = self._pooling.idle - (0 if seat.busy else now() - seat.last_used)
        self._drop(owner)
