"""Random policies with groups, objects and expiry, small enough to ask every question about."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import product

from rolegate.common.selectors import parse
from rolegate.model.catalog import Binding, Catalog, Entry
from rolegate.model.depth import DEPTHS
from rolegate.model.objects import TYPES
from rolegate.model.rules import Grant, GroupMembership, Membership, PermissionGrant
from tests.support import small_policies as small

USERS = ["ana", "bo"]
GROUPS = ["ops", "temps"]
ASSERTED = [(), ("ops",), ("temps",), ("ops", "temps")]
PAST, NOW, SOON, LATER = (datetime(year, 1, 1, tzinfo=UTC) for year in (2001, 2002, 2003, 2004))
KINDS = {"file": "path", "repo": "name", "site": "url"}
PATTERNS = {
    "address": ["*", "*@a.example", "1@a.example"],
    "file": ["*", "/a/**", "/a", "/a/b/**", "/a/b/c"],
    "repo": ["*", "a/*", "a", "a/b"],
    "site": ["https://*.example", "https://*.a.example", "https://a.example"],
}
# One for each way in which the patterns can cover a value.
VALUES = {
    "address": ["1@a.example", "9@a.example", "9@c.example"],
    "file": ["/z", "/a", "/a/z", "/a/b", "/a/b/c"],
    "repo": ["z", "a", "a/z", "a/b"],
    "site": ["https://a.example", "https://z.example", "https://z.a.example"],
}
# Makes every role exist, and opens no tool.
SPARE = {PermissionGrant(role, "*", "spare") for role in small.ROLES}

_SUBJECTS = [*USERS, *(f"group:{group}" for group in GROUPS)]
_ENDS = [None, None, PAST, SOON, LATER]
_KINDS_OF_RULE = [
    [PermissionGrant(*cells) for cells in product(small.ROLES, ["*", "acme"], small.PERMISSIONS)],
    [Membership(*cells) for cells in product(_SUBJECTS, small.ROLES, ["acme"], _ENDS)],
    [GroupMembership(*cells) for cells in product(USERS, GROUPS, ["acme"], _ENDS)],
    [
        Grant(subject, "acme", kind, pattern, access)
        for kind, patterns in PATTERNS.items()
        for subject, pattern, access in product(_SUBJECTS, patterns, small.ACCESS)
    ],
]


def some_rules(random):
    return SPARE | {
        rule
        for kind, most in zip(_KINDS_OF_RULE, (6, 5, 2, 20), strict=True)
        for rule in random.sample(kind, random.randint(most // 2, most))
    }


def edited(random, rules):
    """Mostly by one line, so that no other difference covers for one that is missed."""
    flips = {random.choice(random.choice(_KINDS_OF_RULE)) for _ in range(random.choice([1, 1, 4]))}
    return rules ^ flips


def some_catalog(random):
    def depth(kind):
        return random.choice(DEPTHS) if kind == "file" else "unknown"

    def entry(name):
        bound = random.sample(sorted(PATTERNS), random.randint(0, 2))
        return Entry(
            name,
            tuple(random.sample(small.PERMISSIONS, random.randint(0, 2))),
            objects=tuple(
                Binding(
                    f"{kind}?", parse(f"{kind}?"), kind, random.choice(small.ACCESS), depth(kind)
                )
                for kind in bound
            ),
            confirm=random.random() < 0.2,
            disabled="INC-1" * (random.random() < 0.1),
        )

    return Catalog(
        {name: name.upper() for name in [*small.PERMISSIONS, "spare"]},
        {name: entry(name) for name in small.TOOLS},
        groups=True,
        objects={kind: TYPES[type_] for kind, type_ in KINDS.items()},
    )


def build(catalog, rules, at=NOW):
    policy = small.build(catalog, rules)
    assert not policy.problems
    return replace(policy, at=at)
