"""The analyses against `decide`, with ranges, {user}, grants to roles and protected patterns."""

from dataclasses import replace
from itertools import pairwise, product
from random import Random

import pytest

from rolegate.analysis.candidates import members_who_might
from rolegate.analysis.diff import compare
from rolegate.analysis.impact import Impact
from rolegate.analysis.past import Change, Past, Period
from rolegate.analysis.pattern_diff import GrantChange
from rolegate.analysis.remedies import remedies
from rolegate.analysis.subjects import Subject
from rolegate.analysis.who_can import Question, who_can
from rolegate.analysis.who_could import PastSearch
from rolegate.common.selectors import parse
from rolegate.decision.decide import decide
from rolegate.model.callers import Caller
from rolegate.model.catalog import Binding, Catalog, Entry
from rolegate.model.depth import DEPTHS
from rolegate.model.objects import TYPES
from rolegate.model.personal import expanded
from rolegate.model.request import Request
from rolegate.model.rules import (
    Grant,
    GroupMembership,
    Inclusion,
    Membership,
    PermissionGrant,
    RoleGrant,
)
from rolegate.model.selection import ROLE_LINES, user_of
from tests.analysis.companies import LATER, NOW, SOON, SPARE, build
from tests.support.small_policies import ACCESS, ROLES
from tests.support.soak import sliced_examples

SEEDS = range(sliced_examples(96).max_examples)
USERS, GROUPS = ["ana", "bo", "c%"], ["ops", "temps"]  # no folder can be named after the last
TYPE_OF = {"file": "path", "repo": "name", "amount": "number"}
PATTERNS = {
    "file": ["*", "/h/**", "/h", "/h/{user}/**", "/h/ana/**", "/h/bo/**", "/h/bo/x/**", "/h/bo/x"],
    "repo": ["*", "{user}", "{user}/*", "ana", "ana/*", "main"],
    "amount": ["*", "0..10", "0..20", "10..30", "-5..10", "10"],
}
PROTECTABLE = {"file": ["/h/bo/**", "/h/bo/x/**", "/H/ana/**"], "repo": ["main", "ana/*"]}
VALUES = {
    "file": ["/z", "/h", "/h/z", "/h/ana/z", "/h/bo", "/h/bo/x", "/h/bo/x/z", "/h/BO/z", "/h/c%/z"],
    "repo": ["z", "ana", "ana/z", "bo", "bo/z", "c%", "main", "MAIN"],
    "amount": ["-9", "-5", "0", "5", "10", "10.5", "20", "25", "30", "99"],
}
# Each tool binds one kind, with one access and at one depth.
TOOLS = {
    f"{kind}-{access}-{depth}": Binding("it", parse("it"), kind, access, depth)
    for kind, access in product(TYPE_OF, ACCESS)
    for depth in (DEPTHS if kind == "file" else ["unknown"])
}

_SUBJECTS = [*USERS, *(f"group:{group}" for group in GROUPS)]
_OBJECTS = [(k, p, access) for k in PATTERNS for p, access in product(PATTERNS[k], ACCESS)]
_RULES = {
    2: [PermissionGrant(role, "acme", name) for role, name in product(ROLES, "xy")],
    1: [Inclusion("A", "B", "acme"), Inclusion("B", "C", "acme")],
    6: [Membership(*cells, "acme") for cells in product(_SUBJECTS, ROLES)],
    3: [GroupMembership(*cells, "acme") for cells in product(USERS, GROUPS)],
    14: [Grant(who, "acme", *what) for who, what in product(_SUBJECTS, _OBJECTS)],
    10: [RoleGrant(r, ws, *what) for r, ws, what in product(ROLES, ["*", "acme"], _OBJECTS)],
}


def some_rules(random):
    chosen = (random.sample(kind, random.randint(most // 2, most)) for most, kind in _RULES.items())
    return SPARE.union(*chosen, [PermissionGrant("C", "acme", "x")])


def edited(random, rules):
    kinds = random.choices([*_RULES.values()], [1, 1, 1, 1, 3, 3], k=random.choice([1, 1, 3]))
    present = sorted(rules - SPARE, key=str)
    return rules ^ {random.choice(kind if random.random() < 0.6 else present) for kind in kinds}


def some_catalog(random):
    def type_of(kind):
        protected = [one for one in PROTECTABLE.get(kind, ()) if random.random() < 0.35]
        return TYPES[TYPE_OF[kind]].protecting(protected)

    tools = {name: Entry(name, ("x",), objects=(binding,)) for name, binding in TOOLS.items()}
    permissions = {name: name.upper() for name in ("x", "y", "spare")}
    return Catalog(permissions, tools, groups=True, objects={k: type_of(k) for k in TYPE_OF})


def call(caller, tool, value):
    return Request(caller, "acme", tool, {"it": value}, selectors=None)


def caller_of(subject, *groups):
    if subject.is_group:
        return Caller("stranger", groups=[subject.name, *groups])
    return Caller(subject.name, groups=groups)


EVERYONE = [*map(Subject, USERS), *(Subject(group, True) for group in GROUPS)]


@pytest.mark.parametrize("seed", SEEDS)
def test_who_can_lists_just_those_who_are_allowed(seed):
    random = Random(seed)
    policy = build(some_catalog(random), some_rules(random))
    for tool, binding in TOOLS.items():
        for value in random.sample(VALUES[binding.kind], 4):
            entry, target = Question(tool, value).by(policy.catalog)
            rows = list(who_can(policy, entry, "acme", target).holders)
            allowed = {s for s in EVERYONE if decide(policy, call(caller_of(s), tool, value))}
            assert {row.subject for row in rows if not row.conditional} == allowed
            # Whoever is allowed only with asserted groups shows, themselves or by such a group.
            for user in map(Subject, USERS):
                if decide(policy, call(caller_of(user, *GROUPS), tool, value)):
                    assert any(row.subject == user or row.subject.is_group for row in rows)
            asked = Request(Caller(""), "acme", tool, target=(binding.kind, value))
            people = {one.name for one in allowed if not one.is_group}
            assert people <= set(members_who_might(policy, asked, ""))


def usable(policy, subject, depths):
    """The values that `decide` lets the subject use at these depths, whatever their permissions."""
    tools = {name: replace(entry, requires=()) for name, entry in policy.catalog.tools.items()}
    policy = replace(policy, catalog=replace(policy.catalog, tools=tools))
    return {
        (kind, value, access)
        for tool, (_, _, kind, access, depth) in TOOLS.items()
        if kind != "file" or depth in depths
        for value in VALUES[kind]
        if decide(policy, call(caller_of(subject), tool, value))
    }


def told(changes, subject, gain):
    """The values that the changes say are gained, or lost."""
    user, gives = (
        "stranger" if subject.is_group else subject.name,
        {"read": ["read"], "write": ACCESS},
    )

    def matches(kind, pattern, value):
        return TYPES[TYPE_OF[kind]].opens(expanded(pattern, user) or "?", value)

    return {
        (one.kind, value, access)
        for one in changes
        if one.gain == gain and not one.indirect
        for value in VALUES[one.kind]
        if matches(one.kind, one.pattern, value)
        if not any(matches(one.kind, narrower, value) for narrower in one.excepted)
        for access in {*gives.get(one.before, ())} ^ {*gives.get(one.after, ())}
    }


def is_spelled_otherwise(use):
    """A pattern cannot say that these lie in a protection."""
    return use[1] in ("/h/BO/z", "MAIN", "/h/ana/z")


@pytest.mark.parametrize("seed", SEEDS)
def test_diff_tells_each_gain_and_loss(seed):
    random = Random(seed)
    catalog, rules = some_catalog(random), some_rules(random)
    old = build(catalog, rules)
    for new in (
        build(catalog, edited(random, rules)),
        build(some_catalog(random), rules),
        build(some_catalog(random), edited(random, rules)),
    ):
        diff = compare(old, new)
        for subject in EVERYONE:
            effects = [
                effect
                for effect, people in diff.effects
                if not effect.conditional and any(who.subject == subject for who in people)
            ]
            changes = [one for e in effects if e.section == "objects" for one in e.change]
            surface, unknown = (
                [usable(policy, subject, depths) for policy in (old, new)]
                for depths in (["shallow"], ["unknown"])
            )
            for gain, (before, after) in ((True, surface), (False, surface[::-1])):
                differing = told(changes, subject, gain) ^ (after - before)
                assert all(map(is_spelled_otherwise, differing))
            # Whatever else moves, such as a path above a protection, is never told as no change.
            for before, after in (surface, unknown):
                assert {use[0] for use in after - before} <= {c.kind for c in changes if c.gain}
                assert {use[0] for use in before - after} <= {c.kind for c in changes if not c.gain}
            for permission in "xy":
                asked = Request(caller_of(subject), "acme", permission, kind="permission")
                if decide(new, asked) and not decide(old, asked):
                    assert any(effect.section == "tools" and effect.gains for effect in effects)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_preview_tells_what_an_edit_of_roles_gives_and_takes(seed):
    random = Random(seed)
    catalog, rules = some_catalog(random), some_rules(random)
    old = {rule for rule in rules if not isinstance(rule, Grant)}
    new = {rule for rule in edited(random, edited(random, old)) if not isinstance(rule, Grant)}
    new = {r for r in new if r.workspace != "*"} | {r for r in old if r.workspace == "*"}
    effects = Impact(build(catalog, old), "acme", new - old, old - new).effects()
    for subject in EVERYONE:
        before, after = (usable(build(catalog, one), subject, ["shallow"]) for one in (old, new))
        for side, moved in enumerate((after - before, before - after)):
            own = (one for e, names, _ in effects if str(subject) in names for one in e[side])
            changes = [one for one in own if isinstance(one, GrantChange)]
            assert moved <= told(changes, subject, True)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_an_answer_about_the_past_is_the_one_given_then(seed):
    random = Random(seed)
    times, states = [NOW, SOON, LATER], [(some_catalog(random), some_rules(random))]
    for _ in times[1:]:
        catalog = some_catalog(random) if random.random() < 0.3 else states[-1][0]
        states.append((catalog, edited(random, states[-1][1])))
    changes = [
        Change(time, new - old, old - new, catalog)
        for time, ((_, old), (catalog, new)) in zip(times[1:], pairwise(states), strict=True)
    ]
    named = {ROLE_LINES, *(user_of(rule) for c in changes for rule in (*c.added, *c.removed))}
    first = {subject: {r for r in states[0][1] if user_of(r) == subject} for subject in named}
    past = Past("acme", Period(NOW, LATER), build(*states[-1]), states[0][0], first, changes[:-1])
    for tool, binding in TOOLS.items():
        for question in Question(tool), Question(tool, random.choice(VALUES[binding.kind])):
            rows = list(PastSearch(past, question).answer().holders)
            for at, state in zip(times[:-1], states, strict=False):
                entry, target = question.by(state[0])
                then = [row for row in rows if row.start <= at < (row.end or LATER)]
                expected = who_can(build(*state), entry, "acme", target).holders
                assert [row._replace(start=None, end=None) for row in then] == list(expected)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_each_remedy_works_and_needs_all_of_its_grants(seed):
    random = Random(seed)
    catalog, rules = some_catalog(random), some_rules(random)
    policy = build(catalog, rules)
    for tool, binding in TOOLS.items():
        value = random.choice(VALUES[binding.kind])
        asked = call(Caller(random.choice(USERS)), tool, value)
        decision = decide(policy, asked, traced=True)
        ways = remedies(policy, decision)
        for way in ways:
            assert decide(build(catalog, rules | {*way.rules}), asked).allowed == way.sufficient
            for grant in (rule for rule in way.rules if isinstance(rule, Grant)):
                assert not decide(build(catalog, rules | {*way.rules} - {grant}), asked)
        # No grant opens a path above a protection that spells it in another way.
        if not (decision or value == "/h"):
            assert ways and all(way.sufficient for way in ways)
