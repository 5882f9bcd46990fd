"""The async client's stream: many checks share it, and each has a fate of its own."""

import asyncio
import gc
import socket
import traceback

import pytest
from grpc import StatusCode

from rolegate.client import AsyncClient, Caller, InvalidRequest, RolegateError
from rolegate.client._stream import _MAX_WAITING, _WINDOW
from rolegate.v1.policy_pb2 import BatchCheckInvokeResponse
from tests.client.scripted import bounded, scripted
from tests.support.rpc import SUPPORT

pytestmark = pytest.mark.anyio

NEVER = 100  # a deadline that no test reaches
SOON = 0.01
# 100 KB, so that about ten checks fill a message.
BULKY = [("a" * 990 + "@acme.example", "read")] * 100


@pytest.fixture
async def service():
    async with scripted() as service:
        yield service


@pytest.fixture
async def client(service):
    async with AsyncClient(service.address, timeout=NEVER) as client:
        yield client


def ask(client, *users, **more):
    checks = [asyncio.create_task(client.check(Caller(u), "acme", "tool", **more)) for u in users]
    for check in checks:  # some are left to fail when the client closes, which is no fault
        check.add_done_callback(lambda done: done.cancelled() or done.exception())
    return checks


def many(count):
    return [f"{('ok', 'no')[number % 2]}{number}" for number in range(count)]


async def outcomes(checks):
    """For each, the user and verdict that came back, or the status of its failure."""
    found = await bounded(asyncio.gather(*checks, return_exceptions=True))
    assert not [f for f in found if isinstance(f, BaseException) and not hasattr(f, "code")]
    return [f.code if isinstance(f, RolegateError) else (f.user, f.allowed) for f in found]


def answers_to(*users):
    return [(user, user.startswith("ok")) for user in users]


async def answer_messages(service, checks):
    """Until that many checks have come. Gives the users of each message."""
    seen = []
    while sum(map(len, seen)) < checks:
        message = await service.message()
        seen.append(message.users)
        await message.answer()
    return seen


async def fill_window(client, service, **more):
    """After this, nothing is sent until the service answers."""
    checks, messages = [], []
    for user in many(_WINDOW):
        checks += ask(client, user, **more)
        messages.append(await service.message())
    return checks, messages


async def still_works(client, service):
    checks = ask(client, "ok-again", timeout=NEVER)
    assert await answer_messages(service, 1) == [["ok-again"]]
    assert await outcomes(checks) == answers_to("ok-again")


async def test_waiting_checks_go_as_one_message_and_each_gets_its_own_answer(client, service):
    checks = ask(client, *many(50))

    assert await answer_messages(service, 50) == [many(50)]
    assert await outcomes(checks) == answers_to(*many(50))


async def test_a_check_waits_neither_for_company_nor_for_the_answer_before_it(client, service):
    _, messages = await fill_window(client, service)

    assert [message.users for message in messages] == [[user] for user in many(_WINDOW)]


async def test_checks_that_arrive_while_the_service_is_behind_travel_together(client, service):
    _, messages = await fill_window(client, service)
    for user in many(20):
        ask(client, user)
        for _ in range(5):
            await asyncio.sleep(0)
    await messages[0].answer()

    assert (await service.message()).users == many(20)


@pytest.mark.parametrize(
    ("count", "resolved", "sizes"), [(2500, (), [1000, 1000, 500]), (25, BULKY, [10, 10, 5])]
)
async def test_no_message_is_past_a_limit(client, service, count, resolved, sizes):
    checks = ask(client, *many(count), resolved=resolved)

    assert list(map(len, await answer_messages(service, count))) == sizes
    assert await outcomes(checks) == answers_to(*many(count))


async def test_a_deadline_fails_its_own_check_alone(client, service):
    held, messages = await fill_window(client, service)
    hasty, patient = ask(client, "ok-hasty", timeout=SOON), ask(client, "no-patient")
    assert await outcomes(hasty) == [StatusCode.DEADLINE_EXCEEDED]
    for message in messages:
        await message.answer()

    assert await answer_messages(service, 1) == [["no-patient"]]
    assert await outcomes(held + patient) == answers_to(*many(_WINDOW), "no-patient")


async def test_a_check_may_have_a_longer_deadline_than_its_client(service):
    async with AsyncClient(service.address, timeout=SOON) as client:
        held, messages = await fill_window(client, service, timeout=NEVER)
        for _ in range(2):
            assert await outcomes(ask(client, "ok-hasty")) == [StatusCode.DEADLINE_EXCEEDED]
        for message in messages:
            await message.answer()

        assert await outcomes(held) == answers_to(*many(_WINDOW))


async def test_an_unsent_check_moves_on_from_a_stream_that_stops_answering(service):
    async with AsyncClient(service.address, timeout=0) as client:
        held, _ = await fill_window(client, service, timeout=NEVER)
        unsent = ask(client, "ok-unsent", timeout=NEVER)
        await asyncio.sleep(0)
        for check in held:
            check.cancel()

        assert await answer_messages(service, 1) == [["ok-unsent"]]
        assert await outcomes(unsent) == answers_to("ok-unsent")


async def test_an_old_stream_gets_its_answers_while_unsent_checks_move_on(client, service):
    held, messages = await fill_window(client, service)
    unsent = ask(client, "ok-unsent")
    await asyncio.sleep(0)
    client._streams["users"]._age()

    assert await answer_messages(service, 1) == [["ok-unsent"]]
    assert await outcomes(unsent) == answers_to("ok-unsent")
    for message in messages:
        await message.answer()
    assert await outcomes(held) == answers_to(*many(_WINDOW))


async def test_closing_fails_the_checks_of_an_old_stream_too(client, service):
    held, _ = await fill_window(client, service)
    client._streams["users"]._age()
    await still_works(client, service)
    await client.close()

    assert await outcomes(held) == [StatusCode.UNAVAILABLE] * _WINDOW


@pytest.mark.parametrize("place", range(3))
async def test_the_answer_to_a_cancelled_check_goes_to_no_other(client, service, place):
    users = ["no-a", "no-b"]
    users.insert(place, "ok-cancelled")
    checks = ask(client, *users)
    message = await service.message()
    checks.pop(place).cancel()
    checks += ask(client, "no-later")
    await message.answer()

    assert await answer_messages(service, 1) == [["no-later"]]
    assert await outcomes(checks) == answers_to("no-a", "no-b", "no-later")


async def test_the_answer_to_a_message_that_all_have_left_goes_to_no_other(client, service):
    (cancelled,) = ask(client, "ok-cancelled")
    first = await service.message()
    cancelled.cancel()
    later = ask(client, "no-later")
    second = await service.message()
    await first.answer()
    await second.answer()

    assert await outcomes(later) == answers_to("no-later")
    assert cancelled.cancelled()


async def test_past_the_limit_a_check_fails_at_once_and_the_rest_are_answered(client, service):
    _, messages = await fill_window(client, service)
    *within, beyond = ask(client, *many(_MAX_WAITING + 1))
    assert await outcomes([beyond]) == [StatusCode.RESOURCE_EXHAUSTED]
    for message in messages:
        await message.answer()
    await answer_messages(service, _MAX_WAITING)

    assert await outcomes(within) == answers_to(*many(_MAX_WAITING))


async def test_cancelled_checks_give_up_their_places_and_are_never_sent(client, service):
    _, messages = await fill_window(client, service)
    first, *cancelled, beyond = ask(client, *many(_MAX_WAITING + 1))
    assert await outcomes([beyond]) == [StatusCode.RESOURCE_EXHAUSTED]
    for check in cancelled:
        check.cancel()
    await asyncio.wait(cancelled)
    later = ask(client, "ok-later")
    for message in messages:
        await message.answer()

    assert await answer_messages(service, 1) == [["ok0", "ok-later"]]
    assert await outcomes([first, *later]) == answers_to("ok0", "ok-later")


async def test_a_stream_that_stops_answering_is_replaced_even_if_callers_only_cancel(service):
    async with AsyncClient(service.address, timeout=0) as client:
        held, messages = await fill_window(client, service, timeout=NEVER)
        for check in held:
            check.cancel()
        await asyncio.wait(held)

        await still_works(client, service)
        await bounded(asyncio.wait([messages[0].status]))


@pytest.mark.parametrize(
    ("code", "raised"),
    [
        (StatusCode.OK, StatusCode.UNAVAILABLE),
        (StatusCode.INTERNAL, StatusCode.UNAVAILABLE),
        (StatusCode.UNAVAILABLE, StatusCode.UNAVAILABLE),
        (StatusCode.RESOURCE_EXHAUSTED, StatusCode.RESOURCE_EXHAUSTED),
        (StatusCode.UNAUTHENTICATED, StatusCode.UNAUTHENTICATED),
    ],
    ids=lambda code: code.name,
)
async def test_a_stream_that_ends_fails_its_checks_sent_or_not(client, service, code, raised):
    checks, messages = await fill_window(client, service)
    checks += ask(client, "ok-unsent")
    messages[0].end_stream(code)

    assert await outcomes(checks) == [raised] * len(checks)
    await still_works(client, service)


async def test_each_failed_check_has_a_traceback_of_its_own(client, service):
    checks = ask(client, *many(100))
    (await service.message()).end_stream(StatusCode.UNAVAILABLE)
    await asyncio.wait(checks)

    assert max(len(traceback.extract_tb(c.exception().__traceback__)) for c in checks) < 10


@pytest.mark.parametrize("users", [[], ["ok0"], ["ok0", "ok1", "ok2"]], ids=len)
async def test_answers_that_do_not_match_the_checks_allow_none(client, service, users):
    checks = ask(client, "ok0", "ok1")
    await (await service.message()).answer(users)

    assert await outcomes(checks) == [StatusCode.UNAVAILABLE] * 2
    await still_works(client, service)


async def test_an_answer_that_cannot_be_parsed_is_an_outage(client, service):
    checks = ask(client, "ok")
    await (await service.message()).context.write(b"\xff")
    async with AsyncClient(service.address, timeout=NEVER, stream=False) as unary:
        checks += ask(unary, "ok")
        (await service.call()).set_result(b"\xff")

        assert await outcomes(checks) == [StatusCode.UNAVAILABLE] * 2
    assert all("cannot be parsed" in str(check.exception()) for check in checks)


@pytest.mark.parametrize("stream", [True, False])
async def test_closing_fails_the_checks_in_flight_and_cancels_no_caller(service, stream):
    async with AsyncClient(service.address, timeout=NEVER, stream=stream) as client:
        checks = ask(client, "ok")
        await (service.message() if stream else service.call())

    assert await outcomes(checks) == [StatusCode.UNAVAILABLE]


async def test_closing_ends_a_watch_and_cancels_no_watcher(client, service):
    watcher = asyncio.create_task(anext(client.watch(), "ended"))
    await service.call()
    await client.close()
    await bounded(asyncio.wait([watcher]))

    assert not watcher.cancelled()
    assert watcher.result() == "ended"


async def test_cancelling_a_unary_call_or_a_watch_is_still_a_cancellation(service):
    async with AsyncClient(service.address, timeout=NEVER, stream=False) as client:
        tasks = [*ask(client, "ok"), asyncio.create_task(anext(client.watch()))]
        for _ in tasks:
            await service.call()
        for task in tasks:
            task.cancel()
    await asyncio.wait(tasks)

    assert all(task.cancelled() for task in tasks)


@pytest.fixture
def dead_address():
    """A port that is ours, and takes no connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize("stream", [True, False])
async def test_closing_fails_the_checks_that_wait_for_a_connection(dead_address, stream):
    async with AsyncClient(dead_address, timeout=NEVER, stream=stream) as client:
        assert await outcomes(ask(client, "ok")) == [StatusCode.UNAVAILABLE]
        checks = ask(client, "ok")
        await asyncio.sleep(0)

    assert await outcomes(checks) == [StatusCode.UNAVAILABLE]
    assert "closed" in str(checks[0].exception())


async def test_checks_during_an_outage_leave_nothing_behind(dead_address):
    async def futures_after_failures():
        assert set(await outcomes(ask(client, *many(200)))) == {StatusCode.UNAVAILABLE}
        await asyncio.sleep(0)
        gc.collect()
        return sum(type(thing) is asyncio.Future for thing in gc.get_objects())

    async with AsyncClient(dead_address, timeout=NEVER) as client:
        counts = [await futures_after_failures() for _ in range(3)]

    assert counts[-1] - counts[0] < 100


@pytest.mark.parametrize(
    "fault",
    [
        {"caller": Caller("")},
        {"caller": Caller("role:Owner")},
        {"caller": Caller("mina", app="")},
        {"caller": Caller("mina", token="both")},
        {"caller": Caller("mina", scopes=["emails:send"] * 1001)},
        {"caller": Caller("half a pair \ud800")},
        {"workspace": "*"},
        {"tool": ""},
        {"kind": "spell"},
        {"resolved": [("support@acme.example", "read")] * 101},
        {"resolved": BULKY * 11},
    ],
    ids=lambda fault: next(iter(fault)),
)
async def test_a_malformed_check_fails_alone(shipped, fault):
    usual = {"caller": Caller("mina"), "workspace": "acme", "tool": "sendEmail"}
    async with shipped.async_client() as client:
        before, malformed, after = await asyncio.gather(
            client.check(**usual, arguments=SUPPORT),
            client.check(**usual | fault, arguments=SUPPORT),
            client.check(Caller("vera"), "acme", "sendEmail", SUPPORT),
            return_exceptions=True,
        )

    assert isinstance(malformed, InvalidRequest)
    assert (before.user, before.allowed) == ("mina", True)
    assert (after.user, after.refusal.code) == ("vera", "missing_permission")


async def test_a_wrong_token_is_never_reported_as_an_outage(serve):
    server = serve(ROLEGATE_FRONTEND_TOKEN="the-right-front-end-token")

    async def keep_asking():
        return {(await outcomes(ask(client, "mina")))[0] for _ in range(50)}

    async with server.async_client("not-the-front-end-token") as client:
        found = await asyncio.gather(*(keep_asking() for _ in range(4)))

    assert set().union(*found) == {StatusCode.UNAUTHENTICATED}


async def test_the_check_of_a_limited_tool_holds_up_no_other(service, client):
    checks = ask(client, "ok")
    first = await service.message()
    metered = BatchCheckInvokeResponse(results=[{"allowed": True, "metered": True}])
    await first.context.write(metered.SerializeToString())
    assert await bounded(checks[0])
    (slow,) = ask(client, "ok")
    await service.message()
    other = asyncio.create_task(client.check(Caller("ok"), "acme", "other"))
    await (await service.message()).answer()
    assert await bounded(other) and not slow.done()
