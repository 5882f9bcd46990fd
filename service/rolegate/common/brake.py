"""Slows a flood by making its answers late, which refuses nobody."""

import asyncio
from collections.abc import Hashable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rolegate.common.budgets import Budgets

# A key of an ASGI scope. It is set once a limit of the endpoint's own has counted the request.
COUNTED = "rolegate.counted"


class Brake:
    """Lets each party pass `burst` times at once, and then `rate` times a second.

    Nobody waits over `longest` seconds, so a sender with many connections can still pass once on
    each of them in that time.
    """

    def __init__(self, rate: float, burst: float, longest: float) -> None:
        self._budgets, self._longest = Budgets(rate, burst), longest

    async def wait(self, party: Hashable = None) -> bool:
        """Returns False if the party's turn was over `longest` seconds away."""
        seconds = self._budgets.wait(party)
        if in_time := seconds < self._longest:
            self._budgets.spend(party)
        if seconds:
            await asyncio.sleep(min(seconds, self._longest))
        return in_time


def bad_token_brake() -> Brake:
    return Brake(rate=30, burst=100, longest=2)


class SlowStrangers:
    """ASGI middleware that puts a brake on the requests which nothing else has counted."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._brake = Brake(rate=100, burst=100, longest=2)
        self._probes = Brake(rate=100, burst=100, longest=0.25)  # these time out soon

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_late(message: Message) -> None:
            if "status" in message and COUNTED not in scope:
                probe = scope["path"] in ("/healthz", "/readyz")
                await (self._probes if probe else self._brake).wait()
            await send(message)

        await self._app(scope, receive, send_late)
