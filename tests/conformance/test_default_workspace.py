"""An app's calls that name no workspace run in its default, or nowhere."""

import pytest

from rolegate.client import Caller
from tests.support.oauth import App
from tests.support.rpc import call, fails, verdict
from tests.support.services import sql

BOTH = ["acme", "globex"]
LOST = ("acme", "workspace_not_allowed")


@pytest.fixture
def client(on_sql):
    return on_sql.client()


@pytest.fixture
def app(client):
    return App(client)


def default(client, caller):
    me = client.who_am_i(caller)
    assert me.workspace == me.default_workspace
    return me.workspace, me.refusal.code


def narrow(app, workspaces, **more):
    return call(app.client, "NarrowApp", user="mina", app=app.id, workspaces=workspaces, **more).app


def issued(app):
    return Caller(token=call(app.client, "IssueAppToken", user="mina", app=app.id).token)


def as_an_older_release_wrote_them(service):
    tables = ("approval", "oauth_grant", "app_token")
    sql(service.database, *(f"UPDATE rolegate_{t} SET default_workspace = NULL" for t in tables))


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("how", ["RemoveMember", "NarrowApp"])
def test_app_that_loses_its_default_is_not_moved(on_sql, client, app, how, older):
    tokens, code, token = app.connect(workspaces=BOTH), app.code(workspaces=BOTH), issued(app)
    if older:
        as_an_older_release_wrote_them(on_sql)
    if how == "NarrowApp":
        narrow(app, ["globex"])
    else:
        call(client, "RemoveMember", workspace="acme", user="mina")
        call(client, "SetMember", workspace="acme", user="mina", roles=["Member"])
    by_oauth = map(app.caller, (tokens, app.refresh(tokens), app.exchange(code)))
    for caller in (*by_oauth, token, issued(app), Caller("mina", app=app.id)):
        assert default(client, caller) == LOST
        assert verdict(client, caller, "globex", "listTemplates") == "allowed"
    listed = app.approval()
    assert (listed.default_workspace, listed.workspaces) == ("acme", ["globex"])


@pytest.mark.parametrize("older", [False, True])
def test_approving_again_moves_no_earlier_token(on_sql, client, app, older):
    tokens = app.connect(workspaces=BOTH)
    if older:
        as_an_older_release_wrote_them(on_sql)
    for workspaces, expected in ((BOTH[::-1], ("acme", "")), (["globex"], LOST), (BOTH, LOST)):
        newer = app.connect(workspaces=workspaces)
        assert default(client, app.caller(newer)) == (workspaces[0], "")
        assert default(client, app.caller(tokens)) == expected
        tokens = app.refresh(tokens)
        assert default(client, app.caller(tokens)) == expected


def test_older_token_keeps_the_default_that_it_had_then(on_sql, client, app):
    narrow_one, wide_one = app.connect(), app.connect(workspaces=BOTH)
    app.connect(workspaces=BOTH[::-1])
    as_an_older_release_wrote_them(on_sql)
    for _ in ("as stored", "once rewritten"):
        found = [default(client, app.caller(tokens)) for tokens in (narrow_one, wide_one)]
        assert found == [("acme", ""), ("globex", "")]
        narrow(app, BOTH, scopes={"permissions": ["emails:read"]})


def test_approval_that_an_older_replica_rewrites_has_the_default_that_it_lists(on_sql, client, app):
    earlier = app.connect(workspaces=BOTH)
    later = issued(app)
    sql(
        on_sql.database,
        """UPDATE rolegate_approval SET workspaces = '["globex", "acme"]'""",
        "UPDATE rolegate_app_token SET default_workspace = NULL WHERE grant_id IS NULL",
    )
    for _ in ("as stored", "once rewritten"):
        assert app.approval().default_workspace == "globex"
        for caller in (later, issued(app), Caller("mina", app=app.id)):
            assert default(client, caller) == ("globex", "")
        assert default(client, app.caller(earlier)) == ("acme", "")
        narrow(app, BOTH, scopes={"permissions": ["emails:read"]})


def test_older_replicas_refresh_keeps_the_default_of_its_grant(on_sql, client, app):
    tokens = app.connect(workspaces=BOTH)
    app.connect(workspaces=BOTH[::-1])
    sql(on_sql.database, "UPDATE rolegate_app_token SET default_workspace = NULL")
    for _ in ("as stored", "once rewritten"):
        assert default(client, app.caller(tokens)) == ("acme", "")
        narrow(app, BOTH, scopes={"permissions": ["emails:read"]})


def test_default_moves_when_the_person_says_so(client, app):
    acme_only, tokens = app.connect(), app.connect(workspaces=BOTH)
    with fails("FAILED_PRECONDITION", "new default"):
        narrow(app, ["acme"], default_workspace="globex")
    moved = narrow(app, BOTH, default_workspace="globex")
    assert (moved.default_workspace, moved.workspaces) == ("globex", BOTH[::-1])
    for caller in (app.caller(tokens), app.caller(app.refresh(tokens)), issued(app)):
        assert default(client, caller) == ("globex", "")
    assert default(client, app.caller(acme_only)) == ("acme", "")
    entry = call(client, "ListHistory", workspace="globex").entries[1]
    assert f"the default workspace of app {app.id}" in entry.added
