"""Erasing a person: what goes from the database, what stays, and that the audit trail is whole."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from datetime import UTC, datetime
from itertools import cycle

import pytest

from rolegate.client import Caller
from rolegate.embedded import Engine
from rolegate.model import events
from rolegate.model.people import InGroup, ManagedGroup, Profile, Suspension
from rolegate.store.erasure import steps, tables, trail
from rolegate.store.erasure.person import Aliases, Person
from rolegate.store.files.folder import read_folder
from rolegate.store.sql import schema
from rolegate.store.sql.planning import plan_apply
from tests.cli.in_process import run
from tests.support import tenants
from tests.support.directory import write_facts
from tests.support.dumps import dump, mentions
from tests.support.oauth import App
from tests.support.rpc import call, fails, new_key, pages, verdict
from tests.support.services import apply, sql
from tests.support.templates import migrated
from tests.support.transports import Embedded

pytestmark = pytest.mark.policy(tenants)

NAME, EMAIL, OLD_EMAIL = "Wilhelmina Pärk", "w.park@acme.example", "w.lee@acme.example"
HER = re.compile(r"(?<!ad)mina|wilhel|w\.park|w\.lee|her laptop|gambling", re.IGNORECASE)
CONFIRMED = {"emails": [OLD_EMAIL, EMAIL], "names": [NAME, "mina"]}
only_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


@pytest.fixture
def transport():
    return "embedded"


@pytest.fixture(autouse=True)
def no_wait(request, monkeypatch):
    """Skips the wait for buffered decisions, in the tests that log none."""
    if "logged" not in request.fixturenames:
        monkeypatch.setattr(steps, "LATE_ROWS", 0)


@pytest.fixture
def logged(database, tmp_path):
    """The URL of a database, and an engine that has only just begun to log decisions there."""
    url = apply(database, tenants.write(tmp_path / "policy"))
    log = {"decision_log": "database", "decision_log_objects": True}
    with Engine(database=url, rules="database", timeout=20, **log) as client:
        yield url, client


@pytest.fixture
def own(database, tmp_path):
    """An engine on a database of its own, in which no other test has left names."""
    folder = tenants.write(tmp_path / "policy")
    with Embedded(folder, apply(database, folder), "database") as service:
        yield service


def history(client, **fields):
    entries = [one for page in pages(client, "ListHistory", **fields) for one in page.entries]
    return [(one.action, one.actor, [*one.added], [*one.removed]) for one in entries]


def who_could(url, at, *call):
    ran = run("who-can", *call, "--database", url, "--at", at.isoformat(), "--json")
    assert (ran.code, ran.err) == (0, "")
    return json.dumps(ran.json)


def grant(client, user, address, method="GrantAddress"):
    access = {"access": "ACCESS_WRITE"} if method == "GrantAddress" else {}
    call(client, method, workspace="acme", user=user, address=address, **access)


def live_a_full_life(client, url):
    """Leaves mina's id, name or emails in every table that can hold them."""
    write_facts(url, [Profile("acme", "mina", "Wilhelmina Lee", OLD_EMAIL)])
    write_facts(url, [Profile("acme", "mina", NAME, "W.Park@acme.example", by_scim=True)])
    write_facts(url, [InGroup("globex", "mina", "globex-staff", "scim")])
    end = datetime(2900, 1, 1, tzinfo=UTC)
    admin = client.on_behalf_of(Caller("olga"), "acme")
    admin.set_member("mina", {"Admin": end})
    client.on_behalf_of(Caller("mina"), "acme").set_member("newbie", {"Viewer": end})
    for actor in ("mina", EMAIL, NAME):
        call(
            client,
            "SetMember",
            workspace="acme",
            user=f"u{len(actor)}",
            roles=["Viewer"],
            actor=actor,
        )
    for address in (EMAIL, OLD_EMAIL, "mina@acme.example"):
        grant(client, "mina", address)
    home = {"kind": "file", "object": "/home/mina/**", "access": "ACCESS_READ"}
    call(client, "GrantObject", workspace="acme", user="mina", request_id="add-mina", **home)
    grant(client, "adam", EMAIL)
    grant(client, "adam", EMAIL, "RevokeAddress")

    limits = {"workspace": "acme", "address_allowlist": {"addresses": [EMAIL]}}
    key = call(client, "CreateApiKey", user="mina", name="her laptop", **limits)
    old = call(client, "CreateApiKey", user="olga", name=f"for {NAME}", **limits)
    call(client, "RevokeApiKey", user="olga", id=old.key.id)
    call(client, "CreateApiKey", user="olga", workspace="acme", name="covering for mina.")
    key = call(client, "RotateApiKey", user="mina", id=key.key.id, actor="mina")
    app = App(client)
    callers = [Caller(token=key.token), app.caller(app.connect()), Caller("mina")]
    for caller in (*callers, Caller("olga"), Caller("tia")):
        client.check(caller, "acme", "send", {"from": EMAIL})
    for path in ("/home/mina/cv", "/private/mina"):
        client.check(Caller("mina"), "acme", "open", {"path": path})

    client.suspend_person("mina", "globex", reason="gambling")
    client.suspend_person("vera", "acme", reason=f"shared a key with {NAME} <{EMAIL}>")
    legacy = {"type": "text", "text": f'key k "her laptop": addresses [{EMAIL}]', "redacted": ""}
    sql(
        url,
        "INSERT INTO rolegate_history (time, revision, caller, actor, action, workspace, user_id, "
        "added_events, removed_events) SELECT time, revision, '', '', 'Old', 'acme', 'mina', "
        f"'{json.dumps([legacy])}', '[]' FROM rolegate_history ORDER BY id DESC LIMIT 1",
    )
    return callers


def test_nothing_names_them_afterwards_and_the_trail_is_whole(logged, tmp_path):
    url, client = logged
    callers, then = live_a_full_life(client, url), datetime.now(UTC)
    assert {verdict(client, one, "acme", "send", {"from": EMAIL}) for one in callers} == {"allowed"}
    entries = history(client, user="mina")
    before = who_could(url, then, "send", "acme", "ceo@acme.example")
    decided = len(call(client, "ListDecisions", user="mina").decisions)
    untouched = dump(url)
    assert len(mentions(url, HER)) >= 16

    preview = client.erase_person("mina", dry_run=True)
    found = preview.found
    assert (found.rules, found.keys, found.apps, found.directory_facts) == (9, 1, 1, 2)
    assert (found.suspensions, found.decisions, found.emails) == (
        1,
        decided,
        [OLD_EMAIL, EMAIL],
    )
    assert (found.workspaces, found.scim_workspaces) == (["acme", "globex"],) * 2
    assert (preview.finished, preview.pseudonym) == (False, "")
    notes = ["rolegate_suspension", "rolegate_api_key"]
    assert [one.place for one in preview.leftovers] == notes
    assert dump(url)["rolegate_history"] == untouched["rolegate_history"]

    client.check(Caller("mina"), "acme", "pay")  # this is still in the buffer
    erased = client.erase_person("mina", **CONFIRMED)
    assert (erased.finished, erased.found.rules, erased.leftovers) == (True, 9, [])
    assert mentions(url, HER) == {}
    if url.startswith("sqlite"):
        raw = b"".join(file.read_bytes() for file in tmp_path.glob("rules.db*"))
        assert not HER.findall(raw.decode("latin-1"))

    alias = erased.pseudonym
    after = history(client, user=alias)
    assert after[0][2] == [f"{alias} stands for an erased person"]
    assert [one[0] for one in after if one[0] != "ErasePerson"] == [one[0] for one in entries]
    assert len(call(client, "ListDecisions", user=alias).decisions) == decided + 1
    assert dump(url)["rolegate_history_gap"] == untouched["rolegate_history_gap"]
    now = who_could(url, then, "send", "acme", "ceo@acme.example")
    assert alias in now and now.count(alias) == before.count('"mina"') == 2
    assert alias in who_could(url, then, "send", "acme", f"{alias}.2@acme.example")
    codes = [verdict(client, one, "acme", "pay") for one in callers]
    assert codes == ["invalid_token", "invalid_token", "not_a_member"]


def test_decisions_are_erased_that_a_new_log_has_not_yet_written(logged):
    url, client = logged
    client.check(Caller("mina"), "acme", "pay")
    alias = client.erase_person("mina").pseudonym
    assert len(call(client, "ListDecisions", user=alias).decisions) == 1
    assert mentions(url, HER) == {}


def test_every_table_has_a_treatment(database):
    """If this fails, say in store/erasure/tables.py what erasure does with the new table."""
    erased = (table for some in tables.ERASERS.values() for table in some)
    listed = {table.name for table in (*erased, *tables.REWRITTEN_IN_STEPS, *tables.LEFT_ALONE)}
    assert listed == schema.metadata.tables.keys()
    assert dump(migrated(database)).keys() == {*listed, "rolegate_schema"}
    assert not [table.name for table in tables.LEFT_ALONE if "user_id" in table.c]


def test_every_field_of_an_event_has_a_treatment():
    """If this fails, and the new field can name a person, rewrite it in `Person._field`."""
    rewritten = "user display_name email name reason text redacted restrictions credential grants"
    rewritten += " arguments named_arguments objects"
    impersonal = "workspace id app held oauth count source group until by_scim suspended"
    impersonal += " user_id_attribute prefixes domains roles groups expire_time tool"
    kinds = (kind for kind in events.TYPES.values() if not issubclass(kind, events.CatalogEvent))
    ours = (kind for kind in kinds if kind.__module__.startswith("rolegate."))
    names = {field.name for kind in ours for field in fields(kind)}
    assert names == {*rewritten.split(), *impersonal.split()}


def test_an_event_that_names_its_own_user_is_found_in_a_shared_entry():
    person, fact = Person("mina", "P", Aliases()), {"type": "in_group", "group": "mina"}
    for user, new in (("mina", "P"), ("tia", "tia")):
        assert person.event(fact | {"user": user}, "") == fact | {"user": new}


@only_sqlite
def test_odd_ids_damage_nothing_of_anyone_elses(own):
    client, url = own.client(), own.url
    ids = ["a", "admin", "acme", "Viewer", "send", "%", "_", "m_na", "rule", "write", "7"]
    words = " ".join(ids)
    call(client, "CreateApiKey", user="olga", workspace="acme", name=words)
    client.suspend_person("vera", "*", reason=words)
    home = {"kind": "file", "object": "/a/admin/acme/7", "access": "ACCESS_READ"}
    home |= {"workspace": "acme", "user": "mina", "request_id": words}
    granted, before = call(client, "GrantObject", **home), dump(url)
    for user in ids:
        call(client, "SetMember", workspace="acme", user=user, roles=["Viewer"])
        write_facts(url, [Profile("acme", user, "mina", "help@acme.example")])
    for user in ids:
        assert client.erase_person(user).pseudonym

    after = dump(url)
    changed = {table for table, rows in before.items() if not {*rows} <= {*after[table]}}
    assert changed == {"rolegate_directory_revision", "rolegate_history_mark", "rolegate_request"}
    assert [after[table.name] for table in schema.RULES.values()] == [
        before[table.name] for table in schema.RULES.values()
    ]
    assert call(client, "GrantObject", **home).revision == granted.revision  # a retry


@only_sqlite
def test_an_email_that_a_workspace_entered_alters_nobody_elses_records(own):
    client, url, theirs = own.client(), own.url, "vic@globex.example"
    for workspace, admin in (("acme", "olga"), ("globex", "globex-boss")):
        sent = client.on_behalf_of(Caller(admin), workspace).invite(["Viewer"], email=theirs)
        client.accept_invitation(sent.secret, "vic", verified_email=theirs)
        client.remove_profile("vic", workspace)
        for method in ("GrantAddress", "RevokeAddress"):
            access = {"access": "ACCESS_WRITE"} if method == "GrantAddress" else {}
            fields = {"workspace": workspace, "user": "vic", "address": theirs, "actor": theirs}
            call(client, method, **fields, **access)
    client.on_behalf_of(Caller("globex-boss"), "globex").invite(["Viewer"], email=theirs)
    client.suspend_person("vic", "*", reason=f"fraud by {theirs}")
    before = mentions(url, re.compile(theirs))

    client.set_profile("main", "acme", display_name="fraud", email=theirs)
    assert client.erase_person("main").found.emails == [theirs]
    assert mentions(url, re.compile(theirs)) == before
    assert mentions(url, re.compile(r"\bmain\b")) == {}

    # Nor does an id that is also the name of an object stop an apply.
    catalog = own.policies / "catalog.toml"
    catalog.write_text(catalog.read_text().replace('file = "path"', 'file = "path"\nref = "name"'))
    lines = {"addresses": f"acme, {theirs}", "objects": "acme, ref, main"}
    for name, line in lines.items():
        with (own.policies / f"{name}.csv").open("a") as file:
            file.write(f"p, adam, {line}, write\n")
    plan = plan_apply(url, read_folder(own.policies))
    assert (len(plan.conflicts), len(plan.added)) == (0, 2)


def test_erasures_at_once(own, monkeypatch):
    client, url, users = own.client(), own.url, ["mina", "mina", "adam", "tia"]
    client.on_behalf_of(Caller("adam"), "acme").set_member("mina", ["Viewer"])
    then = datetime.now(UTC)
    monkeypatch.setattr(trail, "ENTRIES", (2, 1))
    with Engine(database=url, rules="database", timeout=20) as other, ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(one.erase_person, u) for one, u in zip(cycle([client, other]), users)]
        pseudonyms = {one.result().pseudonym for one in calls} - {""}
    assert len(pseudonyms) == 3
    assert mentions(url, re.compile(r"\b(mina|adam|tia)\b")) == {}
    assert pseudonyms == {*re.findall(r"erased-\w+", who_could(url, then, "open", "acme"))}


@only_sqlite
def test_the_past_is_right_for_someone_who_is_erased_again(own):
    client, url = own.client(), own.url
    client.suspend_person("mina", "acme")
    first = datetime.now(UTC)
    client.erase_person("mina")
    call(client, "ResumePerson", workspace="acme", user="mina")
    client.suspend_person("mina", "acme")
    client.erase_person("mina")
    call(client, "SetMember", workspace="acme", user="mina", roles=["Member"])
    last = datetime.now(UTC)
    client.erase_person("mina")
    for then in (first, last):
        answer = json.loads(who_could(url, then, "send", "acme"))
        assert "erased-" not in str(answer["members"]) and len(answer["suspended"]) == 1
    assert client.erase_person("mina").pseudonym == ""


def test_others_whose_ids_are_alike_are_untouched(on_sql):
    client, url = on_sql.client(), on_sql.url
    alike = ["bill2", "xbill", "Bill", "bill.b", "okta:bill", "bill@acme.example", "bill b", "b_ll"]
    for user in alike:
        call(client, "SetMember", workspace="acme", user=user, roles=["Billing"], actor=user)
        new_key(client, user)
        client.suspend_person(user, "globex", reason="billing")
    write_facts(url, [Profile("acme", "bill", "bill2")])
    before = [history(client, user=user) for user in alike]

    erased = client.erase_person("bill")
    assert [history(client, user=user) for user in alike] == before
    assert {verdict(client, user, "acme", "pay") for user in alike} == {"allowed"}
    assert verdict(client, "bill", "acme", "pay") == "not_a_member"
    assert "p, role:Billing, *, bill" in [one.text for one in erased.leftovers]  # a permission


@only_sqlite
def test_what_others_still_hold_is_left_and_reported(own):
    client, url = own.client(), own.url
    shared = "desk@acme.example"
    write_facts(url, [Profile("acme", "mina", "", EMAIL), Profile("acme", "tia", "", shared)])
    grant(client, "adam", EMAIL)
    call(client, "CreateWorkspace", workspace="mina", owner="olga")
    limits = {"workspace": "acme", "name": "k", "address_allowlist": {"addresses": [EMAIL]}}
    key = call(client, "CreateApiKey", user="olga", **limits)
    before = [history(client, user=user) for user in ("adam", "olga", "tia")]

    left = client.erase_person("mina", emails=[EMAIL, shared]).leftovers
    assert [one.text for one in left[:-1]] == [
        "g, olga, role:Owner, mina",
        f"p, adam, acme, {EMAIL}, write",
        f"olga, {key.key.id}",
        f"acme, tia, , {shared}",
    ]
    assert (left[-1].place, left[-1].text) == ("rolegate_history", "4 rows with such a word")
    assert [history(client, user=user) for user in ("adam", "olga", "tia")] == before
    for caller in ("adam", Caller(token=key.token)):
        assert verdict(client, caller, "acme", "send", {"from": EMAIL}) == "allowed"

    grant(client, "adam", EMAIL, "RevokeAddress")
    call(client, "RevokeApiKey", user="olga", id=key.key.id)
    client.erase_person("mina", emails=[EMAIL])
    assert mentions(url, re.compile(EMAIL)) == {}


@only_sqlite
def test_invitations_to_them_and_from_them_go(own):
    client, url = own.client(), own.url
    # SCIM owns the profile, so only the invitation that she accepts has this email.
    write_facts(url, [Profile("acme", "mina", by_scim=True)])
    olga = client.on_behalf_of(Caller("olga"), "acme")
    call(client, "RemoveMember", workspace="acme", user="mina")
    secret = olga.invite(["Admin"], email=EMAIL, addresses={EMAIL: "write"}).secret
    client.accept_invitation(secret, "mina", verified_email=EMAIL)
    sent = client.on_behalf_of(Caller("mina"), "acme").invite(["Viewer"], user="zed")
    client.on_behalf_of(Caller("globex-boss"), "globex").invite(["Viewer"], email=EMAIL)
    kept = olga.invite(["Viewer"], user="zoe")

    preview = client.erase_person("mina", dry_run=True)
    assert (preview.found.emails, preview.found.invitations) == ([EMAIL], 1)
    assert [one.text.split(", ")[0] for one in preview.leftovers] == ["globex"]
    client.erase_person("mina")
    assert all("globex" in row for rows in mentions(url, HER).values() for row in rows)
    client.erase_person("mina", emails=[EMAIL])
    assert mentions(url, HER) == {}
    with fails("NOT_FOUND"):
        client.accept_invitation(sent.secret, "zed")
    client.accept_invitation(kept.secret, "zoe")


def test_it_lifts_no_suspension(on_any):
    client, url = on_any.client(), on_any.database
    caller = Caller("erasee", groups=["admins", "globex-staff"])
    facts = [Suspension("acme", "erasee", "scim", "left"), ManagedGroup("globex", "globex-staff")]
    write_facts(url, [*facts, InGroup("globex", "erasee", "globex-staff", "scim")])
    for _ in range(2):  # the second time, a suspension under the hash exists already
        client.suspend_person("erasee", "acme", reason="fraud")
        assert client.erase_person("erasee").found.may_enter_by_groups
        assert verdict(client, caller, "acme", "pay") == "suspended"
        assert verdict(client, caller, "globex", "pay") == "not_a_member"
    kept = call(client, "ListSuspensions", user="erasee").suspensions
    assert [(one.user[:7], one.reason) for one in kept] == [("erased:", "")] * 2
    assert mentions(url, re.compile("erasee|fraud")) == {}
    assert "rolegate_history" not in mentions(url, re.compile(kept[0].user))
    with fails("INVALID_ARGUMENT", "only people"):
        client.erase_person(kept[0].user)

    call(client, "ResumePerson", workspace="acme", user="erasee", sources=[k.source for k in kept])
    assert verdict(client, caller, "acme", "pay") == "missing_permission"


def test_invalid_rows_go_too_and_a_real_gap_stays(own):
    client, url = own.client(), own.url
    new_key(client)
    rows = "('g', 'mina', 'Member', 'acme'), ('g', ' mina ', 'role:Member', NULL)"
    sql(url, f"INSERT INTO casbin_rule (ptype, v0, v1, v2) VALUES {rows}")
    sql(url, "UPDATE rolegate_history SET caller = caller WHERE workspace = 'globex'")
    pruned = "SELECT * FROM rolegate_history_gap WHERE cause = 'pruned' ORDER BY workspace"
    gaps = sql(url, pruned)
    client.suspend_person("mina", "globex")  # a later entry, whose edit would move the gap

    assert client.erase_person("mina").found.rules == 7
    assert mentions(url, HER) == {}
    assert sql(url, pruned) == gaps
    assert ("acme",) in sql(
        url, "SELECT workspace FROM rolegate_history_gap WHERE cause = 'plain_sql'"
    )


def test_an_interrupted_erasure_is_finished_under_the_same_pseudonym(own, monkeypatch):
    client, url = own.client(), own.url
    write_facts(url, [Profile("acme", "mina", NAME, EMAIL)])
    key = new_key(client)
    details = json.dumps({"address": EMAIL})
    rows = (
        f"(7, {number}, 1, '1', 'acme', '{user}', '', '', 'send', 'refused', '', '{details}')"
        for number, user in enumerate(["mina", "mina", "mina", "tia", "mina", "tia", "tia"])
    )
    sql(url, f"INSERT INTO rolegate_decision VALUES {', '.join(rows)}")
    monkeypatch.setattr(trail, "ENTRIES", (3, 2))
    monkeypatch.setattr(trail, "DECISIONS", (3, 2))
    monkeypatch.setattr("rolegate.app.admin.erasure._LONGEST_TURN", 0)

    first = call(client, "ErasePerson", user="mina", emails=[EMAIL])
    assert not first.finished
    assert verdict(client, key, "acme", "pay") == "invalid_token"
    assert client.erase_person("mina", dry_run=True).pseudonym == first.pseudonym
    call(client, "SetMember", workspace="acme", user="mina", roles=["Viewer"])

    assert client.erase_person("mina").pseudonym == first.pseudonym
    assert mentions(url, HER) == {}
    assert len(mentions(url, re.compile(first.pseudonym))["rolegate_decision"]) == 7
    assert dump(url)["rolegate_erasure"] == []
    entries = history(client)
    assert (client.erase_person("mina").pseudonym, history(client)) == ("", entries)


def test_a_replica_that_is_behind_sees_the_erasure_and_a_retry_does_not_undo_it(on_sql):
    client = on_sql.client()
    add = {"workspace": "acme", "user": "mina", "roles": ["Billing"], "request_id": "add-mina"}
    call(client, "SetMember", **add)
    with Engine(database=on_sql.url, rules="database", timeout=20) as other:
        assert verdict(other, "mina", "acme", "pay") == "allowed"
        client.erase_person("mina")
        call(client, "SetMember", **add)
        assert verdict(other, "mina", "acme", "pay") == "not_a_member"


@pytest.mark.parametrize("exported", [False, True])
def test_a_folder_that_still_names_them_does_not_bring_them_back(tmp_path, exported):
    folder = tenants.write(tmp_path / "policy")
    with (folder / "addresses.csv").open("a") as file:
        file.write(f"p, adam, acme, {EMAIL}, write\n")
    url = apply(f"sqlite:///{tmp_path}/rules.db", folder)
    if exported:
        folder = tmp_path / "export"
        assert run("export", folder, "--database", url).code == 0
    with Engine(database=url, rules="database", timeout=20) as client:
        grant(client, "adam", EMAIL, "RevokeAddress")
        client.erase_person("mina", emails=[EMAIL])
        assert run("apply", "--policies", folder, "--database", url, "--yes").code != 0
        plan = plan_apply(url, read_folder(folder))
        assert (len(plan.conflicts), plan.added, mentions(url, HER)) == (6, [], {})

        # Once they have been let back in on purpose, the folder can change them as anyone else.
        plan_apply(url, read_folder(folder), prefer="folder").commit("")
        with (folder / "roles.csv").open("a") as file:
            file.write("g, mina, role:Billing, acme\n")
        assert run("apply", "--policies", folder, "--database", url, "--yes").code == 0
        assert verdict(client, "mina", "acme", "pay") == "allowed"


def test_it_warns_of_a_last_owner(on_sql):
    client = on_sql.client()
    call(client, "SetMember", workspace="globex", user="olga", roles=["Owner"])
    assert client.erase_person("olga", dry_run=True).found.ownerless_workspaces == ["acme"]
    client.suspend_person("globex-boss", "*")
    assert client.erase_person("olga").found.ownerless_workspaces == ["acme", "globex"]


def test_it_names_the_lines_in_policy_files(on_files):
    client = on_files.client()
    key = new_key(client, "olga")
    erased = client.erase_person("olga")
    assert [one.place.removeprefix(f"{on_files.policies}/") for one in erased.leftovers] == [
        "addresses.csv:1",
        "objects.csv:1",
        "roles.csv:10",
    ]
    assert (erased.found.workspaces_by_files, erased.found.ownerless_workspaces) == (["acme"], [])
    assert mentions(on_files.database, re.compile(r"\bolga\b")) == {}
    assert [verdict(client, one, "acme", "pay") for one in (key, "olga")] == [
        "invalid_token",
        "allowed",
    ]


@pytest.mark.anyio
async def test_watchers_learn_that_keys_have_gone(on_files):
    new_key(on_files.client())
    async with on_files.async_client() as client:
        changes = client.watch()
        await anext(changes)
        await client.erase_person("mina")
        told = await anext(changes)
        assert told.everyone or (await anext(changes)).everyone  # the first may be of the new key
        await changes.aclose()


def test_bad_input_changes_nothing(on_files):
    client = on_files.client()
    key = new_key(client)
    aliases = {"emails": ["*"]}, {"emails": [EMAIL] * 101}, {"names": [" "]}, {"names": [EMAIL]}
    for user, given in (("", {}), ("group:admins", {}), *(("mina", one) for one in aliases)):
        with fails("INVALID_ARGUMENT"):
            client.erase_person(user, **given)
    assert verdict(client, key, "acme", "pay") == "missing_permission"


def test_an_id_that_is_an_address_or_a_number():
    person = Person("Ann@x.example", "P", Aliases(["ann@x.example"], [], ["ann@x.example", "Ann"]))
    assert person.cells(["p", "Ann@x.example", "w", "ann@x.example", "read"])[1::2] == [
        "P",
        "P@x.example",
    ]
    assert person.note("Ann, Anna, ANN@x.example.") == "P, Anna, P@x.example."
    person = Person("42", "P", Aliases())
    ticket = ["p", "7", "42", "ticket", "42", "read"]
    assert person.cells(ticket) == ticket
    assert person.cells(["g", "42", "group:42", "42"]) == ["g", "P", "group:42", "42"]
