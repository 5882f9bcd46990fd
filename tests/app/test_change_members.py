"""ChangeMembers, and its preview."""

from datetime import timedelta

import pytest

from rolegate.app.context import party_of
from rolegate.client import RolegateError
from rolegate.model import limits
from rolegate.model.people import InGroup
from rolegate.v1 import admin_pb2, common_pb2
from tests.support import tenants
from tests.support.directory import stored_facts, write_facts
from tests.support.keys import in_days
from tests.support.rpc import call, fails, new_key, tool_names, verdict
from tests.support.tenants import refused

HELP = {"kind": "address", "object": "help@acme.example"}


@pytest.fixture
def client(on_sql):
    with tenants.install(on_sql).client() as client:
        yield client


def role(user, *roles, **more):
    return {"set_member": {"user": user, "roles": roles, **more}}


def grant(user, what=HELP, access="ACCESS_WRITE"):
    return {"grant_object": {"user": user, "access": access, **what}}


def join(user, group):
    return {"add_group_member": {"user": user, "group": group}}


def remove(user):
    return {"remove_member": {"user": user}}


def change(client, *changes, by="adam", **more):
    who = {"on_behalf_of": {"user": by}} if by else {}
    return call(client, "ChangeMembers", workspace="acme", changes=changes, **who, **more)


def history(client, **filters):
    entries = call(client, "ListHistory", workspace="acme", **filters).entries
    return [entry for entry in entries if entry.action != "Apply"]


def test_all_are_made_or_none_on_the_requests_conditions(client):
    parts = role("zoe", "Member"), grant("zoe"), role("vera", "Member"), join("vera", "desk")
    with refused("beyond_own_access", "cannot give the role Billing (for kim)"):
        change(client, *parts, role("kim", "Billing"))
    with fails("FAILED_PRECONDITION", "zoe is not a member"):
        change(client, *parts, known_people_only=True)
    assert (tool_names(client, "zoe"), tool_names(client, "vera")) == ([], ["open"])

    read = call(client, "ListMembers", workspace="acme").revision
    first = change(client, *parts, if_revision=read, request_id="one")
    assert first.changed
    assert verdict(client, "zoe", tool="send", arguments={"from": HELP["object"]}) == "allowed"
    assert change(client, *parts, if_revision=read, request_id="one") == first
    with fails("ABORTED"):
        change(client, *parts, if_revision=read)
    assert not change(client, *parts, *parts).changed

    zoe, vera = history(client)
    assert (zoe.user, zoe.action, zoe.actor, len(zoe.added)) == ("zoe", "ChangeMembers", "adam", 2)
    assert (vera.time, vera.removed) == (zoe.time, ["g, vera, role:Viewer, acme"])
    assert history(client, user="vera") == [vera]


def test_removing_people_ends_all_that_each_has(client, on_sql, monkeypatch):
    change(client, join("mina", "desk"), join("tia", "desk"), role("group:desk", "Viewer"))
    write_facts(on_sql.url, [InGroup("acme", u, "idp", "sign_in") for u in ("mina", "vera", "tia")])
    keys = {user: new_key(client, user) for user in ("mina", "vera", "tia")}
    for user in keys:
        call(client, "ApproveApp", user=user, app="bot", workspaces=["acme"])
        call(client, "CreateInvitation", workspace="acme", user=user, roles=[{"name": "Admin"}])

    change(client, remove("mina"), remove("vera"), remove("group:desk"))
    change(client, role("mina", "Viewer"), role("vera", "Viewer"))
    assert [bool(client.check(k, "acme", "open", {"path": "/"}).refusal.code == "invalid_token")
            for k in keys.values()] == [True, True, False]  # fmt: skip
    left = call(client, "ListCredentials", workspace="acme").credentials
    assert [one.user for one in left] == ["tia", "tia"]
    assert [one.user for one in call(client, "ListInvitations", workspace="acme").invitations] == [
        "tia"
    ]
    assert [fact.user for fact in stored_facts(on_sql.url)] == ["tia"]
    for user in ("mina", "vera"):
        gone = " ".join(line for entry in history(client, user=user) for line in entry.removed)
        assert all(word in gone for word in (f"g, {user}", "key ", "app bot", "invitation", "idp"))
    assert len(history(client, user="group:desk")[0].removed) == 3


def test_a_list_of_one_is_that_change(client):
    def error(method, **fields):
        with pytest.raises(RolegateError) as caught:
            call(client, method, workspace="acme", on_behalf_of={"user": "adam"}, **fields)
        return caught.value.code, str(caught.value)

    for one in (role("kim", "Owner"), role("kim", "Veiwer"), role("kim"), role("olga", "Viewer")):
        assert error("ChangeMembers", changes=[one]) == error("SetMember", **one["set_member"])
    about_one = [role("kim", "Owner"), grant("kim")]
    assert error("ChangeMembers", changes=about_one) == error(
        "ChangeMembers", changes=about_one[:1]
    )
    typo = {"kind": "file", "object": "/docs/{usr}/**"}
    assert "{user}" in change(client, grant("vera", typo)).warning
    assert [entry.action for entry in history(client)] == ["GrantObject"]


def test_a_preview_merges_equal_effects(client):
    def preview(**one):
        return call(client, "PreviewChange", workspace="acme", on_behalf_of={"user": "adam"}, **one)

    parts = [role("zoe", "Viewer"), *map(grant, ("zoe", "vera", "mina")), remove("tia")]
    found = preview(change_members={"workspace": "acme", "changes": parts})
    assert [(one.users, one.user_count, one.after) for one in found.object_effects] == [
        (["mina", "vera", "zoe"], 3, common_pb2.ACCESS_WRITE),
        (["tia"], 1, common_pb2.ACCESS_UNSPECIFIED),
    ]
    assert (len(found.added), len(found.removed), tool_names(client, "zoe")) == (4, 3, [])
    (alone,) = preview(remove_member={"workspace": "acme", "user": "tia"}).object_effects
    assert alone == found.object_effects[1]


@pytest.mark.parametrize("transport", ["embedded"])
class TestInAnEngine:
    def test_bad_lists_are_refused(self, client):
        file = {"kind": "file", "object": "/docs/a"}
        for words, *parts in [
            ("from 1 to 1,000",),
            ("1,000", *(remove(f"u{n}") for n in range(1001))),
            ("changes[1] is empty", remove("kim"), {}),
            ("roles is over the limit", role("kim", *map(str, range(1001)))),
            ("set on_behalf_of on the whole", role("kim", "Owner", on_behalf_of={"user": "olga"})),
            ("set if_revision on the whole", role("kim", "Viewer", if_revision="")),
            ("the request's workspace", role("kim", "Viewer", workspace="globex")),
            ("a role's objects", grant("role:Viewer", file)),
            ("differently (for kim)", role("kim", "Viewer"), role("kim", "Member"), remove("zoe")),
            ("/docs/a differently", grant("kim", file), {"revoke_object": {"user": "kim", **file}}),
            ("kim cannot be both", remove("kim"), grant("kim")),
            ("desk cannot be both", remove("group:desk"), join("kim", "desk")),
            ("(for kim)", role("zoe", "Viewer"), role("kim")),
            ("(for kim)", role("zoe", "Viewer"), grant("kim", file | {"kind": "flie"})),
            ("kim", role("zoe", "Viewer"), role("kim", "Veiwer")),
        ]:
            with fails("INVALID_ARGUMENT", words):
                change(client, *parts)
        with refused("missing_permission"):
            change(client, role("kim", "Veiwer"), remove("zoe"), by="mina")

    def test_an_owner_can_hand_over_but_not_leave_none(self, client):
        change(
            client,
            role("otto", "Owner"),
            join("vera", "heirs"),
            role("group:heirs", "Viewer"),
            by="olga",
        )
        with refused("last_owner", "(for otto)"):
            change(client, remove("mina"), remove("otto"), role("olga", "Admin"), by="olga")
        with fails("FAILED_PRECONDITION", "lowers your own access last"):
            revoke = {"revoke_object": {"user": "olga", "kind": "file", "object": "*"}}
            change(client, role("olga", "Viewer"), revoke, by="olga")
        change(client, remove("olga"), remove("otto"), role("group:heirs", "Owner"), by="olga")
        assert "pay" in tool_names(client, "vera")

    def test_only_the_removal_of_people_is_free_of_the_size_limit(self, client, monkeypatch):
        monkeypatch.setattr(limits, "DELEGATED_EDIT", 1)
        with fails("FAILED_PRECONDITION", "2 rules"):
            change(client, remove("tia"), role("kim", "Viewer"), remove("group:admins"))
        assert change(client, remove("tia"), remove("mina"), role("kim", "Viewer")).changed

    def test_the_past_and_erasure_see_each_part(self, client):
        change(client, role("zoe", "Billing"), remove("bill"), by="")
        (entry, _) = history(client)
        before = entry.time.ToDatetime() - timedelta(microseconds=1)
        for time, user in ((before, "bill"), (entry.time, "zoe")):
            found = call(client, "WhoCan", workspace="acme", tool="pay", time=time)
            assert {one.user for one in found.holders} == {"olga", user}
        while not call(client, "ErasePerson", user="bill").finished:
            pass
        assert "bill" not in str(history(client))
        assert history(client, user="zoe") == [entry]

    def test_only_those_who_end_up_with_no_role_have_their_keys_held(self, client):
        keys = [new_key(client, user) for user in ("mina", "vera")]
        no_role = [role(user, allow_no_roles=True) for user in ("mina", "vera")]
        change(client, *no_role, join("vera", "admins"))
        change(client, role("mina", "Member"), role("zoe", "Member"), by="olga")
        assert [verdict(client, key, tool="pay") for key in keys] == [
            "invalid_token",
            "missing_permission",
        ]

    def test_a_forgotten_end_does_not_outlast_a_given_one(self, client):
        timed = {"timed_roles": [{"role": "Viewer", "expire_time": in_days(3)}]}
        with fails("FAILED_PRECONDITION", "another of them has an end"):
            change(client, role("kim", **timed), join("kim", "admins"))
        assert change(client, role("mina", "Member", **timed), join("mina", "admins")).changed

    def test_an_admin_is_told_when_their_last_role_ends(self, client):
        end = in_days(3).replace(microsecond=0)
        change(client, role("kim", timed_roles=[{"role": "Admin", "expire_time": end}]))
        kim, tia = (
            call(client, "GetAdminAccess", workspace="acme", on_behalf_of={"user": user})
            for user in ("kim", "tia")
        )
        assert kim.expire_time.ToDatetime(end.tzinfo) == end
        assert not tia.HasField("expire_time")


def test_a_list_of_removals_is_as_urgent_as_each():
    method = admin_pb2.DESCRIPTOR.services_by_name["AdminService"].methods_by_name["ChangeMembers"]
    for other, urgent in ((remove("zoe"), True), (grant("zoe"), False)):
        fields = {"changes": [remove("kim"), other], "on_behalf_of": {"user": "adam"}}
        assert party_of(admin_pb2.ChangeMembersRequest(**fields), method).urgent == urgent
