"""A connected account through the real gateway, with a real provider and the official client."""

import asyncio
import re

import pytest

from tests.gateway.oauth_upstream import consent, oauth_upstream
from tests.gateway.provider import CLIENT_SECRET, IdentityProvider
from tests.gateway.support import CATALOG, Gateway
from tests.support.policies import edit

pytestmark = pytest.mark.anyio

TOOL = '"git/whoseAccount" = { requires = ["crm:read"] }\n'


async def whose(gateway, key, revision="2026-07-28"):
    async with gateway.connect(key, revision=revision) as client:
        return (await client.call_tool("git_whoseAccount", {})).content[0].text


async def press(browser, page, action):
    form = dict(re.findall(r'type="hidden" name="(\w+)" value="(\w+)"', page.text))
    sent = await browser.post("/account/servers", data=form | {"action": action})
    return sent.headers["location"]


async def test_connect_from_the_refusal_call_disconnect_and_leave(tmp_path):
    async with oauth_upstream() as upstream:
        with IdentityProvider() as provider:
            gateway = Gateway(
                tmp_path,
                catalog=CATALOG + TOOL,
                variables={"SECRET": CLIENT_SECRET},
                sign_in=provider.settings(client_secret={"env": "SECRET"}),
                servers={"git": {"url": upstream.url, "auth": "oauth"}},
            )
            await asyncio.to_thread(gateway.start)
            try:
                await story(gateway, provider, upstream)
            finally:
                await asyncio.to_thread(gateway.stop)  # it ends its sessions at the upstream
    assert not re.search("(access|refresh)-[0-9a-f]{9}|Traceback", gateway.log())


async def story(gateway, provider, upstream):
    keys = {user: gateway.key(user) for user in ("mina", "vera")}
    async with gateway.http() as mina, gateway.http() as vera:
        for user, browser in (("mina", mina), ("vera", vera)):
            provider.account(user)
            refusal = await whose(gateway, keys[user])
            assert refusal.startswith("Refused (account_not_connected)")
            page = await provider.sign_in(browser, re.search(r"http://\S+", refusal)[0], user)
            callback = await consent(browser, await press(browser, page, "connect"), f"octo{user}")
            page = await browser.get(callback, follow_redirects=True)
            assert "is connected" in page.text
        assert await whose(gateway, keys["mina"]) == "octomina"
        assert await whose(gateway, keys["vera"], "2025-11-25") == "octovera"
        upstream.access_tokens.clear()
        assert (await whose(gateway, keys["mina"]), upstream.refreshes) == ("octomina", 1)

        await press(vera, page, "disconnect")
        assert "account_not_connected" in await whose(gateway, keys["vera"])

        member, other = "g, mina, role:Admin, acme", "g, someone, role:Admin, acme"
        edit(gateway.policies / "roles.csv", member, other)
        assert "Disconnect" not in (await mina.get("/account/servers")).text
        edit(gateway.policies / "roles.csv", other, member)
        assert "account_not_connected" in await whose(gateway, gateway.key("mina"))
