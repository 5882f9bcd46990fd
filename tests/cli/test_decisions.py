"""`rolegate decisions`."""

import csv
from time import time_ns

import pytest

from rolegate.client import Caller
from tests.cli.in_process import run
from tests.support import tenants
from tests.support.processes import ADMIN_TOKEN, Server
from tests.support.rpc import call
from tests.support.services import sql


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("decisions")
    flags = ("--policies", tenants.write(home / "p"), "--decision-log", "database")
    with Server(home, *flags, "--decision-log-objects", "--decision-retention-days", 7) as server:
        client = server.client()
        server.key = call(client, "CreateApiKey", user="olga", workspace="acme", name="k")
        client.check(Caller(token=server.key.token), "acme", "send", {"from": "a@acme.example"})
        client.check(Caller("mina", app="notes"), "globex", "pay", call_id="c1")
        client.check(Caller("mina"), "acme", "=cmd()\x1b[2J", audit_only=True)
        yield server


def decisions(server, *flags, **variables):
    given = {"ROLEGATE_SERVER": server.address, "ROLEGATE_ADMIN_TOKEN": ADMIN_TOKEN}
    return run("decisions", *flags, **given, **variables)


def test_each_flag_narrows_the_list(server):
    for flags, codes in (
        ([], ["unknown_tool", "app_not_approved", ""]),
        (["--user", "olga"], [""]),
        (["--key-id", server.key.key.id], [""]),
        (["--app", "notes"], ["app_not_approved"]),
        (["--call", "c1"], ["app_not_approved"]),
        (["--tool", "send", "--since", "1h"], [""]),
        (["--until", "1h"], []),
        (["--workspace", "acme", "--refused"], ["unknown_tool"]),
        (["--workspace", "acme", "--as", "adam"], ["unknown_tool", ""]),
    ):
        ran = decisions(server, "--json", *flags, ROLEGATE_KEY="the-secret-of-a-proxy")
        assert ([each["code"] for each in ran.json["decisions"]], ran.err) == (codes, ""), flags
    assert "missing_permission" in decisions(server, "--workspace", "acme", "--as", "mina").err


def test_a_callers_text_stays_text_on_a_terminal_and_in_a_spreadsheet(server):
    table = decisions(server).out
    assert "\x1b" not in table and "unknown_tool (dry run)" in table
    assert "address:write a@acme.example" in table
    newest, *_ = csv.DictReader(decisions(server, "--csv").out.splitlines())
    assert newest["TOOL"] == "'=cmd()\\x1b[2J"


def test_it_says_what_the_list_may_lack(server, shipped):
    assert "raise --limit" in decisions(server, "--limit", 2).err
    assert "7-day retention" in decisions(server, "--since", "8d").err
    url, now = f"sqlite:///{server.state}/rolegate.db", time_ns() // 1000
    sql(url, f"INSERT INTO rolegate_decision_gap VALUES ({now}, 1, {now}, 1200)")
    assert "lost 1,200" in decisions(server).err
    sql(url, "DELETE FROM rolegate_decision_gap")

    ran = decisions(shipped)
    assert (ran.code, ran.out, "serve with --decision-log database" in ran.err) == (2, "", True)
