"""Pasted lists, ticked rows, and names that are nearly someone's."""

import asyncio

import pytest
from playwright.async_api import expect

from rolegate.console._forms import FormError
from rolegate.console._names import read_list
from rolegate.model.people import Profile
from rolegate.pages.serving import Form
from tests.console.browsing import follow, link, press
from tests.console.support import path
from tests.support.directory import write_facts
from tests.support.rpc import call, verdict

pytestmark = pytest.mark.anyio

FIVE = ["ana", "ben", "cy", "dee", "eli"]
HELP = {"from": "help@acme.example"}


def members(rpc):
    return {one.user: one for one in call(rpc, "ListMembers", workspace="acme").members}


def pending(rpc):
    return call(rpc, "ListInvitations", workspace="acme").invitations


@pytest.mark.parametrize(
    "pasted",
    [
        "a@x.example\nb@x.example",
        "\r\n a@x.example \r\n\r\nb@x.example\t\r\n",
        "a@x.example, b@x.example,",
        "a@x.example b@x.example",
        "'a@x.example'; 'b@x.example' <b@x.example>",
        "a@x.example<mailto:a@x.example>; b@x.example <b@x.example>",
        'a@x.example\tb@x.example\n""',
        "Ana <a@x.example> Ben <b@x.example>",
        "a@x.example;b@x.example; a@x.example",
        "\u00a0a@x.example\u00a0,\u00a0b@x.example",
        'Ana Ng <a@x.example>; "Berg, Ben" <b@x.example>',
        '"a@x.example","b@x.example"',
        '"a@x.example" <a@x.example>, <b@x.example>',
    ],
)
def test_a_list_is_read_as_people_paste_it(pasted):
    assert read_list(Form({"list": pasted}), "list") == ["a@x.example", "b@x.example"]


def test_an_id_keeps_its_spaces_and_in_quotes_its_commas():
    pasted = 'Ana Ng\n"CN=Ben,OU=Sales"'
    assert read_list(Form({"list": pasted}), "list") == ["Ana Ng", "CN=Ben,OU=Sales"]


@pytest.mark.parametrize(
    ("pasted", "words"),
    [
        ("Ana Ng\ta@x.example", "“Ana” may be a name"),
        ("Ana Ng,a@x.example", "“Ana Ng” may be a name"),
        ("To: a@x.example", "“To:” may be a name"),
        ("Ana Ng\tana", "several things"),
        ("a@x.example and b@x.example", "“and” may be a name"),
        ("Berg, Ben <b@x.example>", "“Berg” may be a name"),
        ("a" + "\u0301" * 255, "several things"),
        ("ana, Ana", "both ana and Ana"),
        (",".join(map(str, range(101))), "over 100 entries"),
    ],
)
def test_an_unclear_list_is_refused_with_the_cause(pasted, words):
    with pytest.raises(FormError, match=words):
        read_list(Form({"list": pasted}), "list")


async def test_five_people_are_added_with_a_role_and_an_address_in_one_review(page, site, rpc):
    await page.goto(site + path("members"))
    await follow(page, "Add people")
    await page.get_by_label("User ids").fill("ana, ben\ncy\ndee; eli\nmina")
    await page.get_by_role("checkbox", name="Member").check()
    grant = page.get_by_role("group", name="Grant 1")
    await grant.get_by_label("Address or object").fill("help@acme.example")
    await grant.get_by_label("Access").select_option("write")
    await press(page, "Review")
    await expect(page.locator("h1")).to_have_text("Add 5 people as Member?")
    await expect(page.locator("main")).to_contain_text("leaves out mina, who has a role here")
    await expect(page.locator(".effect")).to_contain_text([", ".join(FIVE)])
    await press(page, "Save")
    verdicts = [verdict(rpc, user, "acme", "send", HELP) for user in (*FIVE, "mina")]
    assert verdicts == ["allowed"] * 5 + ["address_not_granted"]


async def test_ticked_people_are_changed_with_one_review(page, site, rpc):
    async def tick(*users):
        for user in users:
            await page.get_by_label(f"Tick {user}").check()
        await press(page, "Change the ticked people")

    await page.goto(site + path("members"))
    await tick("bill", "vera")
    await page.get_by_text("Replace their own roles").click()
    await page.get_by_role("checkbox", name="Member").check()
    await press(page, "Review roles")
    await expect(page.locator("h1")).to_have_text("Change the roles of bill and vera to Member?")
    await press(page, "Save")
    assert members(rpc)["bill"].roles == members(rpc)["vera"].roles == ["Member"]

    # A role's page lists who holds it, and leads to the same forms.
    await page.goto(site + path("role", name="Member"))
    holders = page.get_by_role("region", name="Who holds it")
    await expect(holders.get_by_role("listitem")).to_have_text(["bill", "mina", "vera"])
    await follow(page, "Tick all on this page")
    await page.get_by_label("Tick mina").uncheck()
    await tick()
    await press(page, "Remove from this team")
    await press(page, "Yes, remove")
    assert members(rpc).keys() == {"adam", "mina", "olga", "tia"}
    await expect(link(page, "vera")).to_have_count(0)


async def test_a_role_lists_ends_groups_and_the_roles_that_include_it(olga, rpc):
    call(rpc, "AddGroupMember", workspace="acme", user="kim", group="admins")
    text = (await olga.open("role", name="Admin")).text
    assert "adam kim through the group admins tia until 1 Jan 2900" in text
    assert "sign-in names them admins" in text
    text = (await olga.open("role", name="Member")).text
    assert "Those who hold Admin have all of it too" in text and "sign-in names" not in text


async def test_each_action_on_ticked_people_is_made_for_all_of_them(olga, rpc):
    async def do(label, **fields):
        page = await olga.get(path("selected", user="mina") + "&user=vera")
        review = await page.press(label, **fields)
        await review.press(review.buttons[0])
        return [verdict(rpc, user, "acme", "send", HELP) for user in ("mina", "vera")]

    grant = {"kind": "address", "object": "help@acme.example"}
    await do("Review roles", action="grant", **grant, access="write")
    assert await do("Review group", other="admins") == ["allowed"] * 2
    assert await do("Review leaving", other="admins") == ["allowed", "missing_permission"]
    assert await do("Review removal", **grant) == ["address_not_granted", "missing_permission"]


async def test_a_review_says_whom_a_change_to_several_leaves_as_they_are(olga, rpc):
    call(rpc, "GrantAddress", workspace="acme", user="group:admins", address=HELP["from"], access=2)
    call(rpc, "AddGroupMember", workspace="acme", user="vera", group="admins")
    form = await olga.get(path("selected", user="adam") + "&user=vera")
    grant = {"kind": "address", "object": HELP["from"]}
    review = await form.press("Review removal", grant)
    assert "adam Loses" in review.text and "vera No change in what they can reach" in review.text
    page = await form.press("Review removal", grant, object="halp@acme.example")
    assert (page.status, "not granted to them by name" in page.text) == (400, True)
    review = await form.press("Review roles", role="Viewer")
    assert "The roles that groups give to vera stay" in review.text


async def test_a_grant_to_read_takes_writing_from_nobody_in_a_list(olga, rpc):
    grant = {"action": "grant", "kind": "address", "object": HELP["from"], "access": "read"}
    form = await olga.get(path("selected", user="adam") + "&user=mina")
    review = await form.press("Review roles", grant)
    assert "Grant this to mina?" in review.text and "leaves out adam" in review.text
    await review.press("Save")
    assert verdict(rpc, "adam", "acme", "send", HELP) == "allowed"
    alone = await (await olga.open("member", user="adam")).press("Review roles", grant)
    assert "Lower this to reading for adam?" in alone.text


async def test_a_kind_that_no_tool_only_reads_is_not_granted_to_read_by_default(olga):
    page = await olga.open("member", user="vera")
    grants = [form["fields"] for form in page.forms if "access" in form["fields"]]
    assert {one["kind"][0]: one["access"] for one in grants} == {
        "address": ["write"],
        "file": ["read"],
    }
    typed = {"name": "zoe", "role": "Member", "object.0": HELP["from"]}
    page = await (await olga.open("new-member")).press("Review", typed)
    assert "Every tool that takes this address needs “Read and write”" in page.text


async def test_ticked_people_who_have_no_role_yet_can_be_given_one(as_, rpc, tenants_service):
    write_facts(tenants_service.url, [Profile("acme", "ana"), Profile("acme", "ben")])
    form = await as_("olga").get(path("selected", user="ana") + "&user=ben")
    await (await form.press("Review roles", role="Viewer")).press("Save")
    assert members(rpc)["ana"].roles == members(rpc)["ben"].roles == ["Viewer"]


async def test_the_next_page_does_not_arrive_ticked(olga, rpc):
    for number in range(25):
        call(rpc, "SetMember", workspace="acme", user=f"p-{number}", roles=["Viewer"])
    first = await (await olga.open("members")).follow("Tick all")
    assert " checked" in first.response.text
    assert " checked" not in (await first.follow("Next")).response.text


async def test_one_person_whom_the_admin_cannot_change_stops_the_whole_change(as_, rpc):
    listed = await as_("adam").open("members")
    assert listed.offered["user"] == ["adam", "mina", "tia", "vera"]
    page = await as_("adam").get(path("selected", user="vera") + "&user=bill")
    page = await page.press("Remove from this team")
    assert (page.status, "bill" in page.text, "vera" in members(rpc)) == (403, True, True)


async def test_a_new_name_that_is_nearly_someones_is_asked_about(page, site, rpc):
    await page.goto(site + path("new-member"))
    await page.get_by_label("User ids").fill("Vera\nzoe")
    await page.get_by_role("checkbox", name="Member").check()
    await press(page, "Review")
    asked = page.get_by_role("group", name="By “Vera”, did you mean vera?")
    await expect(asked.get_by_label("Yes, vera")).to_be_checked()
    await press(page, "Review")
    await expect(page.locator("h1")).to_have_text("Add zoe as Member?")

    await press(page, "Go back")
    await asked.get_by_label("No, someone else").check()
    await press(page, "Review")
    await press(page, "Save")
    assert [members(rpc)[user].roles for user in ("Vera", "vera")] == [["Member"], ["Viewer"]]


async def test_every_form_that_takes_a_new_name_asks(olga, tenants_service):
    write_facts(tenants_service.url, [Profile("acme", "u-17", "Zoë Berg", "zoe@acme.example")])
    new_member, group = (
        await olga.open("new-member"),
        await olga.open("member", user="group:admins"),
    )
    for form, label, typed, meant in (
        (new_member, "Review", {"name": "zoe berg"}, "u-17"),
        (new_member, "Review", {"name": "ZOE@acme.example"}, "u-17"),
        (await olga.open("invite"), "Review", {"user": "MINA"}, "mina"),
        (group, "Review addition", {"other": "Vera"}, "vera"),
        (await olga.open("new-member", group="yes"), "Review", {"name": "Admins"}, "admins"),
    ):
        page = await form.press(label, typed, role="Viewer")
        assert (page.status, f"did you mean {meant}?" in page.text) == (400, True), typed
        is_suggested = any(field.startswith("meant.") for field in page.typed(label))
        assert is_suggested == (typed != {"name": "zoe berg"})
    assert "Save" in (await new_member.press("Review", name="zoe", role="Viewer")).buttons
    page = await (await olga.open("new-role")).press("Review", name="owner", permission="read")
    assert "There is a role Owner" in page.text
    assert "Did you mean" in (await olga.open("member", user="Vera")).text


async def test_a_list_of_people_takes_no_group(olga):
    for page, query, label, field in (
        ("new-member", {}, "Review", "name"),
        ("invite", {}, "Review", "user"),
        ("member", {"user": "group:admins"}, "Review addition", "other"),
    ):
        form = await olga.open(page, **query)
        answer = await form.press(label, {field: "group:new\nmina"}, role="Viewer")
        assert (answer.status, "this list is for people" in answer.text) == (400, True)


async def test_a_list_is_invited_with_one_review_and_withdrawn_at_once(page, site, rpc):
    await page.goto(site + path("invite"))
    await page.get_by_label("User ids").fill("\n".join(FIVE))
    await page.get_by_role("checkbox", name="Viewer").check()
    await press(page, "Review")
    assert not pending(rpc)
    await page.get_by_role("button", name="Make the links").dblclick()
    for user in FIVE:
        secret = (await page.get_by_label(f"Link for {user}").input_value()).partition("#")[2]
        assert call(rpc, "GetInvitation", secret=secret, user=user).invitation.user == user
    await follow(page, "I have copied them")
    await follow(page, "Tick all on this page")
    await press(page, "Withdraw the ticked ones")
    assert not pending(rpc)


async def test_both_halves_of_a_double_click_leave_one_link_for_each_person(olga, rpc):
    review = await (await olga.open("invite")).press("Review", user=",".join(FIVE), role="Viewer")
    pages = await asyncio.gather(*(review.press("Make the links") for _ in range(2)))
    assert [one.user for one in pending(rpc)] == FIVE
    assert max(page.text.count("Link for") for page in pages) == 5
