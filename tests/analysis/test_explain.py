from dataclasses import replace
from itertools import product
from random import Random

from hypothesis import given, settings

from rolegate.analysis.explain import explain
from rolegate.analysis.remedies import remedies
from rolegate.analysis.subjects import Subject
from rolegate.analysis.who_can import Target, entries_by_role, who_can
from rolegate.decision.decide import decide, why_hidden
from rolegate.model.callers import Caller, Credential
from rolegate.model.request import Request
from rolegate.model.rules import Membership
from tests.analysis import companies
from tests.analysis.companies import SPARE
from tests.support import small_policies as small


def some_policy(seed):
    random = Random(seed)
    catalog, rules = small.some_catalog(random), small.some_rules(random) | SPARE
    catalog = replace(catalog, permissions={**catalog.permissions, "spare": "Spare"})
    return random, catalog, rules, small.build(catalog, rules)


def some_call(random, scopes=None):
    arguments = {
        "from": random.choice(small.ADDRESSES),
        "box": random.sample(small.ADDRESSES, random.randint(1, 2)),
    }
    user, workspace = random.choice(small.USERS), random.choice([*small.WORKSPACES, "new"])
    return Request(Caller(user, scopes), workspace, random.choice(small.TOOLS), arguments)


@settings(max_examples=100)
@given(small.seeds)
def test_the_steps_agree_with_the_decision_and_the_cited_lines_alone_allow_the_call(seed):
    random, catalog, rules, policy = some_policy(seed)
    for _ in range(20):
        call = some_call(random, random.choice([None, None, frozenset("xy")]))
        if random.random() < 0.3:
            allowlist = frozenset(random.sample(small.PATTERNS, 3))
            key = Credential(call.caller.user, "key", "key_1", ("acme",), None, allowlist)
            call.caller = Caller.holding(key, call.caller.scopes)
        decision = decide(policy, call, traced=True)
        assert decision.refusal == decide(policy, call).refusal
        found = list(explain(policy, decision))
        cited = {rule for finding in found for rule in finding.rules}
        assert cited <= rules
        assert all(finding.passed for finding in found) == decision.allowed
        if decision.allowed:
            assert decide(small.build(catalog, cited | SPARE), call)


@settings(max_examples=60)
@given(small.seeds)
def test_every_refusal_by_the_rules_has_a_remedy_and_each_one_allows_the_call(seed):
    random, catalog, rules, policy = some_policy(seed)
    for _ in range(5):
        call = some_call(random)
        decision = decide(policy, call, traced=True)
        refusal, ways = decision.refusal, remedies(policy, decision)
        assert bool(ways) == (refusal is not None and call.name in catalog.section(call.kind))
        for way in ways:
            assert way.sufficient and not rules & set(way.rules)
            assert decide(small.build(catalog, rules | set(way.rules)), call)


@settings(max_examples=40)
@given(small.seeds)
def test_who_can_names_exactly_those_whose_call_is_allowed(seed):
    *_, policy = some_policy(seed)
    bound = [tool for tool in policy.catalog.tools.values() if tool.addresses]
    for tool, workspace, address in product(bound, policy.workspaces, small.ADDRESSES):
        arguments = {"from": address, "box": address}
        found = list(who_can(policy, tool, workspace, Target("address", address)).holders)
        assert [able.subject.name for able in found] == [
            u
            for u in small.USERS
            if decide(policy, Request(Caller(u), workspace, tool.name, arguments))
        ]


@settings(max_examples=40)
@given(small.seeds)
def test_a_role_reaches_what_a_new_member_with_that_role_would(seed):
    _, catalog, rules, policy = some_policy(seed)
    for asked, workspace in (("acme", "acme"), ("*", "new")):
        for role, entries in entries_by_role(policy, asked).items():
            joined = small.build(catalog, {*rules, Membership("dee", role, workspace)})
            assert {name for kind, name in entries if kind == "tool"} == {
                name
                for name, tool in catalog.tools.items()
                if not why_hidden(joined, Caller("dee"), workspace, tool)
            }


def some_company(seed):
    random = Random(seed)
    catalog, rules = companies.some_catalog(random), companies.some_rules(random)
    return random, catalog, rules, companies.build(catalog, rules)


@settings(max_examples=80)
@given(small.seeds)
def test_steps_citations_and_remedies_hold_with_groups_objects_and_expiry(seed):
    random, catalog, rules, policy = some_company(seed)
    for _ in range(8):
        caller = Caller(random.choice(companies.USERS), groups=random.choice(companies.ASSERTED))
        given = {k: random.choice([*values, None]) for k, values in companies.VALUES.items()}
        call = Request(caller, "acme", random.choice(small.TOOLS), given, selectors=None)
        call.confirmed = random.random() < 0.7
        decision = decide(policy, call, traced=True)
        found, ways = list(explain(policy, decision)), remedies(policy, decision)
        cited = {rule for finding in found for rule in finding.rules}
        assert cited <= rules
        assert all(finding.passed for finding in found) == decision.allowed
        if decision.allowed:
            assert decide(companies.build(catalog, cited | SPARE), call)
            continue
        beyond_rules = decision.entry.disabled or decision.refusal.code == "confirmation_required"
        assert bool(ways) == (not beyond_rules)
        for way in ways:
            mended = companies.build(catalog, rules | set(way.rules))
            assert way.sufficient == decide(mended, call).allowed
            assert decide(mended, replace(call, confirmed=True)) and not way.wide_patterns


@settings(max_examples=60)
@given(small.seeds)
def test_who_can_leaves_out_nobody_who_could_and_says_until_when(seed):
    random, catalog, _, policy = some_company(seed)
    people = {Subject(user): Caller(user) for user in companies.USERS}
    groups = {Subject(g, True): Caller("stranger", groups=[g]) for g in companies.GROUPS}
    for tool in catalog.tools.values():
        kind = random.choice(sorted(companies.VALUES))
        target = Target(kind, random.choice(companies.VALUES[kind]))

        def can(caller, at=companies.NOW, tool=tool, target=target):
            arguments, resolved = dict([target]), [(*target, "read")]
            call = Request(caller, "acme", tool.name, arguments, resolved, selectors=None)
            return decide(replace(policy, at=at), replace(call, confirmed=True))

        found = list(who_can(policy, tool, "acme", target).holders)
        assert {one.subject: one.until for one in found if not one.conditional} == {
            subject: next(
                (t for t in (companies.SOON, companies.LATER) if not can(caller, t)), None
            )
            for subject, caller in (people | groups).items()
            if can(caller)
        }
        for user, asserted in product(companies.USERS, companies.ASSERTED):
            parts = {Subject(user), *(Subject(group, True) for group in asserted)}
            assert parts & {one.subject for one in found} or not can(Caller(user, groups=asserted))
