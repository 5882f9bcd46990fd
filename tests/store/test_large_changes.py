"""A change costs in proportion to itself, and no call waits for a long load."""

import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import product
from random import Random
from threading import Event

import pytest
import sqlalchemy as sa

from rolegate.client import Caller
from rolegate.decision.decide import decide
from rolegate.embedded import Engine
from rolegate.model.callers import Caller as User
from rolegate.model.request import Request
from rolegate.model.rules import Grant, Membership, line_of
from rolegate.store import concurrency
from rolegate.store.people.source import DirectorySource
from rolegate.store.shipped import SHIPPED
from rolegate.store.sql import rule_tables, source
from rolegate.store.sql.database import Database
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.stored_policy import read_stored
from tests.support import small_policies as small
from tests.support import tenants
from tests.support.policies import edit
from tests.support.rpc import call, new_key, tool_names, verdict
from tests.support.services import apply, sql


@pytest.fixture
def engine(database):
    with Engine(database=apply(database, SHIPPED), rules="database", timeout=20) as engine:
        yield engine


@pytest.fixture
def stuck_load(monkeypatch):
    """Inside it, the policy in memory is never brought up to date."""
    may_load, load = Event(), source.load
    may_load.set()
    monkeypatch.setattr(source, "load", lambda *given: may_load.wait() and load(*given))

    @contextmanager
    def stuck():
        may_load.clear()
        try:
            yield
        finally:
            may_load.set()

    return stuck


@pytest.fixture
def rows_read(monkeypatch):
    read, parse = [], rule_tables._parse
    monkeypatch.setattr(rule_tables, "_parse", lambda *row: read.append(row) or parse(*row))
    return read


def write(url, added=(), removed=()):
    with Database(url) as database, database.writing(Lock.RULES) as connection:
        stored = rule_tables.read_rules(connection) if removed else {}
        rule_tables.delete_rules(connection, {rule: stored[rule] for rule in removed})
        rule_tables.add_rules(connection, added)


def test_every_change_counts_on_the_next_call_while_a_load_goes_on(
    engine, database, policies, stuck_load
):
    key = new_key(engine)
    with stuck_load():
        call(engine, "SetMember", workspace="acme", user="mina", roles=["Viewer"])
        assert verdict(engine, "mina") == verdict(engine, key) == "missing_permission"
        assert verdict(engine, "olga") == "allowed"
        assert tool_names(engine, "mina") == tool_names(engine, "vera")
        assert engine.who_am_i(key).roles == ["Viewer"]
        listed = call(engine, "ListMembers", workspace="acme").members
        assert {member.user: member.roles for member in listed}["mina"] == ["Viewer"]

        edit(policies / "catalog.toml", "[tools.sendEmail]", "[tools.sendMail]")
        apply(database, policies)
        assert verdict(engine, "olga") == "unknown_tool"
        assert verdict(engine, key, tool="sendMail") == "allowed"
    assert engine.who_am_i(Caller("mina"), "acme").roles == ["Member"]


def test_a_list_waits_for_a_load_that_is_quicker_than_reading_its_workspace(
    engine, monkeypatch, rows_read
):
    call(engine, "ListMembers", workspace="acme")
    monkeypatch.setattr("rolegate.store.source._SECONDS_PER_RULE", 1)
    load = source.load
    monkeypatch.setattr(source, "load", lambda *given: time.sleep(0.1) or load(*given))
    call(engine, "SetMember", workspace="acme", user="mina", roles=["Viewer"])
    rows_read.clear()
    listed = call(engine, "ListMembers", workspace="acme").members
    assert {member.user: member.roles for member in listed}["mina"] == ["Viewer"]
    assert rows_read
    assert all("mina" in str(row) for row in rows_read)


@pytest.mark.parametrize("steps", [4, pytest.param(30, marks=pytest.mark.soak)])
def test_after_random_changes_it_answers_like_a_new_policy(database, tmp_path, stuck_load, steps):
    def agrees():
        policy = read_stored(database).policy()
        for user, workspace, tool in product(small.USERS, small.WORKSPACES, small.PERMISSIONS):
            arguments = {"from": random.choice(small.ADDRESSES)}
            expected = decide(policy, Request(User(user), workspace, tool, arguments)).refusal
            found = verdict(engine, user, workspace, tool, arguments)
            assert found == (expected.code if expected else "allowed")

    names = small.PERMISSIONS
    tools = (f'[tools.{p}]\nrequires = ["{p}"]\naddresses.from = "read"\n' for p in names)
    catalog = "".join(["[permissions]\n", *(f'{p} = "{p}"\n' for p in names), *tools])
    for name, text in {"catalog.toml": catalog, "roles.csv": "", "addresses.csv": ""}.items():
        (tmp_path / name).write_text(text)
    random, rules = Random(1), set()
    with Engine(database=apply(database, tmp_path), rules="database", timeout=20) as engine:
        for step in range(steps):
            old, rules = rules, small.edited(random, rules or small.some_rules(random), True)
            with stuck_load():
                write(database, sorted(rules - old, key=line_of), old - rules)
                if step % 2:
                    agrees()
            status, stored = call(engine, "GetStatus"), read_stored(database)
            rows = sorted((p.source, p.line) for p in stored.problems if not p.warning)
            assert sorted((p.source, p.line) for p in status.problems) == rows
            agrees()


def test_a_change_to_one_member_or_role_reads_no_other_members_rows(engine, database, rows_read):
    write(database, [Membership(f"user{n}", "Viewer", "acme") for n in range(1200)])
    assert call(engine, "GetStatus").rule_count > 1200
    rows_read.clear()
    call(engine, "SetMember", workspace="acme", user="user7", roles=["Triage"])
    assert engine.who_am_i(Caller("user7"), "acme").roles == ["Triage"]
    call(engine, "DeleteRole", workspace="acme", name="Triage", move_members_to="Viewer")
    assert engine.who_am_i(Caller("user7"), "acme").roles == ["Viewer"]
    call(engine, "UpdateRole", workspace="*", name="Viewer", permissions=["rules:read"])
    assert verdict(engine, "user8", tool="getThread") == "missing_permission"
    assert len(rows_read) < 500


def test_thousands_of_rows_go_in_a_few_statements_and_disturb_no_other_workspace(engine, database):
    write(
        database,
        [Grant("mina", "acme", "address", f"{n}@a.example", "read") for n in range(10_500)],
    )
    before = call(engine, "GetStatus").revision
    statements = []

    def note(_, __, statement, *___):
        statements.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        assert call(engine, "RemoveMember", workspace="acme", user="mina").changed
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)
    assert sum(statement.startswith("DELETE FROM casbin") for statement in statements) == 4
    assert verdict(engine, "mina") == "not_a_member"
    assert not sql(database, "SELECT 1 FROM casbin_address_rule WHERE v0 = 'mina' AND v1 = 'acme'")
    for user in ("ada", "bo"):
        call(engine, "SetMember", workspace="acme", user=user, roles=["Viewer"])
    assert call(engine, "RemoveMember", workspace="globex", user="adam", if_revision=before).changed


def test_a_check_waits_for_no_load_of_another_workspace(database, tmp_path, monkeypatch):
    url, may_load = apply(database, tenants.write(tmp_path / "policy")), Event()
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    with (
        Engine(database=url, rules="database", timeout=20) as engine,
        Engine(database=url, rules="database", timeout=20) as other,
    ):
        other.record_sign_in("sid", "globex", ["globex-staff"], until=tomorrow)
        assert tool_names(engine, "sid", "globex") == ["open"]
        monkeypatch.setattr(concurrency, "_PATIENCE", 3600)
        for loader in (source.SqlSource, DirectorySource):
            load = loader._load
            monkeypatch.setattr(loader, "_load", lambda *a, load=load: may_load.wait() and load(*a))
        try:
            revision = call(other, "RemoveMember", workspace="acme", user="vera").revision
            assert tool_names(engine, "sid", "globex") == ["open"]
            other.suspend_person("bill", "acme")
            assert tool_names(engine, "sid", "globex") == ["open"]
            assert engine.check(Caller("globex-boss"), "globex", "pay").revision == revision
        finally:
            may_load.set()
        assert verdict(engine, "vera", tool="pay") == "not_a_member"
        assert verdict(engine, "bill", tool="pay") == "suspended"
        other.suspend_person("globex-boss", "*")
        assert verdict(engine, "globex-boss", "globex", "pay") == "suspended"
