"""A workspace's own admins reach no further than they do themselves."""

from datetime import UTC, datetime

import pytest

from rolegate.client import Caller
from rolegate.v1 import admin_pb2
from tests.support import tenants
from tests.support.company import publish
from tests.support.policies import edit
from tests.support.rpc import call, fails, verdict
from tests.support.services import sql
from tests.support.tenants import refused

pytestmark = pytest.mark.policy(tenants)

BEYOND = "beyond_own_access"
TIAS_END, LATER = datetime(2900, 1, 1, tzinfo=UTC), datetime(2900, 1, 1, 0, 0, 1, tzinfo=UTC)
DELEGABLE = {
    method.name: method.input_type.fields_by_name
    for method in admin_pb2.DESCRIPTOR.services_by_name["AdminService"].methods
    if "on_behalf_of" in method.input_type.fields_by_name
}
FIELDS = {"user": "vera", "name": "Viewer", "roles": ["Viewer"], "permissions": ["read"]}
FIELDS |= {"group": "g", "address": "a@b.example", "object": "/a", "access": 1, "tool": "pay"}
FIELDS |= {"since": TIAS_END, "interval_seconds": 1, "interval_count": 1}


@pytest.fixture
def client(on_sql):
    return on_sql.client()


@pytest.fixture
def by(client):
    return lambda user, **more: client.on_behalf_of(Caller(user, **more), "acme")


def key_of(client, user, **restrictions):
    made = call(client, "CreateApiKey", user=user, workspace="acme", name="k", **restrictions)
    return client.on_behalf_of(Caller(token=made.token), "acme"), made.key.id


def roles(client, user, workspace="acme"):
    return client.who_am_i(Caller(user), workspace).roles


def any_request(method, workspace):
    fields = {name: value for name, value in FIELDS.items() if name in DELEGABLE[method]}
    fields["workspace"] = workspace
    if method == "GetReach":  # anyone may ask about themselves
        return fields | {"user": "mina"}
    if method == "ChangeMembers":
        return fields | {"changes": [{"remove_member": {"user": u}} for u in ("vera", "mina")]}
    if method == "PreviewChange":
        return fields | {"remove_member": {"workspace": workspace, "user": "vera"}}
    fields |= {"roles": [{"name": "Viewer"}]} if method == "CreateInvitation" else {}
    fields |= {"id": "inv_0"} if method == "WithdrawInvitation" else {}
    fields |= {"kind": "file"} if method.endswith("Object") else {}
    return fields | ({"key_id": "key_0"} if method == "RevokeCredential" else {})


def test_only_what_no_admin_may_do_names_a_workspace_without_on_behalf_of():
    methods = admin_pb2.DESCRIPTOR.services_by_name["AdminService"].methods
    named = {m.name for m in methods if "workspace" in m.input_type.fields_by_name}
    assert named - DELEGABLE.keys() == {
        *("CreateWorkspace", "SuspendWorkspace", "ResumeWorkspace"),
        *("CreateScimToken", "RotateScimToken", "RevokeScimToken", "DisconnectScim"),
    }


def test_every_rpc_refuses_an_outsider_a_viewer_and_a_bad_key_and_changes_nothing(client):
    revision = call(client, "GetStatus").revision
    for method in DELEGABLE:
        if method in ("ApproveCall", "DenyCall"):
            continue  # they need a call that waits, as in test_waiting_calls.py
        for workspace, caller, code in (
            ("acme", {"user": "globex-boss"}, "not_a_member"),
            ("nowhere", {"user": "olga"}, "not_a_member"),
            ("acme", {"user": "vera"}, "missing_permission"),
            ("acme", {"user": "olga", "scopes": {}}, "missing_scope"),
            ("acme", {"token": "rgk_wrong"}, "invalid_token"),
            ("acme", {"user": "olga", "app": "unknown"}, "app_not_approved"),
        ):
            if method == "GetAdminAccess" and code.startswith("missing"):
                continue  # it tells any member that they may do nothing
            if method in ("LeaveWorkspace", "ListWaitingCalls") and code != "not_a_member":
                continue  # any member may, and no key or app
            with refused(code):
                call(client, method, on_behalf_of=caller, **any_request(method, workspace))
        for workspace, caller in (("acme", {}), ("", {"user": "olga"})):
            with fails("INVALID_ARGUMENT"):
                call(client, method, on_behalf_of=caller, **any_request(method, workspace))
    assert call(client, "GetStatus").revision == revision


def test_the_shared_roles_are_never_theirs(client):
    owner = client.on_behalf_of(Caller("olga"), "*")
    for attempt in (
        owner.roles,
        owner.history,
        lambda: owner.create_role("New", ["read"]),
        lambda: owner.update_role("Viewer", ["bill"]),
        lambda: owner.delete_role("Billing", move_members_to="Viewer"),
    ):
        with refused(BEYOND, '"*" stands for every team'):
            attempt()


def test_a_task_that_the_catalog_leaves_out_is_closed(on_sql, client, by):
    edit(on_sql.policies / "catalog.toml", 'roles = "manage"\n', "")
    publish(on_sql)
    with refused("task_closed", "no role in a team can change its roles"):
        by("olga").create_role("New", ["read"])
    assert by("olga").set_member("zoe", ["Viewer"])


def test_an_admins_key_cannot_make_him_owner(client):
    key, _ = key_of(client, "adam")
    words = 'is Admin, which does not include "Pay", so you cannot give the role Owner'
    with refused(BEYOND, words) as caught:
        key.set_member("adam", ["Owner"])
    assert (caught.value.refusal.permission, caught.value.refusal.roles) == ("bill", ["Admin"])
    assert roles(client, "adam") == ["Admin"]


def test_a_change_counts_at_once_and_the_history_names_the_caller_and_their_key(client):
    key, key_id = key_of(client, "adam")
    assert key.set_member("mina", ["Viewer"])
    assert not key.set_member("mina", ["Viewer"])
    assert verdict(client, "mina", tool="send", arguments={}) == "missing_permission"
    call(client, "ApproveApp", user="adam", app="helper", workspaces=["acme"])
    app = {"user": "adam", "app": "helper"}
    call(client, "RemoveMember", workspace="acme", user="vera", on_behalf_of=app, actor="olga")
    by_app, _, by_key, *_ = call(client, "ListHistory", workspace="acme").entries
    assert (by_key.actor, by_key.on_behalf, by_key.actor_key_id) == ("adam", True, key_id)
    assert (by_app.actor, by_app.actor_app, by_app.actor_key_id) == ("adam", "helper", "")


def test_a_key_gives_only_what_its_scopes_and_allowlist_leave(client):
    scopes, allowlist = {"permissions": ["manage", "read"]}, {"addresses": ["help@acme.example"]}
    key, _ = key_of(client, "olga", scopes=scopes, address_allowlist=allowlist)
    assert key.set_member("zoe", ["Viewer"])
    assert key.grant("zoe", "help@acme.example", "write")
    with refused(
        BEYOND, 'includes "Send", but this key does not, so you cannot give the role Member'
    ):
        key.set_member("zoe", ["Member"])
    with refused(BEYOND, "the address ceo@acme.example is not granted to this key for reading"):
        key.grant("zoe", "ceo@acme.example", "read")


def test_every_permission_to_come_is_more_than_all_of_todays(client, by):
    every = [permission.name for permission in call(client, "ListPermissions").permissions]
    assert by("olga").create_role("Deputy", every)
    assert by("olga").set_member("dee", ["Deputy"])
    for almost in (by("dee"), by("olga", scopes=every)):
        for attempt in (
            lambda admin: admin.set_member("vera", ["Owner"]),
            lambda admin: admin.create_role("Boss", ["*"]),
            lambda admin: admin.remove_member("olga"),
        ):
            with refused(BEYOND, "every permission to come"):
                attempt(almost)


def test_no_role_is_a_way_round(by):
    adam = by("adam")
    assert adam.create_role("Helper", ["send"], ["Viewer"])
    for attempt in (
        lambda: adam.create_role("Payer", ["bill"]),
        lambda: adam.create_role("Payer", includes=["Billing"]),
        lambda: adam.update_role("Helper", [], ["Owner"]),
        lambda: adam.update_role("Admin", ["bill"], in_addition=True),
        lambda: adam.update_role("Billing", ["read"], in_addition=True),
    ):
        with refused(BEYOND, '"Pay"'):
            attempt()
    assert adam.set_member("adam", ["Admin", "Helper"])
    with refused(BEYOND, '"Pay"'):
        adam.delete_role("Helper", move_members_to="Owner")


def test_a_role_cannot_be_narrowed_under_a_greater_one_that_includes_it(by):
    assert by("adam").create_role("Helper", ["send", "read"])
    assert by("olga").create_role("Finance", ["bill"], ["Helper"])
    assert by("adam").update_role("Helper", ["send", "read", "view"])
    with refused(BEYOND, "so you cannot change the role Finance, which has it"):
        by("adam").update_role("Helper", ["read"])


def test_someone_who_has_more_cannot_be_changed(client, by):
    _, key_id = key_of(client, "bill")
    adam = by("adam")
    assert by("olga").add_to_group("bill", "ops")
    for attempt in (
        lambda: adam.set_member("bill", ["Viewer"]),
        lambda: adam.remove_member("bill"),
        lambda: adam.grant("bill", "help@acme.example", "read"),
        lambda: adam.remove_from_group("bill", "ops"),
        lambda: adam.remove_member("group:ops"),
        lambda: adam.revoke_key("bill", key_id),
    ):
        with refused(BEYOND, 'does not include "Pay", so you cannot change bill, who has it'):
            attempt()


def test_grants_are_given_only_within_ones_own_and_taken_from_any_peer(by):
    adam = by("adam")
    assert adam.grant("vera", "Help@ACME.example", "write")
    assert adam.grant("vera", "sales@acme.example", "read")
    assert adam.grant("vera", "/docs/plans/**", "write", kind="file")
    for pattern, access, kind in (
        ("sales@acme.example", "write", "address"),
        ("*@acme.example", "read", "address"),
        ("*", "read", "address"),
        ("/**", "read", "file"),
        ("/docsx", "read", "file"),
    ):
        with refused(BEYOND, "is not granted to you"):
            adam.grant("vera", pattern, access, kind=kind)
    assert adam.grant("mina", "ceo@acme.example", "read")  # less than she had
    assert adam.revoke_grant("mina", "ceo@acme.example")


def test_a_group_is_no_way_round(by):
    assert by("olga").set_member("group:finance", ["Billing"])
    assert by("olga").grant("group:board", "ceo@acme.example", "read")
    with refused(BEYOND, '"Pay"'):
        by("adam").add_to_group("adam", "finance")
    with refused(BEYOND, "ceo@acme.example"):
        by("adam").add_to_group("adam", "board")
    assert by("adam").add_to_group("vera", "admins")


def test_a_group_is_no_way_to_take_an_owners_address(by):
    olga, adam = by("olga"), by("adam")
    assert olga.add_to_group("olga", "mail")
    for address in ("*@acme.example", "help@acme.example"):
        assert olga.grant("group:mail", address, "write")
    for attempt in (
        lambda: adam.revoke_grant("group:mail", "*@acme.example"),
        lambda: adam.grant("group:mail", "*@acme.example", "read"),
    ):
        with refused(BEYOND, "so you cannot change olga"):
            attempt()
    assert adam.revoke_grant("group:mail", "help@acme.example")  # he could give that back


def test_a_customer_cannot_make_changes_slow_for_all(on_sql, client, by):
    with fails("INVALID_ARGUMENT", "roles is over the limit of 1,000"):
        by("olga").set_member("zoe", [f"R{n}" for n in range(1001)])
    rows = ", ".join(f"('p', 'role:R{n}', 'acme', 'read')" for n in range(200))
    sql(on_sql.url, f"INSERT INTO casbin_rule (ptype, v0, v1, v2) VALUES {rows}")
    with fails("FAILED_PRECONDITION", "at most 200 roles"):
        by("olga").create_role("More", ["read"])
    assert call(client, "CreateRole", workspace="acme", name="More", permissions=["read"]).changed
    assert by("olga").update_role("More", ["send"])


def test_a_role_does_not_wake_grants_that_the_caller_lacks(on_sql, by):
    olga, adam = by("olga"), by("adam")
    assert olga.grant("lee", "ceo@acme.example", "write")
    assert olga.add_to_group("lee", "ops")
    row = "INSERT INTO casbin_rule (ptype, v0, v1, v2) VALUES ('g', 'lee', 'role:Gone', 'acme')"
    sql(on_sql.url, row)
    for attempt in (
        lambda: adam.set_member("lee", ["Viewer"]),
        lambda: adam.add_to_group("lee", "admins"),
        lambda: adam.set_member("group:ops", ["Viewer"]),
        lambda: adam.create_role("Gone", ["read"]),
    ):
        with refused(BEYOND, "so you cannot make lee a member while it is granted to them"):
            attempt()
    assert adam.revoke_grant("lee", "ceo@acme.example")
    assert adam.set_member("lee", ["Viewer"])


def test_what_is_held_for_a_time_is_given_for_no_longer(by):
    tia = by("tia")
    assert tia.set_member("zoe", {"Viewer": None, "Admin": TIAS_END})
    assert tia.add_to_group("vera", "admins", until=TIAS_END)
    assert tia.set_member("adam", ["Member"])  # less than he had
    for attempt in (
        lambda: tia.set_member("tia", {"Admin": None}),
        lambda: tia.set_member("zoe", {"Admin": LATER}),
        lambda: tia.add_to_group("tia", "admins"),
        lambda: tia.update_role("Viewer", ["send"], in_addition=True),
    ):
        with refused(BEYOND, "only until 1 Jan 2900, 00:00 UTC, so you cannot "):
            attempt()


def test_an_asserted_group_lets_one_administer_but_not_outlast_it(by):
    for user in ("zoe", "vera"):
        asserted = by(user, groups=["admins", "not,valid"])
        with refused(BEYOND, "cannot give yourself"):
            asserted.set_member(user, ["Admin"])
        with refused(BEYOND, "cannot give yourself"):
            asserted.add_to_group(user, "admins")
    with refused(BEYOND, "cannot give yourself"):
        asserted.update_role("Viewer", ["manage"], in_addition=True)
    assert asserted.set_member("kim", ["Member"])


def test_the_last_permanent_owner_stays(client, by):
    olga = by("olga")
    assert olga.set_member("adam", {"Owner": TIAS_END})
    assert olga.set_member("group:board", ["Owner"])  # with nobody in it
    for attempt in (
        lambda: olga.remove_member("olga"),
        lambda: olga.set_member("olga", ["Admin"]),
        lambda: olga.set_member("olga", {"Owner": TIAS_END}),
        lambda: by("adam").remove_member("olga"),
    ):
        with refused("last_owner", "this team would have no permanent Owner"):
            attempt()
    assert olga.add_to_group("vera", "board")
    assert olga.remove_member("olga")
    vera = by("vera")
    for attempt in (
        lambda: vera.remove_from_group("vera", "board"),
        lambda: vera.add_to_group("vera", "board", until=TIAS_END),
        lambda: vera.set_member("group:board", ["Admin"]),
        lambda: vera.remove_member("group:board"),
    ):
        with refused("last_owner"):
            attempt()
    assert call(client, "RemoveMember", workspace="acme", user="vera").changed  # the operator may


def test_an_owner_by_a_role_that_includes_the_owners_stays_too(by):
    olga = by("olga")
    assert olga.create_role("Founder", includes=["Owner"])
    assert olga.set_member("olga", ["Founder"])
    with refused("last_owner"):
        olga.update_role("Founder", ["*"], [])


def test_a_misspelt_owner_role_stops_removals_instead_of_protecting_nobody(on_sql, client, by):
    edit(on_sql.policies / "catalog.toml", '"Owner"', '"Onwer"')
    publish(on_sql)
    with fails("FAILED_PRECONDITION", 'owner_role "Onwer"'):
        by("olga").remove_member("olga")


def test_a_retry_gets_its_first_outcome_and_one_callers_id_is_not_anothers(client):
    def demote(user, workspace):
        fields = {"workspace": workspace, "user": user, "roles": ["Viewer"], "request_id": "1"}
        return call(client, "SetMember", on_behalf_of={"user": user}, **fields)

    first = demote("adam", "acme")
    assert first.changed
    assert demote("adam", "acme") == first  # though he may no longer
    assert demote("tia", "acme").changed


def test_lists_work_with_rules_from_any_source(on_any):
    client = on_any.client()
    mina = client.on_behalf_of(Caller("mina"), "acme")
    assert [member.user for member in mina.members()] == [
        "adam",
        "bill",
        "mina",
        "olga",
        "tia",
        "vera",
    ]
    assert [group.name for group in mina.groups()] == ["admins"]
    assert [grant.object for grant in mina.grants("mina")] == ["ceo@acme.example"]
    assert {role.workspace for role in mina.roles()} == {"*"}
    with refused("missing_permission", '"Audit"'):
        mina.history()


@pytest.mark.anyio
async def test_the_asyncio_client_has_the_same_methods(on_sql):
    async with on_sql.async_client() as client:
        assert await client.create_workspace("new", "ann", objects={("file", "/a/**"): "read"})
        ann = client.on_behalf_of(Caller("ann"), "new")
        assert [grant.object for grant in await ann.grants()] == ["/a/**"]
        with refused("last_owner"):
            await ann.remove_member("ann")
        assert [place.name for place in await client.list_workspaces()] == ["acme", "globex", "new"]
