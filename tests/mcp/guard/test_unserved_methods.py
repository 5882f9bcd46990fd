"""What the guard will not serve is not found, and not advertised."""

import pytest
from mcp import types
from mcp.server.lowlevel import Server

from rolegate.mcp import protect
from tests.mcp.support import NEW, both_revisions, connect, error_of

pytestmark = pytest.mark.anyio
IN_PROCESS = True


@pytest.mark.parametrize("method", ["resources/subscribe", "initialize"])
async def test_a_method_that_the_revision_has_removed_is_not_found(office, method):
    request = types.Request[dict, str](method=method, params={"uri": "mail://uncatalogued"})
    async with connect(office().low, NEW) as client:
        error = await error_of(client.session.send_request(request, types.Result))
    assert error.code == types.METHOD_NOT_FOUND


@both_revisions
@pytest.mark.parametrize("opened", [[], ["tasks/get"]])
async def test_tasks_are_advertised_only_where_their_methods_are_open(gate, revision, opened):
    async def list_tools(ctx, params):
        needs = {"listContacts": "optional", "sendEmail": "required"}
        tools = [
            types.Tool(name=name, input_schema={"type": "object"}, execution={"taskSupport": need})
            for name, need in needs.items()
        ]
        return types.ListToolsResult(tools=tools)

    server = Server("tasks", on_list_tools=list_tools)
    server.extensions["io.modelcontextprotocol/tasks"] = {}
    protect(server, gate, user="mina", workspace="acme", pinned=True, unsafe_open_methods=opened)
    async with connect(server, revision) as client:
        if revision == NEW:
            assert bool(client.server_capabilities.extensions) == bool(opened)
        else:
            tools = (await client.list_tools()).tools[1:]
            shown = [(tool.name, tool.execution and tool.execution.task_support) for tool in tools]
            as_tasks = [("listContacts", "optional"), ("sendEmail", "required")]
            assert shown == (as_tasks if opened else [("listContacts", None)])
