"""A rejected caller says whose key or token it had, for the decision log and for nothing else."""

import pytest

from rolegate.app.checks import Checks
from rolegate.client import Caller
from rolegate.embedded import Engine
from rolegate.model import limits
from rolegate.store.credentials import tables
from rolegate.store.shipped import SHIPPED
from tests.support.oauth import App
from tests.support.rpc import call, new_key
from tests.support.services import apply, sql

PAST = "'2020-01-01 00:00:00.000000'"


@pytest.fixture
def engine(database):
    with Engine(database=apply(database, SHIPPED), rules="database") as engine:
        yield engine


@pytest.fixture
def dead(engine, monkeypatch):
    """What is decided about a caller, whose own answer must be that for an unknown token."""
    seen, decide = [], Checks._decide
    monkeypatch.setattr(Checks, "_decide", lambda *a: seen.extend(done := decide(*a)) or done)

    def ask(caller):
        answer = engine.check(caller, "acme", "whoAmI")
        assert (answer.refusal.code, answer.user) == ("invalid_token", "")
        assert not engine.who_am_i(caller).user
        found = seen[-1].request.caller.dead
        return found and (found.user, found.kind, found.id, found.workspaces)

    return ask


def test_keys_and_tokens_are_known_however_they_ended(engine, dead, database):
    made = [call(engine, "CreateApiKey", user="mina", workspace="acme", name="k") for _ in range(4)]
    call(engine, "RevokeApiKey", user="mina", id=made[0].key.id)
    call(engine, "RotateApiKey", user="mina", id=made[1].key.id)
    sql(database, f"UPDATE rolegate_api_key SET expire_time = {PAST} WHERE id = '{made[2].key.id}'")
    app = App(engine)
    given_up, left = app.connect(), app.connect()
    call(engine, "RevokeToken", client=app.credentials, token=given_up.refresh_token)
    sql(database, "DELETE FROM casbin_rule WHERE v0 = 'mina' AND v2 = 'acme'")
    for _ in ("on hold", "removed"):
        for one in made:
            assert dead(Caller(token=one.token)) == ("mina", "key", one.key.id, ("acme",))
        call(engine, "RemoveMember", workspace="acme", user="mina")
    for tokens in (given_up, left):
        assert dead(app.caller(tokens)) == ("mina", "app", app.id, ("acme",))
    assert dead(Caller(token="rgk_" + "x" * 43)) is None

    call(engine, "DeleteWorkspace", workspace="acme")
    assert dead(Caller(token=made[0].token)) is dead(app.caller(left)) is None


def test_they_are_forgotten_by_age_and_by_number(engine, dead, monkeypatch):
    monkeypatch.setattr(limits, "CREDENTIALS", 2)
    keys = []
    for user in ("vera", "mina", "mina", "mina"):
        keys.append(new_key(engine, user))
        call(engine, "RevokeUser", user=user)
    monkeypatch.setattr(tables, "REMEMBERED_FOR", -tables.REMEMBERED_FOR)
    keys.append(new_key(engine, "olga"))
    call(engine, "RevokeUser", user="olga")
    assert [bool(dead(key)) for key in keys] == [True, False, True, True, False]
