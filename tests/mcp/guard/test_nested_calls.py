"""What a handler asks of its own server is checked as if the client had asked, on both SDKs."""

import asyncio

import pytest
from fastmcp import Context, FastMCP
from mcp import MCPError

from rolegate.embedded import AsyncEngine
from rolegate.mcp import protect
from tests.mcp.support import NEW, both_revisions, connect, refusal, text
from tests.support.policies import append
from tests.support.rpc import SUPPORT

pytestmark = pytest.mark.anyio
IN_PROCESS = True

RELAY = "listThreads", {"mailbox": "support@acme.example"}


def relaying(office, work):
    """Its tool listThreads, which a Viewer may use, runs `work`."""

    @office.server.tool(name="listThreads")
    async def list_threads(mailbox: str) -> str:
        return str(await work(office.server))

    return office.low


def prompt(name):
    def get(server):
        return (getattr(server, "render_prompt", None) or server.get_prompt)(name, {})

    return get


@both_revisions
@pytest.mark.parametrize(
    ("work", "lacking"),
    [
        (lambda server: server.call_tool("sendEmail", SUPPORT), "emails:send"),
        (lambda server: server.read_resource("mail://invoices"), "billing:read"),
        (prompt("draftReply"), "drafts:write"),
    ],
    ids=["tool", "resource", "prompt"],
)
async def test_it_runs_only_if_the_caller_may_use_it(office, revision, work, lacking):
    viewer, owner = office(user="vera"), office(user="olga")
    async with connect(relaying(viewer, work), revision) as client:
        parts = refusal(await client.call_tool(*RELAY))
        assert (parts["code"], parts["permission"]) == ("missing_permission", lacking)
    async with connect(relaying(owner, work), revision) as client:
        assert "olga in acme" in text(await client.call_tool(*RELAY))
    assert (len(viewer.ran), len(owner.ran)) == (0, 1)


async def test_it_cannot_name_another_workspace(office):
    office = office()

    def work(server):
        return server.call_tool("listContacts", {"activeConnection": "globex"})

    async with connect(relaying(office, work), NEW) as client:
        assert refusal(await client.call_tool(*RELAY))["code"] == "no_workspace"
    assert office.ran == []


async def test_a_handlers_lists_hold_only_what_the_caller_may_use(office):
    async def names(server):
        lists = [await server.list_tools(), await server.list_prompts()]
        return [each.name for some in (*lists, await server.list_resources()) for each in some]

    async with connect(relaying(office(user="vera"), names), NEW) as client:
        found = text(await client.call_tool(*RELAY))
    for name in ("listContacts", "summarize", "support@"):
        assert name in found
    for name in ("sendEmail", "draftReply", "invoices"):
        assert name not in found


async def test_a_task_that_outlives_its_handler_can_call_nothing(office):
    office, tasks, later = office(user="vera"), [], asyncio.Event()

    async def afterwards(server):
        await later.wait()
        await server.call_tool("createRule", {})

    async def start(server):
        tasks.append(asyncio.create_task(afterwards(server)))

    async with connect(relaying(office, start), NEW) as client:
        assert not (await client.call_tool(*RELAY)).is_error
    later.set()
    with pytest.raises(MCPError, match="could not be checked"):
        await tasks[0]
    assert office.ran == []


async def test_one_servers_check_opens_nothing_on_another(office):
    other = office(user="vera", workspace="globex")

    def work(_):
        return other.server.call_tool("listContacts", {})

    async with connect(relaying(office(), work), NEW) as client:
        failed = await client.call_tool(*RELAY)
    assert ("could not be checked" in text(failed), other.ran) == (True, [])


MOUNTED = """
[tools.hr_relay]
requires = ["emails:read"]
[tools.hr_staff_look]
requires = ["emails:read"]
[tools.hr_erase]
requires = ["emails:send"]
[resources."notes://hr/payroll"]
requires = ["billing:read"]
"""


@pytest.mark.parametrize(
    ("name", "lacking"),
    [("staff_look", None), ("wipe", "emails:send"), ("notes://payroll", "billing:read")],
)
async def test_a_mounted_servers_own_calls_are_checked_by_their_outer_names(
    policies, name, lacking
):
    append(policies / "catalog.toml", MOUNTED)
    ran, parent, child, grandchild = [], FastMCP("all"), FastMCP("hr"), FastMCP("staff")
    grandchild.tool(lambda: ran.append("look"), name="look")
    child.tool(lambda: ran.append("wipe"), name="wipe")
    child.resource("notes://payroll", name="payroll")(lambda: ran.append("payroll") or "")

    @child.tool
    async def relay(name: str, ctx: Context) -> None:
        await (ctx.read_resource(name) if ":" in name else ctx.fastmcp.call_tool(name))

    async with AsyncEngine(policies) as engine:
        protect(parent, engine, user="vera", workspace="acme")
        child.mount(grandchild, "staff")
        parent.mount(child, "hr", tool_names={"wipe": "erase"})
        async with connect(parent._mcp_server, NEW) as client:
            result = await client.call_tool("hr_relay", {"name": name})
    assert (refusal(result)["permission"] if result.is_error else None) == lacking
    assert ran == ([] if lacking else ["look"])
