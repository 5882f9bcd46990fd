"""The official MCP conformance suite, directly, through the gateway and through the proxy."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import AsyncExitStack, contextmanager
from urllib.parse import urlsplit

import pytest

from tests.cli.in_process import run
from tests.conformance import server
from tests.gateway.support import Gateway
from tests.mcp.proxies import http_proxy
from tests.mcp.support import FRONTEND_TOKEN, NEW, OLD, api_key, listening, node_module
from tests.support.cable import Cable
from tests.support.needs import need, program
from tests.support.processes import Server

pytestmark = pytest.mark.anyio

SUITE = "@modelcontextprotocol/conformance"
SCENARIOS = {OLD: 30, NEW: 37}
COMMAND = [sys.executable, server.__file__]


class SignedIn(Cable):
    """The suite sends no token, so this adds one to each request."""

    def __init__(self):
        super().__init__("127.0.0.1:0")

    def lead_to(self, url, token):
        self._port = urlsplit(url).port
        self._header = f"Authorization: Bearer {token}\r\n".encode()

    def _carried(self, data):
        return re.sub(rb"\A[A-Z]+ \S+ HTTP/1.1\r\n", lambda line: line[0] + self._header, data)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """The suite's user may do everything, even read the resource that does not exist."""
    home = tmp_path_factory.mktemp("suite")
    policies = home / "policies"
    assert run("scan", "--name", "suite", "--into", policies, "--", *COMMAND).code == 0
    with (policies / "catalog.toml").open("a") as catalog:
        absent = "suite/test://nonexistent-resource-for-conformance-testing"
        catalog.write(f'[resources."{absent}"]\nrequires = ["suite:read"]\n')
    rules = "p, role:All, *, suite:read\np, role:All, *, suite:write\ng, tess, role:All, acme\n"
    (policies / "roles.csv").write_text(rules)
    (policies / "addresses.csv").write_text("# None.\n")
    with Server(home, "--policies", policies, ROLEGATE_FRONTEND_TOKEN=FRONTEND_TOKEN) as running:
        running.policies = policies
        yield running


def faults(url, revision, home):
    """For each scenario that the revision requires, its checks that failed or gave a warning."""
    node, suite = program("node"), node_module(SUITE)
    version = subprocess.check_output([node, "--version"], text=True)
    need(int(version[1:].split(".")[0]) >= 22, "the conformance suite needs Node.js 22")
    arguments = ["server", "--url", url, "--requirements", revision, "--output-dir", home]
    subprocess.run([node, suite / "dist/index.js", *arguments], capture_output=True, timeout=110)
    requirements = (suite / f"requirements/{revision}.yaml").read_text()
    found = {}
    for name in re.findall(r"- (\S+)", requirements.split("\nserver:")[1].split("\nclient:")[0]):
        [report] = home.glob(f"server-{name}-20*/checks.json")
        checks = json.loads(report.read_text())
        assert any(check["status"] == "SUCCESS" for check in checks), checks
        found[name] = [check for check in checks if check["status"] in ("FAILURE", "WARNING")]
    return found


@contextmanager
def through_gateway(front, service, home, behind):
    """It has default settings, but for the URL, and a lock that `gateway lock` made."""
    catalog, roles = ((service.policies / n).read_text() for n in ("catalog.toml", "roles.csv"))
    url = f"http://{front.address}"
    gateway = Gateway(home, catalog=catalog, roles=roles, url=url, servers={"suite": behind})
    assert run("gateway", "lock", gateway.file, "--yes").code == 0
    assert "test_simple_text" in gateway.file.with_suffix(".lock").read_text()
    with gateway:
        front.lead_to(gateway.url, gateway.key("tess"))
        yield f"{url}/mcp/suite"


@contextmanager
def through_proxy(front, service, home, behind, *flags):
    url = f"http://{front.address}/mcp"
    last = ["--upstream", behind["url"]] if "url" in behind else ["--", *behind["command"]]
    with http_proxy(service, home, "--name", "suite", "--public-url", url, *flags, *last) as real:
        front.lead_to(real, api_key(service, "tess", "acme").token)
        yield url


@pytest.mark.parametrize(
    ("revision", "route"),
    [
        (OLD, "direct"),
        (OLD, "gateway command"),
        (OLD, "proxy url"),
        (NEW, "direct"),
        (NEW, "gateway command"),
        (NEW, "proxy url --shared"),
        (NEW, "proxy command --shared"),
    ],
)
async def test_every_required_scenario_passes(service, tmp_path, revision, route):
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(listening(server.build().streamable_http_app()))
        if route != "direct":
            command, kind, *flags = route.split()
            front = await stack.enter_async_context(SignedIn())
            behind = {"url": url} if kind == "url" else {"command": COMMAND}
            through = through_gateway if command == "gateway" else through_proxy
            running = through(front, service, tmp_path, behind, *flags)
            url = await asyncio.to_thread(running.__enter__)
            stack.push_async_callback(asyncio.to_thread, running.__exit__, None, None, None)
        found = await asyncio.to_thread(faults, url, revision, tmp_path)
    assert len(found) == SCENARIOS[revision]
    assert {name: checks for name, checks in found.items() if checks} == {}
