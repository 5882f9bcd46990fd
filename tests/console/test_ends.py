"""When access ends: choosing that, keeping it, and what an admin whose own role ends is told."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect

from tests.console.browsing import press, sign_in, unfold
from tests.console.support import path
from tests.support.rpc import call

pytestmark = pytest.mark.anyio

FAR = datetime(2900, 1, 1, tzinfo=UTC)


def ends(rpc, user):
    [member] = call(rpc, "ListMembers", workspace="acme", user=user).members
    timed = {one.role: one.expire_time.ToDatetime(UTC) for one in member.timed_roles}
    return dict.fromkeys(member.roles) | timed


def give(rpc, user, role, end):
    timed = [{"role": role, "expire_time": end}]
    call(rpc, "SetMember", workspace="acme", user=user, timed_roles=timed)


async def open_roles(page, site, user):
    await page.goto(site + path("member", user=user))
    await page.get_by_text("Change roles").click()


def role(page, name):
    return page.get_by_role("checkbox", name=name)


def end_of(page, name):
    return page.get_by_role("group", name=f"When {name} ends")


async def test_a_length_is_saved_as_the_end_that_the_review_showed(page, site, rpc):
    await open_roles(page, site, "vera")
    await role(page, "Member").check()
    await end_of(page, "Member").get_by_label("Ends").select_option(label="In 8 hours")
    await expect(end_of(page, "Member").get_by_label("Date", exact=True)).to_be_hidden()
    before = datetime.now(UTC).replace(second=0, microsecond=0)
    await press(page, "Review roles")
    shown = datetime.fromisoformat(await page.locator(".effect time").get_attribute("datetime"))
    assert before <= shown - timedelta(hours=8) <= datetime.now(UTC)
    await press(page, "Save")
    assert ends(rpc, "vera") == {"Viewer": None, "Member": shown}


async def test_a_length_counts_from_the_review_however_late_the_save(as_, rpc):
    form, then = await as_("olga").open("member", user="vera"), datetime.now(UTC) - timedelta(1)
    review = await form.press("Review roles", {"end.Viewer": "7d", "reviewed_at": then.isoformat()})
    assert "Saved" in (await review.press("Save")).text
    assert ends(rpc, "vera")["Viewer"] == then.replace(second=0, microsecond=0) + timedelta(7)


async def test_a_half_typed_date_neither_blocks_a_form_nor_means_never(page, site, rpc):
    async def half_type():
        await role(page, "Billing").check()
        await end_of(page, "Billing").get_by_label("Ends").select_option("date")
        await end_of(page, "Billing").get_by_label("Date", exact=True).press_sequentially("01")

    await open_roles(page, site, "vera")
    await half_type()
    await press(page, "Review roles")
    await expect(page.get_by_role("alert")).to_contain_text("missing or incomplete")

    await half_type()
    await role(page, "Billing").uncheck()  # which hides the date
    await role(page, "Member").check()
    await press(page, "Review roles")
    await press(page, "Save")
    assert ends(rpc, "vera") == {"Viewer": None, "Member": None}


async def test_moving_someone_to_another_role_keeps_their_end(page, site, rpc):
    give(rpc, "vera", "Viewer", FAR)
    await open_roles(page, site, "vera")
    await role(page, "Viewer").uncheck()
    await role(page, "Member").check()
    await press(page, "Review roles")
    await press(page, "Save")
    assert ends(rpc, "vera") == {"Member": FAR}


async def test_moving_several_people_keeps_the_end_of_each(as_, rpc):
    give(rpc, "vera", "Viewer", FAR)
    form = await as_("olga").get(path("selected", user="vera") + "&user=bill")
    await (await form.press("Review roles", role="Member")).press("Save")
    assert [ends(rpc, user) for user in ("vera", "bill")] == [{"Member": FAR}, {"Member": None}]


async def test_a_persons_page_has_the_ends_and_addresses_of_their_groups(page, site, rpc):
    give(rpc, "group:desk", "Member", FAR)
    call(rpc, "GrantAddress", workspace="acme", user="group:desk", address="a@x.example", access=2)
    call(rpc, "AddGroupMember", workspace="acme", user="kim", group="desk", permanent=True)
    sooner = datetime(2800, 1, 1, tzinfo=UTC)
    call(rpc, "AddGroupMember", workspace="acme", user="lee", group="desk", expire_time=sooner)
    for user, year in (("lee", 2800), ("kim", 2900)):
        await page.goto(site + path("member", user=user))
        await expect(page.get_by_role("region", name="Roles")).to_contain_text(
            f"Member through the group desk until 1 Jan {year}"
        )
        await expect(page.get_by_role("region", name="Addresses")).to_contain_text(
            "a@x.example read and write through the group desk"
        )

    # A role of their own must not outlast the group's by accident.
    await page.get_by_text("Change roles").click()
    await role(page, "Billing").check()
    await press(page, "Review roles")
    await press(page, "Save")
    assert ends(rpc, "kim") == {"Billing": FAR}


async def test_an_admin_whose_role_ends_is_told_what_is_true_for_them(page, site, rpc):
    end = (datetime.now(UTC) + timedelta(days=3)).replace(microsecond=0)
    give(rpc, "adam", "Admin", end)
    await sign_in(page, site, "adam")
    main = page.locator("main")
    await page.goto(site + path("new-role"))
    await expect(main).to_contain_text("your own access does on")

    # They hold addresses, but cannot grant them. They can still demote someone for good.
    await page.goto(site + path("member", user="mina"))
    await unfold(page)
    await expect(main).to_contain_text("A grant does not end, but your own access does on")
    await role(page, "Member").uncheck()
    await role(page, "Viewer").check()
    await press(page, "Review roles")
    await expect(page.get_by_role("alert")).to_have_text("Choose when Viewer ends.")
    await end_of(page, "Viewer").get_by_label("Ends").select_option("keep")
    await press(page, "Review roles")
    await press(page, "Save")
    assert ends(rpc, "mina") == {"Viewer": None}

    await page.goto(site + path("new-member"))
    await page.get_by_label("User ids").fill("zoe")
    await role(page, "Member").check()
    await expect(end_of(page, "Member").locator("option")).to_have_text(
        ["When mine does", "In an hour", "In 8 hours", "In a day", "On a date…"]
    )
    await press(page, "Review")
    await press(page, "Save")
    assert ends(rpc, "zoe") == {"Member": end}


async def test_someone_whose_roles_end_at_different_times_gets_no_default(as_, rpc):
    form = await as_("olga").open("member", user="tia")
    more = {"role": ["Viewer", "Admin", "Owner"]}
    assert "Choose when Owner ends" in (await form.press("Review roles", more)).text
    assert (
        "This has no end" in (await form.press("Review roles", more | {"end.Owner": "keep"})).text
    )


async def test_adding_a_list_leaves_the_end_of_someone_who_is_in_through_a_group(as_, rpc):
    call(rpc, "AddGroupMember", workspace="acme", user="kim", group="admins", expire_time=FAR)
    form = await as_("olga").open("new-member")
    page = await form.press("Review", name="kim", other="admins")
    assert (page.status, "kim has a role here already" in page.text) == (409, True)


async def test_a_newcomers_place_in_a_group_ends_with_their_role(olga, rpc):
    form = await olga.open("new-member")
    typed = {"name": "zoe", "role": "Viewer", "end.Viewer": "8h", "other": "admins"}
    await (await form.press("Review", typed)).press("Save")
    [zoe] = call(rpc, "ListMembers", workspace="acme", user="zoe").members
    assert zoe.groups[0].expire_time == zoe.timed_roles[0].expire_time


async def test_no_end_is_preselected_for_several_if_it_could_outlast_one(olga, rpc, request):
    request.addfinalizer(lambda: call(rpc, "RemoveMember", workspace="acme", user="sid"))
    rpc.record_sign_in("sid", "acme", ["admins"], until=datetime.now(UTC) + timedelta(1))
    for user in ("tia", "sid"):
        form = await olga.get(path("selected", user="vera") + f"&user={user}")
        assert "Choose when Owner ends" in (await form.press("Review roles", role="Owner")).text
        assert ("keep" in form.offered["end.Owner"]) == (user == "tia")
    assert "Choose when it ends" in (await form.press("Review group", other="admins")).text
