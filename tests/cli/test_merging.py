"""`apply` compares the folder and the database with what it last applied."""

import shutil
from datetime import UTC, datetime

import pytest

from rolegate.client import Caller
from rolegate.embedded import Engine
from rolegate.model.rules import line_of
from rolegate.store.files.folder import read_folder
from rolegate.store.sql.stored_policy import read_stored
from tests.support import services, tenants
from tests.support.policies import append, edit
from tests.support.releases import apply, release
from tests.support.rpc import call, new_key, verdict
from tests.support.services import sql

SOON = datetime(2800, 1, 1, tzinfo=UTC)
ZOE = "g, zoe, role:Viewer, acme"
VERA = "g, vera, role:Viewer, acme"


class World:
    """A folder that has been applied to a database."""

    def __init__(self, folder, url, engine):
        self.folder, self.url, self.engine = folder, url, engine

    def call(self, method, **fields):
        where = {} if method.endswith("Tool") else {"workspace": "acme"}
        call(self.engine, method, **where | fields)

    def edit(self, *changes):
        """Each is "+LINE" or "-LINE"."""
        for change in changes:
            path = self.folder / ("addresses.csv" if "@" in change else "roles.csv")
            if change[0] == "+":
                append(path, change[1:])
            else:
                edit(path, change[1:] + "\n", "")

    def lines(self):
        return set(map(line_of, read_stored(self.url).rules))

    def apply(self, *flags):
        ran = apply(self.folder, self.url, "--json", *flags)
        assert ran.code == 0, ran.err
        return ran.json

    def stops(self, *flags):
        before = read_stored(self.url).revision
        ran = apply(self.folder, self.url, "--json", *flags)
        assert (ran.code, ran.json["applied"], read_stored(self.url).revision) == (1, False, before)
        return {(one["kind"], one["text"]) for one in ran.json["objections"]}

    def forget(self):
        """As in the database of a release that kept no record."""
        sql(self.url, "DELETE FROM rolegate_applied")


@pytest.fixture(scope="module")
def first_applied(tmp_path_factory):
    home = tmp_path_factory.mktemp("merging")
    services.apply(f"sqlite:///{home}/rules.db", tenants.write(home / "folder"))
    return home


@pytest.fixture
def world(first_applied, tmp_path, request):
    home = shutil.copytree(first_applied, tmp_path / "world")
    url = f"sqlite:///{home}/rules.db"
    if getattr(request, "param", "") == "postgresql":
        url = services.apply(request.getfixturevalue("postgres").new_database(), home / "folder")
    with Engine(database=url, rules="database") as engine:
        yield World(home / "folder", url, engine)


on_both = pytest.mark.parametrize("world", ["sqlite", "postgresql"], indirect=True)


def change_much(world):
    world.call("RemoveMember", user="mina")
    world.call("SetMember", user="adam", roles=["Viewer"])
    world.call("SetMember", user="vera", timed_roles=[{"role": "Viewer", "expire_time": SOON}])
    world.call("AddGroupMember", user="kim", group="admins")
    world.call("GrantAddress", user="adam", address="help@acme.example", access="ACCESS_READ")
    world.call("UpdateRole", workspace="*", name="Billing", permissions=["read"])
    world.call("DisableTool", name="pay", reason="INC-7")
    world.call("DeleteWorkspace", workspace="globex")
    world.call("CreateWorkspace", workspace="initech", owner="ivo")


@on_both
@pytest.mark.parametrize("recorded", [True, False])
def test_the_changes_of_both_sides_count(world, recorded):
    change_much(world)
    if recorded:
        sql(world.url, "DELETE FROM casbin_object_rule WHERE v0 = 'adam'")
    else:
        world.forget()
    expected = world.lines()
    world.edit("+" + ZOE, "-g, bill, role:Billing, acme", "+p, role:Viewer, *, view")
    world.edit("-p, adam, acme, sales@acme.example, read")
    append(world.folder / "catalog.toml", "[tools.ping]", "public = true")
    expected |= {ZOE, "p, role:Viewer, *, view"}
    expected -= {"g, bill, role:Billing, acme", "p, adam, acme, sales@acme.example, read"}

    kept = world.apply()["kept"]
    assert {"file": "roles.csv", "text": "g, mina, role:Member, acme"} in kept["removed"]
    assert {"file": "roles.csv", "text": "g, ivo, role:Owner, initech"} in kept["added"]
    assert world.lines() == expected
    assert [verdict(world.engine, "olga", tool=t) for t in ("ping", "pay")] == [
        "allowed",
        "tool_disabled",
    ]
    again = apply(world.folder, world.url)
    assert "g, mina, role:Member, acme  (stays removed)" in again.out
    assert (again.code, world.lines()) == (0, expected)

    assert world.stops("--unsafe-overwrite") == {("deleted", "initech")}
    world.apply("--unsafe-overwrite", "--force")
    assert read_stored(world.url).rules.keys() == read_folder(world.folder).rules.keys()


REMOVE_VERA = "RemoveMember", {"user": "vera"}
END_GLOBEX = "DeleteWorkspace", {"workspace": "globex"}
CONFLICTS = {
    "another role for someone removed": ([REMOVE_VERA], ["+g, vera, role:Billing, acme"]),
    "a group for someone removed": ([REMOVE_VERA], ["+g, vera, group:admins, acme"]),
    "a grant for someone removed": ([REMOVE_VERA], ["+p, vera, acme, a@acme.example, read"]),
    "someone who came and went": (
        [("SetMember", {"user": "zoe", "roles": ["Member"]}), ("RemoveMember", {"user": "zoe"})],
        ["+" + ZOE],
    ),
    "two new roles": (
        [("SetMember", {"user": "vera", "roles": ["Billing"]})],
        ["-" + VERA, "+g, vera, role:Member, acme"],
    ),
    "a grant for someone whom the folder removes": (
        [("GrantAddress", {"user": "vera", "address": "a@acme.example", "access": 1})],
        ["-" + VERA],
    ),
    "more access to what was revoked": (
        [("RevokeAddress", {"user": "adam", "address": "sales@acme.example"})],
        ["-p, adam, acme, sales@acme.example, read", "+p, adam, acme, sales@acme.example, write"],
    ),
    "one role": (
        [("UpdateRole", {"workspace": "*", "name": "Billing", "permissions": ["read"]})],
        ["+p, role:Billing, *, send"],
    ),
    "a deleted workspace": ([END_GLOBEX], ["+g, zoe, role:Viewer, globex"]),
    "another customer's workspace": (
        [END_GLOBEX, ("CreateWorkspace", {"workspace": "globex", "owner": "ivo"})],
        ["+g, zoe, role:Viewer, globex"],
    ),
}


@pytest.mark.parametrize(("calls", "edits"), CONFLICTS.values(), ids=CONFLICTS)
def test_a_conflict_stops_until_a_side_is_preferred(world, calls, edits):
    for method, fields in calls:
        world.call(method, **fields)
    before = world.lines()
    world.edit(*edits)
    found = world.stops("--force")
    assert ("undone", edits[-1][1:]) in found and {kind for kind, _ in found} == {"undone"}
    world.apply("--prefer", "database")
    world.apply()
    assert world.lines() == before


def test_a_conflict_is_named_with_the_ways_on_and_preferring_settles_nothing_else(world):
    for user in ("vera", "mina"):
        world.call("RemoveMember", user=user)
    world.edit("+g, vera, role:Billing, acme")
    said = apply(world.folder, world.url).err
    assert 'Billing, acme  (only in the folder; the database has removed "vera")' in said
    assert "--prefer folder" in said and "--force" not in said
    assert apply(world.folder, world.url, "--prefer", "folder", "--unsafe-overwrite").code == 2
    world.apply("--prefer", "folder")
    assert {VERA, "g, vera, role:Billing, acme"} <= world.lines()
    assert verdict(world.engine, "mina", tool="pay") == "not_a_member"


def test_a_removal_stands_against_a_new_line_many_applies_later(world):
    world.call("RemoveMember", user="vera")
    world.call("DeleteWorkspace", workspace="globex")
    world.call("CreateWorkspace", workspace="globex", owner="ivo")
    world.edit("+" + ZOE)
    world.apply()
    new = {"g, vera, role:Billing, acme", "g, zoe, role:Viewer, globex"}
    world.edit(*("+" + line for line in new))
    assert new <= {text for _, text in world.stops()}


@on_both
def test_a_folder_that_has_caught_up_goes_on_from_there(world):
    world.call("SetMember", user="zoe", roles=["Viewer"])
    world.call("RemoveMember", user="vera")
    world.edit("+" + ZOE, "-" + VERA)
    assert not world.apply()["applied"]
    world.edit("-" + ZOE, "+" + VERA)
    assert world.stops() == {("undone", VERA)}
    world.apply("--prefer", "folder")
    assert world.lines() & {ZOE, VERA} == {VERA}


@pytest.mark.parametrize("how", ["a removal", "another role", "plain SQL", "before any record"])
def test_an_older_folder_brings_back_no_line_that_an_admin_removed(world, how):
    if how == "plain SQL":
        sql(world.url, "DELETE FROM casbin_rule WHERE v0 = 'vera'")
    elif how == "another role":
        world.call("SetMember", user="vera", roles=["Billing"])
        world.edit("+g, vera, role:Billing, acme")
    else:
        world.call("RemoveMember", user="vera")
    world.edit("-" + VERA)
    world.apply()
    world.edit("+" + ZOE)
    world.apply()
    if how == "before any record":
        sql(world.url, "UPDATE rolegate_applied SET withdrawn = ''")
    world.edit("+" + VERA)
    assert world.stops() == {("undone", VERA)}

    # Once a command has given it back, the line is the folder's again.
    world.call("SetMember", user="vera", roles=["Viewer", *["Billing"] * (how == "another role")])
    world.apply()
    for change in "-+":
        world.edit(change + VERA)
        assert world.apply()["applied"]


def test_it_tells_of_the_keys_that_go_on_hold_and_promises_a_held_one_nothing(world):
    new_key(world.engine, "vera")
    world.edit("-" + VERA)
    assert "1 key and 0 apps go on hold" in apply(world.folder, world.url).out
    for change in (VERA, "g, vera, role:Billing, acme"):
        world.edit("+" + change)
        assert world.apply()["credentials"]["keys"] == {"gain": 0, "lose": 0, "hold": 0}
        assert world.engine.on_behalf_of(Caller("olga"), "acme").credentials()[0].hold.id


def test_a_role_that_came_and_has_ended_is_no_conflict(world):
    row = "g2", "vera", "role:Admin", "acme", "2020-01-01T00:00:00Z"
    sql(world.url, f"INSERT INTO casbin_rule (ptype, v0, v1, v2, v3) VALUES {row}")
    world.edit("-" + VERA)
    world.apply()
    assert not any(", vera, " in line for line in world.lines())


def test_changes_that_do_not_fit_together_stop(world):
    world.call("DeleteRole", workspace="globex", name="GlobexClerk", move_members_to="Viewer")
    world.call("SetMember", user="zoe", roles=["Billing"])
    world.edit("+g, kim, role:GlobexClerk, globex")
    world.edit("-p, role:Billing, *, bill", "-g, bill, role:Billing, acme")
    assert world.stops() == {
        ("broken", "g, kim, role:GlobexClerk, globex"),
        ("broken", "g, zoe, role:Billing, acme"),
    }


def test_a_role_does_not_merge_with_a_shared_one_made_since(world):
    world.call("CreateRole", workspace="*", name="Clerk", permissions=["manage"])
    world.edit("+p, role:Clerk, acme, read", "+g, zoe, role:Clerk, acme")
    ran = apply(world.folder, world.url)
    assert ran.code == 1 and '"Clerk" of "acme" clashes' in ran.err


def test_each_side_removing_one_of_two_owners_stops(world):
    world.edit("+g, zoe, role:Owner, acme")
    world.apply()
    world.call("RemoveMember", user="olga")
    world.edit("-g, zoe, role:Owner, acme")
    assert world.stops() == {("ownerless", "acme")}


def test_a_rename_reaches_the_roles_that_the_database_has_changed(world):
    world.call("UpdateRole", workspace="*", name="Billing", permissions=["bill", "read"])
    world.call("CreateRole", name="Clerk", permissions=["bill"])
    edit(world.folder / "catalog.toml", 'bill = "Pay"', 'pay = "Pay"')
    edit(world.folder / "catalog.toml", '["bill"]', '["pay"]\n[renamed]\nbill = "pay"')
    edit(world.folder / "roles.csv", "*, bill", "*, pay")
    world.apply()
    assert {line for line in world.lines() if line.endswith((" pay", " bill"))} == {
        "p, role:Billing, *, pay",
        "p, role:Clerk, acme, pay",
    }
    assert "p, role:Billing, *, read" in world.lines()


@pytest.mark.parametrize("recorded", [True, False])
def test_releases_and_whole_applies_can_be_mixed(world, recorded):
    change_much(world)
    expected = world.lines() | {"p, role:Viewer, *, view"}
    world.edit("+p, role:Viewer, *, view", "-g, bill, role:Billing, acme")
    world.apply("--shared-only")
    assert world.lines() == expected
    if not recorded:  # the last whole apply was an older release's
        sql(world.url, "DELETE FROM rolegate_applied WHERE part = 'workspaces'")
    world.apply()
    assert world.lines() == expected - {"g, bill, role:Billing, acme"}
    world.edit("+p, role:Billing, *, send")
    assert ("undone", "p, role:Billing, *, send") in world.stops("--shared-only")


def test_a_whole_apply_after_releases_alone_keeps_the_customers(tmp_path):
    folder, url = tenants.write(tmp_path / "folder"), f"sqlite:///{tmp_path}/rules.db"
    assert release(folder, url).code == 0
    with Engine(database=url, rules="database") as engine:
        engine.create_workspace("initech", "ivo")
        assert apply(folder, url).code == 0
        assert [place.name for place in engine.list_workspaces()] == ["acme", "globex", "initech"]


def test_the_catalog_keeps_what_was_enabled_or_edited_in_the_database(world):
    catalog = world.folder / "catalog.toml"
    append(catalog, 'disabled = "not yet"')
    world.apply()
    world.call("EnableTool", name="pay")
    append(catalog, "[tools.ping]", "public = true")
    assert world.apply()["kept"]["catalog_changed"]
    assert {verdict(world.engine, "olga", tool=t) for t in ("ping", "pay")} == {"allowed"}

    sql(world.url, "UPDATE rolegate_catalog SET text = replace(text, 'ping', 'pong')")
    assert not world.apply()["applied"]
    append(catalog, "[tools.new]", "public = true")
    assert world.stops() == {("undone", "catalog.toml")}
    world.apply("--prefer", "folder")
    assert {verdict(world.engine, "olga", tool=t) for t in ("new", "pay")} == {"allowed"}


@on_both
@pytest.mark.parametrize(
    "statements",
    [
        ["DELETE FROM casbin_rule WHERE v0 = 'vera'"],
        ["DELETE FROM casbin_rule WHERE v0 = 'vera'", "DELETE FROM rolegate_history"],
    ],
)
def test_with_no_record_what_the_history_cannot_explain_is_a_conflict(world, statements):
    world.forget()
    sql(world.url, *statements)
    assert world.stops() == {("undone", VERA)}
    world.apply("--prefer", "database")
    world.edit("+" + ZOE)
    world.apply()
    assert world.lines() & {ZOE, VERA} == {ZOE}
