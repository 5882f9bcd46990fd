"""Which upstream serves a request: one for all, or with `--per-caller` one for each."""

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
from rolegate.mcp.proxy.upstream.keeper import Upstream
from rolegate.mcp.proxy.upstream.source import UpstreamError


@dataclass(frozen=True)
class Bounds:
    most: int
    idle: float  # seconds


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
    caller: Hashable
    # A session has its own roots and questions. With none, an older upstream is told at its start
    # what the client can answer, so each set of capabilities needs an upstream.
    conversation: Hashable


class PerCaller:
    def __init__(
        self, model: Upstream, bounds: Bounds, on_change: Callable[[Hashable, Section], None]
    ) -> None:
        """`model` has shown which revision the server speaks."""
        self._model = model
        self._speaks_modern = model.hello.modern
        self._bounds = bounds
        self._on_change = on_change
        self._seats: dict[_Owner, Seat] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def lease(self, downstream: Downstream) -> AsyncIterator[Seat]:
        owner = self._owner(downstream)
        while owner not in self._seats:
            self._make_room(owner.user)
            if len(self._seats) + len(self._closing) < self._bounds.most:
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
        told = "" if self._speaks_modern else json.dumps(downstream.capabilities)
        return _Owner(downstream.user, downstream.caller, downstream.session or told)

    def _open(self, owner: _Owner, downstream: Downstream) -> None:
        hello = Hello(downstream.modern and self._speaks_modern, downstream.capabilities)
        upstream = Upstream(self._model.source, hello, private=True, on_event=self._model.on_event)
        seat = self._seats[owner] = Seat(upstream)
        upstream.spawn(self._drop_when_idle(owner, seat))
        if downstream.session is None:
            upstream.on_change = partial(self._on_change, owner.caller)
        else:
            upstream.on_change = partial(_tell_session, upstream)
            downstream.session.exit_stack.callback(self._drop, owner)

    def _make_room(self, user: str | None) -> None:
        """One user gets half of the places at most, and so cannot shut the others out."""
        held = Counter(owner.user for owner in self._seats)
        at_own_limit = held[user] >= max(1, self._bounds.most // 2)
        if not at_own_limit and len(self._seats) < self._bounds.most:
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
        now, left = asyncio.get_running_loop().time, self._bounds.idle
        while left > 0:
            await asyncio.sleep(left)
            left = self._bounds.idle - (0 if seat.busy else now() - seat.last_used)
        self._drop(owner)


def _tell_session(upstream: Upstream, section: Section) -> None:
    assert upstream.outside
    upstream.outside.put(Notice(f"notifications/{section}/list_changed", {}), 0)
