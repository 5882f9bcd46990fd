"""Chooses the upstream for a request, one for all or one for each user."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Hashable
from statistics import median_high
from time import monotonic
from typing import NamedTuple

from rolegate.mcp.proxy.caller_session import CallerSession
from rolegate.mcp.proxy.downstream import Downstream
from rolegate.mcp.proxy.settings import Person, Pooling
from rolegate.mcp.proxy.upstream.memory import total_memory
from rolegate.mcp.proxy.upstream.reconnect import HandshakeOptions
from rolegate.mcp.proxy.upstream.settings import UpstreamError, warn_once

_MEASURE_EVERY = 5.0  # seconds


class SinglePool:
    """Serves every request from one upstream."""

    def __init__(self, session: CallerSession) -> None:
        self.session = session
        self._options_known = not session.private

    @property
    def busy(self) -> bool:
        return self.session.busy

    async def lease(self, downstream: Downstream, *, only_lists: bool = False) -> CallerSession:
        if not self._options_known:  # it started before the client's capabilities were known
            self._options_known = True
            options = HandshakeOptions(downstream.modern, downstream.capabilities)
            self.session.upstream.use_options(options)
        return self.session.used_by(downstream)

    def own(self, downstream: Downstream) -> CallerSession | None:
        return self.session

    def forget(self, user: str, workspace: str) -> None:
        """Does nothing, since nobody has an upstream of their own."""

    def give_up_on(self, session: CallerSession) -> None:
        """Does nothing, since the upstream may hold state."""

    async def aclose(self) -> None:
        await self.session.aclose()


class _Owner(NamedTuple):
    """The key of a pooled upstream. Requests with equal keys share one."""

    person: Person | None  # None if it runs no calls, and only lists for those who have none
    caller: Hashable  # None if all the user's keys and apps share the upstream
    session: Hashable  # None if all their sessions do
    # An older upstream learns the client's capabilities once, at its start. None for a modern one.
    capabilities: str | None

    @property
    def user(self) -> str | None:
        return self.person.user if self.person else None


class MemoryLimit:
    """Keeps the processes of all servers within half of the memory, by stopping idle ones.

    A count could not: 100 are too few of a small server, and too many of a browser.
    """

    def __init__(self) -> None:
        self.most = total_memory() // 2
        self.pools: set[PerUserPool] = set()

    def make_room(self, user: str | None, size: int) -> list[asyncio.Task[None]] | None:
        """Makes room for `size` more bytes. Returns what is closing, or None if too few are idle.

        Someone who holds over half of the limit loses their own upstreams first, can evict nobody
        else's, and does not keep others out with busy ones.
        """
        running = [(pool, *each) for pool in self.pools for each in pool._sessions.items()]
        held, half = Counter[str | None](), self.most // 2
        for _, owner, session in running:
            held[owner.user] += session.memory
        closing: list[asyncio.Task[None]] = []
        idle = [each for each in running if each[2].memory and not each[2].busy]
        while held.total() and held.total() + size > self.most:
            choice = [each for each in idle if held[each[1].user] > half]
            if not choice and held[user] <= half:
                if sum(min(each, half) for each in held.values()) + size <= self.most:
                    break
                choice = idle
            if not choice:
                return None
            pool, owner, session = oldest = min(choice, key=lambda e: (e[2].worth, e[2].last_used))
            warn_once("upstreams hold half of the memory, so idle ones are stopped early")
            idle.remove(oldest)
            held[owner.user] -= session.memory
            closing += filter(None, [pool._drop(owner)])
        return closing

    def is_passed(self) -> bool:
        return sum(s.memory for pool in self.pools for s in pool._sessions.values()) > self.most


class PerUserPool:
    """Starts an upstream for each person on demand, and stops it when idle or evicted.

    Clients list every server's tools as they connect, and then call few. So that this does not
    start a process for each person and server, one upstream lists for all who have none yet.
    """

    def __init__(
        self,
        pooling: Pooling,
        start: Callable[[Person | None, HandshakeOptions], CallerSession],
        memory: MemoryLimit | None = None,
    ) -> None:
        self.first_size = 0  # bytes to expect of an upstream while none is running
        self.modern = True  # whether the server may speak revision 2026-07-28
        self._pooling = pooling
        self._start = start
        self._sessions: dict[_Owner, CallerSession] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._promised: Counter[_Owner] = Counter()  # who waits for a closing upstream's place
        self._closed = False
        self._memory = memory or MemoryLimit()
        self._memory.pools.add(self)

    @property
    def busy(self) -> bool:
        return any(session.busy for session in self._sessions.values())

    async def lease(self, downstream: Downstream, *, only_lists: bool = False) -> CallerSession:
        """Returns the session to use at once. Raises UpstreamError if there is no room."""
        owner = self._owner(downstream)
        if only_lists and owner not in self._sessions and not downstream.can_answer("roots/list"):
            owner = _Owner(None, None, None, owner.capabilities)
        if owner not in self._sessions:
            await self._open_when_possible(owner, downstream)
        return self._sessions[owner].used_by(downstream)

    def own(self, downstream: Downstream) -> CallerSession | None:
        """Returns the session that runs the caller's calls, without starting an upstream."""
        return self._sessions.get(self._owner(downstream))

    def forget(self, user: str, workspace: str) -> None:
        for owner in list(self._sessions):
            if owner.person and owner.person[:2] == (user, workspace):
                self._drop(owner)

    def give_up_on(self, session: CallerSession) -> None:
        """Stops an upstream that has not answered, if it only lists and so holds no state."""
        for owner, each in list(self._sessions.items()):
            if each is session and owner.person is None and not session.busy:
                self._drop(owner)

    async def aclose(self) -> None:
        self._closed = True
        self._memory.pools.discard(self)
        for owner in list(self._sessions):
            self._drop(owner)
        await asyncio.gather(*self._closing)

    def _owner(self, downstream: Downstream) -> _Owner:
        apart = self._pooling.per_caller
        # A server remembers roots, so a session that has them needs an upstream of its own.
        own_session = apart or downstream.can_answer("roots/list")
        return _Owner(
            downstream.person,
            downstream.caller if apart else None,
            downstream.session if own_session else None,
            None if downstream.modern and self.modern else json.dumps(downstream.capabilities),
        )

    async def _open_when_possible(self, owner: _Owner, downstream: Downstream) -> None:
        deadline = monotonic() + self._pooling.wait
        while owner not in self._sessions:
            if self._closed:
                raise UpstreamError("has been stopped", sent=False)
            if not self._make_room(owner):
                limit = "--max-upstreams (max_upstreams in gateway.toml)"
                why = f"every upstream that this user may have is busy; see {limit}"
            elif len(self._sessions) + len(self._closing) >= self._pooling.most:
                await self._wait_for_one_to_close(owner)
                continue
            elif await self._open_within_memory(owner, downstream):
                continue
            else:
                why = "busy upstreams hold half of the memory; add memory, or share the server"
            if monotonic() >= deadline:
                raise UpstreamError("has no room for another caller", why, sent=False)
            await asyncio.sleep(0.1)

    async def _wait_for_one_to_close(self, owner: _Owner) -> None:
        self._promised[owner] += 1
        try:
            await asyncio.wait(self._closing, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._promised -= Counter([owner])

    async def _open_within_memory(self, owner: _Owner, downstream: Downstream) -> bool:
        size = median_high([each.memory for each in self._sessions.values()] or [self.first_size])
        if (closing := self._memory.make_room(owner.user, size) if size else []) is None:
            return False
        options = HandshakeOptions(owner.capabilities is None, downstream.capabilities)
        session = self._sessions[owner] = self._start(owner.person, options)
        session.memory = size
        session.upstream.spawn(self._drop_when_idle(owner, session))
        if size:
            session.upstream.spawn(self._keep_measuring(session))
        if downstream.session and owner.session:
            downstream.session.exit_stack.callback(self._drop, owner)
        if closing:
            with session:  # its process starts with its first request
                await asyncio.wait(closing)
        return True

    async def _keep_measuring(self, session: CallerSession) -> None:
        while True:
            await asyncio.sleep(_MEASURE_EVERY)
            before, session.memory = session.memory, session.upstream.memory() or session.memory
            if session.memory > before and self._memory.is_passed():
                self._memory.make_room(None, 0)

    def _make_room(self, newcomer: _Owner) -> bool:
        """Evicts an upstream if a limit is reached. Returns False if all are busy."""
        others, user = {*self._sessions, *self._promised} - {newcomer}, newcomer.user
        held = Counter(owner.user for owner in others)
        at_own_limit = user is not None and held[user] >= self._pooling.share
        if not at_own_limit and len(others) < self._pooling.most:
            return True

        def eviction_order(owner: _Owner) -> tuple[object, ...]:
            session = self._sessions[owner]
            return session.worth, -held[owner.user], session.last_used

        idle = [owner for owner, session in self._sessions.items() if not session.busy]
        if idle := [owner for owner in idle if owner.user == user or not at_own_limit]:
            self._drop(min(idle, key=eviction_order))
        return bool(idle)

    def _drop(self, owner: _Owner) -> asyncio.Task[None] | None:
        if (session := self._sessions.pop(owner, None)) is None:
            return None
        session.is_dropped = True
        closing = asyncio.create_task(session.aclose())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
        return closing

    async def _drop_when_idle(self, owner: _Owner, session: CallerSession) -> None:
        left = self._pooling.idle
        while left > 0:
            await asyncio.sleep(left)
            in_use = session.busy or session.updates
            left = self._pooling.idle - (0 if in_use else monotonic() - session.last_used)
        self._drop(owner)


Pool = SinglePool | PerUserPool
