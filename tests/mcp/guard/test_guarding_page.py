"""docs/guides/guarding.md, followed to the letter."""

import subprocess
import sys

import pytest

from tests.mcp.manual import ADDRESS, block, blocks, write_files
from tests.mcp.support import NEW, api_key, connect, listening, refusal, text
from tests.support.processes import Server

pytestmark = pytest.mark.anyio

PAGE = "guides/guarding.md"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    write_files(PAGE, home := tmp_path_factory.mktemp("notes"))
    return home


@pytest.fixture(scope="module")
def service(home):
    with Server(home / "service", "--policies", home / "policy") as server:
        yield server


def test_the_five_minutes_end_in_the_output_shown_with_no_service(home):
    command = [sys.executable, "try_notes.py"]
    tried = subprocess.run(command, cwd=home, capture_output=True, text=True, timeout=100)
    assert [tried.stdout] == blocks(PAGE, "text"), tried.stderr
    assert "Traceback" not in tried.stderr


@pytest.mark.parametrize(
    ("heading", "app"),
    [("With the official SDK", "streamable_http_app"), ("With FastMCP", "http_app")],
)
async def test_the_same_tools_serve_a_key_over_http(service, heading, app):
    on_stdio, module = block(PAGE, "# notes.py"), {"__name__": "notes"}
    tools = on_stdio[on_stdio.index("\nnotes:") :]
    exec(block(PAGE, heading).replace(ADDRESS, service.address) + tools, module)
    async with module["client"], listening(getattr(module["server"], app)()) as url:
        async with connect(url, NEW, api_key(service, "mina", "acme").token) as client:
            added = await client.call_tool("addNote", {"text": "Hi"})
        async with connect(url, NEW, api_key(service, "mina", "globex").token) as client:
            refused = await client.call_tool("addNote", {"text": "Ho"})
    assert text(added) == "mina added a note in acme"
    assert refusal(refused)["code"] == "missing_permission"
    assert module["notes"] == {"acme": ["Hi"]}
