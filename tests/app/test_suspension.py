"""Suspending people and workspaces, with rules from either source."""

from datetime import UTC, datetime

import pytest

from rolegate.client import Caller
from rolegate.model.people import InGroup, ManagedGroup, Suspension, hashed_id
from rolegate.store.sql import directory
from rolegate.store.sql.database import Database
from tests.support import tenants
from tests.support.directory import write_facts
from tests.support.rpc import call, fails, new_key, pages, tool_names, verdict
from tests.support.services import sql
from tests.support.tenants import refused

pytestmark = pytest.mark.policy(tenants)

OPERATOR, SCIM = "SUSPENSION_SOURCE_OPERATOR", "SUSPENSION_SOURCE_SCIM"


@pytest.fixture
def transport():
    return "grpc"


def sends(client, caller, workspace="acme"):
    return verdict(client, caller, workspace, "send", {"from": "ceo@acme.example"})


def by(client, admin, method, user, **fields):
    return call(client, method, workspace="acme", user=user, on_behalf_of={"user": admin}, **fields)


def listed(client, **fields):
    found = pages(client, "ListSuspensions", page_size=1, **fields)
    return [(one.workspace, one.user, one.reason) for page in found for one in page.suspensions]


def test_a_suspension_refuses_every_kind_of_caller_and_resuming_brings_all_back(on_any):
    client = on_any.client()
    call(client, "ApproveApp", user="mina", app="chat", workspaces=["acme", "globex"])
    token = Caller(token=call(client, "IssueAppToken", user="mina", app="chat").token)
    callers = ["mina", Caller("mina", groups=["admins"]), new_key(client), token]
    callers.append(Caller("mina", app="chat"))
    before = [tool_names(client, caller) for caller in callers]

    assert call(client, "SuspendPerson", workspace="acme", user="mina").changed
    assert not call(client, "SuspendPerson", workspace="acme", user="mina").changed
    assert {sends(client, caller) for caller in callers} == {"suspended"}
    assert [tool_names(client, caller) for caller in callers] == [[]] * len(callers)
    me = client.who_am_i(Caller("mina"), "acme")
    assert me.refusal.message == "Refused (suspended): your access to this team is suspended"
    assert not me.roles
    assert verdict(client, "mina", "acme", "no such tool", {}) == "suspended"
    assert tool_names(client, token, "globex") == ["open"]

    assert call(client, "ResumePerson", workspace="acme", user="mina").changed
    assert {sends(client, caller) for caller in callers} == {"allowed"}
    assert [tool_names(client, caller) for caller in callers] == before


def test_everywhere_and_a_whole_workspace(on_any):
    client = on_any.client()
    call(client, "SuspendPerson", workspace="*", user="mina", reason="left")
    assert {sends(client, "mina", name) for name in ("acme", "globex", "new")} == {"suspended"}
    assert client.who_am_i(Caller("mina")).refusal.code == "suspended"
    resumed = call(client, "ResumePerson", workspace="acme", user="mina")
    assert (resumed.changed, [one.workspace for one in resumed.remaining]) == (False, ["*"])

    call(client, "SuspendWorkspace", workspace="acme", reason="unpaid")
    assert listed(client) == [("*", "mina", "left"), ("acme", "", "unpaid")]
    assert client.check(Caller("olga"), "acme", "pay").refusal.message.endswith("team is suspended")
    assert verdict(client, "globex-boss", "globex", "pay") == "allowed"
    with refused("suspended"):
        client.on_behalf_of(Caller("olga"), "acme").members()

    call(client, "ResumeWorkspace", workspace="acme")
    assert (verdict(client, "olga", "acme", "pay"), sends(client, "mina")) == (
        "allowed",
        "suspended",
    )
    call(client, "ResumePerson", workspace="*", user="mina")
    assert sends(client, "mina") == "allowed"


@pytest.mark.parametrize("method", ["SuspendPerson", "ResumePerson"])
def test_an_empty_field_never_stands_for_everyone_or_everywhere(on_files, method):
    for fields in ({"user": "mina"}, {"workspace": "acme"}):
        with fails("INVALID_ARGUMENT", "is empty"):
            call(on_files.client(), method, **fields)


def test_each_source_lifts_only_its_own_unless_the_operator_names_another(on_any):
    client = on_any.client()
    write_facts(on_any.database, [Suspension("acme", "mina", "scim")])
    by(client, "adam", "SuspendPerson", "mina", reason="on leave")
    call(client, "SuspendPerson", workspace="acme", user="mina", reason="under review")
    seen = listed(client, workspace="acme", on_behalf_of={"user": "adam"})
    assert [reason for *_, reason in seen] == ["on leave", "", ""]

    with refused("beyond_own_access", "that the operator made"):
        by(client, "olga", "ResumePerson", "mina", sources=[OPERATOR])
    assert len(by(client, "olga", "ResumePerson", "mina").remaining) == 2
    assert len(call(client, "ResumePerson", workspace="acme", user="mina").remaining) == 1
    assert sends(client, "mina") == "suspended"
    call(client, "ResumePerson", workspace="acme", user="mina", sources=[SCIM])
    assert sends(client, "mina") == "allowed"


def test_an_admin_suspends_only_whom_they_could_remove(on_any):
    client = on_any.client()
    with refused("missing_permission"):
        by(client, "mina", "SuspendPerson", "vera")
    for method in ("SuspendPerson", "ResumePerson"):
        with refused("beyond_own_access", "change bill"):
            by(client, "adam", method, "bill")
        with refused("beyond_own_access"):
            call(client, method, workspace="*", user="vera", on_behalf_of={"user": "olga"})
    with refused("last_owner"):
        by(client, "olga", "SuspendPerson", "olga")
    assert listed(client) == []

    by(client, "olga", "SuspendPerson", "adam")
    for method in ("SuspendPerson", "ResumePerson"):
        with refused("suspended"):
            by(client, "adam", method, "adam")


def test_a_stranger_may_be_in_any_group_that_can_be_asserted(on_sql):
    client = on_sql.client()
    assert by(client, "adam", "SuspendPerson", "zoe").changed
    call(client, "SetMember", workspace="acme", user="group:board", roles=["Owner"])
    with refused("beyond_own_access", "change yan, who may be in the group board"):
        by(client, "adam", "SuspendPerson", "yan")
    write_facts(on_sql.database, [ManagedGroup("acme", "board")])
    assert by(client, "adam", "SuspendPerson", "yan").changed


def test_an_owner_by_an_asserted_group_cannot_be_locked_out(on_sql):
    client, board = on_sql.client(), {"user": "otto", "groups": ["board"]}
    call(client, "SetMember", workspace="acme", user="group:board", roles=["Owner"])
    assert by(client, "adam", "SuspendPerson", "vera").changed  # olga could undo that
    assert by(client, "olga", "SuspendPerson", "otto").changed
    with refused("beyond_own_access", "change otto, who may be in the group board"):
        by(client, "adam", "ResumePerson", "otto")
    assert by(client, "olga", "ResumePerson", "otto").changed

    call(client, "RemoveMember", workspace="acme", user="olga")
    by(client, "adam", "SetMember", "otto", roles=["Viewer"])
    with refused("beyond_own_access", "change otto, who may be in the group board"):
        by(client, "adam", "SuspendPerson", "otto")
    with refused("last_owner"):
        call(client, "SuspendPerson", workspace="acme", user="otto", on_behalf_of=board)
    assert call(client, "SuspendPerson", workspace="acme", user="adam", on_behalf_of=board).changed


def test_an_admin_cannot_remove_an_owner_who_has_no_rule_of_their_own(on_sql):
    client = on_sql.client()
    call(client, "SetMember", workspace="acme", user="group:board", roles=["Owner"])
    write_facts(on_sql.database, [InGroup("acme", "otto", "board", "scim")])
    key = new_key(client, "otto")
    with refused("beyond_own_access", "change otto"):
        by(client, "adam", "RemoveMember", "otto")
    assert verdict(client, key, "acme", "pay") == "allowed"


def test_an_admin_can_undo_their_suspension_of_someone_with_other_grants(on_files):
    client = on_files.client()
    for method in ("SuspendPerson", "ResumePerson"):
        assert by(client, "adam", method, "mina").changed
    assert sends(client, "mina") == "allowed"


def test_an_admin_learns_of_a_suspension_everywhere_only_for_their_own_people(on_sql):
    client = on_sql.client()
    call(client, "GrantAddress", workspace="acme", user="zoe", address="ceo@acme.example", access=2)

    def answers(user):
        def ask(method, **fields):
            return call(client, method, workspace="acme", on_behalf_of={"user": "olga"}, **fields)

        def holders(**fields):
            found = ask("WhoCan", tool="send", object="ceo@acme.example", **fields)
            return [one.user for one in found.holders], found.suspended_count

        return [
            list(ask("ListSuspensions", user=user).suspensions),
            list(ask("ResumePerson", user=user).remaining),
            list(ask("GetReach", user=user).suspensions),
            ask("Explain", user=user, tool="open", groups=["admins"]),
            holders(),
            holders(time=datetime.now(UTC)),
        ]

    for user, is_own in (("zoe", False), ("mina", True)):
        before = answers(user)
        call(client, "SuspendPerson", workspace="*", user=user)
        assert [old != new for old, new in zip(before, answers(user), strict=True)] == [is_own] * 6
        assert listed(client, workspace="acme", user=user) == [("*", user, "")]


def test_restoring_does_not_tell_that_a_former_member_is_suspended(on_sql):
    client = on_sql.client()
    new_key(client, "vera")
    sql(on_sql.database, "DELETE FROM casbin_rule WHERE v0 = 'vera'")
    call(client, "SuspendPerson", workspace="*", user="vera")
    with fails("FAILED_PRECONDITION", "not a member"):
        by(client, "olga", "RestoreCredentials", "vera")


def test_a_suspended_owner_does_not_stand_in_for_the_last_one(on_sql):
    client, olga = on_sql.client(), on_sql.client().on_behalf_of(Caller("olga"), "acme")
    olga.set_member("group:board", ["Owner"])
    write_facts(on_sql.database, [InGroup("acme", "otto", "board", "scim")])
    by(client, "olga", "SuspendPerson", "otto")
    with refused("last_owner"):
        by(client, "olga", "SuspendPerson", "olga")
    with refused("last_owner"):
        olga.remove_member("olga")
    by(client, "olga", "ResumePerson", "otto")
    assert olga.remove_member("olga")


def test_removing_and_adding_a_member_lifts_no_suspension(on_sql):
    client, olga = on_sql.client(), on_sql.client().on_behalf_of(Caller("olga"), "acme")
    call(client, "SuspendPerson", workspace="acme", user="vera")
    olga.remove_member("vera")
    olga.set_member("vera", ["Member"])
    assert sends(client, "vera") == "suspended"

    by(client, "olga", "SuspendPerson", "bill")
    olga.delete_workspace()
    assert listed(client) == [("acme", "vera", "")]
    call(client, "DeleteWorkspace", workspace="acme")
    assert listed(client) == []


def test_only_the_operator_sees_the_history_of_a_suspension_everywhere(on_any):
    client = on_any.client()
    call(client, "SuspendPerson", workspace="*", user="mina", reason="secret")
    call(client, "SuspendPerson", workspace="acme", user="vera", reason="secret")

    def lines(**fields):
        entries = call(client, "ListHistory", **fields).entries
        return [line for entry in entries for line in entry.added if "suspended" in line]

    assert lines() == [
        "vera is suspended by the operator: secret",
        "mina is suspended everywhere by the operator: secret",
    ]
    as_admin = lines(workspace="acme", on_behalf_of={"user": "adam"})
    assert as_admin == ["vera is suspended by the operator"]


def test_a_suspension_under_a_keyed_hash_holds_and_is_lifted_by_the_id(on_any):
    client = on_any.client()
    call(client, "SuspendPerson", workspace="acme", user="vera")
    with Database(on_any.database) as database, database.reading() as connection:
        hashed = hashed_id("adam", directory.hash_key(connection))
    write_facts(on_any.database, [Suspension("acme", hashed, "operator")])
    assert sends(client, "adam") == "suspended"
    with refused("suspended"):
        by(client, "adam", "ResumePerson", "vera")
    with fails("INVALID_ARGUMENT", "give the id itself"):
        by(client, "olga", "SuspendPerson", hashed)
    assert listed(client, workspace="acme", user="adam") == [("acme", hashed, "")]
    assert call(client, "ResumePerson", workspace="acme", user="adam").changed
    assert verdict(client, "adam", "acme", "send", {"from": "help@acme.example"}) == "allowed"
