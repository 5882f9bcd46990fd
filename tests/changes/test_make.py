"""A kind of change that the product does not have gets all of the path by defining its edit."""

from dataclasses import dataclass, replace

import pytest

from rolegate.changes.base import Change, Edit, Retry, Submission
from rolegate.changes.make import make_change
from rolegate.changes.members import SetGrant
from rolegate.embedded import Engine
from rolegate.model.callers import Caller
from rolegate.model.decision import Refused
from rolegate.model.errors import Conflict, Malformed, Outage
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_transaction import RuleTransaction
from rolegate.store.sql.schema import catalogs
from tests.support import tenants
from tests.support.rpc import call, tool_names
from tests.support.services import apply


@dataclass(frozen=True)
class HandOver(Change):
    """Moves one user's roles to another."""

    task = "members"
    user: str
    heir: str
    role: str = ""

    def edit(self, stored):
        old = stored.holdings_of(self.user, self.workspace)
        return Edit.replacing(
            old, {replace(line, user=self.heir, role=self.role or line.role) for line in old}
        )


@pytest.fixture
def url(database, tmp_path):
    return apply(database, tenants.write(tmp_path / "policy"))


def make(url, change, user=None, **conditions):
    submission = Submission(change, user and Caller(user), **conditions)
    with Database(url) as database, database.writing(Lock.RULES) as connection:
        return make_change(RuleTransaction(connection, Author("HandOver", "admin")), submission)


def test_it_is_committed_once_with_its_history(url):
    change, retry = HandOver("acme", "vera", "zoe"), Retry("id", "digest")
    assert make(url, change, "adam", dry_run=True).changed
    first = make(url, change, "adam", retry=retry)
    assert first.changed
    assert make(url, change, "adam", retry=retry)[:2] == first[:2]
    assert not make(url, change, "adam").changed

    with Engine(database=url, rules="database") as engine:
        assert (tool_names(engine, "zoe"), tool_names(engine, "vera")) == (["open"], [])
        entry, earlier, *_ = call(engine, "ListHistory", workspace="acme").entries
    assert (entry.action, entry.actor, entry.on_behalf) == ("HandOver", "adam", True)
    assert entry.added == ["g, zoe, role:Viewer, acme"]
    assert entry.removed == ["g, vera, role:Viewer, acme"]
    assert earlier.action == "Apply"


def test_it_is_authorized_validated_and_conditional(url):
    for user, change, code in [
        ("globex-boss", HandOver("acme", "vera", "zoe"), "not_a_member"),
        ("mina", HandOver("acme", "vera", "zoe"), "missing_permission"),
        ("adam", HandOver("acme", "bill", "zoe"), "beyond_own_access"),
        ("olga", HandOver("acme", "olga", "zoe", "Admin"), "last_owner"),
    ]:
        with pytest.raises(Refused) as refused:
            make(url, change, user)
        assert refused.value.refusal.code == code
    with pytest.raises(Malformed, match='did you mean "role:Viewer"'):
        make(url, HandOver("acme", "vera", "zoe", "Veiwer"))
    revision = make(url, HandOver("acme", "nobody", "zoe")).revision
    assert make(url, HandOver("acme", "vera", "zoe"), if_revision=revision).changed
    with pytest.raises(Conflict):
        make(url, HandOver("acme", "zoe", "vera"), if_revision=revision)


def test_a_users_address_is_granted_and_revoked_while_the_catalog_is_invalid(url):
    with Database(url) as database, database.writing(Lock.RULES) as connection:
        connection.execute(catalogs.update().values(text="not TOML"))
    grant = SetGrant("acme", "vera", "address", "vera@elsewhere.example", "read")
    assert make(url, grant).changed
    assert make(url, replace(grant, access=None)).changed
    with pytest.raises(Outage):  # only the catalog says whether this is a group
        make(url, replace(grant, user="group:admins"))
    with pytest.raises(Outage):
        make(url, grant, "olga")
