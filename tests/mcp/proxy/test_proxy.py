"""The proxy on stdio, in front of a URL, and with flags that cannot work."""

import asyncio
import json
import signal
import ssl
import subprocess
from contextlib import AsyncExitStack, ExitStack
from urllib.parse import urlsplit

import httpx2
import psutil
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import Context, MCPServer

from rolegate.mcp.proxy.upstream.reconnect import HandshakeOptions, Upstream
from rolegate.mcp.proxy.upstream.settings import UpstreamError, UpstreamSettings
from tests.cli.in_process import run
from tests.mcp.proxies import Backend, http_proxy, proxy_flags
from tests.mcp.support import FRONTEND_TOKEN, NEW, OLD, api_key, hearing, listening, text, until
from tests.support.certificates import self_signed
from tests.support.forked import Forked
from tests.support.processes import ROLEGATE, clean_env, eventually, rolegate

pytestmark = pytest.mark.anyio

BY_URL = "--user mina --upstream http://127.0.0.1:1"


async def test_a_url_gets_its_own_token_never_the_callers_and_may_restart(office_service, tmp_path):
    bearers, steps = set(), []

    def upstream():
        server = MCPServer("contacts", log_level=None)

        @server.tool(name="listContacts")
        async def list_contacts(ctx: Context) -> str:
            await ctx.report_progress(1, 1)
            return "ana"

        inner = server.streamable_http_app()

        async def recording(scope, receive, send):
            if scope["type"] == "http":
                bearers.add(dict(scope["headers"]).get(b"authorization"))
            await inner(scope, receive, send)

        return recording

    async def on_progress(*step):
        steps.append(step)

    pem, key = self_signed(tmp_path, "proxy")
    headers = {"Authorization": f"Bearer {api_key(office_service, 'vera', 'acme').token}"}
    async with AsyncExitStack() as stack, AsyncExitStack() as first_run:
        behind = await first_run.enter_async_context(listening(upstream()))
        flags = ["--upstream", behind, "--http-cert", pem, "--http-key", key]
        proxy = http_proxy(office_service, tmp_path, *flags, ROLEGATE_UPSTREAM_TOKEN="its-own")
        url = await asyncio.to_thread(stack.enter_context, proxy)
        trust = ssl.create_default_context(cafile=pem)
        async with (
            httpx2.AsyncClient(headers=headers, verify=trust, timeout=60) as http,
            Client(streamable_http_client(url, http_client=http)) as client,
        ):
            assert text(await client.call_tool("listContacts", None, None, on_progress)) == "ana"
            assert steps == [(1, 1, None)]
            await first_run.aclose()
            failed = await client.call_tool("listContacts")
            assert failed.meta["rolegate/error"]["code"] == "upstream_unavailable"
            async with listening(upstream(), urlsplit(behind).port):
                assert text(await client.call_tool("listContacts")) == "ana"
    assert bearers == {b"Bearer its-own"}


def test_a_renewed_certificate_is_served_once_its_key_is_there(office_service, tmp_path):
    (cert, key), renewed = self_signed(tmp_path, "old"), self_signed(tmp_path, "new")
    old, new = cert.read_text(), renewed[0].read_text()
    flags = ["--http-cert", cert, "--http-key", key, "--", *Backend(tmp_path).command]
    with http_proxy(office_service, tmp_path, *flags) as url:
        address = "127.0.0.1", urlsplit(url).port
        renewed[0].replace(cert)
        assert [ssl.get_server_certificate(address) for _ in "12"] == [old, old]
        renewed[1].replace(key)
        assert ssl.get_server_certificate(address) == new
    assert (tmp_path / "proxy.log").read_text().count("last good certificate") == 1


def test_a_command_that_prints_other_things_gets_no_traceback():
    result = rolegate("scan", "--", "echo", "Welcome", forked=False)
    assert result.returncode == 2
    assert "Welcome" in result.stderr
    assert "Traceback" not in result.stderr


def test_on_stdio_a_key_names_the_caller_and_a_signal_leaves_no_child(office_service, tmp_path):
    (tmp_path / "tokens").write_text(f"{FRONTEND_TOKEN}\nthe-next-token\n")
    env = clean_env(
        ROLEGATE_KEY=api_key(office_service, "vera", "acme").token,
        ROLEGATE_FRONTEND_TOKEN_FILE=tmp_path / "tokens",
    )
    backend = Backend(tmp_path)
    command = [*ROLEGATE, *proxy_flags(office_service), *backend.command, "--linger"]
    meta = {
        "io.modelcontextprotocol/protocolVersion": NEW,
        "io.modelcontextprotocol/clientCapabilities": {},
    }

    def call(name):
        params = {"name": name, "_meta": meta}
        return {"jsonrpc": "2.0", "id": name, "method": "tools/call", "params": params}

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as process:
        try:
            for message in ([call("createRule")], call("whoAmI")):
                print(json.dumps(message), file=process.stdin, flush=True)
            answer = next(a for a in map(json.loads, process.stdout) if a.get("id") == "whoAmI")
            [child] = psutil.Process(process.pid).children()
        finally:
            process.terminate()
        process.wait(30)
    assert answer["result"]["structuredContent"]["user"] == "vera"
    assert backend.read("tools/call") == []
    assert not child.is_running()


@pytest.mark.parametrize("closed", ["<&-", ">&-"])
def test_a_closed_stdin_or_stdout_is_refused(office_service, tmp_path, closed):
    proxy = [*ROLEGATE, *proxy_flags(office_service), "--user", "mina", *Backend(tmp_path).command]
    command = ["sh", "-c", f'exec "$@" {closed}', "sh", *proxy]
    ran = subprocess.run(command, input=b"", env=clean_env(), stderr=subprocess.PIPE, timeout=60)
    assert (ran.returncode, b"neither may be closed" in ran.stderr) == (2, True)


def test_a_client_that_leaves_before_its_answer_causes_no_error(office_service, tmp_path):
    proxy = [*ROLEGATE, *proxy_flags(office_service), "--user", "mina", *Backend(tmp_path).command]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(proxy, env=clean_env(), **pipes) as process:
        process.stdout.close()
        _, said = process.communicate(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n' * 100, 60)
    assert (process.returncode, said) == (0, b"")


@pytest.mark.parametrize("way", ["scan", "--user mina", "--http 127.0.0.1:0"])
def test_a_signal_during_the_start_leaves_no_child(office_service, tmp_path, way):
    backend = Backend(tmp_path)
    start = [way] if way == "scan" else [*proxy_flags(office_service), *way.split()]
    with backend.slow_to_start():
        process = Forked([*start, "--", *backend.command], clean_env(), tmp_path / "log")
        [greeting] = eventually(lambda: backend.read("initialize"), 60)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == -signal.SIGTERM
        assert not psutil.pid_exists(greeting["pid"])
    assert (tmp_path / "log").read_text() == ""


async def test_a_stop_does_not_wait_for_clients_that_only_listen(office_service, tmp_path):
    key = api_key(office_service, "vera", "acme").token
    with ExitStack() as running:
        proxy = http_proxy(office_service, tmp_path, "--", *Backend(tmp_path).command)
        url = await asyncio.to_thread(running.enter_context, proxy)
        async with hearing(url, OLD, key), hearing(url, NEW, key):
            await asyncio.to_thread(running.close)
    assert (tmp_path / "proxy.log").read_text() == f"Serving {url}\n"


async def test_a_stop_between_two_attempts_to_start_leaves_no_child(tmp_path):
    backend = Backend(tmp_path)
    backend.script({"initialize": -32603})
    upstream = Upstream(
        UpstreamSettings([*backend.command, "--linger"]), HandshakeOptions(), private=False
    )
    starting = asyncio.create_task(upstream.connection())
    await until(lambda: backend.read("initialize"))
    child = psutil.Process(backend.read("initialize")[0]["pid"])
    await until(lambda: not child.open_files())  # its input is closed, and it lingers
    await upstream.aclose()
    with pytest.raises(UpstreamError, match="stopped"):
        await starting
    assert not child.is_running()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--user mina", "name the MCP server"),
        ("--user mina --upstream http://127.0.0.1:1 -- cat", "name the MCP server"),
        ("--user mina --upstream ftp://127.0.0.1", "http or https URL"),
        ("--user mina --upstream http://[", "http or https URL"),
        ("--http 127.0.0.1:0 --public-url https://a%b/mcp -- cat", "http or https URL"),
        ("-- cat", "say who is calling"),
        ("--user mina --http 127.0.0.1:0 -- cat", "say who is calling"),
        ("--user role:Owner -- cat", "may not start with"),
        ("--user mina --workspace * -- cat", "workspace"),
        ("--user mina --server mail.example:1 -- cat", "in the clear"),
        ("--user mina --public-url https://mail.example -- cat", "need --http"),
        ("--http 8000 -- cat", "HOST:PORT"),
        ("--http unix:proxy.sock -- cat", "HOST:PORT"),
        ("--http 127.0.0.1:0 --http-cert /dev/null -- cat", "give both"),
        ("--http 127.0.0.1:0 --http-cert /dev/null --http-key /dev/null -- cat", "in PEM"),
        ("--http 0.0.0.0:0 -- cat", "needs --http-cert"),
        ("--http 0.0.0.0:0 --unsafe-http-plaintext -- cat", "needs --public-url"),
        ("--http 127.0.0.1:0 --jwt-issuer https://issuer.example -- cat", "all of"),
        (
            "--http 127.0.0.1:0 --jwt-issuer https://issuer.example --jwt-audience mail "
            "--jwks-url http://issuer.example/keys -- cat",
            "use https",
        ),
        ("--user mina --per-caller -- cat", "need --http"),
        ("--user mina --shared -- cat", "needs --http"),
        ("--http 127.0.0.1:0 --shared --max-upstreams 3 -- cat", "do not go with --shared"),
        ("--http 127.0.0.1:0 --shared --per-caller -- cat", "do not go with --shared"),
        ("--user mina --env NOT_SET_ANYWHERE -- cat", "is not set"),
        ("--user mina --env A,B -- cat", "NAME or NAME=VALUE"),
        ("--user mina --env A=1 --env A=2 -- cat", "two values"),
        ("--user mina --env ROLEGATE_ADMIN_TOKEN -- cat", "for rolegate alone"),
        (f"{BY_URL} --env PATH", "needs a COMMAND"),
        ("--user mina --name a/b -- cat", "--name is up to 40 letters"),
        ("--user mina --upstream-header X-Key -- cat", "needs --upstream"),
        (f"{BY_URL} --upstream-header X-Key", "ROLEGATE_UPSTREAM_HEADER_X_KEY"),
        (f"{BY_URL} --upstream-header X-Key:secret", "a name alone"),
        (f"{BY_URL} --upstream-header Mcp-Session-Id", "the protocol sets"),
        ("--user mina -- no-such-program", "No such file"),
        ("--user mina -- false", "cannot be reached"),
    ],
)
def test_a_mistake_is_named(arguments, words):
    ran = run("proxy", "--workspace", "acme", *arguments.split())
    assert (ran.code, ran.out) == (2, "")
    assert words in ran.err


def test_without_the_extra_the_command_says_what_to_install():
    script = "import sys; sys.modules['mcp'] = None; from rolegate.cli import main; main()"
    command = [ROLEGATE[0], "-c", script, "scan", "--", "cat"]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_env())
    assert result.returncode == 2
    assert "[mcp]" in result.stderr
