"""Lists and WhoAmI, where the workspace or one person's access is far larger than a page."""

import pytest

from rolegate.decision import grant_index, roster
from rolegate.store import concurrency
from tests.support import tenants
from tests.support.company import publish
from tests.support.policies import append
from tests.support.rpc import call, pages

pytestmark = pytest.mark.policy(tenants)

FILES = [f"/Files/{number:03}" for number in range(400)]


@pytest.fixture(scope="module")
def transport():
    return "embedded"


@pytest.fixture
def client(on_sql):
    grants = (f"p, adam, acme, file, {path}, read" for path in FILES)
    append(on_sql.policies / "objects.csv", "\n".join(grants))
    return publish(on_sql).client()


def objects(client, **fields):
    listed = pages(client, "ListObjects", workspace="acme", **fields)
    return [(one.user, one.object) for page in listed for one in page.objects]


def test_grants_are_paged_and_searched_across_the_slices_of_the_index(client, monkeypatch):
    monkeypatch.setattr(roster, "_SLICE", 7)
    own = [("adam", path) for path in FILES]
    assert objects(client, search="/files/", page_size=90) == own
    assert objects(client, search="files/39", user="adam", page_size=3) == own[390:]
    assert objects(client, search="files/39", user="mina") == []
    listed = pages(client, "ListAddresses", workspace="acme", page_size=2)
    users = [one.user for page in listed for one in page.addresses]
    assert users == ["adam", "adam", "mina", "olga", "tia"]


def test_a_change_indexes_only_the_grants_of_its_own_subject(client, monkeypatch):
    # A list that gives up waiting for a load reads the workspace for itself.
    monkeypatch.setattr(concurrency, "_PATIENCE", 20)
    assert objects(client, user="vera") == []
    seen, fold = [], grant_index.fold
    monkeypatch.setattr(grant_index, "fold", lambda pattern: seen.append(pattern) or fold(pattern))
    file = {"workspace": "acme", "user": "vera", "kind": "file", "object": "/new"}
    call(client, "GrantObject", **file, access="ACCESS_READ")
    assert objects(client, search="/new") == [("vera", "/new")]
    call(client, "RevokeObject", **file)
    assert objects(client, search="/new") == []
    assert set(seen) == {"/new"}


def test_who_am_i_has_every_grant_unless_they_are_omitted(client):
    asked = {"caller": {"user": "adam"}, "workspace": "acme"}
    whole = call(client, "WhoAmI", **asked)
    assert [one.object for one in whole.objects] == [*FILES, "/docs/**"]
    del whole.objects[:], whole.addresses[:]
    assert call(client, "WhoAmI", **asked, omit_grants=True) == whole


def test_an_admins_access_is_the_same_without_the_grants(client):
    for user in ("adam", "tia", "mina"):
        asked = {"workspace": "acme", "on_behalf_of": {"user": user}}
        whole = call(client, "GetAdminAccess", **asked, users=["olga", "group:admins"])
        del whole.objects[:], whole.groups[:]
        brief = call(
            client, "GetAdminAccess", **asked, users=["olga", "group:admins"], omit_grants=True
        )
        assert brief == whole
