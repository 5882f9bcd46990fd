"""Random policies over so few names that every question about them can be asked."""

from itertools import combinations, product

from hypothesis import strategies as st

from rolegate.decision.compiler import compile_policy
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.rules import Grant, Inclusion, Membership, PermissionGrant
from rolegate.model.selection import Selection
from rolegate.store.shipped import enforcers

USERS = ["ana", "bo", "cy"]
WORKSPACES = ["acme", "globex"]
ROLES = ["A", "B", "C"]
PERMISSIONS = ["x", "y", "z"]
TOOLS = ["t", "u", "v"]
PATTERNS = ["*", "*@a.example", "*@b.example", "1@a.example", "2@a.example", "1@b.example"]
# One for each way in which the patterns can cover an address.
ADDRESSES = [*PATTERNS[3:], "9@a.example", "9@b.example", "9@c.example"]
ACCESS = ["read", "write"]

_ANYWHERE = [*WORKSPACES, "*"]
_KINDS_OF_RULE = [
    [PermissionGrant(*cells) for cells in product(ROLES, _ANYWHERE, [*PERMISSIONS, "*"])],
    [Inclusion(*pair, where) for pair in combinations(ROLES, 2) for where in _ANYWHERE],
    [Membership(*cells) for cells in product(USERS, ROLES, WORKSPACES)],
    [Grant(*cells) for cells in product(USERS, WORKSPACES, ["address"], PATTERNS, ACCESS)],
]
_KINDS_OF_MISTAKE = [
    [PermissionGrant(*cells) for cells in product("aDd", _ANYWHERE, "xq")],
    [Inclusion(*cells) for cells in product("ABCDd", "ABCDd", _ANYWHERE)],
]

# Hypothesis's own sets are mostly near empty, and then nobody has anything.
seeds = st.integers(0, 2**32)


def some_rules(random):
    """Some may name a role that their workspace lacks, and so be invalid."""
    return {
        rule
        for kind, most in zip(_KINDS_OF_RULE, (7, 2, 7, 16), strict=True)
        for rule in random.sample(kind, random.randint(most // 2, most))
    }


def edited(random, rules, invalid=False):
    """`rules` with a few added or taken away. If `invalid`, also cycles and roles in wrong case."""
    kinds = _KINDS_OF_RULE + _KINDS_OF_MISTAKE * invalid
    flips = {random.choice(random.choice(kinds)) for _ in range(random.randint(0, 3))}
    return (rules ^ flips) - {rule for rule in sorted(rules, key=str) if random.random() < 0.05}


def some_catalog(random):
    def section():
        return {
            name: Entry(
                name,
                tuple(random.sample(PERMISSIONS, random.randint(0, 2))),
                tuple((a, random.choice(ACCESS)) for a in ("from", "box") if random.random() < 0.4),
            )
            for name in TOOLS
            if random.random() < 0.8
        }

    return Catalog({name: name.upper() for name in PERMISSIONS}, section(), section())


def build(catalog, rules):
    return compile_policy(catalog, rules, enforcers())


def rules_of(policy):
    """Those that are in force."""
    return set(policy.rules_in(Selection(dict.fromkeys(["*", *policy.workspaces]))))
