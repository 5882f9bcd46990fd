"""Today's front ends refuse a released service, which neither answers them nor changes anything."""

import asyncio
from contextlib import contextmanager

import pytest

from rolegate.client import AsyncClient, Caller, Client, Unavailable
from tests.mcp.office import Office
from tests.mcp.support import NEW, connect
from tests.support.processes import ADMIN_TOKEN, rolegate
from tests.support.rpc import SUPPORT, call, verdict

pytestmark = pytest.mark.anyio

MINA = Caller("mina"), "acme"
SETTINGS = {"token": ADMIN_TOKEN, "timeout": 20}


@contextmanager
def too_old():
    with pytest.raises(Unavailable, match=r"older than this front end.*upgrade") as caught:
        yield
    assert caught.value.reason == "SERVICE_TOO_OLD"


async def test_no_answer_of_a_released_service_is_believed(serve_released):
    server = serve_released()
    assert verdict(server.client(), "mina") == "allowed"  # when no version is stated
    with Client(server.address, **SETTINGS) as client:
        for ask in (client.list_tools, client.who_am_i):
            with too_old():
                ask(*MINA)
        for objects in ((), [("file", "/payroll", "read")]):
            with too_old():
                verdict(client, "mina", resolved_objects=objects)
    for stream in (True, False):
        async with AsyncClient(server.address, stream=stream, **SETTINGS) as client:
            for _ in range(20):  # the stream's first write races with the service's refusal
                with too_old():
                    await client.check(*MINA, "sendEmail", SUPPORT)
            with too_old():
                await client.list_tools(*MINA)

    for command in (("status",), ("check", "mina", "acme", "whoAmI")):
        ran = rolegate(*command, "--server", server.address, ROLEGATE_ADMIN_TOKEN=ADMIN_TOKEN)
        assert (ran.returncode, ran.stdout) == (2, "")
        assert "older than this front end" in " ".join(ran.stderr.split())


async def test_the_guard_runs_no_tool_and_logs_why(serve_released, caplog):
    async with (
        AsyncClient(serve_released().address, timeout=20) as gate,
        connect(Office("mcp", gate).low, NEW) as client,
    ):
        for arguments in (SUPPORT, SUPPORT | {"From": "olga@acme.example"}):
            result = await client.call_tool("sendEmail", arguments)
            assert result.is_error
            assert "access could not be checked" in result.content[0].text
    assert "older than this front end" in caplog.text


def test_a_released_service_makes_no_change_even_for_the_admin_token(
    release, released, serve, tmp_path
):
    database = f"sqlite:///{tmp_path}/rules.db"
    apply = ("apply", "--yes", "--policies", release / "policies", "--database", database)
    assert rolegate(*apply, **released).returncode == 0
    server = serve("--rules", "database", "--database", database, forked=False, **released)
    with Client(server.address, **SETTINGS) as client:
        vera = client.on_behalf_of(Caller("vera"), "acme")
        for attempt in (
            vera.members,
            lambda: vera.set_member("vera", ["Owner"]),
            lambda: call(client, "SetMember", workspace="acme", user="vera", roles=["Owner"]),
            lambda: call(client, "CreateApiKey", user="vera", workspace="acme", name="k"),
        ):
            with too_old():
                attempt()
    assert verdict(server.client(), "vera") == "missing_permission"
    assert not call(server.client(), "ListApiKeys", user="vera").keys


async def test_a_rollback_under_a_live_client_is_noticed_and_so_is_the_upgrade(
    serve, release, released
):
    today = serve()
    async with today.async_client() as client:
        assert await client.check(*MINA, "whoAmI")
        changes = client.watch()
        assert (await anext(changes)).everyone
        next_change = asyncio.create_task(anext(changes))

        await asyncio.to_thread(today.stop)
        policies = {"ROLEGATE_POLICIES": release / "policies"}
        old = await asyncio.to_thread(
            serve, listen=today.address, forked=False, **policies, **released
        )
        with too_old():
            await client.check(*MINA, "whoAmI")
        assert not next_change.done()

        await asyncio.to_thread(old.stop)
        await asyncio.to_thread(today.start)
        assert (await asyncio.wait_for(next_change, 30)).everyone
        assert await client.check(*MINA, "whoAmI")
