"""People and workspaces take turns at the threads, and one that uses too much time rests."""

import asyncio
import threading
from time import monotonic, thread_time

import pytest

from rolegate.app.context import MOST_WAITING, WaitLimit
from rolegate.model.decision import Refusal, Refused
from rolegate.model.errors import Exhausted
from rolegate.store import fairness
from rolegate.store.concurrency import Threads
from rolegate.store.fairness import Fairness, Party

pytestmark = pytest.mark.anyio

OLGA, ADAM, GINA = ("olga", "acme"), ("adam", "acme"), ("gina", "globex")


class Worker:
    def __init__(self, threads):
        self.fairness, self.threads = Fairness(), Threads(threads, "test")

    async def ask(self, who, *steps, patience=60, **kind):
        async with self.fairness.ticket(Party(*who, **kind), monotonic() + patience):
            return [await self.threads.run(step) for step in steps]

    async def must_rest(self, who, **kind):
        """A request with no time to spare fails if, and only if, it has to rest."""
        try:
            await self.ask(who, list, patience=0, **kind)
        except Exhausted:
            return True
        return False


@pytest.fixture
def worker(request):
    worker = Worker(getattr(request, "param", 4))
    yield worker
    worker.threads.close()


@pytest.fixture
def spend(monkeypatch):
    """`spend(seconds)` is work that seems to take that much CPU."""
    extra = threading.local()
    monkeypatch.setattr(fairness, "thread_time", lambda: thread_time() + getattr(extra, "s", 0))
    return lambda seconds: lambda: setattr(extra, "s", getattr(extra, "s", 0) + seconds)


@pytest.mark.parametrize("worker", [1], indirect=True)
async def test_a_backlog_is_ahead_of_others_by_only_a_turn(worker):
    order, go = [], threading.Event()

    def ask(who):
        work = worker.ask(who, lambda: go.wait() and order.append(who), paced=False)
        return asyncio.create_task(work)

    crowd = [(f"puppet{number}", "initech") for number in range(20)]
    asked = [*map(ask, [OLGA] * 20 + crowd + [ADAM, GINA])]
    await asyncio.sleep(0)
    go.set()
    await asyncio.gather(*asked)
    assert order.index(GINA) <= 2
    assert order[: order.index(ADAM)].count(OLGA) == 1


async def test_stuck_work_of_one_person_or_workspace_leaves_a_thread_for_others(worker):
    go = threading.Event()
    stuck = [asyncio.create_task(worker.ask(OLGA, go.wait)) for _ in range(9)]
    try:
        await asyncio.sleep(0)
        assert await worker.ask(ADAM, list) == [[]]
        stuck += [asyncio.create_task(worker.ask(ADAM, go.wait)) for _ in range(9)]
        await asyncio.sleep(0)
        assert await worker.ask(GINA, list) == [[]]
    finally:
        go.set()
    await asyncio.gather(*stuck)


async def test_someone_who_is_alone_never_rests(worker, spend):
    await worker.ask(OLGA, spend(9))
    assert not await worker.must_rest(OLGA)


async def test_heavy_work_among_others_delays_only_that_persons_next_request(worker, spend):
    worker.fairness.note_meeting()
    await worker.ask(OLGA, spend(9), spend(9), patience=0)
    assert await worker.must_rest(OLGA)
    assert await worker.must_rest(("olga", "globex"))
    assert not await worker.must_rest(ADAM)
    assert not await worker.must_rest(GINA)
    assert not await worker.must_rest(("operator", "acme"), paced=False)


async def test_a_workspace_gains_little_by_having_many_people(worker, spend):
    worker.fairness.note_meeting()
    for number in range(8):
        await worker.ask((f"puppet{number}", "acme"), spend(0.2))
    await worker.ask(GINA, spend(0.2))
    assert await worker.must_rest(("puppet7", "acme"))
    assert not await worker.must_rest(GINA)


async def test_strangers_do_not_use_up_a_workspaces_share(worker, spend):
    def refuse():
        raise Refused(Refusal("not_a_member", "No."))

    worker.fairness.note_meeting()
    await worker.ask(ADAM, spend(0.2))
    for number in range(8):
        with pytest.raises(Refused):
            await worker.ask((f"stranger{number}", "acme"), spend(9), refuse)
    assert not await worker.must_rest(ADAM)


async def test_a_removal_goes_ahead_of_a_rest_but_a_flood_of_them_does_not(worker, spend):
    worker.fairness.note_meeting()
    await worker.ask(OLGA, spend(0.39))
    assert not await worker.must_rest(OLGA, urgent=True)
    await worker.ask(OLGA, spend(9), urgent=True)
    assert await worker.must_rest(OLGA, urgent=True)


async def test_a_long_hold_on_a_lock_is_charged_although_nobody_else_is_here(worker, spend):
    def hold():
        fairness.note_lock_taken()
        spend(9)()
        threading.Event().wait(0.06)

    await worker.ask(OLGA, hold)
    assert await worker.must_rest(OLGA)


async def test_one_person_cannot_take_all_the_room_to_wait():
    limit, go = WaitLimit(), asyncio.Event()

    async def wait(person):
        async with limit.slot(None, person):
            await go.wait()

    waiting = [asyncio.create_task(wait(name)) for name in ["olga"] * (MOST_WAITING + 1) + ["gina"]]
    await asyncio.sleep(0)
    go.set()
    *admitted, excess, other = await asyncio.gather(*waiting, return_exceptions=True)
    assert (set(admitted), type(excess), other) == ({None}, Exhausted, None)
