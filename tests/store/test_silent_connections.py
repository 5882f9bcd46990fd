"""A pooler or a sidecar stops carrying the open connections to PostgreSQL, while new ones work."""

import asyncio
import threading
from contextlib import AsyncExitStack, closing

import psycopg
import pytest

from rolegate.model.errors import Outage
from rolegate.store.sql import watchdog
from rolegate.store.sql.database import Database
from rolegate.store.sql.direct import connect_directly
from rolegate.store.sql.locks import Lock
from tests.mcp.support import until
from tests.support.cable import Cable
from tests.support.postgres import pgbouncer
from tests.support.services import sql
from tests.support.templates import migrated

pytestmark = pytest.mark.anyio

KEYS = "SELECT count(*) FROM rolegate_api_key"
NEVER = 30  # seconds; it only ends a test that would hang


@pytest.fixture(scope="module")
def pooler(postgres):
    with pgbouncer(postgres) as port:
        yield port


@pytest.fixture
def url(postgres):
    migrated(url := postgres.new_database())
    return url


@pytest.fixture(params=["directly", "through pgbouncer"])
async def wired(request, postgres, pooler, url, monkeypatch):
    """A Database, a direct connection to it, and the cable that both use."""
    monkeypatch.setattr(watchdog, "_QUIET", 0.15)
    monkeypatch.setattr(watchdog, "_GRACE", 0.08)
    port = postgres.port if request.param == "directly" else pooler
    async with AsyncExitStack() as stack:
        cable = await stack.enter_async_context(Cable(f"127.0.0.1:{port}"))
        database = Database(url.replace(f"127.0.0.1:{postgres.port}", cable.address))
        stack.push_async_callback(asyncio.to_thread, database.close)
        yield database, stack.enter_context(closing(connect_directly(database, NEVER))), cable


def count_keys(connection):
    return connection.exec_driver_sql(KEYS).scalar_one()


def backends(url, condition="true"):
    others = "datname = current_database() AND application_name ^@ 'rolegate'"
    return {
        pid
        for (pid,) in sql(url, f"SELECT pid FROM pg_stat_activity WHERE {others} AND {condition}")
    }


async def test_every_user_comes_back_and_no_backend_is_left_behind(wired, url, request):
    database, direct, cable = wired

    def append():
        with database.appending() as connection:
            return count_keys(connection)

    async def use_all():
        writes = [database.write(count_keys, lock) for lock in Lock]
        work = direct.ask(KEYS), database.read(count_keys), asyncio.to_thread(append), *writes
        async with asyncio.timeout(NEVER):
            assert await asyncio.gather(*work) == [[("0",)], 0, 0, 0, 0]

    await use_all()
    before = backends(url)
    cable.silence()
    await use_all()
    if "directly" in request.node.name:  # pgbouncer keeps its own
        for _ in range(8):  # the pool replaces each connection when its turn comes
            await database.read(count_keys)
        await until(lambda: not before & backends(url))


async def test_a_transaction_that_goes_silent_is_undone_and_frees_its_lock(wired, url):
    database, _, cable = wired
    sql(url, "CREATE TABLE notes (text text)")

    def write(connection):
        connection.exec_driver_sql("INSERT INTO notes VALUES ('half made')")
        cable.silence()

    async with asyncio.timeout(NEVER):
        with pytest.raises(Outage, match="went silent"):
            await database.write(write, Lock.RULES)
        assert await database.write(count_keys, Lock.RULES) == 0
    assert sql(url, "SELECT * FROM notes") == []


async def test_statements_that_wait_for_a_lock_get_their_answers_on_the_same_backends(wired, url):
    database, direct, _ = wired
    with psycopg.connect(url) as dba:
        dba.execute("LOCK rolegate_api_key")
        work = asyncio.gather(direct.ask(KEYS), database.read(count_keys))
        await until(lambda: len(backends(url, "wait_event_type = 'Lock'")) == 2)
        waiting = backends(url, "wait_event_type = 'Lock'")
        for _ in range(3):
            last = database.watchdog.last_look
            await until(lambda last=last: database.watchdog.last_look is not last)
        assert backends(url, "wait_event_type = 'Lock'") == waiting
    assert await work == [[("0",)], 0]


async def test_a_query_that_times_out_leaves_no_backend_waiting_for_the_lock(wired, url):
    with psycopg.connect(url) as dba, closing(connect_directly(wired[0], NEVER)) as direct:
        await direct.ask(KEYS)
        dba.execute("LOCK rolegate_api_key")
        direct._patience = 0.1
        with pytest.raises(Outage, match="did not answer in time"):
            await direct.ask(KEYS)
        await until(lambda: not backends(url, "wait_event_type = 'Lock'"))


async def test_a_long_statement_ends_when_its_caller_has_gone(database):
    migrated(database)
    endless = """WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1e10)
        SELECT count(*) FROM n"""
    began, ended = threading.Event(), threading.Event()

    def read(connection):
        cursor = connection.connection.cursor()  # SQLAlchemy would refuse to begin the statement
        began.set()
        try:
            cursor.execute(endless)
        finally:
            ended.set()

    with Database(database) as opened:
        reading = asyncio.create_task(opened.read(read))
        await until(began.is_set)
        reading.cancel()
        await until(ended.is_set)
        assert await asyncio.gather(*(opened.read(count_keys) for _ in range(4))) == [0] * 4


@pytest.mark.soak
async def test_it_closes_although_the_database_hangs_in_a_read(postgres, url):
    database = Database(url)
    await database.read(count_keys)
    with postgres.hung():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(database.read(count_keys), 0.2)
        await asyncio.wait_for(asyncio.to_thread(database.close), NEVER)
