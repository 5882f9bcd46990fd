"""Inviting, accepting and leaving in the console."""

import pytest

from rolegate.model.people import Profile
from tests.console.support import ORIGIN, Person, host
from tests.mcp.support import listening
from tests.support.directory import write_facts
from tests.support.rpc import call, verdict

pytestmark = pytest.mark.anyio

HELP = {"object.0": "help@acme.example", "kind.0": "address", "access.0": "write"}


@pytest.fixture
def app(account_client):
    emails = {"zoe": "zoe@example.com", "eve": "eve@example.com"}
    return host(account_client, verified_email=lambda request: emails.get(request.cookies["user"]))


async def link_for(app, **fields):
    form = await (await Person(app, "adam").open("members")).follow("Invite people")
    review = await form.press("Review", HELP, role="Member", **fields)
    return (await review.press("Make the link")).secret


async def opened(person, link):
    return await (await person.get(link)).press("Continue", link=link)


def sends(rpc):
    return verdict(rpc, "zoe", "acme", "send", {"from": "help@acme.example"})


def pending(rpc):
    return call(rpc, "ListInvitations", workspace="acme").invitations


async def test_a_person_is_invited_by_email_accepts_and_leaves(app, rpc):
    link, zoe = await link_for(app, email="zoe@example.com"), Person(app, "zoe")
    assert link.startswith(f"{ORIGIN}/admin/join#rgi_")
    for user, words in (("eve", "for someone else"), ("ben", "you have no verified one")):
        page = await opened(Person(app, user), link)
        assert (page.status, words in page.text, "acme" in page.text) == (403, True, False)
    offer = await opened(zoe, link)
    assert "adam You get Member help@acme.example read and write" in offer.text
    assert ("Read, Send, See members" in offer.text, sends(rpc)) == (True, "not_a_member")
    assert "You have joined acme" in (await offer.press("Accept")).text
    assert "You are a member of acme" in (await offer.press("Accept")).text
    assert (sends(rpc), (await opened(zoe, link)).status) == ("allowed", 404)

    asked = await (await zoe.open("members")).follow("Leave")
    assert "You have left acme" in (await asked.press("Yes, leave")).text
    assert sends(rpc) == "not_a_member"


async def test_an_invitation_is_listed_and_withdrawn(app, rpc):
    link = await link_for(app, user="zoe")
    assert "Invitations" not in (await Person(app, "mina").open("members")).link_labels()
    seen = await Person(app, "mina").open("invitations")
    assert ("zoe By user id Member" in seen.text, seen.buttons) == (True, [])
    listed = await Person(app, "olga").open("invitations")
    after = await listed.press("Withdraw the ticked ones", id=listed.offered["id"])
    assert "No invitation is pending" in after.text
    assert (await opened(Person(app, "zoe"), link)).status == 404


async def test_the_invited_person_is_not_told_what_became_of_the_sender(app, rpc):
    offer = await opened(Person(app, "zoe"), await link_for(app, user="zoe"))
    call(rpc, "SetMember", workspace="acme", user="adam", roles=["Viewer"])
    page = await offer.press("Accept")
    assert (page.status, "ask for a new one" in page.text) == (409, True)
    assert "Viewer" not in page.text


async def test_a_reload_keeps_the_link_and_a_double_click_gets_one(app, rpc):
    adam = Person(app, "adam")
    form = await (await adam.open("invite", user="zoe")).press("Review", role="Viewer")
    await form.press("Make the link")
    [first] = pending(rpc)
    assert "cannot be shown again" in (await form.press("Make the link")).text
    assert list(pending(rpc)) == [first]
    adam.http.cookies.delete("__Host-rolegate_secrets_shown")  # as if the answer was discarded
    link = (await form.press("Make the link")).secret
    assert "Accept" in (await opened(Person(app, "zoe"), link)).buttons
    assert len(pending(rpc)) == 1


async def test_form_errors_say_why_and_keep_what_was_typed(app, rpc):
    form = await Person(app, "adam").open("invite")
    for fields, status, words in (
        ({"user": "zoe, a*b"}, 400, 'holds a "*"'),
        ({"user": "zoe", "role": []}, 400, "at least one role"),
        ({"object.0": "ceo@acme.example"}, 403, "so you cannot give it"),
    ):
        page = await form.press("Review", {"email": "z@e.example", "role": "Viewer"} | fields)
        page = await page.press(page.buttons[0]) if "Go back" in page.buttons else page
        assert (page.status, words in page.text) == (status, True)
        assert page.typed("Review")["email"] == ["z@e.example"]
    assert not pending(rpc)
    assert (await opened(Person(app, "zoe"), f"{ORIGIN}/admin/join#rgi_cut")).status == 400


async def test_a_wrong_entry_of_a_list_is_named_before_anything_is_made(app, rpc):
    form = await Person(app, "adam").open("invite")
    for typed, words in (({"email": "Email\nz@e.example"}, "“Email”"), ({"user": "z, a*b"}, "a*b")):
        page = await form.press("Review", typed, role="Viewer")
        assert (page.status, words in page.text, "Go back" in page.buttons) == (400, True, False)


async def test_only_people_in_the_directory_are_added_directly(
    app, account_client, tenants_service
):
    async def add(site, name):
        form = await Person(site, "olga").open("new-member")
        return await form.press("Review", name=name, role="Viewer")

    page = await add(app, "nina, vera, omar")
    assert (page.status, "does not have nina and omar. Invite" in page.text) == (409, True)
    typed = (await page.press("Invite them instead")).typed("Review")
    assert (typed["user"], typed["role"]) == (["nina\nomar"], ["Viewer"])
    linked = await Person(app, "olga").open("invite", user="CN=Ben,OU=Sales")
    assert "Invite CN=Ben,OU=Sales?" in (await linked.press("Review", role="Viewer")).text
    assert "Save" in (await add(host(account_client, unsafe_add_anyone=True), "nina")).buttons
    write_facts(tenants_service.url, [Profile("acme", "nina")])
    review = await add(app, "nina")
    write_facts(tenants_service.url, removed=[Profile("acme", "nina")])
    assert (await review.press("Save")).status == 409


async def test_leaving_says_what_stands_in_the_way(account_client):
    app = host(account_client, groups=lambda request: ["admins"])
    olga, vera = [await Person(app, user).open("leave") for user in ("olga", "vera")]
    assert ("no permanent Owner" in olga.text, olga.buttons) == (True, [])
    assert "still a member of acme, because" in (await vera.press("Yes, leave")).text


async def test_a_browser_sends_the_secret_in_no_url_and_no_referer(account_client, rpc, page):
    site, seen = {}, []

    async def logged(scope, receive, send):
        if scope["type"] == "http":
            seen.append(
                (scope["path"], scope["query_string"], dict(scope["headers"]).get(b"referer"))
            )
            await site["app"](scope, receive, send)

    made = call(rpc, "CreateInvitation", workspace="acme", user="zoe", roles=[{"name": "Viewer"}])
    async with listening(logged) as url:
        origin = url.removesuffix("/mcp")
        site["app"] = host(account_client, origin)
        await page.goto(f"{origin}/admin/join#{made.secret}", wait_until="commit")
        await page.wait_for_url("**/login?next=*")
        await page.context.add_cookies([{"name": "user", "value": "zoe", "url": origin}])
        await page.goto(f"{origin}/admin/invitation")
        await page.get_by_role("button", name="Accept").click()
        await page.get_by_text("You have joined acme").wait_for()
    assert "rgi_" not in str(seen)
