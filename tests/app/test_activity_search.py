"""The names of keys and apps in ListDecisions and ListHistory, and searches by part of a name."""

import json
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest

from rolegate.client import Caller
from rolegate.embedded import Engine
from rolegate.store.credentials import names as stored_names
from rolegate.store.sql import event_json, history_search
from tests.support import tenants
from tests.support.rpc import call, fails, pages
from tests.support.services import apply

ADAM = {"workspace": "acme", "on_behalf_of": {"user": "adam"}}


@pytest.fixture
def engine(database, tmp_path):
    url = apply(database, tenants.write(tmp_path / "tenants"))
    with Engine(database=url, rules="database", decision_log="database", timeout=20) as engine:
        yield engine


def key(engine, user, name, workspace="acme"):
    made = call(engine, "CreateApiKey", user=user, workspace=workspace, name=name)
    return made.key.id, Caller(token=made.token)


def app(engine, user, name, workspace="acme"):
    call(engine, "ApproveApp", user=user, app="a1", name=name, workspaces=[workspace])
    return Caller(user, app="a1")


def calls(engine, **filters):
    """Returns the calls, oldest first, after checking that the summary counts as many."""
    request = ADAM | filters
    found = [one for page in pages(engine, "ListDecisions", **request) for one in page.decisions]
    period = {"since": datetime.now(UTC) - timedelta(hours=1), "interval_seconds": 7200}
    [counted] = call(engine, "SummarizeDecisions", **request, **period, interval_count=1).intervals
    assert counted.allowed + counted.refused == len(found)
    return found[::-1]


def names(engine, **filters):
    return [one.credential_name for one in calls(engine, **filters)]


def changes(engine, **filters):
    listed = pages(engine, "ListHistory", **ADAM, with_subjects=True, **filters)
    subjects = (
        (one.user, one.credential_name)
        for page in listed
        for entry in page.entries
        for one in (*entry.added_subjects, *entry.removed_subjects)
    )
    return [*subjects][::-1]


def test_a_name_outlasts_revocation_but_not_erasure(engine):
    key_id, nightly = key(engine, "mina", "Nächtlich")
    for caller in (nightly, app(engine, "mina", "Notes"), app(engine, "vera", "Other notes")):
        engine.check(caller, "acme", "pay")
    for _ in range(2):
        assert names(engine) == ["Nächtlich", "Notes", "Other notes"]
        assert names(engine, search="NÄCHT") == names(engine, search=key_id) == ["Nächtlich"]
        assert names(engine, search="other") == ["Other notes"]
        assert names(engine, app="a1", user="mina") == ["Notes"]
        call(engine, "RevokeUser", user="mina")
        call(engine, "RevokeApp", user="vera", app="a1")
    assert changes(engine, search="NÄCHT") == [("mina", "Nächtlich")] * 2

    engine.erase_person("mina")
    assert names(engine) == ["", "", "Other notes"]
    assert names(engine, search="nächt") == changes(engine, search="nächt") == []
    assert changes(engine, search="notes") == [("vera", "Other notes")] * 2


def test_no_name_comes_from_another_workspace_or_an_earlier_customer(engine):
    call(engine, "SetProfile", workspace="globex", user="mina", display_name="Secret agent")
    engine.check(app(engine, "mina", "Notes"), "acme", "pay")
    engine.check(app(engine, "mina", "Secret plans", "globex"), "acme", "pay")
    engine.check(key(engine, "mina", "Secret key", "globex")[1], "acme", "pay")
    assert names(engine) == names(engine, search="pay") == ["Notes", "", ""]
    assert names(engine, search="mina") == names(engine, search="notes") == ["Notes"]
    assert names(engine, search="secret") == changes(engine, search="secret") == []

    call(engine, "DeleteWorkspace", workspace="acme")
    call(engine, "CreateWorkspace", workspace="acme", owner="adam")
    call(engine, "RevokeApp", user="mina", app="a1")
    # Until the engine has read the new workspace, a non-member's call is filed under none.
    assert "acme" in [one.name for one in call(engine, "ListWorkspaces").workspaces]
    engine.check(Caller("mina", app="a1"), "acme", "pay")
    assert (names(engine), names(engine, search="notes")) == ([""], [])


def use_and_revoke(engine, user, name):
    key_id, caller = key(engine, user, name)
    engine.check(caller, "acme", "pay")
    call(engine, "RevokeApiKey", user=user, id=key_id)


def decoded(engine, method, **request):
    """Returns how many events of the history one request decodes."""
    with patch.object(event_json, "decode", side_effect=event_json.decode) as decode:
        call(engine, method, **ADAM, **request)
    return decode.call_count


def test_a_request_reads_a_limited_part_of_the_history_for_revoked_names(engine, monkeypatch):
    monkeypatch.setattr(stored_names, "_PAGE", 2)
    use_and_revoke(engine, "vera", "Véra's")
    for n in range(6):
        use_and_revoke(engine, "mina", f"job {n}")
    assert names(engine) == ["Véra's", *(f"job {n}" for n in range(6))]
    assert decoded(engine, "ListDecisions") == 7
    assert decoded(engine, "ListDecisions", page_size=1) == 2  # it reads one call past the page

    monkeypatch.setattr(stored_names, "_MOST_REVOKED", 3)
    assert names(engine, search="job") == ["job 3", "job 4", "job 5"]
    assert names(engine, search="job 0") == ["job 0"]
    assert names(engine, search="É") == ["Véra's"]
    assert decoded(engine, "ListDecisions", search="scopes") == 3  # a word of every key's JSON
    monkeypatch.setattr(stored_names, "_MOST_SEARCHED", 3)
    assert names(engine, search="job") == ["job 4", "job 5"]

    monkeypatch.setattr(stored_names, "_MOST_READ", 2)
    assert names(engine) == ["Véra's", "", "", "", "", "job 4", "job 5"]


def test_a_search_of_the_history_parses_only_the_entries_that_it_reaches(engine, monkeypatch):
    monkeypatch.setattr(history_search, "_MOST_SEARCHED", 1)
    monkeypatch.setattr(history_search, "_BATCH", 1)
    for user in ("first", "second", "third"):
        call(engine, "SetMember", workspace="acme", user=user, roles=["Viewer"])
    decoder = json.JSONDecoder
    with patch.object(decoder, "decode", autospec=True, side_effect=decoder.decode) as parse:
        assert call(engine, "ListHistory", **ADAM, search="nowhere").next_page_token
    parsed = str(parse.call_args_list)
    assert '"third"' in parsed and '"first"' not in parsed


def test_a_search_takes_text_literally_in_any_case_and_a_refusal_exactly(engine):
    call(engine, "SetProfile", workspace="acme", user="vera", display_name="Véra Ünal")
    tools = ["50%_[é]*?", "50 percent é", " pay", "\x1b" * 200]
    for user, tool in [("ΟΔΥΣΣΕΑΣ", "pay"), ("vera", "pay"), *(("olga", one) for one in tools)]:
        engine.check(Caller(user), "acme", tool)
    engine.report_outcome(Caller("olga"), "acme", "", "invalid_request", call_id="c")
    for text, found in {
        "οδυσσεας": ["ΟΔΥΣΣΕΑΣ"],
        "a unal": ["vera"],
        "PAY": ["ΟΔΥΣΣΕΑΣ", "vera", "olga"],
        "0%": ["olga"],
        "_[É]*?": ["olga"],
        "*É": [],
        ".É": [],
    }.items():
        assert [one.user for one in calls(engine, search=text)] == found, text
    for one in calls(engine):
        assert calls(engine, refusal={"code": one.code, "tool": one.tool}) == [one]
    for wrong in ({"search": "a"}, {"refusal": {}}, {"refusal": {"code": "allowed"}}):
        with fails("INVALID_ARGUMENT", next(iter(wrong))):
            call(engine, "ListDecisions", **wrong)


def test_a_search_of_the_history_goes_on_where_it_stopped(engine, monkeypatch):
    monkeypatch.setattr(history_search, "_MOST_SEARCHED", 1)
    monkeypatch.setattr(history_search, "_BATCH", 1)
    call(engine, "SetProfile", workspace="acme", user="adam", email="boss@acme.example")
    since = datetime.now(UTC)
    engine.on_behalf_of(key(engine, "olga", "Robot")[1], "acme").set_member("kim", ["Viewer"])
    assert changes(engine, search="BILLING") == [
        ("role:Billing", ""),
        ("bill", ""),
    ]  # from the apply
    for few in (1000, 1):  # people are looked up in another way if many of them match
        monkeypatch.setattr(history_search, "_FEW_PEOPLE", few)
        assert {user for user, _ in changes(engine, search="BOSS@")} == {"adam"}
    assert changes(engine, search="robot") == changes(engine, since=since)
    assert changes(engine, since=since) == [("olga", "Robot"), ("kim", "")]
