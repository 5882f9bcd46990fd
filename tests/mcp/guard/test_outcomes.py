"""The decision log has one row for each MCP call, which says what became of it."""

import json
from contextlib import AsyncExitStack

import pytest
from mcp import types
from mcp.server.mcpserver import MCPServer

from rolegate.client import Caller
from rolegate.embedded import AsyncEngine
from rolegate.mcp import Refused, TokenVerifier, current_call
from rolegate.v1.account_pb2 import CreateApiKeyRequest, RevokeApiKeyRequest
from rolegate.v1.decisions_pb2 import ListDecisionsRequest
from tests.cli.in_process import run
from tests.mcp.firm import DRAFT, Firm, Person
from tests.mcp.proxies import Backend, proxied
from tests.mcp.support import NEW, both_revisions, connect, error_of, listening, tool_names

pytestmark = pytest.mark.anyio

PAYROLL, PLAN = {"path": "/payroll/a"}, "file:///projects/x/plan"


@pytest.fixture
async def company_engine(company_policies, tmp_path):
    database = f"sqlite:///{tmp_path}/log.db"
    settings = {"database": database, "decision_log": "database", "timeout": 20}
    async with AsyncEngine(company_policies, **settings) as engine:
        yield engine


async def rows(engine):
    listed = await engine.admin.ListDecisions(ListDecisionsRequest())
    return [(row.workspace, row.tool, row.code or "allowed") for row in reversed(listed.decisions)]


def add_forgiving_tool(firm):
    @firm.server.tool(name="fetch")
    async def fetch(url: str) -> str:
        try:
            await current_call().require_object("file", "/payroll/a", "read")
        except Refused:
            return "without the payroll"
        return "whole"

    return "fetch", {"url": "https://wiki.acme.example"}


@both_revisions
async def test_each_call_has_one_row(firm, company_engine, revision):
    firm, person = firm(), Person()
    calls = [
        ("read", DRAFT | {"link": "/projects/b"}, "allowed"),
        ("read", DRAFT | {"link": "/payroll/a"}, "object_not_granted"),
        (*add_forgiving_tool(firm), "allowed"),
        ("erase", DRAFT, "allowed"),
        ("erase", DRAFT, "confirmation_required"),
        ("read", DRAFT | {"activeConnection": "globex"}, "workspace_not_allowed"),
        ("setActiveConnection", {"workspace": "globex"}, "workspace_not_allowed"),
    ]
    async with connect(firm.low, revision, elicitation_callback=person) as client:
        for tool, arguments, outcome in calls:
            person.action = "accept" if outcome == "allowed" else "decline"
            assert (await client.call_tool(tool, arguments)).is_error == (outcome != "allowed")
    assert await rows(company_engine) == [("acme", tool, outcome) for tool, _, outcome in calls]


async def test_a_handlers_call_has_a_row_of_its_own(firm, company_engine):
    async with connect(firm().low, NEW) as client:
        for arguments in (DRAFT, PAYROLL):
            await client.call_tool("relay", {"tool": "read", "arguments": arguments})
    assert [row[1:] for row in await rows(company_engine)] == [
        ("relay", "allowed"),
        ("read", "allowed"),
        ("read", "object_not_granted"),
        ("relay", "object_not_granted"),
    ]


async def test_a_tool_that_the_server_lacks_was_not_allowed(firm, company_engine):
    async with connect(firm().low, NEW) as client:
        assert (await client.call_tool("fetch", {"url": "https://wiki.acme.example"})).is_error
    assert await rows(company_engine) == [("acme", "fetch", "unknown_tool")]


async def test_a_call_that_never_reached_its_upstream_was_not_allowed(company_engine):
    async with AsyncExitStack() as upstream:
        app = MCPServer("files", log_level=None).streamable_http_app()
        url = await upstream.enter_async_context(listening(app))
        async with proxied(company_engine, NEW, user="kim", url=url) as client:
            await upstream.aclose()
            assert "did not run" in (await error_of(client.read_resource(PLAN))).message
    assert await rows(company_engine) == [("acme", "file:///{+path}", "upstream_unavailable")]


async def test_a_non_member_never_reaches_the_upstream(gate, tmp_path):
    backend = Backend(tmp_path)
    async with proxied(gate, NEW, user="zoe", command=backend.command) as client:
        assert await tool_names(client) == ["whoAmI"]
        assert "not_a_member" in (await client.call_tool("whoAmI")).structured_content["note"]
    assert backend.read("tools/list") == []


async def test_the_guards_own_refusals_are_there(company_engine):
    async with connect(Firm("mcp", company_engine, user="zoe", workspace="").low, NEW) as client:
        await client.call_tool("read", DRAFT)
        await client.call_tool("whoAmI")
        await client.call_tool("setActiveConnection", {"workspace": "acme"})
        await error_of(client.read_resource(PLAN))
    async with connect(Firm("mcp", company_engine, user=Caller(token="rgk_x")).low, NEW) as client:
        await client.call_tool("whoAmI")
    assert await rows(company_engine) == [
        ("", "read", "no_workspace"),
        ("acme", "setActiveConnection", "not_a_member"),
        ("", "file:///{+path}", "no_workspace"),
        ("acme", "whoAmI", "invalid_token"),
    ]


async def test_a_revoked_key_is_logged_under_its_owner_and_a_made_up_one_is_not(company_engine):
    accounts = company_engine.accounts
    made = await accounts.CreateApiKey(CreateApiKeyRequest(user="kim", workspace="acme", name="k"))
    await accounts.RevokeApiKey(RevokeApiKeyRequest(user="kim", id=made.key.id))
    for token in (made.token, "rgk_made-up"):
        assert await TokenVerifier(company_engine).verify_token(token) is None
    for workspace in ("acme", "globex"):
        decision = await company_engine.check(Caller(token=made.token), workspace, "read")
        assert (decision.refusal.code, decision.user) == ("invalid_token", "")
    listed = await company_engine.admin.ListDecisions(ListDecisionsRequest())
    assert [(row.workspace, row.tool, row.user, row.key_id) for row in listed.decisions] == [
        ("globex", "read", "", ""),
        ("acme", "read", "kim", made.key.id),
        ("acme", "", "kim", made.key.id),
    ]


async def test_lists_and_completions_are_no_calls(firm, company_engine):
    async with connect(firm().low, NEW) as client:
        assert (await client.list_resources()).resources
        typing = {"name": "old", "value": ""}
        suggested = await client.complete(types.PromptReference(name="compare"), typing)
        assert suggested.completion.values
    assert await rows(company_engine) == []


async def test_a_calls_last_line_in_a_file_is_true_and_replay_counts_it_once(
    company_policies, tmp_path
):
    log = tmp_path / "decisions.log"
    async with AsyncEngine(company_policies, decision_log=log, timeout=20) as engine:
        firm = Firm("mcp", engine)
        call = add_forgiving_tool(firm)
        async with connect(firm.low, NEW) as client:
            await client.call_tool(*call)
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    said = [(line["allowed"], "reported" in line) for line in lines]
    assert said == [(True, False), (False, False), (True, True)]
    assert len({line["call_id"] for line in lines}) == 1
    report = run("replay", log, "--policies", company_policies, "--json").json
    assert (sum(report["counts"].values()), sum(report["skipped"].values())) == (1, 0)
