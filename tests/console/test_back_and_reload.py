"""Back and Reload in Chromium show a page, and neither refill a form nor make a change again."""

import re
from functools import partial

import pytest
from playwright.async_api import expect

from tests.console.browsing import follow, press, unfold
from tests.console.support import path
from tests.mcp.oauth.support import button
from tests.support.processes import ROOT
from tests.support.rpc import call

pytestmark = pytest.mark.anyio

CONTROLS = "form :is(input:not([type=hidden]), select, textarea)"
# The controls that do not show what the server sent.
EDITED = """controls => controls.filter(one => one.options
    ? one.selectedIndex != Math.max(0, [...one.options].findLastIndex(o => o.defaultSelected))
    : ["checkbox", "radio"].includes(one.type) ? one.checked != one.defaultChecked
    : one.value != one.defaultValue).map(one => one.name)"""


async def back(page):
    """Fails if the browser shows an error of its own, as it would for the answer to a post."""
    answer = await page.go_back()
    assert answer.request.method == "GET"
    await expect(page.get_by_text("Signed in as")).to_be_visible()


def held(rpc, user):
    return list(call(rpc, "ListMembers", workspace="acme", user=user).members[0].roles)


def test_every_shipped_form_tells_browsers_not_to_refill_it():
    forms = [
        (template.name, tag)
        for template in (ROOT / "service").rglob("*.html")
        for tag in re.findall(r"<form\b[^>]*>", template.read_text())
    ]
    assert len(forms) > 10
    assert [form for form in forms if ' autocomplete="off"' not in form[1]] == []


@pytest.mark.parametrize("refills", [False, True], ids=["as shipped", "without autocomplete"])
async def test_old_ticks_reach_no_other_role_and_undo_no_other_change(page, site, rpc, refills):
    async def without_autocomplete(route):
        answer = await route.fetch()
        text = (await answer.text()).replace(' autocomplete="off"', "")
        await route.fulfill(response=answer, body=text)

    if refills:
        await page.route("**/member?*", without_autocomplete)
    await page.goto(site + path("member", user="vera"))
    await unfold(page)
    await page.get_by_role("checkbox", name="Owner").check()
    await press(page, "Review roles")
    # Member moves to where Owner was.
    call(rpc, "CreateRole", workspace="acme", name="Clerk", permissions=["read"])
    call(rpc, "SetMember", workspace="acme", user="vera", roles=["Billing"])

    await page.go_back()
    await unfold(page)
    await expect(page.locator("label:has([name=role]:checked)")).to_have_text(["Billing"])
    await press(page, "Review roles")
    await expect(page.get_by_role("status")).to_contain_text("Nothing had to change")
    assert held(rpc, "vera") == ["Billing"]


async def test_no_form_is_refilled(page, site, rpc):
    call(rpc, "CreateRole", workspace="acme", name="Clerk", permissions=["read"])
    controls = page.locator(CONTROLS)
    for where in (
        # Every list has the same search form as "members".
        *map(path, ("members", "new-member", "new-role", "activity", "history")),
        path("why", user="mina", tool="tool:send"),
        path("member", user="tia"),
        path("member", user="group:admins"),
        path("role", name="Clerk"),
        "/admin/account/keys",
        "/admin/account/keys?workspace=acme",
    ):
        await page.goto(site + where)
        for leave_and_return in (partial(page.goto, "about:blank"), page.reload):
            await unfold(page)
            await edit_every_form(page)
            await leave_and_return()
            if page.url == "about:blank":
                await page.go_back()
            assert await controls.evaluate_all(EDITED) == [], where


async def edit_every_form(page):
    """By keys, since Chromium refills only what a person has edited. One control of each kind."""
    for form in await page.locator(f"form:has({CONTROLS.removeprefix('form ')})").all():
        for kind, key in (
            ("[type=checkbox]", "Space"),
            ("[type=radio]:not(:checked)", "Space"),
            ("select", "End"),
            (":is(textarea, [type=search], input:not([type]))", "x"),
        ):
            for control in (await form.locator(f"{kind}:visible").all())[-1:]:
                await control.press(key)


async def test_no_change_is_made_by_a_reload_or_made_again_after_back(page, site, rpc):
    def history():
        return len(call(rpc, "ListHistory", workspace="acme").entries)

    nina, clerk = path("member", user="nina"), path("role", name="Clerk")
    for where, fields, review, save in (
        (path("new-role"), {"name": "Clerk", "permission": "read"}, "Review", "Save"),
        (clerk, {"permission": "bill"}, "Review", "Save"),
        (path("new-member"), {"name": "nina", "role": "Viewer"}, "Review", "Save"),
        (nina, {"role": "Clerk"}, "Review roles", "Save"),
        (nina, {"object": "a@acme.example"}, "Review grant", "Save"),
        (nina, {}, "Remove a@acme.example", "Yes, remove"),
        (nina, {"other": "admins"}, "Review group", "Save"),
        (nina, {}, "Remove from the group admins", "Yes, remove"),
        (path("member", user="group:admins"), {"other": "nina"}, "Review addition", "Save"),
        (nina, {}, "Remove from this team", "Yes, remove"),
        (clerk, {}, "Delete this role", "Yes, remove"),
    ):
        before = history()
        await page.goto(site + where)
        await unfold(page)
        form = page.locator("form", has=page.get_by_role("button", name=review, exact=True)).first
        await form.evaluate(
            """(form, fields) => [...form.elements].filter(e => e.name in fields).forEach(e => {
                if (e.type != "checkbox") e.value = fields[e.name];
                else if (e.value == fields[e.name]) e.checked = true;
            })""",
            fields,
        )
        await press(page, review, form)
        assert history() == before, review
        await press(page, save)
        await back(page)
        await page.reload()
        assert history() == before + 1, review


async def test_back_returns_to_a_page_from_every_answer_to_a_form(page, site):
    async def leave_and_return():
        await follow(page, "Roles", page.get_by_label("Sections"))
        await back(page)

    await page.goto(site + path("new-member"))
    await press(page, "Review")
    await expect(page.get_by_role("alert")).to_be_visible()
    await leave_and_return()

    await page.goto(site + path("invite", user="zoe"))
    await page.get_by_role("checkbox", name="Viewer").check()
    for label in ("Review", "Go back", "Review", "Make the link"):
        await press(page, label)
    await leave_and_return()
    await expect(page.get_by_text("rgi_")).to_have_count(0)
    for _ in range(3):
        await back(page)


async def test_a_key_is_made_once_and_revoked_once(page, site, rpc):
    def keys():
        return len(call(rpc, "ListApiKeys", user="olga").keys)

    for revoking in ("/admin/account/keys", path("keys")):
        await page.goto(f"{site}/admin/account/keys?workspace=acme")
        await page.get_by_label("Name").fill("Nightly")
        await page.get_by_label("Everything my role allows").check()
        await press(page, "Make the key")
        await page.reload()
        await expect(page.locator("h1")).to_have_text("API keys")
        assert keys() == 1
        await page.goto(site + revoking)
        await page.get_by_role("link", name="Revoke Nightly").click()
        await button(page, "Yes, revoke it").wait_for()
        await page.reload()
        assert keys() == 1
        await press(page, "Yes, revoke it")
        await back(page)
        await expect(button(page, "Yes, revoke it")).to_have_count(0)
        assert keys() == 0
