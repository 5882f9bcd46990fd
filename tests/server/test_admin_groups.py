"""The admin RPCs for groups and for access that ends."""

from datetime import UTC, datetime, timedelta

import pytest

from rolegate.client import Caller
from rolegate.v1.common_pb2 import ACCESS_WRITE
from tests.support import company
from tests.support.policies import append
from tests.support.processes import eventually
from tests.support.rpc import call, fails, new_key, pages, verdict
from tests.support.services import sql

pytestmark = pytest.mark.policy(company)

LATER = datetime(2999, 1, 2, 9, tzinfo=UTC)
PAST = datetime(2020, 1, 2, tzinfo=UTC)


@pytest.fixture
def admin(on_sql):
    return on_sql.client()


def change(client, method, user, **fields):
    return call(client, method, **{"workspace": "acme", "user": user} | fields)


def moves(client, caller):
    paths = {"source": "/projects/a", "destination": "/projects/b"}
    return verdict(client, caller, "acme", "move", paths)


def lines(service, user):
    query = f"SELECT ptype, v1, v3 FROM casbin_rule WHERE v0 = '{user}'"
    return sorted(map(tuple, sql(service.url, query)))


def end(message):
    return message.expire_time.ToDatetime(UTC) if message.HasField("expire_time") else None


def test_lists_show_what_is_held_at_present_and_by_what(on_any):
    append(
        on_any.policies / "roles.csv",
        "g2, tia, role:Owner, acme, 2998-01-01",
        "g2, tia, role:Owner, acme, 2999-01-02T09:00:00Z",
        "g2, olga, role:Owner, acme, 2998-01-01",
        "g2, olga, group:ops, acme, 2020-01-01",
        "g2, group:ops, role:Owner, acme, 2020-01-01",
        "g2, group:contractors, role:Staff, acme, 2999-01-02T09:00:00Z",
        "g, ana, group:idle, acme",
    )
    client = company.publish(on_any).client()
    members = call(client, "ListMembers", workspace="acme").members
    assert [
        (
            m.user,
            m.roles,
            [(timed.role, end(timed)) for timed in m.timed_roles],
            [(group.name, group.roles, end(group)) for group in m.groups],
        )
        for m in members
    ] == [
        ("kim", [], [], [("ops", ["Staff"], None)]),
        ("olga", ["Owner"], [], []),
        ("tia", [], [("Owner", LATER)], [("ops", ["Staff"], LATER)]),
    ]
    for user, expected in (("tia", members[2:]), ("lee", []), ("group:ops", [])):
        assert change(client, "ListMembers", user).members == expected

    groups = call(client, "ListGroups", workspace="acme").groups
    assert [
        (g.name, g.roles, [t.role for t in g.timed_roles], [(m.user, end(m)) for m in g.members])
        for g in groups
    ] == [
        ("contractors", ["Reader"], ["Staff"], []),
        ("idle", [], [], [("ana", None)]),
        ("ops", ["Staff"], [], [("kim", None), ("tia", LATER)]),
    ]
    assert call(client, "ListGroups", workspace="acme", group="ops").groups == groups[2:]
    assert not call(client, "ListGroups", workspace="nowhere").groups
    assert [
        [(g.name, g.roles, len(g.members)) for g in page.groups]
        for page in pages(client, "ListGroups", workspace="acme", page_size=3)
    ] == [
        [("contractors", ["Reader"], 0), ("idle", [], 1), ("ops", ["Staff"], 1)],
        [("ops", ["Staff"], 1)],
    ]


def test_a_group_is_given_a_role_joined_left_and_deleted(on_sql, admin):
    asserted, grant = Caller("zoe", groups=["qa"]), {"kind": "file", "object": "/projects/**"}
    change(admin, "SetMember", "group:qa", roles=["Staff"])
    change(admin, "GrantObject", "group:qa", **grant, access=ACCESS_WRITE)
    change(admin, "GrantAddress", "group:qa", address="qa@acme.example", access=ACCESS_WRITE)
    assert (moves(admin, asserted), moves(admin, "zoe")) == ("allowed", "not_a_member")
    for method, expected in (("AddGroupMember", "allowed"), ("RemoveGroupMember", "not_a_member")):
        first, again = (change(admin, method, "zoe", group="qa").changed for _ in "12")
        assert (first, again, moves(admin, "zoe")) == (True, False, expected)

    change(admin, "AddGroupMember", "kim", group="qa", expire_time=LATER)
    change(admin, "AddGroupMember", "kim", group="qa", workspace="globex")
    change(admin, "RemoveMember", "group:qa")
    assert (moves(admin, asserted), moves(admin, "kim")) == ("not_a_member", "allowed")
    assert call(admin, "ListHistory").entries[0].removed == [
        "g, group:qa, role:Staff, acme",
        "g2, kim, group:qa, acme, 2999-01-02T09:00:00Z",
        "p, group:qa, acme, file, /projects/**, write",
        "p, group:qa, acme, qa@acme.example, write",
    ]
    assert lines(on_sql, "kim") == [("g", "group:ops", None), ("g", "group:qa", None)]


def test_setting_roles_keeps_groups_and_removing_the_member_keeps_nothing(on_sql, admin):
    change(admin, "SetMember", "tia", roles=["Reader"])
    assert moves(admin, "tia") == "allowed"
    change(admin, "GrantObject", "tia", kind="repo", object="tia/*", access=ACCESS_WRITE)
    key = new_key(admin, "tia")
    change(admin, "RemoveMember", "tia")
    assert (moves(admin, "tia"), moves(admin, key)) == ("not_a_member", "invalid_token")
    assert (lines(on_sql, "tia"), change(admin, "ListObjects", "tia").objects) == ([], [])


def test_an_end_replaces_the_permanent_line_and_the_reverse(on_sql, admin):
    written, exact = "2999-01-02T09:00:00Z", LATER + timedelta(seconds=0.9)
    timed = [{"role": "Owner", "expire_time": exact}]
    change(admin, "SetMember", "kim", roles=["Owner", "Staff"])
    change(admin, "SetMember", "kim", permanent_roles=["Reader"], timed_roles=timed)
    change(admin, "AddGroupMember", "kim", group="ops", expire_time=exact)
    assert lines(on_sql, "kim") == [
        ("g", "role:Reader", None),
        ("g2", "group:ops", written),
        ("g2", "role:Owner", written),
    ]
    change(admin, "SetMember", "kim", permanent_roles=["Owner"])
    change(admin, "AddGroupMember", "kim", group="ops", permanent=True)
    assert lines(on_sql, "kim") == [("g", "group:ops", None), ("g", "role:Owner", None)]


@pytest.mark.parametrize("on_sql", ["sqlite"], indirect=True)
def test_access_ends_by_itself_and_a_late_retry_gets_the_first_outcome(admin):
    soon = datetime.now(UTC) + timedelta(seconds=3)
    joining = {"group": "ops", "expire_time": soon, "request_id": "r1"}
    first = change(admin, "AddGroupMember", "kim", **joining)
    eventually(lambda: datetime.now(UTC) > soon)
    assert moves(admin, "kim") == "not_a_member"
    assert not change(admin, "ListMembers", "kim").members
    assert change(admin, "AddGroupMember", "kim", **joining) == first


def test_a_deleted_roles_holders_move_with_their_ends_and_ended_lines_go(on_sql, admin):
    call(admin, "CreateRole", workspace="acme", name="Temp", permissions=["web:fetch"])
    timed = [{"role": "Temp", "expire_time": LATER}]
    change(admin, "SetMember", "group:ops", timed_roles=timed)
    call(admin, "DeleteRole", workspace="acme", name="Temp", move_members_to="Reader")
    assert lines(on_sql, "group:ops") == [("g2", "role:Reader", "2999-01-02T09:00:00Z")]
    call(admin, "DeleteRole", workspace="*", name="Staff")  # which only lee once held
    assert (lines(on_sql, "lee"), call(admin, "GetStatus").error_count) == ([], 0)


def test_credentials_are_for_those_whose_line_or_group_has_not_ended(on_any):
    append(
        on_any.policies / "roles.csv",
        "g2, ada, role:Reader, acme, 2999-01-01",
        "g2, bo, group:ops, acme, 2020-01-01",
        "g, cy, group:old, acme",
        "g2, group:old, role:Reader, acme, 2020-01-01",
    )
    client = company.publish(on_any).client()
    for user, expected in (("kim", "allowed"), ("tia", "allowed"), ("ada", "missing_permission")):
        call(client, "ApproveApp", user=user, app="a", workspaces=["acme"])
        assert moves(client, new_key(client, user)) == expected
        assert moves(client, Caller(user, app="a")) == expected
    for user in ("lee", "bo", "cy", "group:ops"):
        with fails("FAILED_PRECONDITION", "not a member"):
            new_key(client, user)
        with fails("FAILED_PRECONDITION", "not a member"):
            call(client, "ApproveApp", user=user, app="a", workspaces=["acme"])


def test_a_change_is_validated_and_leaves_nothing(admin):
    before, owner = call(admin, "GetStatus"), {"role": "Owner", "expire_time": LATER}
    for method, user, fields, words in [
        ("AddGroupMember", "group:qa", {"group": "ops"}, "do not nest"),
        ("AddGroupMember", "zoe", {"group": "group:ops"}, "may not start"),
        ("AddGroupMember", "zoe", {"group": "ops*"}, 'a "*"'),
        ("AddGroupMember", "zoe", {"group": "ops", "workspace": "*"}, '"*"'),
        ("AddGroupMember", "zoe", {"group": "ops", "expire_time": PAST}, "future"),
        ("AddGroupMember", "zoe", {"group": "ops", "expire_time": {}}, "future"),
        ("RemoveGroupMember", "kim", {}, "group is empty"),
        ("SetMember", "Group:ops", {"roles": ["Owner"]}, 'did you mean "group:ops"'),
        ("SetMember", "zoe", {"roles": ["group:ops"]}, "unknown role"),
        ("SetMember", "kim", {}, "needs a role"),
        ("SetMember", "kim", {"timed_roles": [{"role": "Owner"}]}, "future"),
        ("SetMember", "kim", {"timed_roles": [owner], "roles": ["Owner"]}, "twice"),
        ("SetMember", "kim", {"timed_roles": [owner | {"role": "Onwer"}]}, "did you"),
    ]:
        with fails("INVALID_ARGUMENT", words):
            change(admin, method, user, **fields)
    assert call(admin, "GetStatus") == before


@pytest.mark.policy(None)
def test_without_groups_in_the_catalog_the_prefix_is_part_of_a_users_id(on_sql):
    admin = on_sql.client()
    with fails("INVALID_ARGUMENT", "groups = true"):
        change(admin, "AddGroupMember", "vera", group="ops")
    with fails("FAILED_PRECONDITION", "groups = true"):
        call(admin, "ListGroups", workspace="acme")
    change(admin, "SetMember", "group:ops", roles=["Viewer"])
    assert change(admin, "ListMembers", "group:ops").members[0].roles == ["Viewer"]
