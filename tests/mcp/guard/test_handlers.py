"""What a handler can ask of the guard, and what FastMCP's handlers can reach."""

import asyncio

import pytest
from fastmcp import FastMCP
from fastmcp.exceptions import ToolError as FastToolError
from fastmcp.server.middleware.caching import ResponseCachingMiddleware
from fastmcp.server.providers.addressing import hashed_backend_name
from fastmcp.server.transforms.search import RegexSearchTransform
from mcp import types
from mcp.server.mcpserver.exceptions import ToolError

from rolegate.mcp import Refused, current_call, protect
from tests.mcp.office import Office
from tests.mcp.support import (
    NEW,
    OLD,
    both_revisions,
    connect,
    edited,
    refusal,
    refusal_code,
    text,
    tool_names,
)
from tests.support.policies import VIEWER_REFUSAL

pytestmark = pytest.mark.anyio
IN_PROCESS = True

OWN, OTHERS = {"mailbox": "sales@acme.example"}, {"mailbox": "olga@acme.example"}


@both_revisions
@pytest.mark.parametrize("how", ["await", "thread"])
async def test_a_handler_checks_an_address_that_it_resolved(office, revision, how):
    office = office()
    async with connect(office.low, revision) as client:
        parts = refusal(await client.call_tool("getThread", OTHERS | {"how": how}))
        assert (parts["code"], parts["address"]) == ("address_not_granted", OTHERS["mailbox"])
        assert office.ran == []
        assert text(await client.call_tool("getThread", OWN | {"how": how})) == "mina in acme"


@both_revisions
async def test_a_resources_handler_checks_an_address_too(office, revision):
    office = office(user="olga")

    async def foreign() -> str:
        await current_call().require("help@globex.example", "read")
        return "secret"

    office.server.resource(uri := "mail://boxes/olga@acme.example/foreign")(foreign)
    async with connect(office.low, revision) as client:
        assert await refusal_code(client.read_resource(uri)) == "address_not_granted"


async def test_a_completion_does_not_open_its_prompt_to_a_fastmcp_handler(gate):
    office = Office("fastmcp", gate, user="vera")

    async def complete(ctx, params):
        await office.server.render_prompt("summarize", {})

    office.low.add_request_handler("completion/complete", types.CompleteRequestParams, complete)
    async with connect(office.low, NEW) as client:
        typing = client.complete(
            types.PromptReference(name="summarize"), {"name": "mailbox", "value": ""}
        )
        assert await refusal_code(typing) == "address_required"


async def test_a_handler_may_catch_a_refusal(office):
    async with connect(office().low, NEW) as client:
        caught = await client.call_tool("getThread", OTHERS | {"how": "catch"})
    assert (caught.is_error, text(caught)) == (False, "address_not_granted")


async def test_a_handler_that_catches_a_refusal_may_fail_in_its_own_words(office):
    office = office()
    tool_error = FastToolError if office.sdk == "fastmcp" else ToolError

    async def reworded() -> str:
        try:
            await current_call().require(OTHERS["mailbox"], "read")
        except Refused as refused:
            raise tool_error(f"Ask Olga instead. {refused.message}") from refused
        return "read"

    office.server.tool(name="listRules")(reworded)
    async with connect(office.low, NEW) as client:
        failed = await client.call_tool("listRules", {})
    assert failed.is_error
    assert "Ask Olga instead. Refused (address_not_granted)" in text(failed)


async def test_middleware_behind_the_guard_may_recover_from_a_handlers_refusal(gate):
    office = Office("mcp", gate)

    async def fall_back(ctx, call_next):
        try:
            return await call_next(ctx)
        except Refused:
            return {"content": [{"type": "text", "text": "Ask Olga instead."}]}

    office.low.middleware.append(fall_back)
    async with connect(office.low, OLD, validate_tool_results=False) as client:
        recovered = await client.call_tool("getThread", OTHERS)
    assert (recovered.is_error, text(recovered)) == (False, "Ask Olga instead.")
    assert office.ran == []


async def test_a_result_is_withheld_if_its_check_was_never_awaited(office):
    async with connect(office().low, NEW) as client:
        failed = await client.call_tool("getThread", OTHERS | {"how": "forget"})
    assert failed.meta["rolegate/error"]["code"] == "misconfigured"
    assert "mina" not in text(failed)


async def test_a_task_that_outlives_its_call_has_no_caller(office):
    office, tasks, later = office(), [], asyncio.Event()

    async def worker():
        await later.wait()
        return current_call()

    @office.server.tool(name="listRules")
    async def list_rules() -> str:
        tasks.append(asyncio.create_task(worker()))
        return "started"

    async with connect(office.low, NEW) as client:
        assert text(await client.call_tool("listRules")) == "started"
    later.set()
    with pytest.raises(LookupError):
        await tasks[0]


@both_revisions
async def test_a_fastmcp_tool_does_not_run_under_its_hashed_alias(gate, revision):
    from fastmcp import FastMCPApp

    ran, app = [], FastMCPApp("rules")

    @app.tool(name="createRule", model=True)
    def create_rule() -> str:
        ran.append("createRule")
        return "created"

    server, alias = FastMCP(providers=[app]), hashed_backend_name("rules", "createRule")
    await server.call_tool(alias)
    assert ran.pop() == "createRule"  # so the alias is real

    protect(server, gate, user="vera", workspace="acme")
    async with connect(server._mcp_server, revision) as client:
        assert refusal(await client.call_tool(alias))["code"] == "unknown_tool"
    assert ran == []


async def test_fastmcp_tool_search_finds_and_runs_only_what_is_allowed(gate, office_service):
    office = Office("fastmcp", gate, user="vera")
    office.server.add_transform(RegexSearchTransform())
    entries = "[tools.search_tools]\npublic = true\n[tools.call_tool]\npublic = true\n"
    catalog = office_service.policies / "catalog.toml"
    with edited(catalog, "[tools.whoAmI]", entries + "[tools.whoAmI]"):
        async with connect(office.low, NEW) as client:
            found = text(await client.call_tool("search_tools", {"pattern": "."}))
            assert "listContacts" in found
            assert "sendEmail" not in found
            assert (await client.call_tool("call_tool", {"name": "createRule"})).is_error
            assert office.ran == []
            allowed = await client.call_tool("call_tool", {"name": "listContacts"})
            assert text(allowed) == "vera in acme"


async def test_a_fastmcp_handlers_own_call_is_checked_again(gate):
    office = Office("fastmcp", gate, user="vera")

    @office.server.tool(name="searchEmails")
    async def search_emails(mailbox: str) -> str:
        return str(await office.server.call_tool("sendEmail", {"from": mailbox}))

    async with connect(office.low, OLD) as client:
        refused = await client.call_tool("searchEmails", {"mailbox": "support@acme.example"})
    assert refusal(refused)["message"] == VIEWER_REFUSAL
    assert office.ran == []


async def test_a_mounted_server_is_guarded_by_its_parent_or_else_closed(gate):
    ran, child = [], FastMCP("child")
    child.tool(lambda: ran.append(current_call().user), name="listContacts")
    child.tool(lambda: ran.append("rule"), name="createRule")
    parent = FastMCP("parent")
    parent.mount(child)
    protect(parent, gate, user="vera", workspace="acme")
    async with connect(parent._mcp_server, NEW) as client:
        assert refusal(await client.call_tool("createRule"))["code"] == "missing_permission"
        await client.call_tool("listContacts")
    assert ran == ["vera"]

    office, unguarded = Office("fastmcp", gate), FastMCP("parent")
    unguarded.mount(office.server)
    async with connect(unguarded._mcp_server, NEW) as client:
        assert await tool_names(client) == []
        assert (await client.call_tool("listContacts")).is_error
    assert office.ran == []


async def test_fastmcps_cache_may_not_hold_results_that_depend_on_the_workspace(gate):
    with pytest.raises(RuntimeError, match="ResponseCachingMiddleware"):
        Office("fastmcp", gate, server={"middleware": [ResponseCachingMiddleware()]})

    off = {"enabled": False}
    lists_only = ResponseCachingMiddleware(
        call_tool_settings=off, read_resource_settings=off, get_prompt_settings=off
    )
    office = Office("fastmcp", gate, server={"middleware": [lists_only]}, workspace="")
    async with connect(office.low, OLD) as client:
        assert "sendEmail" in await tool_names(client)
        await client.call_tool("setActiveConnection", {"workspace": "globex"})
        assert "sendEmail" not in await tool_names(client)
