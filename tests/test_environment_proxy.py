"""Loopback never goes through the environment's proxy, and other machines still do."""

import asyncio
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from ssl import PROTOCOL_TLS_SERVER, SSLContext
from threading import Thread

import jwt
import pytest
from mcp.server.mcpserver import MCPServer

from rolegate.client import AsyncClient, Caller, Client, Tls, Unavailable
from rolegate.client.channel import is_local
from rolegate.mcp.proxy.auth import BearerVerifier, Issuer
from tests.cli.in_process import run
from tests.mcp.proxy.test_proxy_http import AUDIENCE, ISSUER, SIGNING_KEY, signed
from tests.mcp.support import listening
from tests.support.certificates import self_signed
from tests.support.recording_proxy import RecordingProxy
from tests.support.rpc import fails, verdict

pytestmark = pytest.mark.anyio


@pytest.fixture
def proxy(monkeypatch, shipped):  # the shared server must start before the variables are set
    with RecordingProxy() as proxy:
        for name, value in proxy.variables.items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "dns:///localhost", "ipv4:127.0.0.1", "[::ffff:127.0.0.1]"]
)
async def test_both_clients_reach_loopback_directly(shipped, proxy, host):
    target = f"{host}:{shipped.address.rpartition(':')[2]}"
    assert verdict(shipped.client(target=target), "mina") == "allowed"
    async with AsyncClient(target, token="secret", timeout=20) as client:
        assert await client.check(Caller("mina"), "acme", "whoAmI")
    assert proxy.requests == []


async def test_both_clients_reach_another_machine_through_the_proxy(proxy):
    with Client("one.invalid:1", tls=Tls()) as client, fails("UNAVAILABLE"):
        verdict(client, "mina")
    async with AsyncClient("two.invalid:1", tls=Tls()) as client:
        with fails("UNAVAILABLE"):
            await client.check(Caller("mina"), "acme", "whoAmI")
    assert set(proxy.requests) == {"CONNECT one.invalid:1", "CONNECT two.invalid:1"}


def test_a_target_is_local_only_if_every_address_in_it_is():
    local = [
        "[::1]:1",
        "::1",
        "localhost",
        "LocalHost:1",
        "127.8.8.8:1",
        "dns:localhost:1",
        "dns:///[::1]:1",
        "unix:a",
        "unix:///a",
        "unix-abstract:a",
        "ipv4:127.0.0.1:1,127.0.0.2:1",
        "ipv6:[::1]:1",
    ]
    others = [
        "localhost.example:1",
        "127.0.0.1.example:1",
        "dns://192.0.2.1/localhost:1",
        "0.0.0.0:1",
        "dns://localhost/example:1",
        "ipv4:127.0.0.1:1,192.0.2.1:1",
        "ipv4:",
        "xds:///localhost:1",
        "localhost:1@example:1",
        "[::ffff:192.0.2.1]:1",
    ]
    assert [target for target in [*local, *others, ""] if is_local(target)] == local


async def test_an_upstream_on_loopback_is_reached_directly_and_any_other_is_not(proxy):
    def scan(url):
        flags = ("--upstream", url, "--unsafe-plaintext")
        return asyncio.to_thread(run, "scan", *flags, ROLEGATE_UPSTREAM_TOKEN="secret")

    server = MCPServer("contacts", log_level=None)
    server.tool(name="listContacts")(lambda: "ana")
    async with listening(server.streamable_http_app()) as url:
        assert ("listContacts" in (await scan(url)).out, proxy.requests) == (True, [])
    assert (await scan("http://upstream.invalid/mcp")).code == 2
    assert set(proxy.requests) == {"POST http://upstream.invalid/mcp"}


@contextmanager
def key_set(cert, key):
    """Its https URL, and the list of its fetches."""
    public = jwt.algorithms.ECAlgorithm.to_jwk(SIGNING_KEY.public_key(), as_dict=True)
    fetches = []

    class Keys(BaseHTTPRequestHandler):
        def do_GET(self):
            fetches.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"keys": [public | {"kid": "one"}]}).encode())

    tls = SSLContext(PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    with HTTPServer(("127.0.0.1", 0), Keys) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}/", fetches
        server.shutdown()


def bearers(jwks_url):
    return BearerVerifier(
        None, Issuer(url=ISSUER, audiences=[AUDIENCE], jwks_url=jwks_url, user_claim="sub")
    )


async def test_keys_on_loopback_are_fetched_directly_and_not_for_each_unknown_kid(
    proxy, tmp_path, monkeypatch
):
    cert, key = self_signed(tmp_path, "issuer")
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    with key_set(cert, key) as (url, fetches):
        verifier = bearers(url)
        assert (await verifier.verify_token(signed())).subject == "mina"
        for number in range(10):
            assert await verifier.verify_token(signed(kid=f"unknown-{number}")) is None
    assert proxy.requests == []
    assert len(fetches) <= 2  # the first unknown one might have been new


async def test_keys_on_another_machine_are_fetched_through_the_proxy(proxy):
    with pytest.raises(Unavailable):
        await bearers("https://issuer.invalid/keys").verify_token(signed())
    assert proxy.requests == ["CONNECT issuer.invalid:443"]
