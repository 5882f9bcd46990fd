"""A batch that an admin may make ends where its parts would, sent one by one in some order."""

import os
import random
from collections import Counter
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import permutations

import pytest

from rolegate.changes.base import Submission
from rolegate.changes.batch import ChangeMembers
from rolegate.changes.make import make_change
from rolegate.changes.members import (
    AddGroupMember,
    RemoveGroupMember,
    RemoveMember,
    SetGrant,
    SetMember,
)
from rolegate.model.callers import Caller
from rolegate.model.errors import Error, Malformed
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_transaction import RuleTransaction
from tests.support import tenants
from tests.support.policies import append
from tests.support.services import apply

ROLES = """
p, role:Manager, acme, manage
g, gail, group:admins, acme
g, gail, role:Billing, acme
g, tim, role:Viewer, acme
g2, tim, group:admins, acme, 2900-01-01
g, group:desk, role:Member, acme
g, olga, group:desk, acme
g, vera, group:desk, acme
g, lee, group:idle, acme
"""
ADDRESSES = """
p, group:desk, acme, ceo@acme.example, write
p, group:idle, acme, ceo@acme.example, read
p, sam, acme, ceo@acme.example, write
"""
CALLERS = [*map(Caller, ("olga", "adam", "tia", "tim", "gail")), Caller("ann", groups=["admins"])]
USERS = ["olga", "adam", "mina", "vera", "lee", "sam", "zoe"]
GROUPS = ["admins", "desk", "idle"]
ENDS = [None, None, datetime(2800, 1, 1, tzinfo=UTC)]
PATTERNS = ["ceo@acme.example", "help@acme.example", "*@acme.example"]


def random_batch(rng, caller):
    """Its changes are about few subjects, so that they bear on each other."""
    users, groups = [caller.user, *rng.sample(USERS, 2)], rng.sample(GROUPS, 2)
    users = rng.sample(users, rng.choice([1, 2]))
    changes = []
    for _ in range(rng.choice([2, 2, 3])):
        user, group = rng.choice(users), rng.choice(groups)
        subject = rng.choice([user, user, f"group:{group}"])
        roles = rng.sample(["Owner", "Admin", "Manager", "Member", "Viewer", "Billing"], 2)
        ends = {role: rng.choice(ENDS) for role in roles[: rng.choice([0, 1, 1, 1, 2])]}
        access = rng.choice(["read", "write", None, None])
        kinds = [
            SetMember("acme", subject, ends),
            SetGrant("acme", subject, "address", rng.choice(PATTERNS), access),
            AddGroupMember("acme", user, group, rng.choice(ENDS)),
            RemoveGroupMember("acme", user, group),
            RemoveMember("acme", subject),
        ]
        changes += rng.choices(kinds, [3, 3, 2, 1, 1])
    return changes


@pytest.fixture
def outcome(tmp_path):
    """`outcome(changes, caller, known_only)` is the rules after those that succeed, if any do."""
    folder = tenants.write(tmp_path / "policy")
    append(folder / "roles.csv", ROLES)
    append(folder / "addresses.csv", ADDRESSES)

    @contextmanager
    def rolled_back():
        with database.writing(Lock.RULES) as connection:
            connection.exec_driver_sql("SAVEPOINT trial")
            yield lambda: RuleTransaction(connection, Author("Test", "admin"))
            connection.exec_driver_sql("ROLLBACK TO trial")

    def outcome(changes, caller, known_only=False):
        with rolled_back() as transaction:
            made = 0
            for one in changes:
                with suppress(Error):
                    make_change(
                        transaction(), Submission(one, caller, known_people_only=known_only)
                    )
                    made += 1
            return transaction().whole_workspace("acme")[0] if made else None

    with Database(apply(f"sqlite:///{tmp_path}/rules.db", folder)) as database:
        yield outcome


def test_a_batch_reaches_only_what_its_parts_can(outcome):
    rng, seen = random.Random(31), Counter()
    for _ in range(4000 if os.environ.get("SOAK") else 400):
        caller, known_only = rng.choice(CALLERS), rng.random() < 0.3
        parts = random_batch(rng, caller)
        try:
            batch = ChangeMembers("acme", parts)
        except Malformed:
            continue
        rules = outcome([batch], caller, known_only)
        seen[rules is not None] += 1
        if rules is not None:
            in_turn = (outcome(order, caller, known_only) for order in permutations(parts))
            assert rules in in_turn, (caller, parts)
    assert min(seen[True], seen[False]) > 40, seen


@pytest.mark.parametrize(
    ("user", "parts"),
    [
        # mina's own address would pay for the group's.
        ("adam", [SetGrant("acme", "mina", "address", "ceo@acme.example", None),
                  AddGroupMember("acme", "mina", "desk", None)]),
        # Each takes what the other needs.
        ("gail", [SetMember("acme", "gail", {"Viewer": None}),
                  SetMember("acme", "group:admins", {"Billing": None})]),
        # tim could add nobody for good before the group is demoted, and nobody at all after it.
        ("tim", [SetMember("acme", "group:admins", {"Viewer": None}),
                 AddGroupMember("acme", "zoe", "admins", None)]),
    ],
)  # fmt: skip
def test_parts_that_no_order_allows_are_refused_together(outcome, user, parts):
    wanted = outcome([ChangeMembers("acme", parts)], None)
    assert wanted
    assert wanted not in (outcome(order, Caller(user)) for order in permutations(parts))
    assert outcome([ChangeMembers("acme", parts)], Caller(user)) is None
