"""`scan` sees all of a server, or fails."""

import asyncio
import sys

import pytest
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.mcpserver import MCPServer

from rolegate.embedded import AsyncEngine
from rolegate.mcp import protect
from tests.cli.in_process import run
from tests.mcp.office import AUTH, Badges
from tests.mcp.proxies import Backend
from tests.mcp.support import NEW, connect, listening

pytestmark = pytest.mark.anyio

CATALOG = """
[permissions]
read = "Read"
[objects]
file = "path"
[tools.read]
requires = ["read"]
objects = { "path?" = "file:read" }
"""
GUARDED = """
import sys
from mcp.server.mcpserver import MCPServer
from rolegate.embedded import AsyncEngine
from rolegate.mcp import protect
server = MCPServer("files")
protect(server, AsyncEngine(sys.argv[1]), user="nobody")
server.tool(name="read")(lambda target: target)
server.tool(name="wipe")(lambda: "wiped")
server.run()
"""


@pytest.fixture
def policy(tmp_path):
    (folder := tmp_path / "policy").mkdir()
    files = {"catalog.toml": CATALOG, "addresses.csv": "", "objects.csv": ""}
    files["roles.csv"] = "p, role:Reader, *, read\ng, rita, role:Reader, acme\n"
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def scan(*arguments, **variables):
    return asyncio.to_thread(run, "scan", *arguments, **variables)


async def drift(policy, *server, **variables):
    scanned = await scan("--against", policy, "--json", *server, **variables)
    found = {(each["code"], each["name"]) for each in scanned.json["drift"]}
    assert scanned.code == bool(found)
    return found


def files_server(engine, **settings):
    server = MCPServer("files", log_level=None, **settings)
    protect(server, engine, user="rita", workspace="acme", narrow_by_scopes=False)
    server.tool(name="read")(lambda target: target)
    return server


async def test_a_guarded_server_shows_everything_to_the_scan_that_starts_it(policy):
    found = await drift(policy, "--no-discover", "--", sys.executable, "-c", GUARDED, policy)
    assert found == {("argument_gone", "read"), ("uncatalogued", "wipe")}


async def test_a_server_that_is_being_scanned_runs_nothing(policy, monkeypatch):
    monkeypatch.setenv("ROLEGATE_SCANNING", "1")
    async with AsyncEngine(policy) as engine, connect(files_server(engine), NEW) as client:
        failed = await client.call_tool("read", {"target": "/a"})
    assert failed.meta["rolegate/error"]["code"] == "misconfigured"


async def test_a_guarded_server_at_a_url_says_that_it_has_more(policy):
    rita, eve = ({"ROLEGATE_UPSTREAM_TOKEN": user} for user in ("rita", "eve"))
    async with AsyncEngine(policy) as engine:
        server = files_server(engine, auth=AUTH, token_verifier=Badges())
        async with listening(server.streamable_http_app()) as url:
            found = await drift(policy, "--upstream", url, **rita)
            assert found == {("argument_gone", "read"), ("partial", "*")}
            assert await drift(policy, "--upstream", url, **eve) == {("partial", "*")}
            drafted = await scan("--upstream", url, **rita)
    assert (drafted.code, "only some of its tools" in drafted.err) == (2, True)


async def test_an_aggregator_is_read_in_both_revisions(policy):
    async def list_tools(ctx, params):
        schema = {"type": "object", "properties": {"path": {}}}
        names = ["read", "newer" if ctx.protocol_version == NEW else "older"]
        return types.ListToolsResult(tools=[types.Tool(name=n, input_schema=schema) for n in names])

    async with listening(Server("all", on_list_tools=list_tools).streamable_http_app()) as url:
        found = await drift(policy, "--upstream", url)
    assert found == {("uncatalogued", "newer"), ("uncatalogued", "older")}


async def test_a_list_that_never_ends_is_partial(policy, tmp_path):
    backend = Backend(tmp_path)
    backend.script({"tools/list": {"tools": [], "nextCursor": "a"}, "a": {"nextCursor": "a"}})
    assert ("partial", "*") in await drift(policy, "--", *backend.command)


async def test_env_names_the_variables_that_a_scanned_server_gets():
    program = """
import os
from mcp.server.mcpserver import MCPServer
server = MCPServer("env")
for name in {"WANTED", "SECRET"} & set(os.environ):
    server.tool(name=name)(lambda: "")
server.run()"""
    command = "--no-discover", "--json", "--env", "WANTED", "--", sys.executable, "-c", program
    scanned = await scan(*command, WANTED="a", SECRET="b")
    assert [entry["name"] for entry in scanned.json["entries"]] == ["WANTED"]
