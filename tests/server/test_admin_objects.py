"""The admin RPCs for objects and for switching tools off, and plain SQL on their rows."""

import pytest

from rolegate.v1.common_pb2 import ACCESS_READ, ACCESS_WRITE
from rolegate.v1.policy_pb2 import KIND_PROMPT, KIND_RESOURCE, KIND_TOOL
from tests.support import company
from tests.support.rpc import call, fails, pages, tool_names, verdict
from tests.support.services import sql

pytestmark = pytest.mark.policy(company)

KIM = {"workspace": "acme", "user": "kim"}
WIKI = {"kind": "site", "object": "HTTPS://Wiki.Example:443/"}


@pytest.fixture
def admin(on_sql):
    return on_sql.client()


def reads(client, user, path="/projects/a"):
    return verdict(client, user, "acme", "read", {"path": path})


def fetches(client):
    return verdict(client, "kim", "acme", "fetch", {"url": "https://wiki.example/a"})


def grants(client, user):
    found = call(client, "ListObjects", workspace="acme", user=user).objects
    return [(grant.kind, grant.object, grant.access) for grant in found]


def test_lists_show_the_grants_of_users_and_groups(on_any):
    client = on_any.client()
    assert grants(client, "group:ops") == [
        ("address", "help@acme.example", ACCESS_WRITE),
        ("file", "/projects/**", ACCESS_WRITE),
        ("recipient", "*@acme.example", ACCESS_WRITE),
        ("repo", "acme/*", ACCESS_READ),
        ("site", "https://*.acme.example", ACCESS_READ),
    ]
    assert grants(client, "kim") == []
    (address,) = call(client, "ListAddresses", workspace="acme").addresses
    assert (address.user, address.address) == ("group:ops", "help@acme.example")
    whole = list(call(client, "ListObjects", workspace="acme").objects)
    parts = pages(client, "ListObjects", workspace="acme", page_size=3)
    assert (len(whole), [grant for page in parts for grant in page.objects]) == (8, whole)


def test_an_object_is_granted_in_its_canonical_spelling_narrowed_and_revoked(admin):
    for access in (ACCESS_WRITE, ACCESS_READ):
        first, again = (call(admin, "GrantObject", **KIM, **WIKI, access=access) for _ in "12")
        assert (first.changed, again.changed) == (True, False)
        assert grants(admin, "kim") == [("site", "https://wiki.example", access)]
    assert fetches(admin) == "allowed"
    first, again = (call(admin, "RevokeObject", **KIM, **WIKI).changed for _ in "12")
    assert (first, again, fetches(admin)) == (True, False, "object_not_granted")


def test_kinds_are_kept_apart_and_the_built_in_one_means_addresses(admin):
    for kind in ("recipient", "address"):
        call(admin, "GrantObject", **KIM, kind=kind, object="*@ACME.example", access=ACCESS_READ)
    call(admin, "RevokeAddress", **KIM, address="*@acme.example")
    assert grants(admin, "kim") == [("recipient", "*@acme.example", ACCESS_READ)]


@pytest.mark.parametrize(("old", "new"), [("site", "host"), ('site = "url"', 'site = "path"')])
def test_a_grant_that_the_catalog_no_longer_accepts_is_revoked(on_sql, admin, old, new):
    call(admin, "GrantObject", **KIM, **WIKI, access=ACCESS_READ)
    rewrite = "UPDATE rolegate_catalog SET text = replace(text, '{}', '{}')".format
    sql(on_sql.url, rewrite(old, new))
    with fails("INVALID_ARGUMENT"):  # and not "nothing to change", since the row would stay
        call(admin, "RevokeObject", **KIM, **WIKI)
    assert call(admin, "RevokeObject", **KIM, kind="site", object="https://wiki.example").changed
    sql(on_sql.url, rewrite(new, old))
    assert fetches(admin) == "object_not_granted"


def test_a_change_is_validated_and_leaves_nothing(admin):
    before, grant = call(admin, "GetStatus"), KIM | {"access": ACCESS_READ}
    for method, fields, words in [
        ("GrantObject", grant | {"kind": "fiel", "object": "/a"}, 'did you mean "file"'),
        ("RevokeObject", KIM | {"kind": "zzz", "object": "/a"}, "the kinds are address, file"),
        ("GrantObject", grant | {"object": "/a"}, "kind is empty"),
        ("GrantObject", grant | {"kind": "file"}, "pattern is empty"),
        ("GrantObject", grant | {"kind": "file", "object": "/a/*"}, 'did you mean "/a/**"'),
        ("GrantObject", grant | {"kind": "file", "object": "/a/../b"}, "not an absolute"),
        ("GrantObject", grant | {"kind": "file", "object": "/a*%2C write"}, 'holds "*%"'),
        ("RevokeObject", KIM | {"kind": "file", "object": "/a\0"}, "control"),
        ("GrantObject", grant | {"kind": "site", "object": "https://a.example/b"}, "no path"),
        ("GrantObject", grant | {"kind": "file", "object": "*", "user": "group:"}, "group is"),
        ("GrantObject", KIM | {"kind": "file", "object": "*"}, "access must be"),
        ("DisableTool", {"name": "read", "reason": " "}, "reason is empty"),
        ("DisableTool", {"name": "read", "reason": "a\n[tools.b]"}, "control"),
        ("DisableTool", {"name": "read", "reason": "a", "kind": 9}, "kind must be"),
    ]:
        with fails("INVALID_ARGUMENT", words):
            call(admin, method, **fields)
    with fails("NOT_FOUND", 'did you mean "read"'):
        call(admin, "DisableTool", name="raed", reason="a")
    with fails("NOT_FOUND", 'no prompt "shell"'):
        call(admin, "EnableTool", name="shell", kind=KIND_PROMPT)
    assert call(admin, "GetStatus") == before


def test_a_disabled_tool_is_hidden_and_refused_even_to_an_owner_until_it_is_enabled(
    on_sql, admin, request
):
    # Or applying the next test's policy would keep what this one disables.
    request.addfinalizer(lambda: sql(on_sql.url, "DELETE FROM rolegate_catalog"))
    reason = 'INC-7: "C:\\new" # é'
    first, again = (call(admin, "DisableTool", name="read", reason=reason) for _ in "12")
    assert (first.changed, again.changed, again.revision) == (True, False, first.revision)
    assert (reads(admin, "olga"), "read" in tool_names(admin, "olga")) == ("tool_disabled", False)
    call(admin, "DisableTool", name="file:///{+path}", kind=KIND_RESOURCE, reason="too")
    assert [(off.kind, off.name, off.reason) for off in call(admin, "GetStatus").disabled] == [
        (KIND_TOOL, "read", reason),
        (KIND_TOOL, "shell", "INC-42"),
        (KIND_RESOURCE, "file:///{+path}", "too"),
    ]
    with fails("ABORTED"):
        call(admin, "EnableTool", name="read", if_revision=first.revision)
    first, again = (call(admin, "EnableTool", name="read", actor="olga").changed for _ in "12")
    assert (first, again, reads(admin, "olga")) == (True, False, "allowed")
    on, _, off, _apply = call(admin, "ListHistory", workspace="*").entries
    assert (on.action, on.actor, on.added) == ("EnableTool", "olga", [])
    assert off.added == on.removed == [f"tool read is disabled: {reason}"]


@pytest.mark.policy(None)
def test_with_rules_in_files_each_change_names_the_file_to_edit(on_files):
    for file, methods in {
        "roles.csv": ("SetMember", "AddGroupMember", "RemoveGroupMember"),
        "objects.csv": ("GrantObject", "RevokeObject"),
        "catalog.toml": ("DisableTool", "EnableTool"),
    }.items():
        for method in methods:
            with fails("FAILED_PRECONDITION", f"edit {on_files.policies / file}"):
                call(on_files.client(), method)


def test_plain_sql_on_objects_and_on_lines_that_end_counts_on_the_next_call(on_sql, admin):
    insert = "INSERT INTO {} (ptype, v0, v1, v2, v3, v4) VALUES ({})".format
    line = insert("casbin_rule", "'g2', 'zoe', 'role:Reader', 'acme', '2999-01-01T00:00:00Z', NULL")
    grant = insert("casbin_object_rule", "'p', 'zoe', 'acme', 'file', '/projects/**', 'read'")
    update = "UPDATE {} SET {} WHERE v0 = 'zoe'".format
    empty = "DELETE FROM" if on_sql.url.startswith("sqlite") else "TRUNCATE"
    for statement, code in [
        (line, "object_not_granted"),
        (grant, "allowed"),
        (update("casbin_object_rule", "v3 = '/other/**'"), "object_not_granted"),
        (update("casbin_object_rule", "v3 = '*'"), "allowed"),
        ("DELETE FROM casbin_object_rule WHERE v0 = 'zoe'", "object_not_granted"),
        (grant, "allowed"),
        (update("casbin_rule", "v3 = '2020-01-01T00:00:00Z'"), "not_a_member"),
        (update("casbin_rule", "v3 = '2999-01-01T00:00:00Z', v1 = 'group:ops'"), "allowed"),
        (update("casbin_rule", "v2 = 'globex'"), "not_a_member"),
        (update("casbin_rule", "v2 = 'acme'"), "allowed"),
        (update("casbin_rule", "ptype = 'g'"), "not_a_member"),
        (line, "allowed"),
        ("DELETE FROM casbin_rule WHERE ptype = 'g2'", "not_a_member"),
        (line, "allowed"),
        (f"{empty} casbin_object_rule", "object_not_granted"),
    ]:
        sql(on_sql.url, statement)
        assert reads(admin, "zoe") == code, statement
