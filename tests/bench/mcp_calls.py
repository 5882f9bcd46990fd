"""A whole MCP tool call on stdio, by the official SDK's client. The proxy embeds its engine."""

import sys
from contextlib import asynccontextmanager
from functools import partial
from itertools import cycle, islice

import psutil
from mcp import Client, StdioServerParameters

from tests.bench import oracle
from tests.bench.meter import Contender, run_pass
from tests.bench.workload import ARGUMENT, TOOLS, Check
from tests.support.processes import ROLEGATE, ROOT, clean_env

SERVER = [sys.executable, "-m", "tests.bench.mcp_server"]
SEAT = 9  # this member's roles come through a group, and some addresses through a wildcard


class McpServer(Contender):
    def __init__(self, workload, pid, client):
        self.workload = workload
        self.pid = pid
        self._client = client

    async def check(self, check):
        arguments = {ARGUMENT: check.address} if check.address else {}
        result = await self._client.call_tool(check.tool, arguments)
        if result.is_error:
            return result.meta["rolegate/refusal"]["code"]
        oracle.expect(result.content[0].text, f"done {check.address or ''}")
        return "allowed"


@asynccontextmanager
async def mcp_server(workload, folder, guard):
    user, workspace = workload.people[SEAT]
    proxy = ["proxy", "--embed", str(folder), "--user", user, "--workspace", workspace]
    program, *arguments = {
        "unguarded": SERVER,
        "protect": [*SERVER, str(folder), user, workspace],
        "proxy": [*ROLEGATE, *proxy, "--", *SERVER],
    }[guard]
    command = StdioServerParameters(command=program, args=arguments, cwd=ROOT, env=clean_env())
    before = psutil.Process().children()
    async with Client(command) as client:
        (process,) = (child for child in psutil.Process().children() if child not in before)
        yield McpServer(workload, process.pid, client)


async def tool_call(lab, name):
    """Only allowed calls are timed, since a refusal would save the guarded server some work."""
    server = await lab.server(name)
    workload, person = server.workload, server.workload.people[SEAT]
    addresses = [address.replace("*", "anyone") for address in workload.rights(*person).addresses]
    every = [
        Check(*person, tool, a if TOOLS[tool].access else None) for a in addresses for tool in TOOLS
    ]
    if not name.startswith("unguarded"):
        await run_pass(server, "check", every, 1)  # shows that the guard refuses, too
    allowed = [check for check in every if oracle.verdict(workload, check) == "allowed"]
    calls = list(islice(cycle(allowed), lab.scale.checks // 30))
    sample = partial(run_pass, server, "check", calls, 1)
    await run_pass(server, "check", allowed, 1)
    await sample()
    return sample
