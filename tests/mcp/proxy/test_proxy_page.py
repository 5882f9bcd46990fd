"""docs/guides/proxy.md: the filesystem server from npm, for a reader and an editor."""

import json
import shlex

import pytest

from tests.mcp.manual import block, blocks, write_files
from tests.mcp.proxies import http_proxy
from tests.mcp.support import (
    FRONTEND_TOKEN,
    OLD,
    api_key,
    both_revisions,
    connect,
    node_module,
    python,
    refusal,
    text,
    tool_names,
)
from tests.support.needs import program
from tests.support.processes import Server, rolegate

pytestmark = pytest.mark.anyio

PAGE = "guides/proxy.md"
WRITING = {"write_file", "edit_file", "create_directory", "move_file"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("filesystem")
    (home / "files").mkdir()
    write_files(PAGE, home)
    return home


@pytest.fixture(scope="module")
def command(home):
    """In place of the page's npx, which would download it."""
    script = node_module("@modelcontextprotocol/server-filesystem/dist/index.js")
    return ["--", program("node"), script, home / "files"]


@pytest.fixture(scope="module")
def drafted(home, command):
    words = shlex.split(block(PAGE, "> policy/catalog.toml").replace("\\\n", ""))
    scanned = rolegate(*words[words.index("scan") : words.index("--")], *command)
    (home / "policy/catalog.toml").write_text(scanned.stdout)


@pytest.fixture(scope="module")
def service(home, drafted):
    with Server(home, "--policies", home / "policy", ROLEGATE_FRONTEND_TOKEN=FRONTEND_TOKEN) as it:
        yield it


@pytest.fixture(scope="module")
def url(service, home, command):
    with http_proxy(service, home, *command) as url:
        yield url


async def only_reads(reader, note):
    before = note.read_text()
    tools = set(await tool_names(reader))
    assert not tools & WRITING
    refused = await reader.call_tool("write_file", {"path": str(note), "content": "rita's"})
    assert [refusal(refused)["message"] + "\n"] == blocks(PAGE, "text")
    assert text(await reader.call_tool("read_text_file", {"path": str(note)})) == before
    return tools


async def test_the_client_configuration_lets_a_reader_only_read(drafted, home, command):
    configured = block(PAGE, '"command"').replace('"policy"', f'"{home}/policy"')
    flags = json.loads(configured)["mcpServers"]["files"]["args"]
    note = home / "files/old.txt"
    note.write_text("old")
    proxy = python("-m", "rolegate", *flags[: flags.index("--")], *command)
    async with connect(proxy, OLD) as rita:
        await only_reads(rita, note)


@both_revisions
async def test_over_http_an_editor_writes_and_a_reader_only_reads(service, home, url, revision):
    note = home / "files" / revision
    async with (
        connect(url, revision, api_key(service, "eddy", "acme").token) as eddy,
        connect(url, revision, api_key(service, "rita", "acme").token) as rita,
    ):
        await eddy.call_tool("write_file", {"path": str(note), "content": "eddy's"})
        assert note.read_text() == "eddy's"
        assert set(await tool_names(eddy)) == await only_reads(rita, note) | WRITING
