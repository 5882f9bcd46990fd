"""Each person's share of the loop's time. The clock of the budgets moves only when told to."""

import asyncio
import threading
import time
from types import SimpleNamespace

import pytest

from rolegate.common import budgets
from rolegate.mcp import _time_shares
from rolegate.mcp._time_shares import TimeShares, charge, detached, in_thread, wait_for_turn
from rolegate.mcp.proxy.transport import exchange, tokens
from tests.mcp.proxy.test_transport import site  # noqa: F401
from tests.mcp.support import both_revisions, until

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(budgets, "monotonic", lambda: clock.now)
    monkeypatch.setattr(_time_shares, "BURST", 100)  # so that only a test's own charges matter
    monkeypatch.setattr(_time_shares, "_LONGEST_WAIT", 0.01)
    monkeypatch.setattr(_time_shares, "_ABOUT_FOR", 1000)
    return clock


@pytest.fixture
def busy(site, monkeypatch):  # noqa: F811
    """A site on which a call with the argument `costly` uses up its caller's share."""
    run = exchange.Call.run

    async def costing(call, handle, message, *more):
        charge(1000 * ("costly" in (message.params or {}).get("arguments", ())))
        return await run(call, handle, message, *more)

    wait_for, site.waiting = exchange.Exchange.wait_for, []
    monkeypatch.setattr(exchange.Call, "run", costing)
    monkeypatch.setattr(
        exchange.Exchange, "wait_for", lambda *both: site.waiting.append(1) or wait_for(*both)
    )
    return site


async def held_back(busy, client, name):
    before, task = len(busy.waiting), asyncio.create_task(client.call(name))
    await until(lambda: len(busy.waiting) > before)
    return task


@both_revisions
async def test_a_busy_person_waits_with_all_their_apps_and_fails_nothing(busy, clock, revision):
    ana, app, ben = [await busy.client(token, revision) for token in ("ana", "ana.app", "ben")]
    await ben.call("first")
    await ana.call("second", costly=True)
    late = [await held_back(busy, ana, "fourth"), await held_back(busy, app, "fifth")]
    await ben.call("third")
    clock.now += 100
    assert [(await each).status_code for each in late] == [200, 200]
    assert busy.ran == ["first", "second", "third", "fourth", "fifth"]


async def test_people_who_are_alone_or_all_busy_never_wait(busy, monkeypatch):
    monkeypatch.setattr(_time_shares, "_ABOUT_FOR", 0)
    for token in ("ana", "ana", "ben", "ana", "ben"):
        await (await busy.client(token)).call("echo", costly=True)
    assert (len(busy.ran), busy.waiting) == (5, [])


async def test_a_token_that_dies_during_the_wait_is_refused(busy, clock):
    ana, ben = await busy.client("ana"), await busy.client("ben")
    await ben.call("echo")
    await ana.call("echo", costly=True)
    listing = asyncio.create_task(ana.post("tools/list"))
    await until(lambda: busy.waiting)
    busy.verdicts["ana"], clock.now = None, 100
    assert (await listing).status_code == 401


async def test_those_who_wait_stay_within_their_share_of_requests(busy, clock, monkeypatch):
    monkeypatch.setattr(exchange, "MOST_CALLS", 1)
    ana, ben = await busy.client("ana"), await busy.client("ben")
    await ben.call("echo")
    await ana.call("echo", costly=True)
    older, newer = await held_back(busy, ana, "older"), await held_back(busy, ana, "newer")
    assert ((await older).status_code, "did not run" in (await older).text) == (429, True)
    clock.now += 100
    await newer
    assert busy.ran == ["echo", "echo", "newer"]


async def test_a_burst_of_calls_needs_one_verification(site, monkeypatch):  # noqa: F811
    verify, recall_soon, arrived = tokens.Tokens.verify, tokens.Tokens.recall_soon, []

    async def slow(token, params):
        await until(lambda: len(arrived) == 5)
        return await site.verify(token, params)

    def verify_slowly(self, *token):
        self._verify = slow
        return verify(self, *token)

    monkeypatch.setattr(tokens.Tokens, "verify", verify_slowly)
    monkeypatch.setattr(
        tokens.Tokens, "recall_soon", lambda *all: arrived.append(1) or recall_soon(*all)
    )
    ana = await site.client("ana")
    await asyncio.gather(*(ana.call("echo") for _ in range(5)))
    assert (len(site.ran), site.verified) == (5, 1)


@pytest.fixture
async def shares(monkeypatch):
    monkeypatch.setattr(_time_shares, "BURST", 0.005)
    made = TimeShares()
    made.arrive("ben")
    return made


async def test_a_burst_takes_turns_before_its_cost_is_known(shares):
    turns = [shares.arrive("ana") for _ in range(_time_shares._AT_ONCE + 10)]
    assert turns[0] is None
    await asyncio.gather(*turns[-9:])


def as_request(shares, person, work):
    async def request():
        shares.meter().person = person
        return await work()

    return asyncio.create_task(request())


async def block():
    time.sleep(0.01)


async def test_the_tasks_of_a_request_are_charged_only_while_it_lasts(shares):
    async def leave_one_behind():
        return asyncio.create_task(block())

    await as_request(shares, "ana", lambda: asyncio.gather(block()))
    assert shares._budgets.wait("ana")
    left = await as_request(shares, "cat", leave_one_behind)
    shares._budgets._full_at.pop("cat", None)
    await left
    assert not shares._budgets.wait("cat")


async def test_a_persons_background_work_waits_for_their_turn(shares, clock):
    async def notify():
        await block()
        await wait_for_turn()

    async def subscribe():
        return detached(notify())

    notifying = await as_request(shares, "ana", subscribe)
    await until(lambda: "ana" in shares._queues)
    assert not notifying.done()
    clock.now += 100
    await notifying


async def test_one_person_cannot_hold_every_thread_even_by_cancelling(shares):
    release, entered = threading.Event(), []

    def stuck():
        entered.append(1)
        release.wait(20)

    flood = [as_request(shares, "ana", lambda: in_thread(stuck)) for _ in range(40)]
    await until(lambda: len(entered) == 2)
    for request in flood[:20]:
        request.cancel()
    assert await as_request(shares, "ben", lambda: in_thread(lambda: len(entered))) == 2
    release.set()
    await asyncio.gather(*flood[20:])
