"""What AdminService has for admin screens: searches, what to offer, and previews."""

from datetime import UTC, datetime

import pytest

from tests.support import tenants
from tests.support.rpc import call, fails, pages, verdict
from tests.support.services import sql
from tests.support.tenants import refused

pytestmark = pytest.mark.policy(tenants)

END = datetime(2900, 1, 1, tzinfo=UTC)


@pytest.fixture
def client(on_sql):
    return on_sql.client()


def as_(user, **more):
    return {"workspace": "acme", "on_behalf_of": {"user": user} | more}


def preview(client, user="olga", **change):
    [(name, fields)] = change.items()
    return call(client, "PreviewChange", **as_(user), **{name: {"workspace": "acme"} | fields})


def effects(found):
    return [
        (list(one.users), [e.name for e in one.gained], [e.name for e in one.lost])
        for one in found.role_effects
        if one.gained or one.lost
    ]


def test_each_list_is_searched_in_any_letter_case_across_its_pages(client):
    def names(method, field, name, **fields):
        listed = pages(client, method, workspace="acme", page_size=1, **fields)
        return [getattr(one, name) for page in listed for one in getattr(page, field)]

    for user in ("ÄDA", "zed", "mina"):
        call(client, "AddGroupMember", workspace="acme", user=user, group="admins")
    call(client, "AddGroupMember", workspace="acme", user="mina", group="Ops")
    for name in ("100%", "Nightly"):
        call(client, "CreateApiKey", user="mina", workspace="acme", name=name)

    assert names("ListMembers", "members", "user", search="Da") == ["adam", "ÄDA"]
    assert names("ListMembers", "members", "user", search="äd") == ["ÄDA"]
    assert names("ListGroups", "groups", "name", omit_members=True) == ["Ops", "admins"]
    assert names("ListGroups", "groups", "name", search="OP") == ["Ops"]
    people = names("ListGroups", "groups", "members", group="admins", search="D")
    assert [one.user for some in people for one in some] == ["zed", "ÄDA"]
    assert names("ListObjects", "objects", "user", search="SALES") == ["adam"]
    assert names("GetMatrix", "roles", "name", search="ER") == ["Member", "Owner", "Viewer"]
    assert names("ListCredentials", "credentials", "name", search="%") == ["100%"]
    assert names("ListCredentials", "credentials", "name", search="nIGHT") == ["Nightly"]
    assert [one.name for one in call(client, "ListWorkspaces", search="LOB").workspaces] == [
        "globex"
    ]
    with fails("INVALID_ARGUMENT", "search"):
        call(client, "ListCredentials", workspace="acme", search="a\0")

    [adam] = call(client, "ListMembers", **as_("mina"), user="adam", include_objects=True).members
    assert ([one.kind for one in adam.objects], adam.object_count) == (
        ["address"] * 2 + ["file"],
        3,
    )


def test_a_caller_is_offered_just_what_they_may_give(client):
    everyone = ["olga", "bill", "mina", "group:admins"]
    adam = call(client, "GetAdminAccess", **as_("adam"), users=everyone)
    assert list(adam.tasks) == ["view", "members", "roles", "credentials", "audit"]
    assert [role.name for role in adam.roles] == ["Admin", "Member", "Viewer"]
    assert set(adam.permissions) == {"read", "send", "view", "manage", "audit"}
    held = [one.object for one in adam.objects]
    assert held == ["help@acme.example", "sales@acme.example", "/docs/**"]
    assert (list(adam.beyond_own_access), adam.groups[0].name) == (["olga", "bill"], "admins")

    tia = call(client, "GetAdminAccess", **as_("tia"))
    ends = {r.name: r.HasField("expire_time") and r.expire_time.ToDatetime(UTC) for r in tia.roles}
    assert (ends, list(tia.permissions)) == (
        {"Admin": END, "Member": END, "Viewer": False},
        ["read"],
    )

    call(client, "GrantAddress", workspace="acme", user="group:admins", address="*", access=1)
    assert not call(client, "GetAdminAccess", **as_("adam"), users=everyone).groups
    narrowed = call(
        client, "GetAdminAccess", **as_("olga", scopes={"permissions": ["view", "read"]})
    )
    assert (list(narrowed.tasks), [r.name for r in narrowed.roles]) == (["view"], ["Viewer"])

    vera = call(client, "GetAdminAccess", **as_("vera"), users=everyone)
    told = {field.name for field, _ in vera.ListFields()}
    assert told == {"workspace_noun", "has_groups", "kinds"}
    with refused("not_a_member"):
        call(client, "GetAdminAccess", **as_("globex-boss"))


def test_a_preview_names_who_gains_and_loses_and_changes_nothing(client):
    before = call(client, "ListHistory")
    found = preview(client, set_member={"user": "mina", "roles": ["Viewer", "Billing"]})
    assert (found.changed, effects(found)) == (True, [(["mina"], ["pay"], ["send"])])
    assert list(found.removed) == ["g, mina, role:Member, acme"]

    added = {"name": "Viewer", "permissions": ["bill"], "in_addition": True}
    gainers = ["adam", "group:admins", "mina", "tia", "vera"]
    assert effects(preview(client, update_role=added)) == [(gainers, ["pay"], [])]

    timed = {"user": "mina", "timed_roles": [{"role": "Member", "expire_time": END}]}
    [later] = preview(client, set_member=timed).role_effects
    assert (later.start_time.ToDatetime(UTC), len(later.lost)) == (END, 2)

    [address] = preview(client, remove_member={"user": "mina"}).object_effects
    assert (address.object, address.before, address.after) == ("ceo@acme.example", 2, 0)
    assert not preview(client, set_member={"user": "mina", "roles": ["Member"]}).changed
    assert call(client, "ListHistory") == before
    call(
        client,
        "SetMember",
        workspace="acme",
        user="mina",
        roles=["Viewer"],
        if_revision=found.revision,
    )


def test_a_preview_shows_the_rows_that_a_new_role_would_put_into_effect(client, on_sql):
    row = "'g', 'ghost', 'role:Clerk', 'acme'"
    sql(on_sql.url, f"INSERT INTO casbin_rule (ptype, v0, v1, v2) VALUES ({row})")
    found = preview(client, create_role={"name": "Clerk", "permissions": ["bill"]})
    assert effects(found) == [(["ghost"], ["pay"], [])]


def test_a_preview_is_judged_as_its_change_and_stays_in_its_workspace(client):
    with refused("beyond_own_access"):
        preview(client, "adam", set_member={"user": "mina", "roles": ["Owner"]})
    with refused("missing_permission"):
        preview(client, "mina", remove_member={"user": "vera"})
    with refused("last_owner"):
        preview(client, remove_member={"user": "olga"})
    for smuggled in ({"workspace": "globex"}, {"on_behalf_of": {"user": "olga"}}):
        with fails("INVALID_ARGUMENT", "same workspace"):
            preview(client, "adam", remove_member={"user": "mina"} | smuggled)


def test_own_roles_go_while_groups_stay_only_if_that_is_asked_for(client):
    call(client, "AddGroupMember", workspace="acme", user="bill", group="admins")
    with fails("INVALID_ARGUMENT", "needs a role"):
        call(client, "SetMember", workspace="acme", user="bill")
    call(client, "SetMember", workspace="acme", user="bill", allow_no_roles=True)
    assert verdict(client, "bill", tool="pay") == "missing_permission"


@pytest.mark.policy(None)
def test_a_retry_makes_no_second_key_and_shows_no_secret(on_any):
    client = on_any.client()
    asked = {"workspace": "acme", "name": "k", "request_id": "one"}
    first, again = (call(client, "CreateApiKey", user="mina", **asked) for _ in range(2))
    assert (bool(first.token), again.token, again.key) == (True, "", first.key)
    assert call(client, "CreateApiKey", user="vera", **asked).token
    with fails("INVALID_ARGUMENT", "another request"):
        call(client, "CreateApiKey", user="mina", **asked | {"name": "other"})
    call(client, "RevokeApiKey", user="mina", id=first.key.id)
    with fails("NOT_FOUND"):
        call(client, "CreateApiKey", user="mina", **asked)
