"""A workspace's keys and apps, and a person's own keys."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from rolegate.client import Caller
from rolegate.console import _shown_secrets
from tests.console.support import host
from tests.mcp.oauth.support import Site, button
from tests.mcp.support import listening
from tests.support.processes import eventually
from tests.support.rpc import call, verdict
from tests.support.services import apply, sql

pytestmark = pytest.mark.anyio

CEO = {"from": "ceo@acme.example"}


def sends(rpc, secret):
    return verdict(rpc, Caller(token=secret), tool="send", arguments=CEO)


async def new_key_form(person):
    return await (await person.get("/admin/account/keys")).press("Make a key", workspace="acme")


async def test_an_admin_sees_owner_reach_and_last_use_and_revokes_after_a_question(as_, rpc):
    scopes = {"permissions": ["send"]}
    key = call(rpc, "CreateApiKey", user="mina", workspace="acme", name="Cron", scopes=scopes)
    call(rpc, "CreateApiKey", user="olga", workspace="acme", name="Boss")
    call(rpc, "CreateApiKey", user="mina", workspace="globex", name="Elsewhere")
    call(rpc, "ApproveApp", user="mina", app="chat", name="Chat", workspaces=["acme", "globex"])
    assert sends(rpc, key.token) == "allowed"
    eventually(lambda: "last_use_time" in str(call(rpc, "ListCredentials", workspace="acme")))

    page = await as_("adam").open("keys")
    assert f"{key.key.id} mina Send No end {datetime.now(UTC).day} " in page.text
    assert "Elsewhere" not in page.text
    revocable = [label for label in page.link_labels() if label.startswith("Revoke")]
    assert revocable == ["Revoke Cron of mina", "Revoke Chat of mina"]
    question = await page.follow("Revoke Cron")
    assert sends(rpc, key.token) == "allowed"
    for _ in range(2):
        assert "Cron" not in (await question.press("Yes, revoke it")).text
    assert sends(rpc, key.token) == "invalid_token"
    await (await page.follow("Revoke Chat")).press("Yes, revoke it")
    assert list(call(rpc, "ListConnectedApps", user="mina").apps[0].workspaces) == ["globex"]

    boss = call(rpc, "ListApiKeys", user="olga").keys[0].id
    edited = await as_("adam").open("keys", user="olga", key_id=boss)
    assert (await edited.press("Yes, revoke it")).status == 403


async def test_an_owner_restores_one_key_and_an_admin_all_that_an_edit_held(
    as_, rpc, tenants_service
):
    def make(user, name):
        return call(rpc, "CreateApiKey", user=user, workspace="acme", name=name).token

    own, cron, sync = make("mina", "Own"), make("mina", "Cron"), make("mina", "Sync")
    make("bill", "Pay")
    call(rpc, "ApproveApp", user="vera", app="chat", name="Chat", workspaces=["acme"])
    sql(tenants_service.url, "DELETE FROM casbin_rule WHERE v0 IN ('mina', 'vera', 'bill')")
    mine = await (await as_("mina").get("/admin/account/keys")).follow("Restore Own")
    question = await (await as_("adam").open("keys")).follow("Restore Cron")
    for page in (mine, question):
        assert (await page.press("Yes, restore it")).status == 409
    apply(tenants_service.url, tenants_service.policies)

    assert (await mine.press("Yes, restore it")).text.count("On hold") == 2
    assert "Restored 1." in (await question.press("Yes, restore it")).text
    assert [sends(rpc, key) for key in (own, cron, sync)] == ["allowed", "allowed", "invalid_token"]
    assert "Chat, an app of vera" in question.text
    assert "Restored 2. Still on hold: 1" in (await question.press("Restore them all")).text
    assert "), on hold:" in (await as_("adam").open("history")).text

    sql(tenants_service.url, "DELETE FROM casbin_rule WHERE v0 = 'mina'")
    apply(tenants_service.url, tenants_service.policies)
    assert "Nothing was restored" in (await question.press("Yes, restore it")).text


async def test_back_and_reload_refill_no_form_and_make_no_second_key(account_client, rpc, page):
    async with listening(site := Site()) as url:
        origin = url.removesuffix("/mcp")
        site.host = SimpleNamespace(asgi=host(account_client, origin))
        await page.context.add_cookies([{"name": "user", "value": "mina", "url": origin}])
        await page.goto(f"{origin}/admin/account/keys?workspace=acme")
        await page.get_by_label("Name").first.fill("Cron")
        await page.get_by_label("Everything my role allows").check()
        await button(page, "Make the key").click()
        secret = await page.locator("textarea").input_value()
        await page.go_back()
        await expect(page.get_by_label("Name").first).to_have_value("")
        await expect(page.get_by_label("Everything my role allows")).not_to_be_checked()
        await page.get_by_label("Name").first.fill("Sync")
        await page.get_by_label("Everything my role allows").check()
        await button(page, "Make the key").click()
        await expect(page.locator("textarea")).to_be_visible()
        await page.reload()
        await expect(page.locator("h1")).to_have_text("API keys")
    assert (sends(rpc, secret), len(call(rpc, "ListApiKeys", user="mina").keys)) == ("allowed", 2)


async def test_a_person_makes_a_key_sees_its_secret_once_and_revokes_it(as_, rpc):
    mina = as_("mina")
    form = await new_key_form(mina)
    assert form.offered["permission"] == ["read", "send", "view"]
    chosen = {
        "name": "Cron",
        "access": "some",
        "permission": "send",
        "addresses": "ceo@acme.example",
    }
    made = await form.press("Make the key", chosen)
    assert sends(rpc, made.secret) == "allowed"
    assert verdict(rpc, Caller(token=made.secret), tool="open") == "missing_scope"

    other = await (await new_key_form(mina)).press("Make the key", name="Zed", access="all")
    call(rpc, "RevokeApiKey", user="mina", id=other.secret)
    reloaded = await form.press("Make the key", chosen)
    assert "cannot be shown again" in reloaded.text and "rgk_" not in reloaded.response.text
    assert sends(rpc, made.secret) == "allowed"
    [key] = call(rpc, "ListApiKeys", user="mina").keys
    assert key.HasField("expire_time")

    await as_("olga").get("/admin/account/keys")
    assert "Cron" not in (await as_("olga").get(f"/admin/account/keys?revoke={key.id}")).text
    assert (
        "You have no keys" in (await (await reloaded.follow("Revoke")).press("Yes, revoke it")).text
    )
    assert sends(rpc, made.secret) == "invalid_token"


async def test_a_double_click_makes_one_key_and_shows_a_secret_that_works(as_, rpc, monkeypatch):
    mina = as_("mina")
    form = await new_key_form(mina)

    async def click():
        mina.http.cookies.delete("__Host-rolegate_secrets_shown")  # as the answer never arrived
        return await form.press("Make the key", name="Cron", access="all")

    await click()
    secret = (await click()).secret
    monkeypatch.setattr(_shown_secrets, "_DOUBLE_CLICK", timedelta())
    assert "cannot be shown again" in (await click()).text
    assert (sends(rpc, secret), len(call(rpc, "ListApiKeys", user="mina").keys)) == ("allowed", 1)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": " "}, "Give the key a name"),
        ({"access": "some", "permission": "bill"}, "among those that you hold"),
        ({"access": "some"}, "Choose at least one"),
        ({"addresses": "nonsense"}, "nonsense"),
        ({"addresses": " , "}, "an address"),
    ],
)
async def test_a_mistake_makes_no_key_and_keeps_the_form(as_, rpc, fields, words):
    form = await new_key_form(as_("mina"))
    page = await form.press("Make the key", {"name": "Cron", "access": "all"} | fields)
    assert (page.status, words in page.text) == (400, True)
    assert page.typed("Make the key")["name"] == [fields.get("name", "Cron")]
    assert not call(rpc, "ListApiKeys", user="mina").keys
    assert (await as_("vera").get("/admin/account/keys?workspace=globex")).status == 403
