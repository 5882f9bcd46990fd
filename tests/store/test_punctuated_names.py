"""Names with commas, quotes, "#" and lone brackets, from an RPC to the rows and back."""

import re

import casbin
import pytest
from casbin_sqlalchemy_adapter import Adapter

from rolegate.client import Caller
from rolegate.store.files.folder import read_folder
from rolegate.store.shipped import SHIPPED
from rolegate.store.sql.database import Database
from rolegate.store.sql.stored_policy import read_stored
from tests.support import company
from tests.support.dumps import mentions
from tests.support.policies import append
from tests.support.processes import rolegate
from tests.support.rpc import call, new_key, pages, verdict
from tests.support.services import sql

pytestmark = pytest.mark.policy(company)

USER = r"CN=Smith\, Jo,OU=Staff,DC=acme,DC=example"
GROUP = 'Sales, "EMEA" # 2)'
FOLDER = "/clients/Birch, Alder & Co"
GRANT = {"workspace": "acme", "user": f"group:{GROUP}", "kind": "file", "object": f"{FOLDER}/**"}


@pytest.fixture
def transport():
    return "embedded"


@pytest.fixture
def client(on_sql):
    client = on_sql.client()
    call(client, "SetMember", workspace="acme", user=f"group:{GROUP}", roles=["Reader"])
    call(client, "AddGroupMember", workspace="acme", user=USER, group=GROUP)
    call(client, "GrantObject", **GRANT, access="ACCESS_READ")
    return client


def reads(client, caller, path=f"{FOLDER}/lease.pdf"):
    return verdict(client, caller, "acme", "read", {"path": path})


def test_they_are_granted_listed_and_taken_away(client):
    assert reads(client, USER) == reads(client, Caller("cy", groups=[GROUP])) == "allowed"
    assert reads(client, USER, "/clients/Birch/lease.pdf") == "object_not_granted"
    assert reads(client, Caller("cy", groups=["Sales"])) == "not_a_member"
    listed = pages(client, "ListGroups", workspace="acme", page_size=1)
    assert {group.name for page in listed for group in page.groups} == {GROUP, "contractors", "ops"}
    [entry] = call(client, "ListHistory", workspace="acme", user=USER).entries
    assert entry.added == [f'g, "{USER}", "group:Sales, ""EMEA"" # 2)", acme']

    assert not call(client, "GrantObject", **GRANT, access="ACCESS_READ").changed
    call(client, "RevokeObject", **GRANT)
    assert reads(client, USER) == "object_not_granted"
    call(client, "RemoveMember", workspace="acme", user=USER)
    assert reads(client, USER) == "not_a_member"


def test_no_name_forges_a_rule_in_a_stock_enforcer(client, on_sql, tmp_path):
    for user in ("eve, role:Owner, acme", "a)", "(a"):
        call(client, "SetMember", workspace="acme", user=user, roles=["Reader"])
    assert rolegate("export", tmp_path / "out", "--database", on_sql.url).returncode == 0
    assert read_folder(tmp_path / "out").rules.keys() == read_stored(on_sql.url).rules.keys()
    with Database(on_sql.url) as database:
        for adapter in (Adapter(database.engine), str(tmp_path / "out" / "roles.csv")):
            stock = casbin.Enforcer(str(SHIPPED / "roles.conf"), adapter)
            assert not stock.enforce("eve", "acme", "files:read")
            assert stock.enforce("eve*%2C role:Owner*%2C acme", "acme", "files:read")
            assert not stock.enforce("eve*%2C role:Owner*%2C acme", "acme", "files:write")


def test_a_row_with_a_bare_comma_grants_nothing_and_is_reported(client, on_sql):
    insert = "INSERT INTO casbin_rule (ptype, v0, v1, v2) VALUES ('g', 'a,b', 'role:Owner', 'acme')"
    sql(on_sql.url, insert)
    assert reads(client, "a,b") == "not_a_member"
    [problem] = call(client, "GetStatus").problems
    assert problem.fix == "write g, a*%2Cb, role:Owner, acme"


def test_a_key_stays_on_hold_if_plain_sql_removes_its_owner_and_adds_them_again(client, on_sql):
    key, own = new_key(client, USER), "WHERE substr(v0, 1, 3) = 'CN='"
    sql(on_sql.url, f"UPDATE casbin_rule SET v2 = 'other' {own}")
    sql(on_sql.url, f"UPDATE casbin_rule SET v2 = 'acme' {own}")
    assert reads(client, USER) == "allowed"
    assert "on hold" in client.check(key, "acme", "read", {"path": FOLDER}).refusal.message


def test_apply_remembers_their_lines_and_erasure_finds_them(on_sql):
    user, client = 'Quux, "Jo"', on_sql.client()
    append(on_sql.policies / "roles.csv", 'g, "Quux, ""Jo""", role:Reader, acme')
    apply = ("apply", "--yes", "--policies", on_sql.policies, "--database", on_sql.url)
    assert rolegate(*apply).returncode == 0
    call(client, "RemoveMember", workspace="acme", user=user)
    rolegate(*apply)
    assert reads(client, user) == "not_a_member"

    call(client, "SetMember", workspace="acme", user=user, roles=["Staff"])
    assert mentions(on_sql.url, re.compile("Quux"))
    while not call(client, "ErasePerson", user=user).finished:
        pass
    assert not mentions(on_sql.url, re.compile("Quux"))
