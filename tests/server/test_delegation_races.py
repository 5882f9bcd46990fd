"""Admins who act at the same moment, through two replicas on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

from rolegate.client import AdminRefused, Caller
from rolegate.store.sql.locks import Lock
from tests.support import tenants
from tests.support.processes import eventually
from tests.support.rpc import call
from tests.support.services import apply, sql

_WAITING = """SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database
    WHERE datname = current_database() AND locktype = 'advisory' AND NOT granted"""


@pytest.fixture
def url(postgres, tmp_path):
    return apply(postgres.new_database(), tenants.write(tmp_path / "policy"))


@pytest.fixture
def replicas(url, serve):
    return [serve("--rules", "database", "--database", url).client() for _ in range(2)]


@contextmanager
def queued(url, *attempts):
    """Starts each while the rules are locked, in order. They run when the block ends."""
    with ThreadPoolExecutor() as threads, psycopg.connect(url) as holder:
        holder.execute(f"SELECT pg_advisory_xact_lock({Lock.RULES.value})")
        started = []
        for attempt in attempts:
            started.append(threads.submit(outcome, attempt))
            eventually(lambda: sql(url, _WAITING)[0][0] >= len(started))
        yield started


def outcome(attempt):
    try:
        return "changed" if attempt() else "unchanged"
    except AdminRefused as error:
        return error.refusal.code


def owners(client):
    members = call(client, "ListMembers", workspace="acme").members
    return [member.user for member in members if "Owner" in member.roles]


@pytest.mark.parametrize(
    ("victims", "second", "left"),
    [(("otto", "olga"), "not_a_member", "olga"), (("olga", "otto"), "last_owner", "otto")],
    ids=["remove each other", "leave"],
)
def test_two_owners_who_act_at_once_leave_one(url, replicas, victims, second, left):
    call(replicas[0], "SetMember", workspace="acme", user="otto", roles=["Owner"])
    olga, otto = (
        c.on_behalf_of(Caller(u), "acme") for c, u in zip(replicas, ("olga", "otto"), strict=True)
    )
    with queued(
        url, lambda: olga.remove_member(victims[0]), lambda: otto.remove_member(victims[1])
    ) as started:
        pass
    assert [attempt.result() for attempt in started] == ["changed", second]
    assert [owners(client) for client in replicas] == [[left], [left]]


def test_two_owners_who_remove_each_other_leave_one_whoever_is_first(replicas):
    with ThreadPoolExecutor() as threads:
        for _ in range(25):
            for user in ("olga", "otto"):
                call(replicas[0], "SetMember", workspace="acme", user=user, roles=["Owner"])
            ended = threads.map(
                lambda client, user, other: outcome(
                    lambda: client.on_behalf_of(Caller(user), "acme").remove_member(other)
                ),
                replicas,
                ("olga", "otto"),
                ("otto", "olga"),
            )
            assert sorted(ended) == ["changed", "not_a_member"]
            assert len(owners(replicas[1])) == 1


def test_an_admin_who_is_being_demoted_slips_no_change_in_afterwards(url, replicas):
    olga, adam = (
        c.on_behalf_of(Caller(u), "acme") for c, u in zip(replicas, ("olga", "adam"), strict=True)
    )
    with queued(
        url, lambda: olga.set_member("adam", ["Viewer"]), lambda: adam.set_member("pal", ["Admin"])
    ) as started:
        assert adam.members()  # he was an Admin when his request arrived
    assert [attempt.result() for attempt in started] == ["changed", "missing_permission"]
    assert olga.members("pal") == []


def test_a_key_that_is_revoked_while_its_change_waits_changes_nothing(url, replicas):
    made = call(replicas[0], "CreateApiKey", user="adam", workspace="acme", name="k")
    key = replicas[1].on_behalf_of(Caller(token=made.token), "acme")
    with queued(url, lambda: key.set_member("pal", ["Admin"])) as (attempt,):
        assert call(replicas[0], "RevokeApiKey", user="adam", id=made.key.id).changed
    assert attempt.result() == "invalid_token"
