"""mina's day, on every SDK, transport and protocol revision."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack
from itertools import product

import httpx2
import pytest

from rolegate import mcp
from rolegate.demo import mail_server
from rolegate.mcp import fastmcp
from tests.mcp.fast_mail import fast_mail_server
from tests.mcp.office import AUTH
from tests.mcp.support import (
    FRONTEND_TOKEN,
    MAIL,
    NEW,
    OLD,
    app_token,
    connect,
    demoted,
    error_of,
    listening,
    move,
    python,
    refusal,
    smtp_server,
    status_of_oversized_header,
    stopped,
    tool_names,
)
from tests.support.policies import VIEWER_REFUSAL
from tests.support.postgres import free_port
from tests.support.processes import clean_env

pytestmark = pytest.mark.anyio


WAYS = list(product(["mcp", "fastmcp"], ["stdio", "http"], [OLD, NEW]))
IN_ACME = MAIL | {"activeConnection": "acme"}


class Mina:
    """Her clients, each connected when it is first wanted, and the SMTP server behind them."""

    def __init__(self, service, gate, stack, maildir, port, received):
        self.received = received
        self._service, self._gate, self._stack = service, gate, stack
        self._maildir, self._port = maildir, port
        self._clients = {}

    async def client(self, way):
        if way not in self._clients:
            sdk, transport, revision = way
            server = self._command(sdk) if transport == "stdio" else await self._url(sdk)
            token = app_token(self._service, "mina", "acme", "globex", app="mail")
            self._clients[way] = await self._stack.enter_async_context(
                connect(server, revision, token)
            )
        return self._clients[way]

    def _command(self, sdk):
        address = self._service.address
        if sdk == "fastmcp":
            program = ["-m", "tests.mcp.fast_mail", address, self._maildir, self._port]
            return python(*program, ROLEGATE_FRONTEND_TOKEN=FRONTEND_TOKEN)
        flags = ["--server", address, "--user", "mina"]
        flags += ["--maildir", self._maildir, "--smtp", f"127.0.0.1:{self._port}"]
        return python("-m", "rolegate.demo", *flags)

    async def _url(self, sdk):
        gate, maildir, smtp = self._gate, self._maildir, ("127.0.0.1", self._port)
        if sdk == "fastmcp":
            app = fast_mail_server(gate, maildir, smtp, fastmcp.TokenVerifier(gate)).http_app()
        else:
            auth = {"auth": AUTH, "token_verifier": mcp.TokenVerifier(gate), "log_level": None}
            app = mail_server(gate, maildir, smtp=smtp, **auth).streamable_http_app()
        return await self._stack.enter_async_context(listening(app))


@pytest.fixture(scope="module")
async def connections(office_service, gate, tmp_path_factory):
    async with smtp_server() as smtp, AsyncExitStack() as stack:
        yield Mina(office_service, gate, stack, tmp_path_factory.mktemp("mail"), *smtp)


@pytest.fixture
def mina(connections):
    connections.received.clear()
    return connections


@pytest.mark.parametrize("way", WAYS, ids="-".join)
async def test_mail_is_sent_only_while_the_live_role_allows_it(mina, office_service, way):
    client = await mina.client(way)
    assert "sendEmail" in await tool_names(client)
    assert refusal(await client.call_tool("sendEmail", MAIL))["code"] == "no_workspace"
    assert not (await client.call_tool("sendEmail", IN_ACME)).is_error
    [envelope] = mina.received
    assert (envelope.mail_from, envelope.rcpt_tos) == (MAIL["from"], MAIL["to"])
    assert envelope.message.get_content().strip() == "Hello"

    in_globex = await move(client, "globex") | {"from": "help@globex.example"}
    parts = refusal(await client.call_tool("sendEmail", MAIL | in_globex))
    assert parts == {
        "message": VIEWER_REFUSAL,
        "code": "missing_permission",
        "roles": ["Viewer"],
        "permission": "emails:send",
        "missing_permissions": ["emails:send"],
    }

    in_acme = await move(client, "acme")
    with demoted(office_service):
        assert refusal(await client.call_tool("sendEmail", MAIL | in_acme)) == parts
        assert "sendEmail" not in await tool_names(client)
    assert len(mina.received) == 1

    assert not (await client.call_tool("sendEmail", MAIL | in_acme)).is_error
    assert len(mina.received) == 2


async def test_no_tool_runs_while_the_service_is_stopped_and_calls_resume_after(
    mina, office_service
):
    clients = {way: await mina.client(way) for way in WAYS}
    worth_retrying = {"code": "unavailable", "retryable": True}

    async def fails(transport, client):
        assert (await error_of(client.list_tools())).data["rolegate/error"] == worth_retrying
        if transport == "stdio":
            failed = await client.call_tool("sendEmail", MAIL)
            assert failed.is_error
            assert failed.meta["rolegate/error"] == worth_retrying
        else:  # not even the token can be verified
            error = await error_of(client.call_tool("sendEmail", MAIL))
            assert error.data["rolegate/error"] == worth_retrying

    async with stopped(office_service):
        await asyncio.gather(*(fails(way[1], client) for way, client in clients.items()))
    assert mina.received == []

    for client in clients.values():
        assert not (await client.call_tool("sendEmail", IN_ACME)).is_error
    assert len(mina.received) == len(WAYS)


def test_the_demo_on_a_port_wants_a_token_and_refuses_an_oversized_header(office_service, tmp_path):
    port = free_port()
    flags = ["--server", office_service.address, "--port", str(port), "--maildir", tmp_path]
    command = [sys.executable, "-m", "rolegate.demo", *flags]
    with subprocess.Popen(command, env=clean_env(), stderr=subprocess.PIPE, text=True) as demo:
        try:
            assert any("Serving" in line for line in demo.stderr)
            url = f"http://127.0.0.1:{port}/mcp"
            assert httpx2.post(url, trust_env=False).status_code == 401
            assert status_of_oversized_header(url) == 400
        finally:
            demo.kill()
