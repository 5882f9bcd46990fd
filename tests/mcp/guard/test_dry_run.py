"""`unsafe_audit_only`: every call of an authenticated caller is checked, and runs."""

import pytest
from mcp import types

from rolegate.client import Caller
from rolegate.embedded import AsyncEngine
from tests.mcp.firm import DRAFT, FILES, Person
from tests.mcp.support import (
    NEW,
    both_revisions,
    connect,
    error_of,
    move,
    offered,
    refusal,
    text,
    tool_names,
)
from tests.support.rpc import call
from tests.support.transports import Embedded

pytestmark = pytest.mark.anyio

TOOLS = ["clone", "erase", "move", "read", "relay", "shell", "uncatalogued"]


def own_tools(workspace):
    return ["whoAmI"] if workspace else ["whoAmI", "setActiveConnection"]


@both_revisions
async def test_every_call_runs_and_is_checked_as_a_dry_run(firm, company_engine, revision, caplog):
    class Recording:
        def __getattr__(self, name):
            return getattr(company_engine, name)

        async def check(self, *given, audit_only, **options):
            decision = await company_engine.check(*given, audit_only=audit_only, **options)
            verdicts.append(audit_only and (decision.allowed or decision.refusal.code))
            return decision

    verdicts, person = [], Person("decline")
    firm = firm(Recording(), workspace="", unsafe_audit_only=True)
    assert "THE POLICY IS NOT ENFORCED" in caplog.text
    calls = [
        ("read", DRAFT | {"link": "/payroll/a"}, [True, "object_not_granted"]),
        ("erase", DRAFT, ["confirmation_required"]),
        ("uncatalogued", {}, ["unknown_tool"]),
        ("relay", {"tool": "shell", "arguments": {}}, [True, "tool_disabled"]),
    ]
    async with connect(firm.low, revision, elicitation_callback=person) as client:
        for tool, arguments, expected in calls:
            verdicts.clear()
            assert text(await client.call_tool(tool, arguments)) == "kim in acme"
            assert verdicts == expected
        assert (
            text(await client.call_tool("shell", await move(client, "globex"))) == "kim in globex"
        )
    assert person.asked == []


@pytest.mark.parametrize(("user", "workspace"), [("zoe", "acme"), ("olga", "")])
async def test_lists_are_whole(firm, user, workspace):
    firm = firm(user=user, workspace=workspace, unsafe_audit_only=True)
    async with connect(firm.low, NEW) as client:
        assert sorted(await tool_names(client)) == sorted(own_tools(workspace) + TOOLS)
        assert (await offered(client)).get("shell") == (None if workspace else (["acme"], False))
        assert [each.name for each in (await client.list_prompts()).prompts] == ["compare"]
        assert [each.name for each in (await client.list_resources()).resources] == FILES
        assert (await client.list_resource_templates()).resource_templates
        typing = {"name": "old", "value": ""}
        suggested = await client.complete(types.PromptReference(name="compare"), typing)
        assert suggested.completion.values == FILES
        me = (await client.call_tool("whoAmI")).structured_content
    assert (me["tools"], me["hidden_tools"], "dry run" in me["note"]) == (TOOLS, [], True)


async def test_credentials_workspaces_and_outages_still_count(firm, company_policies, tmp_path):
    with Embedded(company_policies, f"sqlite:///{tmp_path}/keys.db") as service:
        key = call(service.client(), "CreateApiKey", user="kim", workspace="acme", name="k").token
    async with AsyncEngine(company_policies, database=service.database, timeout=20) as engine:
        for user, workspace, code in (
            (Caller(token=key + "x"), "acme", "invalid_token"),
            (Caller("kim", app="assistant"), "acme", "app_not_approved"),
            (Caller(token=key), "globex", "workspace_not_allowed"),
            ("stranger", "", "no_workspace"),
        ):
            guarded = firm(engine, user=user, workspace=workspace, unsafe_audit_only=True)
            async with connect(guarded.low, NEW) as client:
                if workspace:
                    assert await tool_names(client) == own_tools(workspace)
                assert refusal(await client.call_tool("shell"))["code"] == code
            assert guarded.ran == []
        async with connect(firm(engine, unsafe_audit_only=True).low, NEW) as client:
            (company_policies / "catalog.toml").unlink()
            assert (await client.call_tool("shell")).meta["rolegate/error"]["retryable"]
            await error_of(client.list_tools())


async def test_only_true_turns_it_on(firm):
    with pytest.raises(TypeError, match="True or False"):
        firm(unsafe_audit_only="false")
