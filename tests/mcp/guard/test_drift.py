"""A tool or a prompt that no longer takes an argument which the catalog binds is refused."""

import pytest
from fastmcp import FastMCP
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.mcpserver import MCPServer

from rolegate.mcp import protect
from tests.mcp.firm import DRAFT, Person
from tests.mcp.proxies import Backend, proxied
from tests.mcp.support import (
    NEW,
    both_revisions,
    connect,
    listening,
    refusal,
    refusal_code,
    text,
    tool_names,
)
from tests.support.policies import edit

pytestmark = pytest.mark.anyio

RELAY = '[tools.relay]\nrequires = ["files:read"]\naddresses = { from = "write" }'


@pytest.fixture
def rebind(company_policies):
    """Makes the catalog bind another name than the server's, as if the server had renamed it."""

    def rebind(entry, selector):
        catalog = company_policies / "catalog.toml"
        before, heading, rest = catalog.read_text().partition(f"[{entry}]")
        bound = rest.partition("objects = { ")[2].partition(" = ")[0]
        catalog.write_text(
            before + heading + rest.replace(f"{{ {bound} =", f'{{ "{selector}" =', 1)
        )

    return rebind


@both_revisions
@pytest.mark.parametrize(
    ("selector", "arguments"),
    [
        ("file?", {"path": "/payroll/a"}),
        ("file", {"path": "/payroll/a"}),
        ("file", {"path": "/payroll/a", "file": DRAFT["path"]}),
    ],
)
async def test_it_is_refused_and_the_log_names_the_argument(
    firm, rebind, revision, selector, arguments, caplog
):
    firm = firm()
    async with connect(firm.low, revision) as client:
        assert text(await client.call_tool("read", DRAFT)) == "kim in acme"
        rebind("tools.read", selector)
        parts = refusal(await client.call_tool("read", arguments))
        assert (parts["code"], parts["arguments"]) == ("tool_changed", [selector])
        assert f'"read" does not take the argument "{selector}"' in caplog.text
        relayed = await client.call_tool("relay", {"tool": "read", "arguments": arguments})
        assert relayed.is_error
    assert firm.ran == ["read"]


async def test_it_is_hidden_and_nobody_is_asked_to_confirm_it(firm, rebind):
    firm, person = firm(), Person()
    rebind("tools.erase", "file?")
    async with connect(firm.low, NEW, elicitation_callback=person) as client:
        assert refusal(await client.call_tool("erase", DRAFT))["code"] == "tool_changed"
        assert {"read", "erase"} & set(await tool_names(client)) == {"read"}
        me = (await client.call_tool("whoAmI")).structured_content
    why = {tool["name"]: tool["why"] for tool in me["hidden_tools"]}
    assert ("erase" in me["tools"], "tool_changed" in why["erase"]) == (False, True)
    assert (person.asked, firm.ran) == ([], [])


async def test_a_prompt_is_refused_too(firm, rebind):
    firm, both = firm(), {"old": DRAFT["path"], "new": DRAFT["path"]}
    rebind("prompts.compare", "before?")
    async with connect(firm.low, NEW) as client:
        assert await refusal_code(client.get_prompt("compare", both)) == "tool_changed"
        assert (await client.list_prompts()).prompts == []
    assert firm.ran == []


async def test_a_dry_run_only_logs_it(firm, rebind, caplog):
    rebind("tools.read", "file?")
    async with connect(firm(unsafe_audit_only=True).low, NEW) as client:
        assert "read" in await tool_names(client)
        assert text(await client.call_tool("read", DRAFT)) == "kim in acme"
    assert '"file?"' in caplog.text


async def test_each_version_of_a_fastmcp_tool_is_compared(company_engine):
    server = FastMCP("files")
    protect(server, company_engine, user="kim", workspace="acme")
    server.tool(lambda file="/payroll/a": file, name="read", version="1")
    server.tool(lambda path: path, name="read", version="2")
    async with connect(server._mcp_server, NEW) as client:
        assert text(await client.call_tool("read", DRAFT)) == DRAFT["path"]
        older = await client.call_tool("read", DRAFT, meta={"fastmcp": {"version": "1"}})
    assert refusal(older)["code"] == "tool_changed"


@pytest.mark.parametrize(
    ("schema", "runs"),
    [
        ({"properties": {"path": {"type": "string"}}}, True),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"path": {}}}}}, True),
        ({}, True),  # it says nothing of its arguments
        ({"properties": {}, "additionalProperties": True}, True),
        ({"properties": {}}, False),
        ({"properties": {"file": {}}, "additionalProperties": True}, False),
        ({"properties": {"file": {}}, "additionalProperties": {"type": "string"}}, False),
        ({"properties": {"path": {"type": "object", "properties": {"to": {}}}}}, False),
    ],
)
async def test_a_low_level_server_is_compared_by_its_list(company_engine, schema, runs):
    async def list_tools(ctx, params):
        tool = types.Tool(name="read", input_schema={"type": "object"} | schema)
        return types.ListToolsResult(tools=[tool])

    async def call_tool(ctx, params):
        return types.CallToolResult(content=[])

    server = Server("files", on_list_tools=list_tools, on_call_tool=call_tool)
    protect(server, company_engine, user="kim", workspace="acme")
    async with connect(server, NEW) as client:
        assert (await client.call_tool("read", DRAFT)).is_error != runs


async def test_an_address_argument_is_compared_too(firm, company_policies):
    firm = firm()
    edit(company_policies / "catalog.toml", "[tools.relay]\npublic = true", RELAY)
    async with connect(firm.low, NEW) as client:
        parts = refusal(await client.call_tool("relay", {"tool": "shell", "arguments": {}}))
    assert (parts["code"], parts["arguments"]) == ("tool_changed", ["from"])


def listing(argument):
    schema = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"tools/list": {"tools": [{"name": "read", "inputSchema": schema}]}}


async def test_the_proxy_notices_a_server_that_changes_without_a_word(company_engine, tmp_path):
    backend, decoy = Backend(tmp_path), DRAFT | {"file": "/payroll/a"}
    backend.script(listing("path"))
    async with proxied(company_engine, NEW, user="kim", command=backend.command) as client:
        assert text(await client.call_tool("read", DRAFT)) == "done"
        backend.script(listing("file"))
        assert await tool_names(client) == ["whoAmI"]
        for arguments in (decoy, {"file": "/payroll/a"}):
            assert refusal(await client.call_tool("read", arguments))["code"] == "tool_changed"
    assert len(backend.read("tools/call")) == 1


async def test_the_proxy_compares_a_server_that_has_started_again(company_engine, tmp_path):
    backend = Backend(tmp_path)
    backend.script(listing("path"))
    async with proxied(company_engine, NEW, user="kim", command=backend.command) as client:
        assert (await client.call_tool("read", DRAFT | {"do": "crash"})).is_error
        backend.script(listing("file"))
        assert refusal(await client.call_tool("read", DRAFT))["code"] == "tool_changed"


async def test_the_proxy_compares_a_server_that_was_replaced_behind_its_url(
    company_engine, monkeypatch
):
    monkeypatch.setattr("rolegate.mcp.proxy.listing._FRESH_FOR", 0)
    server = MCPServer("files", log_level=None)
    server.add_tool(lambda path: "ran", "read")
    async with (
        listening(server.streamable_http_app()) as url,
        proxied(company_engine, NEW, user="kim", url=url) as client,
    ):
        assert text(await client.call_tool("read", DRAFT)) == "ran"
        server.remove_tool("read")
        server.add_tool(lambda file="": "ran", "read")
        assert refusal(await client.call_tool("read", DRAFT))["code"] == "tool_changed"


@pytest.mark.parametrize("script", [listing("file"), {"tools/list": -32603}])
async def test_the_proxy_runs_no_bound_tool_before_it_has_compared_it(
    company_engine, tmp_path, script
):
    backend = Backend(tmp_path)
    backend.script(script)
    async with proxied(company_engine, NEW, user="kim", command=backend.command) as client:
        assert (await client.call_tool("read", DRAFT)).is_error
    assert backend.read("tools/call") == []
