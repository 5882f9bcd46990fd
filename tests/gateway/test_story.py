"""A person's way through a gateway, in Chromium, with oidc-provider and the official client."""

import asyncio
import re

import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth
from playwright.async_api import expect

from tests.cli.in_process import run
from tests.gateway.locking import LockedGateway
from tests.gateway.oauth_upstream import oauth_upstream
from tests.gateway.provider import CLIENT_SECRET, IdentityProvider
from tests.gateway.support import write_policy
from tests.mcp.oauth.support import button
from tests.mcp.support import OLD, refusal, text, tool_names
from tests.support.browser import launched
from tests.support.demo import back_at_the_app
from tests.support.processes import rolegate

pytestmark = pytest.mark.anyio

PATIENCE = 60_000  # only ends a test that would hang
CATALOG = """\
workspace_noun = "workspace"
groups = true
read_only = ["read"]
permissions = { read = "Read", write = "Write", track = "Track", manage = "Manage" }
admin = { owner_role = "Owner", view = "manage", members = "manage" }

[tools]
"notes/write" = { requires = ["write"] }
"wiki/read" = { requires = ["read"] }
"tracker/whoseAccount" = { requires = ["track"] }
"""
ROLES = """\
p, role:Owner, *, *
p, role:Member, *, read
p, role:Member, *, write
p, role:Member, *, track
p, role:Viewer, *, read
g, ada@acme.example, role:Owner, acme
g, group:engineering, role:Member, acme
"""


@pytest.fixture
async def upstream():
    async with oauth_upstream() as upstream:
        yield upstream


@pytest.fixture
def provider():
    with IdentityProvider() as provider:
        provider.account("ada")
        provider.account("eve", groups=["engineering"])
        yield provider


@pytest.fixture
async def gateway(tmp_path, provider, upstream):
    claims = {"user_claim": "email", "groups_claim": "groups"}
    sign_in = provider.settings(client_secret={"env": "SECRET"}, **claims)
    gateway = LockedGateway(tmp_path, variables={"SECRET": CLIENT_SECRET}, sign_in=sign_in)
    gateway.add("wiki")
    gateway.set("tracker", url=upstream.url, auth="oauth")
    gateway.write(policies=None, rules="database")
    policies = write_policy(gateway.policies, CATALOG, ROLES)
    assert run("apply", "--policies", policies, "--gateway", gateway.file, "--yes").code == 0
    await asyncio.to_thread(gateway.start)
    yield gateway
    await asyncio.to_thread(gateway.stop)  # it ends its sessions at the upstream
    assert not re.search("(access|refresh)-[0-9a-f]{9}|Traceback", gateway.log())


@pytest.fixture
async def pages():
    """Two pages that share no cookies."""
    expect.set_options(timeout=PATIENCE)
    async with launched() as chromium:
        pages = [await chromium.new_page(), await chromium.new_page()]
        for page in pages:
            page.set_default_timeout(PATIENCE)
        yield pages


async def sign_in(page, url, name):
    await page.goto(url)
    await page.get_by_label("Name").fill(name)
    await button(page, "Sign in").click()


async def connect_account(page, account):
    await button(page, "Connect").click()
    await page.get_by_label("Account", exact=True).fill(account)
    await button(page, "Allow").click()
    await expect(page.get_by_role("status")).to_contain_text("tracker is connected")


async def test_from_sign_in_to_demotion(gateway, upstream, pages):
    ada, eve = pages

    # 1. The admin connects her own account, with which the servers are then locked.
    await sign_in(ada, f"{gateway.url}/account/servers", "ada")
    await connect_account(ada, "ada-at-tracker")
    lock = "gateway", "lock", gateway.file, "--as", "ada@acme.example", "--yes"
    assert (await asyncio.to_thread(rolegate, *lock, SECRET=CLIENT_SECRET)).returncode == 0
    await asyncio.to_thread(gateway.reload)
    await ada.get_by_role("link", name="Console").click()
    await expect(ada.get_by_role("link", name="connect your MCP client")).to_be_visible()
    await ada.get_by_role("link", name="acme").click()
    await ada.get_by_role("link", name="Servers").click()
    await expect(ada.get_by_text("As reviewed", exact=True)).to_have_count(3)

    # 2. eve's client knows only the URL. It registers itself, and she signs in and consents.
    opened = []

    async def consent(url):
        opened.append(url)
        await sign_in(eve, url, "eve")
        await eve.get_by_label("Everything my role allows").check()
        await button(eve, "Allow").click()

    auth = BrowserAuth("Assistant", open_url=consent)
    async with Client(f"{gateway.url}/mcp", auth=auth) as app:
        await back_at_the_app(eve)

        # 3. Her group's role opens two servers.
        tools = {"whoAmI", "notes_write", "wiki_read", "tracker_whoseAccount"}
        assert set(await tool_names(app)) == tools
        assert text(await app.call_tool("notes_write")) == "done"
        assert text(await app.call_tool("wiki_read")) == "done"

        # 4. The third needs an account of her own, which she connects from the link.
        refused = refusal(await app.call_tool("tracker_whoseAccount"))
        assert refused["code"] == "account_not_connected"
        await eve.goto(re.search(r"http://\S+", refused["message"])[0])
        await connect_account(eve, "eve-at-tracker")
        assert text(await app.call_tool("tracker_whoseAccount")) == "eve-at-tracker"
        upstream.access_tokens.clear()
        assert text(await app.call_tool("tracker_whoseAccount")) == "eve-at-tracker"
        assert upstream.refreshes == 1

        # 5. The admin demotes her group in the console.
        await ada.get_by_role("link", name="Members").click()
        await ada.get_by_role("link", name="engineering").click()
        await ada.get_by_text("Change roles").click()
        await ada.get_by_role("checkbox", name="Member").uncheck()
        await ada.get_by_role("checkbox", name="Viewer").check()
        await button(ada, "Review roles").click()
        await button(ada, "Save").click()
        await expect(ada.get_by_role("status")).to_be_visible()

        # 6. Her very next call is refused.
        for tool in ("notes_write", "tracker_whoseAccount"):
            refused = refusal(await app.call_tool(tool))
            assert "your role in this workspace is Viewer" in refused["message"]
        assert text(await app.call_tool("wiki_read")) == "done"
    assert len(opened) == 1

    # 7. The admin's calls still use her own account, until she disconnects it.
    async with gateway.connect(gateway.key("ada@acme.example"), revision=OLD) as script:
        assert text(await script.call_tool("tracker_whoseAccount")) == "ada-at-tracker"
        await ada.goto(f"{gateway.url}/account/servers")
        await button(ada, "Disconnect").click()
        await expect(ada.get_by_role("status")).to_contain_text("tracker is disconnected")
        refused = refusal(await script.call_tool("tracker_whoseAccount"))
        assert refused["code"] == "account_not_connected"
