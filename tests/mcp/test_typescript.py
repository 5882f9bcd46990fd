"""The TypeScript example, and the TypeScript SDK's client."""

import json

import anyio
import pytest
from mcp import StdioServerParameters

from rolegate.client import Caller
from tests.mcp.firm import DRAFT, Person
from tests.mcp.office import Office
from tests.mcp.support import (
    FRONTEND_TOKEN,
    NODE,
    OLD,
    connect,
    demoted,
    edited,
    error_of,
    node_module,
    text,
    tool_names,
)
from tests.support.company import MAIL
from tests.support.needs import program
from tests.support.payments import waiting
from tests.support.policies import VIEWER_REFUSAL, append
from tests.support.processes import ROOT, Server

pytestmark = pytest.mark.anyio


def example(service, *actor):
    node_module("tsx")
    return StdioServerParameters(
        command=program("node"),
        args=["--import", "tsx", "server.ts", *actor],
        cwd=NODE,
        env={
            "ROLEGATE_SERVER": service.address,
            "ROLEGATE_FRONTEND_TOKEN": FRONTEND_TOKEN,
            "PROTO_DIR": str(ROOT / "proto"),
        },
    )


async def test_the_example_filters_checks_and_fails_closed(office_service):
    async with connect(example(office_service, "mina", "acme"), OLD) as client:

        async def send(sender="support@acme.example"):
            return text(await client.call_tool("sendEmail", {"from": sender}))

        assert await tool_names(client) == ["listContacts", "sendEmail"]
        assert await send() == await send(["support@acme.example"]) == "sendEmail ran in acme"
        assert (await send("olga@acme.example")).startswith("Refused (address_not_granted)")
        assert (await send(None)).startswith("Refused (address_required)")
        assert (await send({"a": 1})).startswith("Refused (invalid_address)")
        with demoted(office_service):
            assert await send() == VIEWER_REFUSAL
            assert await tool_names(client) == ["listContacts"]
        with edited(office_service.policies / "catalog.toml", "[permissions]", "[unreadable"):
            assert (await send()).startswith("Unavailable")
            await error_of(client.list_tools())


async def test_the_example_prunes_for_objects_as_the_engine_reads_them_whole(
    company_policies, company_engine, tmp_path
):
    def attach(*files):
        return MAIL | {"files": list(files)}

    calls = [
        ("send", MAIL),
        ("send", MAIL | {"bcc": []}),
        ("send", MAIL | {"bcc": ["spy@evil.example"]}),
        ("send", MAIL | {"BCC": "spy@evil.example"}),
        ("send", MAIL | {"to": None}),
        ("send", attach({"path": "/projects/a", "content": "Confidential"})),
        ("send", attach({"path": "/projects/a"}, {"path": "/payroll/a"})),
        ("send", attach({"path": "/projects/a", "Path": "/payroll/a"})),
        ("send", attach({"name": "a"})),
        ("send", MAIL | {"files": '[{"path": "/payroll/a"}]'}),
        ("log", {"query": {"repo": "acme/web"}}),
        ("log", {"query": {"repo": 7}}),
        ("log", {"query": [{"repo": "acme/web"}]}),
        ("log", {"query": {"repo": False}}),
        ("log", {"query": {"repo": {"name": "acme/web"}}}),
        ("read", {}),
    ]
    person, whole_call = Person(), {"rows": [1.5, None, {"force": False}], "note": ""}
    approval = '[tools.export]\nrequires = ["files:read"]\napproval = { by = "files:write" }'
    append(company_policies / "catalog.toml", approval)
    with Server(tmp_path / "service", "--policies", company_policies) as service:
        server = example(service, "zoe", "acme", "ops")
        async with connect(server, OLD, elicitation_callback=person) as client:
            for tool, arguments in calls:
                whole = await company_engine.check(
                    Caller("zoe", groups=["ops"]), "acme", tool, arguments
                )
                expected = f"{tool} ran in acme" if whole else whole.refusal.message
                assert text(await client.call_tool(tool, arguments)) == expected
            assert "approval_required" in text(await client.call_tool("export", whole_call))
            assert [json.loads(c.arguments_json) for c in waiting(service.client())] == [whole_call]
            assert text(await client.call_tool("erase", DRAFT)) == "erase ran in acme"
            person.action = "decline"
            assert "confirmation_required" in text(await client.call_tool("erase", DRAFT))
    assert person.asked == ['Allow this call of erase?\nfile "/projects/draft"'] * 2


async def test_the_typescript_client_takes_a_refusal_from_a_tool_with_an_output_schema(gate):
    node_module("@modelcontextprotocol/sdk")
    async with Office("mcp", gate).http() as url:
        call = [url, "mina", "sendEmail", json.dumps({"from": "olga@acme.example"})]
        finished = await anyio.run_process([program("node"), "client.mjs", *call], cwd=NODE)
    result = json.loads(finished.stdout)
    assert result["isError"]
    assert result["_meta"]["rolegate/refusal"]["code"] == "address_not_granted"
