"""A guarded server, a proxy and the OAuth pages, with no service running."""

import pytest

from rolegate.client import Caller
from rolegate.embedded import AsyncEngine, Engine
from tests.cli.in_process import run
from tests.mcp.oauth.support import RESOURCE, Host
from tests.mcp.office import Office
from tests.mcp.proxies import Backend, http_proxy
from tests.mcp.support import (
    NEW,
    OLD,
    api_key,
    both_revisions,
    connect,
    demoted,
    hearing,
    python,
    refusal,
    text,
    tool_names,
    until,
)
from tests.support.policies import VIEWER_REFUSAL, append, edit
from tests.support.rpc import SUPPORT, verdict

pytestmark = pytest.mark.anyio
IN_PROCESS = True


@both_revisions
async def test_a_demotion_counts_on_the_next_call_and_the_client_is_told(
    office, office_service, revision
):
    async with hearing(office().low, revision) as (client, heard):
        assert text(await client.call_tool("sendEmail", SUPPORT)) == "mina in acme"
        with demoted(office_service):
            assert (
                refusal(await client.call_tool("sendEmail", SUPPORT))["message"] == VIEWER_REFUSAL
            )
            await until(lambda: heard)
            assert "sendEmail" not in await tool_names(client)


async def test_protect_takes_anything_with_the_clients_interface(gate, office_service):
    class Recording:
        def __getattr__(self, name):
            used.add(name)
            return getattr(gate, name)

    used = set()
    office = Office("mcp", Recording(), user="vera")
    used.clear()
    async with connect(office.low, NEW) as client:
        assert refusal(await client.call_tool("sendEmail", SUPPORT))["message"] == VIEWER_REFUSAL
    assert "check" in used
    for wrong in (office_service.client(), "127.0.0.1:50051"):
        with pytest.raises(TypeError, match="AsyncEngine"):
            Office("mcp", wrong)


async def test_the_proxy_follows_its_folder_and_keeps_stdout_for_mcp(policies, tmp_path):
    backend, roles = Backend(tmp_path), policies / "roles.csv"
    flags = ["--embed", policies, "--user", "mina", "--workspace", "acme"]
    unreadable = []

    async def on_message(message):
        unreadable.extend([message] * isinstance(message, Exception))

    proxy = python("-m", "rolegate", "proxy", *flags, "--", *backend.command)
    async with connect(proxy, OLD, message_handler=on_message) as client:
        assert text(await client.call_tool("sendEmail", SUPPORT)) == "done"
        edit(roles, "g, mina, role:Member, acme", "g, mina, role:Viewer, acme")
        assert refusal(await client.call_tool("sendEmail", SUPPORT))["message"] == VIEWER_REFUSAL
        (policies / "catalog.toml").unlink()
        assert (await client.call_tool("listContacts")).meta["rolegate/error"]["retryable"]
    assert (len(backend.read("tools/call")), unreadable) == (1, [])


async def test_the_proxy_serves_the_keys_of_a_database_over_http(office_service, tmp_path):
    flags = ["--embed", office_service.policies, "--database", office_service.database]
    with http_proxy(None, tmp_path, *flags, "--", *Backend(tmp_path).command) as url:
        async with connect(url, NEW, api_key(office_service, "vera", "acme").token) as client:
            assert text(await client.call_tool("listContacts")) == "done"
            refused = await client.call_tool("sendEmail", SUPPORT)
    assert refusal(refused)["message"] == VIEWER_REFUSAL


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--embed {} --user mina --server 127.0.0.1:1", "not both"),
        ("--user mina --database sqlite:///{}/keys.db", "needs --embed"),
        ("--embed {} --http 127.0.0.1:0", "need --database"),
        ("--embed {}/absent --user mina", "no policy folder"),
        ("--embed {} --user mina", "roles.csv:51: a cell is missing"),
    ],
)
def test_a_proxy_that_cannot_work_says_why_and_runs_no_command(policies, flags, words):
    append(policies / "roles.csv", "g, zoe role:Owner, acme")
    command = ["--", "touch", policies / "ran"]
    ran = run("proxy", "--workspace", "acme", *flags.format(policies).split(), *command)
    assert (ran.code, words in ran.err, (policies / "ran").exists()) == (2, True, False), ran.err


async def test_consent_gives_tokens_with_an_engine_behind_the_pages(policies, tmp_path):
    database = f"sqlite:///{tmp_path}/rolegate.db"
    async with AsyncEngine(policies, database=database) as engine:
        tokens = await (await Host(engine).app()).connect()
    with Engine(policies, database=database) as later:
        assert verdict(later, Caller(token=tokens["access_token"], resource=RESOURCE)) == "allowed"
