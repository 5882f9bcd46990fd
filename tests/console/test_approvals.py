"""The Approvals page."""

import json
from functools import partial

import pytest
from playwright.async_api import expect

from rolegate.client import Caller
from rolegate.console._console import operator_site
from rolegate.embedded import AsyncEngine
from tests.console import shop
from tests.console.gallery import MARKUP
from tests.console.support import Person, host, served
from tests.support.rpc import call

pytestmark = pytest.mark.anyio


@pytest.fixture
async def engine(tmp_path):
    async with AsyncEngine(**shop.settings(tmp_path)) as engine:
        yield engine


@pytest.fixture
def as_(engine):
    return partial(Person, host(engine))


async def ask(engine, caller="kim", amount=250, **arguments):
    return (await shop.refund(engine, caller, amount, **arguments)).refusal.approval_id


async def test_an_approver_who_is_no_admin_finds_the_page_and_decides_in_a_browser(engine, page):
    note = f"{MARKUP}\nPay \u202e005\u200b {'w' * 3000} \\n the end"
    key = await call(engine, "CreateApiKey", user="kim", workspace="acme", name="Night shift")
    first = await ask(engine, Caller(token=key.token), note=note, to=[{"שם": "5"}])
    second = await ask(engine, "lee", 300)
    async with served(engine) as origin:
        await page.context.add_cookies([{"name": "user", "value": "sam", "url": origin}])
        await page.goto(f"{origin}/admin")
        await page.get_by_role("link", name="acme").click()
        card = page.locator(".call", has_text=first)
        await expect(card).to_contain_text("The API key Night shift")
        shown = await card.locator(".arguments dd").all_inner_texts()
        values = [json.loads(text.replace("\n", "")) for text in shown]
        assert values == [250, note, [{"שם": "5"}]]
        marks = await card.locator("mark:not(.escape)").all_inner_texts()
        assert marks == [r"\u202e", r"\u200b"]
        await expect(card).to_contain_text("Each red code stands for")
        await expect(page.locator(".call", has_text=second)).not_to_contain_text("Each red code")
        cut_off = "all => all.filter(one => one.scrollWidth > one.clientWidth).length"
        assert await page.locator("html, pre").evaluate_all(cut_off) == 0

        await page.get_by_role("button", name=f"Approve {first}").click()
        await expect(page.get_by_role("status")).to_contain_text("Approved")
        await page.get_by_label(f"Reason to deny {second}").fill("Too much")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("status")).to_contain_text("Denied")
        await expect(page.locator("main")).to_contain_text("No call waits for you")
    assert (await shop.refund(engine, Caller(token=key.token), note=note, to=[{"שם": "5"}])).allowed
    assert "Too much" in (await shop.refund(engine, "lee", 300)).refusal.message


async def test_a_person_sees_their_own_calls_without_buttons_and_cannot_post_for_them(engine, as_):
    kims, sams = await ask(engine), await ask(engine, "sam")
    own = await as_("kim").open("approvals")
    assert (kims in own.text, sams in own.text, own.buttons) == (True, False, [])
    assert "waits for someone else with “Approve refunds”" in own.text
    assert kims not in (await as_("lee").open("approvals")).text
    assert (await as_("gus").open("approvals")).status == 403

    page = await as_("sam").open("approvals")
    assert page.buttons == [f"Approve {kims}", f"Deny {kims}"]
    assert (await page.press(f"Approve {kims}", id=sams)).status == 403
    assert (await page.press(f"Approve {kims}", csrf_token="")).status == 403
    assert (await shop.refund(engine, "sam")).refusal.approval_id == sams
    assert (await shop.refund(engine)).refusal.approval_id == kims


async def test_the_second_of_two_approvers_is_told_and_the_history_has_the_first(engine, as_):
    waiting = await ask(engine)
    sams, olgas = [await as_(user).open("approvals") for user in ("sam", "olga")]
    assert "Denied." in (await sams.press(f"Deny {waiting}", reason="p, a, b, c, read")).text
    late = await olgas.press(f"Approve {waiting}")
    assert (late.status, late.buttons) == (404, [])
    assert (await shop.refund(engine)).refusal.code == "approval_denied"

    other = await ask(engine, "lee")
    await (await as_("sam").open("approvals")).press(f"Approve {other}")
    history = (await as_("olga").open("history")).text
    assert all(word in history for word in ("Denied", "Approved", "sam", "p, a, b, c, read"))


async def test_the_operator_sees_every_call_and_decides_none(engine):
    looked_up = [("file", "/srv/a", "read")]
    asked = await engine.check(Caller("kim"), "acme", "tip", {}, resolved_objects=looked_up)
    waiting = asked.refusal.approval_id
    site, link = operator_site(engine, "http://127.0.0.1:8000", "sam", delegated=False)
    page = await (await (await Person(site, None).get(link)).follow("acme")).follow("Approvals")
    assert (waiting in page.text, "--as USER" in page.text, page.buttons) == (True, True, [])
    assert "no arguments" in page.text and "looked up: file /srv/a read" in page.text
