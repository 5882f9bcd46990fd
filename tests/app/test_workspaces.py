"""Creating and deleting a workspace, and its view of keys and apps."""

from datetime import UTC, datetime

import pytest

from rolegate.client import Caller
from tests.support import tenants
from tests.support.oauth import App
from tests.support.processes import eventually
from tests.support.rpc import call, fails, new_key, pages, verdict
from tests.support.services import sql
from tests.support.tenants import refused

pytestmark = pytest.mark.policy(tenants)


@pytest.fixture
def client(on_sql):
    return on_sql.client()


def opens(client, caller, workspace="acme"):
    """Something that every role but Billing allows, up to the file."""
    code = verdict(client, caller, workspace, "open", {"path": "/none"})
    return "member" if code in ("allowed", "object_not_granted") else code


def test_a_workspace_starts_with_its_owner_and_their_addresses(client):
    assert client.create_workspace("new", "ann", addresses={"*@New.example": "write"})
    assert verdict(client, "ann", "new", "send", {"from": "a@new.example"}) == "allowed"
    assert not client.create_workspace("new", "ann", addresses={"*@new.example": "write"})
    assert [(w.name, w.member_count, w.rule_count) for w in client.list_workspaces()] == [
        ("acme", 6, 15),
        ("globex", 2, 6),
        ("new", 1, 2),
    ]
    listed = pages(client, "ListWorkspaces", page_size=2)
    assert [len(page.workspaces) for page in listed] == [2, 1]


def test_a_name_that_is_taken_gives_nobody_anything(client):
    with fails("ALREADY_EXISTS", 'the team "acme" already exists'):
        client.create_workspace("acme", "eve")
    assert opens(client, "eve") == "not_a_member"


@pytest.mark.parametrize(
    ("workspace", "owner", "grants"),
    [
        ("*", "ann", {}),
        ("new", "group:all", {}),
        ("new", "", {}),
        ("new", "ann", {"addresses": {"a@new.example": "write", "nonsense": "read"}}),
        ("new", "ann", {"addresses": {"a@new.example": "all"}}),
        ("new", "ann", {"objects": {("folder", "/a"): "read"}}),
        ("new", "ann", {"addresses": {f"{n}@new.example": "read" for n in range(101)}}),
    ],
)
def test_a_bad_sign_up_leaves_nothing(client, workspace, owner, grants):
    with fails("INVALID_ARGUMENT"):
        client.create_workspace(workspace, owner, **grants)
    assert len(client.list_workspaces()) == 2


def test_deleting_ends_rules_keys_and_app_access_and_nothing_elsewhere(on_sql, client):
    key, app = new_key(client), App(client)
    tokens = app.connect(workspaces=["acme", "globex"])
    sql(on_sql.url, "INSERT INTO casbin_rule (ptype, v0, v1, v2) VALUES ('g', 'x', 'y', 'acme')")
    with refused("missing_permission", "Delete the team"):
        client.on_behalf_of(Caller("adam"), "acme").delete_workspace()
    with refused("beyond_own_access"):
        client.on_behalf_of(Caller("olga", scopes=["delete"]), "acme").delete_workspace()
    assert client.on_behalf_of(Caller("olga"), "acme").delete_workspace()
    assert not call(client, "DeleteWorkspace", workspace="acme").changed
    assert call(client, "GetStatus").error_count == 0

    assert client.create_workspace("acme", "mina")
    assert opens(client, key) == "invalid_token"
    for held in (tokens, app.refresh(tokens)):
        assert opens(client, app.caller(held)) == "workspace_not_allowed"
        assert opens(client, app.caller(held), "globex") == "member"
    assert opens(client, "olga") == "not_a_member"


@pytest.mark.parametrize("returns_by", ["CreateWorkspace", "SetMember"])
def test_a_later_customer_of_the_same_name_sees_nothing_of_the_first(client, returns_by):
    new_key(client)
    call(client, "DeleteWorkspace", workspace="acme")
    if returns_by == "SetMember":
        call(client, "SetMember", workspace="acme", user="ann", roles=["Owner"])
    else:
        client.create_workspace("acme", "ann")
    ann = client.on_behalf_of(Caller("ann"), "acme")
    for seen in (ann.history(), call(client, "ListHistory", workspace="acme").entries):
        assert [entry.action for entry in seen] == [returns_by]
    assert (ann.credentials(), ann.history("mina")) == ([], [])
    former = call(client, "ListHistory", workspace="acme", include_former=True).entries
    assert {"CreateApiKey", "DeleteWorkspace"} <= {entry.action for entry in former}
    with fails("INVALID_ARGUMENT", "include_former"):
        call(
            client,
            "ListHistory",
            workspace="acme",
            include_former=True,
            on_behalf_of={"user": "ann"},
        )


def test_a_customer_sees_a_release_but_not_who_made_it(client):
    call(client, "DisableTool", name="pay", reason="INC-1", actor="root")
    (entry,) = client.on_behalf_of(Caller("adam"), "acme").history(limit=1)
    assert (entry.action, entry.actor) == ("DisableTool", "")
    assert call(client, "ListHistory", workspace="acme").entries[0].actor == "root"
    call(client, "EnableTool", name="pay")  # or it would stay disabled for the next test


def test_a_name_that_plain_sql_emptied_starts_without_the_old_keys_and_history(on_sql, client):
    key = new_key(client)
    tables = ("casbin_rule", "casbin_address_rule", "casbin_object_rule")
    sql(on_sql.url, *(f"DELETE FROM {table} WHERE 'acme' IN (v1, v2)" for table in tables))
    assert client.create_workspace("acme", "mina")
    assert opens(client, key) == "invalid_token"
    seen = client.on_behalf_of(Caller("mina"), "acme").history()
    assert [(e.action, e.removed) for e in seen if e.workspace == "acme"] == [
        ("CreateWorkspace", [])
    ]


def test_a_workspace_sees_its_keys_and_apps_and_nothing_of_an_apps_other_workspaces(on_any):
    client = on_any.client()
    adam, started = client.on_behalf_of(Caller("adam"), "acme"), datetime.now(UTC)
    allowlist = {"addresses": ["*@acme.example", "desk@globex.example"]}
    both = {"workspaces": ["globex", "acme"], "address_allowlist": allowlist}
    call(client, "ApproveApp", user="mina", app="both", **both)
    call(client, "ApproveApp", user="mina", app="elsewhere", workspaces=["globex"])
    call(client, "CreateApiKey", user="mina", workspace="globex", name="elsewhere")
    used, _unused = new_key(client, "mina"), new_key(client, "vera")
    app = Caller("mina", app="both")
    assert opens(client, app, "globex") == "member"
    client.who_am_i(app)
    assert opens(client, used) == "member"

    eventually(lambda: adam.credentials()[0].HasField("last_use_time"))
    listed = adam.credentials()
    assert [(c.user, c.app, c.HasField("last_use_time")) for c in listed] == [
        ("mina", "", True),
        ("vera", "", False),
        ("mina", "both", False),
    ]
    assert started <= listed[0].last_use_time.ToDatetime(UTC) <= datetime.now(UTC)
    assert listed[2].address_allowlist.addresses == ["ceo@acme.example"]
    assert "globex" not in str(listed) + str(adam.history())
    paged = pages(client, "ListCredentials", workspace="acme", page_size=1)
    assert [one for page in paged for one in page.credentials] == listed
    assert adam.credentials("vera") == [listed[1]]

    client.list_tools(app, "acme")
    eventually(lambda: adam.credentials()[2].HasField("last_use_time"))


def test_a_workspace_revokes_a_key_and_its_part_of_an_app(on_any):
    client = on_any.client()
    adam, key, app = client.on_behalf_of(Caller("adam"), "acme"), new_key(client), App(client)
    tokens, other = app.connect(workspaces=["acme", "globex"]), App(client)
    kept = other.caller(other.connect())
    elsewhere = call(client, "CreateApiKey", user="mina", workspace="globex", name="k")
    assert not adam.revoke_key("mina", elsewhere.key.id)
    assert adam.revoke_key("mina", adam.credentials()[0].key_id)
    assert adam.revoke_app("mina", app.id)
    assert not adam.revoke_app("mina", app.id)
    assert opens(client, key) == "invalid_token"
    assert opens(client, app.caller(tokens)) == "workspace_not_allowed"
    assert opens(client, app.caller(tokens), "globex") == "member"
    assert opens(client, Caller(token=elsewhere.token), "globex") == opens(client, kept) == "member"
    assert (adam.history()[0].action, adam.history()[0].actor) == ("RevokeCredential", "adam")
    call(client, "ApproveApp", user="olga", app="hers", workspaces=["acme"])
    with refused("beyond_own_access"):
        adam.revoke_app("olga", "hers")
    assert call(client, "RevokeCredential", workspace="acme", user="olga", app="hers").changed
    with fails("INVALID_ARGUMENT", "either key_id or app"):
        call(client, "RevokeCredential", workspace="acme", user="mina")
