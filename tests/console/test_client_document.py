"""An app whose id is the URL of a document on a real HTTPS server, from consent to the console.

The fetcher is the one that ships. These tests change only what it counts as the public internet,
to 127.0.0.1 alone, and which certificate the process trusts.
"""

import json
import ssl
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth, OAuthError
from mcp.server.mcpserver import MCPServer
from playwright.async_api import expect

from rolegate.console import Console
from rolegate.mcp import protect
from rolegate.mcp.oauth import AuthorizationServer, _fetcher
from tests.console.browsing import follow, press, sign_in
from tests.mcp.oauth.support import Site, button
from tests.mcp.support import listening
from tests.support.certificates import self_signed
from tests.support.demo import back_at_the_app
from tests.support.oauth import CHALLENGE
from tests.support.rpc import call

pytestmark = pytest.mark.anyio

CALLBACK = "http://127.0.0.1/cimd/callback"  # the SDK's, on any port


@contextmanager
def publishing(certificate, key):
    """Serves an app's document over HTTPS. `asked` lists the paths of the requests."""
    asked = []

    class Publisher(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            document = {"client_id": url, "client_name": "Assistant", "redirect_uris": [CALLBACK]}
            self.send_response(200)
            self.send_header("Content-Length", len(body := json.dumps(document).encode()))
            self.end_headers()
            self.wfile.write(body)

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        host = f"127.0.0.1:{server.server_port}"
        url = f"https://{host}/client.json"
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield SimpleNamespace(url=url, host=host, asked=asked, certificate=str(certificate))
        finally:
            server.shutdown()


@pytest.fixture
def publisher(tmp_path):
    with publishing(*self_signed(tmp_path, "publisher")) as running:
        yield running


@pytest.fixture
async def origin(account_client, page):
    """A product with an MCP server, the consent pages and the console. mina is signed in."""
    async with listening(site := Site()) as url:
        origin = url.removesuffix("/mcp")
        sign_ins = {"signed_in": lambda request: request.cookies["user"], "sign_in_url": "/login"}
        oauth = AuthorizationServer(account_client, resource=url, **sign_ins)
        server = MCPServer(auth=oauth.settings, token_verifier=oauth.token_verifier)
        server.tool("open")(open_file)
        protect(server, account_client)
        app = server.streamable_http_app()
        app.routes.extend(oauth.routes)
        app.routes.extend(Console(account_client, url=f"{origin}/admin", **sign_ins).routes)
        site.host = SimpleNamespace(asgi=app)
        await sign_in(page, origin, "mina")
        async with app.router.lifespan_context(app):
            yield origin


def open_file(path: str) -> str:
    return f"the text of {path}"


def count_loopback_as_public(monkeypatch):
    monkeypatch.setattr(_fetcher, "_is_public", lambda address: address == "127.0.0.1")


async def test_the_app_connects_calls_a_tool_and_is_revoked_in_the_console(
    page, origin, publisher, rpc, monkeypatch
):
    count_loopback_as_public(monkeypatch)
    monkeypatch.setenv("SSL_CERT_FILE", publisher.certificate)

    async def consent(url):
        await page.goto(url)
        await expect(page.locator("dl")).to_contain_text(f"Published by {publisher.host}")
        await page.get_by_role("checkbox", name="acme Member").uncheck()
        await page.get_by_role("checkbox", name="globex GlobexClerk").check()
        await page.get_by_label("Everything my role allows").check()
        await button(page, "Allow").click()

    auth = BrowserAuth("Assistant", open_url=consent, client_metadata_url=publisher.url)
    async with Client(f"{origin}/mcp", auth=auth) as client:
        await back_at_the_app(page)
        opened = await client.call_tool("open", {"path": "/globex/plan"})
        assert opened.content[0].text == "the text of /globex/plan"
        assert (await client.call_tool("open", {"path": "/docs/plan"})).is_error
    assert publisher.asked == ["/client.json"]
    assert [one.app for one in call(rpc, "ListConnectedApps", user="mina").apps] == [publisher.url]

    await sign_in(page, origin, "globex-boss")
    await page.goto(f"{origin}/admin/keys?workspace=globex")
    row = page.get_by_role("row").filter(has_text="Assistant")
    await expect(row).to_contain_text(publisher.url)
    await follow(page, "Revoke Assistant of mina", row)
    await press(page, "Yes, revoke it")
    with pytest.raises(OAuthError, match="invalid_grant"):
        await auth.for_server(f"{origin}/mcp").refresh()


async def test_nothing_is_asked_of_a_local_host_or_one_with_an_untrusted_certificate(
    page, origin, publisher, monkeypatch
):
    async def refused(why):
        fields = {"client_id": publisher.url, "redirect_uri": CALLBACK, "response_type": "code"}
        query = urlencode(fields | {"code_challenge": CHALLENGE})
        assert (await page.goto(f"{origin}/authorize?{query}")).status == 400
        await expect(page.locator("main")).to_contain_text(why)
        assert publisher.asked == []

    with monkeypatch.context() as trusting:
        trusting.setenv("SSL_CERT_FILE", publisher.certificate)
        await refused("is not on the public internet")
    count_loopback_as_public(monkeypatch)
    await refused("did not answer over https with a valid certificate")
