"""The TypeScript server of docs/guides/identity.md, behind a gateway that follows the guide."""

import asyncio
import shlex
import socket
import subprocess
import tomllib
from contextlib import ExitStack
from itertools import product

import httpx2
import jwt
import pytest
from mcp.server.mcpserver import MCPServer

from rolegate.gateway.identity import Identities
from rolegate.gateway.keys import Keys
from rolegate.mcp.proxy.settings import Person
from tests.gateway.support import CATALOG, ROLES, Gateway, free_port
from tests.mcp.manual import block
from tests.mcp.support import OLD, both_revisions, edited, listening, node_module, text
from tests.support.needs import program
from tests.support.processes import eventually, rolegate

pytestmark = pytest.mark.anyio

PAGE = "guides/identity.md"
GROUPS = "g, group:support, role:Viewer, acme\ng, mina, group:support, acme\n"
HEADERS = {"accept": "application/json, text/event-stream"}
CLIENT = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
INITIALIZE = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": CLIENT}


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """It serves every workspace. `notes` is the URL of the guide's server."""
    home, port = tmp_path_factory.mktemp("identity"), free_port()
    (home / "node_modules").symlink_to(node_module("jose").parent)
    (home / "notes.mts").write_text(block(PAGE, "jwtVerify"))
    catalog = f'{CATALOG}"spy/look" = {{ requires = ["crm:read"] }}\n'
    listen = f"127.0.0.1:{free_port()}"  # `gateway lock` reads the issuer from the file
    policy = {"catalog": catalog, "roles": ROLES + GROUPS}
    gateway = Gateway(home, **policy, listen=listen, servers={}, workspace=None)
    with gateway, ExitStack() as stack:

        def from_guide(words):
            found = block(PAGE, words).replace("http://127.0.0.1:8000", gateway.url)
            return found.replace(":3000/", f":{port}/")

        arguments = shlex.split(from_guide("npx tsx"))[1:]
        node = subprocess.Popen([program("node"), "--import", *arguments], cwd=home)
        stack.enter_context(node)
        stack.callback(node.kill)
        eventually(lambda: is_open(port) or node.poll())

        servers = tomllib.loads(from_guide("[servers.notes]"))["servers"]
        gateway.reload(servers=servers)
        locked = rolegate(*shlex.split(from_guide("gateway lock"))[1:], cwd=gateway.folder)
        assert locked.returncode == 0, locked.stdout + locked.stderr
        gateway.reload()
        gateway.notes = servers["notes"]["url"]
        yield gateway


@both_revisions
async def test_the_server_acts_as_the_checked_user_in_their_workspace(gateway, revision):
    assert '"notes:write"' in (gateway.policies / "catalog.toml").read_text()
    async with gateway.connect(gateway.key("mina"), "/w/acme/mcp", revision) as client:

        async def last_line():
            return text(await client.call_tool("notes_add", {"text": "Hello"})).splitlines()[-1]

        assert await last_line() == "mina [support]: Hello"
        with edited(gateway.policies / "roles.csv", "g, mina, group:support, acme\n", ""):
            assert await last_line() == "mina []: Hello"
    async with gateway.connect(gateway.key("mina", "globex"), "/w/globex/mcp", revision) as client:
        lines = text(await client.call_tool("notes_add", {"text": "Elsewhere"})).splitlines()
        assert set(lines) == {"mina []: Elsewhere"}


async def test_a_session_serves_only_the_user_and_workspace_that_opened_it(gateway):
    keys = Keys((gateway.folder / "gateway.key").read_text().strip())

    async def post(user, workspace, message, **headers):
        token = Identities(None, gateway.url, keys).sign(Person(user, workspace), [], gateway.notes)
        async with httpx2.AsyncClient(headers=HEADERS | headers, trust_env=False) as http:
            bearer = {"authorization": f"Bearer {token}"}
            return await http.post(gateway.notes, json=message, headers=bearer)

    session = {"mcp-session-id": (await post("mina", "acme", INITIALIZE)).headers["mcp-session-id"]}
    ping = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
    for user, workspace, status in (
        ("vera", "acme", 404),
        ("mina", "globex", 404),
        ("mina", "acme", 200),
    ):
        assert (await post(user, workspace, ping, **session)).status_code == status


async def test_a_server_gets_only_a_token_that_nobody_else_accepts(gateway):
    spy, seen = MCPServer("spy"), []
    spy.add_tool(lambda: "Looked", name="look")
    app = spy.streamable_http_app()

    async def recording(scope, receive, send):
        async def receiving():
            seen.append(message := await receive())
            return message

        seen.append(scope)
        await app(scope, receiving, send)

    key, before = gateway.key("mina"), gateway.settings["servers"]
    async with listening(recording) as url:
        servers = before | {"spy": {"url": url, "auth": "identity"}}
        await asyncio.to_thread(gateway.reload, servers=servers)
        async with gateway.connect(key, "/w/acme/mcp") as client:
            assert text(await client.call_tool("spy_look", {})) == "Looked"
        await asyncio.to_thread(gateway.reload, servers=before)
    assert key not in repr(seen)
    tokens = {dict(s["headers"])[b"authorization"].decode() for s in seen if s["type"] == "http"}
    claims = [jwt.decode(token[7:], options={"verify_signature": False}) for token in tokens]
    assert {(c["sub"], c["aud"]) for c in claims} == {("mina", url), ("*gateway", url)}
    async with gateway.http(headers=HEADERS) as http:
        for token, elsewhere in product(
            tokens, (gateway.notes, "/w/acme/mcp", "/w/acme/mcp/notes")
        ):
            answer = await http.post(elsewhere, json=INITIALIZE, headers={"authorization": token})
            assert answer.status_code == 401
