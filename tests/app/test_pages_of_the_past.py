"""What WhoCan reads for an answer about the past, and when it may reuse that."""

from datetime import UTC, datetime

import pytest

from rolegate.analysis.past import Period
from rolegate.analysis.who_can import Question
from rolegate.analysis.who_could import PastSearch
from rolegate.model.people import InGroup
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.erasure import steps
from rolegate.store.sql import as_of, directory, revisions, rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.direct import DIRECTORY_QUERIES, state_in
from tests.support import tenants
from tests.support.directory import write_facts
from tests.support.rpc import call, pages
from tests.support.services import apply
from tests.support.transports import Embedded


@pytest.fixture
def service(database, tmp_path):
    folder = tenants.write(tmp_path / "policy")
    with Embedded(folder, apply(database, folder), "database") as service:
        yield service


def test_later_pages_reuse_what_the_first_read_until_the_history_grows(service, monkeypatch):
    client, read, pasts = service.client(), as_of.read_past, []
    monkeypatch.setattr(steps, "LATE_ROWS", 0)
    monkeypatch.setattr(
        as_of, "read_past", lambda *a, **k: pasts.append(read(*a, **k)) or pasts[-1]
    )
    asked = {"workspace": "acme", "tool": "open", "time": datetime.now(UTC), "page_size": 2}
    call(client, "SetMember", workspace="acme", user="vera", roles=["Billing"])

    first, *later = pages(client, "WhoCan", **asked)
    assert [one.user for page in later for one in page.holders] == ["mina", "olga", "tia", "vera"]
    [past] = pasts
    assert past.rules.keys() == {ROLE_LINES, "vera"}  # the others' lines were loaded already

    asked["page_token"] = first.next_page_token
    with tenants.refused("missing_permission"):
        call(client, "WhoCan", **asked, on_behalf_of={"user": "mina"})
    call(client, "SetMember", workspace="globex", user="gus", roles=["Viewer"])
    assert (call(client, "WhoCan", **asked), len(pasts)) == (later[0], 1)
    while not call(client, "ErasePerson", user="mina").finished:
        pass
    assert "mina" not in str(call(client, "WhoCan", **asked))


def test_a_loaded_policy_is_not_trusted_for_what_has_changed_since(service):
    client = service.client()
    write_facts(service.database, [yan := InGroup("acme", "yan", "admins", "scim")])
    with Database(service.database) as database:
        with database.reading() as connection:
            wanted, revision = Selection({"acme": None}), str(revisions.newest(connection))
            rules = rule_tables.compile_for(connection, wanted, revision)
            policy = directory.added_to(connection, rules, wanted).only("acme")
            loaded = as_of.Loaded(policy, False, state_in(connection, DIRECTORY_QUERIES))
        call(client, "RemoveMember", workspace="acme", user="mina")
        call(client, "SetMember", workspace="acme", user="vera", roles=["Member"])
        write_facts(service.database, [InGroup("acme", "zoe", "admins", "scim")], [yan])
        with database.reading() as connection:
            past = as_of.read_past(connection, "acme", Period(datetime.now(UTC)), loaded)
    assert past.present is policy
    found = [str(one.subject) for one in PastSearch(past, Question("send")).answer().holders]
    assert found == ["group:admins", "adam", "olga", "tia", "vera", "zoe"]
