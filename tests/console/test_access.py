"""Who is shown what, and what the pages refuse."""

import re

import pytest

from rolegate.client import Client
from rolegate.console import Console
from rolegate.embedded import AsyncEngine
from tests.console.support import ORIGIN, Person, host, path
from tests.mcp.manual import ADDRESS, block
from tests.mcp.oauth.support import ACCOUNT_TOKEN
from tests.support import tenants
from tests.support.rpc import call, verdict

pytestmark = pytest.mark.anyio

ABOUT = {"user": "adam", "name": "Admin", "tool": "pay"}


def every_page(app):
    return [route.path[7:] for route in app.routes if re.fullmatch(r"/admin/[^/]+", route.path)]


async def test_a_viewer_and_outsiders_get_nothing_from_any_page(as_, rpc, account_client):
    call(rpc, "CreateApiKey", user="adam", workspace="acme", name="adams-key")
    verdict(rpc, "adam", tool="pay")
    pages = every_page(host(account_client))
    assert len(pages) == 26
    for page in set(pages) - {"join", "invitation", "leave", "approvals"}:  # which need no task
        seen = {user: await as_(user).open(page, **ABOUT) for user in ("vera", "globex-boss")}
        nowhere = await as_("globex-boss").open(page, "no-such-place", **ABOUT)
        assert (nowhere.status, nowhere.text) == (403, seen["globex-boss"].text)
        for shown in seen.values():
            assert shown.status == 403, page
            assert not re.search("adam|olga|Billing|acme.example", shown.response.text), page
    start = await as_("globex-boss").get("/admin")
    assert "acme" not in start.response.text
    assert "Members" in (await start.follow("globex")).text


async def test_a_member_may_look_but_is_offered_no_change(as_):
    page = await as_("mina").open("member", user="vera")
    assert [
        label for label in ("Members", "Keys and apps", "Activity") if label in page.link_labels()
    ] == ["Members"]
    assert page.buttons == []
    for closed in ("keys", "activity", "history", "activity.csv", "history.csv"):
        assert (await as_("mina").open(closed)).status == 403


async def test_an_admin_is_offered_only_what_they_hold_and_nothing_else_is_taken(as_, rpc):
    adam = as_("adam")
    vera, new_role = await adam.open("member", user="vera"), await adam.open("new-role")
    assert vera.offered["role"] == new_role.offered["include"] == ["Admin", "Member", "Viewer"]
    assert new_role.offered["permission"] == ["read", "send", "view", "manage", "audit"]
    assert "You can grant help@acme.example, sales@acme.example (to read)." in vera.text
    for page, query in (("member", {"user": "olga"}), ("role", {"name": "Billing"})):
        assert (await adam.open(page, **query)).buttons == []

    review = await vera.press("Review roles", role="Member")
    grant = {
        "action": "grant",
        "kind": "address",
        "object": "sales@acme.example",
        "access": "write",
    }
    for edited in (
        await vera.press("Review roles", role="Owner"),
        await review.press("Save", role="Owner"),
        await review.press("Save", grant),
        await new_role.press("Review", name="All", permission="*"),
    ):
        assert (edited.status, "so you cannot" in edited.text) == (403, True)
    _, fields = review.form("Save")
    for where in (path("member", user="olga"), path("member", "globex", user="mina")):
        assert (await adam.http.post(where, data=fields)).status_code == 403
    assert not call(rpc, "ListHistory").entries


async def test_the_admin_token_gives_the_pages_no_more(tenants_service, rpc):
    async with tenants_service.async_client() as client:
        assert (await Person(host(client), "vera").open("members")).status == 403


async def test_the_groups_of_a_sign_in_count_if_the_host_gives_them(account_client):
    app = host(account_client, groups=lambda request: ["admins"])
    page = await (await Person(app, "zoe").get("/admin")).follow("acme")
    assert "Invite people" in page.link_labels()


async def test_with_a_page_for_invitations_the_console_makes_nobody_a_member(account_client):
    olga = Person(host(account_client, invite_url="/invite"), "olga")
    assert (await olga.open("new-member")).response.url == f"{ORIGIN}/invite?workspace=acme"
    stranger, group = [await olga.open("member", user=u) for u in ("nina", "group:admins")]
    for page in (
        await stranger.press("Review roles", role="Viewer"),
        await group.press("Review addition", other="nina"),
    ):
        assert (page.status, "invite them" in page.text) == (409, True)
    assert "Save" in (await group.press("Review addition", other="vera")).buttons


async def test_pages_have_the_protections_of_the_consent_pages(as_, rpc):
    olga = as_("olga")
    review = await (await olga.open("member", user="mina")).press("Remove from this team")
    url, (_, fields) = review.response.url, review.form("Yes, remove")
    for answer in (
        await olga.http.post(url, data=fields | {"csrf_token": "0" * 64}),
        await olga.http.post(url, data=fields, headers={"Sec-Fetch-Site": "same-site"}),
        await as_("adam").http.post(url, data=fields),
    ):
        assert answer.status_code == 403
    assert not call(rpc, "ListHistory").entries
    assert "default-src 'none'" in review.response.headers["content-security-policy"]
    for answer in (review.response, (await olga.open("history.csv")).response):
        assert answer.headers["cache-control"] == "no-store"
    away = await as_(None).http.get(url, follow_redirects=False)
    assert away.next_request.url.params["next"] == url
    unnamed = await olga.http.post("/admin/member?user=mina", data=fields, follow_redirects=False)
    assert unnamed.headers["location"] == f"{ORIGIN}/admin"


async def test_with_rules_in_files_the_pages_say_which_to_edit(tmp_path):
    folder = tenants.write(tmp_path / "policies")
    async with AsyncEngine(folder) as engine:
        olga, mina = (Person(host(engine), user) for user in ("olga", "mina"))
        for page in ("members", "groups", "member", "new-member", "roles", "role", "new-role"):
            shown = await olga.open(page, **ABOUT)
            assert re.search(f"Edit roles.csv.* in {folder}", shown.text), page
            assert "post" not in [form["method"] for form in shown.forms]
        assert str(folder) not in (await mina.open("members")).text
        assert "Ask the operator to turn that on" in (await olga.open("activity")).text
        assert "No key or app" in (await olga.open("keys")).text
        assert "needs a database" in (await olga.get("/admin/account/keys")).text
        assert "What would allow it" in (await olga.open("why", **ABOUT)).text
        (folder / "catalog.toml").write_text("[broken")
        assert (await olga.open("members")).status == 503


async def test_a_hosts_templates_restyle_the_console_too(account_client, tmp_path):
    (tmp_path / "base.html").write_text(
        '{% extends "rolegate/base.html" %}{% block footer %}Acme Inc{% endblock %}'
    )
    (tmp_path / "common.html").write_text("Something of the host's own")
    page = await Person(host(account_client, templates=tmp_path), "olga").open("members")
    assert page.text.endswith("Acme Inc")


async def test_the_guides_application_serves_the_console(tenants_service, rpc, monkeypatch):
    monkeypatch.setenv("ROLEGATE_ACCOUNT_TOKEN", ACCOUNT_TOKEN)
    code, module = block("guides/console.md", "Console("), {}
    code = code.replace("request.session", "request.cookies").replace("mail.example", "app.example")
    exec(code.replace(ADDRESS, tenants_service.address), module)
    async with module["client"]:
        page = await Person(module["app"], "olga").get(module["console"].url + "?workspace=acme")
    assert "mina Member ceo@acme.example" in page.text


def test_mistakes_in_mounting_are_told_at_once(tmp_path):
    usual = {"signed_in": lambda _: None, "sign_in_url": "/login"}
    with pytest.raises(TypeError, match="AsyncClient"):
        Console(Client(), url=f"{ORIGIN}/admin", **usual)
    with pytest.raises(ValueError, match="https"):
        Console(AsyncEngine(tenants.write(tmp_path)), url="http://app.example/admin", **usual)
