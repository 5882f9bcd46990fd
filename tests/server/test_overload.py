"""Past its limits the service refuses or pushes back, health still answers, and it recovers."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle, islice

import grpc
import psutil
import psycopg
import pytest

from rolegate.app.context import MOST_WAITING
from rolegate.client import Caller, Unavailable
from rolegate.server.grpc.server import MOST_STREAMS
from rolegate.v1 import policy_pb2 as pb
from rolegate.v1.account_pb2 import RevokeUserRequest
from rolegate.v1.policy_pb2_grpc import PolicyServiceStub
from tests.support.rpc import call
from tests.support.services import health

pytestmark = pytest.mark.anyio

CALLS_ON_A_CONNECTION = 120  # below the server's limit, past which they wait at the client
PATIENCE = 60
KEY = {"user": "mina", "workspace": "acme", "name": "overload"}


@asynccontextmanager
async def connections(server, calls, **settings):
    """A client for each of so many calls at once."""
    async with AsyncExitStack() as stack:
        count = calls // CALLS_ON_A_CONNECTION + 1
        clients = [server.async_client(timeout=PATIENCE, **settings) for _ in range(count)]
        for client in clients:
            await stack.enter_async_context(client)
        yield list(islice(cycle(clients), calls))


async def still_serves(server):
    assert await asyncio.to_thread(health, server) == "SERVING"
    async with server.async_client(timeout=PATIENCE, stream=False) as client:
        assert await client.check(Caller("mina"), "acme", "whoAmI")


def batch(user, size):
    check = {"caller": {"user": user}, "workspace": "acme", "tool": "sendEmail"}
    return pb.BatchCheckInvokeRequest(checks=[check] * size)


async def test_calls_past_the_limit_on_waiting_are_refused_and_the_rest_answered(serve, postgres):
    url = postgres.new_database()
    server, excess = serve("--database", url), 50
    key = Caller(token=call(server.client(), "CreateApiKey", **KEY).token)

    async with connections(server, MOST_WAITING + excess, stream=False) as clients:
        with psycopg.connect(url) as blocker:
            blocker.execute("LOCK TABLE rolegate_api_key")
            checks = [asyncio.create_task(c.check(key, "acme", "whoAmI")) for c in clients]
            for check in islice(asyncio.as_completed(checks), excess):
                with pytest.raises(Unavailable, match="limit of 1,000 waiting") as refused:
                    await check
                assert refused.value.code is grpc.StatusCode.RESOURCE_EXHAUSTED
            async with server.async_client() as streaming:
                with pytest.raises(Unavailable, match="limit of 1,000 waiting"):
                    await streaming.check(key, "acme", "whoAmI")
            await still_serves(server)

        answers = await asyncio.gather(*checks, return_exceptions=True)
        assert sum(not isinstance(a, Exception) and a.allowed for a in answers) == MOST_WAITING
        assert await clients[0].check(key, "acme", "whoAmI")


async def test_a_queue_of_changes_does_not_crowd_out_checks(serve, postgres):
    url = postgres.new_database()
    server = serve("--database", url)
    key = Caller(token=call(server.client(), "CreateApiKey", **KEY).token)
    request = RevokeUserRequest(user="zoe")

    async with connections(server, MOST_WAITING + 1) as clients:
        with psycopg.connect(url) as blocker:
            blocker.execute("LOCK rolegate_api_key IN SHARE MODE")  # which stops writers only
            changes = [asyncio.create_task(c.call(c.accounts.RevokeUser, request)) for c in clients]
            with pytest.raises(Unavailable, match="limit of 1,000 waiting"):
                await next(asyncio.as_completed(changes))
            assert await clients[0].check(key, "acme", "whoAmI")
            for change in changes:
                change.cancel()
            await asyncio.gather(*changes, return_exceptions=True)


async def test_a_burst_waits_its_turn_and_no_call_is_cancelled(shipped):
    def ask(client):
        return asyncio.create_task(client.check(Caller("mina"), "acme", "whoAmI"))

    process = psutil.Process(shipped.process.pid)
    async with connections(shipped, 2400, stream=False) as clients:
        await asyncio.gather(*map(ask, set(clients)))
        process.suspend()  # so that they all arrive at once
        try:
            checks = list(map(ask, clients))
            for _ in range(5):
                await asyncio.sleep(0)
        finally:
            process.resume()
        await still_serves(shipped)
        answers = await asyncio.gather(*checks, return_exceptions=True)

    assert {getattr(answer, "code", None) or answer.allowed for answer in answers} == {True}


async def test_calls_past_the_limit_of_one_connection_wait_and_none_is_refused(shipped):
    async with shipped.async_client(timeout=PATIENCE) as client:
        for _ in range(3):
            answers = await asyncio.gather(*(client.who_am_i(Caller("mina")) for _ in range(500)))
            assert {answer.user for answer in answers} == {"mina"}


async def test_a_stream_past_the_limit_is_refused_until_another_closes(serve):
    server = serve()

    async def opened(client):
        stream = client.policy.WatchPolicy(pb.WatchPolicyRequest())
        await stream.read()
        return stream

    async def status_of_one_more():
        try:
            await extra.check(Caller("mina"), "acme", "whoAmI")
        except Unavailable as error:
            return error.code
        return grpc.StatusCode.OK

    async with connections(server, MOST_STREAMS) as clients, server.async_client() as extra:
        streams = await asyncio.gather(*map(opened, clients))
        assert {await status_of_one_more() for _ in range(50)} == {
            grpc.StatusCode.RESOURCE_EXHAUSTED
        }
        await still_serves(server)

        streams[0].cancel()
        async with asyncio.timeout(PATIENCE):
            while await status_of_one_more() is not grpc.StatusCode.OK:
                pass


async def test_a_client_that_stops_reading_is_no_longer_read_and_loses_nothing(shipped):
    # Far more than the buffers between the two can hold.
    messages, size, written = 400, 200, 0
    users = [f"{number}-{'x' * 240}" for number in range(messages)]

    async def write():
        nonlocal written
        for user in users:
            await stream.write(batch(user, size))
            written += 1
        await stream.done_writing()

    # With the probe, gRPC would let this client's own buffer grow.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    async with (
        grpc.aio.insecure_channel(shipped.address, options) as channel,
        shipped.async_client(timeout=PATIENCE) as other,
    ):
        stream = PolicyServiceStub(channel).StreamCheckInvoke(timeout=PATIENCE)
        writer, before = asyncio.create_task(write()), 0
        # The clock is the server's own work: it answers another client, and reads none of these.
        while not before or written != before:
            before = written
            for _ in range(100):
                assert await other.check(Caller("mina"), "acme", "whoAmI")
        assert written < messages / 2
        await still_serves(shipped)

        answered = [[result.user for result in message.results] async for message in stream]
        await writer
    assert answered == [[user] * size for user in users]


async def test_health_and_other_callers_get_through_a_flood_of_full_batches(shipped):
    request, answered, enough = batch("vera", 1000), asyncio.Event(), False

    async def flood(client):
        for _ in range(1000):
            response = await client.call(client.policy.BatchCheckInvoke, request)
            assert [result.allowed for result in response.results] == [False] * 1000
            answered.set()
            if enough:
                return
        raise AssertionError("the others were starved")

    async with connections(shipped, 16) as clients, asyncio.TaskGroup() as tasks:
        for client in clients:
            tasks.create_task(flood(client))
        await answered.wait()
        await still_serves(shipped)
        enough = True
