"""What a provider's changes to groups do."""

from datetime import UTC, datetime

import pytest

from rolegate.client import Caller
from rolegate.model.people import InGroup
from tests.support.directory import write_facts
from tests.support.rpc import call, new_key, tool_names
from tests.support.scim import GROUP, PATCH, members, op

on_sqlite = pytest.mark.parametrize("server", ["sqlite"], indirect=True)
ADMIN = ["open", "send"]


def test_a_group_gives_its_roles_and_no_old_token_outlasts_a_removal(server, idp):
    client, asserting = server.client(), Caller("zoe", groups=["admins"])
    write_facts(
        server.database,
        [InGroup("acme", "yan", "admins", "sign_in", datetime(2900, 1, 1, tzinfo=UTC))],
    )
    assert tool_names(client, asserting) == tool_names(client, "yan") == ADMIN
    zoe, group = idp.add_user("zoe"), f"/Groups/{idp.add_group('admins')}"
    assert tool_names(client, asserting) == tool_names(client, "yan") == []

    assert idp.patch(group, op("Add", "members", [{"$ref": None, "value": zoe}])) is None
    key = new_key(client, "zoe")
    assert tool_names(client, key) == ADMIN
    assert [one["display"] for one in idp.ok("GET", f"/Users/{zoe}")["groups"]] == ["admins"]
    idp.patch(group, op("Remove", "members", members(zoe)))
    assert tool_names(client, key) == tool_names(client, asserting) == []
    idp.patch(group, op("add", "members", members(zoe)))
    idp.ok("DELETE", group)
    assert tool_names(client, "zoe") == tool_names(client, asserting) == []


def test_a_name_that_no_rule_could_hold_is_encoded_and_ends_what_the_old_one_gave(server, idp):
    client, group = server.client(), idp.add_group("admins", idp.add_user("zoe"))
    idp.patch(f"/Groups/{group}", op("replace", "displayName", "Sales *"))
    assert tool_names(client, "zoe") == []
    assert idp.ok("GET", f"/Groups/{group}")["displayName"] == "Sales *"
    assert call(client, "ListGroups", workspace="acme", group="Sales%20%2A").groups[0].members


def test_rules_name_a_group_with_punctuation_as_the_provider_does(server, idp):
    client, name = server.client(), 'Sales, "EMEA" #2)'
    group = idp.add_group(name, idp.add_user("zoe"))
    assert call(client, "ListGroups", workspace="acme", group=name).groups[0].members
    assert idp.found("/Groups", r'displayName eq "Sales, \"EMEA\" #2)"') == [group]


def test_a_rename_keeps_the_members_and_moves_no_rule(server, idp):
    client, zoe, yan = server.client(), idp.add_user("zoe"), idp.add_user("yan")
    group = idp.add_group("admins", zoe, yan)
    renaming = op("replace", None, {"id": group, "displayName": "former"})
    idp.patch(f"/Groups/{group}", renaming, op("remove", f'members[value eq "{yan}"]'))
    assert idp.members_of(group) == {zoe}
    assert tool_names(client, Caller("zoe", groups=["admins"])) == []
    assert idp.members_of(idp.add_group("admins")) == set()
    taken = {"schemas": [GROUP], "displayName": "ADMINS"}
    assert idp.refused("PUT", f"/Groups/{group}", taken) == (409, "uniqueness")


@on_sqlite
def test_operations_on_members_apply_in_order(idp):
    a, b, c = map(idp.add_user, "abc")
    group = idp.add_group("staff", a)
    for expected, *operations in [
        ({a, b}, op("add", "members", members(a, b))),
        ({a, b}, op("remove", "members", [])),
        ({a, b}, op("remove", "members", members("unknown"))),
        ({a, b}, op("remove", "members", members(a)), op("add", "members", members(a))),
        ({b}, op("add", "members", members(c)), op("remove", "members", members(a, c))),
        ({a, c}, op("replace", "members", members(a)), op("add", None, {"members": members(c)})),
        (set(), op("remove", f'members[value eq "{a}" or value eq "{c}"]')),
        ({b}, op("add", f"{GROUP}:Members", {"value": b})),
        ({c}, op("add", "members", members(a)), op("replace", None, {"members": members(c)})),
        (set(), op("remove", "members")),
    ]:
        idp.patch(f"/Groups/{group}", *operations)
        assert idp.members_of(group) == expected, operations
    body = {"schemas": [PATCH], "Operations": [op("add", "members", members(a))]}
    shown = idp.ok("PATCH", f"/Groups/{group}", body, attributes="members.value")
    assert shown["members"] == members(a)
    body = {"schemas": [GROUP], "displayName": "staff", "members": members(b)}
    assert [one["value"] for one in idp.ok("PUT", f"/Groups/{group}", body)["members"]] == [b]


@on_sqlite
def test_a_member_who_is_gone_blocks_no_removal(idp):
    a, b, gone = map(idp.add_user, "abc")
    group = idp.add_group("staff", a, b)
    idp.ok("DELETE", f"/Users/{gone}")
    adding = op("add", "members", members(gone))
    body = {"schemas": [PATCH], "Operations": [adding]}
    assert idp.refused("PATCH", f"/Groups/{group}", body) == (400, "invalidValue")
    idp.patch(f"/Groups/{group}", op("replace", "members", members(a, gone)))
    assert idp.members_of(group) == {a}
    idp.patch(f"/Groups/{group}", adding, op("remove", "members", members(a)))
    assert idp.members_of(group) == set()


@on_sqlite
def test_one_entry_of_the_history_has_all_the_members_and_each_finds_their_own(server, idp):
    idp.add_group("admins", idp.add_user("zoe"), idp.add_user("yan"))

    def newest(**whose):
        return call(server.client(), "ListHistory", workspace="acme", **whose).entries[0].added

    yan, zoe = (f"{user} is in group:admins by SCIM" for user in ("yan", "zoe"))
    assert (newest(), newest(user="zoe")) == (["SCIM manages group:admins", yan, zoe], [zoe])


@on_sqlite
def test_a_nested_group_gives_no_access(server, idp):
    admins = idp.add_group("admins", idp.add_group("staff", idp.add_user("zoe")))
    assert (tool_names(server.client(), "zoe"), idp.members_of(admins)) == ([], set())
