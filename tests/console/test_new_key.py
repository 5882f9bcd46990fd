"""The key form makes no key that cannot do what its owner chose."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect

from rolegate.client import Caller
from rolegate.embedded import AsyncEngine
from tests.console.browsing import press, sign_in
from tests.console.support import Person, host
from tests.support import tenants
from tests.support.policies import append
from tests.support.rpc import call, fails, verdict

pytestmark = pytest.mark.anyio

FORM = "/admin/account/keys?workspace=acme"


@pytest.fixture
async def engine(tmp_path):
    """adam has one address to write, one to read and one through a group. olga has the domain."""
    folder = tenants.write(tmp_path / "policy")
    append(folder / "roles.csv", "g, adam, group:press, acme")
    append(folder / "addresses.csv", "p, group:press, acme, press@news.example, write")
    async with AsyncEngine(folder, database=f"sqlite:///{tmp_path}/db", timeout=60) as engine:
        yield engine


async def make(engine, user, addresses):
    form = await Person(host(engine), user).get(FORM)
    return await form.press("Make the key", name="Cron", access="all", addresses=addresses)


async def test_the_form_names_the_owners_addresses_and_refuses_another(page, site, rpc):
    await sign_in(page, site, "adam")
    await page.goto(site + FORM)
    own = "You have help@acme.example, sales@acme.example (only to read)."
    await expect(page.get_by_text(own)).to_be_visible()
    await page.get_by_label("Name").first.fill("Cron")
    await page.get_by_label("Everything my role allows").check()
    await page.get_by_label("Only for these addresses").fill("help@acme.example, ceo@acme.example")
    await press(page, "Make the key")
    await expect(page.get_by_role("alert")).to_contain_text("You do not have ceo@acme.example,")
    assert not call(rpc, "ListApiKeys", user="adam").keys

    await page.get_by_label("Only for these addresses").fill("Help Desk <Help@Acme.example>")
    await press(page, "Make the key")
    key = Caller(token=await page.get_by_label("Secret").input_value())
    assert verdict(rpc, key, tool="send", arguments={"from": "help@acme.example"}) == "allowed"


async def test_a_key_that_opens_no_tool_is_made_only_on_purpose(page, site, rpc):
    await page.goto(site + FORM)
    await page.get_by_label("Name").first.fill("Audit export")
    await page.get_by_label("Only what I choose").check()
    await page.get_by_label("Audit It opens no tool").check()
    await press(page, "Make the key")
    await expect(page.get_by_role("alert")).to_contain_text("These permissions open no tool")
    assert not call(rpc, "ListApiKeys", user="olga").keys

    await page.get_by_label("Make it anyway").check()
    await expect(page.get_by_label("Ends")).to_have_value("90d")
    await page.get_by_label("Ends").select_option(label="In a week")
    await press(page, "Make the key")
    [key] = call(rpc, "ListApiKeys", user="olga").keys
    assert list(key.scopes.permissions) == ["audit"]
    assert round((key.expire_time.seconds - key.create_time.seconds) / 86400) == 7


async def test_a_length_counts_from_the_form_unless_it_was_left_open(engine):
    mina, now = Person(host(engine), "mina"), datetime.now(UTC).replace(second=0, microsecond=0)
    for name, minutes in (("recent", 2), ("stale", 600)):
        shown = (now - timedelta(minutes=minutes)).isoformat()
        fields = {"name": name, "access": "all", "end.": "8h", "reviewed_at": shown}
        await (await mina.get(FORM)).press("Make the key", fields)
    keys = (await call(engine, "ListApiKeys", user="mina")).keys
    ends = {key.name: key.expire_time.ToDatetime(UTC) - now for key in keys}
    assert ends["recent"] == timedelta(hours=8, minutes=-2)
    assert ends["stale"] >= timedelta(hours=8)


async def test_the_secret_comes_with_the_addresses_that_the_key_reaches(engine):
    both = "help@acme.example, sales@acme.example (only to read)"
    for user, typed, reached in [
        ("olga", "Anyone@ACME.example", "anyone@acme.example"),
        ("olga", "*", "*@acme.example"),
        ("adam", "*@Acme.example", both),
        ("adam", "press@news.example", "press@news.example"),
        ("adam", "help@acme.example sales@acme.example;", both),
        ("adam", '"Desk, Help" <help@acme.example>, Sales Team <sales@acme.example>', both),
        ("adam", "help@acme.example Sales <sales@acme.example>", both),
        ("adam", "", both.replace(", ", ", press@news.example, ")),
    ]:
        assert f"Addresses today{reached} A program" in (await make(engine, user, typed)).text


async def test_an_address_that_the_owner_cannot_use_at_all_is_refused(engine):
    for user, typed, words in [
        ("adam", "*@globex.example", "You do not have any address at globex.example,"),
        ("adam", "a@x.example help@acme.example b@x.example", "have a@x.example or b@x.example,"),
        ("olga", "ceo@mail.acme.example", "You do not have ceo@mail.acme.example,"),
        ("mina", "desk@globex.example", "You do not have desk@globex.example,"),  # only in globex
        ("vera", "*", "You do not have any address,"),
        ("adam", "Help <help>", '"Help <help>" is neither one address'),
        ("olga", " ".join(f"{n}@acme.example" for n in range(101)), "over 100 entries"),
    ]:
        refused = await make(engine, user, typed)
        assert (refused.status, words in refused.text) == (400, True), refused.text
        assert refused.typed("Make the key")["addresses"] == [typed]
        assert not (await call(engine, "ListApiKeys", user=user)).keys


async def test_trying_an_allowlist_tells_a_key_nothing_beyond_its_own(engine):
    own = {"addresses": ["help@acme.example"]}
    fields = {"user": "adam", "workspace": "acme", "name": "k", "address_allowlist": own}
    caller = {"token": (await call(engine, "CreateApiKey", **fields)).token}
    tried = {"addresses": ["*", "Sales@acme.example"]}
    me = await call(engine, "WhoAmI", caller=caller, address_allowlist=tried)
    assert [one.address for one in me.addresses] == ["help@acme.example"]
    assert me.ungranted_addresses == ["Sales@acme.example"]
    with fails("INVALID_ARGUMENT", "omit_grants"):
        await call(engine, "WhoAmI", caller=caller, address_allowlist=tried, omit_grants=True)


async def test_read_only_is_not_suggested_where_it_opens_no_tool(tmp_path):
    folder = tenants.write(tmp_path / "policy")
    (folder / "catalog.toml").write_text('read_only = ["view"]\n' + tenants.CATALOG)
    async with AsyncEngine(folder, database=f"sqlite:///{tmp_path}/db", timeout=60) as engine:
        form = await Person(host(engine), "mina").get(FORM)
        assert "access" not in form.typed("Make the key")
        assert "open no tool" in (await form.press("Make the key", name="k", access="read")).text
