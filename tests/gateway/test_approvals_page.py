"""A second person approves a call on a real gateway, without being an admin."""

import pytest

from tests.console.support import Page
from tests.gateway.support import CATALOG, ROLES
from tests.mcp.support import refusal

pytestmark = pytest.mark.anyio


class Browser:
    def __init__(self, http):
        self.http = http

    async def get(self, url):
        return Page(self, await self.http.get(url))


async def test_a_viewer_who_may_approve_gets_there_from_the_home_page(tmp_path, provider):
    needs = '"mail/listContacts" = { requires = ["mail:read"]'
    catalog = CATALOG.replace(needs, needs + ', approval = { by = "crm:read" }')
    with provider.gateway(tmp_path, catalog=catalog, roles=ROLES) as gateway:
        async with (
            gateway.connect(gateway.key("mina")) as agent,
            gateway.http(follow_redirects=True) as http,
        ):
            refused = refusal(await agent.call_tool("mail_listContacts", {}))
            assert refused["code"] == "approval_required"

            home = Page(Browser(http), await provider.sign_in(http, "/", "vera"))
            page = await (await home.follow("Console")).follow("acme")
            assert "mail/listContacts" in page.text and "Members" not in page.link_labels()
            assert "Approved." in (await page.press(page.buttons[0])).text
            assert not (await agent.call_tool("mail_listContacts", {})).is_error
