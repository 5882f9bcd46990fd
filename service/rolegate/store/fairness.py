"""Shares out a worker's time, so that one person or customer cannot keep the others waiting.

Every request but a check has a ticket, which is charged for the time that its work takes in a
thread. A party that has spent more than its share rests before its next piece of work. Taking turns
would not be enough: a thread that is always busy slows every check, since they share one
interpreter, and a lock that is always held makes every change wait for the one before.

Time is charged only while others are using the worker too, so someone who is alone has all of it.
A long hold on a lock is always charged, since it also delays other workers and replicas.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic, thread_time
from typing import TypeVar

from rolegate.common.budgets import Budgets
from rolegate.common.semaphores import Semaphores
from rolegate.model.decision import Refused
from rolegate.model.errors import Exhausted

_T = TypeVar("_T")

SHARE = 0.15  # of the time, for one person and for one workspace
_SMALL_SHARE = 0.02  # which a person keeps when others have used up their workspace's
_BURST = 0.25  # seconds of work that need no rest
_LONGEST_REST = 3.0  # less than a client's usual timeout
_GRACE = 1.0  # the rest that an urgent request may skip
_REQUEST = 0.001  # seconds, roughly what a request costs outside the threads
_QUICK = 0.05  # seconds, within which an ordinary transaction ends
_MARGIN = 0.1  # a request gives up resting this long before its deadline, so that it can say why
_BUSY_FOR = 10.0  # seconds for which a worker counts as shared, after two parties have met


@dataclass(slots=True)
class Party:
    """Whose request it is. `person` can also name a program, such as a workspace's SCIM client."""

    person: Hashable
    workspace: str = ""
    paced: bool = True  # the operator and front ends take turns too, but never have to rest
    urgent: bool = False  # the request takes access away


class Fairness:
    def __init__(self) -> None:
        self.running: Counter[Hashable] = Counter()  # requests, by person
        self._shared_until = 0.0
        self._entrances = Semaphores()
        self._people = Budgets(SHARE, _BURST, _LONGEST_REST)
        self._workspaces = Budgets(SHARE, _BURST, _LONGEST_REST)
        self._small = Budgets(_SMALL_SHARE, _BURST / 4, _LONGEST_REST * 10)

    def note_meeting(self) -> None:
        """Call it when a check arrives while requests are `running`. Any thread may."""
        self._shared_until = monotonic() + _BUSY_FOR

    @asynccontextmanager
    async def ticket(self, party: Party, deadline: float) -> AsyncIterator[None]:
        """Makes the block's work count as the party's. Raises Exhausted if it rests too long."""
        person, ticket = party.person, Ticket(self, party, deadline - _MARGIN)
        self.running[person] += 1
        if len(self.running) > 1:
            self.note_meeting()
        token = TICKET.set(ticket)
        try:
            async with self._entrances.of(person):
                await ticket.rest()
                self.charge(ticket, _REQUEST)
            yield
        except Refused:  # or a stranger could use up a workspace's share
            self._workspaces.spend(party.workspace, -ticket.spent)
            raise
        finally:
            TICKET.reset(token)
            self.running[person] -= 1
            if not self.running[person]:
                del self.running[person]

    def charge(self, ticket: "Ticket", seconds: float, *, always: bool = False) -> None:
        party = ticket.party
        if party.paced and (always or monotonic() < self._shared_until):
            ticket.spent += seconds
            self._people.spend(party.person, seconds)
            self._small.spend(party.person, seconds)
            if party.workspace:
                self._workspaces.spend(party.workspace, seconds)

    def rest_due(self, ticket: "Ticket") -> float:
        """Returns the seconds that a request must rest. It never rests for its own work."""
        if not (party := ticket.party).paced:
            return 0
        shared = min(self._workspaces.wait(party.workspace), self._small.wait(party.person))
        due = max(self._people.wait(party.person), shared) - ticket.spent / SHARE
        return due - _GRACE if party.urgent else due


@dataclass(slots=True)
class Ticket:
    _fairness: Fairness
    party: Party
    deadline: float  # on the clock of time.monotonic()
    spent: float = 0.0  # seconds

    async def rest(self) -> None:
        while (seconds := self._fairness.rest_due(self)) > 0:
            if (left := self.deadline - monotonic()) <= 0:
                raise Exhausted(
                    "this caller or workspace has used its share of the service's time; "
                    "send fewer requests at once, and try again in a few seconds"
                )
            await asyncio.sleep(min(seconds, left))

    def charge_for(self, work: "Work") -> None:
        self._fairness.charge(self, work.cost, always=work.held_lock_long)


@dataclass(slots=True)
class Work:
    """Measures one piece of work in its thread."""

    cost: float = 0.0  # seconds
    held_lock_long: bool = False
    locked_at: float | None = None

    def run(self, function: Callable[[], _T]) -> _T:
        _WORK.set(self)
        began, cpu = monotonic(), thread_time()
        try:
            return function()
        finally:
            # A short wait may be someone else's doing, but a long one is for a query. Time under a
            # lock counts too, as far as the work's own statements can explain it.
            used, elapsed = thread_time() - cpu, monotonic() - (self.locked_at or began)
            held = min(elapsed, 2 * used) if self.locked_at else 0
            self.cost = max(used, held, overtime := elapsed - _QUICK)
            self.held_lock_long = self.locked_at is not None and overtime > 0


TICKET: ContextVar[Ticket | None] = ContextVar("ticket", default=None)  # in a request's task
_WORK: ContextVar[Work | None] = ContextVar("work", default=None)  # in the thread that does it


def note_lock_taken() -> None:
    if work := _WORK.get():
        work.locked_at = monotonic()


def note_person(user: str) -> None:
    """Charges the rest of a request to the owner of its key or app, who may have many."""
    if user and (ticket := TICKET.get()):
        ticket.party.person = user
