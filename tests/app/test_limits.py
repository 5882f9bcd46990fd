"""A tool's `limit`."""

import pytest

from tests.support import payments
from tests.support.payments import ask, code, codes, question
from tests.support.rpc import call
from tests.support.services import sql

pytestmark = pytest.mark.policy(payments)

THREE = ["allowed"] * 3


def age(service, seconds, where="TRUE"):
    change = f"SET time_us = time_us - {seconds * 10**6} WHERE {where}"
    sql(service.database, f"UPDATE rolegate_counted_call {change}")


def test_a_limit_counts_one_persons_calls_in_one_workspace_through_all_their_keys(on_any):
    client = on_any.client()
    key = {"token": call(client, "CreateApiKey", user="mina", workspace="acme", name="k").token}
    assert codes(client, 2, "mail", call_id="same") + codes(client, 1, "mail", caller=key) == THREE
    assert codes(client, 1, "mail") == codes(client, 1, "mail", caller=key) == ["rate_limited"]
    assert codes(client, 3, "mail", caller="kim") == THREE
    assert codes(client, 3, "mail", workspace="globex") == codes(client, 3, "bulk") == THREE


def test_the_window_slides_and_the_refusal_says_when(on_sql):
    client = on_sql.client()
    assert codes(client, 3, "mail") == THREE
    age(on_sql, 1800, "serial = 1")
    refusal = ask(client, "mail").refusal
    assert refusal.message == (
        'Refused (rate_limited): you have reached the limit of 3 calls of "mail" per hour; '
        "try again in 30 minutes"
    )
    assert 1700 < refusal.retry_after.ToSeconds() <= 1800
    age(on_sql, 1800)
    assert codes(client, 2, "mail") == ["allowed", "rate_limited"]


def test_only_the_first_check_of_a_call_that_runs_counts(on_any):
    client = on_any.client()
    free = ({"probe": True}, {"audit_only": True}, {"recheck": True})
    for how in free:
        assert codes(client, 4, "mail", **how) == ["allowed"] * 4
    unscoped = {"user": "mina", "scopes": {}}
    assert codes(client, 3, "mail", caller=unscoped) == ["missing_scope"] * 3
    assert codes(client, 4, "mail") == [*THREE, "rate_limited"]
    told = [code(ask(client, "mail", **how)) for how in free]
    assert told == ["rate_limited", "rate_limited", "allowed"]


def test_a_batch_is_counted_in_order(on_sql):
    client = on_sql.client()
    ask(client, "mail")
    checks = [question("mail", caller=who) for _ in range(4) for who in ("mina", "kim")]
    results = call(client, "BatchCheckInvoke", checks=[*checks, question("read")]).results
    assert [one.allowed for one in results] == [*[True] * 4, False, True, False, False, True]


def test_made_up_names_give_no_further_calls(on_files):
    client = on_files.client()
    assert [code(ask(client, "ping", workspace=name)) for name in ("a", "b", "acme")] == [
        "allowed",
        "rate_limited",
        "allowed",
    ]
    reports = [ask(client, f"report://{year}", kind="KIND_RESOURCE") for year in (2025, 2026)]
    assert [*map(code, reports)] == ["allowed", "rate_limited"]


def test_calls_from_before_the_clock_was_set_back_count_for_one_period(on_sql):
    client = on_sql.client()
    codes(client, 3, "mail")
    age(on_sql, -(10**8))
    assert ask(client, "mail").refusal.retry_after.ToSeconds() == 3600
    age(on_sql, 3600)
    assert codes(client, 4, "mail") == [*THREE, "rate_limited"]


def test_counts_outlast_a_removal_but_not_the_workspace(on_sql):
    client, mina = on_sql.client(), {"workspace": "acme", "user": "mina"}
    codes(client, 3, "mail")
    call(client, "RemoveMember", **mina)
    call(client, "SetMember", **mina, roles=["Clerk"])
    assert codes(client, 1, "mail") == ["rate_limited"]
    call(client, "DeleteWorkspace", workspace="acme")
    call(client, "CreateWorkspace", workspace="acme", owner="mina")
    assert codes(client, 3, "mail") == THREE
