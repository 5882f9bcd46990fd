"""The indexes behind the lists, kept up through changes, against sorting the rules afresh."""

from random import Random

from hypothesis import given

from rolegate.decision.compiler import recompile
from rolegate.decision.member import is_member
from rolegate.model.rules import Grant, GroupMembership, Membership
from rolegate.model.selection import Selection
from tests.analysis import companies
from tests.support.small_policies import seeds


@given(seeds)
def test_grants_groups_and_counts_follow_every_change(seed):
    random = Random(seed)
    rules = companies.some_rules(random) | {Membership("keeps-it-alive", "A", "acme")}
    policy = companies.build(companies.some_catalog(random), rules)
    first = policy.workspace("acme")
    for _ in range(6):
        workspace = policy.workspace("acme")
        index, roster = workspace.grant_index, workspace.roster
        keys = sorted({(r.user, r.kind, r.pattern) for r in rules if isinstance(r, Grant)})
        after = random.choice([(), *keys])
        for subject in ("", "bo", "group:ops"):
            past = [key for key in keys if key > after and subject in ("", key[0])]
            assert [*index.grants(subject, "a", after)] == [k for k in past if "a" in k[2]]
            assert [*index.addresses(subject, after)] == [k for k in past if k[1] == "address"]
        groups = {rule.group for rule in rules if isinstance(rule, GroupMembership)}
        assert [*roster.groups("", "")] == sorted({*groups, *workspace.groups.by_name})
        for at in (companies.NOW, companies.SOON):
            members = [user for user in workspace.people if is_member(workspace, user, at)]
            assert roster.member_count(at) == len(members)

        new = companies.edited(random, rules)
        touched, rules = Selection.of(rules ^ new), new
        policy = recompile(policy, touched, filter(touched.holds, rules))
        later = policy.workspace("acme")
        for version in (workspace, later):
            kinds = version.groups.granted.items()
            found = {
                (g, kind, p) for kind, patterns in kinds for p in patterns for g in patterns[p]
            }
            assert found == {
                (name, grant.kind, grant.pattern)
                for name, group in version.groups.by_name.items()
                for grant in group.grants(name, "acme")
            }
        for earlier in (first, workspace):
            subjects = {*earlier.subjects(), *later.subjects()}
            differing = {one for one in subjects if earlier.holder(one) is not later.holder(one)}
            assert differing <= set(later.changed_since(earlier))
