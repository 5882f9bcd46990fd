"""An apply that nothing stops keeps the meaning of any workspace's rows, valid or not."""

from random import Random

from rolegate.analysis.shared_change import SharedChange
from rolegate.decision.compiler import compile_policy
from rolegate.model.catalog import Catalog
from rolegate.model.rules import Inclusion, Membership, PermissionGrant
from rolegate.store.shipped import enforcers

ROLES = ["Base", "New", "new", "New-custom", "Own", "Extra"]
USERS = ["ana", "ben", "cy"]
BEFORE = Catalog(dict.fromkeys(["old", "read", "pay"], ""), {})
AFTER = Catalog(dict.fromkeys(["fresh", "read", "pay"], ""), {}, renamed={"old": "fresh"})
SHARED = [PermissionGrant("Base", "*", "read")]


def held(policy, user):
    member = policy.member(user, "acme")
    names = policy.catalog.permissions
    return member and {AFTER.renamed.get(p, p) for p in names if member.role_set().has(p)}


def test_nobody_gains_or_loses_by_a_new_shared_role_and_a_renamed_permission():
    random, carried, stopped = Random(1), 0, 0
    for _ in range(1500):
        shared = SHARED + [Inclusion("Base", random.choice(ROLES[1:]), "*")] * (
            random.random() < 0.3
        )
        rules = {
            random.choice(
                [
                    PermissionGrant(role, "acme", random.choice(["old", "old", "read", "fresh"])),
                    Inclusion(role, random.choice(ROLES), "acme"),
                    Membership(random.choice(USERS), role, "acme"),
                ]
            )
            for role in random.choices(ROLES, k=random.randrange(10))
        }
        new = [*shared, PermissionGrant("New", "*", "pay")]
        if Inclusion("Base", "New", "*") in shared:
            continue  # the apply itself then gives Base more
        found = SharedChange(BEFORE, shared, AFTER, new, enforcers()).carry_over(rules)
        stopped += bool(found.objections)
        if not found.objections:
            before = compile_policy(BEFORE, [*shared, *rules], enforcers())
            assert [held(found.after, u) for u in USERS] == [held(before, u) for u in USERS], rules
            carried += bool(found.clashes)
    assert min(carried, stopped) > 100
