"""Members, groups and grants, through the pages' own forms."""

import asyncio
import re

import pytest

from rolegate.client import Caller
from rolegate.console._member import MemberPage
from rolegate.model.people import Profile
from tests.support.directory import write_facts
from tests.support.rpc import call, verdict
from tests.support.services import sql

pytestmark = pytest.mark.anyio

CEO = {"from": "ceo@acme.example"}


@pytest.fixture(autouse=True)
def directory(tenants_service, rpc):
    """Lists the people whom these tests add, so that they need no invitation."""
    write_facts(tenants_service.url, [Profile("acme", user) for user in ("nina", "zoe", "con")])
    sql(tenants_service.url, "DELETE FROM rolegate_history")


def roles(rpc, user):
    return [
        r for m in call(rpc, "ListMembers", workspace="acme", user=user).members for r in m.roles
    ]


def changes(rpc):
    return len(call(rpc, "ListHistory", workspace="acme").entries)


def set_roles(rpc, user, *names):
    call(rpc, "SetMember", workspace="acme", user=user, roles=names)


async def review_demotion(olga):
    return await (await olga.open("member", user="mina")).press("Review roles", role="Viewer")


async def test_a_person_is_added_for_a_time_granted_an_address_and_removed(as_, rpc):
    form = await (await as_("olga").open("invite")).follow("add them directly")
    ends = {"end.Member": "date", "end_date.Member": "2900-01-02", "end_time.Member": "09:30"}
    review = await form.press("Review", ends, name=" nina ", role="Member")
    assert "nina until 2 Jan 2900, 09:30 UTC Gains open send Permissions: Read, Send" in review.text
    assert verdict(rpc, "nina", tool="send", arguments=CEO) == "not_a_member"

    nina = await review.press("Save")
    assert "Saved." in nina.text
    assert "Nothing had to change" in (await nina.press("Review roles")).text  # the end stays
    grant = {"kind": "address", "object": "CEO@acme.example", "access": "write"}
    review = await nina.press("Review roles", grant, action="grant")
    assert "Gains ceo@acme.example read and write" in review.text
    nina = await review.press("Save")
    assert verdict(rpc, "nina", tool="send", arguments=CEO) == "allowed"

    review = await nina.press("Remove ceo@acme.example")
    assert verdict(rpc, "nina", tool="send", arguments=CEO) == "allowed"
    review = await (await review.press("Yes, remove")).press("Remove from this team")
    assert verdict(rpc, "nina", tool="send", arguments=CEO) == "address_not_granted"
    assert "Loses open send" in review.text and "API keys" in review.text
    assert "nina" not in (await review.press("Yes, remove")).text
    assert {e.actor for e in call(rpc, "ListHistory", workspace="acme").entries} == {"olga"}


async def test_only_choosing_never_removes_an_end(as_, rpc):
    async def after(label, fields):
        page = await (await as_("olga").open("member", user="tia")).press(label, fields)
        return (await page.press("Save") if "Save" in page.buttons else page).text

    assert "Billing until 1 Jan 2900" in await after(
        "Review roles", {"role": ["Viewer", "Billing"], "end.Billing": "keep"}
    )
    assert "Nothing had to change" in await after(
        "Review roles", {"end_date.Billing": "2800-01-01"}
    )
    await after("Review roles", {"end.Billing": "never"})
    assert roles(rpc, "tia") == ["Billing", "Viewer"]

    ending = {"other": "admins", "end.": "date", "end_date.": "2900-01-01"}
    assert "until 1 Jan 2900" in await after("Review group", ending)
    assert "Nothing had to change" in await after(
        "Review group", {"other": "admins", "end.": "keep"}
    )
    assert "2900" not in await after("Review group", {"other": "admins", "end.": "never"})


async def test_a_role_ends_with_the_only_group_that_makes_someone_a_member(as_, rpc):
    end = {"seconds": 29_348_006_400}
    call(rpc, "AddGroupMember", workspace="acme", user="kim", group="admins", expire_time=end)
    page = await as_("olga").open("member", user="kim")
    page = await (await page.press("Review roles", role="Billing")).press("Save")
    assert "Billing until 1 Jan 2900" in page.text


async def test_a_group_gives_its_people_roles_and_the_review_names_each(as_, rpc):
    form = await (await as_("olga").open("groups")).follow("Add a group")
    group = await (await form.press("Review", name="payers", role="Billing")).press("Save")
    group = await (await group.press("Review addition", other="vera")).press("Save")
    mina = await as_("olga").open("member", user="mina")
    mina = await (await mina.press("Review group", other="payers")).press("Save")
    assert "Billing through the group payers" in mina.text

    group = await as_("olga").open("member", user="group:payers")
    review = await group.press("Review roles", role="Viewer")
    assert "mina, vera Loses pay" in review.text
    await (await mina.press("Review roles", role=[])).press("Save")
    assert (roles(rpc, "mina"), verdict(rpc, "mina", tool="pay")) == ([], "allowed")
    await (await group.press("Take out of the group", other="vera")).press("Yes, remove")
    assert verdict(rpc, "vera", tool="pay") == "missing_permission"
    group = await as_("olga").open("member", user="group:payers")
    assert (
        "payers" not in (await (await group.press("Remove this group")).press("Yes, remove")).text
    )
    assert verdict(rpc, "mina", tool="pay") == "not_a_member"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": "a*b"}, 'holds a "*"'),
        ({"name": " ,\n"}, "at least one user id"),
        ({"role": []}, "Choose at least one role"),
        ({"end_date.Viewer": "2001-01-01"}, "has passed"),
        ({"end_date.Viewer": "31/01/2900"}, "Write an end as"),
        ({"end_date.Viewer": "9999-12-31", "end_time.Viewer": "23:00-12:00"}, "Write an end as"),
        ({"end_date.Viewer": "9999-01-01"}, "too far away"),
        ({"end_time.Viewer": "17:00"}, "date of an end is missing"),
    ],
)
async def test_a_form_error_says_why_and_keeps_what_was_typed(as_, rpc, fields, words):
    typed = {"name": "nina", "role": ["Viewer"], "end.Viewer": "never"} | fields
    typed |= {"end.Viewer": "date"} if any(name.startswith("end_") for name in fields) else {}
    page = await (await as_("olga").open("new-member")).press("Review", typed)
    assert (page.status, words in page.text, changes(rpc)) == (400, True, 0)
    again = page.typed("Review")
    assert all(again.get(k, []) == (v if k == "role" else [v]) for k, v in typed.items())


async def test_going_back_and_a_refusal_keep_what_was_chosen(as_, rpc):
    back = await (await review_demotion(as_("olga"))).press("Go back")
    assert back.typed("Review roles")["role"] == ["Viewer"]
    page = await (await as_("olga").open("member", user="olga")).press("Review roles", role="Admin")
    assert (page.status, "no permanent Owner" in page.text) == (403, True)
    assert (page.typed("Review roles")["role"], changes(rpc)) == (["Admin"], 0)


async def test_a_change_made_while_editing_is_shown_and_not_overwritten(as_, rpc):
    form = await as_("olga").open("member", user="mina")
    set_roles(rpc, "mina", "Member", "Billing")
    page = await form.press("Review roles", role="Viewer")
    assert (page.status, "Someone changed this" in page.text) == (409, True)
    assert "Roles Billing Member" in page.text
    assert page.typed("Review roles")["role"] == ["Viewer"]
    await (await page.press("Review roles")).press("Save")
    assert roles(rpc, "mina") == ["Viewer"]


async def test_a_change_made_after_the_review_is_shown_and_not_overwritten(as_, rpc):
    review = await review_demotion(as_("olga"))
    removal = await (await as_("olga").open("member", user="mina")).press("Remove from this team")
    adding = await (await as_("olga").open("new-member")).press("Review", name="zoe", role="Viewer")
    for user in ("mina", "zoe"):
        set_roles(rpc, user, "Billing")
    back = await (await review.press("Go back")).press("Review roles")
    for page in (
        back,
        await review.press("Save"),
        await removal.press("Yes, remove"),
        await adding.press("Save"),
    ):
        assert (page.status, "Someone changed" in page.text, "Billing" in page.text) == (
            409,
            True,
            True,
        )
    assert roles(rpc, "mina") == roles(rpc, "zoe") == ["Billing"]


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_saving_twice_changes_once_and_a_replay_undoes_nothing(as_, rpc, elsewhere):
    review = await review_demotion(as_("olga"))
    if elsewhere:  # which is no reason to ask again
        set_roles(rpc, "bill", "Viewer")
    pages = await asyncio.gather(review.press("Save"), review.press("Save"))
    assert [page.status for page in pages] == [200, 200]
    assert (roles(rpc, "mina"), changes(rpc)) == (["Viewer"], 1 + elsewhere)
    set_roles(rpc, "mina", "Member")
    assert "was saved earlier" in (await review.press("Save")).text
    assert roles(rpc, "mina") == ["Member"]


async def test_a_click_that_is_overtaken_by_its_twin_reports_no_conflict(as_, rpc, monkeypatch):
    review, present = await review_demotion(as_("olga")), MemberPage.present
    set_roles(rpc, "bill", "Viewer")

    async def overtaken(self, screen):
        set_roles(rpc, "mina", "Viewer")
        return await present(self, screen)

    monkeypatch.setattr(MemberPage, "present", overtaken)
    page = await review.press("Save")
    assert (page.status, "it was already so" in page.text) == (200, True)


async def test_a_review_names_powers_that_open_no_tool_and_is_stale_if_they_change(as_, rpc):
    set_roles(rpc, "group:ops", "Member")
    review = await (await as_("olga").open("member", user="vera")).press(
        "Review group", other="ops"
    )
    set_roles(rpc, "group:ops", "Admin")
    again = await review.press("Save")
    assert (again.status, "See members, Manage members, Audit." in again.text) == (409, True)

    own = await (await as_("adam").open("member", user="adam")).press("Review roles", role="Member")
    assert "adam Loses Permissions: Manage members, Audit." in own.text
    assert ("lose permissions yourself" in own.text, "identity provider has them" in own.text) == (
        True,
        True,
    )
    assert "yourself" not in again.text


async def test_an_edited_review_is_reviewed_again(as_, rpc):
    page = await (await review_demotion(as_("olga"))).press("Save", role="Owner")
    assert ("Added mina has the role Owner" in page.text, changes(rpc)) == (True, 0)
    assert (page.status, "nothing was saved" in page.text) == (409, True)


async def test_a_former_members_leftovers_are_told_of_and_can_be_found(as_, rpc):
    call(rpc, "GrantAddress", workspace="acme", user="con", address="hr@acme.example", access=2)
    call(rpc, "AddGroupMember", workspace="acme", user="con", group="idle")
    group = await as_("olga").open("member", user="group:idle")
    review = await group.press("Review roles", role="Viewer")
    assert re.search("con, the group idle Gains .* any grants, keys and apps", review.text)
    refused = await (await as_("adam").open("new-member")).press(
        "Review", name="con", role="Viewer"
    )
    listed = await as_("adam").open("members", search="con")
    for page in (await refused.follow("con"), await listed.follow("Open the page of con")):
        assert "Remove hr@acme.example" in page.buttons


async def test_a_review_is_no_licence_once_its_admin_is_demoted(as_, rpc):
    review = await review_demotion(as_("adam"))
    set_roles(rpc, "adam", "Member")
    page = await review.press("Save")
    assert (page.status, 'does not include "Manage members"' in page.text) == (403, True)
    assert roles(rpc, "mina") == ["Member"]


async def test_lists_are_paged_and_searched(as_, rpc):
    admin = rpc.on_behalf_of(Caller("olga"), "acme")
    for number in range(55):
        admin.add_to_group(f"p-{number:02}", "admins")

    def shown(page):
        return [label for label in page.link_labels() if label.startswith("p-")]

    first = await (await as_("mina").open("members")).press("Search", search=" P- ")
    second = await first.follow("Next")
    third = await second.follow("Next")
    assert shown(first) + shown(second) + shown(third) == [f"p-{n:02}" for n in range(55)]
    assert "Next" not in third.link_labels()
    assert shown(await third.follow("Previous")) == shown(second)
    assert shown(await third.follow("First")) == shown(first)
    assert "Nothing matches “zz”" in (await third.press("Search", search="zz")).text
    group = await as_("mina").open("member", user="group:admins", people_search="-5")
    assert shown(group) == [f"p-5{n}" for n in range(5)]
    assert (await as_("mina").open("members", page="%")).status == 400
