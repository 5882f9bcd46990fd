"""A template with a query is listed, read, watched and completed, by the gateway and the guard."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from mcp import types
from mcp.server.mcpserver import MCPServer

from rolegate.embedded import AsyncEngine
from rolegate.mcp import protect
from tests.gateway.support import Gateway, write_policy
from tests.mcp.support import NEW, connect, listening, refusal_code

pytestmark = pytest.mark.anyio

SHELF, BOX = "notes://shelves/{shelf}{?sort,limit,owner}", "notes://boxes/{box}{?owner}"
CATALOG = """\
[permissions]
use = "Use"
[objects]
shelf = "name"
rows = "number"
[tools]
[resources."%(prefix)snotes://shelves/{shelf}{?sort,limit}"]
requires = ["use"]
objects = { shelf = "shelf:read", "limit?" = "rows:read" }
[resources."%(prefix)snotes://boxes/{box}"]
requires = ["use"]
"""
ROLES = "p, role:User, *, use\ng, mina, role:User, acme\n"
GRANTS = "p, mina, acme, shelf, work, read\np, mina, acme, rows, 0..10, read\n"


def notes():
    server = MCPServer("notes")

    @server.resource(SHELF)
    def shelf(shelf: str, sort: str = "name", limit: int = 3, owner: str = "") -> str:
        return f"{limit} of {shelf} by {sort}"

    @server.resource(BOX)
    def box(box: str, owner: str = "") -> str:
        return box

    @server.completion()
    async def complete(ref, argument, context):
        assert ref.uri in (SHELF, BOX)
        return types.Completion(values=["work", "diary", "5", "50"])

    return server


@pytest.fixture(params=["guard", "gateway"])
async def client(request, tmp_path):
    async with AsyncExitStack() as stack:
        if request.param == "guard":
            policies = write_policy(tmp_path, CATALOG % {"prefix": ""}, ROLES)
            (policies / "objects.csv").write_text(GRANTS)
            engine = await stack.enter_async_context(AsyncEngine(policies))
            protect(server := notes(), engine, workspace="acme", user="mina")
            yield await stack.enter_async_context(connect(server, NEW))
            return
        url = await stack.enter_async_context(listening(notes().streamable_http_app()))
        servers = {"another": {"url": url}, "notes": {"url": url}}
        catalog = CATALOG % {"prefix": "notes/"}
        gateway = Gateway(tmp_path, catalog=catalog, roles=ROLES, servers=servers)
        (gateway.policies / "objects.csv").write_text(GRANTS)
        key = gateway.key()
        stack.push_async_callback(asyncio.to_thread, (await asyncio.to_thread(gateway.start)).stop)
        yield await stack.enter_async_context(gateway.connect(key, revision=NEW))


async def test_a_template_with_a_query(client):
    async def read(end):
        return (await client.read_resource(f"notes://{end}")).contents[0].text

    async def complete(template, name, **given):
        ref = types.ResourceTemplateReference(uri=template)
        return (await client.complete(ref, {"name": name, "value": ""}, given)).completion.values

    listed = (await client.list_resource_templates()).resource_templates
    assert {each.uri_template for each in listed} == {SHELF, BOX}

    assert await read("shelves/work") == "3 of work by name"
    assert await read("shelves/work?limit=5&sort=last%20edit") == "5 of work by last edit"
    assert await read("boxes/old") == "old"
    for end, code in {
        "shelves/diary?limit=5": "object_not_granted",
        "shelves/work?limit=50": "object_not_granted",
        "shelves/work?limit=": "invalid_object",
        "shelves/work?limit=+5": "invalid_object",
        "shelves/work?shelf=diary": "unknown_tool",
        "shelves/work?owner=boss": "unknown_tool",
        "boxes/old?owner=boss": "unknown_tool",
    }.items():
        assert await refusal_code(read(end)) == code, end

    uris = ["notes://shelves/work?limit=5", "notes://shelves/diary?limit=5"]
    async with client.listen(resource_subscriptions=uris) as stream:
        assert stream.honored.resource_subscriptions == uris[:1]

    assert await complete(SHELF, "shelf") == ["work"]
    assert await complete(SHELF, "limit", shelf="work") == ["5"]
    assert await complete(SHELF, "sort", shelf="work")
    assert await complete(BOX, "box")
    assert await refusal_code(complete(SHELF, "sort", shelf="diary")) == "object_not_granted"
    assert await refusal_code(complete(BOX, "owner", box="old")) == "unknown_tool"
    assert await refusal_code(complete(BOX, "box", owner="boss")) == "unknown_tool"
