"""The console in Chromium: in `rolegate demo` beside a real MCP client, and on every page."""

import re

import pytest
from playwright.async_api import expect

from tests.console.browsing import follow, link, press
from tests.console.gallery import MARKUP, gallery, tour
from tests.console.support import path
from tests.mcp.oauth.support import button
from tests.mcp.support import MAIL, refusal, tool_names
from tests.support.demo import Demo, connected

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    demo = Demo(tmp_path_factory.mktemp("demo"))
    try:
        demo.start()
        yield demo
    finally:
        demo.stop()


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
        await expect(row).to_contain_text(re.compile(r"mina.*Assistant.*sendEmail", re.S))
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


async def test_the_demos_team_has_groups_objects_and_calls_that_run_once_approved(demo, page):
    async def allow_everything():
        await button(page, "priya").click()
        await page.get_by_label("Everything my role allows").check()
        await button(page, "Allow").click()

    async def from_home(label):
        await page.goto(demo.url)
        await press(page, label)

    async def approve(user):
        await from_home("Let olga decide their calls")
        await press(page, "Approve", page.get_by_role("region").filter(has_text=user))
        await expect(page.get_by_role("status")).to_contain_text("Approved")

    async def subjects():
        threads = await agent.call_tool("searchEmails", {"mailbox": MAIL["from"], "query": "vouch"})
        return [thread["subject"] for thread in threads.structured_content["result"]]

    main = page.locator("main")
    for group, shown in {
        "support": ("Jon Weber", "until", "returns@acme.example", "0 to 250"),
        "marketing": ("Lena Fischer", "customers/*", "investors"),
    }.items():
        await from_home("As olga")
        await follow(page, group)
        for text in shown:
            await expect(main).to_contain_text(text)
    await from_home("As nora")
    await expect(page.get_by_role("row", name="Nora Quinn")).to_contain_text("Admin until")
    await page.goto(demo.url + path("role", name="Member"))
    await expect(main).to_contain_text("0 to 100")

    await page.context.clear_cookies()
    async with connected(demo, page, "Helper", allow_everything) as (agent, _):
        voucher = {"from": MAIL["from"], "to": "joe@customer.example", "amount": 80}
        too_much = await agent.call_tool("sendVoucher", voucher | {"amount": 400})
        assert refusal(too_much)["code"] == "object_not_granted"
        assert refusal(await agent.call_tool("sendVoucher", voucher))["code"] == "approval_required"
        for user in ("priya", "sam", "lena"):  # the last two have waited since the start
            await approve(user)
        assert await subjects() == []

        assert not (await agent.call_tool("sendVoucher", voucher)).is_error
        await from_home("Repeat their calls")
        await expect(main).to_contain_text(re.compile("sendVoucher ran.*sendCampaign ran", re.S))
        assert await subjects() == ["Your voucher for 120 euros", "Your voucher for 80 euros"]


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
