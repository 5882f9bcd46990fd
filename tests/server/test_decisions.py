"""`--decision-log database` and ListDecisions, on SQLite and PostgreSQL."""

import json
import random
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import combinations
from pathlib import Path
from time import time_ns

import psycopg
import pytest

from rolegate.app.logs import database_log
from rolegate.client import Caller, InvalidRequest, Unavailable
from rolegate.embedded import Engine
from rolegate.store.shipped import SHIPPED
from rolegate.store.sql import database as sql_database
from rolegate.store.sql import decision_reader
from rolegate.store.sql.database import Database
from rolegate.store.sql.decisions import DAY, add
from rolegate.v1 import common_pb2, policy_pb2
from tests.support import company, tenants
from tests.support.metrics import scrape
from tests.support.processes import clean_env, eventually
from tests.support.rpc import SUPPORT, call, fails, pages
from tests.support.services import apply, sql
from tests.support.tenants import refused

MINA, OLGA = Caller("mina"), Caller("olga")
SECRET = "rgk_" + "a" * 43
KEEP = ("--decision-log", "database")


@pytest.fixture
def url(database, tmp_path):
    return apply(database, tenants.write(tmp_path / "tenants"))


def keeping(url, **more):
    return Engine(database=url, rules="database", decision_log="database", timeout=20, **more)


@pytest.fixture
def engine(url):
    with keeping(url) as engine:
        yield engine


def listed(client, **filters):
    return [each for page in pages(client, "ListDecisions", **filters) for each in page.decisions]


def ids(client, **filters):
    return [decision.call_id for decision in listed(client, **filters)]


def as_(user, workspace="acme"):
    return {"workspace": workspace, "on_behalf_of": {"user": user}}


def kept(url):
    return sql(url, "SELECT count(*) FROM rolegate_decision")[0][0]


@contextmanager
def unwritable(url):
    sql(url, "ALTER TABLE rolegate_decision RENAME TO away")
    yield
    sql(url, "ALTER TABLE away RENAME TO rolegate_decision")


def test_every_worker_and_replica_adds_to_one_list_with_rules_in_files(serve, database, tmp_path):
    flags = ("--policies", tenants.write(tmp_path / "p"), "--database", database, *KEEP)
    first, second = serve(*flags, "--workers", 2), serve(*flags)
    began = datetime.now(UTC)
    for n in range(6):
        first.client().check(MINA, "acme", "pay", call_id=f"call-{n}")
    key = call(second.client(), "CreateApiKey", user="mina", workspace="acme", name="k")
    answer = second.client().check(Caller(token=key.token), "acme", "send", {"from": "A@b.example"})
    assert first.stop() == 0

    newest, *older = listed(second.client(), workspace="acme")
    assert [each.call_id for each in older] == [f"call-{n}" for n in reversed(range(6))]
    assert began < newest.time.ToDatetime(UTC) < datetime.now(UTC)
    newest.ClearField("time")
    assert newest == type(newest)(
        workspace="acme",
        user="mina",
        key_id=key.key.id,
        credential_name="k",
        kind=policy_pb2.KIND_TOOL,
        tool="send",
        code="address_not_granted",
        object_kind="address",
        object="a@b.example",
        access=common_pb2.ACCESS_WRITE,
        argument="from",
        revision=answer.revision,
    )


def test_every_mix_of_filters_finds_the_same_as_a_plain_search(engine, monkeypatch):
    monkeypatch.setattr(decision_reader, "_MOST_READ", 15)
    key = call(engine, "CreateApiKey", user="mina", workspace="acme", name="k")
    callers = [MINA, OLGA, Caller(token=key.token), Caller("mina", app="notes")]
    draw = random.Random(1)
    for n in range(90):
        where, tool = draw.choice(["acme", "globex"]), draw.choice(["pay", "open", "other"])
        engine.check(draw.choice(callers), where, tool, {"path": "/a"}, call_id=f"c{n}")
    same_time = [{"caller": {"user": "olga"}, "workspace": "acme", "tool": "pay"}] * 40
    call(engine, "BatchCheckInvoke", checks=same_time)
    everything = listed(engine)
    assert len(everything) == 130

    since, until = everything[110].time, everything[50].time
    filters = {"workspace": "acme", "user": "mina", "key_id": key.key.id, "app": "notes"}
    filters |= {"tool": "pay", "call_id": "c1", "refused": True, "since": since, "until": until}
    tests = {
        "refused": lambda each: not each.allowed,
        "since": lambda each: each.time.ToNanoseconds() >= since.ToNanoseconds(),
        "until": lambda each: each.time.ToNanoseconds() < until.ToNanoseconds(),
    }

    def matches(each, name):
        return tests[name](each) if name in tests else getattr(each, name) == filters[name]

    for names in (names for size in (1, 2, 3) for names in combinations(filters, size)):
        expected = [each for each in everything if all(matches(each, name) for name in names)]
        assert listed(engine, page_size=13, **{n: filters[n] for n in names}) == expected, names
        assert expected or len(names) > 1
    assert len(list(pages(engine, "ListDecisions", tool="never"))) > 5


def test_a_later_customer_sees_nothing_of_an_earlier_one(engine, url, monkeypatch):
    monkeypatch.setattr(database_log, "_PAUSE", 60)
    with keeping(url) as slow_replica:
        slow_replica.check(OLGA, "acme", "pay", call_id="late")
        engine.check(OLGA, "acme", "pay", call_id="former")
        call(engine, "DeleteWorkspace", workspace="acme")
        engine.check(OLGA, "acme", "pay", call_id="free")
        call(engine, "SetMember", workspace="acme", user="nina", roles=["Owner"])
        engine.check(Caller("nina"), "acme", "pay", call_id="own")
        assert "late" not in ids(engine)
    assert ids(engine, **as_("nina")) == ids(engine, workspace="acme") == ["own"]
    assert ids(engine, **as_("nina"), user="olga") == ids(engine, **as_("nina"), refused=True) == []
    assert counts(summary(engine, **as_("nina"))) == [(1, 0)]
    assert ids(engine, workspace="acme", include_former=True) == ["own", "free", "former", "late"]
    with fails("INVALID_ARGUMENT", "include_former"):
        listed(engine, **as_("nina"), include_former=True)

    engine.check(OLGA, "initech", "pay", call_id="before")
    call(engine, "SetMember", workspace="initech", user="nina", roles=["Owner"])
    assert ids(engine, **as_("nina", "initech")) == []


def test_an_auditor_learns_nothing_of_another_workspace(engine, monkeypatch):
    monkeypatch.setattr(decision_reader, "_MOST_READ", 3)
    narrowed = {"address_allowlist": {"addresses": ["desk@globex.example"]}}
    key = call(engine, "CreateApiKey", user="mina", workspace="globex", name="k", **narrowed)
    engine.check(Caller(token=key.token), "acme", "pay")
    for _ in range(20):
        engine.check(Caller("mina", groups=["globex-staff"]), "globex", "pay")

    call(engine, "ApproveApp", user="mina", app="globex-app", workspaces=["globex"])
    engine.check(Caller("mina", app="globex-app"), "acme", "pay")

    page = call(engine, "ListDecisions", **as_("adam"), refused=True)
    assert [each.code for each in page.decisions] == ["workspace_not_allowed"] * 2
    assert [words for words in ("globex", "mina", key.key.id) if words in str(page)] == []
    page = call(engine, "ListDecisions", **as_("adam"), user="mina", refused=True)
    assert not (page.decisions or page.next_page_token)  # or it would tell when she was elsewhere
    assert listed(engine, **as_("adam"), app="globex-app") == []
    assert counts(summary(engine, **as_("adam"), user="mina")) == [(0, 0)]
    assert [w for w in ("globex", "mina") if w in str(summary(engine, **as_("adam")))] == []
    assert listed(engine, **as_("adam"), key_id=key.key.id) == []
    assert len(listed(engine, workspace="acme", key_id=key.key.id)) == 1
    for who, code in ((as_("mina"), "missing_permission"), (as_("adam", "globex"), "not_a_member")):
        with refused(code):
            listed(engine, **who)


def test_no_text_fails_a_batch_and_no_secret_is_kept(engine, url):
    tools = ["a\0b\nc\t", "😀" * 100_000, "x" * 210 + SECRET, SECRET, "%s ? :x \\N '"]
    for tool in tools:
        engine.check(MINA, "acme", tool)
    engine.check(Caller(SECRET, app=SECRET), SECRET, "pay", call_id=SECRET)
    engine.check(MINA, "acme", "open", {"path": f"/{SECRET}"})
    engine.check(MINA, "acme", "open", {"path": "/\ud800"})
    engine.check(Caller(token=SECRET), "acme", "pay")
    with pytest.raises(InvalidRequest):
        engine.check(MINA, f"{SECRET},", "pay")

    everything = listed(engine)
    assert [each.tool for each in everything[::-1][:3]] == [
        "a\\x00b\\nc\\t",
        "😀" * 255,
        "x" * 210 + "rgk_...",
    ]
    assert (len(everything), everything[0].code) == (10, "malformed")
    assert "a" * 20 not in str(sql(url, "SELECT * FROM rolegate_decision"))
    assert [len(listed(engine, tool=tool)) for tool in tools] == [1] * 5


def test_a_database_in_a_legacy_encoding_takes_any_name(postgres, policies):
    url = postgres.new_database() + "_latin"
    name = url.rpartition("/")[2]
    with psycopg.connect(url.removesuffix("_latin"), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    with Engine(policies, database=url, decision_log="database") as engine:
        engine.check(MINA, "acme", "é😀")
        assert [each.tool for each in listed(engine)] == ["é\\U0001f600"]


def test_names_that_only_look_like_secrets_stay_apart(engine):
    one, other = "orgs_" + "a" * 43, "orgs_" + "b" * 43
    for name in (one, other):
        call(engine, "CreateWorkspace", workspace=name, owner=name)
        engine.check(Caller(name), name, "pay")
    assert [(each.workspace, each.user) for each in listed(engine, **as_(one, one))] == [(one, one)]


def test_allowed_objects_are_kept_only_on_request_and_in_both_logs(database, tmp_path):
    policies, file = company.write(tmp_path / "company"), tmp_path / "log"
    mail = company.MAIL | {"to": ["Ana@ACME.example", "ana@acme.example"]}
    wiki = [("site", "https://wiki.acme.example/?token=t", "read")]
    for log, objects in (("database", False), ("database", True), (file, False), (file, True)):
        settings = {"database": database, "decision_log": log, "decision_log_objects": objects}
        with Engine(policies, **settings) as engine:
            assert engine.check(Caller("kim"), "acme", "send", mail, resolved_objects=wiki)
            assert engine.check(OLGA, "acme", "file:///a/b", kind="resource", confirmed=True)
    used = [
        ["address", "help@acme.example", "write"],
        ["recipient", "ana@acme.example", "write"],
        ["site", "https://wiki.acme.example", "read"],
    ]
    expected = [[], [], used, [["file", "/a/b", "read"]]]
    assert [json.loads(line).get("objects", []) for line in file.open()] == expected
    with engine:
        stored = listed(engine)[::-1]
    words = {common_pb2.ACCESS_READ: "read", common_pb2.ACCESS_WRITE: "write"}
    assert [[[o.kind, o.object, words[o.access]] for o in d.objects] for d in stored] == expected
    resource = (policy_pb2.KIND_RESOURCE, "file:///{+path}", True)
    assert (stored[1].kind, stored[1].tool, stored[1].confirmed) == resource


def test_long_lists_of_objects_make_pages_that_a_client_can_take(url):
    with keeping(url, decision_log_objects=True) as engine:
        for length in [1000] * 15 + [2000]:
            files = [("file", f"/{n}/" + "x" * length, "read") for n in range(100)]
            assert engine.check(OLGA, "acme", "pay", resolved_objects=files)
        first, second = pages(engine, "ListDecisions")
    assert first.ByteSize() < 2**21 and first.decisions[0].objects_omitted
    assert [len(each.objects) for each in (*first.decisions, *second.decisions)] == [0] + [100] * 15


def test_decisions_wait_out_an_outage_and_those_that_do_not_fit_are_a_gap(url, monkeypatch, caplog):
    monkeypatch.setattr(database_log, "BUFFER_BYTES", 5000)
    with unwritable(url):
        engine, began = keeping(url), datetime.now(UTC)
        for n in range(30):
            assert engine.check(OLGA, "acme", "pay", call_id=f"c{n}")
        eventually(lambda: "waits for the database" in caplog.text)
    with engine:
        written = eventually(lambda: ids(engine))
        assert written == [f"c{n}" for n in reversed(range(len(written)))]
        (gap,) = call(engine, "ListDecisions").gaps
        assert gap.count == 30 - len(written) > 0
        assert began < gap.start_time.ToDatetime(UTC) < gap.end_time.ToDatetime(UTC)
        assert [gap.count for gap in call(engine, "ListDecisions", **as_("adam")).gaps] == [0]
        assert not call(engine, "ListDecisions", since=datetime.now(UTC)).gaps
        assert not call(engine, "ListDecisions", until=began).gaps
    assert f"lines={gap.count}" in caplog.text


def test_whoever_fills_the_buffer_loses_only_their_own_decisions(url, monkeypatch):
    monkeypatch.setattr(database_log, "BUFFER_BYTES", 50_000)
    checks = [{"caller": {"user": "olga"}, "workspace": "acme", "tool": "pay"}] * 200
    checks += [checks[0] | {"caller": {"user": "adam"}, "call_id": "kept"}]
    with unwritable(url):
        engine = keeping(url)
        call(engine, "BatchCheckInvoke", checks=checks)
    with engine:
        eventually(lambda: "kept" in ids(engine))
        assert len(ids(engine)) < len(checks)


def test_losses_reach_the_metric_and_those_at_exit_the_log(serve, url):
    server = serve("--rules", "database", "--database", url, *KEEP, "--metrics", "127.0.0.1:0")
    client, long = server.client(), "x" * 250
    checks = [{"caller": {"user": long}, "workspace": long, "tool": long}] * 1000
    with unwritable(url):
        for _ in range(30):
            call(client, "BatchCheckInvoke", checks=checks)
        assert 0 < scrape(server)["rolegate_decision_log_lost_total",] < 30_000
        assert server.stop() == 0
    assert server.events("decision log lines lost")[-1]["total"] == 30_000


def test_a_log_that_waits_for_a_lock_holds_up_no_revocation(postgres, tmp_path):
    url = apply(postgres.new_database(), tenants.write(tmp_path / "tenants"))
    with keeping(url) as engine, Database(url) as other:
        key = call(engine, "CreateApiKey", user="olga", workspace="acme", name="k")
        with other.engine.begin() as connection:
            connection.exec_driver_sql("LOCK rolegate_decision")
            assert engine.check(Caller(token=key.token), "acme", "pay")
            eventually(lambda: sql(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
            call(engine, "RevokeApiKey", user="olga", id=key.key.id)
            call(engine, "RemoveMember", workspace="acme", user="mina")
            assert not engine.check(Caller(token=key.token), "acme", "pay")
        eventually(lambda: kept(url) == 2)


def summary(client, **fields):
    usual = {"since": datetime.now(UTC) - timedelta(hours=1), "interval_seconds": 7200}
    return call(client, "SummarizeDecisions", **usual | {"interval_count": 1} | fields)


def counts(found):
    return [(one.allowed, one.refused) for one in found.intervals]


def test_a_summary_counts_each_interval_and_ranks_the_refusals(engine, url, monkeypatch):
    add_old(url, 2, 3)
    for user, tool in [("vera", "pay"), ("mina", "pay"), ("vera", "send"), ("olga", "pay")]:
        engine.check(Caller(user), "acme", tool)
    engine.check(MINA, "globex", "pay")
    days = {"since": datetime.now(UTC) - timedelta(days=2.5), "interval_seconds": 86_400}
    days |= {"interval_count": 3} | as_("adam")

    found = summary(engine, **days)
    assert counts(found) == [(3, 0), (0, 0), (1, 3)]
    commonest = [(one.count, one.latest.tool, one.latest.user) for one in found.refusals]
    assert commonest == [(2, "pay", "mina"), (1, "send", "vera")]
    assert not found.HasField("counted_since")
    assert counts(summary(engine, **days, user="vera", tool="pay")) == [(0, 0), (0, 0), (0, 1)]

    monkeypatch.setattr(decision_reader, "MOST_COUNTED", 5)
    found = summary(engine, **days)
    assert (counts(found), found.HasField("counted_since")) == ([(1, 0), (0, 0), (1, 3)], True)
    for wrong in ({"interval_count": 1001}, {"interval_seconds": 0}, {"since": None}):
        with fails("INVALID_ARGUMENT", "interval"):
            summary(engine, **days | wrong)
    longest = {"interval_seconds": 2**31 - 1, "interval_count": 1000}
    assert counts(summary(engine, **days | longest))[0] == (2, 3)


def test_a_call_has_one_row_that_says_what_became_of_it(url):
    with keeping(url, decision_log_objects=True) as engine:
        send = partial(engine.check, MINA, "acme", "send", {"from": "ceo@acme.example"})
        own, foreign = [("ceo@acme.example", "read")], [("eve@rival.example", "read")]
        for call_id, looked_up in (("ran", own), ("stopped", foreign), ("caught", foreign)):
            assert send(call_id=call_id)
            send(call_id=call_id, resolved=looked_up)
        engine.report_outcome(MINA, "acme", "send", "allowed", call_id="caught")
        engine.report_outcome(MINA, "acme", "send", "tool_changed", call_id="early", argument="to")
        assert send(call_id="early")  # as if the report's replica had a slower clock
        engine.check(OLGA, "acme", "send", call_id="ran")  # someone else's, with the same id
        assert send(probe=True)

        rows = {(row.user, row.call_id): row for row in listed(engine, **as_("olga"))}
        assert {name: row.code for name, row in rows.items()} == {
            ("mina", "ran"): "",
            ("mina", "stopped"): "address_not_granted",
            ("mina", "caught"): "",
            ("mina", "early"): "tool_changed",
            ("olga", "ran"): "address_required",
        }
        assert len(listed(engine)) == 5
        assert rows["mina", "caught"].object == "eve@rival.example"
        assert rows["mina", "early"].argument == "to"
        assert [each.object for each in rows["mina", "caught"].objects] == ["ceo@acme.example"]
        assert ids(engine, refused=True, user="mina") == ["early", "stopped"]
        assert counts(summary(engine, workspace="acme")) == [(2, 3)]
        assert [row.allowed for row in listed(engine, call_id="caught")] == [True, False, True]
        with pytest.raises(InvalidRequest, match="outcome"):
            engine.report_outcome(MINA, "acme", "send", '","allowed":true')


@pytest.mark.parametrize("days", [40, -40])
def test_a_replicas_wrong_clock_loses_no_decision(url, monkeypatch, days):
    add_old(url, 1, 3)
    monkeypatch.setattr(database_log, "time_ns", lambda: time_ns() + days * DAY * 1000)
    with keeping(url) as engine:
        engine.check(OLGA, "acme", "pay")
        eventually(lambda: sql(url, "SELECT days FROM rolegate_decision_retention"))
        newest, *older = listed(engine)
    assert len(older) == 3
    assert abs(newest.time.ToDatetime(UTC) - datetime.now(UTC)) < timedelta(minutes=10)


@pytest.mark.parametrize("minutes", [10, -10])
def test_a_replica_with_a_wrong_clock_answers_nothing_until_it_is_set(
    postgres, tmp_path, monkeypatch, minutes
):
    class Wrong(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(minutes=minutes)

    url = apply(postgres.new_database(), tenants.write(tmp_path / "tenants"))
    with keeping(url) as engine:
        key = Caller(
            token=call(engine, "CreateApiKey", user="olga", workspace="acme", name="k").token
        )
        with monkeypatch.context() as patch:
            patch.setattr(sql_database, "datetime", Wrong)
            for caller in (OLGA, key):
                with pytest.raises(Unavailable, match="clock is 10 minutes"):
                    engine.check(caller, "acme", "pay")
            with fails("UNAVAILABLE", "clock"):
                call(engine, "RevokeUser", user="mina")
        assert engine.check(key, "acme", "pay")


def add_old(url, days, rows):
    cells, then = [], time_ns() // 1000 - days * DAY
    for n in range(rows):
        cells += [str(then + n), "1", "1", "1", "acme", "", "", "", "pay", "allowed", "", ""]
    with Database(url) as database, database.appending() as connection:
        for _ in range(2):  # as after a commit whose answer was lost
            add(connection, cells)


def test_old_decisions_are_pruned_by_the_longest_retention_in_use(url, monkeypatch):
    monkeypatch.setattr(database_log, "_DELETED_IN_A_STEP", 10)
    for days, rows in ((100, 75), (60, 2), (1, 1)):
        add_old(url, days, rows)
    with keeping(url, decision_retention_days=90):
        eventually(lambda: kept(url) == 3)
    with keeping(url) as engine:
        eventually(lambda: len(sql(url, "SELECT days FROM rolegate_decision_retention")) == 2)
        assert (kept(url), call(engine, "ListDecisions").retention_days) == (3, 90)
    sql(url, f"UPDATE rolegate_decision_retention SET time_us = time_us - {DAY}")
    with keeping(url):
        eventually(lambda: kept(url) == 1)


def test_a_program_that_never_closes_its_engine_loses_nothing(url):
    program = f"""
import atexit, time
from rolegate.client import Caller
from rolegate.embedded import Engine
engine = Engine(database={url!r}, rules="database", decision_log="database")
atexit.register(time.sleep, 0.7)  # so that the engine's jobs come due while Python is exiting
for _ in range(700):
    engine.check(Caller("olga"), "acme", "pay")"""
    ran = subprocess.run([sys.executable, "-c", program], env=clean_env(), capture_output=True)
    assert (ran.returncode, ran.stderr, kept(url)) == (0, b"", 700)


def test_it_says_when_nothing_is_kept(url, policies):
    with Engine(policies) as bare, Engine(database=url, rules="database") as silent:
        for client in (bare, silent):
            with fails("FAILED_PRECONDITION", "--decision-log database"):
                listed(client)
        with keeping(url) as other:
            assert call(other, "ListDecisions").recording
            other.check(OLGA, "acme", "pay")
        page = call(silent, "ListDecisions")
    assert (len(page.decisions), page.recording) == (1, False)


def test_bad_requests_are_named(engine):
    now = datetime.now(UTC)
    for fields, words in (
        ({"page_token": "MSAy" * 20}, "page_token"),
        ({"since": {"seconds": 2**60}}, "since"),
        ({"since": now, "until": now - timedelta(1)}, "later than"),
        ({"app": "a\0"}, "app"),
        ({"call_id": "a b"}, "call_id"),
    ):
        with fails("INVALID_ARGUMENT", words):
            listed(engine, **fields)
    ever = {"since": datetime.min.replace(tzinfo=UTC), "until": datetime.max.replace(tzinfo=UTC)}
    assert listed(engine, **ever) == []


def test_settings_that_would_do_nothing_are_refused(policies, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sqlite = {"database": "sqlite:///db", "decision_log": "database"}
    for settings, words in (
        ({"decision_log": "database"}, "needs a `database`"),
        ({"decision_log_objects": True}, "needs a decision log"),
        ({"decision_log": "log", "decision_retention_days": 5}, "retention needs"),
        (sqlite | {"decision_retention_days": 0}, "from 1 to"),
    ):
        with pytest.raises(ValueError, match=words):
            Engine(policies, **settings)
    for file in ("./database", Path("database")):
        with Engine(policies, decision_log=file) as engine:
            engine.check(MINA, "acme", "whoAmI")
    assert Path("database").read_text().count("\n") == 2


def test_objects_are_logged_as_they_were_checked(database):
    with keeping(apply(database, SHIPPED), decision_log_objects=True) as engine:
        senders = [SUPPORT["from"]]
        assert engine.check(MINA, "acme", "sendEmail", {"from": senders})
        senders[0] = "later@acme.example"
        assert [used.object for used in listed(engine)[0].objects] == [SUPPORT["from"]]
