"""The RPCs that explain a policy, with ranges, {user}, protections, limits and approvals."""

from datetime import UTC, datetime

import pytest

from rolegate.v1.common_pb2 import ACCESS_UNSPECIFIED, ACCESS_WRITE
from tests.support import refunds
from tests.support.rpc import call, pages

pytestmark = pytest.mark.policy(refunds)


@pytest.fixture
def transport():
    return "embedded"


def test_explain_who_can_and_the_matrix(on_files):
    client = on_files.client()
    asked = {"workspace": "acme", "user": "kim", "tool": "refund", "arguments": {"amount": 120}}
    waits, approved = (call(client, "Explain", **asked, approved=it) for it in (False, True))
    assert (waits.refusal.code, waits.steps[-1].about) == ("approval_required", "approval")
    assert approved.allowed and not waits.remedies

    answer = call(client, "WhoCan", workspace="acme", tool="read")
    assert [one.pattern for one in answer.protected_patterns] == ["/srv/payroll/**"]
    answer = call(client, "WhoCan", workspace="acme", tool="approve", is_permission=True)
    assert [one.user for one in answer.holders] == ["olga"]

    matrix = call(client, "GetMatrix", workspace="acme")
    entries = {one.name: one for one in matrix.entries}
    assert (entries["mail"].limits, entries["refund"].approval.over[0].most) == (["2/hour"], "100")
    assert [(role.name, role.object_count) for role in matrix.roles] == [
        ("Clerk", 3),
        ("Manager", 4),
    ]


def test_reach_names_the_role_behind_each_grant_across_pages(on_files):
    paged = pages(on_files.client(), "GetReach", workspace="acme", user="olga", page_size=1)
    assert [(g.role, g.object, g.expanded, g.excepted) for page in paged for g in page.grants] == [
        ("Clerk", "0..500", "", []),
        ("Clerk", "/home/{user}/**", "/home/olga/**", []),
        ("Manager", "/srv/**", "", ["/srv/payroll/**"]),
        ("Clerk", "false", "", []),
    ]


def test_a_grant_to_a_role_shows_in_its_preview_and_not_in_the_past(on_sql):
    client, before = on_sql.client(), datetime.now(UTC)
    grant = {"workspace": "acme", "user": "role:Manager", "kind": "amount", "object": "0..900"}
    grant["access"] = ACCESS_WRITE
    [effect] = call(client, "PreviewChange", workspace="acme", grant_object=grant).role_effects
    [change] = effect.objects
    assert (effect.users, change.object, change.excepted) == (["olga"], "500..900", ["500"])
    assert (change.before, change.after) == (ACCESS_UNSPECIFIED, ACCESS_WRITE)

    call(client, "GrantObject", **grant)
    asked = {"workspace": "acme", "tool": "refund", "object": "700"}
    assert [one.user for one in call(client, "WhoCan", **asked).holders] == ["olga"]
    assert not call(client, "WhoCan", **asked, time=before).holders
    assert call(client, "WhoCan", **asked, time=datetime.now(UTC)).holders
