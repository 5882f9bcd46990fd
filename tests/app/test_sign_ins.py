"""The groups that a sign-in has recorded."""

from datetime import UTC, datetime, timedelta

import pytest

from rolegate.client import Caller
from rolegate.model.people import InGroup, ManagedGroup
from tests.support import tenants
from tests.support.directory import write_facts
from tests.support.processes import eventually
from tests.support.rpc import call, fails, new_key, tool_names

pytestmark = pytest.mark.policy(tenants)

TOOLS = ["open", "send"]


def sign_in(client, *groups, **span):
    until = datetime.now(UTC) + timedelta(**span or {"days": 1})
    return client.record_sign_in("zoe", "acme", groups, until=until)


def key_and_app(client):
    call(client, "ApproveApp", user="zoe", app="chat", workspaces=["acme"])
    token = call(client, "IssueAppToken", user="zoe", app="chat").token
    return new_key(client, "zoe"), Caller(token=token)


def groups(client):
    found = call(client, "ListPeople", workspace="acme", users=["zoe"]).people
    return [group.name for one in found for group in one.groups]


def held(client):
    found = call(client, "ListCredentials", workspace="acme").credentials
    return [one.HasField("hold") for one in found]


def test_they_give_keys_and_apps_which_go_on_hold_when_a_sign_in_lacks_the_group(on_any):
    client = on_any.client()
    with fails("FAILED_PRECONDITION", "not a member"):
        new_key(client, "zoe")
    assert sign_in(client, "admins", "chess").changed
    callers = key_and_app(client)
    assert [tool_names(client, one) for one in callers] == [TOOLS] * 2
    assert sign_in(client, "admins", days=2).changed
    assert (groups(client), held(client)) == (["admins"], [False] * 2)

    sign_in(client, "chess")
    assert tool_names(client, "zoe") == []
    sign_in(client, "admins")
    assert [tool_names(client, one) for one in ("zoe", *callers)] == [TOOLS, [], []]
    assert call(client, "RestoreCredentials", workspace="acme", user="zoe").restored == 2
    assert [tool_names(client, one) for one in callers] == [TOOLS] * 2


@pytest.mark.parametrize("source", ["files", "sqlite", "postgresql"])
def test_they_end_on_time_and_the_keys_go_on_hold(services, source):
    client = services("embedded", source, tenants).client()
    sign_in(client, "admins")
    callers = key_and_app(client)
    end = sign_in(client, "admins", seconds=2).expire_time.ToDatetime(UTC)
    eventually(lambda: datetime.now(UTC) >= end)
    assert [tool_names(client, one) for one in ("zoe", *callers)] == [[]] * 3
    assert groups(client) == []
    sign_in(client, "admins")
    assert held(client) == [True] * 2


def test_a_repeat_writes_nothing_and_a_later_end_is_not_in_the_history(on_sql):
    client = on_sql.client()
    first = sign_in(client, "admins", hours=100)
    again = sign_in(client, "admins", hours=101)
    assert (again.changed, again.expire_time) == (False, first.expire_time)
    later, sooner = sign_in(client, "admins", hours=120), sign_in(client, "admins", hours=119)
    assert first.expire_time.seconds < sooner.expire_time.seconds < later.expire_time.seconds
    (entry,) = call(client, "ListHistory", workspace="acme", user="zoe").entries
    assert entry.added[0].startswith("zoe is in group:admins by their sign-in, until ")


def test_groups_of_scim_and_impossible_names_are_skipped(on_any):
    client = on_any.client()
    scim = [ManagedGroup("acme", "admins"), InGroup("acme", "zoe", "staff", "scim")]
    write_facts(on_any.database, scim)
    done = sign_in(client, "admins", "a*", "", "chess", "chess")
    assert done.skipped_groups == ["", "a*", "admins"]
    assert (groups(client), tool_names(client, "zoe")) == (["chess", "staff"], [])
    assert call(client, "RecordSignIn", workspace="acme", user="zoe").changed
    assert groups(client) == ["staff"]


def test_an_end_is_required_and_limited(on_files):
    client = on_files.client()
    sign_in(client, "admins")
    with fails("INVALID_ARGUMENT", "expire_time is required"):
        call(client, "RecordSignIn", workspace="acme", user="zoe", groups=["chess"])
    with fails("INVALID_ARGUMENT", "limit of 31 days"):
        sign_in(client, "chess", days=31, hours=1)
    with fails("INVALID_ARGUMENT", "in the future"):
        sign_in(client, "chess", seconds=-1)
    with fails("INVALID_ARGUMENT", "limit of 1,000"):
        sign_in(client, *map(str, range(1001)))
    with fails("NOT_FOUND", "acne"):
        client.record_sign_in("zoe", "acne", ["chess"], until=datetime.now(UTC) + timedelta(1))
    assert groups(client) == ["admins"]
