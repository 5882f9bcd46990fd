"""Listing who holds a role, and who goes by a name."""

from datetime import UTC, datetime

import pytest

from tests.support import tenants
from tests.support.policies import append
from tests.support.rpc import call, fails, pages
from tests.support.tenants import refused

pytestmark = pytest.mark.policy(tenants)

FAR = datetime(2900, 1, 1, tzinfo=UTC)
MORE = """\
g2, old, role:Admin, acme, 2001-01-01
g, old, role:Viewer, acme
g, kim, group:admins, acme
g2, lee, group:admins, acme, 2001-01-01
g2, group:temps, role:Admin, acme, 2900-01-01
g2, group:gone, role:Admin, acme, 2001-01-01
g, sam, group:temps, acme
g, sam, group:gone, acme
"""


def listed(client, method, field, **fields):
    found = pages(client, method, workspace="acme", page_size=2, **fields)
    return [one for page in found for one in getattr(page, field)]


def test_a_role_is_listed_with_those_who_hold_it_at_present(on_files):
    append(on_files.policies / "roles.csv", MORE)
    client = on_files.client()
    client.set_profile("vera", "acme", display_name="Kim Vera")
    client.set_profile("tia", "acme", display_name="Tia Kim")

    def holders(role, **fields):
        return [one.user for one in listed(client, "ListMembers", "members", role=role, **fields)]

    assert holders("Admin") == ["adam", "kim", "sam", "tia"]
    assert holders("Admin", search="KIM") == ["kim", "tia"]
    assert (holders("Member"), holders("Nobody"), holders("Admin", user="old")) == (
        ["mina"],
        [],
        [],
    )
    groups = listed(client, "ListGroups", "groups", role="Admin", omit_members=True)
    assert [one.name for one in groups] == ["admins", "temps"]
    [sam] = call(client, "ListMembers", workspace="acme", user="sam").members
    ends = [(g.name, t.expire_time.ToDatetime(UTC)) for g in sam.groups for t in g.timed_roles]
    assert ends == [("temps", FAR)]


def test_people_are_found_by_a_whole_id_name_or_email_in_any_letter_case(on_any):
    client = on_any.client()
    client.set_profile("u-1", "acme", display_name="Véra", email="v@acme.example")
    client.set_profile("u-2", "acme", display_name="Vera Lind")
    client.set_profile("u-3", "globex", display_name="Vera")

    def named(*texts, **fields):
        return [one.user for one in listed(client, "ListPeople", "people", named=texts, **fields)]

    assert named("VERA", "Mina", "olga") == ["mina", "olga", "u-1", "vera"]
    assert (named("V@acme.example"), named("ver", "globex-boss"), named("")) == (["u-1"], [], [])
    with refused("missing_permission"):
        named("nobody", on_behalf_of={"user": "vera"})
    with fails("INVALID_ARGUMENT", "over the limit"):
        named("a" + "\u0301" * 255)
    with fails("INVALID_ARGUMENT", "not both"):
        named("vera", users=["vera"])
