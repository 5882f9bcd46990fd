"""Servers that bend the protocol, flood the proxy or keep dying, behind a proxy on stdio."""

import asyncio
import json
from contextlib import aclosing

import pytest
from mcp import types

from rolegate.client import Caller
from rolegate.mcp.proxy.proxy import Proxy
from rolegate.mcp.proxy.settings import Pooling, ServerSettings
from rolegate.mcp.proxy.upstream import reconnect, settings
from rolegate.mcp.proxy.upstream.inventory import read_inventory
from rolegate.mcp.proxy.upstream.messages import decode, encode
from rolegate.mcp.proxy.upstream.settings import MEBIBYTE, UpstreamSettings
from tests.mcp.proxies import Backend, connected, proxied
from tests.mcp.support import NEW, OLD, both_revisions, refusal, text, tool_names

pytestmark = pytest.mark.anyio

OBJECT = {"type": "object"}
DONE = '{"content": [{"type": "text", "text": "%s"}]}'
MAY_HAVE_RUN = {"code": "upstream_unavailable", "retryable": False}


@pytest.fixture
def backend(tmp_path):
    settings._warn.cache_clear()
    return Backend(tmp_path)


def write(client, *pieces):
    """The backend answers the call with this text."""
    pieces = [(piece, 1) if isinstance(piece, str) else piece for piece in pieces]
    return client.call_tool("listContacts", {"do": "write", "pieces": pieces})


def answer(client, result):
    return write(client, f'{{"jsonrpc": "2.0", "id": $ID, "result": {json.dumps(result)}}}\n')


@both_revisions
async def test_an_odd_tool_is_mended_or_left_out_and_logged_once(gate, backend, revision, caplog):
    tools = [
        {"name": "listContacts", "inputSchema": {"anyOf": [OBJECT]}, "annotations": []},
        {"name": "sendEmail", "inputSchema": {"properties": [], "required": True}, "title": 7},
        {"name": "listThreads", "description": "Kept.", "execution": {"taskSupport": "optional"}},
        {"name": "getThread", "inputSchema": OBJECT, "execution": {"taskSupport": "required"}},
        {"inputSchema": OBJECT},
        "listTemplates",
    ]
    backend.script({"tools/list": {"tools": tools, "ttlMs": -1, "nextCursor": ""}})
    async with proxied(gate, revision, command=backend.command) as client:
        assert client.server_capabilities.tasks is None
        await client.list_tools()
        listed = await client.list_tools()
        assert refusal(await client.call_tool("getThread"))["code"] == "unknown_tool"
        assert text(await client.call_tool("listContacts")) == "done"
    assert listed.next_cursor is None
    assert [t.model_dump(by_alias=True, exclude_none=True) for t in listed.tools[1:]] == [
        {"name": "listContacts", "inputSchema": {"anyOf": [OBJECT]} | OBJECT},
        {"name": "sendEmail", "inputSchema": OBJECT},
        {"name": "listThreads", "description": "Kept.", "inputSchema": OBJECT},
    ]
    assert caplog.text.count("'sendEmail' is passed on without its title") == 1
    assert caplog.text.count("an entry is not valid MCP, and is left out") == 1


@pytest.mark.parametrize("last_cursor", [None, "", "second"])
async def test_paging_ends_however_the_server_says_so(gate, backend, last_cursor):
    def page(name, cursor):
        return {"tools": name and [{"name": name, "inputSchema": OBJECT}], "nextCursor": cursor}

    pages = {"tools/list": page("sendEmail", 1), "1": page(None, "second")}
    backend.script(pages | {"second": page("listContacts", last_cursor)})
    async with proxied(gate, NEW, command=backend.command) as client:
        assert await tool_names(client) == ["whoAmI", "sendEmail", "listContacts"]
        assert text(await client.call_tool("listContacts")) == "done"


async def test_a_list_that_is_offered_but_not_implemented_is_empty(gate, backend):
    backend.script({"prompts/list": -32601, "resources/list": (-32603, "Unknown method: list")})
    async with proxied(gate, NEW, command=backend.command) as client:
        assert (await client.list_prompts()).prompts == []
        assert (await client.list_resources()).resources == []
        assert (await client.list_resource_templates()).resource_templates == []
    assert len((await read_inventory(UpstreamSettings(backend.command))).entries["tools"]) == 5


async def test_a_server_whose_list_fails_still_takes_calls(gate, backend):
    backend.script({"tools/list": -32603})
    async with proxied(gate, NEW, command=backend.command) as client:
        assert text(await client.call_tool("listContacts")) == "done"


async def test_a_handshake_may_leave_out_everything(gate, backend):
    backend.script({"initialize": {"serverInfo": {"name": "bare", "icons": 1}}})
    async with proxied(gate, NEW, command=backend.command) as client:
        assert client.server_info.name == "bare"
        assert "listContacts" in await tool_names(client)


@both_revisions
async def test_what_is_served_but_not_advertised_stays_so(gate, backend, revision):
    offer = {"capabilities": {"prompts": {}, "resources": {}}}
    backend.script({"initialize": offer, "completion/complete": {"completion": {"values": ["a"]}}})
    async with proxied(gate, revision, command=backend.command) as client:
        offered = client.server_capabilities
        assert not (offered.completions or offered.logging or offered.resources.subscribe)
        prompt = types.PromptReference(type="ref/prompt", name="draftReply")
        found = await client.complete(prompt, {"name": "tone", "value": ""})
    assert found.completion.values == ["a"]


@both_revisions
async def test_an_odd_result_keeps_what_is_sound(gate, backend, revision):
    fine = {"type": "text", "text": "fine"}
    async with proxied(gate, revision, command=backend.command) as client:
        odd = [fine | {"annotations": {"priority": 9}}, {"type": "video"}, None, fine]
        result = await answer(client, {"content": odd, "isError": "yes", "_meta": []})
        note = "[The server sent content that is not valid MCP.]"
        assert [block.text for block in result.content] == ["fine", note, note, "fine"]
        assert result.is_error

        result = await answer(client, {"structuredContent": {"a": None}, "isError": None})
        assert (result.content, result.structured_content) == ([], {"a": None})
        assert not result.is_error
        result = await answer(client, {"content": [fine], "structuredContent": [1]})
        assert result.structured_content == ([1] if revision == NEW else None)

        line = '{"id": "$ID", "error": null, "result": %s}\r\n'
        for sent, read in (
            (r"\ud83d \ud83d\ude00 \\ud83d", "\ufffd 😀 \\ud83d"),
            ("\xff", "\ufffd"),
        ):
            assert text(await write(client, "Starting up\n\n", line % (DONE % sent))) == read


@pytest.mark.parametrize("start", ["Sending: ", "[debug] "])
async def test_a_log_line_that_quotes_a_message_is_skipped(gate, backend, start):
    first = '{"jsonrpc": "2.0", "id": $ID, "result": %s}\n' % (DONE % "done")
    last = '{"result": {}, "jsonrpc": "2.0", "id": $ID}\n'
    async with proxied(gate, NEW, command=backend.command) as client:
        assert text(await write(client, start, first, start, last, first)) == "done"


def test_a_number_past_the_range_of_a_float_is_still_sent_as_json():
    assert encode(decode(b'{"n": 1e999}')) == b'{"jsonrpc":"2.0","n":null}'


async def test_a_command_that_exits_is_lost_though_its_child_holds_the_pipes(gate, backend):
    async with proxied(gate, NEW, command=backend.command) as client, asyncio.timeout(30):
        failed = await client.call_tool("listContacts", {"do": "abandon"})
        assert failed.meta["rolegate/error"] == MAY_HAVE_RUN
        assert text(await client.call_tool("listContacts")) == "done"


async def test_a_message_past_a_limit_fails_its_own_call_alone(gate, backend):
    first, last = '{"jsonrpc": "2.0", "id": $ID, "result": ', ', "jsonrpc": "2.0", "id": $ID}\n'
    large = ['{"text": "', ("x", 2 * MEBIBYTE), '"}']

    def nested(depth):
        return ['{"structuredContent": ', ('{"a": ', depth), "1", ("}", depth + 1)]

    async with proxied(gate, OLD, command=backend.command, largest_message=MEBIBYTE) as client:
        pid = (await client.call_tool("listContacts")).structured_content["pid"]
        for value, words in ((large, "limit of 1 MiB"), (nested(5000), "limit of 200 levels")):
            for pieces in ([first, *value, "}\n"], ['{"result": ', *value, last]):
                failed = await write(client, *pieces)
                assert words in text(failed)
                assert failed.meta["rolegate/error"] == MAY_HAVE_RUN
        assert not (await write(client, first, *nested(190), "}\n")).is_error
        assert (await client.call_tool("listContacts")).structured_content["pid"] == pid

        assert "limit of 1 MiB" in text(await write(client, ("x", 9 * MEBIBYTE)))  # with no end
        assert (await client.call_tool("listContacts")).structured_content["pid"] != pid


@pytest.mark.parametrize("reaction", ["exit", None, -32602, {"supportedVersions": [OLD]}])
async def test_an_older_server_is_probed_once_however_it_reacts(
    gate, backend, reaction, monkeypatch
):
    monkeypatch.setattr(reconnect, "_IGNORED_AFTER", 0.1)
    backend.script({"server/discover": reaction})
    async with proxied(gate, NEW, command=backend.command) as client:
        await client.call_tool("listContacts", {"do": "crash"})
        assert text(await client.call_tool("listContacts")) == "done"
    assert len(backend.read("server/discover")) == 1


@pytest.mark.parametrize("rolled_back", [False, True])
async def test_a_slow_probe_costs_nobody_their_upstream_and_a_rollback_is_noticed(
    gate, backend, monkeypatch, rolled_back
):
    backend.script({"server/discover": {"supportedVersions": [NEW], "capabilities": {"tools": {}}}})
    proxy = Proxy(gate, workspace="acme", alone=True, local=Caller("mina"))
    source = UpstreamSettings(backend.command)
    proxy.use([ServerSettings(name="", source=source, pooling=Pooling())])
    async with aclosing(proxy):
        await proxy.start()
        async with connected(proxy, NEW) as client:
            before = await client.call_tool("listContacts")
            monkeypatch.setattr(reconnect, "_IGNORED_AFTER", 0)  # every answer is now slow
            if rolled_back:
                backend.script({})
            await proxy.start()  # which probes as a gateway does when it suspects trouble
            after = await client.call_tool("listContacts")
    assert (before.structured_content["pid"] != after.structured_content["pid"]) == rolled_back


async def test_the_probe_can_be_skipped(backend):
    await read_inventory(UpstreamSettings(backend.command, discover=False), for_lock=False)
    assert (backend.read("server/discover"), len(backend.read("initialize"))) == ([], 1)


async def test_waiting_calls_share_one_start_and_a_dying_server_gets_pauses(gate, backend):
    async with proxied(gate, NEW, command=backend.command, discover=False) as client:

        def calls():
            return asyncio.gather(*(client.call_tool("listContacts") for _ in range(10)))

        await client.call_tool("listContacts", {"do": "crash"})
        backend.forget()
        assert {text(result) for result in await calls()} == {"done"}
        assert len(backend.read("initialize")) == 1

        backend.script({"initialize": "exit"})
        await client.call_tool("listContacts", {"do": "crash"})
        backend.forget()
        while "keeps failing" not in text((failed := await calls())[0]):
            assert len(backend.read("initialize")) <= 4
    assert all(result.meta["rolegate/error"]["retryable"] for result in failed)
    assert backend.read("tools/call") == []


@both_revisions
async def test_a_tool_that_the_server_lacks_is_unknown_whatever_the_role(gate, backend, revision):
    async with proxied(gate, revision, user="vera", command=backend.command) as client:
        for name in ("listTemplates", "deleteRule", "dumpSecrets"):  # allowed, not, uncatalogued
            refused = refusal(await client.call_tool(name))
            assert refused["message"] == f'Refused (unknown_tool): there is no tool named "{name}"'
        assert backend.read("tools/call") == []
        backend.script({"tools/list": {"tools": [{"name": "listTemplates"}]}})  # without a word
        assert text(await client.call_tool("listTemplates")) == "done"
