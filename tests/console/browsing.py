"""What a person does in a browser."""

from tests.mcp.oauth.support import button


async def sign_in(page, origin, user):
    """At the host application of support.py."""
    await page.context.add_cookies([{"name": "user", "value": user, "url": origin}])


def link(within, name):
    return within.get_by_role("link", name=name, exact=True)


async def unfold(page):
    await page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")


async def press(page, name, within=None):
    async with page.expect_navigation():
        await button(within or page, name).click()


async def follow(page, name, within=None):
    async with page.expect_navigation():
        await link(within or page, name).click()
