"""What a preview says that no admin could give any more, against what authorization allows."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import product
from random import Random

import pytest

from rolegate.analysis.impact import Impact
from rolegate.client import Caller as Person
from rolegate.decision.authorize import AdminRights, authorize, authorize_edit
from rolegate.decision.compiler import compile_policy, with_edit
from rolegate.decision.directory import Directory
from rolegate.decision.rights import FOREVER, Right, Rights
from rolegate.embedded import Engine
from rolegate.formats.catalog_file import read_catalog
from rolegate.model.callers import Caller
from rolegate.model.decision import Refused
from rolegate.model.people import InGroup, Suspension
from rolegate.model.rules import Grant, GroupMembership, Membership, PermissionGrant, RoleGrant
from rolegate.store.shipped import enforcers
from tests.support import tenants
from tests.support.directory import write_facts
from tests.support.keys import in_days
from tests.support.policies import append
from tests.support.rpc import call
from tests.support.services import apply
from tests.support.tenants import refused

CATALOG = read_catalog(
    tenants.CATALOG.replace('roles = "manage"', 'roles = "audit"').replace(
        'file = "path"', 'file = { type = "path", protected = ["/home/payroll/**"] }'
    )
)
NOW, END, AFTER = (datetime(year, 1, 1, tzinfo=UTC) for year in (2100, 2200, 2300))
USERS, GROUPS, ROLES = ["kim", "lee", "max"], ["a", "b"], ["A", "B", "C"]
PERMISSIONS = ["manage", "manage", "audit", "bill", "*"]
FILES = ["/home/**", "/home/payroll/**", "/home/{user}/**", "/home/kim/a"]
PATTERNS = [("address", "*@x.example"), ("address", "a@x.example"), *(("file", f) for f in FILES)]
GRANTS = [(*pattern, access) for pattern, access in product(PATTERNS, ("read", "write"))]
RIGHTS = {*map(Right, [*CATALOG.permissions, "*"]), *(Right(p, k, a) for k, p, a in GRANTS)}
BASE = {PermissionGrant(role, "acme", "read") for role in ROLES}


def some_rule(random):
    user, role, end = random.choice(USERS), random.choice(ROLES), random.choice([None, None, END])
    subject = random.choice([user, user, f"group:{random.choice(GROUPS)}"])
    kinds = [
        PermissionGrant(role, "acme", random.choice(PERMISSIONS)),
        RoleGrant(role, "acme", *random.choice(GRANTS[4:])),
        Membership(subject, role, "acme", end),
        GroupMembership(user, random.choice(GROUPS), "acme", end),
        Grant(subject, "acme", *random.choice(GRANTS)),
    ]
    return random.choices(kinds, [2, 1, 3, 1, 4])[0]


def givable(policy, callers, at):
    """Asks authorization whether anyone may give each right to a newcomer or a new role."""
    policy, found = replace(policy, at=at), set()
    for caller, task in product(callers, ("members", "roles")):
        admin = AdminRights(policy, caller, "acme")
        for right in RIGHTS - found:
            try:
                authorize(policy, caller, "acme", task)
                if right.kind and task == "members":
                    line = Grant("new", "acme", right.kind, right.name, right.access)
                    authorize_edit(admin, policy.workspace("acme"), {line}, set())
                elif right.kind != "address":  # which no role can have
                    admin.require_rights([(right, FOREVER)], "give it to a role")
                else:
                    continue
            except Refused:
                continue
            found.add(right)
    return found


def test_it_names_just_what_nobody_could_give_again():
    random, warnings = Random(31), 0
    for _ in range(150):
        rules = [some_rule(random) for _ in range(18)]
        removed = set(random.sample(rules, 3))
        added = {some_rule(random)} - {*rules}
        suspended = [Suspension("acme", "max", "admin")] * (random.random() < 0.3)
        before = compile_policy(CATALOG, BASE | {*rules}, enforcers())
        before = replace(before, at=NOW, directory=Directory.of(suspended, b""))
        caller = Caller("lee", groups=random.choice([(), (), ("a",)]))
        callers = [Caller("kim"), caller, Caller("max")]
        after = with_edit(before, added, removed)
        lost = set().union(
            *(givable(before, callers, at) - givable(after, callers, at) for at in (NOW, AFTER))
        )

        named = Impact(before, "acme", added, removed).last_rights(caller)
        assert named <= lost
        covered = Rights(CATALOG, NOW)
        for right in named:
            covered.add(right, FOREVER)
        # kim's own folder is no loss while others can give "/home/{user}/**".
        assert {right.name for right in lost if not covered.until(right)} <= {"/home/kim/a"}
        warnings += bool(named)
    assert 40 < warnings < 140


@pytest.fixture
def url(tmp_path):
    folder = tenants.write(tmp_path / "policy")
    append(folder / "roles.csv", "g, otto, role:Owner, acme", "g, adam, group:desk, acme")
    append(folder / "addresses.csv", "p, group:desk, acme, desk@other.example, write")
    append(folder / "addresses.csv", "p, mina, acme, *@acme.example, write")
    return apply(f"sqlite:///{tmp_path}/rules.db", folder)


@pytest.fixture
def engine(url):
    with Engine(database=url, rules="database") as engine:
        yield engine


def last(engine, by="olga", **change):
    ((kind, fields),) = change.items()
    asked = {kind: {"workspace": "acme", **fields}, "on_behalf_of": {"user": by}}
    found = call(engine, "PreviewChange", workspace="acme", **asked)
    return [grant.object for grant in found.last_grants] + [*found.last_permissions]


def test_each_way_to_lose_a_last_grant_is_previewed(engine):
    domain = {"user": "olga", "kind": "address", "object": "*@acme.example"}
    hers, desk = ["*@acme.example", "*"], ["desk@other.example"]
    timed = [{"role": "Owner", "expire_time": in_days(7)}]
    # mina has the domain too, but manages nobody.
    assert last(engine, revoke_object=domain) == hers[:1]
    assert last(engine, grant_object=domain | {"access": "ACCESS_READ"}) == hers[:1]
    assert last(engine, set_member={"user": "olga", "roles": ["Member"]}) == hers
    assert last(engine, set_member={"user": "olga", "timed_roles": timed}) == hers
    assert last(engine, "otto", remove_member={"user": "olga"}) == hers
    assert last(engine, remove_group_member={"user": "adam", "group": "desk"}) == desk
    assert last(engine, remove_member={"user": "group:desk"}) == desk
    # olga's wider grant covers adam's, and a list can name an heir.
    assert (
        last(engine, revoke_object=domain | {"user": "adam", "object": "help@acme.example"}) == []
    )
    heir = [{"revoke_object": domain}, {"set_member": {"user": "mina", "roles": ["Admin"]}}]
    assert last(engine, change_members={"changes": heir}) == []

    call(engine, "RevokeObject", workspace="acme", **domain)
    for owner in ("olga", "otto"):
        with refused("beyond_own_access"):
            engine.on_behalf_of(Person(owner), "acme").grant("vera", "*@acme.example", "read")


def test_roles_and_sign_in_groups_count(engine, url):
    call(engine, "CreateRole", workspace="acme", name="Lead", permissions=["manage"])
    call(engine, "SetMember", workspace="acme", user="group:leads", roles=["Lead"])
    call(engine, "GrantAddress", workspace="acme", user="kim", address="k@k.example", access=1)
    write_facts(url, [InGroup("acme", "kim", "leads", "sign_in", in_days(1))])
    assert last(engine, update_role={"name": "Lead", "permissions": ["read"]}) == ["k@k.example"]
    assert last(engine, delete_role={"name": "Lead", "move_members_to": "Admin"}) == []
    assert last(engine, remove_member={"user": "kim"}) == ["k@k.example"]


def test_any_member_can_preview_their_own_departure_and_no_other(engine):
    assert last(engine, "adam", leave_workspace={}) == ["desk@other.example"]
    assert last(engine, "vera", leave_workspace={}) == []
    with refused("missing_permission"):
        last(engine, "vera", remove_member={"user": "adam"})
    with refused("not_a_member"):
        last(engine, "globex-boss", leave_workspace={})
    call(engine, "RemoveMember", workspace="acme", user="otto")
    with refused("last_owner"):
        last(engine, leave_workspace={})
