"""An app's calls may name no workspace only if the person approved it for just one."""

import pytest

from rolegate.client import Caller
from rolegate.v1.account_pb2 import NarrowAppRequest
from tests.support.oauth import App
from tests.support.rpc import call, verdict
from tests.support.services import sql

BOTH = ["acme", "globex"]


@pytest.fixture
def client(on_sql):
    return on_sql.client()


@pytest.fixture
def app(client):
    return App(client)


def default(client, caller):
    me = client.who_am_i(caller)
    assert me.workspace == me.default_workspace
    return me.workspace


def narrow(app, workspaces, **more):
    return call(app.client, "NarrowApp", user="mina", app=app.id, workspaces=workspaces, **more).app


def callers(app, tokens, code):
    issued = Caller(token=call(app.client, "IssueAppToken", user="mina", app=app.id).token)
    by_oauth = map(app.caller, (tokens, app.refresh(tokens), app.exchange(code)))
    return [*by_oauth, issued, Caller("mina", app=app.id)]


def test_app_for_one_workspace_keeps_it_when_it_is_narrowed(client, app):
    tokens, code = app.connect(), app.code()
    assert (
        narrow(app, ["acme"], scopes={"permissions": ["emails:read"]}).default_workspace == "acme"
    )
    assert {default(client, caller) for caller in callers(app, tokens, code)} == {"acme"}
    assert "default_workspace" not in NarrowAppRequest.DESCRIPTOR.fields_by_name


@pytest.mark.parametrize(
    "how", ["no loss", "RemoveMember", "DeleteWorkspace", "RevokeCredential", "NarrowApp", "a hold"]
)
def test_app_that_had_several_has_none(on_sql, client, app, how):
    tokens, code = app.connect(workspaces=BOTH), app.code(workspaces=BOTH)
    fields = {"RemoveMember": {"user": "mina"}, "RevokeCredential": {"user": "mina", "app": app.id}}
    if how == "NarrowApp":
        narrow(app, ["acme"])
    elif how == "a hold":
        sql(on_sql.url, "DELETE FROM casbin_rule WHERE v0 = 'mina' AND v2 = 'globex'")
    elif how != "no loss":
        call(client, how, workspace="globex", **fields.get(how, {}))
    for caller in callers(app, tokens, code):
        assert default(client, caller) == ""
        assert verdict(client, caller, "acme", "listTemplates") == "allowed"
    assert app.approval().default_workspace == ""


def test_approving_again_gives_no_earlier_token_a_workspace(client, app):
    for_one, for_both = app.connect(), app.connect(workspaces=BOTH)
    assert default(client, app.caller(for_one)) == ""
    newer = app.connect()
    found = [default(client, app.caller(t)) for t in (newer, for_both, app.refresh(for_both))]
    assert found == ["acme", "", ""]

    call(client, "RemoveMember", workspace="acme", user="mina")
    assert default(client, app.caller(app.connect(workspaces=["globex"]))) == "globex"
    assert verdict(client, app.caller(newer), "globex", "listTemplates") == "invalid_token"


def test_rows_that_an_older_replica_writes_have_none(on_sql, client, app):
    tokens = app.connect()
    sql(
        on_sql.url,
        "UPDATE rolegate_app_token SET sole_workspace = NULL, default_workspace = 'acme'",
    )
    assert default(client, app.caller(tokens)) == ""
    sql(on_sql.url, """UPDATE rolegate_approval SET workspaces = '["globex"]'""")
    assert default(client, Caller("mina", app=app.id)) == ""
