"""OAuthService and NarrowApp, with each database."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from datetime import timedelta

import pytest
import sqlalchemy as sa

from rolegate.client import Caller, InvalidRequest
from rolegate.store.oauth import signed_ids
from rolegate.store.shipped import SHIPPED
from rolegate.store.sql import schema
from rolegate.store.sql.database import Database
from rolegate.v1 import oauth_pb2
from tests.support.oauth import CALLBACK, App
from tests.support.processes import Server
from tests.support.rpc import call, fails, verdict
from tests.support.transports import Embedded

READ, SEND = "emails:read", "emails:send"
THREAD = {"tool": "getThread", "arguments": {}}


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def service(request, transport, tmp_path_factory):
    """Shared, since each test has clients of its own."""
    home = tmp_path_factory.mktemp("oauth")
    if request.param == "sqlite":
        url = f"sqlite:///{home}/rolegate.db"
    else:
        url = request.getfixturevalue("postgres").new_database()
    if transport == "embedded":
        service = Embedded(SHIPPED, url)
    else:
        service = Server(home, "--database", url, ROLEGATE_ACCOUNT_TOKEN="account")
    with service, Database(url) as service.database:
        yield service


@pytest.fixture(scope="module")
def client(service):
    return service.client("account")


@pytest.fixture
def app(client):
    return App(client)


def sql(service, statement, *rows):
    with service.database.writing() as connection:
        result = connection.execute(statement, *rows)
        return result.all() if result.returns_rows else None


def age(service, column, by):
    """Moves every row's time into the past, as if that long had gone by."""
    (key,) = column.table.primary_key
    for row, time in sql(service, sa.select(key, column).where(column.is_not(None))):
        sql(service, column.table.update().where(key == row).values({column: time - by}))


def test_consent_gives_tokens_that_reach_what_was_chosen(app, client):
    tokens = app.connect(scopes=[READ])
    assert list(tokens.scopes.permissions) == [READ]
    assert 3000 < tokens.lifetime.seconds <= 3600
    assert verdict(client, app.caller(tokens), **THREAD) == "allowed"
    assert verdict(client, app.caller(tokens)) == "missing_scope"
    assert verdict(client, app.caller(tokens), "globex") == "workspace_not_allowed"
    for elsewhere in ("https://other.example/mcp", ""):
        assert verdict(client, Caller(token=tokens.access_token, resource=elsewhere)) == (
            "invalid_token"
        )
    listed = app.approval()
    assert (listed.name, listed.redirect_uri) == ("Assistant", CALLBACK)
    assert (listed.token_count, listed.refresh_token_count) == (1, 1)


def test_empty_requests_are_refused(client):
    for method in oauth_pb2.DESCRIPTOR.services_by_name["OAuthService"].methods:
        with fails("NOT_FOUND" if method.name[:4] in ("GetA", "Deny") else "INVALID_ARGUMENT"):
            call(client, method.name)


def test_forgotten_access_is_not_the_whole_role(app, client):
    consent = {"id": app.ask(), "user": "mina", "workspaces": ["acme"]}
    for access in ({}, {"whole_role": False}):
        with fails("INVALID_ARGUMENT", "whole_role"):
            call(client, "ApproveAuthorization", **consent, **access)
    tokens = app.connect(id=consent["id"], scopes=[])
    assert verdict(client, app.caller(tokens), **THREAD) == "missing_scope"


def test_consent_is_cut_down_to_the_permissions_asked_for(app):
    tokens = app.connect(id=app.ask(scope=f"openid {READ}"))
    assert list(tokens.scopes.permissions) == [READ]
    assert not app.connect(id=app.ask(scope="openid offline_access")).HasField("scopes")


def test_only_a_member_can_consent_and_only_once(app, client):
    asked = app.ask(state="s")
    assert call(client, "GetAuthorization", id=asked).authorization.state == "s"
    with fails("FAILED_PRECONDITION", "not a member"):
        app.code(asked, user="vera", workspaces=["acme", "globex"])
    assert app.approval("vera") is None
    app.code(asked)
    with fails("NOT_FOUND"):
        app.code(asked)


def test_denial_leaves_nothing_and_is_final(app, client):
    asked = app.ask()
    call(client, "DenyAuthorization", id=asked)
    with fails("NOT_FOUND"):
        app.code(asked)
    assert app.approval() is None


def test_code_is_bound_to_client_verifier_redirect_and_resource(app, client):
    code = app.code()
    for status, change in [
        ("NOT_FOUND", {"code_verifier": "w" * 43}),
        ("INVALID_ARGUMENT", {"code_verifier": ""}),
        ("NOT_FOUND", {"redirect_uri": CALLBACK + "2"}),
        ("NOT_FOUND", {"redirect_uri": ""}),
        ("NOT_FOUND", {"resource": "https://other.example/mcp"}),
        ("INVALID_ARGUMENT", {"resource": ""}),
        ("NOT_FOUND", {"client": App(client).credentials}),
        ("FAILED_PRECONDITION", {"client": {"id": app.id}}),
        ("FAILED_PRECONDITION", {"client": {"id": app.id, "secret": "wrong"}}),
    ]:
        with fails(status):
            app.exchange(code, **change)
    assert verdict(client, app.caller(app.exchange(code))) == "allowed"


def test_code_used_twice_ends_its_tokens_and_no_others(app, client):
    other, code = app.connect(), app.code()
    tokens = app.refresh(app.exchange(code))
    with fails("NOT_FOUND", "spent already"):
        app.exchange(code)
    assert verdict(client, app.caller(tokens)) == "invalid_token"
    with fails("NOT_FOUND"):
        app.refresh(tokens)
    assert verdict(client, app.caller(other)) == "allowed"


def test_refresh_token_from_before_the_last_ends_the_grant(app, client):
    first = app.connect()
    second = app.refresh(first)
    third = app.refresh(second)
    verdicts = [verdict(client, app.caller(tokens)) for tokens in (first, second, third)]
    assert verdicts == ["invalid_token", "allowed", "allowed"]
    with fails("NOT_FOUND", "spent already"):
        app.refresh(first)
    assert verdict(client, app.caller(third)) == "invalid_token"
    with fails("NOT_FOUND"):
        app.refresh(third)


def test_previous_refresh_token_is_accepted_for_two_minutes(app, client, service):
    first = app.connect()
    given = [app.refresh(first) for _ in range(3)]
    age(service, schema.grants.c.use_time, timedelta(seconds=90))
    given.append(app.refresh(first, scope=READ))
    assert len({tokens.refresh_token for tokens in given}) == 1
    verdicts = [verdict(client, app.caller(tokens)) for tokens in (first, *given)]
    assert verdicts == ["allowed"] * 4 + ["missing_scope"]
    age(service, schema.grants.c.use_time, timedelta(seconds=30))
    with fails("NOT_FOUND", "spent already"):
        app.refresh(first)
    assert {verdict(client, app.caller(tokens)) for tokens in given} == {"invalid_token"}


def test_tokens_of_a_repeated_refresh_outlive_the_grace_and_the_next_refresh(app, client, service):
    first = app.connect()
    given = [app.refresh(first) for _ in range(3)]
    age(service, schema.grants.c.use_time, timedelta(minutes=30))
    given.append(app.refresh(given[0]))
    assert {verdict(client, app.caller(tokens)) for tokens in given} == {"allowed"}


def test_repeated_refresh_gives_back_nothing_that_was_taken_away(app, client):
    first = app.connect(workspaces=["acme", "globex"])
    app.refresh(first)
    keep = {"workspaces": ["acme"], "scopes": {"permissions": [READ]}}
    call(client, "NarrowApp", user="mina", app=app.id, **keep)
    app.connect(workspaces=["acme", "globex"])
    again = app.caller(app.refresh(first))
    assert verdict(client, again) == "missing_scope"
    assert verdict(client, again, "globex") == "workspace_not_allowed"
    call(client, "RevokeApp", user="mina", app=app.id)
    app.connect()
    with fails("NOT_FOUND"):
        app.refresh(first)


def test_repeated_consent_gives_a_new_code_and_undoes_nothing(app, client, service):
    consent = {"id": app.ask(), "repeat_key": "browser"}
    tokens = app.connect(**consent)
    keep = {"workspaces": ["acme"], "scopes": {"permissions": [READ]}}
    call(client, "NarrowApp", user="mina", app=app.id, **keep)
    for again in (app.connect(**consent), tokens):
        assert verdict(client, app.caller(again)) == "missing_scope"
    for change in ({"repeat_key": ""}, {"repeat_key": "other"}, {"user": "olga"}, {"scopes": []}):
        with fails("NOT_FOUND"):
            app.code(**consent | change)
    call(client, "RevokeApp", user="mina", app=app.id)
    with fails("NOT_FOUND"):
        app.code(**consent)

    app.code(**(consent := consent | {"id": app.ask()}))
    age(service, schema.authorizations.c.expire_time, timedelta(minutes=2))
    with fails("NOT_FOUND"):
        app.code(**consent)


def test_refresh_token_is_bound_and_is_no_access_token(app, client):
    tokens = app.connect(scopes=[READ, "rules:read"])
    assert verdict(client, Caller(token=tokens.refresh_token)) == "invalid_token"
    for change in (
        {"client": App(client).credentials},
        {"resource": "https://other.example/mcp"},
        {"refresh_token": tokens.access_token},
        {"refresh_token": ""},
    ):
        with fails("NOT_FOUND"):
            app.refresh(tokens, **change)
    narrow = app.refresh(tokens, scope=f"{READ} {SEND}")
    assert list(narrow.scopes.permissions) == [READ]
    assert list(app.refresh(narrow).scopes.permissions) == [READ, "rules:read"]


def test_client_that_does_not_refresh_gets_no_refresh_token(client):
    app = App(client, refreshes=False, auth_method=oauth_pb2.CLIENT_AUTH_METHOD_NONE)
    assert (app.secret, app.connect().refresh_token) == ("", "")
    assert app.approval().refresh_token_count == 0


@pytest.mark.parametrize("kind", ["access_token", "refresh_token"])
def test_revoking_either_token_ends_both(app, client, kind):
    tokens = app.connect()
    token = getattr(tokens, kind)
    assert not call(client, "RevokeToken", client=App(client).credentials, token=token).changed
    outcomes = [call(client, "RevokeToken", client=app.credentials, token=token) for _ in "12"]
    assert [outcome.changed for outcome in outcomes] == [True, False]
    assert verdict(client, app.caller(tokens)) == "invalid_token"
    with fails("NOT_FOUND"):
        app.refresh(tokens)
    assert app.approval().token_count == 0


@pytest.mark.parametrize("method", ["RevokeApp", "RevokeUser"])
def test_approving_again_revives_no_code_or_token(app, client, method):
    tokens, code = app.connect(), app.code()
    call(client, method, user="mina", **{"app": app.id} if method == "RevokeApp" else {})
    assert verdict(client, app.caller(app.connect())) == "allowed"
    assert verdict(client, app.caller(tokens)) == "invalid_token"
    with fails("NOT_FOUND"):
        app.refresh(tokens)
    with fails("NOT_FOUND"):
        app.exchange(code)


def test_what_is_narrowed_away_never_comes_back_to_an_old_grant(app, client):
    both = {"workspaces": ["acme", "globex"]}
    tokens, code = app.connect(**both), app.code(**both)
    keep = {"workspaces": ["acme"], "scopes": {"permissions": [READ]}}
    call(client, "NarrowApp", user="mina", app=app.id, **keep)
    assert verdict(client, app.caller(tokens)) == "missing_scope"
    assert verdict(client, app.caller(app.connect(**both))) == "allowed"
    for old in (tokens, app.refresh(tokens), app.exchange(code)):
        assert verdict(client, app.caller(old)) == "missing_scope"
        assert verdict(client, app.caller(old), "globex") == "workspace_not_allowed"


def test_narrowing_can_neither_widen_nor_revive(app, client):
    app.connect(scopes=[READ])
    before, whose = app.approval(), {"user": "mina", "app": app.id}
    for wider in ({}, {"scopes": {"permissions": [READ, SEND]}}):
        left = call(client, "NarrowApp", **whose, workspaces=["globex", "acme"], **wider)
        assert left.app == before
    with fails("FAILED_PRECONDITION", "none of those"):
        call(client, "NarrowApp", **whose, workspaces=["globex"])
    call(client, "RevokeApp", **whose)
    with fails("FAILED_PRECONDITION", "no live approval"):
        call(client, "NarrowApp", **whose, workspaces=["acme"])


def test_consenting_again_keeps_the_address_allowlist(app, client):
    app.connect()
    only = {"workspaces": ["acme"], "address_allowlist": {"addresses": ["sales@acme.example"]}}
    call(client, "NarrowApp", user="mina", app=app.id, **only)
    assert verdict(client, app.caller(app.connect())) == "address_not_granted"


def test_requests_codes_and_tokens_lapse(app, client, service):
    tokens, code, asked = app.connect(), app.code(), app.ask()
    age(service, schema.authorizations.c.expire_time, timedelta(minutes=30))
    with fails("NOT_FOUND"):
        app.code(asked)
    age(service, schema.grants.c.use_by, timedelta(minutes=5))
    with fails("NOT_FOUND"):
        app.exchange(code)
    age(service, schema.app_tokens.c.expire_time, timedelta(hours=1))
    assert verdict(client, app.caller(tokens)) == "invalid_token"
    tokens = app.refresh(tokens)
    age(service, schema.grants.c.use_by, timedelta(days=30))
    with fails("NOT_FOUND"):
        app.refresh(tokens)


def test_no_secret_is_stored_or_logged(app, service):
    asked, code = app.ask(), app.code()
    tokens = app.exchange(code)
    kept = service.log() + str([sql(service, t.select()) for t in schema.metadata.tables.values()])
    assert app.id in kept
    for secret in (app.secret, asked, code, tokens.access_token, *tokens.refresh_token.split(".")):
        assert secret not in kept


def test_flood_of_registrations_drops_only_the_oldest_strangers(client, service):
    approved, stranger, clients = App(client), App(client), schema.clients
    tokens = approved.connect()
    (row,) = sql(service, clients.select().where(clients.c.id == stranger.id))
    flood = [row._asdict() | {"id": f"flood-{n}", "time": schema.now()} for n in range(10_000)]
    sql(service, clients.insert(), flood)
    earlier = schema.now() - timedelta(minutes=100)
    sql(service, clients.update().values(time=earlier))
    oldest = clients.update().values(time=earlier - timedelta(minutes=1))
    sql(service, oldest.where(clients.c.id == stranger.id))
    newest = App(client)
    assert sql(service, sa.select(sa.func.count()).where(clients.c.standing == "new")) == [
        (10_000,)
    ]
    with fails("NOT_FOUND"):
        stranger.ask()
    assert verdict(client, approved.caller(approved.refresh(tokens))) == "allowed"
    assert verdict(client, newest.caller(newest.connect())) == "allowed"
    sql(service, clients.delete().where(clients.c.id.like("flood-%")))


def test_registrations_past_the_queue_do_not_wait_for_the_database(client, service):
    with service.database.writing() as connection:
        signed_ids.make_key(connection)
    with ThreadPoolExecutor(65) as pool, service.database.writing():
        waiting = [pool.submit(App, client) for _ in range(65)]
        unstored = next(as_completed(waiting)).result()
    assert len({registration.result().id for registration in waiting}) == 65
    assert verdict(client, unstored.caller(unstored.connect())) == "allowed"


def test_registration_is_bounded_and_redirects_are_safe(client):
    for fields in (
        {"name": "n" * 101},
        {"name": "two\nlines"},
        {"document_url": "https://publisher.example/client.json"},
        {"document_url": "client_1", "auth_method": oauth_pb2.CLIENT_AUTH_METHOD_NONE},
        {"auth_method": 0},
        {"redirect_uris": [f"{CALLBACK}/{n}" for n in range(11)]},
        *(
            {"redirect_uris": [uri]}
            for uri in (
                CALLBACK + "x" * 2000,
                CALLBACK + "#part",
                "/callback",
                "http://assistant.example/callback",
                "http://127.0.0.1.assistant.example/",
                "https://mail.example@assistant.example/",
                "https://mail.example\\.assistant.example/",
                "https://аssistant.example/",
                "https:assistant.example",
                "https://assistant.example:99999/",
                "JavaScript:alert(1)",
                "data:text/html,hello",
            )
        ),
    ):
        with pytest.raises(InvalidRequest) as raised:
            App(client, **fields)
        assert raised.value.reason == ("INVALID_REDIRECT_URI" if "redirect_uris" in fields else "")


def test_redirect_must_be_registered_but_for_a_loopback_port(client):
    app = App(client, redirect_uris=[CALLBACK, "http://127.0.0.1:1/cb", "com.example.app:/cb"])
    for uri in ("http://127.0.0.1:2/cb", "http://127.0.0.1/cb", "com.example.app:/cb"):
        assert app.ask(redirect_uri=uri)
    for uri in (
        CALLBACK + "/",
        CALLBACK + "?x=1",
        "https://assistant.example:444/callback",
        "http://127.0.0.1:1/other",
        "http://localhost:1/cb",
    ):
        with fails("INVALID_ARGUMENT", "not one that this client registered"):
            app.ask(redirect_uri=uri)


def test_a_consent_for_one_resource_keeps_the_others_and_gains_nothing_from_them(app, client):
    def connect(path, **consent):
        app.resource = f"https://mail.example/{path}"
        tokens = app.connect(keep_other_resources=True, **consent)
        return tokens, app.caller(tokens)

    _, whole = connect("acme")
    tokens, reader = connect("other", workspaces=["globex"], scopes=[READ])
    assert set(app.approval().workspaces) == {"acme", "globex"}
    assert verdict(client, whole) == "allowed"
    assert verdict(client, reader, **THREAD) == "workspace_not_allowed"
    assert verdict(client, whole, "globex", **THREAD) == "workspace_not_allowed"

    _, less = connect("acme", scopes=[READ])
    assert [verdict(client, each) for each in (whole, less)] == ["invalid_token", "missing_scope"]
    assert app.approval().scopes.permissions == [READ]

    for resource, or_below in (("https://mail.example", False), ("https://mail.example/o", True)):
        with fails("NOT_FOUND", "another resource"):
            app.refresh(tokens, resource=resource, or_below=or_below)
    renewed = app.refresh(tokens, resource="https://mail.example", or_below=True).access_token
    assert (
        verdict(client, Caller(token=renewed, resource=reader.resource), "globex", **THREAD)
        == "allowed"
    )
