"""Connections age, so that clients spread over new replicas, and no check notices."""

import asyncio

import psutil
import pytest

from rolegate.client import Caller, _stream
from rolegate.v1.policy_pb2 import WatchPolicyRequest
from tests.support.metrics import scrape
from tests.support.policies import edit
from tests.support.processes import eventually

pytestmark = pytest.mark.anyio

MINA = (Caller("mina"), "acme", "whoAmI")


def connections(server):
    found = psutil.Process(server.process.pid).net_connections()
    return {each.raddr.port for each in found if each.status == psutil.CONN_ESTABLISHED}


@pytest.mark.parametrize("moves", [4, pytest.param(150, marks=pytest.mark.soak)])
async def test_busy_clients_move_to_new_connections_and_no_check_fails(serve, monkeypatch, moves):
    monkeypatch.setattr(_stream, "_LIFETIME", 0.02)
    server = serve("--max-connection-age", 0.03, "--metrics", "127.0.0.1:0")

    async def keep_asking(check):
        seen = set()

        async def ask():
            while len(seen) < moves:
                assert await check(*MINA)

        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            for _ in range(8):
                tasks.create_task(ask())
            while len(seen) < moves:
                seen |= connections(server)
                await asyncio.sleep(0.01)
        # The client is still open, and yet it has let go of every old connection.
        await asyncio.to_thread(eventually, lambda: not connections(server))

    for stream in (True, False):
        async with server.async_client(stream=stream) as client:
            await keep_asking(client.check)
    blocking = server.client()
    await keep_asking(lambda *question: asyncio.to_thread(blocking.check, *question))
    assert not [name for name, *_ in scrape(server) if "failures" in name]


async def test_a_watch_and_a_stream_of_checks_outlive_their_connections_age(serve, policies):
    server = serve("--policies", policies, "--max-connection-age", 0.03)
    async with server.async_client() as client, asyncio.timeout(60):
        watch = client.policy.WatchPolicy(WatchPolicyRequest())  # `client.watch` would reconnect
        assert (await watch.read()).everyone
        assert await client.check(*MINA)
        seen = set()
        while len(seen) < 5:
            await client.who_am_i(Caller("mina"), "acme")
            seen |= connections(server)
        edit(policies / "roles.csv", "mina, role:Member", "mina, role:Viewer")
        assert (await watch.read()).users == ["mina"]
        assert await client.check(*MINA)
