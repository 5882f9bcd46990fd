"""What a provider's changes to users do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rolegate.client import Caller
from rolegate.model.people import Profile
from rolegate.store.scim.tables import forget
from rolegate.store.sql import directory
from rolegate.store.sql.database import Database
from rolegate.store.sql.locks import Lock
from tests.support.rpc import call, new_key, tool_names, verdict
from tests.support.scim import ENTERPRISE, USER, op
from tests.support.services import sql

on_sqlite = pytest.mark.parametrize("server", ["sqlite"], indirect=True)
SCIM = "SUSPENSION_SOURCE_SCIM"


def state(server, caller, workspace="acme"):
    return verdict(server.client(), caller, workspace, "send", {"from": "ceo@acme.example"})


def profiles(server):
    with Database(server.database) as database, database.reading() as connection:
        return [*directory.about(connection, Profile, "acme")]


def keys_of(server, user):
    return call(server.client(), "ListApiKeys", user=user).keys


def test_deactivating_suspends_in_that_workspace_and_activating_brings_all_back(server, idp):
    key, mina = new_key(server.client()), f"/Users/{idp.add_user('mina')}"
    assert state(server, key) == "allowed"
    assert idp.patch(mina, op("Replace", "active", "False"))["active"] is False
    assert state(server, "mina") == state(server, key) == "suspended"
    assert tool_names(server.client(), "mina", "globex") == ["open"]
    assert idp.patch(mina, op("replace", None, {"active": True}))["active"] is True
    assert state(server, key) == "allowed"


@on_sqlite
def test_only_a_stated_active_reactivates(server, idp):
    mina = f"/Users/{idp.add_user('mina', active=False)}"
    bare = {"schemas": [USER], "userName": "mina"}
    assert idp.ok("PUT", mina, bare)["active"] is False
    assert idp.ok("PUT", mina, bare | {"active": None})["active"] is False
    assert idp.patch(mina, op("add", "title", "Chief"))["active"] is False
    assert "active" not in idp.patch(mina, op("remove", "active"))
    idp.patch(mina, op("replace", "userName", "adam"))
    assert state(server, "mina") == state(server, "adam") == "suspended"
    assert idp.ok("POST", "/Users", bare)["active"] is False
    assert state(server, "mina") == "suspended"
    assert idp.ok("POST", "/Users", bare | {"userName": "zoe"})["active"] is True


@on_sqlite
def test_active_follows_scims_own_suspension_and_no_other(server, idp):
    client, mina = server.client(), f"/Users/{idp.add_user('mina', active=False)}"
    call(client, "ResumePerson", workspace="acme", user="mina", sources=[SCIM])
    assert idp.patch(mina, op("add", "title", "Chief"))["active"] is True
    assert state(server, "mina") == "allowed"
    client.suspend_person("mina", "acme")
    assert idp.patch(mina, op("replace", "active", True))["active"] is True
    assert state(server, "mina") == "suspended"


@on_sqlite
def test_a_deactivation_in_a_suspended_workspace_is_not_lost(server, idp):
    server.client().suspend_workspace("acme")
    idp.patch(f"/Users/{idp.add_user('mina')}", op("replace", "active", False))
    server.client().resume_workspace("acme")
    assert state(server, "mina") == "suspended"


def test_a_deleted_user_is_kept_out_and_their_successor_inherits_nothing(server, idp):
    client, key = server.client(), new_key(server.client())
    call(client, "ApproveApp", user="mina", app="chat", workspaces=["acme", "globex"])
    mina = idp.add_user("mina")
    group = idp.add_group("staff", mina)
    idp.ok("DELETE", f"/Users/{mina}")

    assert idp.refused("GET", f"/Users/{mina}") == (404, None)
    assert state(server, Caller("mina", groups=["admins"])) == "suspended"
    assert (idp.members_of(group), profiles(server), [*keys_of(server, "mina")]) == (set(), [], [])
    (app,) = call(client, "ListConnectedApps", user="mina").apps
    assert app.workspaces == ["globex"]

    assert idp.add_user("mina") != mina
    assert state(server, "mina") == ("not_a_member" if server.url else "allowed")
    assert not keys_of(server, "mina") and not tool_names(client, key)


def test_a_new_id_is_a_leave_and_a_join(server, idp):
    client, zoe = server.client(), idp.add_user("zoe", displayName="Zoe")
    group = idp.add_group("admins", zoe)
    key = new_key(client, "zoe")
    assert idp.patch(f"/Users/{zoe}", op("replace", "userName", "zed"))["id"] == zoe
    assert state(server, "zoe") == "suspended"
    assert tool_names(client, "zed") == ["open", "send"]
    assert idp.members_of(group) == {zoe}
    assert profiles(server) == [Profile("acme", "zed", "Zoe", by_scim=True)]
    idp.patch(f"/Users/{zoe}", op("replace", "userName", "zoe"))
    assert (tool_names(client, "zoe"), tool_names(client, key)) == (["open", "send"], [])


@on_sqlite
def test_a_former_members_held_keys_do_not_pass_to_a_new_person(server, idp):
    client = server.client()
    call(client, "AddGroupMember", workspace="acme", user="zoe", group="admins")
    new_key(client, "zoe")
    call(client, "RemoveGroupMember", workspace="acme", user="zoe", group="admins")
    assert keys_of(server, "zoe")
    idp.add_user("zoe")
    assert not keys_of(server, "zoe")


@on_sqlite
def test_with_external_ids_a_new_user_name_changes_no_access(server, connect):
    idp, key = connect(user_id="externalId"), new_key(server.client())
    mina = f"/Users/{idp.add_user('m@acme.example', externalId='mina')}"
    idp.patch(mina, op("replace", "userName", "mina.m@acme.example"))
    assert state(server, key) == "allowed"
    other = {"schemas": [USER], "userName": "other"}
    assert idp.refused("POST", "/Users", other) == (400, "invalidValue")
    assert idp.refused("POST", "/Users", other | {"externalId": "mina"}) == (409, "uniqueness")


@on_sqlite
def test_the_forms_that_entra_sends_are_understood(server, idp):
    boss, mina = idp.add_user("olga"), idp.add_user("mina", addresses=None, meta={"x": 1})
    user = idp.patch(
        f"/Users/{mina}",
        op("Add", 'emails[type eq "work"].value', "Mina@Corp.local"),
        op("Add", f"{ENTERPRISE}:manager", boss),
        op("Add", "urn:ietf:params:scim:schemas:extension:Acme:2.0:User:tag", "ignored"),
        op("Add", 'roles[primary eq "True"].value', "Admin"),
        op("replace", None, {"name.givenName": "Mina", f"{ENTERPRISE}:department": "Sales"}),
        op("replace", None, {"id": mina, "name": {"familyName": "M\n\u202eoss"}}),
    )
    assert user["emails"] == [{"type": "work", "value": "Mina@Corp.local"}]
    assert user[ENTERPRISE] == {"department": "Sales", "manager": {"value": boss}}
    assert Profile("acme", "mina", "Mina M oss", "Mina@Corp.local", True) in profiles(server)
    user = idp.patch(f"/Users/{mina}", op("Add", "manager", [{"$ref": None, "value": mina}]))
    assert user[ENTERPRISE]["manager"] == {"value": mina}
    assert idp.found("/Users", f'id eq "{mina}" and manager eq "{mina}"') == [mina]
    assert idp.found("/Users", f'id eq "{mina}" and manager eq "{boss}"') == []
    user = idp.patch(
        f"/Users/{mina}",
        op("Remove", f'manager[value eq "{mina}"]'),
        op("Remove", "department", "Sales"),
        op("Replace", 'roles[primary eq "True"].value', "Viewer"),
        op("replace", None, {'emails[type eq "work"].value': "m@corp.local"}),
    )
    assert ENTERPRISE not in user and user["emails"][0]["value"] == "m@corp.local"
    assert user["roles"] == [{"value": "Viewer", "primary": True}]


@on_sqlite
def test_okta_can_send_back_what_it_has_read(server, idp):
    mina = idp.add_user("mina", groups=[])
    idp.add_group("staff", mina)
    manager = {"value": "olga", "displayName": "Olga"}
    sent = idp.ok("GET", f"/Users/{mina}") | {"active": False, ENTERPRISE: {"manager": manager}}
    assert idp.ok("PUT", f"/Users/{mina}", sent)["groups"] == sent["groups"]
    assert state(server, "mina") == "suspended"


@pytest.mark.parametrize("server", ["postgresql"], indirect=True)
def test_changes_that_touch_no_key_or_rule_do_not_wait_for_the_lock_on_the_rules(server, idp):
    with Database(server.database) as database, database.writing(Lock.RULES):
        idp.add_group("admins", zoe := idp.add_user("zoe"))
        assert idp.tools("zoe") == ["open", "send"]
        idp.patch(f"/Users/{zoe}", op("replace", "active", False))
        assert state(server, "zoe") == "suspended"


@on_sqlite
@pytest.mark.parametrize("user_id", ["userName", "externalId"])
def test_a_new_id_that_is_refused_alone_does_not_hold_up_a_deactivation(server, connect, user_id):
    idp = connect(user_id=user_id, prefixes=["m"])
    mina = f"/Users/{idp.add_user('mina', externalId='mina')}"
    for name in ("adam", "mina *left", "m" * 2000):
        idp.patch(mina, renaming := op("replace", user_id, name), expect=400)
        assert idp.patch(mina, renaming, op("replace", "active", False))["active"] is False
        assert state(server, "mina") == "suspended"
        assert state(server, "adam") != "suspended"
        idp.patch(mina, op("replace", None, {user_id: "mina", "active": True}))
        assert state(server, "mina") == "allowed"


@pytest.mark.parametrize("server", ["sqlite", "postgresql"], indirect=True)
def test_a_deletion_withdraws_the_invitations_to_that_id_and_email(server, idp):
    zoe = idp.add_user("zoe", emails=[{"value": "zoe@acme.example"}])
    acme = server.client().on_behalf_of(Caller("olga"), "acme")
    for whom in ({"user": "zoe"}, {"email": "zoe@acme.example"}, {"user": "yan"}):
        acme.invite(["Viewer"], **whom)
    idp.ok("DELETE", f"/Users/{zoe}")
    assert sql(server.database, "SELECT user_id FROM rolegate_invitation") == [("yan",)]


@on_sqlite
def test_a_password_is_never_stored(server, idp):
    mina = f"/Users/{idp.add_user('mina', password='hunter2')}"
    answer = idp.patch(mina, op("replace", "password", "hunter2"), op("add", "title", "Chief"))
    stored = sql(server.database, "SELECT * FROM rolegate_scim_resource")
    assert "Chief" in str(stored) and "hunter2" not in f"{stored}{answer}{server.log()}"


def test_concurrent_patches_lose_nothing(idp):
    mina = f"/Users/{idp.add_user('mina')}"
    additions = [op("add", "roles", [{"value": str(number)}]) for number in range(4)]
    with ThreadPoolExecutor(5) as pool:
        [*pool.map(lambda one: idp.patch(mina, one), [op("replace", "active", False), *additions])]
    user = idp.ok("GET", mina)
    assert (user["active"], len(user["roles"])) == (False, 4)


def test_forgetting_deletes_a_user_id_in_every_workspace(server, connect):
    acme, globex = connect(), connect("globex")
    acme.add_user("mina", externalId="m1"), globex.add_user("mina"), acme.add_group("mina")
    with Database(server.database) as database, database.writing() as connection:
        assert forget(connection, "mina") == 2
    assert sql(server.database, "SELECT kind FROM rolegate_scim_resource") == [("Group",)]
    assert len(sql(server.database, "SELECT * FROM rolegate_scim_term")) == 1
