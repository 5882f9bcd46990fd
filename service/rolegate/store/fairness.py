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
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from weakref import WeakValueDictionary

from rolegate.common.budgets import Budgets
from rolegate.model.decision import Refused
from rolegate.model.errors import Exhausted

SHARE = 0.15  # of the time, for one person and for one workspace
_SMALL_SHARE = 0.02  # which a person keeps when others have used up their workspace's
_BURST = 0.25  # seconds of work that need no rest
_LONGEST_REST = 3.0  # less than a client's usual timeout
_REQUEST = 0.001  # seconds, roughly what a request costs outside the threads
_LONG_HOLD = 0.03
_MARGIN = 0.1  # a request gives up resting this long before its deadline, so that it can say why
_BUSY_FOR = 10.0  # seconds for which a worker counts as shared, after two parties have met


@dataclass(slots=True)
class Party:
    """Whose request it is. `person` can also name a program, such as a workspace's SCIM client."""

    person: Hashable
    workspace: str = ""
    paced: bool = True  # the operator and front ends take turns too, but never have to rest


class Semaphores:
    """A semaphore for each name, which lasts for as long as someone holds it or waits for it."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._in_use: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    def of(self, name: Hashable) -> asyncio.Semaphore:
        return self._in_use.setdefault(name, asyncio.Semaphore(self._count))


class Fairness:
    def __init__(self) -> None:
        self.running: Counter[Hashable] = Counter()  # requests, by person
        self._shared_until = 0.0
        self._entrances = Semaphores(1)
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
        return max(self._people.wait(party.person), shared) - ticket.spent / SHARE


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

    @contextmanager
    def working(self) -> Iterator["Work"]:
        yield (work := Work(monotonic()))
        seconds = monotonic() - work.began
        self._fairness.charge(self, seconds, always=work.holds_lock and seconds > _LONG_HOLD)


@dataclass(slots=True)
class Work:
    began: float
    holds_lock: bool = False


TICKET: ContextVar[Ticket | None] = ContextVar("ticket", default=None)  # in a request's task
WORK: ContextVar[Work | None] = ContextVar("work", default=None)  # in the thread that does it


def note_lock_taken() -> None:
    """Starts the work's clock again, since the wait for a lock was someone else's doing."""
    if work := WORK.get():
        work.began, work.holds_lock = monotonic(), True


def note_person(user: str) -> None:
    """Charges the rest of a request to the owner of its key or app, who may have many."""
    if user and (ticket := TICKET.get()):
        ticket.party.person = user
