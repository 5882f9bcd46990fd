"""Why?: which values a verdict rests on, the way back to Activity, and making a remedy."""

from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest

from rolegate.client import Caller
from rolegate.embedded import AsyncEngine
from rolegate.v1.admin_pb2 import ListPeopleRequest
from rolegate.v1.profile_pb2 import RecordSignInRequest
from tests.console.browsing import follow, link, press
from tests.console.gallery import company_policy
from tests.console.support import ORIGIN, Person, host, path
from tests.support import tenants
from tests.support.policies import append
from tests.support.rpc import call
from tests.support.services import apply

pytestmark = pytest.mark.anyio

REVIEW = "Review this change"
HELP = {"tool": "tool:send", "arg.from": "help@acme.example"}
ZOE = ListPeopleRequest(workspace="acme", users=["zoe"])
END = datetime(2800, 1, 1, tzinfo=UTC)


def added(rpc):
    return [
        line for one in call(rpc, "ListHistory", workspace="acme").entries for line in one.added
    ]


def href(page, label):
    return next(one["href"] for one in page.links if one["label"] == label)


async def test_a_new_tool_gets_nothing_of_the_old_one(page, site):
    refusal = {"code": "address_not_granted", "kind": "address", "object": "ceo@acme.example"}
    await page.goto(site + path("why", user="vera", tool="tool:pay", **refusal))
    assert await page.get_by_label("What the tool looks up").input_value() == "ceo@acme.example"
    await page.get_by_role("combobox", name="Tool").select_option("tool:open")
    assert not await page.get_by_label("What the tool looks up").is_visible()
    await press(page, "Explain")
    shown = await page.locator("main").inner_text()
    assert "Allowed so far" in shown and "In Activity" not in shown
    assert "ceo@" not in await page.locator("main").inner_html()


async def test_why_takes_arguments_groups_and_ticks_for_one_tool_at_a_time(tmp_path):
    async with AsyncEngine(company_policy(tmp_path / "policies")) as engine:
        olga = Person(host(engine), "olga")
        page = await (await olga.open("why")).press("Explain", user="kim", tool="tool:send")
        assert "Allowed so far" in page.text
        typed = {"arg.from": "help@acme.example", "arg.to": "a@acme.example\r\nb@acme.example"}
        page = await page.press("Explain", typed | {"arg.files?[].path": "/projects/a"})
        assert "Allowed kim may use send" in page.text
        other = await page.press("Explain", {"arg.bcc?": "b@other.example"})
        assert "b@other.example" in other.text and "only the operator can do this" in other.text
        assert "Refused (not_a_member)" in (await page.press("Explain", user="zoe")).text
        assert "Allowed zoe" in (await page.press("Explain", user="zoe", groups="x\nops")).text

        page = await olga.open("why", user="kim", tool="tool:read", **{"arg.path": "/projects/a"})
        page = await page.press("Explain", tool="tool:erase", confirmed="yes")
        assert page.typed("Explain")["arg.path"] == [""]  # though both tools have a `path`
        assert "confirmed" not in page.typed("Explain") and "has not confirmed" in page.text
        page = await page.press("Explain", {"arg.path": "/projects/a"}, confirmed="yes")
        assert "Allowed kim" in page.text

        page = await page.press("Explain", tool="resource:file:///{+path}")
        page = await page.press("Explain", uri="file:///projects/a")
        assert "Allowed kim may use file:///projects/a" in page.text
        assert (await page.press("Explain", user="*")).status == 400


async def test_a_refusal_takes_one_review_and_one_save_and_leads_back(page, site, rpc):
    rpc.check(Caller("mina"), "acme", "send", {"from": "help@acme.example"})
    activity = site + path("activity", user="mina", period="week")
    await page.goto(activity)
    async with page.expect_navigation():
        await page.get_by_role("link", name="Why was send refused").last.click()
    await press(page, "Explain")
    await follow(page, REVIEW)
    assert "mina may read and write help@acme.example" in await page.locator("main").inner_text()
    assert added(rpc) == []
    await press(page, "Save")
    assert "Allowed mina may use send" in await page.locator("#verdict").inner_text()
    assert added(rpc) == ["p, mina, acme, help@acme.example, write"]
    assert await link(page, "Back to Activity").get_attribute("href") == activity

    rpc.check(Caller("mina"), "acme", "open", {"path": "/docs/a"})
    await follow(page, "Back to Activity")
    async with page.expect_navigation():
        await page.get_by_role("link", name="Grant /docs/a").last.click()
    await press(page, "Save")
    assert "Allowed mina may use open" in await page.locator("#verdict").inner_text()
    assert added(rpc)[0] == "p, mina, acme, file, /docs/a, read"


@pytest.mark.parametrize(
    "back", ["//evil.example/?a=b", "workspace=globex&user=x", "user=x#y&\r\n=../..", "?=&&%ff=1"]
)
async def test_the_way_back_is_always_to_this_workspaces_activity(as_, back):
    url = urlsplit(href(await as_("olga").open("why", back=back), "Back to Activity"))
    assert (f"https://{url.netloc}", url.path, url.fragment) == (ORIGIN, "/admin/activity", "")
    assert [value for name, value in parse_qsl(url.query) if name == "workspace"] == ["acme"]
    assert "Back to Activity" not in (await as_("mina").open("why", back=back)).text


async def test_a_role_and_a_grant_are_saved_together_and_extend_no_end(as_, rpc):
    timed = [{"role": "Viewer", "expire_time": END}]
    call(rpc, "SetMember", workspace="acme", user="vera", timed_roles=timed)
    why = await as_("adam").open("why", user="vera", **HELP)
    saved = await (await why.follow(REVIEW)).press("Save")
    assert "Allowed vera" in saved.text
    newest = call(rpc, "ListHistory", workspace="acme").entries[0]
    assert (list(newest.removed), set(newest.added)) == (
        [],
        {
            "g2, vera, role:Member, acme, 2800-01-01T00:00:00Z",
            "p, vera, acme, help@acme.example, write",
        },
    )


async def test_many_values_are_granted_at_once(as_, rpc):
    paths = {"arg.path": "\n".join(f"/docs/{number}" for number in range(12))}
    review = await as_("adam").open("allow", user="mina", tool="open", **paths)
    assert "Allowed mina" in (await review.press("Save")).text
    assert len(added(rpc)) == 12


async def test_an_admin_whose_role_ends_gives_a_role_until_then(as_, rpc):
    why = await as_("tia").open("why", user="vera", tool="permission:send")
    assert "Allowed vera" in (await (await why.follow(REVIEW)).press("Save")).text
    assert added(rpc) == ["g2, vera, role:Member, acme, 2900-01-01T00:00:00Z"]


async def test_a_permission_is_added_to_what_a_role_has(as_, rpc):
    olga = as_("olga")
    for permission in ("bill", "audit"):
        why = await olga.open("why", user="vera", tool=f"permission:{permission}")
        links = [one["href"] for one in why.links if "role%3AViewer" in one["href"]]
        assert "Allowed vera" in (await (await olga.get(links[0])).press("Save")).text
    assert rpc.can(Caller("vera"), "acme", "bill")

    why = await olga.open("why", user="bill", **HELP)
    assert "two reviews: first the role, and then the grant" in why.text
    second = next(one["href"] for one in why.links if "role%3ABilling" in one["href"])
    why = await (await olga.get(second)).press("Save")
    assert "Allowed bill" in (await (await why.follow(REVIEW)).press("Save")).text


@pytest.mark.parametrize(
    ("admin", "asked", "says"),
    [
        ("mina", {"user": "vera", **HELP}, "Your role does not let you change members."),
        ("adam", {"user": "vera", "tool": "pay"}, "The role Billing goes beyond your own access"),
        (
            "adam",
            {"user": "mina", "tool": "send", "arg.from": "sales@acme.example"},
            "The address sales@acme.example is not granted to you for writing",
        ),
        ("olga", {"user": "zoe", **HELP}, "invite them first.Invite them"),
    ],
)
async def test_a_remedy_that_the_admin_cannot_make_says_so(as_, admin, asked, says):
    why = await as_(admin).open("why", **asked)
    assert says in why.text and REVIEW not in why.text, why.text
    assert (await as_(admin).open("allow", **asked)).text == why.text


async def test_a_role_neither_renews_a_membership_nor_outlasts_a_sign_in(tmp_path):
    append(tenants.write(tmp_path) / "roles.csv", "g2, ed, role:Viewer, acme, 2020-01-01\n")
    database = apply(f"sqlite:///{tmp_path}/rolegate.db", tmp_path)
    async with AsyncEngine(database=database, rules="database") as engine:
        olga = Person(host(engine, unsafe_add_anyone=True), "olga")
        why = await olga.open("why", user="ed", tool="pay")
        assert "Choose an end on their page" in why.link_labels() and REVIEW not in why.text

        signed_in = RecordSignInRequest(workspace="acme", user="zoe", groups=["admins"])
        signed_in.expire_time.FromDatetime(datetime.now(UTC) + timedelta(days=1))
        end = (await engine.call(engine.accounts.RecordSignIn, signed_in)).expire_time
        review = await (await olga.open("why", user="zoe", tool="pay")).follow(REVIEW)
        assert "stays if they leave their groups" in review.text
        assert "Allowed zoe" in (await review.press("Save")).text
        [zoe] = (await engine.call(engine.admin.ListPeople, ZOE)).people
        assert (list(zoe.roles), zoe.timed_roles[0].expire_time) == ([], end)


async def test_a_link_saves_nothing_and_gives_only_what_the_call_still_lacks(as_, rpc):
    olga, asked = as_("olga"), {"user": "mina", "tool": "open", "arg.path": "/a"}
    review = await olga.open("allow", **asked)  # as Activity links to it
    url, fields = str(review.response.url), review.typed("Save")
    forged = await olga.http.get(url, params=dict(parse_qsl(urlsplit(url).query)) | fields)
    assert "Nothing is saved yet" in forged.text
    wider = await olga.open("allow", **asked, give="p, mina, acme, file, *, write")
    assert "no longer applies" in wider.text
    assert "Refused mina" in (await review.press("Go back")).text
    assert added(rpc) == []

    grant = {"workspace": "acme", "user": "mina", "kind": "file", "object": "/a"}
    call(rpc, "GrantObject", **grant, access="ACCESS_WRITE")
    assert "The call is allowed now." in (await review.press("Save")).text
    call(rpc, "RemoveMember", workspace="acme", user="mina")
    assert "no longer applies" in (await review.press("Save")).text
    assert added(rpc) == ["p, mina, acme, file, /a, write"]
