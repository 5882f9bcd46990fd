"""Ranges, {user}, grants to roles and protections, against a model that shares no code with them.

The model treats a pattern as the set of values that it matches, in a small world of values.
"""

import os
import re
from collections import Counter
from fractions import Fraction
from functools import cache
from itertools import product
from random import Random
from unicodedata import normalize

import casbin
import pytest

from rolegate.decision.compiler import with_edit
from rolegate.decision.decide import decide, granted_among
from rolegate.formats.catalog_file import read_catalog
from rolegate.model.callers import Caller
from rolegate.model.request import ObjectAccess, Request
from rolegate.model.rules import parse_rule
from tests.support.processes import ROOT
from tests.support.small_policies import build, rules_of

USERS, ROLES = ["kim", "pay", "k", "kim/a", "..", "kim;x"], ["role:A", "role:B", "role:C"]
SEGMENTS = ["kim", "pay", "PAY", "k", "a", "{user}", "kim;x", "kim.a"]
BELOW = ["/".join(steps) for n in (1, 2, 3) for steps in product(SEGMENTS, repeat=n)]
WORLD = {
    "file": [f"/{value}" for value in BELOW],
    "branch": BELOW,
    "to": [f"{who}@{where}.test" for who in ("kim", "pay", "pay+x", "k") for where in "ab"],
    "site": [
        f"{s}://{h}a.test"
        for s in ("http", "https")
        for h in ("", "pay.", "k.", "k.pay.", "z.pay.")
    ],
    "amount": ["-5", "-0.01", "0", "0.1", "99.99", "100", "100.01", "250", "500", "501", "9000"],
}
_PLACES = ["a", "pay", "PAY", "{user}", "a/pay", "a/{user}", "pay/a", "pay/{user}", "{user}.a"]
_PLACES += ["{user}/{user}", "{user}/a", "a/pay/k"]
PATTERNS = {
    "file": ["/**", *(f"/{place}{end}" for place in _PLACES for end in ("", "/**"))],
    "branch": [f"{place}{end}" for place in _PLACES for end in ("", "/*")],
    "to": ["*@a.test", "*@b.test", "pay@a.test", "{user}@a.test", "kim@b.test"],
    "site": [f"https://{host}a.test" for host in ("", "*.", "pay.", "*.pay.", "k.pay.")],
    "amount": ["0..100", "0..500", "100..250", "-5..0", "0.1..99.99", "500", "250..9000"],
}
PROTECTABLE = {
    "file": ["/pay/**", "/a/pay/**", "/pay/a/**", "/a/pay/k/**"],
    "branch": ["pay", "pay/*", "a/pay", "a/*"],
    "to": ["pay@a.test", "*@b.test"],
    "site": ["https://pay.a.test", "https://*.pay.a.test"],
    "amount": [],
}
TYPES = {"file": "path", "branch": "name", "to": "address", "site": "url", "amount": "number"}
TOOLS = [(kind, access, "") for kind, access in product(TYPES, ("read", "write"))]
TOOLS += [("file", "read", ":shallow"), ("file", "write", ":deep")]


def fold(kind, text):
    text = normalize("NFKD", text).casefold().replace(";x", "").replace("+x", "")
    return text.partition("://")[2] or text if kind == "site" else text


@cache
def matches(kind, pattern, value):
    if pattern == "*":
        return True
    if kind == "amount":
        low, _, high = pattern.partition("..")
        return Fraction(low) <= Fraction(value) <= Fraction(high or low)
    shape = re.escape(pattern).replace(r"/\*\*", "(/.+)?").replace(r"\*", ".+")
    return re.fullmatch(shape, value) is not None


def is_in(kind, protection, value):
    return matches(kind, fold(kind, protection), fold(kind, value))


@cache
def lies_inside(kind, pattern, protection):
    """For every user alike, so {user} is taken for an id that no protection names."""
    pattern = pattern.replace("{user}", "z")
    deeper = [pattern.replace("**", end).replace("*", end) for end in ("z", "z/z")]
    values = [pattern.removesuffix("/**"), *deeper] if kind == "file" else deeper[:1]
    return pattern != "*" and all(is_in(kind, protection, one) for one in values)


def filled(pattern, user):
    is_odd = "/" in user or user == ".." or (";" in user and pattern != "{user}")
    return None if "{user}" in pattern and is_odd else pattern.replace("{user}", user)


class Model:
    def __init__(self, protected, lines):
        self.protected, self.lines = protected, lines

    def subjects(self, user):
        found = {user}
        for _ in range(4):
            found |= {line[2] for line in self.lines if line[0] == "g" and line[1] in found}
        return found

    def grants(self, user, kind):
        subjects = self.subjects(user)
        objects = (line for line in self.lines if len(line) == 6 and line[2] != "globex")
        return [line for line in objects if line[1] in subjects and line[3] == kind]

    def opening(self, user, kind, value, access):
        over = [one for one in self.protected[kind] if is_in(kind, one, value)]
        return [
            line
            for line in self.grants(user, kind)
            if line[5] in (access, "write")
            and (own := filled(line[4], user))
            and matches(kind, own, value)
            and all(lies_inside(kind, line[4], one) for one in over)
        ]

    def allows(self, user, kind, access, depth, value):
        reached = [value]
        if kind == "file" and depth != ":shallow":
            for one in self.protected[kind]:
                if one.startswith(fold(kind, value) + "/") and one != fold(kind, value) + "/**":
                    if not one.startswith(value + "/"):
                        return False
                    reached.append(one.replace("**", "z/z"))
        reached += [f"{value}/z/z"] * (depth == ":deep")
        is_member = not self.subjects(user).isdisjoint(ROLES)
        return is_member and all(self.opening(user, kind, one, access) for one in reached)


def some_lines(random):
    holders = [*USERS, "group:ops"]
    lines = {("g", random.choice(holders), random.choice(ROLES), "acme") for _ in range(9)}
    lines |= {("g", random.choice(USERS), "group:ops", "acme") for _ in range(2)}
    lines.add(("g", "role:A", random.choice(ROLES[1:]), random.choice(["acme", "*"])))
    for kind, _ in product(TYPES, range(7)):
        who = random.choice([*holders, *ROLES * 3])
        where = random.choice(["acme", "globex", "*" if who in ROLES else "acme"])
        pattern = random.choice([*PATTERNS[kind], "*", PATTERNS[kind][0]])
        lines.add(("p", who, where, kind, pattern, random.choice(["read", "write", "write"])))
    return lines


def rules(lines):
    return {parse_rule("objects" if len(line) == 6 else "roles", line) for line in lines}


def catalog_with(protected):
    kinds = (f'{k} = {{ type = "{t}", protected = {protected[k]} }}' for k, t in TYPES.items())
    tools = (
        f't{n} = {{ requires = ["x"], objects = {{ it = "{kind}:{access}{depth}" }} }}'
        for n, (kind, access, depth) in enumerate(TOOLS)
    )
    tables = ["groups = true", "[permissions]", 'x = "X"', "[objects]", *kinds, "[tools]", *tools]
    return read_catalog("\n".join(tables))


@cache
def stock():
    enforcer = casbin.Enforcer(str(ROOT / "policies/objects.conf"))
    enforcer.add_function("inRange", lambda value, pattern: matches("amount", pattern, value))
    return enforcer


def casbin_allows(line, user, value, access):
    _, subject, where, kind, pattern, granted = line
    stock().model["p"]["p"].policy = [[subject, where, kind, filled(pattern, user), granted]]
    return stock().enforce(subject, "acme", kind, TYPES[kind], value, access)


def some_value(random, model, user, kind):
    """Most values in the world are granted to nobody, so lean towards those that nearly are."""
    near = [line[4].replace("{user}", user) for line in model.grants(user, kind)]
    pattern = random.choice([*near, *model.protected[kind], "*"])
    fitting = [value for value in WORLD[kind] if matches(kind, pattern, value)]
    shortest = sorted(fitting, key=lambda value: value.count("/"))[: random.choice([8, 70, 600])]
    return random.choice(shortest or WORLD[kind])


@pytest.mark.hypothesis  # so that `make soak` runs it, at full length
def test_checks_agree_with_the_model_and_casbin_before_and_after_an_edit():
    seen = Counter()
    for seed in range(400 if os.environ.get("SOAK") else 25):
        random = Random(seed)
        protected = {k: [p for p in v if random.random() < 0.5] for k, v in PROTECTABLE.items()}
        catalog, lines = catalog_with(protected), some_lines(random)
        defined = {("p", role, "*", "x") for role in ROLES}
        policy = build(catalog, rules(lines | defined))
        for _ in range(2):
            assert not policy.all_problems()
            model = Model(protected, lines)
            for _ in range(60):
                user, n = random.choice(USERS), random.randrange(len(TOOLS))
                kind, access, depth = TOOLS[n]
                value = some_value(random, model, user, kind)
                if "{" in value and kind == "file" and protected[kind]:
                    continue  # a shell could expand it to a protected path
                request = Request(Caller(user), "acme", f"t{n}", {"it": value}, selectors=None)
                decision = decide(policy, request, traced=True)
                case = seed, user, TOOLS[n], value
                assert decision.allowed == model.allows(user, *TOOLS[n], value), case
                assert decide(policy, request).allowed == decision.allowed, case
                if not depth:
                    asked = [ObjectAccess(kind, value, access)]
                    _, found = granted_among(policy, Caller(user), "acme", asked)
                    assert any(found) == decision.allowed, case
                if decision:
                    (cited,) = (rule.cells() for rule in decision.trace[-1].rules)
                    assert cited in model.opening(user, kind, value, access), case
                    assert casbin_allows(cited, user, value, access), case
                    seen.update([kind, cited[1][:5], "{user}" in cited[4] and "own"])
                else:
                    seen["protected"] += "is protected" in decision.refusal.sentence
            removed = set(random.sample(sorted(lines), 8))
            added = set(random.sample(sorted(some_lines(random)), 8)) - removed - lines
            policy, lines = with_edit(policy, rules(added), rules(removed)), lines - removed | added
            assert rules_of(policy) == rules(lines | defined)
    assert all(seen[one] >= 20 for one in [*TYPES, "role:", "group", "own", "protected"]), seen
