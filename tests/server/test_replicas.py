"""Two server processes on one database."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

from rolegate.client import Caller, RolegateError
from rolegate.store.shipped import SHIPPED
from tests.support.oauth import App
from tests.support.processes import Server
from tests.support.rpc import call, verdict
from tests.support.services import apply, sql


@pytest.fixture(scope="module")
def cluster(postgres, tmp_path_factory):
    url = postgres.new_database()
    flags = ["--rules", "database", "--database", url]
    servers = [Server(tmp_path_factory.mktemp("replica"), *flags) for _ in "12"]
    with ExitStack() as running, ThreadPoolExecutor() as threads:
        # Together, so that both find the database empty.
        list(threads.map(Server.start, map(running.push, servers)))
        yield url, *(server.client() for server in servers)


@pytest.fixture
def replicas(cluster):
    apply(cluster[0], SHIPPED)
    return cluster


@pytest.mark.parametrize("changes", [20, pytest.param(1000, marks=pytest.mark.soak)])
def test_changes_through_one_are_each_seen_by_the_others_next_call(replicas, changes):
    _, one, other = replicas
    for role, expected in [("Viewer", "missing_permission"), ("Member", "allowed")] * (
        changes // 2
    ):
        made = call(one, "SetMember", workspace="acme", user="mina", roles=[role])
        assert (made.changed, verdict(other, "mina")) == (True, expected)


def test_a_key_that_one_revokes_is_refused_by_the_others_next_call(replicas):
    _, one, other = replicas
    made = call(one, "CreateApiKey", user="mina", workspace="acme", name="k")
    assert verdict(other, Caller(token=made.token)) == "allowed"
    call(one, "RevokeApiKey", user="mina", id=made.key.id)
    assert verdict(other, Caller(token=made.token)) == "invalid_token"


def test_a_tool_that_one_switches_is_so_on_the_others_next_call(replicas):
    _, one, other = replicas
    for _ in range(3):
        call(one, "DisableTool", name="sendEmail", reason="INC-7")
        assert verdict(other, "olga") == "tool_disabled"
        call(other, "EnableTool", name="sendEmail")
        assert verdict(one, "olga") == "allowed"


def test_plain_sql_counts_on_both_once_it_commits(replicas):
    url, *both = replicas
    with psycopg.connect(url) as connection:
        connection.execute("DELETE FROM casbin_rule WHERE v0 = 'mina'")
        assert [verdict(client, "mina") for client in both] == ["allowed"] * 2
    assert [verdict(client, "mina") for client in both] == ["not_a_member"] * 2
    sql(url, "TRUNCATE casbin_address_rule")
    assert [verdict(client, "olga") for client in both] == ["address_not_granted"] * 2


def test_a_slow_transaction_is_not_missed_behind_a_quick_one(replicas):
    url, one, other = replicas
    with ThreadPoolExecutor() as threads, psycopg.connect(url) as slow:
        slow.execute("DELETE FROM casbin_rule WHERE v0 = 'olga'")
        quick = threads.submit(sql, url, "DELETE FROM casbin_rule WHERE v0 = 'adam'")
        for _ in range(20):
            assert verdict(other, "olga") == "allowed"
    quick.result()
    for client in (one, other):
        assert verdict(client, "olga") == verdict(client, "adam", "globex") == "not_a_member"


def test_concurrent_admins_lose_no_update(replicas):
    _, *both = replicas
    role = {"workspace": "acme", "name": "Shared"}
    first, *wanted = [p.name for p in both[0].who_am_i(Caller("olga"), "acme").permissions][:9]
    call(both[0], "CreateRole", **role, permissions=[first])

    def read(client):
        listed = call(client, "ListRoles", workspace="acme")
        return next(r.permissions for r in listed.roles if r.name == "Shared"), listed.revision

    def add(client, permission):
        call(client, "SetMember", workspace="globex", user=permission, roles=["Viewer"])
        while True:
            held, revision = read(client)
            try:
                more = [*held, permission]
                return call(client, "UpdateRole", **role, permissions=more, if_revision=revision)
            except RolegateError as error:
                assert error.code.name == "ABORTED"

    with ThreadPoolExecutor(len(wanted)) as admins:
        list(admins.map(add, both * 4, wanted))
    assert set(read(both[1])[0]) == {first, *wanted}
    assert {m.user for m in call(both[1], "ListMembers", workspace="globex").members} > set(wanted)


def test_replicas_share_grants_across_a_crash(serve, database, policies):
    rules = ("--rules", "database", "--database", apply(database, policies))
    first, second = serve(*rules), serve(*rules)
    one, two = first.client(), second.client()
    app = App(one)

    def race(step, secret):
        def attempt(via):
            try:
                return step(secret, via)
            except RolegateError as error:
                assert error.code.name == "NOT_FOUND"

        with ThreadPoolExecutor(6) as pool:
            return list(filter(None, pool.map(attempt, (one, two) * 3)))

    (won,) = race(app.exchange, app.code())
    assert verdict(two, app.caller(won)) == "invalid_token"
    windows = race(app.refresh, app.connect())
    assert [verdict(two, app.caller(tokens)) for tokens in windows] == ["allowed"] * 6
    assert len({tokens.refresh_token for tokens in windows}) == 1

    tokens, asked = app.connect(workspaces=["acme", "globex"]), app.ask()
    first.kill()
    tokens = app.refresh(tokens, two)
    app.client = one = first.start().client()
    assert verdict(one, app.caller(tokens)) == "allowed"

    call(two, "RemoveMember", workspace="acme", user="mina")
    call(two, "SetMember", workspace="acme", user="mina", roles=["Member"])
    again = app.connect(id=asked, workspaces=["acme", "globex"])
    assert verdict(two, app.caller(again), tool="getThread") == "allowed"
    assert verdict(two, app.caller(app.refresh(tokens))) == "workspace_not_allowed"
