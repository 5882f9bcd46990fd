"""How counts and waiting calls are kept: exactly, within bounds, and out of others' way."""

import asyncio
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
import structlog

from rolegate.app.application import Application
from rolegate.client import Caller as ClientCaller
from rolegate.embedded import Engine
from rolegate.model.callers import Caller
from rolegate.model.errors import Exhausted, Outage
from rolegate.model.rates import Rate
from rolegate.model.request import Request
from rolegate.store.calls import counts, store
from rolegate.store.calls.counts import SECOND, Counted, ProcessCounts
from rolegate.store.sql.database import Database
from rolegate.store.sql.locks import Lock
from tests.support import payments
from tests.support.payments import LARGE, ask, codes, waiting
from tests.support.policies import edit
from tests.support.rpc import fails
from tests.support.services import sql
from tests.support.templates import migrated

pytestmark = pytest.mark.anyio

MINA = Counted("acme", "mina", "mail")


@pytest.fixture
def folder(tmp_path):
    return payments.write(tmp_path / "policy")


class Service:
    """An application with no background jobs, which notes what it logs and announces."""

    def __init__(self, folder, url):
        self.url, self.logged, self.announced = url, [], []
        self.app = Application(
            folder,
            url,
            structlog.get_logger(),
            observers=[lambda _, outcomes: self.logged.extend(map(_code, outcomes))],
            on_waiting=self.announced.append,
        )

    async def check(self, *tools, user="mina", until=None):
        requests = [Request(Caller(user), "acme", tool, LARGE, selectors=None) for tool in tools]
        return [*map(_code, (await self.app.checks.decide_all(requests, None, until))[1])]


def _code(decision):
    return "allowed" if decision else decision.refusal.code


@pytest.fixture
async def service(folder, database):
    with closing((made := Service(folder, migrated(database))).app):
        yield made


def test_both_kinds_of_count_agree_with_a_list_of_every_call(tmp_path, monkeypatch):
    chance, rates = random.Random(1), [Rate(3, "second"), Rate(10, "minute")]
    now, allowed, in_process = 0, [], ProcessCounts()
    monkeypatch.setattr(counts, "monotonic_ns", lambda: now * 1000)
    monkeypatch.setattr(counts, "MOST_CALLS", 10)
    with Database(migrated(f"sqlite:///{tmp_path}/db")) as database, database.writing() as stored:
        for _ in range(300):
            now += chance.choice([0, 1, SECOND // 2, SECOND, 20 * SECOND])
            tally = counts.load(stored, MINA, rates, calls := chance.randint(1, 5), now)
            for _ in range(calls):
                fits = all(
                    sum(time > now - rate.seconds * SECOND for time in allowed) < rate.calls
                    for rate in rates
                )
                wait = tally.wait(rates)
                assert (wait is None, wait) == (fits, in_process.wait(MINA, rates, count=True))
                if fits:
                    tally.add()
                    allowed.append(now)
            counts.save(stored, MINA, tally)
        assert stored.exec_driver_sql("SELECT count(*) FROM rolegate_counted_call").scalar() == 10
    assert 100 < len(allowed) < 600


def test_a_full_process_fails_calls_and_forgets_only_what_is_past(monkeypatch):
    now, rates, in_process = 0, [Rate(1, "minute")], ProcessCounts()
    monkeypatch.setattr(counts, "monotonic_ns", lambda: now * 1000)
    monkeypatch.setattr(counts, "MOST_IN_PROCESS", 1)
    kim = MINA._replace(user_id="kim")
    assert not in_process.wait(MINA, rates, count=True)
    now = 59 * SECOND
    with pytest.raises(Exhausted):
        in_process.wait(kim, rates, count=True)
    assert in_process.wait(MINA, rates, count=True).seconds == 1
    now = 61 * SECOND
    assert not in_process.wait(kim, rates, count=True)


def test_an_engine_with_no_database_counts_but_cannot_ask(folder):
    with Engine(folder) as engine, ThreadPoolExecutor(8) as threads:
        assert codes(engine, 21, "bulk", probe=True) == ["allowed"] * 21
        answers = threads.map(
            engine.check, [ClientCaller("mina")] * 80, ["acme"] * 80, ["bulk"] * 80
        )
        assert Counter(map(_code, answers)) == {"allowed": 20, "rate_limited": 60}
        assert "no database here, so nobody could" in ask(engine, "refund", LARGE).refusal.message
        with fails("FAILED_PRECONDITION", "database"):
            waiting(engine)


async def test_observers_see_final_verdicts_and_a_call_is_announced_once(service):
    told = await service.check("refund", "ping", "ping", "refund") + await service.check("refund")
    assert told == service.logged
    assert told == ["approval_required", "allowed", "rate_limited", *["approval_required"] * 2]
    assert [(one.user, one.tool, one.approver_permissions) for one in service.announced] == [
        ("mina", "refund", ["approve"])
    ]


async def test_a_batch_uses_up_nothing_after_its_stop(service):
    assert await service.check("mail", "mail", "refund", until=True) == ["allowed"]
    told = await service.check("ping", "ping", "mail", "refund", until=False)
    assert told == ["allowed", "rate_limited"]
    told = await service.check("ping", "mail", "mail", until=True)
    assert told == ["rate_limited", "allowed"]
    assert await service.check("mail", "mail") == ["allowed", "rate_limited"]
    assert not service.announced


async def test_an_edited_limit_counts_the_earlier_calls(service, folder):
    await service.check(*["mail"] * 3)
    sql(service.url, f"UPDATE rolegate_counted_call SET time_us = time_us - {7200 * SECOND}")
    await service.app.spending.prune()
    edit(folder / "catalog.toml", "3/hour", "4/day")
    assert await service.check("mail", "mail") == ["allowed", "rate_limited"]


async def test_only_old_rows_are_pruned(service, monkeypatch):
    monkeypatch.setattr(store, "_PRUNED_AT_ONCE", 2)
    for user in ("mina", "kim"):
        await service.check("mail", "mail", "mail", "refund", user=user)
    sql(
        service.url,
        f"UPDATE rolegate_counted_call SET time_us = time_us - {counts.KEPT_FOR} "
        "WHERE user_id = 'kim'",
        "UPDATE rolegate_waiting_call SET expire_time = create_time WHERE user_id = 'kim'",
    )
    await service.app.spending.prune()
    both = "SELECT user_id FROM rolegate_counted_call UNION ALL SELECT user_id FROM "
    assert sql(service.url, both + "rolegate_waiting_call") == [("mina",)] * 4


async def test_a_failing_store_is_an_outage_for_the_tools_that_need_it(service):
    sql(service.url, "DROP TABLE rolegate_counted_call", "DROP TABLE rolegate_waiting_call")
    for tool in ("mail", "refund"):
        with pytest.raises(Outage):
            await service.check(tool)
    assert not service.logged
    assert await service.check("read") == ["allowed"]


async def test_the_queries_of_a_check_do_not_depend_on_the_calls_before_it(service):
    queries = []

    def note(_, __, statement, *___):
        if "_call" in statement:
            queries.append(statement)

    async def cost(*tools):
        queries.clear()
        await service.check(*tools)
        return len(queries)

    sa.event.listen(service.app._database.engine, "before_cursor_execute", note)
    assert await cost("read") == 0
    await cost(*["bulk"] * 20)
    assert await cost("bulk") == await cost(*["bulk"] * 500) == 2


async def test_a_refused_flood_takes_no_lock_that_others_need(service):
    await service.check("ping", "refund")
    with Database(service.url) as other, other.writing(Lock.RULES):
        told = await asyncio.wait_for(service.check("ping", "refund"), 20)
        assert told == ["rate_limited", "approval_required"]


async def test_one_persons_lock_and_the_global_ones_delay_no_other_count(folder, postgres):
    with (
        closing((service := Service(folder, url := migrated(postgres.new_database()))).app),
        Database(url) as other,
        other.writing(Lock.RULES),
        other.writing(Lock.CREDENTIALS),
    ):
        with other.writing("acme\nmina"):
            flood = asyncio.gather(*(service.check("mail") for _ in range(10)))
            told = await asyncio.wait_for(service.check("mail", "refund", user="kim"), 20)
            assert (told, flood.done()) == (["allowed", "approval_required"], False)
        assert (await flood).count(["allowed"]) == 3
