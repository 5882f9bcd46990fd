"""What a transport knows about a call, and the limit on calls that wait for the store."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from google.protobuf.descriptor import Descriptor, MethodDescriptor

from rolegate.model import names
from rolegate.model.errors import Exhausted, Outage
from rolegate.store.fairness import Party
from rolegate.store.sql.history import Author

MOST_WAITING = 1000
_FEW = 16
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


def party_of(request: Any, method: MethodDescriptor) -> Party:
    """Returns whose share of the worker a request uses."""
    workspace = getattr(request, "workspace", "")
    urgent = method.name.startswith(("Remove", "Revoke", "Suspend"))
    if method.name == "ChangeMembers":
        kinds = (change.WhichOneof("change") or "" for change in request.changes)
        urgent = all(kind.startswith(("remove", "revoke")) for kind in kinds)
    if hasattr(request, "on_behalf_of") and request.HasField("on_behalf_of"):
        caller = request.on_behalf_of
        return Party(caller.user or hash(caller.token), workspace, urgent=urgent)
    if method.containing_service.name == "AdminService":
        return Party(("operator", workspace), workspace, paced=False)
    # A request with no user, such as an app's refresh, is one of many people's.
    user = getattr(request, "user", "")
    return Party(user, urgent=urgent) if user else Party(("anyone", method.name), paced=False)


class WaitLimit:
    """Limits the calls that wait. Past the limit, it still admits a few of each other person's."""

    def __init__(self) -> None:
        self._waiting = 0
        self._by_person: dict[Hashable, int] = {}

    @asynccontextmanager
    async def slot(self, deadline: float | None, person: Hashable) -> AsyncIterator[float]:
        """Holds one of the slots while the block runs. Raises Exhausted if none is free.

        It raises Outage shortly before the deadline, so that the caller learns the cause instead of
        merely timing out. It yields that time.
        """
        own = self._by_person.get(person, 0)
        if self._waiting >= (2 * MOST_WAITING if own < _FEW else MOST_WAITING):
            raise Exhausted(f"the service is at its limit of {MOST_WAITING:,} waiting requests")
        left = math.inf if deadline is None else deadline - time.monotonic()
        seconds = min(_LONGEST_WAIT, max(left * 0.8, left - 0.5))
        self._waiting += 1
        self._by_person[person] = own + 1
        try:
            async with asyncio.timeout(seconds):
                yield time.monotonic() + seconds
        except TimeoutError:
            raise Outage(
                "the policy or the database did not answer in time; see `rolegate status`"
            ) from None
        finally:
            self._waiting -= 1
            if (own := self._by_person.pop(person)) > 1:
                self._by_person[person] = own - 1
