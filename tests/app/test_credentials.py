"""API keys and connected apps, with rules from each source."""

import asyncio
import re
from datetime import UTC, datetime, timedelta

import pytest

from rolegate.client import Caller, RolegateError
from rolegate.embedded import Engine
from rolegate.store.credentials import claims
from rolegate.store.sql import schema
from rolegate.store.sql.database import Database
from tests.support.policies import copy_shipped, edit
from tests.support.rpc import SUPPORT, call, fails, pages, tool_names, verdict
from tests.support.services import apply, sql

READ_ONLY = {"permissions": ["emails:read", "templates:read"]}
TOMORROW = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)


@pytest.fixture
def client(on_any):
    return on_any.client()


def new_key(client, user="mina", workspace="acme", **reach):
    made = call(client, "CreateApiKey", user=user, workspace=workspace, name="backup", **reach)
    return Caller(token=made.token)


def approve(client, app="helper", user="mina", workspaces=("acme",), **reach):
    call(client, "ApproveApp", user=user, app=app, workspaces=workspaces, **reach)
    return new_token(client, app, user)


def new_token(client, app="helper", user="mina", **reach):
    return Caller(token=call(client, "IssueAppToken", user=user, app=app, **reach).token)


def test_direction_marks_are_stripped_from_the_name_of_a_key_or_app(on_files):
    client, named = on_files.client(), {"user": "mina", "name": "\u200fגיבוי\u200e"}
    assert call(client, "CreateApiKey", **named, workspace="acme").key.name == "גיבוי"
    assert call(client, "ApproveApp", **named, app="a", workspaces=["acme"]).app.name == "גיבוי"


def test_a_keys_authority_is_its_owners_live_role_within_its_scopes(on_any, client):
    key = new_key(client, scopes={"permissions": ["emails:send", "rules:write"]})
    assert tool_names(client, key) == ["whoAmI", "setActiveConnection", "sendEmail"]
    assert client.check(key, "acme", "sendEmail", SUPPORT).user == "mina"
    assert verdict(client, key) == "allowed"
    assert verdict(client, key, tool="listTemplates") == "missing_scope"
    assert verdict(client, key, tool="createRule") == "missing_permission"
    assert verdict(client, Caller(token=key.token, scopes=[])) == "missing_scope"

    edit(on_any.policies / "roles.csv", "g, mina, role:Member", "g, mina, role:Viewer")
    if on_any.url:
        apply(on_any.url, on_any.policies)
    assert verdict(client, key) == "missing_permission"
    assert tool_names(client, key) == ["whoAmI", "setActiveConnection"]


def test_an_empty_list_of_scopes_or_addresses_leaves_nothing(client):
    for make in (new_key, approve):
        assert verdict(client, make(client)) == "allowed"
        assert verdict(client, make(client, scopes={})) == "missing_scope"
        call(client, "RevokeUser", user="mina")
        assert verdict(client, make(client, address_allowlist={})) == "address_not_granted"


def test_approving_again_keeps_each_limit_that_it_neither_gives_nor_lifts(client):
    def again(**fields):
        return call(client, "ApproveApp", user="mina", app="a", workspaces=["acme"], **fields).app

    limits = {"scopes": READ_ONLY, "address_allowlist": {}, "expire_time": TOMORROW}
    expected = again(name="Helper", **limits)
    for flag, field in zip(("whole_role", "all_addresses", "never_expires"), limits, strict=True):
        found = again()
        expected.approve_time.CopyFrom(found.approve_time)
        assert found == expected
        with fails("INVALID_ARGUMENT", flag):
            again(**{flag: True, field: limits[field]})
        assert not again(**{flag: True}).HasField(field)
        expected.ClearField(field)


def test_an_allowlist_narrows_the_addresses_and_what_is_told_of_them(client):
    allowlist = {"addresses": ["Support@acme.example", "*@globex.example"]}
    key = new_key(client, "olga", address_allowlist=allowlist)
    assert verdict(client, key) == "allowed"
    for beyond in ("ceo@acme.example", "help@globex.example"):
        assert verdict(client, key, arguments={"from": beyond}) == "address_not_granted"
    assert [a.address for a in client.who_am_i(key).addresses] == ["support@acme.example"]


def test_a_key_is_listed_rotated_and_revoked_by_its_owner_alone(client):
    old, _ = new_key(client, expire_time=TOMORROW), new_key(client, workspace="globex")
    (key,) = call(client, "ListApiKeys", user="mina", workspace="acme").keys
    assert (key.name, key.expire_time.ToDatetime(UTC)) == ("backup", TOMORROW)
    assert [len(p.keys) for p in pages(client, "ListApiKeys", user="mina", page_size=1)] == [1, 1]

    with fails("NOT_FOUND"):
        call(client, "RotateApiKey", user="vera", id=key.id)
    assert not call(client, "RevokeApiKey", user="vera", id=key.id).changed
    new = Caller(token=call(client, "RotateApiKey", user="mina", id=key.id).token)
    assert (verdict(client, old), verdict(client, new)) == ("invalid_token", "allowed")
    assert call(client, "RevokeApiKey", user="mina", id=key.id).changed
    assert verdict(client, new, tool="whoAmI") == "invalid_token"
    listed = client.list_tools(new, "acme")
    assert (listed.tools, listed.refusal.code) == ([], "invalid_token")


def test_a_leaked_key_is_revoked_by_its_secret(client):
    key = new_key(client)
    assert call(client, "RevokeApiKey", user="mina", id=key.token).changed
    assert verdict(client, key) == "invalid_token"


def test_a_workspaces_history_tells_nothing_of_another(client):
    new_key(client)
    approve(client, workspaces=["acme", "globex"])
    call(client, "RevokeUser", user="mina")
    entries = call(client, "ListHistory", workspace="globex").entries
    assert [entry.action for entry in entries] == ["RevokeUser", "IssueAppToken", "ApproveApp"]
    assert not {"acme", "backup"} & set(re.findall(r"\w+", str(entries)))
    assert not call(client, "ListHistory", workspace="initech").entries


def test_what_has_expired_is_refused_and_approving_again_revives_no_token(on_any, client):
    key, token = new_key(client, expire_time=TOMORROW), approve(client, expire_time=TOMORROW)
    assert {verdict(client, key), verdict(client, token)} == {"allowed"}
    past = f"SET expire_time = '{datetime.now(UTC)}'"
    sql(on_any.database, f"UPDATE rolegate_api_key {past}", f"UPDATE rolegate_approval {past}")
    assert verdict(client, Caller("mina", app="helper")) == "app_not_approved"
    approve(client)
    assert {verdict(client, key), verdict(client, token)} == {"invalid_token"}
    with fails("INVALID_ARGUMENT", "future"):
        new_key(client, expire_time=TOMORROW - timedelta(days=2))


def test_credentials_are_for_members_and_tokens_for_approved_apps(client):
    with fails("FAILED_PRECONDITION", "not a member"):
        new_key(client, "vera", "globex")
    with fails("FAILED_PRECONDITION", "not a member"):
        approve(client, user="vera", workspaces=["acme", "globex"])
    with fails("INVALID_ARGUMENT", "1 to 100 workspaces"):
        approve(client, workspaces=[])
    approve(client)
    with fails("FAILED_PRECONDITION", "no live approval"):
        new_token(client, user="vera")
    assert verdict(client, Caller("vera", app="helper"), tool="whoAmI") == "app_not_approved"


def test_an_app_approved_without_scopes_has_exactly_its_users_reach(client):
    own = client.who_am_i(Caller("mina"), "acme")
    for app in (approve(client, workspaces=["acme", "globex"]), Caller("mina", app="helper")):
        seen = client.who_am_i(app, "acme")
        assert (seen.app, seen.default_workspace) == ("helper", "")
        seen.app = ""
        assert seen == own


def test_a_read_only_app_neither_lists_nor_sends_while_its_user_can(client):
    for app in (approve(client, scopes=READ_ONLY), Caller("mina", app="helper")):
        assert "sendEmail" not in tool_names(client, app)
        assert "listThreads" in tool_names(client, app)
        assert client.check(app, "acme", "sendEmail", SUPPORT).refusal.message == (
            "Refused (missing_scope): your role in this mailbox is Member, "
            'which includes "Send email", but this app does not'
        )
    assert verdict(client, "mina") == "allowed"


def test_a_narrower_approval_narrows_a_token_and_a_wider_one_never_widens_it(client):
    full = approve(client)
    narrow = approve(client, scopes=READ_ONLY)
    assert verdict(client, full) == "missing_scope"
    approve(client, workspaces=["acme", "globex"])
    assert verdict(client, narrow) == "missing_scope"
    assert verdict(client, narrow, "globex", "listTemplates") == "workspace_not_allowed"


def test_revoking_an_app_ends_all_its_tokens_and_no_others(client):
    ended = [approve(client), new_token(client)]
    kept = [approve(client, "other"), approve(client, user="olga"), new_key(client)]
    apps = call(client, "ListConnectedApps", user="mina").apps
    assert [(app.app, app.token_count) for app in apps] == [("helper", 2), ("other", 1)]
    call(client, "RevokeApp", user="mina", app="helper")
    assert verdict(client, Caller("mina", app="helper")) == "app_not_approved"
    approve(client)
    assert {verdict(client, token) for token in ended} == {"invalid_token"}
    assert {verdict(client, token) for token in kept} == {"allowed"}


def test_revoking_a_user_ends_their_credentials_and_leaves_their_role(client):
    ended, kept = [new_key(client), approve(client)], new_key(client, "olga")
    gone = call(client, "RevokeUser", user="mina")
    assert (gone.keys, gone.apps) == (1, 1)
    assert {verdict(client, token) for token in ended} == {"invalid_token"}
    assert {verdict(client, kept), verdict(client, "mina")} == {"allowed"}


def test_a_credential_learns_nothing_of_a_workspace_beyond_its_reach(client):
    def told(caller, workspace):
        me = client.who_am_i(caller, workspace)
        me.workspace = ""
        return me, client.list_tools(caller, workspace), client.check(caller, workspace, "whoAmI")

    for caller in (new_key(client), approve(client), Caller("mina", app="helper")):
        assert told(caller, "globex") == told(caller, "nowhere")
        assert verdict(client, caller, "globex", "whoAmI") == "workspace_not_allowed"
        assert "globex" not in f"{told(caller, 'acme')}{told(caller, 'nowhere')}"


def test_a_token_for_one_server_is_invalid_at_another(client):
    approve(client)
    token = new_token(client, resource="https://mail.example/mcp").token
    assert verdict(client, Caller(token=token, resource="https://mail.example/mcp")) == "allowed"
    for resource in ("https://other.example/mcp", ""):
        assert verdict(client, Caller(token=token, resource=resource)) == "invalid_token"


@pytest.mark.anyio
async def test_callers_who_share_a_lookup_each_get_their_own_credential(on_any, client):
    callers = {
        new_key(client): "mina",
        new_key(client, "vera"): "vera",
        approve(client, "ünï'code", "bill"): "bill",
        Caller("bill", app="ünï'code"): "bill",
        Caller(token="rga_unknown"): "",
    }
    async with on_any.async_client(stream=False) as unary:
        asked = list(callers) * 20
        answers = await asyncio.gather(*(unary.check(who, "acme", "whoAmI") for who in asked))
    assert [(a.user, a.allowed) for a in answers] == [(callers[w], callers[w] != "") for w in asked]


def test_a_token_expires_before_its_approval(on_any, client):
    approve(client)
    token = new_token(client, expire_time=TOMORROW)
    assert verdict(client, token) == "allowed"
    sql(on_any.database, f"UPDATE rolegate_app_token SET expire_time = '{datetime.now(UTC)}'")
    assert verdict(client, token) == "invalid_token"


@pytest.mark.parametrize("ending", ["key", "token", "approval"])
def test_an_expiry_counts_though_nothing_is_written_when_it_comes(
    ending, database, tmp_path, monkeypatch
):
    with Engine(copy_shipped(tmp_path / "policies"), database=database) as engine:
        later = TOMORROW + timedelta(days=1)
        ends = {"key": later, "token": later, "approval": later} | {ending: TOMORROW}
        approve(engine, expire_time=ends["approval"])
        callers = {
            "key": new_key(engine, expire_time=ends["key"]),
            "token": new_token(engine, expire_time=TOMORROW),
            "approval": Caller("mina", app="helper"),
        }
        sql(database, f"UPDATE rolegate_app_token SET expire_time = '{ends['token']}'")
        assert {verdict(engine, caller) for caller in callers.values()} == {"allowed"}

        monkeypatch.setattr(claims, "now", lambda: TOMORROW + timedelta(seconds=1))
        refused = {name for name, caller in callers.items() if verdict(engine, caller) != "allowed"}
        assert refused == ({"approval", "token"} if ending == "approval" else {ending})


def test_each_check_of_a_batch_has_its_own_credential(client):
    callers = [
        {"token": new_key(client).token},
        {"token": new_key(client, "vera").token},
        {"token": approve(client, scopes=READ_ONLY).token},
        {"token": approve(client, "other", "olga").token},
        {"user": "mina", "app": "other"},
        {"token": "rgk_unknown"},
    ]
    check = {"workspace": "acme", "tool": "sendEmail", "arguments": SUPPORT}
    results = call(client, "BatchCheckInvoke", checks=[check | {"caller": c} for c in callers])
    assert [(result.user, result.refusal.code) for result in results.results] == [
        ("mina", ""),
        ("vera", "missing_permission"),
        ("mina", "missing_scope"),
        ("olga", ""),
        ("mina", "app_not_approved"),
        ("", "invalid_token"),
    ]


@pytest.mark.parametrize(
    ("table", "make", "reason"),
    [("api_keys", new_key, "TOO_MANY_KEYS"), ("approvals", approve, "TOO_MANY_APPS")],
)
def test_a_users_limit_is_told_from_overload_by_its_reason(on_files, table, make, reason):
    client, table = on_files.client(), getattr(schema, table)
    make(client)
    with Database(on_files.database) as database, database.writing() as connection:
        row = connection.execute(table.select()).one()._asdict()
        connection.execute(table.delete())
        unique = [name for name in ("id", "token_hash", "app") if name in row]
        connection.execute(
            table.insert(), [row | dict.fromkeys(unique, str(n)) for n in range(1000)]
        )
    with pytest.raises(RolegateError) as raised:
        make(client)
    assert (raised.value.code.name, raised.value.reason) == ("RESOURCE_EXHAUSTED", reason)
