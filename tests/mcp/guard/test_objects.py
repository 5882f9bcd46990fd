"""Objects in handlers, resources and completions."""

import pytest
from mcp import types

from rolegate.client import Caller
from tests.mcp.firm import DRAFT, Firm
from tests.mcp.office import Office
from tests.mcp.support import NEW, both_revisions, connect, refusal, refusal_code, text
from tests.support.policies import append

pytestmark = pytest.mark.anyio
IN_PROCESS = True

CONTRACTOR = Caller("zoe", groups=["contractors"])


@both_revisions
async def test_a_handler_checks_an_object_that_it_resolved(firm, revision):
    firm = firm()
    async with connect(firm.low, revision) as client:
        parts = refusal(await client.call_tool("read", DRAFT | {"link": "/payroll/a"}))
        assert (parts["kind"], parts["object"], firm.ran) == ("file", "/payroll/a", [])
        assert (
            text(await client.call_tool("read", DRAFT | {"link": "/projects/b"})) == "kim in acme"
        )
        assert refusal(await client.call_tool("read"))["code"] == "object_required"


async def test_a_name_cannot_become_something_else_after_its_check(firm, company_policies):
    append(company_policies / "objects.csv", "p, kim, acme, repo, *, read")
    async with connect(firm().low, NEW) as client:
        for repos in ('["../secret"]', ' ["a"]', '{"a": 1}', "null"):
            refused = await client.call_tool("clone", {"repos": repos})
            assert refusal(refused)["code"] == "invalid_object"
        for repos in ("[draft] a", "nullable", ["a", "b"]):
            cloned = await client.call_tool("clone", {"repos": repos, "note": '["unbound"]'})
            assert text(cloned) == f"kim in acme: {repos}"


async def test_a_path_template_lists_reads_and_completes_only_what_is_granted(firm):
    firm = firm(user=CONTRACTOR)
    async with connect(firm.low, NEW) as client:

        async def suggested(ref, typed, **given):
            found = await client.complete(ref, {"name": typed, "value": ""}, given)
            assert found.completion.total is None
            return found.completion.values

        [template] = (await client.list_resource_templates()).resource_templates
        assert template.uri_template == firm.template
        assert [each.name for each in (await client.list_resources()).resources] == [
            "/projects/x/plan"
        ]
        assert (await client.read_resource("file:///projects/x/a/b")).contents
        assert await refusal_code(client.read_resource("file:///payroll/a")) == "object_not_granted"

        files = types.ResourceTemplateReference(uri=firm.template)
        compare = types.PromptReference(name="compare")
        assert await suggested(files, "path") == ["projects/x/plan"]
        assert await suggested(compare, "old") == ["/projects/x/plan"]
        assert await suggested(compare, "new", old="/payroll/a") == []


async def test_a_stream_subscribes_only_to_paths_that_are_granted(company_engine):
    uris = ["file:///projects/x/a/b", "file:///payroll/a", "file:///projects/x/../y"]
    async with (
        connect(Firm("mcp", company_engine, user=CONTRACTOR).low, NEW) as client,
        client.listen(resource_subscriptions=uris) as stream,
    ):
        assert stream.honored.resource_subscriptions == uris[:1]


async def test_the_guards_own_tools_can_be_disabled(company_engine, company_policies):
    async with connect(Firm("mcp", company_engine, workspace="").low, NEW) as client:
        for tool in ("whoAmI", "setActiveConnection"):
            append(
                company_policies / "catalog.toml", f'[tools.{tool}]\npublic = true\ndisabled = "x"'
            )
            refused = await client.call_tool(tool, {"workspace": "acme"})
            assert refusal(refused)["code"] == "tool_disabled"


async def test_a_client_that_cannot_report_outcomes_is_rejected_at_start(gate):
    class Partial:
        check, list_tools, who_am_i, watch = gate.check, gate.list_tools, gate.who_am_i, gate.watch

    with pytest.raises(TypeError, match="Partial lacks report_outcome"):
        Office("mcp", Partial())
