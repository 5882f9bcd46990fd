"""Races that only a shared event loop can stage exactly."""

import asyncio
import gc
import resource
import threading
import weakref

import pytest
import structlog

from rolegate.store.concurrency import Coalescer
from rolegate.store.files.source import FileSource
from rolegate.store.sql.database import Database
from tests.support.policies import append

pytestmark = pytest.mark.anyio


async def test_a_half_saved_line_is_not_taken_for_a_rule(policies):
    source = FileSource(policies, structlog.get_logger())
    with (policies / "roles.csv").open("a") as file:
        print("g, zoe, role:Owner, acme", end="", file=file, flush=True)
        reading = source.refreshed()
        await asyncio.sleep(0.1)
        print("-test", file=file, flush=True)
    assert (await reading).memberships("zoe") == {"acme-test": ("Owner",)}


async def test_a_request_never_shares_a_probe_that_began_before_it():
    began, may_end, world = asyncio.Event(), asyncio.Event(), ["old"]
    runs = []

    async def probe():
        runs.append(world[0])
        began.set()
        await may_end.wait()
        return runs[-1]

    shared = Coalescer(probe)
    early = shared()
    await began.wait()
    world[0] = "new"
    late = [shared(), shared(), shared()]
    late.pop().cancel()
    may_end.set()
    assert await asyncio.gather(early, *late) == ["old", "new", "new"]
    assert runs == ["old", "new"]


async def test_a_failure_to_read_passes_with_no_file_changing(policies):
    source = FileSource(policies, structlog.get_logger())
    append(policies / "roles.csv", "g, zoe, role:Viewer, acme")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        (outage,) = await asyncio.gather(source.refreshed(), return_exceptions=True)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "Too many open files" in str(outage)
    assert (await source.refreshed()).member("zoe", "acme")


async def test_work_whose_caller_gave_up_is_not_kept_behind_a_stuck_database(tmp_path):
    class Work:
        def __call__(self, _):
            stuck.wait()

    stuck, alive = threading.Event(), weakref.WeakSet()
    with Database(f"sqlite:///{tmp_path}/db") as database:
        database.migrate()
        for _ in range(100):
            alive.add(work := Work())
            reading = asyncio.create_task(database.read(work))
            await asyncio.sleep(0)
            reading.cancel()
            await asyncio.wait([reading])
        gc.collect()
        kept = len(alive)
        stuck.set()
        assert kept < 10
        assert await database.read(lambda _: "answered") == "answered"
