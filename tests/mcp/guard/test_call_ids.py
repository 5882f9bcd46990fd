"""The checks of one MCP call share an id in the decision log, and `replay` counts them once."""

import json
from itertools import groupby

import pytest

from rolegate.embedded import AsyncEngine
from rolegate.mcp import current_call
from tests.cli.in_process import run
from tests.mcp.firm import DRAFT, Person
from tests.mcp.support import NEW, both_revisions, connect, text

pytestmark = pytest.mark.anyio

LINKED = DRAFT | {"link": "/projects/other"}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "decisions.log"


@pytest.fixture
async def company_engine(company_policies, log):
    async with AsyncEngine(company_policies, decision_log=log, timeout=20) as engine:
        yield engine


def ids(log):
    return [json.loads(line).get("call_id") for line in log.read_text().splitlines()]


@both_revisions
async def test_a_handlers_checks_and_the_confirmed_one_have_their_calls_id(
    firm, revision, log, company_policies
):
    async with connect(firm().low, revision, elicitation_callback=Person()) as client:
        for tool in ("read", "erase", "read"):
            assert text(await client.call_tool(tool, LINKED)) == "kim in acme"
    assert [len(list(same)) for _, same in groupby(ids(log))] == [2, 3, 2]
    assert len(set(ids(log))) == 3
    report = run("replay", log, "--policies", company_policies, "--json").json
    assert sum(report["counts"].values()) == 3


async def test_a_handler_can_read_its_calls_id(firm, log):
    firm = firm()
    firm.server.tool(name="fetch")(lambda url: current_call().id)
    async with connect(firm.low, NEW) as client:
        result = await client.call_tool("fetch", {"url": "https://wiki.acme.example"})
    assert ids(log) == [text(result)]
