"""`rolegate approvals`, on a gateway's files."""

import json

import pytest

from rolegate.client import Caller
from rolegate.embedded import Engine
from tests.cli.in_process import run
from tests.console import shop
from tests.support.rpc import call

NOTE = "fine\nAsked by   olga\x1b[2K\x9b\u202e[red]" + "x" * 5000 + " the end"


@pytest.fixture
def engine(tmp_path):
    with Engine(**shop.settings(tmp_path)) as engine:
        yield engine


@pytest.fixture
def approvals(tmp_path, engine):
    (file := tmp_path / "gateway.toml").write_text('rules = "database"\n')
    return lambda *arguments: run("approvals", *arguments, "--gateway", file)


def test_a_list_shows_whole_arguments_that_stay_text(engine, approvals):
    assert approvals("list", "acme").out == "No call waits for approval.\n"
    assert approvals("list", "acme", "--json").json == []
    waiting = shop.refund(engine, note=NOTE).refusal.approval_id

    lines = approvals("list", "acme").out.splitlines()
    assert lines[:3] == [f"ID         {waiting}", "Tool       refund", "Asked by   kim"]
    assert lines[-3:] == ["Arguments", '  "amount": 250', f'  "note": {json.dumps(NOTE)}']
    listed = approvals("list", "acme", "--json")
    [one] = listed.json
    assert (one["id"], json.loads(one["arguments_json"])["note"]) == (waiting, NOTE)
    assert listed.out.replace("\n", "").isprintable()
    assert approvals("list", "acme", "--json", "--as", "lee").json == []


def test_a_list_shows_the_key_and_what_the_server_looked_up(engine, approvals):
    made = call(engine, "CreateApiKey", user="kim", workspace="acme", name="Night shift")
    looked_up = [("file", "/srv/a", "read")]
    engine.check(Caller(token=made.token), "acme", "tip", {}, resolved_objects=looked_up)
    listed = approvals("list", "acme").out
    assert f'{made.key.id}, named "Night shift"\nAlso uses  file "/srv/a" (read)\n' in listed
    assert listed.endswith("Arguments  none\n")


def test_only_another_person_with_the_permission_decides(engine, approvals):
    first, second = (shop.refund(engine, amount=n).refusal.approval_id for n in (201, 202))
    nobody = approvals("approve", first)
    assert (nobody.code, "--as USER" in nobody.err) == (2, True)
    assert [approvals("approve", first, "--as", user).code for user in ("kim", "lee")] == [1, 1]

    assert approvals("approve", first, "--as", "sam").out.startswith("Approved the call of refund")
    assert shop.refund(engine, amount=201).allowed
    denied = approvals("deny", second, "--as", "sam", "--reason", "Ask for a receipt", "--json")
    assert denied.json["id"] == second
    assert "Ask for a receipt" in shop.refund(engine, amount=202).refusal.message
    assert approvals("approve", second, "--as", "olga").code == 2
