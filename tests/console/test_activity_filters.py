"""Activity in a browser: who made a call with what, the filters, and the exports."""

import csv
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.async_api import expect

from rolegate.client import Caller
from rolegate.mcp.guard.call import new_call_id
from tests.console.browsing import follow, link, press
from tests.console.support import path
from tests.support.rpc import call

pytestmark = pytest.mark.anyio


async def exported(page):
    async with page.expect_download() as started:
        await link(page, "Export CSV").click()
    text = (await (await started.value).path()).read_text("utf-8-sig")
    return list(csv.DictReader(text.splitlines()))


def rows(page):
    return page.locator("table.rows tbody tr")


async def test_the_lists_and_exports_name_each_key_and_app_and_its_owner(page, site, rpc):
    key = call(rpc, "CreateApiKey", user="adam", workspace="acme", name="=Nightly")
    call(rpc, "ApproveApp", user="mina", app="app-7", name="Notes<b>", workspaces=["acme"])
    ids = [new_call_id(), new_call_id()]
    rpc.check(Caller(token=key.token), "acme", "pay", call_id=ids[1])
    rpc.check(Caller("mina", app="app-7"), "acme", "pay", call_id=ids[0])
    rpc.on_behalf_of(Caller(token=key.token), "acme").set_member("vera", ["Member"])
    call(rpc, "RevokeApiKey", user="adam", id=key.key.id)
    call(rpc, "RevokeApp", user="mina", app="app-7")
    the_key, the_app = f"the API key “=Nightly” {key.key.id}", "that calls itself “Notes<b>” app-7"

    await page.goto(site + path("activity"))
    await expect(rows(page)).to_contain_text([the_app, the_key])
    columns = "Call", "Key or app", "Key name", "App calls itself"
    assert [[row[name] for name in columns] for row in await exported(page)] == [
        [ids[0], "app-7", "", "Notes<b>"],
        [ids[1], key.key.id, "'=Nightly", ""],
    ]
    await follow(page, "“=Nightly”")
    await expect(rows(page)).to_contain_text([the_key])
    await expect(rows(page)).to_have_count(1)

    await follow(page, "Changes")
    await expect(rows(page)).to_contain_text([the_app, "About adam", f"with {the_key}"])
    changes = await exported(page)
    assert [row["About"] for row in changes] == ["mina", "adam", "vera", "vera", "mina", "adam"]
    assert changes[0]["App calls itself"] == "Notes<b>" and "=Nightly" in changes[2]["How"]


async def test_the_filters_last_until_they_are_cleared(page, site, rpc):
    call(rpc, "SetProfile", workspace="acme", user="vera", display_name="Véra Minaeva")
    calls = [("mina", "pay")] * 26 + [("minas", "pay")] * 2 + [("vera", "pay"), ("bill", "pay")]
    for user, tool in [*calls, ("adam", "pay"), ("vera", "open")]:
        rpc.check(Caller(user), "acme", tool)
    period, search = page.get_by_label("Period"), page.get_by_role("searchbox")
    await page.goto(site + path("activity"))
    await period.select_option("week")
    await search.fill("MINA")
    await press(page, "Filter")

    # The commonest refusal leaves out minas, who was refused the same tool for another reason.
    commonest = page.get_by_role("region", name="Commonest refusals").get_by_role("listitem").first
    await expect(commonest.locator("strong")).to_have_text("27")
    await follow(page, "pay", commonest)
    await press(page, "Filter")
    assert len(await exported(page)) == 27
    await follow(page, "Next")
    await expect(rows(page)).to_have_count(2)
    second_page = parse_qs(urlsplit(page.url).query)
    await follow(page, "Why was pay refused to mina?", rows(page).first)
    await follow(page, "Back to Activity")
    assert parse_qs(urlsplit(page.url).query) == second_page

    async with page.expect_navigation():
        await page.get_by_role("link", name="Clear Refusal: pay").click()
    await follow(page, "mina", rows(page).last)
    assert {row["Person"] for row in await exported(page)} == {"mina"}
    for tab in ("Changes", "Decisions"):
        await follow(page, tab)
        await expect(period).to_have_value("week")
        await expect(page.locator(".chip")).to_contain_text(["Search: MINA", "Person: mina"])
    await follow(page, "Clear all")
    await expect(period).to_have_value("week")
    await expect(page.locator(".chip")).to_have_count(0)

    await follow(page, "Changes")
    await search.fill("minaev")
    await press(page, "Filter")
    await expect(rows(page)).to_contain_text(["Véra Minaeva"])


async def test_only_an_admin_who_may_grant_is_offered_the_missing_grant(as_, rpc):
    rpc.check(Caller("mina"), "acme", "send", {"from": "help@acme.example"})
    call(rpc, "CreateRole", workspace="acme", name="Auditor", permissions=["audit", "view"])
    call(rpc, "SetMember", workspace="acme", user="vera", roles=["Auditor"])
    grant = "Grant help@acme.example to mina"
    assert "Save" in (await (await as_("olga").open("activity")).follow(grant)).buttons
    assert grant not in (await as_("vera").open("activity")).link_labels()
