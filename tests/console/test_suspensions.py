"""Suspending and resuming in the console. The rules are in files, which the pages cannot change."""

import pytest
from playwright.async_api import expect

from rolegate.client import Caller
from rolegate.console._console import operator_site
from rolegate.embedded import AsyncEngine
from rolegate.model.people import Suspension
from tests.console.support import Person, host, path
from tests.mcp.oauth.support import button
from tests.mcp.support import listening
from tests.support import tenants
from tests.support.directory import write_facts
from tests.support.rpc import call
from tests.support.templates import migrated

pytestmark = pytest.mark.anyio


@pytest.fixture
def url(tmp_path):
    return migrated(f"sqlite:///{tmp_path}/rolegate.db")


@pytest.fixture
async def engine(tmp_path, url):
    folder = tenants.write(tmp_path / "policy")
    async with AsyncEngine(folder, database=url, decision_log="database", timeout=60) as engine:
        yield engine


@pytest.fixture
def as_(engine):
    return lambda user: Person(host(engine), user)


@pytest.fixture
async def site():
    """Serves its `app` on its `origin`."""

    async def site(scope, receive, send):
        if scope["type"] == "http":
            await site.app(scope, receive, send)

    async with listening(site) as url:
        site.origin = url.removesuffix("/mcp")
        yield site


async def is_suspended(engine, user, workspace="acme"):
    return (await engine.check(Caller(user), workspace, "pay")).refusal.code == "suspended"


def resumable(page):
    return [label for label in page.link_labels() if label.startswith("Resume")]


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


async def test_an_admin_suspends_and_resumes_in_a_browser(engine, site, page):
    site.app, main = host(engine, site.origin), page.locator("main")
    await page.context.add_cookies([{"name": "user", "value": "adam", "url": site.origin}])
    await page.goto(site.origin + path("member", user="mina"))
    await link(page, "Suspend").click()
    await page.get_by_label("Reason").fill("On <b>leave</b>")
    assert not await is_suspended(engine, "mina")
    await button(page, "Yes, suspend").click()
    await expect(main).to_contain_text("Suspended by an admin since")
    await expect(main).to_contain_text("Reason: On <b>leave</b>")
    await expect(link(page, "Suspend")).to_have_count(0)
    assert await is_suspended(engine, "mina")

    await link(page.get_by_label("Sections"), "Activity").click()
    await expect(page.get_by_role("row").filter(has_text="Access is suspended")).to_have_count(1)
    await link(page, "Members").click()
    await link(page, "Suspended").click()
    await page.get_by_label("User id to suspend").fill(" zoe ")
    await button(page, "Suspend").click()
    await expect(main).to_contain_text("Nobody here has this id")
    await button(page, "Yes, suspend").click()
    await expect(page.get_by_role("status")).to_contain_text("Nobody with this id is known")

    await page.goto(site.origin + path("suspensions"))
    await expect(page.get_by_role("rowheader")).to_have_text(["mina", "zoe"])
    await link(page, "mina").click()
    await page.get_by_role("link", name="Resume").click()
    await button(page, "Yes, resume").click()
    await expect(page.get_by_role("status")).to_contain_text("Resumed")
    assert not await is_suspended(engine, "mina")
    await page.goto(site.origin + path("history", user="mina"))
    await expect(page.locator(".lines li")).to_have_text(
        [
            "Lifted mina was suspended by an admin: On <b>leave</b>",
            "Suspended mina is suspended by an admin: On <b>leave</b>",
        ]
    )


async def test_an_operator_suspends_everywhere_and_a_whole_workspace(engine, site, page, url):
    site.app, entrance = operator_site(engine, site.origin, "root", delegated=False)
    write_facts(url, [Suspension("acme", "mina", "scim")])
    status = page.get_by_role("status")
    await page.goto(entrance)
    start = page.url
    await page.goto(f"{start}/member?workspace=acme&user=mina")
    await link(page, "Suspend").click()
    await page.get_by_label("In every team").check()
    await button(page, "Yes, suspend").click()
    await page.get_by_role("link", name="suspension by the identity provider").click()
    await expect(page.locator(".lead")).to_contain_text("suspended everywhere by the operator")
    await button(page, "Yes, resume").click()
    await expect(status).to_contain_text("another still keeps them out")
    assert await is_suspended(engine, "mina", "globex")

    await link(page, "Members").click()
    await link(page, "Suspended").click()
    await link(page, "Suspended everywhere").click()
    await page.get_by_role("link", name="Resume mina").click()
    await button(page, "Yes, resume").click()
    await expect(status).to_contain_text("Resumed")
    assert not await is_suspended(engine, "mina")

    await page.goto(f"{start}/suspensions?workspace=acme")
    await link(page, "Suspend the whole team").click()
    await page.get_by_label("Reason").fill("unpaid")
    await button(page, "Yes, suspend").click()
    await expect(page.get_by_role("row").filter(has_text="Everyone")).to_contain_text("unpaid")
    assert await is_suspended(engine, "vera") and not await is_suspended(engine, "mina", "globex")
    await page.goto(start)
    await page.get_by_role("link", name="acme 6 members, suspended").click()
    await link(page, "Resume this team").click()
    await button(page, "Yes, resume").click()
    await expect(status).to_contain_text("Resumed")
    assert not await is_suspended(engine, "vera")


async def test_only_what_the_viewer_can_do_is_offered(engine, as_, url):
    facts = [("vera", "scim"), ("mina", "admin"), ("bill", "admin"), ("erased:00ff", "scim")]
    write_facts(url, [Suspension("acme", *fact) for fact in facts])
    await engine.suspend_person("mina", "acme", reason="under review")
    await engine.suspend_person("zoe", "globex")

    listed = await as_("adam").open("suspensions")
    assert resumable(listed) == ["Resume mina, suspended by an admin"]
    assert "Someone who was erased" in listed.text and "zoe" not in listed.text
    assert "bill" not in (await as_("adam").open("suspensions", search="ER")).text
    mina = await as_("adam").open("member", user="mina")
    assert len(resumable(mina)) == 1 and "Only the operator can lift this" in mina.text
    assert "under review" not in listed.text + mina.text
    for viewer, user in (("adam", "bill"), ("adam", "olga"), ("adam", "group:admins")):
        page = await as_(viewer).open("member", user=user)
        assert not resumable(page) and "Suspend" not in page.link_labels()
    assert resumable(await as_("olga").open("member", user="bill"))

    await engine.resume_person("mina", "acme")
    await (await mina.follow("Resume")).press("Yes, resume")
    assert "lifted already" in (await mina.follow("Resume")).text
    as_a_member = await as_("mina").open("suspensions")
    assert "vera" in as_a_member.text and not resumable(as_a_member) + as_a_member.buttons
    assert (await as_("mina").open("suspend", user="vera")).status == 403


async def test_a_member_sees_who_is_suspended_but_not_why(engine, as_):
    await engine.on_behalf_of(Caller("olga"), "acme").suspend("vera", reason="on leave")
    for page, query in (
        ("suspensions", {}),
        ("member", {"user": "vera"}),
        ("reach", {"user": "vera"}),
    ):
        member, admin = [(await as_(user).open(page, **query)).text for user in ("mina", "adam")]
        assert ("by an admin" in member, "on leave" in member) == (True, False)
        assert "on leave" in admin


async def test_a_refused_or_malformed_form_changes_nothing(engine, as_):
    olga, adam = as_("olga"), as_("adam")
    for admin, user, fields, status, words in (
        (olga, "olga", {}, 403, "Owner"),
        (adam, "bill", {}, 403, "change bill"),
        (olga, "mina", {"scope": "everywhere"}, 403, "every team"),
        (olga, "mina", {"reason": "x" * 256}, 400, "255"),
        (olga, "group:admins", {}, 400, "only people are suspended"),
        (olga, "a*b", {}, 400, "holds a"),
    ):
        form = await admin.open("suspend", user=user)
        page = await form.press("Yes, suspend", {"reason": "typed"} | fields)
        assert (page.status, words in page.text) == (status, True), page.text
        assert page.typed("Yes, suspend")["reason"] == [fields.get("reason", "typed")]
    assert "Yes, suspend" not in (await olga.open("suspend", scope="workspace")).buttons
    for query in ({"scope": "workspace"}, {"user": "mina", "source": "x"}):
        assert (await olga.open("resume", **query)).status == 400
    assert not (await call(engine, "ListSuspensions")).suspensions

    await engine.suspend_person("mina", "acme")
    question = await olga.open("resume", user="mina", source=1)
    assert (await question.press("Yes, resume")).status == 403
    assert await is_suspended(engine, "mina")


async def test_an_admin_who_suspends_themselves_is_warned_first(engine, as_):
    question = await as_("adam").open("suspend", user="adam")
    assert "You will be locked out" in question.text
    done = await question.press("Yes, suspend")
    assert "You are suspended" in done.text and await is_suspended(engine, "adam")
