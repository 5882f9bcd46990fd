from itertools import product
from random import Random

from hypothesis import given, settings

from rolegate.analysis.explain import Call, steps
from rolegate.analysis.remedies import remedies
from rolegate.analysis.who_can import role_reach, who_can
from rolegate.decision.decide import admit, decide
from rolegate.model.callers import Caller
from rolegate.model.rules import Membership
from tests.support import small_policies as small


def some_policy(seed):
    random = Random(seed)
    catalog, rules = small.some_catalog(random), small.some_rules(random)
    return random, catalog, rules, small.build(catalog, rules)


def some_call(random, scopes=None):
    arguments = {
        "from": random.choice(small.ADDRESSES),
        "box": random.sample(small.ADDRESSES, random.randint(1, 2)),
    }
    user, workspace = random.choice(small.USERS), random.choice([*small.WORKSPACES, "new"])
    return Call(Caller(user, scopes), workspace, random.choice(small.TOOLS), arguments)


@settings(max_examples=100)
@given(small.seeds)
def test_the_steps_agree_with_the_decision_and_the_cited_lines_alone_allow_the_call(seed):
    random, catalog, rules, policy = some_policy(seed)
    for _ in range(20):
        call = some_call(random, random.choice([None, None, frozenset("xy")]))
        found = list(steps(policy, call))
        cited = {rule for step in found for rule in step.rules}
        assert cited <= rules
        assert all(step.passed for step in found) == (call.refusal(policy) is None)
        if call.refusal(policy) is None:
            assert call.refusal(small.build(catalog, cited)) is None


@settings(max_examples=60)
@given(small.seeds)
def test_every_refusal_by_the_rules_has_a_remedy_and_each_one_allows_the_call(seed):
    random, catalog, rules, policy = some_policy(seed)
    for _ in range(5):
        call = some_call(random)
        refusal, ways = call.refusal(policy), remedies(policy, call)
        assert bool(ways) == (refusal is not None and refusal.code != "unknown_tool")
        for way in ways:
            assert way.sufficient and not rules & set(way.rules)
            assert call.refusal(small.build(catalog, rules | set(way.rules))) is None


@settings(max_examples=40)
@given(small.seeds)
def test_who_can_names_exactly_those_whose_call_is_allowed(seed):
    *_, policy = some_policy(seed)
    bound = [tool for tool in policy.catalog.tools.values() if tool.addresses]
    for tool, workspace, address in product(bound, policy.workspaces, small.ADDRESSES):
        arguments = {"from": address, "box": address}
        assert [able.user for able in who_can(policy, tool, workspace, address)] == [
            u for u in small.USERS if not decide(policy, Caller(u), workspace, tool.name, arguments)
        ]


@settings(max_examples=40)
@given(small.seeds)
def test_a_role_reaches_what_a_new_member_with_that_role_would(seed):
    _, catalog, rules, policy = some_policy(seed)
    for asked, workspace in (("acme", "acme"), ("*", "new")):
        for role, entries in role_reach(policy, asked).items():
            joined = small.build(catalog, {*rules, Membership("dee", role, workspace)})
            assert {name for kind, name in entries if kind == "tool"} == {
                name
                for name, tool in catalog.tools.items()
                if not admit(joined, Caller("dee"), workspace, tool)
            }
