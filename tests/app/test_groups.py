"""Groups and expiry, through every transport and source of rules."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from rolegate.client import Caller, InvalidRequest
from tests.support import company
from tests.support.policies import append, edit
from tests.support.rpc import call, new_key, tool_names, verdict

pytestmark = pytest.mark.policy(company)

PLAN = {"path": "/projects/x/plan"}
NO_MEMBER = "not_a_member"


@pytest.fixture
def service(on_any):
    return on_any


def reads(client, caller, given=PLAN):
    return verdict(client, caller, "acme", "read", given)


def test_an_asserted_group_counts_for_that_request_alone(service):
    client, contractor = service.client(), Caller("cy", groups=["contractors"])
    assert (reads(client, contractor), reads(client, "cy")) == ("allowed", NO_MEMBER)
    assert (tool_names(client, contractor), tool_names(client, "cy")) == (["read", "log"], [])
    assert verdict(client, contractor, "globex", "read", PLAN) == NO_MEMBER


def test_only_a_groups_exact_name_counts_and_any_other_is_ignored(service):
    junk = ["", "Ops", "group:ops", "role:Owner", "olga", "*", "a,b", "\0", "x" * 5000]
    assert reads(service.client(), Caller("cy", groups=junk)) == NO_MEMBER
    assert reads(service.client(), Caller("cy", groups=[*junk, "ops"])) == "allowed"


def test_groups_are_limited(service):
    most = [*map(str, range(999)), "ops"]
    assert reads(service.client(), Caller("cy", groups=most)) == "allowed"
    with pytest.raises(InvalidRequest, match="over the limit of 1,000"):
        reads(service.client(), Caller("cy", groups=[*most, "more"]))


def test_nobody_can_sign_in_as_a_group(service):
    for user in ("group:ops", "Group:ops"):
        with pytest.raises(InvalidRequest, match='may not start with "group:"'):
            reads(service.client(), user)


@pytest.mark.policy(None)
def test_without_groups_in_the_catalog_the_prefix_is_part_of_a_users_id(on_any):
    append(on_any.policies / "roles.csv", "g, group:ops, role:Owner, acme")
    client = company.publish(on_any).client()
    assert verdict(client, "group:ops", tool="listRules") == "allowed"
    assert verdict(client, Caller("cy", groups=["ops"]), tool="listRules") == NO_MEMBER


def test_a_key_has_only_its_owners_stored_groups(service):
    client, roles = service.client(), service.policies / "roles.csv"
    key = new_key(client, "kim")
    assert reads(client, key) == "allowed"
    edit(
        roles, "g, kim, group:ops, acme", "g, kim, role:Empty, acme\np, role:Empty, acme, mail:send"
    )
    company.publish(service)
    assert reads(client, Caller(token=key.token, groups=["ops"])) == "missing_permission"


def test_a_change_to_a_group_counts_for_its_people_on_the_next_call(service):
    client, people = service.client(), ("kim", "tia", Caller("cy", groups=["ops"]))
    assert {reads(client, who) for who in people} == {"allowed"}
    edit(service.policies / "objects.csv", "p, group:ops, acme, file, /projects/**, write", "")
    company.publish(service)
    assert {reads(client, who) for who in people} == {"object_not_granted"}
    edit(service.policies / "roles.csv", "g, group:ops, role:Staff, acme", "")
    company.publish(service)
    assert {reads(client, who) for who in people} == {NO_MEMBER}


def test_who_am_i_tells_of_groups_objects_and_ends(service):
    me = service.client().who_am_i(Caller("tia", groups=["contractors", "unheard-of"]), "acme")
    assert (me.roles, me.groups) == (["Reader", "Staff"], ["contractors", "ops"])
    assert [held.object for held in me.objects][:2] == ["/projects/**", "/projects/x/**"]
    assert [held.address for held in me.addresses] == ["help@acme.example"]
    assert [(end.holder, end.held, end.expire_time.ToJsonString()) for end in me.expiries] == [
        ("tia", "group:ops", "2999-01-02T09:00:00Z")
    ]
    ended = service.client().who_am_i(Caller("lee"), "acme")
    assert not (ended.roles or ended.objects or ended.memberships)


@pytest.mark.anyio
async def test_access_ends_at_its_instant_with_no_edit_and_lists_are_told(service):
    client, guest = service.client(), Caller("cy", groups=["guests"])
    end = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=3)
    lines = ("g2, max, group:ops, acme", "g2, group:guests, role:Staff, acme")
    append(service.policies / "roles.csv", *(f"{line}, {end.isoformat()}" for line in lines))
    append(service.policies / "objects.csv", "p, group:guests, acme, file, *, read")
    company.publish(service)
    revision = call(client, "GetStatus").revision

    def answers():
        return {(reads(client, who), bool(tool_names(client, who))) for who in ("max", guest)}

    async def first_after_the_end(changes):
        return await anext(told async for told in changes if datetime.now(UTC) >= end)

    async with service.async_client() as watcher:
        changes = watcher.watch()
        await anext(changes)
        waiting = asyncio.create_task(first_after_the_end(changes))
        before = answers()  # which warms every memo
        assert before == {("allowed", True)} or datetime.now(UTC) >= end
        await asyncio.sleep(end.timestamp() - time.time() + 0.001)
        assert answers() == {(NO_MEMBER, False)}
        told = await waiting
        assert told.everyone or (told.users, told.workspaces) == (["max"], ["acme"])
        await changes.aclose()
    assert call(client, "GetStatus").revision == revision
