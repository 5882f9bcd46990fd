"""Errors, extensions and headers keep their meaning between the protocol's revisions."""

import json

import httpx2
import pytest
from mcp import MCPError, types
from mcp.client.extension import advertise
from mcp.server.lowlevel import Server

from rolegate.mcp.proxy import extensions
from rolegate.mcp.proxy.extensions import APPS, WITH_APPS
from tests.mcp.proxies import Backend, http_proxy, proxied
from tests.mcp.support import (
    NEW,
    OLD,
    api_key,
    both_revisions,
    connect,
    error_of,
    listening,
    refusal,
    text,
)
from tests.support.rpc import SUPPORT

pytestmark = pytest.mark.anyio

INBOX = "mail://boxes/support@acme.example/inbox"
LINK = {"mode": "url", "url": "https://mail.example/connect", "message": "Connect."}
TASKS = "io.modelcontextprotocol/tasks"


@pytest.fixture
def backend(tmp_path):
    return Backend(tmp_path)


@pytest.fixture
async def newer():
    """A server of 2026-07-28 alone. A test sets its tool's `header`, or an `error` to raise."""

    async def call(ctx, params):
        if server.error:
            raise server.error
        if params.arguments.get("link") and not params.input_responses:
            asked = {"link": {"method": "elicitation/create", "params": LINK}}
            return {"resultType": "input_required", "inputRequests": asked}
        seen = {
            "declared": ctx.params["_meta"][types.CLIENT_CAPABILITIES_META_KEY].get("extensions"),
            "header": ctx.request.headers.get(f"mcp-param-{server.header}"),
        }
        return types.CallToolResult(content=[types.TextContent(text=json.dumps(seen))])

    async def tools(ctx, params):
        region = {"type": "string", "x-mcp-header": server.header}
        schema = {"type": "object", "properties": {"region": region}}
        return types.ListToolsResult(tools=[types.Tool(name="listContacts", input_schema=schema)])

    async def resources(ctx, params):
        return types.ListResourcesResult(resources=[])

    async def read(ctx, params):
        raise server.error

    async def no_handshake(ctx, call_next):
        if ctx.method == "initialize":
            raise MCPError(types.UNSUPPORTED_PROTOCOL_VERSION, "Only 2026-07-28 is served")
        return await call_next(ctx)

    handlers = {"on_list_resources": resources, "on_read_resource": read}
    server = Server("newer", on_call_tool=call, on_list_tools=tools, **handlers)
    server.middleware.append(no_handshake)
    server.error, server.header, server.extensions = None, "Region", {APPS: {}, TASKS: {}}
    async with listening(server.streamable_http_app()) as server.url:
        yield server


async def seen(client, **arguments):
    return json.loads(text(await client.call_tool("listContacts", arguments)))


@both_revisions
async def test_an_older_servers_codes_reach_only_clients_that_have_them(gate, backend, revision):
    modern = {-32002: -32603, -32042: -32603, -32020: -32603, -32022: -32603, -32050: -32603}
    async with proxied(gate, revision, command=backend.command) as client:
        for code in (*modern, -32000, -32602, 4711):
            backend.script({"tools/call": code, "resources/read": code})
            wanted = modern.get(code, code) if revision == NEW else code
            error = await error_of(client.call_tool("listContacts"))
            assert (error.code, error.message) == (wanted, "No.")
            wanted = -32602 if (code, revision) == (-32002, NEW) else wanted
            assert (await error_of(client.read_resource(INBOX))).code == wanted


@both_revisions
async def test_a_newer_servers_codes_keep_their_meaning(gate, newer, revision):
    needs = {"requiredCapabilities": {"sampling": {}}}
    async with proxied(gate, revision, url=newer.url) as client:
        for code, data, older in (
            (-32602, {"uri": INBOX}, -32002),
            (-32602, None, -32602),
            (-32021, needs, -32021),
            (-32020, None, -32603),
        ):
            newer.error = MCPError(code, "No.", data)
            error = await error_of(client.read_resource(INBOX))
            assert (error.code, error.data) == (code if revision == NEW else older, data)
        newer.error = MCPError(-32022, "Not that one.", {"supported": [OLD], "requested": NEW})
        failed = await client.call_tool("listContacts", {})
        assert failed.meta["rolegate/error"] == {"code": "upstream_unavailable", "retryable": True}
        newer.error = None
        assert await seen(client)


async def test_an_older_servers_link_becomes_a_question(gate, backend):
    def needs_link():
        data = {"elicitations": [LINK | {"elicitationId": "1"}]}
        backend.script({"tools/call": (-32042, "Connect first.", data)})

    async def elicit(context, params):
        assert params.url == LINK["url"]
        backend.script({})
        return types.ElicitResult(action=actions.pop())

    actions, person = ["decline", "accept"], {"elicitation_callback": elicit}
    async with proxied(gate, NEW, client=person, command=backend.command) as client:
        needs_link()
        assert text(await client.call_tool("listContacts")) == "done"
        needs_link()
        assert refusal(await client.call_tool("listContacts"))["code"] == "confirmation_required"
    assert [set(call["params"]) for call in backend.read("tools/call")] == [
        {"name", "arguments"}
    ] * 3
    needs_link()
    for revision, code in ((NEW, -32021), (OLD, -32042)):
        async with proxied(gate, revision, command=backend.command) as client:
            error = await error_of(client.call_tool("listContacts"))
            assert (error.code, error.data["elicitations"][0]["url"]) == (code, LINK["url"])


async def test_a_newer_servers_link_gets_the_id_that_an_older_client_needs(gate, newer):
    async def elicit(context, params):
        ids.append(params.elicitation_id)
        return types.ElicitResult(action="accept")

    ids = []
    async with proxied(gate, OLD, client={"elicitation_callback": elicit}, url=newer.url) as client:
        assert await seen(client, link=True)
    assert list(map(bool, ids)) == [True]


@both_revisions
async def test_a_shared_server_learns_of_each_clients_apps_and_no_more(gate, newer, revision):
    declared = [advertise(APPS, WITH_APPS[APPS]), advertise(TASKS), advertise("com.example/x")]
    for given, told in ((declared, WITH_APPS), ([], None)):
        settings = {"extensions": given}
        async with proxied(gate, revision, client=settings, shared=True, url=newer.url) as client:
            assert (await seen(client))["declared"] == told
            assert client.server_capabilities.extensions == {APPS: {}}


@pytest.mark.parametrize(
    ("settings", "relayed"),
    [
        ({"mimeTypes": ["a/b", "text/html; profile=mcp-app"], "more": 1}, WITH_APPS),
        ({"mimeTypes": "text/html;profile=mcp-app"}, {APPS: {}}),
        ({"mimeTypes": [{}]}, {APPS: {}}),
        (None, {}),
    ],
)
def test_a_client_cannot_make_up_settings(settings, relayed):
    assert extensions.of_client({"extensions": {APPS: settings}}) == relayed


async def test_a_header_that_a_tool_gains_in_silence_fails_one_call(gate, newer):
    async with proxied(gate, OLD, url=newer.url) as client:
        assert (await seen(client, region="eu"))["header"] == "eu"
        newer.header = "Zone"
        assert (await error_of(seen(client, region="eu"))).code == types.INTERNAL_ERROR
        assert (await seen(client, region="eu"))["header"] == "eu"


async def test_headers_are_checked_from_the_first_call_and_large_calls_arrive(
    office_service, backend, tmp_path
):
    properties = {"from": {"type": "string", "x-mcp-header": "From"}, "body": {"type": "string"}}
    tool = {"name": "sendEmail", "inputSchema": {"type": "object", "properties": properties}}
    backend.script({"tools/list": {"tools": [tool]}})
    key, large = api_key(office_service, "mina", "acme").token, SUPPORT | {"body": "x" * 2**23}
    meta = {types.PROTOCOL_VERSION_META_KEY: NEW, types.CLIENT_CAPABILITIES_META_KEY: {}}
    params = {"name": "sendEmail", "arguments": SUPPORT, "_meta": meta}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    headers = {"Authorization": f"Bearer {key}", "Mcp-Protocol-Version": NEW}
    headers |= {"Mcp-Method": "tools/call", "Mcp-Name": "sendEmail"}
    with http_proxy(office_service, tmp_path, "--", *backend.command) as url:
        for wrong in ({"Mcp-Param-From": "olga@acme.example"}, {}):
            answer = httpx2.post(url, json=message, headers=headers | wrong, trust_env=False)
            assert (answer.status_code, answer.json()["error"]["code"]) == (400, -32020)
        for revision in (NEW, OLD):
            async with connect(url, revision, key) as client:
                await client.list_tools()
                assert text(await client.call_tool("sendEmail", large)) == "done"
    assert [call["params"]["arguments"] == large for call in backend.read("tools/call")] == [
        True
    ] * 2
