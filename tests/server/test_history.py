"""The history is complete, and an answer about the past says when it may not be right."""

import csv
import io
from datetime import UTC, datetime, timedelta

import pytest

from rolegate.store.sql import revisions
from tests.cli.in_process import run
from tests.support import tenants
from tests.support.policies import append, edit
from tests.support.processes import ADMIN_TOKEN, eventually
from tests.support.rpc import call, fails, pages
from tests.support.services import apply, sql
from tests.support.transports import Embedded

HELP = "help@acme.example"
ADAM = {"on_behalf_of": {"user": "adam"}}
BY_HAND = (
    "INSERT INTO casbin_rule (ptype, v0, v1, v2) VALUES ('g', 'eve', 'role:Owner', '{}')",
    "DELETE FROM casbin_rule WHERE v0 = 'eve'",
)


@pytest.fixture
def folder(tmp_path):
    return tenants.write(tmp_path / "policy")


@pytest.fixture
def url(database, folder):
    return apply(database, folder)


@pytest.fixture
def client(folder, url):
    with Embedded(folder, url, "database") as service:
        yield service.client()


def now():
    return datetime.now(UTC)


def history(client, **filters):
    return [entry for page in pages(client, "ListHistory", **filters) for entry in page.entries]


def could(client, time, workspace="acme", **fields):
    """Who could send from the help desk, and the codes of the doubts."""
    asked = {"workspace": workspace, "tool": "send", "object": HELP, "time": time}
    page = call(client, "WhoCan", **asked, **fields)
    names = [h.key_id or h.app or h.user for h in page.holders if h.user]
    return names, [doubt.code for doubt in page.uncertainties]


def doubts(client, time, workspace="acme"):
    return could(client, time, workspace)[1]


def by_hand(url, workspace):
    sql(url, *(statement.format(workspace) for statement in BY_HAND))


def test_a_large_change_is_whole_and_each_page_fits_a_message(client, folder, url):
    lines = [f"g, {number}{'é' * 240}, role:Viewer, acme" for number in range(5000)]
    append(folder / "roles.csv", *lines)
    apply(url, folder)
    found = list(pages(client, "ListHistory", page_size=1000))
    assert len(found) > 1
    assert max(page.ByteSize() for page in found) < 2 * 1024 * 1024
    assert set(lines) <= {line for page in found for e in page.entries for line in e.added}
    user = "4999" + "é" * 240
    assert [(e.user, e.added) for e in history(client, user=user)] == [(user, lines[-1:])]


def test_a_users_history_has_every_change_that_concerns_them(client):
    acme, mina = {"workspace": "acme"}, {"workspace": "acme", "user": "mina"}
    call(client, "CreateRole", **acme, name="Clerk", permissions=["read"])
    for user in ("mina", "Mina", "acme"):
        call(client, "SetMember", **acme, user=user, roles=["Clerk"])
    call(client, "DeleteRole", **acme, name="Clerk", move_members_to="Viewer")
    call(client, "AddGroupMember", **mina, group="admins")
    call(client, "RemoveMember", **acme, user="group:admins")
    key = call(client, "CreateApiKey", name="k", **mina).key.id
    call(client, "DeleteWorkspace", **acme)
    call(client, "CreateWorkspace", workspace="initech", owner="mina")
    entries = history(client, user="mina", page_size=2)
    assert [entry.action for entry in entries] == [
        *("CreateWorkspace", "DeleteWorkspace", "DeleteWorkspace", "CreateApiKey"),
        *("RemoveMember", "AddGroupMember", "DeleteRole", "SetMember", "Apply", "Apply"),
    ]
    lines = [line for entry in entries for line in (*entry.added, *entry.removed)]
    assert all(", mina, " in line or key in line for line in lines)
    assert key in entries[1].removed[0]
    assert history(client, user="m_na") == []


def test_a_new_catalog_says_what_changed_without_its_comments(client, folder, url):
    catalog = folder / "catalog.toml"
    edit(catalog, 'bill = "Pay"', 'pay = "Pay"  # for the Initech deal')
    edit(catalog, 'requires = ["bill"]', 'requires = ["pay"]\nconfirm = true')
    edit(catalog, 'audit = "audit"', 'audit = "view"')
    append(catalog, "[renamed]", 'bill = "pay"')
    edit(folder / "roles.csv", "*, bill", "*, pay")
    apply(url, folder)
    entry = history(client, workspace="acme", **ADAM)[0]
    assert entry.added == [
        "a new catalog.toml",
        "admin task audit requires view",
        "p, role:Billing, *, pay",
        "permission pay: Pay",
        "renamed permission bill, now pay",
        "tool pay requires pay; the person confirms each call",
    ]
    assert entry.removed == [
        "admin task audit requires audit",
        "p, role:Billing, *, bill",
        "permission bill: Pay",
        "tool pay requires bill",
    ]


def test_a_workspaces_admin_is_not_shown_an_apps_allowlist(client):
    app = {"user": "mina", "app": "addresses [x]"}
    narrowed = {"address_allowlist": {"addresses": ["ceo@acme.example", "desk@globex.example"]}}
    call(client, "ApproveApp", **app, workspaces=["acme", "globex"], **narrowed)
    call(client, "IssueAppToken", **app)
    call(client, "RevokeApp", **app)
    assert str(history(client, workspace="acme")).count("desk@globex.example") == 3
    assert "globex" not in str(history(client, workspace="acme", **ADAM))


def test_plain_sql_leaves_only_its_own_workspace_uncertain_and_only_until_it_is_noted(client, url):
    before = now()
    by_hand(url, "acme")
    assert (doubts(client, before), doubts(client, before, "globex")) == (["plain_sql"], [])
    eventually(lambda: not doubts(client, now()))
    assert (doubts(client, before), doubts(client, before, "globex")) == (["plain_sql"], [])
    before = now()
    sql(url, "DELETE FROM casbin_rule WHERE v0 = 'role:Billing'")
    assert doubts(client, before, "globex") == ["plain_sql"]


def test_plain_sql_is_remembered_after_its_revisions_are_forgotten(folder, url, monkeypatch):
    monkeypatch.setattr(revisions, "_KEPT", 1)
    monkeypatch.setattr(revisions, "_TIDY_EVERY", 1)
    before = now()
    by_hand(url, "acme")
    for number in range(3):  # with no service running, which would note it at once
        append(folder / "roles.csv", f"g, new{number}, role:Viewer, globex")
        apply(url, folder)
    assert not sql(url, "SELECT 1 FROM rolegate_revision WHERE user_id = 'eve'")
    with Embedded(folder, url, "database") as service:
        found = [doubts(service.client(), before, name) for name in ("acme", "globex")]
    assert found == [["plain_sql"], []]


def test_revisions_that_went_unread_leave_every_workspace_uncertain(folder, url):
    before = now()
    by_hand(url, "acme")
    by_hand(url, "initech")
    sql(url, "DELETE FROM rolegate_revision WHERE workspace <> 'initech'")
    with Embedded(folder, url, "database") as service:
        assert doubts(service.client(), before) == ["plain_sql"]


def test_pruning_matters_only_to_the_times_before_what_it_took(client, url):
    first = now()
    key = call(client, "CreateApiKey", name="k", workspace="acme", user="adam").key.id
    second = now()
    call(client, "RemoveMember", workspace="acme", user="adam")
    sql(url, "DELETE FROM rolegate_history WHERE action <> 'RemoveMember'")
    assert (doubts(client, first), doubts(client, first, "globex")) == (["pruned"], [])
    assert could(client, second) == (["adam", key, "olga", "tia"], [])
    sql(url, "UPDATE rolegate_history SET removed_events = '[]'")
    assert doubts(client, second) == ["pruned"]


def test_a_change_behind_the_triggers_backs_is_not_taken_for_none(postgres, folder):
    url = apply(postgres.new_database(), folder)
    with Embedded(folder, url, "database") as service:
        before = now()
        trigger = "ALTER TABLE casbin_rule {} TRIGGER rolegate_deleted"
        removal = "DELETE FROM casbin_rule WHERE v0 = 'adam'"
        sql(url, trigger.format("DISABLE"), removal, trigger.format("ENABLE ALWAYS"))
        assert doubts(service.client(), before) == ["tables_altered"]
        eventually(lambda: not doubts(service.client(), now()))
        before = now()
        sql(url, "TRUNCATE rolegate_history")
        assert doubts(service.client(), before) == ["pruned"]


@pytest.mark.parametrize(
    "statement", ["DELETE FROM rolegate_api_key", "UPDATE rolegate_api_key SET scopes = '[]'"]
)
def test_a_key_that_sql_changed_is_listed_as_it_was_recorded(client, url, statement):
    before = now()
    key = call(client, "CreateApiKey", name="k", workspace="acme", user="adam").key.id
    after = now()
    sql(url, statement)
    assert could(client, before) == (["adam", "olga", "tia"], [])
    assert could(client, after) == (["adam", key, "olga", "tia"], ["plain_sql"])


def test_a_former_workspace_is_looked_into_only_on_request(client):
    assert could(client, now() - timedelta(days=1)) == ([], ["before_history"])
    former = now()
    call(client, "DeleteWorkspace", workspace="acme")
    grant = {"address": HELP, "access": "ACCESS_WRITE"}
    call(client, "CreateWorkspace", workspace="acme", owner="ann", addresses=[grant])
    ann = {"on_behalf_of": {"user": "ann"}}
    assert could(client, former, **ann) == ([], [])
    assert could(client, former) == ([], ["before_workspace"])
    assert could(client, former, end_time=now(), **ann) == (["ann"], [])
    assert could(client, now(), **ann) == (["ann"], [])
    assert could(client, former, include_former=True) == (["adam", "olga", "tia"], [])
    with fails("INVALID_ARGUMENT", "include_former"):
        could(client, former, include_former=True, **ann)


def test_with_rules_in_files_only_the_keys_have_a_past(on_files):
    client = tenants.install(on_files).client()
    key = call(client, "CreateApiKey", name="k", workspace="acme", user="adam").key.id
    then = now()
    call(client, "RevokeApiKey", user="adam", id=key)
    assert could(client, then) == (["adam", key, "olga", "tia"], ["files"])
    ran = run("who-can", "send", "acme", "--at", "1m", "--policies", on_files.policies)
    assert (ran.code, ran.out.startswith("Uncertain: rules come from files")) == (2, True)


def test_a_date_means_any_time_of_that_day(client, url):
    acme = {"workspace": "acme", "user": "=1+1"}
    call(client, "SetMember", **acme, roles=["Member"])
    call(client, "GrantAddress", **acme, address=HELP, access="ACCESS_WRITE")
    key = call(client, "CreateApiKey", name="k", **acme, scopes={"permissions": ["send"]}).key.id
    ask = ("who-can", "send", "acme", HELP, "--database", url)
    assert [found["key_id"] for found in run(*ask, "--json").json["credentials"]] == [key]
    call(client, "RemoveMember", **acme)
    day = ("--at", str(history(client)[0].time.ToDatetime().date()))

    ran = run(*ask, *day, "--json")
    assert (ran.code, ran.json["uncertainties"][0]["code"]) == (2, "before_history")
    gone = ran.json["members"][0]
    assert (gone["user"], gone["from"] <= gone["to"]) == ("=1+1", True)
    assert f"key {key}" in run(*ask, *day).out
    note, *rows = csv.DictReader(io.StringIO(run(*ask, *day, "--csv").out))
    assert note["note"].startswith("uncertain: the complete history starts at")
    assert [(r["key or app"], r["scopes"]) for r in rows if r["user"] == "'=1+1"] == [
        ("", ""),
        (f"key {key}", "send"),
    ]
    assert run(*ask, "--at", "0m").code == 0
    for more, words in [
        (("--at", "2999-01-01"), "future"),
        (("--at", "9999-12-31"), "future"),
        (("--at", "3 January"), "--at takes"),
        (("--include-former",), "needs --at"),
    ]:
        assert words in run(*ask, *more).err
    assert 'did you mean "acme"' in run("who-can", "send", "acne", *ask[-2:], *day).err


def test_the_command_names_a_keys_owner_and_who_acted_with_what(services):
    service = tenants.install(services("grpc", "sqlite"))
    client = service.client()
    made = call(client, "CreateApiKey", workspace="acme", user="adam", name="=cmd()")
    by_key = {"on_behalf_of": {"token": made.token}}
    call(client, "SetMember", workspace="acme", user="@eve", roles=["Viewer"], **by_key)

    def shown(*flags):
        return run("history", "--server", service.address, *flags, ROLEGATE_ADMIN_TOKEN=ADMIN_TOKEN)

    ran = shown("--limit", "2")
    assert f"SetMember in acme by adam with key {made.key.id} (on their behalf" in ran.out
    assert f'  + adam: key {made.key.id} "=cmd()"' in ran.out
    assert "older entries" in ran.err
    (row,) = csv.DictReader(io.StringIO(shown("--csv", "--user", "@eve").out))
    assert (row["user"], row["line"]) == ("'@eve", "g, @eve, role:Viewer, acme")
    assert (row["actor"], row["actor's key"]) == ("adam", made.key.id)
