"""Real MCP clients and servers around the guard."""

import asyncio
import socket
import sys
from contextlib import asynccontextmanager, contextmanager, nullcontext
from email import message_from_bytes, policy
from urllib.parse import urlsplit

import anyio
import httpx2
import pytest
import uvicorn
from aiosmtpd.smtp import SMTP
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from tests.support.needs import need
from tests.support.policies import edit
from tests.support.processes import ROOT, clean_env
from tests.support.rpc import call

OLD, NEW = "2025-11-25", "2026-07-28"
both_revisions = pytest.mark.parametrize("revision", [OLD, NEW])

FRONTEND_TOKEN = "front-end-token-for-tests-only"
MAIL = {"from": "support@acme.example", "to": ["ana@example.org"], "subject": "Hi", "body": "Hello"}
NODE = ROOT / "tests" / "node"


def node_module(path):
    file = NODE / "node_modules" / path
    need(file.exists(), "run `npm install --no-package-lock` in tests/node")
    return file


def python(*arguments, **variables):
    variables = {"ROLEGATE_FRONTEND_TOKEN": f"{FRONTEND_TOKEN}, the-next-token"} | variables
    return StdioServerParameters(
        command=sys.executable, args=list(map(str, arguments)), env=clean_env(**variables), cwd=ROOT
    )


@asynccontextmanager
async def connect(server, revision, token=None, **settings):
    """The official client, to a URL, a command or a server in this process."""
    mode = "legacy" if revision == OLD else "auto"
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    over_http = isinstance(server, str)
    async with httpx2.AsyncClient(headers=headers, timeout=60) if over_http else nullcontext() as h:
        if over_http:
            server = streamable_http_client(server, http_client=h)
        async with Client(server, mode=mode, **settings) as client:
            assert client.protocol_version == revision
            yield client


def status_of_oversized_header(url):
    """The header has no end, so a server without a limit would wait for more."""
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=20) as connection:
        connection.sendall(b"GET /mcp HTTP/1.1\r\nHost: 127.0.0.1\r\nX-Long: " + b"a" * 66_000)
        return int(connection.recv(1000).split()[1])


class _Web(uvicorn.Server):
    capture_signals = nullcontext

    async def on_tick(self, counter):
        return self.should_exit


@asynccontextmanager
async def listening(app, port=0):
    """Serves an ASGI app on loopback, and gives the URL of its /mcp."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        web = _Web(uvicorn.Config(app, http="h11", log_config=None, timeout_graceful_shutdown=1))
        serving = asyncio.create_task(web.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            web.should_exit = True
            await serving


@asynccontextmanager
async def smtp_server():
    """Gives its port, and the list to which it appends each envelope. It rejects gone@."""
    received = []

    class Inbox:
        async def handle_RCPT(self, server, session, envelope, address, options):
            if address.startswith("gone@"):
                return "550 No such user"
            envelope.rcpt_tos.append(address)
            return "250 OK"

        async def handle_DATA(self, server, session, envelope):
            envelope.message = message_from_bytes(envelope.content, policy=policy.default)
            received.append(envelope)
            return "250 OK"

    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: SMTP(Inbox(), hostname="localhost"), "127.0.0.1", 0)
    try:
        yield server.sockets[0].getsockname()[1], received
    finally:
        server.close()


async def tool_names(client):
    found, cursor = [], None
    while True:
        page = await client.list_tools(cursor=cursor)
        found += [tool.name for tool in page.tools]
        if (cursor := page.next_cursor) is None:
            return found


async def offered(client):
    """Each tool that takes `activeConnection`: its choices, and whether it is required."""
    schemas = {tool.name: tool.input_schema for tool in (await client.list_tools()).tools}
    return {
        name: (argument.get("enum"), "activeConnection" in schema.get("required", ()))
        for name, schema in schemas.items()
        if (argument := schema["properties"].get("activeConnection"))
    }


def text(result):
    return result.content[0].text


def refusal(result):
    """The parts of a refused tool call, whose text is exactly the refusal's message."""
    assert result.is_error, result
    parts = result.meta["rolegate/refusal"]
    assert [block.text for block in result.content] == [parts["message"]]
    return parts


async def error_of(request):
    with pytest.raises(MCPError) as raised:
        await request
    return raised.value


async def refusal_code(request):
    return (await error_of(request)).data["rolegate/refusal"]["code"]


async def move(client, workspace):
    """The arguments that later calls pass."""
    moved = await client.call_tool("setActiveConnection", {"workspace": workspace})
    assert not moved.is_error, moved
    return {"activeConnection": moved.structured_content["activeConnection"]}


async def until(condition):
    """The limit only ends a test that would hang."""
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.01)


@asynccontextmanager
async def hearing(server, revision, token=None):
    """A client that has listed its tools, and the changes to that list which it has heard of."""
    heard = []

    async def on_message(message):
        if getattr(message, "method", "") == "notifications/tools/list_changed":
            heard.append(message)

    async with connect(server, revision, token, message_handler=on_message) as client:
        await client.list_tools()
        async with client.listen(tools_list_changed=True) if revision == NEW else nullcontext():
            yield client, heard


@contextmanager
def edited(path, old, new):
    before = path.read_text()
    edit(path, old, new)
    try:
        yield
    finally:
        path.write_text(before)


def demoted(service):
    roles = service.policies / "roles.csv"
    return edited(roles, "g, mina, role:Member, acme", "g, mina, role:Viewer, acme")


@asynccontextmanager
async def stopped(service):
    await asyncio.to_thread(service.stop)
    try:
        yield
    finally:
        await asyncio.to_thread(service.start)


def api_key(service, user, workspace, **fields):
    return call(
        service.client(), "CreateApiKey", user=user, workspace=workspace, name="test", **fields
    )


def app_token(service, user, *workspaces, app="assistant", resource="", **fields):
    client = service.client()
    call(client, "ApproveApp", user=user, app=app, workspaces=workspaces, **fields)
    return call(client, "IssueAppToken", user=user, app=app, resource=resource).token
