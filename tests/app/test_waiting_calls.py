"""Calls that need a second person's approval."""

import json

import pytest

from tests.support import payments
from tests.support.payments import LARGE, approve, ask, code, codes, filed, question, waiting
from tests.support.rpc import call, fails, pages
from tests.support.services import sql
from tests.support.tenants import refused

pytestmark = pytest.mark.policy(payments)

ONCE = ["allowed", "approval_required"]


def deny(client, id_, user="abe", reason="too much"):
    return call(client, "DenyCall", id=id_, reason=reason, on_behalf_of={"user": user})


def history(client, user=None):
    on_behalf_of = {"user": user} if user else None
    entries = call(client, "ListHistory", workspace="acme", on_behalf_of=on_behalf_of).entries
    return [(one.actor, *one.added) for one in entries if one.action.endswith("Call")]


def test_an_approved_call_runs_once(on_any):
    client = on_any.client()
    assert codes(client, 1, "refund", {"amount": 100}) == ["allowed"]
    id_ = filed(client)
    again = ask(client, "refund", dict(reversed(LARGE.items()))).refusal
    assert again.approval_id == id_
    assert f"as {id_}; once it is approved, repeat it with exactly the same" in again.message
    (shown,) = waiting(client, "abe")
    assert (shown.id, shown.user, shown.decidable) == (id_, "mina", True)
    assert shown.arguments_json == '{"amount":500,"note":"broken"}'

    approve(client, id_)
    assert not waiting(client)
    for how in ("probe", "audit_only"):
        assert codes(client, 2, "refund", LARGE, **{how: True}) == ["allowed"] * 2
    assert codes(client, 2, "refund", LARGE) == ONCE
    assert codes(client, 1, "refund", LARGE, recheck=True) == ["allowed"]

    assert approve(client, id_).id == id_  # a repeat, which gives nothing more
    assert filed(client) != id_
    words = f"approval of the call {id_} that mina made: refund "
    assert history(client) == [("abe", words + shown.arguments_json)]
    assert history(client, "aud") == [("abe", words + '{"amount":500}')]


def test_an_approval_fits_no_other_call(on_files):
    client, arguments = on_files.client(), {"amount": 500, "all": 1}
    key = call(client, "CreateApiKey", user="mina", workspace="acme", name="Laptop")
    approve(client, filed(client, arguments=arguments))
    thread = {"address": "a@b.example", "access": "ACCESS_READ"}
    assert code(ask(client, "refund", arguments, resolved_addresses=[thread])) != "allowed"
    others = [
        filed(client, arguments=arguments | {"all": True}),
        filed(client, arguments=arguments | {"all": "1"}),
        filed(client, arguments=arguments | {"more": None}),
        filed(client, arguments=arguments | {"all": [0] * 1001 + [1]}),
        filed(client, arguments=arguments | {"all": [0] * 1001 + [2]}),
        filed(client, "payout", arguments),
        filed(client, arguments=arguments, caller="kim"),
        filed(client, arguments=arguments, caller={"token": key.token}),
    ]
    filed(client, arguments=arguments, workspace="globex")
    assert [one.id for one in waiting(client)] == others
    assert (waiting(client)[-1].key_id, waiting(client)[-1].credential_name) == (
        key.key.id,
        "Laptop",
    )
    assert len({*others}) == len(others)
    assert codes(client, 2, "refund", arguments) == ONCE


def test_the_agent_is_told_of_a_denial_and_does_not_ask_again(on_sql):
    client = on_sql.client()
    deny(client, id_ := filed(client))
    for _ in range(2):
        refusal = ask(client, "refund", LARGE).refusal
        assert (refusal.code, refusal.approval_id) == ("approval_denied", id_)
        assert 'with the reason "too much"' in refusal.message
    for user in ("abe", "olga"):
        with fails("NOT_FOUND"):
            approve(client, id_, user)
    assert not waiting(client)
    assert history(client)[0][1].endswith("; reason: too much")


def test_only_another_person_with_the_permission_decides_or_sees(on_any):
    client = on_any.client()
    own, minas = filed(client, caller="olga"), filed(client)
    key = call(client, "CreateApiKey", user="abe", workspace="acme", name="k").token
    with refused("beyond_own_access", "another person must"):
        approve(client, own, "olga")
    for agent in ({"token": key}, {"user": "abe", "app": "a"}, {"user": "abe", "scopes": {}}):
        for method in ("ApproveCall", "DenyCall", "ListWaitingCalls"):
            about = {"workspace": "acme"} if method == "ListWaitingCalls" else {"id": own}
            with refused("beyond_own_access", "only a person"):
                call(client, method, **about, on_behalf_of=agent)
    with refused("missing_permission"):
        deny(client, own, "kim")
    with refused("not_a_member"):
        approve(client, own, "gil")
    with refused("not_a_member"):
        waiting(client, "gil")
    with fails("NOT_FOUND"):
        call(client, "ApproveCall", id=own, workspace="globex", on_behalf_of={"user": "abe"})
    with fails("INVALID_ARGUMENT", "on_behalf_of"):
        call(client, "ApproveCall", id=own)
    seen = {user: waiting(client, user) for user in ("olga", "mina", "kim")}
    assert {user: [(one.id, one.decidable) for one in some] for user, some in seen.items()} == {
        "olga": [(own, False), (minas, True)],
        "mina": [(minas, False)],
        "kim": [],
    }


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("SetMember", {"workspace": "acme", "roles": ["Clerk"]}),
        ("SuspendPerson", {"workspace": "acme"}),
    ],
)
def test_an_approval_ends_with_its_approvers_permission(on_sql, method, fields):
    client = on_sql.client()
    approve(client, first := filed(client))
    call(client, method, user="abe", **fields)
    second = filed(client)
    assert second != first
    approve(client, second, "olga")
    assert codes(client, 2, "refund", LARGE) == ONCE


def test_an_approval_by_an_asserted_group_is_short_and_follows_the_groups_roles(on_sql):
    client = on_sql.client()
    lives = []
    for user in ("abe", "zoe"):
        one = approve(client, filed(client), user, groups=["finance"])
        lives.append(round((one.expire_time.seconds - one.create_time.seconds) / 300) * 5)
        assert codes(client, 2, "refund", LARGE) == ONCE
    assert lives == [60, 15]
    approve(client, filed(client), "zoe", groups=["finance"])
    sql(on_sql.url, "DELETE FROM casbin_rule WHERE v0 = 'group:finance'")
    filed(client)


def test_a_count_and_an_approval_are_taken_together_or_not_at_all(on_sql):
    client = on_sql.client()
    for number in (1, 2):
        approve(client, filed(client, "payout", {"n": number}))
    assert [code(ask(client, "payout", {"n": n})) for n in (1, 2)] == ["allowed", "rate_limited"]
    sql(on_sql.url, "DELETE FROM rolegate_counted_call")
    results = call(client, "BatchCheckInvoke", checks=[question("payout", {"n": 2})] * 2).results
    assert [*map(code, results)] == ONCE


def test_calls_expire_and_only_so_many_wait(on_sql):
    client = on_sql.client()
    ids = [filed(client, arguments={"n": n}) for n in range(20)]
    refusal = ask(client, "refund", LARGE).refusal
    assert (refusal.approval_id, "20 of yours are waiting" in refusal.message) == ("", True)
    ids.append(filed(client, caller="kim"))
    for size in (8, 100):
        listed = pages(client, "ListWaitingCalls", workspace="acme", page_size=size)
        found = [(one.create_time.ToNanoseconds(), one.id) for page in listed for one in page.calls]
        assert found == sorted(found) and sorted(id_ for _, id_ in found) == sorted(ids)
    with fails("INVALID_ARGUMENT", "page_token"):
        call(client, "ListWaitingCalls", workspace="acme", page_token="YWJj")

    approve(client, ids[0])
    sql(on_sql.url, "UPDATE rolegate_waiting_call SET expire_time = create_time")
    assert not waiting(client)
    with fails("NOT_FOUND"):
        approve(client, ids[1])
    assert filed(client, arguments={"n": 0}) not in ids


def test_what_could_not_be_shown_exactly_never_waits(on_files):
    client = on_files.client()
    for value, words in [
        (2**53, "rounded"),
        (float("nan"), "exactly"),
        (float("inf"), "exactly"),
        ("x" * 70_000, "64 KiB"),
    ]:
        refusal = ask(client, "refund", {"order": {"id": value}}).refusal
        assert (refusal.code, refusal.approval_id) == ("approval_required", "")
        assert words in refusal.message
    for how in ("probe", "audit_only"):
        assert ask(client, "refund", LARGE, **{how: True}).refusal.approval_id == ""
    assert not waiting(client)

    filed(client, arguments=(hidden := {"to": "é\u202e\0\n\U000e0041"}))
    (shown,) = waiting(client)
    assert shown.arguments_json == r'{"to":"é\u202e\u0000\n\udb40\udc41"}'
    assert json.loads(shown.arguments_json) == hidden


def test_calls_go_with_their_member_and_their_workspace(on_sql):
    client, mina = on_sql.client(), {"workspace": "acme", "user": "mina"}
    approve(client, filed(client))
    call(client, "RemoveMember", **mina)
    call(client, "SetMember", **mina, roles=["Clerk"])
    filed(client)

    # The copy stands for a check that was under way all the while.
    sql(on_sql.url, "CREATE TABLE late AS SELECT * FROM rolegate_waiting_call")
    call(client, "DeleteWorkspace", workspace="acme")
    assert not sql(on_sql.url, "SELECT id FROM rolegate_waiting_call")
    call(client, "CreateWorkspace", workspace="acme", owner="mina")
    sql(on_sql.url, "INSERT INTO rolegate_waiting_call SELECT * FROM late", "DROP TABLE late")
    assert not waiting(client)
    assert [filed(client)] == [one.id for one in waiting(client)]


def test_erasure_leaves_no_call_that_names_the_person(on_sql):
    client, email = on_sql.client(), "kim@acme.example"
    ask(client, "mail", caller="kim")
    deny(client, filed(client, arguments={"home": "1 Elm Street"}, caller="kim"))
    approve(client, filed(client, arguments={"text": f"Write to\n{email}"}))
    kept = filed(client, arguments={"text": "skim the kimono"})
    call(client, "ErasePerson", user="kim", emails=[email])
    assert sql(on_sql.url, "SELECT id FROM rolegate_waiting_call") == [(kept,)]
    assert not sql(on_sql.url, "SELECT 1 FROM rolegate_counted_call")
    assert len(events := history(client)) == 2
    assert not any(word in str(events) for word in ("kim", "Elm"))
