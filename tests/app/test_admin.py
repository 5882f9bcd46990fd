"""What every source of rules must do: reading on all three, and changing on both databases."""

import re

import pytest

from rolegate.client import Caller
from rolegate.embedded import Engine
from rolegate.store.files.folder import read_folder
from rolegate.store.shipped import SHIPPED
from rolegate.v1.common_pb2 import ACCESS_READ, ACCESS_WRITE
from tests.cli.in_process import run
from tests.support.policies import VIEWER_REFUSAL
from tests.support.rpc import SUPPORT, call, fails, pages, tool_names, verdict
from tests.support.services import sql


@pytest.fixture
def reader(on_any):
    return on_any.client()


@pytest.fixture
def admin(on_sql):
    return on_sql.client()


def members(client, workspace="acme"):
    return {m.user: m.roles for m in call(client, "ListMembers", workspace=workspace).members}


def history(client, **filters):
    return call(client, "ListHistory", **filters).entries


def test_every_source_gives_the_shipped_policys_answers(reader):
    shipped = Engine(SHIPPED)
    for user in ("olga", "mina", "vera", "bill", "devi", "theo", "adam", "zoe"):
        for workspace in ("acme", "globex"):
            ours, theirs = (c.who_am_i(Caller(user), workspace) for c in (reader, shipped))
            ours.revision = theirs.revision
            assert ours == theirs
    refused = reader.check(Caller("vera"), "acme", "sendEmail", SUPPORT)
    assert (verdict(reader, "mina"), refused.refusal.message) == ("allowed", VIEWER_REFUSAL)


def test_lists_show_a_workspaces_roles_members_and_addresses(reader):
    roles = {role.name: role for role in call(reader, "ListRoles", workspace="acme").roles}
    assert (roles["Triage"].workspace, roles["Triage"].includes) == ("acme", ["Viewer"])
    assert (roles["Owner"].workspace, roles["Owner"].permissions) == ("*", ["*"])
    assert "Triage" not in [role.name for role in call(reader, "ListRoles", workspace="*").roles]
    assert members(reader, "globex") == {"adam": ["Admin"], "mina": ["Viewer"]}
    assert members(reader, "nowhere") == {}
    grants = call(reader, "ListAddresses", workspace="acme", user="mina").addresses
    assert [(grant.address, grant.access) for grant in grants] == [
        ("sales@acme.example", ACCESS_READ),
        ("support@acme.example", ACCESS_WRITE),
    ]


@pytest.mark.parametrize("field", ["roles", "members", "addresses"])
def test_pages_give_each_item_once(reader, field):
    method = f"List{field.title()}"
    whole = getattr(call(reader, method, workspace="acme"), field)
    parts = [getattr(page, field) for page in pages(reader, method, workspace="acme", page_size=2)]
    assert [item for part in parts for item in part] == list(whole)
    assert max(map(len, parts)) == 2 < len(whole)
    with fails("INVALID_ARGUMENT", "page_token"):
        call(reader, method, workspace="acme", page_token="?")


def test_status_counts_what_is_served(on_any, reader):
    status = call(reader, "GetStatus")
    assert (status.rules, status.outage) == ("database" if on_any.url else "files", "")
    rules = len(read_folder(on_any.policies).rules)
    assert (status.rule_count, status.workspace_count, status.tool_count) == (rules, 2, 30)


def test_a_role_is_created_given_changed_and_deleted(admin):
    role = {"workspace": "acme", "name": "Sender"}
    assert call(admin, "CreateRole", **role, permissions=["emails:send"]).changed
    call(admin, "SetMember", workspace="acme", user="vera", roles=["Sender"])
    assert verdict(admin, "vera") == "allowed"
    call(admin, "UpdateRole", **role, includes=["Viewer"])
    assert verdict(admin, "vera") == "missing_permission"
    assert "listThreads" in tool_names(admin, "vera")

    with fails("FAILED_PRECONDITION", "1 member;"):
        call(admin, "DeleteRole", **role)
    with fails("INVALID_ARGUMENT", "Nobody"):
        call(admin, "DeleteRole", **role, move_members_to="Nobody")
    call(admin, "DeleteRole", **role, move_members_to="Billing")
    assert members(admin)["vera"] == ["Billing"]
    with fails("NOT_FOUND"):
        call(admin, "UpdateRole", **role, permissions=["emails:send"])


def test_a_shared_role_changes_in_every_workspace(admin):
    call(admin, "UpdateRole", workspace="*", name="Viewer", permissions=["audit:read"])
    assert "readAuditLog" in tool_names(admin, "mina", "globex")
    assert "listThreads" not in tool_names(admin, "vera", "acme")
    with fails("FAILED_PRECONDITION", 'includes "Viewer"'):
        call(admin, "DeleteRole", workspace="*", name="Viewer", move_members_to="Billing")


def test_a_change_that_would_leave_a_shared_role_standing_does_not_claim_success(admin):
    here = {"workspace": "acme", "name": "Billing"}
    with fails("FAILED_PRECONDITION", "can only add"):
        call(admin, "UpdateRole", **here, permissions=["audit:read"])
    call(admin, "UpdateRole", **here, permissions=["audit:read"], in_addition=True)
    assert {"readAuditLog", "changePlan"} <= set(tool_names(admin, "bill"))
    for workspace in ("*", "acme"):
        with fails("FAILED_PRECONDITION", "would stay"):
            call(admin, "DeleteRole", workspace=workspace, name="Billing", move_members_to="Viewer")
    call(admin, "DeleteRole", **here)
    assert {"readAuditLog", "changePlan"} & set(tool_names(admin, "bill")) == {"changePlan"}
    call(admin, "DeleteRole", workspace="*", name="Billing", move_members_to="Viewer")
    assert members(admin)["bill"] == ["Viewer"]


INSERT = "INSERT INTO casbin_rule (ptype, v0, v1, v2) VALUES "


def test_a_row_that_names_another_workspaces_role_is_invalid_whatever_happens_there(on_sql, admin):
    def standing():
        problems = [problem.text for problem in call(admin, "GetStatus").problems]
        return verdict(admin, "zoe", "globex"), problems

    invalid = ("not_a_member", ["g, zoe, role:Triage, globex"])
    sql(on_sql.url, INSERT + "('g', 'zoe', 'role:Triage', 'globex')")
    assert standing() == invalid
    call(admin, "DeleteRole", workspace="acme", name="Triage", move_members_to="Viewer")
    assert standing() == invalid
    sql(on_sql.url, INSERT + "('p', 'role:Triage', 'initech', '*')")
    assert standing() == invalid
    call(admin, "CreateRole", workspace="globex", name="Triage", permissions=["emails:read"])
    assert standing() == ("missing_permission", [])


def test_a_shared_role_may_include_one_that_each_workspace_defines_for_itself(on_sql, admin):
    def standing():
        places = ("acme", "globex")
        verdicts = [verdict(admin, "zoe", place, "listTemplates") for place in places]
        return verdicts, call(admin, "GetStatus").error_count

    with fails("INVALID_ARGUMENT", "unknown role"):
        call(admin, "CreateRole", workspace="*", name="Lead", includes=["Nobody"])
    call(admin, "CreateRole", workspace="acme", name="Local", permissions=["templates:read"])
    call(admin, "CreateRole", workspace="*", name="Lead", includes=["Local"])
    sql(
        on_sql.url,
        INSERT + "('g', 'zoe', 'role:Lead', 'acme'), ('g', 'zoe', 'role:Lead', 'globex')",
    )
    assert standing() == (["allowed", "not_a_member"], 1)
    sql(on_sql.url, "DELETE FROM casbin_rule WHERE v0 = 'role:Local'")
    assert standing() == (["not_a_member"] * 2, 3)
    sql(on_sql.url, INSERT + "('p', 'role:Local', 'globex', 'templates:read')")
    assert standing() == (["not_a_member", "allowed"], 1)


def test_a_shared_role_cannot_be_changed_so_that_it_leaves_members_without_it(admin):
    call(admin, "CreateRole", workspace="globex", name="Local", permissions=["templates:read"])
    billing = {"workspace": "*", "name": "Billing", "includes": ["Local"]}
    call(admin, "UpdateRole", **billing, permissions=["billing:read"])
    with fails("INVALID_ARGUMENT", "g, bill, role:Billing, acme: unknown role"):
        call(admin, "UpdateRole", **billing)
    assert (members(admin)["bill"], call(admin, "GetStatus").error_count) == (
        ["Billing", "Viewer"],
        0,
    )


@pytest.mark.parametrize(
    "invalid", ["('p', 'role:Ops', '*', 'no:such')", "('g', 'role:Ops', 'role:Nobody', '*')"]
)
def test_the_command_line_reads_a_database_as_the_service_does(on_sql, admin, invalid):
    rows = [
        invalid,
        "('p', 'role:ops', 'acme', 'templates:read')",
        "('g', 'zoe', 'role:ops', 'acme')",
        "('g', 'eve', 'role:Ops', 'acme')",
    ]
    sql(on_sql.url, INSERT + ", ".join(rows))
    for user, expected in (("zoe", "allowed"), ("eve", "not_a_member")):
        ran = run("check", user, "acme", "listTemplates", "--database", on_sql.url, "--json").json
        assert ran.get("refusal", {}).get("code", "allowed") == expected
        assert verdict(admin, user, tool="listTemplates") == expected
    reported = run("validate", "--database", on_sql.url, "--json").json["problems"]
    assert sorted((p["line"], p["message"]) for p in reported if not p["warning"]) == sorted(
        (p.line, p.message) for p in call(admin, "GetStatus").problems
    )


def test_a_name_that_is_in_use_cannot_be_defined_again(admin):
    for workspace, name in [("acme", "Viewer"), ("*", "Triage")]:
        with fails("ALREADY_EXISTS"):
            call(admin, "CreateRole", workspace=workspace, name=name, permissions=["*"])
    call(admin, "CreateRole", workspace="globex", name="Triage", permissions=["*"])
    assert verdict(admin, "theo") == "missing_permission"


def test_an_address_is_granted_narrowed_and_revoked(admin):
    grant = {"workspace": "acme", "user": "mina", "address": "*@ACME.example"}
    ceo = {"from": "ceo@acme.example"}
    call(admin, "GrantAddress", **grant, access=ACCESS_WRITE)
    assert verdict(admin, "mina", arguments=ceo) == "allowed"
    call(admin, "GrantAddress", **grant, access=ACCESS_READ)
    assert verdict(admin, "mina", arguments=ceo) == "address_not_granted"
    reading = {"tool": "listThreads", "arguments": {"mailbox": "ceo@acme.example"}}
    assert verdict(admin, "mina", **reading) == "allowed"
    call(admin, "RevokeAddress", **grant)
    assert verdict(admin, "mina", **reading) == "address_not_granted"
    assert verdict(admin, "mina") == "allowed"


def test_removing_a_member_removes_all_their_access_there_and_none_elsewhere(admin):
    key, other = (
        Caller(token=call(admin, "CreateApiKey", user="mina", workspace=w, name="k").token)
        for w in ("acme", "globex")
    )
    call(admin, "ApproveApp", user="mina", app="a", workspaces=["acme", "globex"])
    app = Caller(token=call(admin, "IssueAppToken", user="mina", app="a").token)
    call(admin, "RemoveMember", workspace="acme", user="mina")
    assert verdict(admin, "mina") == "not_a_member"

    call(admin, "SetMember", workspace="acme", user="mina", roles=["Member"])
    assert [verdict(admin, caller) for caller in ("mina", key, app, Caller("mina", app="a"))] == [
        "address_not_granted",
        "invalid_token",
        "workspace_not_allowed",
        "workspace_not_allowed",
    ]
    assert {verdict(admin, c, "globex", "listTemplates") for c in (other, app)} == {"allowed"}
    assert verdict(admin, "olga") == "allowed"


@pytest.mark.parametrize(
    ("method", "fields", "words"),
    [
        ("SetMember", {"user": "eve*%2C x", "roles": ["Viewer"]}, 'a "*"'),
        ("SetMember", {"user": "eve", "roles": ["a)"]}, "bracket"),
        ("SetMember", {"user": "role:Viewer", "roles": ["Owner"]}, "may not start"),
        ("SetMember", {"user": "vera", "roles": ["Owner", "Veiwer"]}, "did you mean"),
        ("SetMember", {"user": "vera"}, "needs a role"),
        ("SetMember", {"user": "vera", "roles": ["Owner"], "workspace": "*"}, '"*"'),
        ("SetMember", {"user": "vera", "roles": ["Triage"], "workspace": "globex"}, "Triage"),
        ("RemoveMember", {"user": ""}, "user is empty"),
        ("CreateRole", {"name": "R", "permissions": ["emails:sned"]}, "emails:send"),
        ("CreateRole", {"name": "R"}, "needs a permission"),
        ("UpdateRole", {"name": "Viewer", "includes": ["Admin"], "in_addition": True}, "cycle"),
        ("GrantAddress", {"user": "vera", "address": "*acme.example", "access": 2}, "not an add"),
        ("GrantAddress", {"user": "vera", "address": "*"}, "access must be"),
    ],
)
def test_a_change_is_validated_like_a_file_and_leaves_nothing(admin, method, fields, words):
    before = call(admin, "GetStatus")
    with fails("INVALID_ARGUMENT", words):
        call(admin, method, **{"workspace": "acme"} | fields)
    assert (call(admin, "GetStatus"), history(admin)) == (before, [])


def test_repeating_a_change_changes_nothing_more(admin):
    for method, fields in [
        ("CreateRole", {"name": "R", "permissions": ["emails:read"]}),
        ("UpdateRole", {"name": "R", "permissions": ["emails:send"]}),
        ("SetMember", {"user": "zoe", "roles": ["R", "Viewer"]}),
        ("GrantAddress", {"user": "zoe", "address": "*", "access": ACCESS_READ}),
        ("RevokeAddress", {"user": "zoe", "address": "*"}),
        ("DeleteRole", {"name": "R", "move_members_to": "Viewer"}),
        ("RemoveMember", {"user": "zoe"}),
    ]:
        first, again = (call(admin, method, workspace="acme", **fields) for _ in "12")
        assert (first.changed, again.changed, again.revision) == (True, False, first.revision)
    assert len(history(admin)) == 7


def test_a_late_retry_does_not_undo_a_later_revocation(admin):
    promotion = {"workspace": "acme", "user": "vera", "roles": ["Member"], "request_id": "r1"}
    first = call(admin, "SetMember", **promotion)
    call(admin, "RemoveMember", workspace="acme", user="vera")
    assert call(admin, "SetMember", **promotion) == first
    assert verdict(admin, "vera") == "not_a_member"
    with fails("INVALID_ARGUMENT", "another request"):
        call(admin, "SetMember", **promotion | {"user": "zoe"})


def test_a_conditional_change_minds_its_own_workspace_only(admin):
    read = call(admin, "ListMembers", workspace="acme").revision
    change = {"workspace": "acme", "user": "zoe", "if_revision": read}
    call(admin, "SetMember", workspace="globex", user="zoe", roles=["Viewer"])
    call(admin, "SetMember", **change, roles=["Viewer"])
    for revision, status in [(read, "ABORTED"), ("9" * 12, "ABORTED"), ("", "INVALID_ARGUMENT")]:
        with fails(status):
            call(admin, "SetMember", **change | {"if_revision": revision}, roles=["Owner"])
    assert members(admin)["zoe"] == ["Viewer"]


def test_the_history_says_who_changed_what_and_when(admin, transport):
    made = call(admin, "SetMember", workspace="acme", user="vera", roles=["Member"], actor="olga")
    call(admin, "CreateApiKey", user="mina", workspace="globex", name="backup")
    key, promotion = history(admin)
    sender = {"grpc": "admin", "embedded": "embedded"}[transport]
    assert (promotion.action, promotion.caller, promotion.actor) == ("SetMember", sender, "olga")
    assert promotion.added == ["g, vera, role:Member, acme"]
    assert promotion.removed == ["g, vera, role:Viewer, acme"]
    assert promotion.revision == made.revision == admin.who_am_i(Caller("vera")).revision
    assert 0 < promotion.time.ToNanoseconds() <= key.time.ToNanoseconds()
    assert history(admin, workspace="acme") == history(admin, user="vera") == [promotion]
    assert [list(p.entries) for p in pages(admin, "ListHistory", page_size=1)] == [
        [key],
        [promotion],
    ]


def test_names_stay_text_in_sql(admin):
    user = "o'brien%_\\;--"
    call(admin, "SetMember", workspace="acme", user=user, roles=["Owner"])
    call(admin, "RemoveMember", workspace="acme", user="%")
    assert members(admin)[user] == ["Owner"]
    assert call(admin, "RemoveMember", workspace="acme", user=user).changed
    assert len(members(admin)) == 6


@pytest.mark.parametrize(
    ("statement", "code"),
    [
        ("UPDATE casbin_rule SET v1 = 'role:Viewer' WHERE v0 = 'mina'", "missing_permission"),
        ("UPDATE casbin_rule SET v2 = 'other' WHERE v0 = 'mina' AND v2 = 'acme'", "not_a_member"),
        ("DELETE FROM casbin_rule WHERE v2 = 'emails:send'", "missing_permission"),
        ("DELETE FROM casbin_address_rule", "address_not_granted"),
        ("UPDATE rolegate_catalog SET text = replace(text, 'sendEmail', 'send')", "unknown_tool"),
    ],
)
def test_plain_sql_counts_on_the_next_call(on_sql, admin, statement, code):
    assert verdict(admin, "mina") == "allowed"
    sql(on_sql.url, statement)
    assert verdict(admin, "mina") == code


def test_an_invalid_row_grants_nothing_and_is_reported(on_sql, admin):
    sql(
        on_sql.url,
        "INSERT INTO casbin_rule (ptype, v0, v1, v2, v3) VALUES"
        " ('g', 'eve, role:Owner, acme', NULL, NULL, NULL),"
        " ('g', 'eve', 'role:Owner', '*', NULL),"
        " ('g', 'a)', 'role:Owner', 'acme', NULL),"
        " ('g', 'eve', 'role:Nobody', 'acme', NULL),"
        " ('p', 'role:Viewer', 'acme', 'emails:send', 'deny')",
    )
    verdicts = [verdict(admin, user) for user in ("eve", "vera", "mina")]
    assert verdicts == ["not_a_member", "missing_permission", "allowed"]
    status = call(admin, "GetStatus")
    assert (status.error_count, {p.source for p in status.problems}) == (5, {"casbin_rule"})
    assert re.search(
        r'errors"?(: |=)5\b',
        next(line for line in on_sql.log().splitlines()[::-1] if "has errors" in line),
    )
    assert call(admin, "SetMember", workspace="acme", user="zoe", roles=["Viewer"]).changed


def test_without_a_catalog_calls_are_unavailable(on_sql, admin):
    sql(on_sql.url, "DELETE FROM rolegate_catalog")
    with fails("UNAVAILABLE", "rolegate apply"):
        verdict(admin, "mina")
