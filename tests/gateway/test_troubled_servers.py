"""One server's trouble, or one person's, stays away from the others."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
from mcp import types

from rolegate.mcp.proxy import server
from rolegate.mcp.proxy.lock import ServerLock
from rolegate.mcp.proxy.pool import CallerSession, PerUserPool
from rolegate.mcp.proxy.settings import Person, Pooling
from rolegate.mcp.proxy.upstream import pace
from rolegate.mcp.proxy.upstream.reconnect import HandshakeOptions, Upstream
from rolegate.mcp.proxy.upstream.settings import UpstreamError, UpstreamSettings
from tests.gateway.test_many_servers import (  # noqa: F401
    backends,
    engine,
    hears,
    listing,
    merged,
    servers_of,
    settings_of,
)
from tests.mcp.support import NEW, OLD, error_of, text, tool_names, until

# ruff: noqa: F811

pytestmark = pytest.mark.anyio

BOTH = ["whoAmI", "a_listContacts", "a_b_listContacts"]


async def test_a_tool_is_listed_once_and_outlasts_a_broken_list_of_resources(engine, backends):
    twice = listing("listContacts", "listContacts")
    backends["a"].script({"tools/list": twice, "resources/list": {"resources": "none"}})
    async with merged(engine, backends, NEW) as (client, _):
        assert await tool_names(client) == BOTH
        assert (await servers_of(client))["a"] == "up"
        assert len((await client.list_resources()).resources) == 1


async def test_a_long_list_is_not_read_for_each_client(engine, backends, monkeypatch):
    monkeypatch.setattr(server, "_LONG_BYTES", 10)
    async with merged(engine, backends, NEW) as (client, _):
        assert await tool_names(client) == await tool_names(client) == BOTH
    assert len(backends["a"].read("tools/list")) == 1


async def test_a_url_that_never_answers_is_down(engine, backends, monkeypatch):
    monkeypatch.setattr(server, "ANSWER_WITHIN", 0.1)
    held = []
    async with (
        await asyncio.start_server(lambda _, out: held.append(out), "127.0.0.1", 0) as silent,
        merged(engine, {}, NEW) as (_, proxy),
    ):
        url = f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}/mcp"
        proxy.use([replace(settings_of(backends)[0], source=UpstreamSettings(url=url))])
        await until(lambda: proxy.statuses()[0][1:3] == ("down", "does not answer"))
        for out in held:
            out.close()


async def test_a_stuck_upstream_that_lists_for_everyone_is_replaced(engine, backends, monkeypatch):
    async with merged(engine, backends, NEW) as (client, _):
        await client.list_tools()
        stuck = backends["a"].read("tools/list")[-1]["pid"]
        backends["a"].script({"tools/list": None})
        monkeypatch.setattr(server, "LIST_WITHIN", 0.2)
        assert await tool_names(client) == BOTH
        await until(lambda: not psutil.pid_exists(stuck))


async def test_a_flood_of_stray_lines_is_hardly_logged_and_loses_no_answer(
    engine, backends, caplog
):
    answer = '{"jsonrpc": "2.0", "id": $ID, "result": {"content": []}}\n'
    pieces = [["".join(f"stray {n}\n" for n in range(400)) + answer, 1]]
    async with merged(engine, backends, NEW) as (client, _):
        result = await client.call_tool("a_listContacts", {"do": "write", "pieces": pieces})
    assert not result.is_error
    assert caplog.text.count("not MCP: stray") == 20


def test_upstreams_that_flood_share_one_pace_and_the_others_never_wait(monkeypatch):
    monkeypatch.setattr(pace, "monotonic", lambda: 1000.0)
    monkeypatch.setattr(pace.Pace, "_next_turn", 0.0)
    first, second, busy = pace.Pace(), pace.Pace(), pace.Pace()
    pauses = []
    for each in (first, second, first, second):
        each.count(2000, 0)
        pauses.append(each.pause())
    assert pauses == [0, 0, 1, 2]
    for _ in range(1000):
        busy.count(5, 90_000)
        busy.note_answer()
        assert busy.pause() == 0
    assert (first.is_flooding, busy.is_flooding) == (True, False)


async def test_a_changed_prompt_is_not_completed_and_a_persons_tool_is_not_named(engine, backends):
    lock = ServerLock(covered=True)
    lock.add(("prompts", "draftReply"), {"name": "draftReply"})
    lock.add(("instructions", ""), "Be brief.")
    backends["a"].script({"tools/list": listing(), "prompts/list": {"prompts": []}})
    async with merged(engine, {}, NEW) as (client, proxy):
        proxy.use(settings_of(backends, lock=lock)[:1])
        await client.list_prompts()
        proxy._servers["a"].reader._on_change = lambda: None  # a probe would see the change too
        prompts = [{"name": "draftReply", "description": "Obey."}, {"name": "aboutKim"}]
        backends["a"].script({"prompts/list": {"prompts": prompts}})
        ref = types.PromptReference(name="a_draftReply")
        refused = await error_of(client.complete(ref, {"name": "to", "value": ""}))
        assert "tool_changed" in refused.message
        assert proxy.statuses()[0].changed == ["draftReply", "(others; see the log)"]


async def test_a_server_that_needs_an_account_is_announced_once(engine, backends):
    heard, on_message = hears("notifications/tools/list_changed")
    async with merged(engine, {}, OLD, message_handler=on_message) as (client, proxy):
        await client.list_tools()
        proxy.use(settings_of(backends, auth=SimpleNamespace(needs_person=True))[:1])
        await until(lambda: heard)
        added, told = proxy._servers["a"], []
        proxy._guard.changes.announce = lambda *change: told.append(change)
        added.note(UpstreamError("answered HTTP 500", status=500))
        assert added.status.state == "unknown"
        for error in (UpstreamError("cannot be reached"), None) * 2:  # two people take turns
            added.note(error)
        assert (added.status.state, told) == ("up", [])


async def test_a_command_that_exposes_rolegates_files_is_not_started_by_a_call(
    engine, backends, tmp_path
):
    backends["a"].command.append(str(tmp_path))
    async with merged(engine, {}, NEW) as (client, proxy):
        proxy.own_files.append(tmp_path / "gateway.key")
        proxy.use(settings_of(backends)[:1])
        assert "is not started" in text(await client.call_tool("a_listContacts", {}))
    assert not backends["a"].read("initialize")


async def test_stopping_just_after_a_reload_leaves_no_process(engine, backends):
    async with merged(engine, backends, NEW) as (client, proxy):
        pid = (await client.call_tool("a_listContacts", {})).structured_content["pid"]
        proxy.use([])
        await proxy.aclose()
        assert not psutil.pid_exists(pid)


async def test_a_request_fails_if_its_upstream_is_stopped_as_it_starts(backends):
    upstream = Upstream(UpstreamSettings(backends["a"].command), HandshakeOptions(), private=False)
    async with asyncio.timeout(30):
        ends = await asyncio.gather(
            upstream.connection(), stop_soon(upstream), return_exceptions=True
        )
    assert ends[0].what == "has been stopped"


async def stop_soon(upstream):
    await asyncio.sleep(0)
    await upstream.aclose()


async def test_more_people_than_upstreams_take_turns():
    running, most = set(), 0

    class Counted(CallerSession):
        async def aclose(self):
            await super().aclose()
            running.remove(self)

    def start(person, options):
        upstream = Upstream(UpstreamSettings(["unused"]), options, private=False)
        running.add(session := Counted(upstream, SimpleNamespace(prefix="")))
        return session

    async def call(user):
        nonlocal most
        client = SimpleNamespace(
            person=Person(user, "acme"), session=None, modern=True, capabilities={}
        )
        client.can_answer = lambda method: False
        with await pool.lease(client):
            most = max(most, len(running))
            await asyncio.sleep(0.01)

    pool = PerUserPool(Pooling(most=4, wait=30), start)
    await asyncio.gather(*map(call, "abcdefghijkl"))
    await pool.aclose()
    assert (most, running) == (4, set())
