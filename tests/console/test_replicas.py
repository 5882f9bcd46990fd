"""Two service processes on one PostgreSQL, each with its own console, behind one origin."""

import asyncio
from contextlib import AsyncExitStack
from itertools import cycle

import pytest
from playwright.async_api import expect
from starlette.requests import Request

from rolegate.client import Caller
from tests.console.browsing import follow, press, sign_in, unfold
from tests.console.support import host, path
from tests.mcp.oauth.support import ACCOUNT_TOKEN, button
from tests.mcp.support import listening, until
from tests.support import tenants
from tests.support.processes import Server
from tests.support.rpc import call, verdict
from tests.support.services import apply

pytestmark = pytest.mark.anyio

NEW_KEY = "/admin/account/keys?workspace=acme"


class Balancer:
    """Deals requests to the consoles in turn. `served` has the console's number for each.

    While `held` is a list, each request adds an event to it, and waits until that is set.
    """

    def __init__(self):
        self.consoles, self.turns, self.served = [], cycle([0, 1]), []
        self.held, self.answered = None, 0

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        # As a proxy does, it reads the request first, so one that the browser drops still arrives.
        body = await Request(scope, receive).body()
        self.served.append(number := next(self.turns))
        if self.held is not None:
            self.held.append(released := asyncio.Event())
            await released.wait()

        async def replay():
            return {"type": "http.request", "body": body}

        await self.consoles[number](scope, replay, send)
        self.answered += 1


@pytest.fixture(scope="module")
def replicas(postgres, tmp_path_factory):
    """Tests share them, so each has roles and people of its own."""
    home = tmp_path_factory.mktemp("replicas")
    url = apply(postgres.new_database(), tenants.write(home / "policies"))
    flags, token = ("--database", url, "--rules", "database"), ACCOUNT_TOKEN
    one, other = (Server(home / name, *flags, ROLEGATE_ACCOUNT_TOKEN=token) for name in "ab")
    with one, other:
        yield one, other


@pytest.fixture
def rpcs(replicas):
    return [replica.client() for replica in replicas]


@pytest.fixture
async def balancer(replicas, page):
    """olga is signed in at its `origin`."""
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(listening(balancer := Balancer()))
        balancer.origin = url.removesuffix("/mcp")
        for replica in replicas:
            client = await stack.enter_async_context(replica.async_client(ACCOUNT_TOKEN))
            balancer.consoles.append(host(client, balancer.origin))
        await sign_in(page, balancer.origin, "olga")
        await skip_the_pause(page)
        yield balancer


async def skip_the_pause(page):
    await page.add_init_script(
        "addEventListener('DOMContentLoaded', () => document.body.style.animation = 'none')"
    )


def new_role(rpcs, name, holder):
    call(rpcs[0], "CreateRole", workspace="acme", name=name, permissions=["read"])
    call(rpcs[0], "SetMember", workspace="acme", user=holder, roles=[name])


def verdicts(rpcs, caller, tool="pay", **arguments):
    """What each replica answers, with no wait for it to catch up."""
    return [verdict(rpc, caller, tool=tool, arguments=arguments) for rpc in rpcs]


async def open_role(page, balancer, name):
    await page.goto(balancer.origin + path("role", name=name))
    await unfold(page)


async def review_with(page, permission):
    await page.locator(f"[name=permission][value={permission}]").check()
    async with page.expect_navigation():
        await page.get_by_role("button", name="Review", exact=True).click()


async def double_click(page, balancer, name, order):
    """Each click reaches another replica. `order` says which is served first, or "together"."""
    await button(page, name).scroll_into_view_if_needed()
    box, held = await button(page, name).bounding_box(), []
    balancer.held = held
    for clicks in (1, 2):
        await page.mouse.click(box["x"] + 20, box["y"] + 20)
        await until(lambda clicks=clicks: len(held) == clicks)
    assert sorted(balancer.served[-2:]) == [0, 1]
    balancer.held, before = None, balancer.answered
    for released in reversed(held) if order == "second first" else held:
        released.set()
        if order != "together":
            await until(lambda: balancer.answered > before)
    await until(lambda: balancer.answered == len(balancer.served))


async def test_form_review_and_save_change_replica_and_count_at_once_on_both(page, balancer, rpcs):
    new_role(rpcs, "Clerk", "cleo")
    assert verdicts(rpcs, "cleo") == ["missing_permission"] * 2
    await open_role(page, balancer, "Clerk")
    await review_with(page, "bill")
    await expect(page.get_by_role("list", name="Gains")).to_have_text("pay")
    await press(page, "Save")
    assert verdicts(rpcs, "cleo") == ["allowed"] * 2
    assert balancer.served == [0, 1, 0, 1]  # the form, the review, the save, and the page after it
    await expect(page.get_by_role("status")).to_contain_text("Saved.")

    await page.get_by_text("Grant a file").click()
    await page.locator("[name=object]").fill("/books/**")
    await press(page, "Review grant")
    assert verdicts(rpcs, "cleo", "open", path="/books/a") == ["object_not_granted"] * 2
    await press(page, "Save")
    assert verdicts(rpcs, "cleo", "open", path="/books/a") == ["allowed"] * 2
    await press(page, "Remove /books/**")
    await press(page, "Yes, remove")
    assert verdicts(rpcs, "cleo", "open", path="/books/a") == ["object_not_granted"] * 2


@pytest.mark.parametrize("order", ["first first", "second first", "together"])
async def test_a_double_click_on_both_saves_once_and_shows_a_secret_that_works(
    page, balancer, rpcs, order
):
    name = order.replace(" ", "-")
    new_role(rpcs, name, user := f"holder-{name}")
    await open_role(page, balancer, name)
    await review_with(page, "bill")
    before = len(call(rpcs[1], "ListHistory", workspace="acme").entries)
    await double_click(page, balancer, "Save", order)
    await expect(page.get_by_role("status")).to_contain_text("Saved.")
    assert len(call(rpcs[1], "ListHistory", workspace="acme").entries) == before + 1

    await sign_in(page, balancer.origin, user)
    await page.goto(balancer.origin + NEW_KEY)
    await page.get_by_label("Name").first.fill("Cron")
    await page.get_by_label("Everything my role allows").check()
    await double_click(page, balancer, "Make the key", order)
    key = Caller(token=await page.get_by_label("Secret").input_value())
    assert verdicts(rpcs, key) == ["allowed"] * 2
    assert len(call(rpcs[1], "ListApiKeys", user=user).keys) == 1


async def test_an_edit_on_one_replica_stops_a_save_that_it_overtook_on_the_other(
    page, balancer, rpcs
):
    new_role(rpcs, "Porter", "pia")
    rival = await page.context.new_page()
    for tab, permission in ((page, "bill"), (rival, "audit")):
        await open_role(tab, balancer, "Porter")
        await review_with(tab, permission)
    await press(rival, "Save")
    balancer.turns = cycle([1, 0])
    await press(page, "Save")
    assert balancer.served[4::2] == [0, 1]  # the two saves
    await expect(page.get_by_role("alert")).to_contain_text("nothing was saved")
    await expect(page.locator("dl")).to_contain_text("Audit")
    assert verdicts(rpcs, "pia") == ["missing_permission"] * 2


async def test_a_key_is_made_on_one_replica_and_revoked_on_the_other(page, balancer, rpcs):
    await page.goto(balancer.origin + NEW_KEY)
    await page.get_by_label("Name").first.fill("Sync")
    await page.get_by_label("Everything my role allows").check()
    await press(page, "Make the key")
    made_on, key = (
        balancer.served[-1],
        Caller(token=await page.get_by_label("Secret").input_value()),
    )
    assert verdicts(rpcs, key) == ["allowed"] * 2

    await page.goto(balancer.origin + path("keys"))
    await follow(page, "Revoke Sync of olga")
    await press(page, "Yes, revoke it")
    assert verdicts(rpcs, key) == ["invalid_token"] * 2
    assert balancer.served[-2] != made_on


async def test_a_save_that_meets_a_stopped_replica_can_be_sent_again(
    page, balancer, replicas, rpcs
):
    new_role(rpcs, "Scribe", "sam")
    await open_role(page, balancer, "Scribe")
    await review_with(page, "bill")
    assert verdicts(rpcs, "sam") == ["missing_permission"] * 2
    replicas[0].kill()
    try:
        async with page.expect_navigation() as navigation:
            await button(page, "Save").click()
        assert (await navigation.value).status == 503
        assert verdicts(rpcs[1:], "sam") == ["missing_permission"]

        balancer.turns = cycle([1])  # as its health check would
        await page.reload()
        await expect(page.get_by_role("status")).to_contain_text("Saved.")
        assert verdicts(rpcs[1:], "sam") == ["allowed"]
    finally:
        replicas[0].start()
    assert verdicts([replicas[0].client()], "sam") == ["allowed"]
