"""The console in Chromium: in `rolegate demo` beside a real MCP client, and on every page."""

import re

import pytest
from playwright.async_api import expect

from tests.console.gallery import MARKUP, gallery, tour
from tests.console.support import path
from tests.mcp.oauth.support import button
from tests.mcp.support import MAIL, refusal, tool_names
from tests.support.demo import Demo, connected

pytestmark = pytest.mark.anyio


@pytest.fixture
def demo(tmp_path):
    demo = Demo(tmp_path)
    try:
        demo.start()
        yield demo
    finally:
        demo.stop()


def link(within, name):
    return within.get_by_role("link", name=name, exact=True)


async def sign_in(page, demo, user, where):
    await page.context.clear_cookies()
    await page.goto(f"{demo.url}/admin{where}")
    await button(page, user).click()


async def test_admins_work_on_a_member_whose_agent_is_connected_throughout(demo, page):
    async def allow_everything():
        await button(page, "mina").click()
        await page.get_by_label("Everything my role allows").check()
        await button(page, "Allow").click()

    async def by_keyboard(element, key="Enter"):
        await expect(element).to_be_visible()
        for _ in range(60):
            if await element.evaluate("element => element === document.activeElement"):
                return await page.keyboard.press(key)
            await page.keyboard.press("Tab")
        pytest.fail(f"Tab never reached {element}")

    main, role = page.locator("main"), lambda name: page.get_by_role("checkbox", name=name)
    async with connected(demo, page, "Assistant", allow_everything) as (agent, _):
        assert not (await agent.call_tool("sendEmail", MAIL)).is_error

        # An Owner demotes a Member, with no mouse.
        await sign_in(page, demo, "olga", "")
        await by_keyboard(page.get_by_role("link", name="acme"))
        await by_keyboard(link(page, "mina"))
        await by_keyboard(page.get_by_text("Change roles"))
        await by_keyboard(role("Member"), "Space")
        await by_keyboard(role("Viewer"), "Space")
        await by_keyboard(button(page, "Review roles"))
        await expect(page.get_by_role("list", name="Loses")).to_contain_text("sendEmail")
        assert not (await agent.call_tool("sendEmail", MAIL)).is_error
        await by_keyboard(button(page, "Save"))
        await expect(page.get_by_role("status")).to_contain_text("Saved")
        refused = refusal(await agent.call_tool("sendEmail", MAIL))
        assert refused["code"] == "missing_permission"
        assert "sendEmail" not in await tool_names(agent)

        await link(page.get_by_label("Sections"), "Activity").click()
        row = page.get_by_role("row").filter(has_text="The role lacks a permission")
        await expect(row).to_contain_text(re.compile(r"mina\s+by an app\s+sendEmail"))
        await row.get_by_role("link", name="Why was sendEmail refused").click()
        await expect(main).to_contain_text(refused["message"])
        await expect(main).to_contain_text("If mina has the role Member")

        # An Admin is offered nothing beyond their own access, and cannot take it.
        await sign_in(page, demo, "adam", "/member?workspace=globex&user=mina")
        await page.get_by_text("Change roles").click()
        await expect(page.locator("label:has([name=role])")).to_have_text(
            ["Admin", "Member", "Viewer"]
        )
        await role("Viewer").evaluate("box => box.value = 'Owner'")
        await button(page, "Review roles").click()
        await expect(page.get_by_role("alert")).to_contain_text("so you cannot give the role Owner")

        # Another workspace's admin, and then a Viewer.
        for user in ("adam", "vera"):
            await sign_in(page, demo, user, "/members?workspace=acme")
            for each in ("members", "roles", "keys", "activity", "history", "why"):
                answer = await page.goto(f"{demo.url}/admin/{each}?workspace=acme")
                assert answer.status == 403
                await expect(main).not_to_contain_text(re.compile("mina|olga|Assistant|Triage"))

        # A double click makes one key, beside the person's apps.
        await link(page.locator(".place"), "Account").click()
        await button(page, "Make a key").click()
        await page.get_by_label("Name").fill("Nightly")
        await button(page, "Make the key").dblclick()
        await expect(page.get_by_label("Secret")).to_have_value(re.compile("^rgk_"))
        await link(page, "I have copied it").click()
        await expect(page.get_by_role("link", name="Revoke")).to_have_count(1)
        await link(page, "Connected apps").click()
        await expect(link(page, "API keys")).to_be_visible()

        await sign_in(page, demo, "olga", "/keys?workspace=acme")
        await page.get_by_role("link", name="Revoke Nightly").click()
        await button(page, "Yes, revoke it").click()
        await expect(page.get_by_role("status")).to_contain_text("Revoked")

        assert demo.stop() == 0
        assert "Traceback" not in demo.log.read_text()
        demo.start()
        assert refusal(await agent.call_tool("sendEmail", MAIL))["code"] == "missing_permission"


async def test_every_page_fits_a_phone_keeps_names_text_and_loads_nothing(page, tmp_path):
    loaded, complaints, with_markup = set(), [], 0
    page.on("request", lambda request: loaded.add(request.resource_type))
    page.on("console", lambda message: complaints.append(message.text))
    unlabelled = """[...document.querySelectorAll('input:not([type=hidden]), select, textarea')]
        .filter(field => !field.labels.length && !field.ariaLabel).length"""
    async with gallery(tmp_path) as origin:
        async for name in tour(page, origin):
            found = await page.evaluate(
                f"""[document.documentElement.scrollWidth, document.images.length, {unlabelled},
                    document.querySelectorAll('h1').length, document.body.innerText]"""
            )
            assert found[:4] == [320, 0, 0, 1], name
            asks = name.startswith(("review", "revoke", "secret", "invited", "accept"))
            asks = asks or name.endswith(("leave", "approvals"))
            assert await page.locator(".asks").count() == asks, name
            with_markup += MARKUP[:30] in found[4]
    assert with_markup > 20
    assert loaded == {"document"}
    assert [text for text in complaints if "status of 4" not in text] == []


async def test_a_page_that_asks_takes_no_tap_at_first(page, tmp_path):
    """So that the second tap of two confirms nothing. The clock of its animation is set by hand."""
    hit_at = """(button, time) => {
        document.body.style.animationName = "none";
        document.body.offsetTop;
        document.body.style.animationName = "";
        document.getAnimations().forEach(one => { one.pause(); one.currentTime = time; });
        button.scrollIntoView();
        const box = button.getBoundingClientRect();
        return document.elementFromPoint(box.x + 5, box.y + 5) === button;
    }"""
    async with gallery(tmp_path) as origin:
        await page.context.add_cookies([{"name": "user", "value": "olga", "url": origin}])
        await page.goto(origin + path("member", user="kim"))
        await button(page, "Remove from this company").click()
        confirm = button(page, "Yes, remove")
        assert [await confirm.evaluate(hit_at, time) for time in (0, 500, 700)] == [
            False,
            False,
            True,
        ]
