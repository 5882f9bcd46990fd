"""Limits the work that strangers, and each signed-in person, can cause in one process.

An address has no limit of its own, since everyone may share one. An endpoint has a limit, and its
requests wait for their turns, which addresses share evenly. A flood thus delays only those who
share its address, and is itself the first to be refused.
"""

import asyncio
from collections.abc import Hashable, Sequence
from inspect import isawaitable
from ipaddress import IPv6Address, ip_address
from typing import Any

from starlette.requests import Request

from rolegate.common.brake import COUNTED, Brake
from rolegate.common.budgets import Budgets
from rolegate.mcp._failures import ThrottledLog
from rolegate.pages.serving import PageError, SignedIn

MOST_WAITING = 500
REFUSAL_SECONDS = 1  # without this wait, a refused sender would be back at once
_HOPS = 3  # how many entries of X-Forwarded-For count


class Queue:
    """The requests to one endpoint: `burst` at once, and then `rate` a second."""

    def __init__(self, name: str, rate: float = 20, burst: float = 50) -> None:
        self._name, self._budget = name, Budgets(rate, burst)
        # Failures are answered more slowly than turns come, which keeps the queue empty for others.
        self._failures = Brake(rate / 2, burst / 2, longest=5)
        self._waiting = _Share()
        self._timer: asyncio.TimerHandle | None = None
        self._log = ThrottledLog()

    async def enter(self, request: Request) -> None:
        """Waits for the request's turn, or raises PageError if it has lost its place."""
        request.scope[COUNTED] = True
        turn: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting.add([*source_of(request), turn])
        if self._waiting.size > MOST_WAITING and not (last := self._waiting.pop_excess()).done():
            last.set_result(False)
        self._give_turns()
        if not await turn:
            self._log.warn("full", f"too many requests are waiting at {self._name}")
            await asyncio.sleep(REFUSAL_SECONDS)
            raise PageError("busy")

    async def leave(self, *, proved: bool) -> None:
        """For an endpoint that takes a secret. A request that `proved` to have one is free."""
        if proved:
            self._budget.spend(None, -1)
            self._give_turns()
        else:
            await self._failures.wait()

    def _give_turns(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._waiting.size:
            if seconds := self._budget.wait(None):
                self._timer = asyncio.get_running_loop().call_later(seconds, self._give_turns)
                return
            if not (turn := self._waiting.pop_next()).done():
                self._budget.spend(None)
                turn.set_result(True)


class _Share:
    """A tree of waiting requests. Each branch is a part of their sources, and each leaf is one."""

    def __init__(self) -> None:
        self.size = 0
        self._parts: dict[Any, _Share] = {}  # the first has the next turn

    def add(self, path: Sequence[Hashable]) -> None:
        self.size += 1
        if path:
            self._parts.setdefault(path[0], _Share()).add(path[1:])

    def pop_next(self) -> "asyncio.Future[bool]":
        self.size -= 1
        part = self._parts.pop(key := next(iter(self._parts)))
        if not part._parts:
            return key  # type: ignore[no-any-return]
        turn = part.pop_next()
        if part.size:
            self._parts[key] = part
        return turn

    def pop_excess(self) -> "asyncio.Future[bool]":
        """Removes the newest request of the source that has the most."""
        self.size -= 1
        key, part = max(reversed(self._parts.items()), key=lambda item: item[1].size)
        if part.size == 1:
            del self._parts[key]
        return part.pop_excess() if part._parts else key


def source_of(request: Request) -> list[Hashable]:
    """Returns the networks that a request came through, starting with the nearest.

    Each only divides the share of the one before it. No proxy need therefore be trusted: a sender
    who forges X-Forwarded-For divides their own share, and gains nothing from other addresses.
    """
    forwarded = ",".join(request.headers.getlist("x-forwarded-for")).rsplit(",", _HOPS)[-_HOPS:]
    hops = [request.client.host if request.client else "", *reversed(forwarded)]
    return [network for hop in hops for network in _networks(hop.strip())]


def _networks(hop: str) -> Sequence[Hashable]:
    """Returns an IPv4 address, or the /48 and /64 of an IPv6 one, whose holder has all of those."""
    if hop.startswith("[") or hop.count(":") == 1:  # some balancers add the port
        hop = hop.lstrip("[").partition("]" if "]" in hop else ":")[0]
    try:
        address = ip_address(hop)
    except ValueError:
        return [None]
    if not isinstance(address, IPv6Address):
        return [address]
    return [address.ipv4_mapped] if address.ipv4_mapped else [address.packed[:n] for n in (6, 8)]


class PersonLimit:
    """Wraps a `signed_in` function, and slows a person who asks for pages faster than people do."""

    def __init__(self, signed_in: SignedIn) -> None:
        self._signed_in = signed_in
        self._brake = Brake(rate=10, burst=30, longest=10)
        self._log = ThrottledLog()

    async def __call__(self, request: Request) -> str | None:
        answer = self._signed_in(request)
        user = await answer if isawaitable(answer) else answer
        if user and isinstance(user, str) and COUNTED not in request.scope:
            request.scope[COUNTED] = True
            if not await self._brake.wait(user):
                self._log.warn("person", f"{user!r} is asking for too many pages")
                raise PageError("busy")
        return user
