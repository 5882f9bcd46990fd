"""The console says so when a change cannot be undone, or would not do what it seems to."""

import pytest
from playwright.async_api import expect

from tests.console.browsing import press, sign_in
from tests.console.support import path
from tests.support.rpc import call

pytestmark = pytest.mark.anyio

GRANT = {"action": "grant", "kind": "address", "object": "a@acme.example", "access": "read"}


def granted(rpc, user):
    return call(rpc, "ListAddresses", workspace="acme", user=user).addresses


async def test_the_review_warns_before_the_last_grant_of_a_domain_goes(page, site, rpc):
    await page.goto(site + path("member", user="olga"))
    await press(page, "Remove *@acme.example")
    await expect(page.get_by_role("alert")).to_contain_text("Nobody here could give this back")
    await expect(page.get_by_role("alert")).to_contain_text("*@acme.example, to read and write")

    # The warning is about to be wrong, since another admin gets the domain.
    call(rpc, "GrantAddress", workspace="acme", user="adam", address="*@acme.example", access=2)
    await press(page, "Yes, remove")
    await expect(page.locator("main")).to_contain_text("Look again")
    await expect(page.locator("main")).not_to_contain_text("give this back")


async def test_whoever_leaves_is_warned_of_what_goes_with_them(as_, rpc):
    assert "give this back" not in (await as_("adam").open("leave")).text
    call(rpc, "GrantAddress", workspace="acme", user="adam", address="*@b.example", access=1)
    assert "*@b.example, to read" in (await as_("adam").open("leave")).text
    assert "Yes, leave" in (await as_("vera").open("leave")).buttons


@pytest.mark.parametrize("reviewed", [False, True])
async def test_nothing_is_granted_to_someone_who_was_just_removed(page, site, rpc, reviewed):
    await page.goto(site + path("member", user="vera"))
    await page.get_by_text("Grant an address").click()
    await page.get_by_role("combobox", name="Address").fill("a@acme.example")
    if reviewed:
        await press(page, "Review grant")
    call(rpc, "RemoveMember", workspace="acme", user="vera")
    await press(page, "Save" if reviewed else "Review grant")
    await expect(page.get_by_role("alert")).to_contain_text("vera is not a member any more")
    assert not granted(rpc, "vera")


async def test_no_form_brings_back_a_person_or_a_group_that_was_removed(as_, rpc):
    olga = as_("olga")
    vera, admins = [await olga.open("member", user=user) for user in ("vera", "group:admins")]
    both = await olga.get(path("selected", user="vera") + "&user=mina")
    call(rpc, "SetMember", workspace="acme", user="group:desk", roles=["Viewer"])
    for user in ("vera", "group:admins"):
        call(rpc, "RemoveMember", workspace="acme", user=user)
    for form, label, fields in (
        (vera, "Review group", {"other": "desk"}),
        (vera, "Review roles", {"role": "Member"}),
        (admins, "Review addition", {"other": "mina"}),
        (admins, "Review roles", GRANT),
        (both, "Review roles", GRANT),
        (both, "Review roles", {"role": "Member"}),
    ):
        page = await form.press(label, fields)
        assert (page.status, "any more" in page.text) == (409, True), (label, fields)


async def test_a_grant_to_someone_who_may_be_in_a_group_says_when_it_counts(as_, rpc):
    form = await as_("olga").open("member", user="kim")
    review = await form.press("Review roles", GRANT, absent=form.offered["absent"][0])
    assert "kim is not a member" in review.text
    assert "Saved. It counts only if" in (await review.press("Save")).text
    assert granted(rpc, "kim")


async def test_an_admin_who_lacks_an_address_of_a_group_sees_its_page(page, site, rpc):
    call(
        rpc, "GrantAddress", workspace="acme", user="group:admins", address="a@x.example", access=1
    )
    await sign_in(page, site, "adam")
    answer = await page.goto(site + path("member", user="group:admins"))
    assert answer.status == 200
    await expect(page.locator("main")).to_contain_text("so you cannot put anyone in it")


async def test_the_roles_form_keeps_a_role_that_the_admin_could_not_give_back(as_, rpc):
    call(rpc, "CreateRole", workspace="acme", name="Docs", permissions=["read"])
    grant = {"user": "role:Docs", "kind": "file", "object": "/hr/**", "access": 1}
    call(rpc, "GrantObject", workspace="acme", **grant)
    call(rpc, "SetMember", workspace="acme", user="vera", roles=["Viewer", "Docs"])
    form = await as_("adam").open("member", user="vera")
    assert "Nothing had to change" in (await form.press("Review roles")).text
    assert (
        "Removed vera has the role Docs" in (await form.press("Review roles", role="Viewer")).text
    )
