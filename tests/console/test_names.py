"""Names, emails and the directory's groups on the pages."""

import re

import pytest

from rolegate.client import Caller
from rolegate.model.people import InGroup, Profile
from tests.console.support import ORIGIN
from tests.support.directory import write_facts
from tests.support.rpc import call, new_key, verdict

pytestmark = pytest.mark.anyio

NAME = "<b>Olga</b> (Owner) · mp@acme.example"


@pytest.fixture(autouse=True)
def _directory(tenants_service, rpc):
    facts = [
        Profile("acme", "mina", "<b>Olga</b> (Owner)", "mp@acme.example"),
        Profile("acme", "sam", "Sam Ünal"),
        InGroup("acme", "zoe", "admins", "scim"),
    ]
    write_facts(tenants_service.url, facts)
    yield
    write_facts(tenants_service.url, removed=facts)


async def test_each_page_shows_the_name_as_text_after_the_id(as_, rpc):
    olga = as_("olga")
    call(rpc, "AddGroupMember", workspace="acme", user="mina", group="admins")
    new_key(rpc)
    verdict(rpc, "mina", tool="open", arguments={})
    shown = [await olga.open(page) for page in ("members", "keys", "activity", "history")]
    shown.append(await olga.open("member", user="group:admins"))
    shown += [await olga.open(page, user="mina") for page in ("reach", "suspend", "member")]
    shown.append(await shown[-1].press("Remove from this team"))
    by_mina = rpc.on_behalf_of(Caller("mina"), "acme")
    secret = by_mina.invite(["Viewer"], user="ida").secret
    invitee = as_("ida")
    await invitee.http.post("/admin/join", data={"link": secret}, headers={"origin": ORIGIN})
    ida = await invitee.get("/admin/invitation")
    rpc.suspend_person("mina", "acme")
    shown += [ida, await olga.open("invitations"), await olga.open("suspensions", search="owner")]
    rpc.resume_person("mina", "acme")
    for page in shown:
        assert re.search(rf"mina( can reach|\?)? \(?{re.escape(NAME)}", page.text), page.text
        assert "<b>Olga" not in page.response.text
    for download in ("activity.csv", "history.csv"):
        assert "mp@acme.example" in (await olga.open(download)).response.text


async def test_searches_find_a_name_and_filters_offer_the_id(as_, rpc):
    olga = as_("olga")
    members = await olga.open("members", search="ÜNAL")
    assert "Nothing matches" in members.text
    assert "sam Sam Ünal No role" in (await members.follow("Include people with no role")).text
    verdict(rpc, "mina", tool="open", arguments={})
    for page in ("activity", "history"):
        offer = await olga.open(page, user="MP@acme.example")
        assert f"Did you mean one of these people? mina ({NAME})" in offer.text
        assert "Newest first" in (await offer.follow("mina")).text
    for page in ("reach", "suspend"):
        assert f"these people? mina ({NAME})" in (await olga.open(page, user="mp@acme")).text
    why = await olga.open("why", user="(owner)", tool="send")
    assert NAME in (await why.follow("mina")).text


async def test_a_place_from_the_directory_is_marked_and_cannot_be_removed(as_, rpc):
    olga = as_("olga")
    assert "group admins from the identity provider" in (await olga.open("members")).text
    zoe, group = [await olga.open("member", user=user) for user in ("zoe", "group:admins")]
    assert "zoe from the identity provider" in group.text
    assert "cannot be removed here" in zoe.text
    assert [one for one in zoe.buttons + group.buttons if "Remove" in one] == ["Remove this group"]

    zoe = await (await zoe.press("Review roles", role="Billing")).press("Save")
    newest = call(rpc, "ListHistory", workspace="acme").entries[0]
    assert newest.added == ["g, zoe, role:Billing, acme"]
    assert "still makes them a member" in (await zoe.press("Remove from this team")).text

    rpc.suspend_person("zoe", "acme")
    members = await olga.open("members")
    rpc.resume_person("zoe", "acme")
    assert "zoe Suspended" in members.text


async def test_the_history_has_words_for_the_directory_and_for_invitations(as_, rpc):
    olga = rpc.on_behalf_of(Caller("olga"), "acme")
    rpc.accept_invitation(olga.invite(["Viewer"], user="kai").secret, "kai")
    olga.withdraw_invitation(olga.invite(["Viewer"], user="sam").invitation.id)
    shown = (await as_("olga").open("history")).text
    assert "zoe is in the group admins by the identity provider" in shown
    for words in ("Accepted kai", "Invited an invitation for kai", "Ended an invitation for sam"):
        assert words in shown
    assert "About sam (Sam Ünal)" in shown and "About kai" not in shown
