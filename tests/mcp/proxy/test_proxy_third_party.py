"""Two of the protocol's reference servers under one catalog, each behind a proxy on stdio."""

import pytest
from mcp import types

from tests.cli.in_process import run
from tests.mcp.proxy.test_proxy_relaying import person
from tests.mcp.support import OLD, both_revisions, connect, node_module, python, refusal, text

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:.* as of 2026")]

ROLES = """
p, role:Tester, *, everything:read
p, role:Tester, *, everything:write
p, role:Tester, *, files:read
g, tess, role:Tester, acme
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("company")
    for folder in ("files", "project"):
        (home / folder).mkdir()
    for name in ("everything", "files"):
        flags = ["--name", name, "--into", home / "policy", "--unsafe-trust-hints"]
        assert run("scan", *flags, "--", *command(home, name)).code == 0
    (home / "policy/roles.csv").write_text(ROLES)
    (home / "policy/addresses.csv").write_text("# None.\n")
    return home


def command(home, name):
    package, *arguments = ["filesystem", home / "files"] if name == "files" else [name]
    return [
        "node",
        node_module(f"@modelcontextprotocol/server-{package}/dist/index.js"),
        *arguments,
    ]


def proxy(home, name):
    flags = ["--embed", home / "policy", "--user", "tess", "--workspace", "acme", "--name", name]
    return python("-m", "rolegate", "proxy", *flags, "--", *command(home, name))


@both_revisions
async def test_the_everything_server_can_ask_its_caller(home, revision):
    async with connect(proxy(home, "everything"), revision, **person("ana")) as client:
        tools = {tool.name for tool in (await client.list_tools()).tools}
        assert "simulate-research-query" not in tools  # which runs only as a task
        assert not [name for name in tools if "/" in name]
        sampled = await client.call_tool("trigger-sampling-request", {"prompt": "Who?"})
        assert '"ana"' in text(sampled)
        assert "ana" in str((await client.call_tool("trigger-elicitation-request")).content)
        assert (await client.get_prompt("simple-prompt")).messages
        document = (await client.list_resources()).resources[0]
        assert (await client.read_resource(document.uri)).contents
        refused = refusal(await client.call_tool("read_file"))
        assert refused["message"] == 'Refused (unknown_tool): there is no tool named "read_file"'


async def test_roots_reach_the_filesystem_server_unless_they_hold_the_policy(home):
    async def roots(context):
        uris = [home.as_uri(), (home / "project/..").as_uri(), (home / "project").as_uri()]
        return types.ListRootsResult(roots=[types.Root(uri=uri) for uri in uris])

    async with connect(proxy(home, "files"), OLD, list_roots_callback=roots) as client:
        while "project" not in (
            allowed := text(await client.call_tool("list_allowed_directories"))
        ):
            pass
        assert allowed.splitlines()[1:] == [str(home / "project")]
        me = (await client.call_tool("whoAmI")).structured_content
        assert "read_file" in me["tools"]
        assert "write_file" in [tool["name"] for tool in me["hidden_tools"]]
        assert refusal(await client.call_tool("write_file"))["permission"] == "files:write"
