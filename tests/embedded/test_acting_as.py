"""Handlers, called directly in a unit test."""

from pathlib import PurePosixPath

import anyio.to_thread
import pytest

from rolegate.client import Caller
from rolegate.embedded import AsyncEngine, Engine
from rolegate.mcp import Refused, current_call
from rolegate.testing import acting_as
from tests.support import company
from tests.support.policies import edit
from tests.support.rpc import call

SALES = "sales@acme.example"


def read_blocking(mailbox):
    current_call().require_blocking(mailbox, "read")
    return current_call().user, current_call().workspace


async def send(mailbox):
    await current_call().require(mailbox, "write")
    return "sent"


@pytest.fixture(params=[Engine, AsyncEngine])
def engine(request, policies):
    return request.param(policies)


def test_a_blocking_handler_sees_its_caller_and_the_policys_addresses(engine, policies):
    with acting_as(engine, "mina", "acme") as running:
        assert (read_blocking(SALES), current_call()) == (("mina", "acme"), running)
        edit(policies / "addresses.csv", f"p, mina, acme, {SALES}, read", "")
        with pytest.raises(Refused, match=f"{SALES} is not granted to you"):
            read_blocking(SALES)
    with pytest.raises(LookupError):
        current_call()


@pytest.mark.anyio
async def test_an_async_test_can_call_either_kind_of_handler(engine):
    with acting_as(engine, "mina", "acme"):
        assert await send("support@acme.example") == "sent"
        with pytest.raises(Refused, match="for reading only"):
            await send(SALES)
        assert read_blocking(SALES) == await anyio.to_thread.run_sync(read_blocking, SALES)


@pytest.mark.parametrize(("user", "workspace"), [("mina", "globex"), ("zoe", "acme")])
def test_an_address_counts_only_for_its_user_in_its_workspace(engine, user, workspace):
    with acting_as(engine, user, workspace), pytest.raises(Refused) as raised:
        read_blocking(SALES)
    assert raised.value.refusal.code == "address_not_granted"


def test_a_handler_that_forgets_to_await_its_check_fails_the_test(engine, caplog):
    with pytest.raises(Exception, match="could not be checked"), acting_as(engine, "mina", "acme"):
        current_call().require(SALES, "write").close()
    assert "did not await require()" in caplog.text


@pytest.mark.anyio
async def test_a_handler_checks_objects_by_the_callers_groups(tmp_path):
    contractor = Caller("zoe", groups=["contractors"])
    with Engine(company.write(tmp_path)) as engine, acting_as(engine, contractor, "acme") as call:
        await call.require_object("file", "/projects/x/a", "read")
        call.require_object_blocking("file", PurePosixPath("/projects/x/b"), "read")
        with pytest.raises(Refused, match="for reading only"):
            await call.require_object("file", "/projects/x/a", "write")
        with pytest.raises(Refused, match='the repo "7" is not granted'):
            call.require_object_blocking("repo", 7, "read")
        with pytest.raises(Exception, match='no kind of object named "flie"'):
            await call.require_object("flie", "/projects/x/a", "read")


def test_a_key_acts_as_its_owner_within_its_limits(services):
    engine = services("embedded", "files").client()
    limits = {"address_allowlist": {"addresses": [SALES]}}
    key = call(engine, "CreateApiKey", user="mina", workspace="acme", name="k", **limits)
    with acting_as(engine, Caller(token=key.token), "acme"):
        assert read_blocking(SALES) == ("mina", "acme")
        with pytest.raises(Refused, match="this key may not use"):
            read_blocking("support@acme.example")
    elsewhere = acting_as(engine, Caller(token=key.token), "globex")
    with pytest.raises(Refused, match="workspace_not_allowed"), elsewhere:
        pytest.fail("the handler ran")
