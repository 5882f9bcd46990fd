"""What a transport knows about a call, and the limit on calls that wait for the store."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from google.protobuf.descriptor import Descriptor

from rolegate.model import names
from rolegate.model.errors import Exhausted, Outage
from rolegate.store.sql.history import Author

MOST_WAITING = 1000
_LONGEST_WAIT = 30.0


class _Authored(Protocol):
    actor: str

    @property
    def DESCRIPTOR(self) -> Descriptor: ...


@dataclass(slots=True)
class CallContext:
    deadline: float | None  # on the clock of time.monotonic()
    sender: str = ""  # for the history: the "account" or "admin" token, or "embedded"
    traceparent: str = ""

    def author(self, request: _Authored) -> Author:
        """Returns the author for the history. Its action is the name of the RPC."""
        action = request.DESCRIPTOR.name.removesuffix("Request")
        return Author(action, self.sender, request.actor and names.label(request.actor, "actor"))


class WaitLimit:
    def __init__(self) -> None:
        self._waiting = 0

    @asynccontextmanager
    async def slot(self, deadline: float | None) -> AsyncIterator[None]:
        """Holds one of the slots while the block runs. Raises Exhausted if none is free.

        It raises Outage shortly before the deadline, so that the caller learns the cause instead of
        merely timing out.
        """
        if self._waiting >= MOST_WAITING:
            raise Exhausted(f"the service is at its limit of {MOST_WAITING:,} waiting requests")
        left = math.inf if deadline is None else deadline - time.monotonic()
        seconds = min(_LONGEST_WAIT, max(left * 0.8, left - 0.5))
        self._waiting += 1
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise Outage(
                "the policy or the database did not answer in time; see `rolegate status`"
            ) from None
        finally:
            self._waiting -= 1
