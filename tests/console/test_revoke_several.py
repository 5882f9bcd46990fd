"""An admin revokes several keys and apps after one question."""

import pytest
from playwright.async_api import expect

from rolegate.console import _credentials
from tests.console.browsing import press, sign_in
from tests.console.support import path
from tests.support.keys import backdate
from tests.support.rpc import call

pytestmark = pytest.mark.anyio


def make(rpc, user, name, workspace="acme"):
    return call(rpc, "CreateApiKey", user=user, workspace=workspace, name=name).key.id


def left(rpc, workspace="acme"):
    return sorted(one.name for one in call(rpc, "ListCredentials", workspace=workspace).credentials)


async def test_ticked_keys_and_apps_go_after_one_question(page, site, rpc):
    for user, name in (("mina", "Cron"), ("vera", "Sync"), ("vera", "Kept"), ("olga", "Boss")):
        make(rpc, user, name)
    app = "https://chat.example/c.json?a=1&b=%22"
    call(rpc, "ApproveApp", user="mina", app=app, name="Chat", workspaces=["acme", "globex"])
    await sign_in(page, site, "adam")
    await page.goto(site + path("keys"))
    await expect(page.get_by_label("Tick Boss")).to_have_count(0)
    await press(page, "Revoke the ticked ones")
    await expect(page.get_by_role("alert")).to_contain_text("Tick the keys and apps")

    for name in ("Cron", "Sync", "Chat"):
        await page.get_by_label(f"Tick {name}").check()
    await press(page, "Revoke the ticked ones")
    await expect(page.get_by_role("rowheader")).to_contain_text(["Cron", "Sync", "Chat"])
    assert len(left(rpc)) == 5
    await expect(page.get_by_role("heading", level=1)).to_have_text("Revoke 2 keys and 1 app?")
    await press(page, "Yes, revoke them")
    await expect(page.get_by_role("status")).to_have_text("Revoked 2 keys and 1 app.")
    assert (left(rpc), left(rpc, "globex")) == (["Boss", "Kept"], ["Chat"])


async def test_all_unused_means_those_that_the_question_listed(
    as_, rpc, tenants_service, monkeypatch
):
    def make_unused(*key):
        backdate(tenants_service.url, make(rpc, *key), create_time=40)

    for key in [*[("mina", "Old")] * 3, ("olga", "Boss"), ("mina", "Far", "globex")]:
        make_unused(*key)
    make(rpc, "mina", "Fresh")
    monkeypatch.setattr(_credentials, "_MOST_SHOWN", 2)
    unused = await as_("adam").open("keys", unused=1)
    question = await unused.follow("Revoke all unused")
    assert "Left out: 1 of people with more access" in question.text
    assert "only the first" in question.text
    make_unused("vera", "Later")
    for _ in range(2):
        done = await question.press("Yes, revoke them")
        assert "Revoked 2 keys." in done.text and "Fresh" not in done.text
    assert (left(rpc), left(rpc, "globex")) == (["Boss", "Fresh", "Later", "Old"], ["Far"])

    searched = await as_("adam").open("keys", unused=1, search="vera")
    await (await searched.follow("Revoke all unused that match")).press("Yes, revoke it")
    assert left(rpc) == ["Boss", "Fresh", "Old"]


async def test_what_changed_since_the_ticks_is_left_out_and_said(as_, rpc):
    gone, _, _ = make(rpc, "mina", "Gone"), make(rpc, "mina", "Cron"), make(rpc, "vera", "Sync")
    listed = await as_("adam").open("keys")
    call(rpc, "RevokeApiKey", user="mina", id=gone)
    question = await listed.press("Revoke the ticked ones", credential=listed.offered["credential"])
    assert "Left out: 1 that no longer reaches here" in question.text

    call(rpc, "SetMember", workspace="acme", user="mina", roles=["Owner"])
    done = await question.press("Yes, revoke them")
    assert "Revoked 1 key. You may not revoke 1 key of people with more access" in done.text
    assert left(rpc) == ["Cron"]
    for bad in (["mina"], ["mina\t\t"], [f"mina\tkey_{n}\t" for n in range(101)]):
        assert (await question.press("Yes, revoke them", credential=bad)).status == 400
