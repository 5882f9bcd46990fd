"""Several servers behind one endpoint: names, routing, and servers that misbehave."""

import asyncio
import re
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import types

from rolegate.client import Caller
from rolegate.embedded import AsyncEngine
from rolegate.mcp.proxy import health, server
from rolegate.mcp.proxy.caller_session import CallerSession
from rolegate.mcp.proxy.lock import ServerLock
from rolegate.mcp.proxy.naming import merged_name
from rolegate.mcp.proxy.pool import PerUserPool
from rolegate.mcp.proxy.protection import Protection
from rolegate.mcp.proxy.proxy import Proxy
from rolegate.mcp.proxy.settings import Person, Pooling, ServerSettings
from rolegate.mcp.proxy.upstream import pace
from rolegate.mcp.proxy.upstream.reconnect import HandshakeOptions, Upstream
from rolegate.mcp.proxy.upstream.settings import UpstreamError, UpstreamSettings
from tests.mcp.proxies import Backend, connected
from tests.mcp.support import NEW, OLD, both_revisions, error_of, refusal, text, tool_names, until

pytestmark = pytest.mark.anyio

LONG = "summarize.the/quarterly report" + "_and_more" * 8
CATALOG = f"""
[permissions]
"use" = "Use"
"secret" = "Keep secrets"

[tools]
"a/listContacts" = {{ requires = ["use"] }}
"a/b_listContacts" = {{ requires = ["use"] }}
"a/{LONG}" = {{ requires = ["use"] }}
"a/whoAmI" = {{ requires = ["use"], disabled = "it says too much" }}
"a/dumpSecrets" = {{ requires = ["secret"] }}
"a_b/listContacts" = {{ requires = ["use"] }}
"c/listContacts" = {{ requires = ["secret"] }}

[prompts]
"a/draftReply" = {{ requires = ["use"] }}
"a_b/draftReply" = {{ requires = ["use"] }}

[resources]
"a/mail://invoices" = {{ requires = ["use"] }}
"a_b/mail://invoices" = {{ requires = ["use"] }}
"a_b/mail://boxes/{{box}}" = {{ requires = ["use"] }}
"c/mail://vault" = {{ requires = ["secret"] }}
"""
BOTH = ["whoAmI", "a_listContacts", "a_b_listContacts"]
CONTESTED = ["rolegate://a/mail://invoices", "rolegate://a_b/mail://invoices"]


def listing(*names):
    return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names]}


def settings_of(backends, **more):
    return [
        ServerSettings(name=name, source=UpstreamSettings(backend.command, discover=False), **more)
        for name, backend in backends.items()
    ]


@pytest.fixture(scope="module")
async def engine(tmp_path_factory):
    policies = tmp_path_factory.mktemp("policy")
    (policies / "catalog.toml").write_text(CATALOG)
    (policies / "roles.csv").write_text("p, role:User, *, use\ng, kim, role:User, acme\n")
    (policies / "addresses.csv").write_text("# None.\n")
    async with AsyncEngine(policies, timeout=20) as opened:
        yield opened


@pytest.fixture
def backends(tmp_path, monkeypatch):
    monkeypatch.setattr(health, "_START_WITHIN", 60)  # or a busy machine would show short lists
    monkeypatch.setattr(health, "LIST_WITHIN", 60)
    monkeypatch.setattr(server, "LIST_WITHIN", 60)
    monkeypatch.setattr(health, "_PAUSES", (0.05,))
    for name in ("a", "a_b", "c"):
        (tmp_path / name).mkdir()
    return {name: Backend(tmp_path / name) for name in ("a", "a_b", "c")}


@asynccontextmanager
async def merged(engine, backends, revision, user="kim", **client):
    async with aclosing(Proxy(engine, workspace="acme", local=Caller(user))) as proxy:
        proxy.use(settings_of(backends))
        async with connected(proxy, revision, **client) as connection:
            yield connection, proxy


async def servers_of(client):
    report = (await client.call_tool("whoAmI", {})).structured_content
    return {each["name"]: each["state"] for each in report["servers"]}


def hears(method):
    heard = []

    async def on_message(message):
        if getattr(message, "method", "") == method:
            heard.append(message)

    return heard, on_message


@given(st.lists(st.text("ab_.0", max_size=70) | st.text(), max_size=20, unique=True))
def test_names_never_clash_and_fit_a_model_api(tools):
    servers = frozenset({"a", "a_b", "a_", "b" * 32})
    names = [f"{name}/{tool}" for name in servers for tool in tools]
    # A server may name a tool exactly as another of its tools is shown.
    names = {*names, *(f"a/{merged_name(name, servers)[2:]}" for name in names)}
    shown = {merged_name(name, servers) for name in names}
    assert len(shown) == len(names)
    assert all(re.fullmatch("[A-Za-z0-9_-]{1,64}", name) for name in shown)


@both_revisions
async def test_each_name_leads_to_its_own_server(engine, backends, revision):
    backends["a"].script({"tools/list": listing("listContacts", "b_listContacts", LONG)})
    async with merged(engine, backends, revision) as (client, _):
        names = await tool_names(client)
    own, plain, clashing, cut, other = names
    assert (own, plain, other) == ("whoAmI", "a_listContacts", "a_b_listContacts")
    # This proxy has never listed them, as after a restart.
    async with merged(engine, backends, revision) as (client, _):
        for name in (cut, clashing, other):
            assert text(await client.session.call_tool(name, {})) == "done"
        assert (await client.get_prompt("a_b_draftReply")).description == "draftReply"
        assert sorted((await client.call_tool("whoAmI", {})).structured_content["tools"]) == sorted(
            names[1:]
        )
    called = {n: [m["params"]["name"] for m in b.read("tools/call")] for n, b in backends.items()}
    assert called == {"a": [LONG, "b_listContacts"], "a_b": ["listContacts"], "c": []}
    assert not backends["a"].read("prompts/get")


@pytest.mark.parametrize("alone", [True, False])
async def test_a_repeated_call_is_validated_and_checked_like_the_first(backends, tmp_path, alone):
    catalog, name = tmp_path / "catalog.toml", "listContacts" if alone else "a_listContacts"
    catalog.write_text(CATALOG)
    (tmp_path / "roles.csv").write_text("p, role:User, *, use\ng, kim, role:User, acme\n")
    async with (
        AsyncEngine(tmp_path, timeout=20) as engine,
        aclosing(Proxy(engine, workspace="acme", alone=alone, local=Caller("kim"))) as proxy,
    ):
        proxy.use(settings_of(backends)[:1])
        if alone:
            await proxy.start()
        async with connected(proxy, OLD) as client:
            for _ in range(3):
                assert text(await client.call_tool(name, {})) == "done"
            params = {"name": name, "arguments": {}, "_meta": {"progressToken": []}}
            invalid = types.Request[dict, str](method="tools/call", params=params)
            error = await error_of(client.session.send_request(invalid, types.CallToolResult))
            assert error.code == types.INVALID_PARAMS
            elsewhere = await client.call_tool(name, {"activeConnection": "globex"})
            assert refusal(elsewhere)["code"] == "workspace_not_allowed"
            entry = '"a/listContacts" = { requires = ["use"]'
            catalog.write_text(CATALOG.replace(entry, entry + ', disabled = "for now"'))
            assert (
                f'"{name}" is switched off' in refusal(await client.call_tool(name, {}))["message"]
            )
    assert len(backends["a"].read("tools/call")) == 3


async def test_a_refusal_uses_the_clients_name_and_starts_nothing(engine, backends):
    async with merged(engine, backends, NEW) as (client, _):
        assert refusal(await client.call_tool("c_listContacts", {}))["code"] == "missing_permission"
        for name in ("a_createRule", "a/listContacts", "listContacts", "z_x", "a_x_0123456789"):
            refused = refusal(await client.call_tool(name, {}))
            assert refused["message"] == f'Refused (unknown_tool): there is no tool named "{name}"'
    assert not any(backend.read("tools/call") for backend in backends.values())


async def test_a_servers_own_entry_can_switch_off_who_am_i_at_its_own_endpoint(engine, backends):
    async with aclosing(Proxy(engine, workspace="acme", alone=True, local=Caller("kim"))) as proxy:
        proxy.use(settings_of(backends)[:1])
        await proxy.start()
        async with connected(proxy, NEW) as client:
            assert refusal(await client.call_tool("whoAmI", {}))["code"] == "tool_disabled"


async def test_only_servers_that_one_may_use_are_listed_or_described(engine, backends):
    async with merged(engine, backends, OLD) as (client, proxy):
        await until(lambda: all(status.state == "up" for status in proxy.statuses()))
        backends["c"].forget()
        await client.list_tools()
        assert re.findall(r'begin with "(\w+)_":\nBe brief', client.instructions) == ["a", "a_b"]
    assert not backends["c"].read("tools/list")
    async with merged(engine, backends, OLD, "stranger") as (client, _):
        assert (await tool_names(client), client.instructions) == (["whoAmI"], None)
        assert "servers" not in (await client.call_tool("whoAmI", {})).structured_content


@both_revisions
async def test_a_uri_changes_only_if_two_servers_have_it(engine, backends, revision):
    link = {"type": "resource_link", "uri": "mail://invoices", "name": "invoices"}
    backends["a"].script({"tools/call": {"content": [link]}})
    templates = [{"uriTemplate": "mail://boxes/{box}", "name": "box"}]
    backends["a_b"].script(
        {
            "resources/templates/list": {"resourceTemplates": templates},
            "completion/complete": {"completion": {"values": ["sales"]}},
        }
    )
    async with merged(engine, backends, revision) as (client, _):
        assert [each.uri for each in (await client.list_resources()).resources] == CONTESTED
        [template] = (await client.list_resource_templates()).resource_templates
        ref = types.ResourceTemplateReference(uri=template.uri_template)
        completed = await client.complete(ref, {"name": "box", "value": ""})
        assert (ref.uri, completed.completion.values) == ("mail://boxes/{box}", ["sales"])
        for uri in (CONTESTED[1], "mail://boxes/sales"):
            assert (await client.read_resource(uri)).contents[0].uri == uri
        assert (await client.call_tool("a_listContacts", {})).content[0].uri == CONTESTED[0]
        ambiguous = await error_of(client.read_resource("mail://invoices"))
        assert ambiguous.message.endswith(" or ".join(CONTESTED))
        refused = await error_of(client.read_resource("mail://vault"))
        assert refused.data["rolegate/refusal"]["code"] == "missing_permission"
    read = {n: [m["params"]["uri"] for m in b.read("resources/read")] for n, b in backends.items()}
    assert read == {"a": [], "a_b": ["mail://invoices", "mail://boxes/sales"], "c": []}


@both_revisions
async def test_an_update_comes_under_the_uri_that_was_subscribed_to(engine, backends, revision):
    method = "notifications/resources/updated"
    heard, on_message = hears(method)
    uris = [CONTESTED[1], "mail://boxes/sales"]
    updates = [{"method": method, "params": {"uri": uri}} for uri in ("mail://invoices", uris[1])]

    async def update():
        for tool in ("a_listContacts", "a_b_listContacts"):  # only the second is subscribed to
            await client.call_tool(tool, {"do": "notify", "notifications": updates})
        await until(lambda: len(heard) >= 2)

    async with merged(engine, backends, revision, message_handler=on_message) as (client, _):
        if revision == NEW:
            async with client.listen(resource_subscriptions=uris):
                await update()
        else:
            for uri in uris:
                request = types.SubscribeRequest(params=types.SubscribeRequestParams(uri=uri))
                await client.session.send_request(request, types.EmptyResult)
            await update()
    assert [message.params.uri for message in heard] == uris


@both_revisions
async def test_a_question_and_progress_reach_the_caller(engine, backends, revision):
    async def answer(context, params):
        return types.ElicitResult(action="accept", content={"to": params.message})

    def asking(words):
        params = {"message": words, "requestedSchema": {"type": "object", "properties": {}}}
        return {"do": "ask", "question": {"method": "elicitation/create", "params": params}}

    heard, on_message = hears("notifications/progress")
    tools = "a_listContacts", "a_b_listContacts"
    person = {"elicitation_callback": answer, "message_handler": on_message}
    async with merged(engine, backends, revision, **person) as (client, _):
        results = await asyncio.gather(*(client.call_tool(tool, asking(tool)) for tool in tools))
        await client.call_tool(tools[1], {"do": "progress"}, meta={"progressToken": 7})
        await until(lambda: [each.params.progress for each in heard] == [1, 2])
    assert tuple(r.structured_content["result"]["content"]["to"] for r in results) == tools


async def test_a_server_that_is_down_is_left_out_until_it_is_back(engine, backends):
    heard, on_message = hears("notifications/tools/list_changed")
    backends["a"].script({"initialize": "exit"})
    async with merged(engine, backends, OLD, message_handler=on_message) as (client, proxy):
        assert await tool_names(client) == ["whoAmI", "a_b_listContacts"]
        assert await servers_of(client) == {"a": "down", "a_b": "up", "c": "up"}
        assert text(await client.call_tool("a_b_listContacts", {})) == "done"
        failed = await client.call_tool("a_listContacts", {})
        assert text(failed).startswith('Unavailable: the server "a" cannot be reached.')
        heard.clear()
        backends["a"].script({})
        await until(lambda: heard and proxy.statuses()[0].state == "up")
        assert "a_listContacts" in await tool_names(client)


async def test_with_every_server_down_the_list_is_an_error(engine, backends):
    for backend in backends.values():
        backend.script({"initialize": "exit"})
    async with merged(engine, backends, NEW) as (client, _):
        assert (await error_of(client.list_tools())).data["rolegate/error"]["retryable"]
        assert set((await servers_of(client)).values()) == {"down"}


async def test_a_server_that_hangs_keeps_its_last_list_and_then_is_down(
    engine, backends, monkeypatch
):
    async with merged(engine, backends, NEW) as (client, proxy):
        before = await tool_names(client)
        backends["a"].script({"tools/list": None})
        monkeypatch.setattr(server, "LIST_WITHIN", 0.2)
        monkeypatch.setattr(health, "ANSWER_WITHIN", 2)
        assert await tool_names(client) == before
        await until(lambda: proxy.statuses()[0][1:3] == ("down", "does not answer"))


async def test_a_flood_of_list_changes_is_passed_on_at_a_pace(engine, backends):
    heard, on_message = hears("notifications/tools/list_changed")
    flood = {"do": "notify", "times": 1500}
    flood["notifications"] = [{"method": "notifications/tools/list_changed"}]
    async with merged(engine, {}, OLD, message_handler=on_message) as (client, proxy):
        proxy.use(settings_of(backends, pooling=None))
        await client.list_tools()
        calls = client.call_tool("a_listContacts", flood), client.call_tool("a_b_listContacts", {})
        assert [text(result) for result in await asyncio.gather(*calls)] == ["done", "done"]
        await until(lambda: heard)
    assert len(heard) < 100


async def test_a_pin_tells_true_from_1_and_outlasts_new_settings(engine, backends):
    def serve(default):
        tool = {"name": "listContacts", "inputSchema": {"type": "object", "default": default}}
        backends["a"].script({"tools/list": {"tools": [tool]}})

    serve(True)
    async with merged(engine, {}, NEW) as (client, proxy):
        proxy.use(settings_of(backends, lock=ServerLock())[:1])
        assert await tool_names(client) == ["whoAmI", "a_listContacts"]
        serve(1)
        assert await tool_names(client) == ["whoAmI"]
        proxy.use(settings_of(backends, lock=ServerLock(), pooling=None)[:1])
        refused = refusal(await client.call_tool("a_listContacts", {}))
        [hidden, *_] = (await client.call_tool("whoAmI", {})).structured_content["hidden_tools"]
    assert refused["code"] == "tool_changed"
    assert hidden == {"name": "a_listContacts", "why": refused["message"]}


async def test_new_settings_replace_only_the_servers_that_changed(engine, backends):
    async def pid_of(tool):
        return (await client.call_tool(tool, {})).structured_content["pid"]

    async with merged(engine, backends, NEW) as (client, proxy):
        before = await pid_of("a_listContacts"), await pid_of("a_b_listContacts")
        kept, changed = ({name: backends[name]} for name in ("a", "a_b"))
        proxy.use([*settings_of(kept), *settings_of(changed, pooling=None)])
        assert await pid_of("a_listContacts") == before[0]
        assert await pid_of("a_b_listContacts") != before[1]
        proxy.use(settings_of(changed, pooling=None))
        assert await tool_names(client) == ["whoAmI", "a_b_listContacts"]
        assert refusal(await client.call_tool("a_listContacts", {}))["code"] == "unknown_tool"


async def test_a_tool_is_listed_once_and_outlasts_a_broken_list_of_resources(engine, backends):
    twice = listing("listContacts", "listContacts")
    backends["a"].script({"tools/list": twice, "resources/list": {"resources": "none"}})
    async with merged(engine, backends, NEW) as (client, _):
        assert await tool_names(client) == BOTH
        assert (await servers_of(client))["a"] == "up"
        assert len((await client.list_resources()).resources) == 1


async def test_a_long_list_is_not_read_for_each_client(engine, backends, monkeypatch):
    monkeypatch.setattr(health, "_LONG_BYTES", 10)
    async with merged(engine, backends, NEW) as (client, _):
        assert await tool_names(client) == await tool_names(client) == BOTH
    assert len(backends["a"].read("tools/list")) == 1


async def test_a_url_that_never_answers_is_down(engine, backends, monkeypatch):
    monkeypatch.setattr(health, "ANSWER_WITHIN", 0.1)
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


async def test_a_call_that_is_being_checked_outlasts_a_reload(engine, backends, monkeypatch):
    check = engine.check

    async def reloading(*given, **named):
        monkeypatch.setattr(engine, "check", check)
        proxy.use(settings_of(backends, pooling=None))
        await asyncio.sleep(0.05)
        return await check(*given, **named)

    monkeypatch.setattr(server, "_CHECKED_WITHIN", 60)
    async with merged(engine, backends, NEW) as (client, proxy):
        monkeypatch.setattr(engine, "check", reloading)
        assert text(await client.call_tool("a_listContacts", {})) == "done"


async def test_a_call_that_waits_for_its_paths_to_be_resolved_is_checked_again(
    backends, tmp_path, monkeypatch
):
    policies, check_call = tmp_path / "policy", Protection.check_call
    policies.mkdir()
    (policies / "catalog.toml").write_text(CATALOG)
    (policies / "roles.csv").write_text("p, role:User, *, use\ng, kim, role:User, acme\n")

    async def remove_meanwhile(*arguments):
        await check_call(*arguments)
        (policies / "roles.csv").write_text("p, role:User, *, use\ng, lou, role:User, acme\n")
        await asyncio.sleep(0.02)

    async with AsyncEngine(policies) as own, merged(own, backends, OLD) as (client, _):
        assert not (await client.call_tool("a_listContacts", {})).is_error
        monkeypatch.setattr(Protection, "check_call", remove_meanwhile)
        assert "not_a_member" in text(await client.call_tool("a_listContacts", {}))
