"""Races that only a shared event loop can stage exactly."""

import asyncio

import pytest

from rolegate.store.file_source import FileSource
from rolegate.store.source import SharedRun

pytestmark = pytest.mark.anyio


async def test_a_half_saved_line_is_not_taken_for_a_rule(policies):
    source = FileSource(policies)
    await source.start()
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

    shared = SharedRun(probe)
    early = shared()
    await began.wait()
    world[0] = "new"
    late = [shared(), shared(), shared()]
    late.pop().cancel()
    may_end.set()
    assert await asyncio.gather(early, *late) == ["old", "new", "new"]
    assert runs == ["old", "new"]
