"""What database administrators do to the tables, behind a running service."""

import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from rolegate.client import Caller
from rolegate.embedded import Engine
from rolegate.store.shipped import SHIPPED
from rolegate.store.sql.stored_policy import read_stored
from tests.cli.in_process import run
from tests.support import company
from tests.support.postgres import binaries
from tests.support.processes import ADMIN_TOKEN, eventually
from tests.support.rpc import call, fails, new_key, tool_names, verdict
from tests.support.services import apply, health, sql

REMOVE = "DELETE FROM casbin_rule WHERE v0 = '{}'".format
AS_A_REPLICA = "SET session_replication_role = replica"


@pytest.fixture
def service(services):
    service = services("grpc", "postgresql")
    assert verdict(service.client(), "mina") == "allowed"
    return service


@pytest.fixture
def client(service):
    return service.client()


def waiting_for_locks(url):
    query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    return sql(url, f"{query} AND wait_event_type = 'Lock'")[0][0]


def test_a_session_that_acts_as_a_replica_is_noticed(service, client):
    sql(service.url, AS_A_REPLICA, REMOVE("mina"))
    assert verdict(client, "mina") == "not_a_member"


@pytest.mark.parametrize(
    ("off", "on"),
    [("ALL", "TRIGGER ALL"), ("rolegate_deleted", "ALWAYS TRIGGER rolegate_deleted")],
)
def test_a_change_made_with_the_triggers_off_counts_on_the_next_call(service, client, off, on):
    table = "ALTER TABLE casbin_rule"
    sql(service.url, f"{table} DISABLE TRIGGER {off}", REMOVE("mina"), f"{table} ENABLE {on}")
    service.applied = None
    assert verdict(client, "mina") == "not_a_member"
    sql(service.url, AS_A_REPLICA, REMOVE("olga"))
    assert verdict(client, "olga") == "not_a_member"


def test_the_table_of_objects_is_watched_like_the_others(service, client):
    def reads(user):
        return verdict(client, user, "acme", "read", {"path": "/projects/a"})

    company.install(service)
    table, revoke = "ALTER TABLE casbin_object_rule", "DELETE FROM casbin_object_rule WHERE v0 ="
    assert (reads("olga"), reads("kim")) == ("allowed", "allowed")
    sql(service.url, f"{table} DISABLE TRIGGER ALL", f"{revoke} 'olga'")
    try:
        with fails("UNAVAILABLE", "triggers"):
            reads("olga")
    finally:
        sql(service.url, f"{table} ENABLE TRIGGER ALL")
    assert reads("olga") == "object_not_granted"
    sql(service.url, AS_A_REPLICA, f"{revoke} 'group:ops'")
    assert reads("kim") == "object_not_granted"


def test_a_restore_of_the_data_with_triggers_disabled_counts(service, client, postgres, tmp_path):
    other = apply(postgres.new_database(), SHIPPED)
    sql(other, REMOVE("mina"))
    subprocess.run([binaries() / "pg_dump", "-Fc", "-f", tmp_path / "dump", other], check=True)
    sql(service.url, "DELETE FROM casbin_rule")
    before = call(client, "ListRoles", workspace="acme").revision
    flags = ["--data-only", "--disable-triggers", "--single-transaction", "-t", "casbin_rule"]
    restore = [binaries() / "pg_restore", *flags, "-d", service.url, tmp_path / "dump"]
    subprocess.run(restore, check=True)
    assert (verdict(client, "mina"), verdict(client, "olga")) == ("not_a_member", "allowed")
    with fails("ABORTED"):
        call(client, "RemoveMember", workspace="acme", user="olga", if_revision=before)


def test_a_column_that_is_rewritten_counts_though_no_trigger_fires(service, client):
    rewrite = (
        "ALTER TABLE casbin_address_rule ALTER v3 TYPE varchar(255) USING CAST('read' AS text)"
    )
    sql(service.url, rewrite)
    service.applied = None
    assert verdict(client, "mina") == "address_not_granted"


def test_sqlite_triggers_that_are_dropped_and_made_again_hide_nothing(services):
    service = services("grpc", "sqlite")
    assert verdict(service.client(), "mina") == "allowed"
    ((again,),) = sql(
        service.url, "SELECT sql FROM sqlite_master WHERE name LIKE '%n_rule_after_d%'"
    )
    sql(service.url, "BEGIN", "DROP TRIGGER casbin_rule_after_delete", REMOVE("mina"), again)
    service.applied = None
    assert verdict(service.client(), "mina") == "not_a_member"


def test_a_dropped_sqlite_trigger_on_the_objects_is_noticed(services):
    service, name = services("grpc", "sqlite"), "casbin_object_rule_after_delete"
    ((again,),) = sql(service.url, f"SELECT sql FROM sqlite_master WHERE name = '{name}'")
    sql(service.url, f"DROP TRIGGER {name}")
    try:
        with fails("UNAVAILABLE", "triggers"):
            verdict(service.client(), "mina")
    finally:
        sql(service.url, again)
    assert verdict(service.client(), "mina") == "allowed"


def test_sequences_that_are_behind_their_tables_catch_up(service, client):
    def set_back():
        sql(service.url, "SELECT setval(CAST(sequencename AS text), 1, false) FROM pg_sequences")

    call(client, "SetMember", workspace="acme", user="zoe", roles=["Viewer"])
    sql(service.url, "DELETE FROM rolegate_revision WHERE revision < 5")
    set_back()
    assert call(client, "RemoveMember", workspace="acme", user="mina").changed
    assert verdict(client, "mina") == "not_a_member"
    assert call(client, "ListHistory").entries[0].action == "RemoveMember"
    set_back()
    sql(service.url, REMOVE("olga"))
    assert verdict(client, "olga") == "not_a_member"
    set_back()
    assert call(client, "SetMember", workspace="acme", user="ada", roles=["Viewer"]).changed


def test_in_a_schema_of_its_own_it_follows_a_dba_and_says_what_it_may_not_mend(postgres):
    admin = postgres.new_database()
    sql(admin, "CREATE ROLE gate LOGIN", "CREATE ROLE dba", "CREATE SCHEMA AUTHORIZATION gate")
    url = apply(admin.replace("rolegate@", "gate@"), SHIPPED)
    sql(url, "GRANT USAGE ON SCHEMA gate TO dba", "GRANT SELECT, DELETE ON casbin_rule TO dba")
    with Engine(database=url, rules="database") as engine:
        sql(admin, "SET ROLE dba", "DELETE FROM gate.casbin_rule WHERE v0 = 'mina'")
        assert verdict(engine, "mina") == "not_a_member"

        table = "ALTER TABLE gate.casbin_rule"
        sql(admin, f"{table} OWNER TO dba", "GRANT SELECT ON gate.casbin_rule TO gate")
        sql(admin, f"{table} ENABLE TRIGGER rolegate_deleted")
        with fails("UNAVAILABLE", "ENABLE ALWAYS TRIGGER rolegate_deleted"):
            verdict(engine, "olga")
        sql(admin, f"{table} ENABLE ALWAYS TRIGGER rolegate_deleted")
        assert verdict(engine, "olga") == "allowed"


def test_a_dba_needs_rights_on_the_table_of_objects_alone_to_revoke_one(postgres, tmp_path):
    url = apply(postgres.new_database(), company.write(tmp_path))
    sql(url, "CREATE ROLE clerk", "GRANT SELECT, DELETE ON casbin_object_rule TO clerk")
    with Engine(database=url, rules="database") as engine:
        assert verdict(engine, "olga", "acme", "read", {"path": "/a"}) == "allowed"
        sql(url, "SET ROLE clerk", "DELETE FROM casbin_object_rule")
        assert verdict(engine, "olga", "acme", "read", {"path": "/a"}) == "object_not_granted"


def test_a_truncate_and_refill_never_shows_an_empty_table(service, client):
    tools, rules = tool_names(client, "olga"), read_stored(service.url).rules
    with ThreadPoolExecutor() as threads, psycopg.connect(service.url) as dba:
        dba.execute("CREATE TEMP TABLE kept AS SELECT * FROM casbin_rule")
        dba.execute("TRUNCATE casbin_rule")
        starting = threads.submit(Engine, database=service.url, rules="database")
        exporting = threads.submit(read_stored, service.url)
        eventually(lambda: waiting_for_locks(service.url) >= 2)
        assert tool_names(client, "olga") == tools
        dba.execute("TRUNCATE casbin_address_rule")  # which must not deadlock with the readers
        dba.execute("INSERT INTO casbin_rule SELECT * FROM kept")
        dba.commit()
        with starting.result() as engine:
            assert tool_names(engine, "olga") == tool_names(client, "olga") == tools
    assert len(exporting.result().rules) == sum(not hasattr(rule, "pattern") for rule in rules)


@pytest.mark.parametrize("statement", [REMOVE("adam"), "TRUNCATE casbin_rule"])
def test_an_open_write_holds_up_no_revocation_of_a_key_and_shows_in_the_status(
    service, client, statement
):
    key = new_key(client)
    removal = {"workspace": "acme", "user": "olga"}
    with ThreadPoolExecutor() as threads, psycopg.connect(service.url) as dba:
        dba.execute(statement)
        waiting = [threads.submit(call, client, "RemoveMember", **removal) for _ in range(3)]
        eventually(lambda: waiting_for_locks(service.url))
        assert call(client, "RevokeApiKey", user="mina", id=key.token).changed
        assert verdict(client, key) == "invalid_token"
        status = run("status", "--server", service.address, ROLEGATE_ADMIN_TOKEN=ADMIN_TOKEN)
        assert status.code == 1
        assert f"(PostgreSQL pid {dba.info.backend_pid})" in " ".join(status.out.split())
        assert health(service) == "SERVING"
        dba.rollback()
    assert sum(removed.result().changed for removed in waiting) == 1
    assert not call(client, "GetStatus").blocked


def test_an_open_write_on_sqlite_shows_in_the_status(on_files):
    client = on_files.client()
    with closing(sqlite3.connect(on_files.database.removeprefix("sqlite:///"))) as dba:
        dba.execute("DELETE FROM rolegate_history")
        assert "revocations too" in call(client, "GetStatus").blocked
    assert not call(client, "GetStatus").blocked


def test_a_change_whose_caller_gave_up_lets_go_of_its_lock(service, client):
    with psycopg.connect(service.url) as dba:
        dba.execute("SELECT FROM casbin_rule WHERE v0 = 'mina' FOR UPDATE")
        with fails("UNAVAILABLE", "rolegate status"):
            call(client, "RemoveMember", timeout=1, workspace="acme", user="mina")
        assert call(client, "RemoveMember", workspace="acme", user="olga").changed
    assert (verdict(client, "mina"), verdict(client, "olga")) == ("allowed", "not_a_member")


@pytest.mark.parametrize("column", ["v0", "v1", "v2"])
@pytest.mark.parametrize("junk", ["CAST(x'6a6f73e9' AS text)", "x'6a6f73e9'"], ids=["text", "blob"])
def test_a_sqlite_row_that_is_not_utf8_is_one_invalid_row(services, column, junk):
    service = services("grpc", "sqlite")
    client = service.client()
    sql(service.url, f"UPDATE casbin_rule SET {column} = {junk} WHERE v0 = 'vera' AND v2 = 'acme'")
    assert (verdict(client, "vera"), verdict(client, "mina")) == ("not_a_member", "allowed")
    status = call(client, "GetStatus")
    assert (status.outage, status.error_count, "jos" in status.problems[0].text) == ("", 1, True)
    assert read_stored(service.url).problems[0].text == status.problems[0].text
    sql(service.url, f"DELETE FROM casbin_rule WHERE {column} = {junk}")
    assert call(client, "GetStatus").error_count == 0
    assert client.who_am_i(Caller("olga"), "acme").roles == ["Owner"]
