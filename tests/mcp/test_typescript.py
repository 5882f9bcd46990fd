"""The TypeScript example, and the TypeScript SDK's client."""

import json

import anyio
import pytest
from mcp import StdioServerParameters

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
from tests.support.needs import program
from tests.support.policies import VIEWER_REFUSAL
from tests.support.processes import ROOT

pytestmark = pytest.mark.anyio


async def test_the_example_filters_checks_and_fails_closed(office_service):
    node_module("tsx")
    example = StdioServerParameters(
        command=program("node"),
        args=["--import", "tsx", "server.ts", "mina", "acme"],
        cwd=NODE,
        env={
            "ROLEGATE_SERVER": office_service.address,
            "ROLEGATE_FRONTEND_TOKEN": FRONTEND_TOKEN,
            "PROTO_DIR": str(ROOT / "proto"),
        },
    )
    async with connect(example, OLD) as client:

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


async def test_the_typescript_client_takes_a_refusal_from_a_tool_with_an_output_schema(gate):
    node_module("@modelcontextprotocol/sdk")
    async with Office("mcp", gate).http() as url:
        call = [url, "mina", "sendEmail", json.dumps({"from": "olga@acme.example"})]
        finished = await anyio.run_process([program("node"), "client.mjs", *call], cwd=NODE)
    result = json.loads(finished.stdout)
    assert result["isError"]
    assert result["_meta"]["rolegate/refusal"]["code"] == "address_not_granted"
