"""However often a front end checks a call, it counts once, and runs with what was checked."""

import json
from contextlib import asynccontextmanager

import pytest
from fastmcp import Context as FastContext
from fastmcp import FastMCP
from mcp import types
from mcp.server.mcpserver import Context, MCPServer

from rolegate.client import Caller
from rolegate.embedded import AsyncEngine
from rolegate.mcp import current_call, protect
from rolegate.mcp.proxy.transport import wire
from rolegate.v1.waiting_call_pb2 import ApproveCallRequest, ListWaitingCallsRequest
from tests.mcp.firm import NO_FIELDS, Person
from tests.mcp.proxies import Backend, proxied
from tests.mcp.support import NEW, both_revisions, connect, refusal, refusal_code, text
from tests.support import shop
from tests.support.policies import edit
from tests.support.templates import migrated

pytestmark = pytest.mark.anyio

MINA, LEFT_OUT = Caller("mina"), "left out"
YES = {"sure": types.ElicitResult(action="accept")}


@pytest.fixture
def catalog(tmp_path):
    return shop.write(tmp_path / "policy") / "catalog.toml"


@pytest.fixture
async def engine(catalog, tmp_path):
    database, log = migrated(f"sqlite:///{tmp_path}/rolegate.db"), tmp_path / "decisions.jsonl"
    async with AsyncEngine(catalog.parent, database=database, decision_log=log, timeout=20) as one:
        yield one


@pytest.fixture(params=["mcp", "fastmcp"])
def server(request, engine):
    is_fast = request.param == "fastmcp"
    server = FastMCP("shop") if is_fast else MCPServer("shop", log_level=None)
    context = FastContext if is_fast else Context
    protect(server, engine, user="mina", workspace="acme")

    async def echo(path: str = LEFT_OUT, amount: float = 0) -> str:
        await current_call().require_object("file", "/srv/a", "read")
        return path

    for name in ("search", "mail", "refund"):
        server.tool(name=name)(echo)
    server.prompt(name="review")(echo)

    @server.resource("report://{year}")
    def report(year: str) -> str:
        current_call().require_object_blocking("order", 7, "read")
        return year

    @server.resource("report://2020")
    def old_report() -> str:
        return "2020"

    @server.tool(name="wizard")
    async def wizard(ctx: context, topic: str = ""):
        if ctx.input_responses:
            return f"done after {ctx.request_state}"
        form = types.ElicitRequestFormParams(message="Sure?", requested_schema=NO_FIELDS)
        asked = {"sure": types.ElicitRequest(params=form)}
        return types.InputRequiredResult(input_requests=asked, request_state=topic or None)

    @server.tool(name="relay")
    async def relay(tool: str, arguments: dict) -> str:
        return text(await server.call_tool(tool, arguments))

    @server.tool(name="page")
    def page() -> str:
        call = current_call()
        orders = call.filter_blocking("order", [7, 8], "read")
        return f"{bool(call.can_blocking('approve'))} {orders}"

    return server._mcp_server if is_fast else server._lowlevel_server


async def calls_left(engine, tool="mail"):
    """Uses them up."""
    return sum([bool(await engine.check(MINA, "acme", tool, {})) for _ in range(3)])


async def approve(engine, result):
    """Returns the arguments that the approver saw."""
    parts = refusal(result)
    assert parts["approval_id"] in parts["message"]
    listed = await engine.call(
        engine.admin.ListWaitingCalls, ListWaitingCallsRequest(workspace="acme")
    )
    request = ApproveCallRequest(id=parts["approval_id"], on_behalf_of={"user": "abe"})
    await engine.call(engine.admin.ApproveCall, request)
    (call,) = listed.calls
    return json.loads(call.arguments_json)


@both_revisions
async def test_a_call_counts_once_and_a_nested_call_is_a_new_one(server, revision):
    async with connect(server, revision) as client:
        nested = "relay", {"tool": "mail", "arguments": {}}
        assert text(await client.call_tool("mail")) == text(await client.call_tool(*nested))
        for call in (("mail",), nested):
            parts = refusal(await client.call_tool(*call))
            assert (parts["code"], "retry_after" in parts) == ("rate_limited", True)


async def test_a_limit_holds_back_prompts_and_resources_but_hides_none(server):
    async with connect(server, NEW) as client:
        for _ in range(2):
            assert (await client.get_prompt("review", {"path": ""})).messages[
                0
            ].content.text == LEFT_OUT
        assert await refusal_code(client.get_prompt("review")) == "rate_limited"
        for _ in range(2):
            assert len((await client.list_resources()).resources) == 1
        await client.read_resource("report://été")
        assert await refusal_code(client.read_resource("report://2025")) == "rate_limited"
        assert len((await client.list_resources()).resources) == 1


async def test_an_approved_call_runs_once_with_the_arguments_that_were_approved(server, engine):
    async with connect(server, NEW) as client:
        call = {"amount": 5, "path": "", "activeConnection": "acme"}
        assert await approve(engine, await client.call_tool("refund", call)) == {"amount": 5}
        other = await client.call_tool("refund", call | {"amount": 6})
        assert text(await client.call_tool("refund", call)) == LEFT_OUT
        again = await client.call_tool("refund", call)
    assert refusal(other)["code"] == refusal(again)["code"] == "approval_required"


async def test_a_handler_never_gets_an_empty_path(server):
    async with connect(server, NEW) as client:
        nested = await client.call_tool("relay", {"tool": "search", "arguments": {"path": ""}})
        assert text(await client.call_tool("search", {"path": ""})) == text(nested) == LEFT_OUT
        assert refusal(await client.call_tool("search", {"path": [""]}))["code"] == "invalid_object"


@pytest.mark.parametrize("topic", ["", "step: 2"])
async def test_the_rounds_of_a_call_count_once_and_a_replayed_round_counts_anew(server, topic):
    async with connect(server, NEW, elicitation_callback=Person()) as client:

        def one_round(state=None):
            return client.session.call_tool(
                "wizard",
                {"topic": topic},
                request_state=state,
                input_responses=state and YES,
                allow_input_required=True,
            )

        state = (await one_round()).request_state
        for _ in range(2):
            assert text(await one_round(state)) == f"done after {topic or None}"
        assert refusal(await one_round(state))["code"] == "rate_limited"


async def test_a_call_cannot_be_kept_open_for_ever(server, engine):
    async with connect(server, NEW, elicitation_callback=Person()) as client:
        state, left = None, []
        for _ in range(11):
            options = {"request_state": state, "allow_input_required": True}
            state = (await client.session.call_tool("wizard", {}, **options)).request_state
            left.append(state is not None)
    assert all(left) and await calls_left(engine, "wizard") == 0


async def test_a_threshold_on_an_argument_that_the_tool_lacks_skips_no_approval(server, catalog):
    rule = 'approval = { by = "approve", over = { total = 100 } }'
    edit(catalog, "[tools.relay]", f"[tools.relay]\n{rule}")
    async with connect(server, NEW) as client:
        result = await client.call_tool("relay", {"tool": "search", "arguments": {}, "total": 1})
    assert refusal(result)["code"] == "tool_changed"


async def test_a_handler_cannot_approve_for_the_person(engine, catalog):
    edit(catalog.with_name("roles.csv"), "g, abe,", "g, abe, role:Clerk, acme\ng, abe,")
    waiting = await engine.check(MINA, "acme", "refund", {"amount": 5})
    server = MCPServer("shop", log_level=None)
    protect(server, engine, user="abe", workspace="acme")

    @server.tool(name="page")
    async def page() -> str:
        return (await current_call().admin.approve(waiting.approval_id)).id

    async with connect(server, NEW) as client:
        assert "not their agent" in text(await client.call_tool("page"))


async def test_a_server_that_is_mounted_twice_counts_only_the_name_that_was_called(engine):
    server, mounted = FastMCP("shop"), FastMCP("mounted")
    mounted.tool(name="act")(lambda path="": "ran")
    for name in ("wizard", "mail"):
        server.mount(mounted, tool_names={"act": name})
    protect(server, engine, user="mina", workspace="acme")
    async with connect(server._mcp_server, NEW) as client:
        assert text(await client.call_tool("wizard")) == "ran"
    assert [await calls_left(engine, name) for name in ("wizard", "mail")] == [1, 2]


async def test_an_outer_handlers_call_of_a_mounted_tool_is_checked(engine):
    server, mounted = FastMCP("shop"), FastMCP("mounted")
    mounted.tool(name="refund")(lambda amount=0, path="": "ran")

    @server.tool(name="page")
    async def page() -> str:
        return text(await mounted.call_tool("refund", {"amount": 5}))

    server.mount(mounted)
    protect(server, engine, user="mina", workspace="acme")
    async with connect(server._mcp_server, NEW) as client:
        assert refusal(await client.call_tool("page"))["code"] == "approval_required"


@both_revisions
async def test_what_the_guard_refuses_uses_up_nothing(server, engine, catalog, revision):
    edit(catalog, "[tools.mail]", "[tools.mail]\nconfirm = true")
    edit(catalog, "[tools.wizard]", '[tools.wizard]\nobjects = { "gone?" = "file:read" }')
    person = Person("decline")
    async with connect(server, revision, elicitation_callback=person) as client:
        assert refusal(await client.call_tool("wizard"))["code"] == "tool_changed"
        assert "declined" in text(await client.call_tool("mail"))
        person.action = "accept"
        assert text(await client.call_tool("mail")) == text(await client.call_tool("mail"))
        assert refusal(await client.call_tool("mail"))["code"] == "rate_limited"
    assert await calls_left(engine, "wizard") == 2


async def test_a_handlers_questions_leave_the_calls_outcome_alone(server, engine, tmp_path):
    async with connect(server, NEW) as client:
        assert text(await client.call_tool("page")) == "False [7]"
    await engine.close()
    call, question = map(json.loads, (tmp_path / "decisions.jsonl").read_text().splitlines())
    assert (call["tool"], call["allowed"]) == ("page", True)
    assert (question["permission"], question["allowed"]) == ("approve", False)
    assert question["call_id"].startswith(f"{call['call_id']}-")


@pytest.fixture
def backend(tmp_path):
    backend = Backend(tmp_path)
    tools = [{"name": n, "inputSchema": {"type": "object"}} for n in ("mail", "pay", "refund")]
    backend.script({"tools/list": {"tools": tools}})
    return backend


@asynccontextmanager
async def behind_proxy(engine, backend, revision=NEW):
    client = {"elicitation_callback": Person()}
    async with proxied(engine, revision, command=backend.command, client=client) as connected:
        yield connected


@both_revisions
async def test_the_proxy_counts_a_call_that_pauses_once_and_none_that_it_refuses(
    engine, backend, catalog, revision
):
    form = {"message": "Sure?", "requestedSchema": NO_FIELDS}
    asking = {"do": "ask", "question": {"method": "elicitation/create", "params": form}}
    async with behind_proxy(engine, backend, revision) as client:
        assert refusal(await client.call_tool("wizard"))["code"] == "unknown_tool"
        own = await client.call_tool("mail", {"file": str(catalog)})
        assert "rolegate's own files" in text(own)
        assert text(await client.call_tool("mail", asking | {"path": ""})) == "told"
    assert [call["params"]["arguments"] for call in backend.read("tools/call")] == [asking]
    assert (await calls_left(engine), await calls_left(engine, "wizard")) == (1, 2)


async def test_the_proxy_forwards_an_approved_call_once(engine, backend):
    call = {"amount": 5, "note": None}
    async with behind_proxy(engine, backend) as client:
        assert await approve(engine, await client.call_tool("refund", call)) == call
        assert text(await client.call_tool("refund", call)) == "done"
        assert refusal(await client.call_tool("refund", call))["code"] == "approval_required"
    assert [each["params"]["arguments"] for each in backend.read("tools/call")] == [call]


async def test_the_number_that_the_proxy_forwards_is_the_one_that_was_checked(engine):
    async def forwarded(written):
        message = b'{"jsonrpc": "2.0", "id": 1, "method": "m", "params": {"amount": %s}}'
        arguments = wire.parse(message % written).params
        decision = await engine.check(MINA, "acme", "pay", arguments)
        return wire.encode(arguments["amount"]) if decision else None

    assert await forwarded(b"500.00000000000000001") == await forwarded(b"5e2") == b"500.0"
    for doubtful in (b"499.9999999999999", b"1e400", b"NaN", b"9" * 30, b"-1"):
        assert await forwarded(doubtful) is None
