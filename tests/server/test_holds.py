"""Keys and apps go on hold when their owner leaves, and stay so when the user id comes back."""

import random
import shutil
import sqlite3
import threading
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from rolegate.client import Caller, Unavailable
from rolegate.embedded import Engine
from rolegate.store.files import partial_save
from rolegate.store.files.source import FileSource
from rolegate.store.membership import in_database, in_folder
from rolegate.store.sql.database import Database
from tests.support import tenants
from tests.support.oauth import App
from tests.support.policies import edit
from tests.support.processes import eventually
from tests.support.rpc import call, fails, new_key, verdict
from tests.support.services import apply, sql

MINA = "g, mina, role:Member, acme\n"
VERA = "g, vera, role:Viewer, acme\n"
KIM = "g, kim, role:Viewer, acme\n"
NO_MINA = tenants.ROLES.replace(MINA, "")
KEY_HELD, APP_HELD = "invalid_token", "workspace_not_allowed"
INSERT = "INSERT INTO casbin_rule (ptype, v0, v1, v2) VALUES "


@pytest.fixture
def transport():
    return "embedded"


@pytest.fixture
def folder(tmp_path):
    return tenants.write(tmp_path / "policies")


@pytest.fixture
def start(folder, tmp_path):
    """Starts an engine on the folder. All of them share one database."""
    return lambda: Engine(folder, database=f"sqlite:///{tmp_path}/rolegate.db")


def on_rules(url):
    return Engine(database=url, rules="database")


def reads(client, caller, workspace="acme"):
    """For anyone who may read, the only obstacle is then the missing argument."""
    code = verdict(client, caller, workspace, "open", {})
    return "allowed" if code == "object_required" else code


def save(folder, text):
    (folder / "draft").write_text(text)
    (folder / "draft").replace(folder / "roles.csv")


def publish(service, text):
    save(service.policies, text)
    if service.url:
        apply(service.url, service.policies)
    else:
        reads(service.client(), "olga")


def holds(client, workspace="acme"):
    listed = call(client, "ListCredentials", workspace=workspace).credentials
    return {one.user: one.hold.id for one in listed if one.hold.id}


def test_held_in_one_workspace_until_the_owner_restores_them(on_any):
    client = tenants.install(on_any).client()
    key, app, other = new_key(client), App(client), new_key(client, "vera")
    tokens = app.connect(workspaces=["acme", "globex"])
    publish(on_any, tenants.ROLES.replace(MINA, ""))
    (listed,) = call(client, "ListApiKeys", user="mina").keys
    with fails("FAILED_PRECONDITION", "not a member"):
        call(client, "RestoreApiKey", user="mina", id=listed.id)
    publish(on_any, tenants.ROLES)
    fresh = new_key(client)

    key = Caller(token=call(client, "RotateApiKey", user="mina", id=listed.id).token)
    issued = Caller(token=call(client, "IssueAppToken", user="mina", app=app.id).token)
    of_app = app.caller(tokens), app.caller(app.refresh(tokens)), issued, Caller("mina", app=app.id)
    assert (reads(client, key), client.check(key, "acme", "pay").user) == (KEY_HELD, "")
    assert {(reads(client, c), reads(client, c, "globex")) for c in of_app} == {
        (APP_HELD, "allowed")
    }
    assert reads(client, fresh) == reads(client, other) == "allowed"
    assert list(app.approval().holds) == [listed.hold] and listed.hold.workspace == "acme"
    holders = call(client, "WhoCan", workspace="acme", tool="send").holders
    assert len([one for one in holders if one.key_id or one.app]) == 1
    explained = call(client, "Explain", workspace="acme", user="mina", app=app.id, tool="pay")
    refusals = [client.check(caller, "acme", "pay").refusal for caller in (key, issued)]
    for refusal, code in zip(
        [*refusals, explained.refusal], [KEY_HELD, APP_HELD, APP_HELD], strict=True
    ):
        assert (
            refusal.code == code and "on hold" in refusal.message and "restore" in refusal.message
        )

    for changed in (True, False):
        assert call(client, "RestoreApiKey", user="mina", id=listed.id).changed == changed
        restored = call(client, "RestoreApp", user="mina", app=app.id, workspace="acme")
        assert restored.changed == changed
    assert {reads(client, caller) for caller in (key, *of_app)} == {"allowed"}
    entries = call(client, "ListHistory", workspace="acme", user="mina").entries
    (placed,) = (entry for entry in entries if entry.action == "HoldCredentials")
    assert [line.split()[:2] for line in placed.added] == [["held", "app"], ["held", "key"]]
    assert [entry.action for entry in entries[:2]] == ["RestoreApp", "RestoreApiKey"]


def test_consenting_again_revives_no_held_token(on_files):
    client = tenants.install(on_files).client()
    app = App(client)
    alone, both = app.connect(), app.connect(workspaces=["acme", "globex"])
    publish(on_files, tenants.ROLES.replace(MINA, ""))
    publish(on_files, tenants.ROLES)
    new = app.connect(workspaces=["acme", "globex"])
    assert not call(client, "RestoreApp", user="mina", app=app.id, workspace="acme").changed
    found = [reads(client, app.caller(tokens)) for tokens in (new, alone, both, app.refresh(both))]
    assert found == ["allowed", "invalid_token", APP_HELD, APP_HELD]


def test_an_admin_restores_what_one_edit_held_within_their_limits(on_sql):
    client = tenants.install(on_sql).client()
    keys = {user: new_key(client, user) for user in ("mina", "vera", "bill", "tia", "adam")}
    call(client, "CreateApiKey", user="mina", workspace="globex", name="k")
    sql(on_sql.url, "DELETE FROM casbin_rule WHERE v0 = 'adam'")
    apply(on_sql.url, on_sql.policies)
    sql(on_sql.url, "DELETE FROM casbin_rule WHERE v0 IN ('mina', 'vera', 'bill', 'tia')")
    publish(on_sql, tenants.ROLES.replace(VERA, ""))
    held = holds(client)
    hold = held["mina"]
    assert [user for user in held if held[user] != hold] == ["adam"]
    assert len(call(client, "ListCredentials", workspace="acme", hold_id=hold).credentials) == 4

    for caller, code in (
        (keys["adam"], KEY_HELD),
        (new_key(client, "olga"), "beyond_own_access"),
        (Caller("mina"), "missing_permission"),
    ):
        with tenants.refused(code):
            client.on_behalf_of(caller, "acme").restore_credentials("adam")
    adam = client.on_behalf_of(Caller("adam"), "acme")
    with tenants.refused("beyond_own_access"):
        adam.restore_credentials("bill")
    with fails("FAILED_PRECONDITION", "not a member"):
        adam.restore_credentials("vera")
    with fails("INVALID_ARGUMENT", "set user"):
        adam.restore_credentials()
    done = adam.restore_credentials(hold_id=hold)
    assert (done.restored, done.still_held) == (2, 2)
    assert (adam.history()[0].action, adam.history()[0].actor) == ("RestoreCredentials", "adam")
    assert ([*holds(client)], [*holds(client, "globex")]) == (["adam", "bill", "vera"], ["mina"])
    assert call(client, "RestoreCredentials", hold_id=hold).restored == 2
    assert ([*holds(client)], holds(client, "globex")) == (["adam", "vera"], {})
    assert reads(client, keys["mina"]) == "allowed"


def test_a_change_of_role_holds_nothing_and_leaving_a_group_does(on_sql):
    client = tenants.install(on_sql).client()
    olga = client.on_behalf_of(Caller("olga"), "acme")
    olga.add_to_group("kim", "admins")
    kim, mina, vera = (new_key(client, user) for user in ("kim", "mina", "vera"))
    olga.set_member("mina", ["Viewer"])
    sql(on_sql.url, "UPDATE casbin_rule SET v1 = 'role:Member' WHERE v0 = 'vera'")
    olga.remove_from_group("kim", "admins")
    olga.add_to_group("kim", "admins")
    assert [reads(client, key) for key in (kim, mina, vera)] == [KEY_HELD, "allowed", "allowed"]


def test_the_past_knows_when_a_key_was_on_hold(on_sql):
    client = tenants.install(on_sql).client()
    key = call(client, "CreateApiKey", user="mina", workspace="acme", name="k").key.id

    def could(time):
        found = call(client, "WhoCan", workspace="acme", tool="send", time=time)
        assert not any(key in doubt.message for doubt in found.uncertainties)
        return key in [one.key_id for one in found.holders]

    times = [datetime.now(UTC)]
    for step in ("restore", "revoke"):
        publish(on_sql, tenants.ROLES.replace(MINA, ""))
        publish(on_sql, tenants.ROLES)
        assert holds(client)
        times.append(datetime.now(UTC))
        call(client, f"{step.title()}ApiKey", user="mina", id=key)
        times.append(datetime.now(UTC))
    assert [*map(could, times)] == [True, False, True, False, False]


def test_plain_sql_that_nobody_saw_holds_exactly_those_who_were_out(database, folder):
    users, chance = [f"u{number}" for number in range(24)], random.Random(5)
    rows = [("g", user, role, "acme") for user in users for role in ("role:Own", "group:g")]
    rows += [("g", user, "role:Viewer", "acme") for user in users]
    shared = [("p", "role:Own", "acme", "read"), ("g", "group:g", "role:Viewer", "acme")]
    sql(apply(database, folder), INSERT + ", ".join(map(str, rows + shared)))
    with on_rules(database) as engine:
        keys = {user: new_key(engine, user) for user in users}

    stored, out = {*rows, *shared}, set()
    with Database(database) as opened, opened.engine.connect() as connection:
        for row in [*chance.choices(rows + shared * 2, k=90), None]:
            if row in stored:
                where = f"(ptype, v0, v1, v2) = {row}"
                connection.exec_driver_sql(f"DELETE FROM casbin_rule WHERE {where}")
                stored.remove(row)
            else:  # at the end, everything comes back
                back = [row] if row else {*rows, *shared} - stored
                connection.exec_driver_sql(INSERT + ", ".join(map(str, back)))
                stored.update(back)
            connection.commit()
            gives = {"role:Viewer", *(row[1] for row in shared if row in stored)}
            out |= set(users) - {row[1] for row in stored if row[2] in gives}
    assert 0 < len(out) < len(users)
    with on_rules(database) as engine:
        assert {user for user in users if reads(engine, keys[user]) == KEY_HELD} == out
    assert sql(database, "SELECT count(*) FROM rolegate_undo") == [(0,)]


@pytest.mark.parametrize(
    ("away", "back"),
    [
        (
            "UPDATE casbin_rule SET v0 = 'x' || v0 WHERE v0 IN ('vera', 'role:Viewer')",
            "DELETE FROM casbin_rule WHERE v0 = 'xvera'",
        ),
        ("DELETE FROM casbin_rule WHERE v0 = 'role:Viewer'", "SELECT 1"),
        (
            "UPDATE rolegate_catalog SET text = "
            """replace(replace(text, 'read =', 'see ='), '["read"]', '["see"]')""",
            "SELECT 1",
        ),
    ],
)
def test_the_very_next_check_knows_of_plain_sql(on_sql, away, back):
    client = tenants.install(on_sql).client()
    vera, bill = new_key(client, "vera"), new_key(client, "bill")
    assert reads(client, vera) == "allowed"
    sql(on_sql.url, away)
    sql(on_sql.url, back)
    apply(on_sql.url, on_sql.policies)
    assert (reads(client, vera), verdict(client, bill, tool="pay")) == (KEY_HELD, "allowed")


def test_rows_that_are_replaced_at_once_hold_nobody(on_sql):
    client = tenants.install(on_sql).client()
    mina, vera = new_key(client), new_key(client, "vera")
    if on_sql.url.startswith("sqlite"):
        replace = "REPLACE INTO casbin_rule (ptype, v0, v1, v2) VALUES "
        sql(on_sql.url, replace + "('g', 'mina', 'role:Member', 'acme')")
        replace = "REPLACE INTO casbin_rule (id, ptype, v0, v1, v2) SELECT id, ptype, 'x', v1, v2"
        sql(on_sql.url, f"{replace} FROM casbin_rule WHERE v0 = 'vera'")
    else:
        copy = "CREATE TEMP TABLE kept AS SELECT * FROM casbin_rule WHERE v0 <> 'vera'"
        sql(on_sql.url, copy, "TRUNCATE casbin_rule", "INSERT INTO casbin_rule TABLE kept")
    sql(on_sql.url, "DELETE FROM rolegate_catalog")  # an outage
    apply(on_sql.url, on_sql.policies)
    assert (reads(client, mina), reads(client, vera)) == ("allowed", KEY_HELD)


def test_a_writer_in_the_way_holds_up_only_those_who_left(tmp_path, folder):
    url = apply(f"sqlite:///{tmp_path}/rules.db", folder)
    with on_rules(url) as engine:
        mina, vera = new_key(engine), new_key(engine, "vera")
        with closing(sqlite3.connect(tmp_path / "rules.db", isolation_level=None)) as other:
            other.executescript(
                f"""BEGIN IMMEDIATE; DELETE FROM casbin_rule WHERE v0 IN ('vera', 'role:Billing');
                {INSERT} ('g', 'vera', 'role:Viewer', 'acme'); COMMIT; BEGIN IMMEDIATE"""
            )
            assert reads(engine, mina) == "allowed"
            with pytest.raises(Unavailable):
                engine.check(vera, "acme", "pay", timeout=0.2)
        assert reads(engine, vera) == KEY_HELD


def test_an_end_that_passes_while_nothing_runs_holds(tmp_path, folder, start):
    url = apply(f"sqlite:///{tmp_path}/rules.db", folder)
    with start() as on_folder, on_rules(url) as on_database:
        keys = new_key(on_folder), new_key(on_database)
        end = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=2)
        edit(folder / "roles.csv", MINA, f"g2, mina, role:Member, acme, {end:%FT%TZ}\n")
        apply(url, folder)
    eventually(lambda: datetime.now(UTC) > end + timedelta(seconds=0.2))
    save(folder, tenants.ROLES)
    with start() as on_folder, on_rules(apply(url, folder)) as on_database:
        assert reads(on_folder, keys[0]) == reads(on_database, keys[1]) == KEY_HELD


def test_an_end_holds_when_it_comes_unless_it_was_moved_in_time(on_any, monkeypatch):
    client = tenants.install(on_any).client()
    timed = "g2, kim, role:Viewer, acme, 2800-01-01\ng2, lee, role:Viewer, acme, {}-01-01\n"
    publish(on_any, timed.format(2800) + tenants.ROLES)
    kim, lee = new_key(client, "kim"), new_key(client, "lee")
    publish(on_any, timed.format(2890) + tenants.ROLES)
    assert not holds(client)
    for module in (in_folder, in_database):
        monkeypatch.setattr(module, "now", lambda: datetime(2850, 1, 1, tzinfo=UTC))
    assert [*holds(client)] == ["kim"]
    assert (reads(client, kim), reads(client, lee)) == (KEY_HELD, "allowed")


def test_an_engine_that_closes_while_it_reads_an_edit_still_holds(folder, start, monkeypatch):
    reading, load = threading.Event(), FileSource._load

    def slow_load(source):
        reading.set()
        time.sleep(0.2)
        load(source)

    with start() as engine:
        key = new_key(engine)
        monkeypatch.setattr(FileSource, "_load", slow_load)
        save(folder, NO_MINA)
        assert reading.wait(30)
    monkeypatch.undo()
    save(folder, tenants.ROLES)
    with start() as engine:
        assert reads(engine, key) == KEY_HELD


def test_an_edit_while_nothing_runs_holds_for_good(folder, start):
    with start() as engine:
        key = new_key(engine)
    edit(folder / "roles.csv", MINA, "")
    start().close()
    save(folder, tenants.ROLES)
    with start() as engine:
        assert reads(engine, key) == KEY_HELD


def test_a_hold_counts_on_a_replica_that_never_saw_the_edit(folder, services):
    service = tenants.install(services("grpc", "files"))
    other = service.client()
    with Engine(folder, database=service.database) as engine:
        key = new_key(engine)
        assert reads(other, key) == "allowed"
        edit(folder / "roles.csv", MINA, "")
        assert reads(engine, key) == reads(other, key) == KEY_HELD
    assert call(other, "RestoreCredentials", workspace="acme", user="mina").restored == 1
    assert reads(other, key) == "allowed"


def test_a_broken_or_half_saved_folder_holds_nobody(folder, start):
    roles, whole = folder / "roles.csv", f"# ---\n{tenants.ROLES}# ---\n"
    roles.write_text(whole)
    with start() as engine:
        key = new_key(engine)
        cut = whole.index(MINA)
        for write, text in (
            (roles.write_text, ""),
            (roles.write_text, whole[:cut]),
            (roles.write_text, whole[: whole.index("g, olga")]),
            (roles.write_text, whole),
            (roles.write_text, whole[: cut + 6]),
            (roles.write_text, whole),
            (lambda text: save(folder, text), whole.replace("mina, role:Member", "mina, role:Mem")),
            (lambda text: save(folder, text), whole.replace(MINA, "g, mina, role:Member acme\n")),
        ):
            write(text)
            assert text == whole or reads(engine, key) == "not_a_member"
        roles.unlink()
        with fails("UNAVAILABLE"):
            reads(engine, key)
        assert not holds(engine)
        roles.write_text(whole)
        assert reads(engine, key) == "allowed"


@pytest.mark.parametrize(
    "text",
    [
        "nonsense\n" + NO_MINA,
        "g, romina, role:Viewer acme\n" + NO_MINA,
        NO_MINA.replace("mina, role:GlobexClerk, globex", "mina, role:GlobexClerk globex"),
        NO_MINA.removesuffix(", globex\n") + " globex\n",
        "",
    ],
    ids=["nobody's", "a longer name's", "another workspace's", "the last", "all gone"],
)
def test_a_removal_counts_while_another_line_is_wrong(folder, start, text):
    with start() as engine:
        key = new_key(engine)
        save(folder, text)
        assert reads(engine, key) == KEY_HELD


def test_a_folder_holds_nobody_whom_only_the_databases_rules_have(folder, tmp_path, start):
    with on_rules(apply(f"sqlite:///{tmp_path}/rolegate.db", folder)) as service:
        call(service, "SetMember", workspace="acme", user="kim", roles=["Viewer"])
        key = new_key(service, "kim")
        for text in (tenants.ROLES, KIM + tenants.ROLES):
            save(folder, text)
            start().close()
            assert reads(service, key) == "allowed"


def test_another_folder_holds_a_key_only_when_its_owners_id_appears_there(
    folder, database, tmp_path, caplog
):
    with Engine(folder, database=database) as engine:
        key = new_key(engine)
        save(other := tenants.write(tmp_path / "other"), NO_MINA)
        Engine(other, database=database).close()
        assert reads(engine, key) == "allowed"
    with Engine(folder, database=database) as engine:
        assert reads(engine, key) == "allowed"
    Engine(other, database=database).close()
    with Engine(tenants.write(tmp_path / "next"), database=database) as engine:
        assert reads(engine, key) == KEY_HELD
        (said,) = (line for line in caplog.messages if "on hold" in line)
        assert "count=1" in said and f"credentials restore --hold {holds(engine)['mina']}" in said


def test_a_replica_that_starts_on_an_older_copy_holds_no_newer_key(folder, tmp_path, start):
    with (
        start() as lagging,
        Engine(
            tenants.write(tmp_path / "newer"), database=f"sqlite:///{tmp_path}/rolegate.db"
        ) as engine,
    ):
        save(tmp_path / "newer", KIM + tenants.ROLES)
        key = new_key(engine, "kim")
        start().close()
        # As if the two copies had one path, on two machines.
        new_key(lagging)
        same = "SELECT folder FROM rolegate_sighting WHERE user_id = 'mina'"
        sql(f"sqlite:///{tmp_path}/rolegate.db", f"UPDATE rolegate_sighting SET folder = ({same})")
        start().close()
        save(folder, KIM + tenants.ROLES)
        assert reads(engine, key) == reads(lagging, key) == "allowed"


def test_an_older_folder_that_is_put_back_while_nothing_runs_holds(folder, tmp_path, start):
    older = shutil.copytree(folder, tmp_path / "older")
    save(folder, KIM + tenants.ROLES)
    with start() as engine:
        key = new_key(engine, "kim")
    shutil.rmtree(folder)
    older.rename(folder)
    with start() as engine:
        assert reads(engine, key) == KEY_HELD


def test_a_move_to_a_database_goes_by_the_rules_that_were_in_force(folder, database, tmp_path):
    draft = tenants.write(tmp_path / "draft")
    with Engine(folder, database=apply(database, draft)) as engine:
        save(folder, KIM + tenants.ROLES)
        keys = [new_key(engine, user) for user in ("kim", "mina", "vera")]
        for text in (NO_MINA, KIM + tenants.ROLES.replace(VERA, "")):
            save(draft, text)
            apply(database, draft)
    on_rules(database).close()
    with on_rules(apply(database, folder)) as engine:
        assert [reads(engine, key) for key in keys] == ["allowed", "allowed", KEY_HELD]
        for source in (draft, folder):
            save(draft, NO_MINA)
            apply(database, source)
        assert reads(engine, keys[0]) == reads(engine, keys[1]) == KEY_HELD


@pytest.mark.parametrize("then", ["stillness", "another edit", "a stop"])
def test_a_last_line_that_goes_counts_once_the_save_is_known_to_be_whole(
    folder, start, monkeypatch, then
):
    roles = folder / "roles.csv"
    roles.write_text(tenants.ROLES + "g, kim, role:Viewer, acme\n")
    for module in (partial_save, in_folder):
        monkeypatch.setattr(module, "STILL", 0.1 if then == "stillness" else 600)
    with start() as engine:
        key = new_key(engine, "kim")
        roles.write_text(tenants.ROLES)
        assert reads(engine, "kim") == "not_a_member"
        if then == "stillness":
            eventually(lambda: holds(engine))
        elif then == "another edit":
            assert not holds(engine)
            roles.write_text("g, kim, role:Viewer, acme\n" + tenants.ROLES)
            assert reads(engine, key) == KEY_HELD
    save(folder, tenants.ROLES + "g, kim, role:Viewer, acme\n")
    with start() as engine:
        assert reads(engine, key) == KEY_HELD


def test_a_removal_right_after_that_of_the_last_line_holds_at_once(folder, start, monkeypatch):
    roles = folder / "roles.csv"
    roles.write_text(tenants.ROLES + KIM)
    for module in (partial_save, in_folder):
        monkeypatch.setattr(module, "STILL", 600)
    with start() as engine:
        roles.write_text(tenants.ROLES)
        key = new_key(engine)
        roles.write_text(NO_MINA)
        removed = reads(engine, key)
        roles.write_text(NO_MINA + MINA)
        assert (removed, reads(engine, key)) == (KEY_HELD, KEY_HELD)
