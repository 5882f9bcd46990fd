"""Admins make random changes among ranges, {user}, protections and grants to roles.

What anyone can reach is read from `decide`, before and after. It knows nothing of admins' limits.
"""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import product

import pytest

from rolegate.changes import members, roles
from rolegate.changes.base import Submission
from rolegate.changes.make import make_change
from rolegate.decision.compiler import compile_policy
from rolegate.decision.decide import decide
from rolegate.model.callers import Caller
from rolegate.model.decision import Refused
from rolegate.model.errors import Error
from rolegate.model.request import ObjectAccess, Request
from rolegate.model.rules import (
    Definition,
    Grant,
    GroupMembership,
    Inclusion,
    Membership,
    PermissionGrant,
    RoleGrant,
    line_of,
)
from rolegate.store.shipped import enforcers
from rolegate.store.sql import rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_transaction import RuleTransaction
from tests.support.services import apply

CATALOG = """\
groups = true
[permissions]
use = "Use"
manage = "Manage"
bill = "Pay"
[objects]
file = { type = "path", protected = ["/srv/payroll/**", "/srv/payroll/ceo/**"] }
branch = { type = "name", protected = ["main", "release/*"] }
amount = "number"
drive = "windows-path"
site = { type = "url", protected = ["https://hr.a.example"] }
[admin]
owner_role = "Owner"
members = "manage"
roles = "manage"
[tools.use]
requires = ["use"]
[tools.pay]
requires = ["bill"]
"""
ROLES = """\
p, role:Owner, *, *
p, role:Admin, *, use
p, role:Admin, *, manage
p, role:Member, *, use
p, role:A, acme, use
g, olga, role:Owner, acme
g, kim, role:Admin, acme
g, payroll, role:Admin, acme
"""
ADMINS = ["kim", "payroll"]  # the second id is that of a protected folder
USERS = [*ADMINS, "bob", "olga"]
SUBJECTS = [*USERS, "group:ops"]
LESSER = ["Member", "A", "B"]  # B does not exist at first, though rows may name it
SHARED_LINK = Inclusion("Via", "B", "*")  # so Via comes into being with B
END = datetime(2900, 1, 1, tzinfo=UTC)
INSTANTS = [None, END + timedelta(days=1)]
# In each family: some patterns, and values that tell them apart.
FAMILIES = [
    ("amount", "0..500 0..501 -1..5 5..100 500 *", "-1 5 500 501 1000"),
    ("branch", "* main MAIN release/* release/1 {user} kim", "main release/1 release/2 kim bob x"),
    (
        "file",
        "/home/{user}/** /home/{user}/docs/** /home/kim/** /home/kim/docs/** /home/bob/** /home/**",
        "/home/kim/a /home/kim/docs/a /home/bob/a /home/bob/docs/a /home/ghost/docs/a",
    ),
    (
        "file",
        "/srv/** /srv/{user}/** /srv/payroll/** /srv/PAYROLL/x /srv/payroll/ceo/** *",
        "/srv/x/a /srv/bob/a /srv/payroll/a /srv/PAYROLL/x /srv/payroll/ceo/a /etc",
    ),
    (
        "drive",
        "* D:/** D:/{user}/** //nas/** //nas/{user}/** //{user}/a/**",
        "D:/a D:/bob/a //nas/bob/a //bob/a/b",
    ),
    (
        "site",
        "* https://*.a.example https://hr.a.example https://b.a.example https://b.a.example:*",
        "https://hr.a.example https://b.a.example https://b.a.example:8443 https://c.example",
    ),
]


class World:
    """Draws lines and changes from one family, so that they often bear on each other."""

    def __init__(self, chance):
        self.chance, self.pick = chance, chance.choice
        self.kind, patterns, values = self.pick(
            FAMILIES + FAMILIES[2:4] * 2
        )  # paths have the most cases
        self.patterns = patterns.split()
        uses = product(values.split(), ("read", "write"))
        self.uses = [ObjectAccess(self.kind, *use) for use in uses]

    def grant(self):
        return self.kind, self.pick(self.patterns), self.pick(["read", "write", "write"])

    def end(self):
        return self.pick([None, None, END])

    def lines(self):
        pick = self.pick
        found = {Grant(admin, "acme", *self.grant()) for admin in ADMINS}
        found.add(RoleGrant("Via", "*", *self.grant()))
        for _ in range(self.chance.randint(2, 4)):
            role = pick([*LESSER, "Admin"])
            found |= {
                Grant(pick(SUBJECTS), "acme", *self.grant()),
                RoleGrant(role, pick(["acme", "acme", "*"]), *self.grant()),
                Membership(pick(SUBJECTS), pick(LESSER), "acme", self.end()),
            }
        optional = [
            GroupMembership(pick(USERS), "ops", "acme", self.end()),
            GroupMembership("olga", "ops", "acme"),
            Membership("group:ops", "A", "acme"),
            Inclusion(pick(["Owner", "A"]), pick(["Member", "B"]), "acme"),
            PermissionGrant("B", "acme", "use"),
            SHARED_LINK,
        ]
        return found | {line for line in optional if self.chance.random() < 0.4}

    def change(self, rules):
        pick, role, other = self.pick, *self.chance.sample(LESSER, 2)
        if self.chance.random() < 0.25:
            return members.SetGrant("acme", "bob", *self.grant())
        includes, offer = pick([[], [other]]), pick([[], [self.grant()]])
        lines = sorted(rules, key=line_of)
        granted = [one for one in lines if isinstance(one, Grant | RoleGrant)]
        old = pick(granted or [Grant("bob", "acme", *self.grant())])
        revoke = roles.SetRoleGrant if isinstance(old, RoleGrant) else members.SetGrant
        timed = [one for one in lines if isinstance(one, Membership) and one.until]
        brief = pick(timed or [Membership("bob", role, "acme")])
        return pick(
            [
                members.SetGrant("acme", pick(SUBJECTS), *self.grant()),
                roles.SetRoleGrant("acme", f"role:{role}", *self.grant()),
                revoke("acme", old.cells()[1], old.kind, old.pattern, pick([None, None, "read"])),
                members.SetMember("acme", pick(["bob", *SUBJECTS[2:]]), {role: pick([None, END])}),
                members.SetMember("acme", "group:ops", {role: self.end()}),
                members.SetMember("acme", brief.user, {brief.role: None}),
                members.RemoveMember("acme", "group:ops"),
                members.AddGroupMember("acme", "bob", "ops", self.end()),
                members.Join("acme", "bob", [(role, self.end())], [], offer),
                roles.CreateRole("acme", "B", ["use"], pick([[], ["A"], ["Member"]])),
                roles.UpdateRole("acme", role, ["use"], includes, in_addition=True),
                roles.DeleteRole("acme", role, other),
            ]
        )


class State:
    def __init__(self, catalog, rules, uses):
        self.catalog, self.rules, self.uses = catalog, rules, uses
        self.policy = compile_policy(catalog, rules, enforcers())
        self.reach = cache(self._reach)

    def _reach(self, user, at):
        policy, caller = replace(self.policy, at=at), Caller(user)
        return {u for u in self.uses if decide(policy, Request(caller, "acme", "use", {}, [u]))}

    def with_lines(self, user, lines):
        """The state in which a user has only these lines."""
        others = {r for r in self.rules if isinstance(r, Definition) or r.user != user}
        return State(self.catalog, others | {replace(r, user=user) for r in lines}, self.uses)

    def within_reach(self, admin, user, uses, at):
        """The admin reaches them, or would with the user's id. That is what {user} hands on."""
        if not (rest := uses - self.reach(admin, at)):
            return True
        own = [r for r in self.rules if not isinstance(r, Definition) and r.user == admin]
        return rest <= self.with_lines(user, own).reach(user, at)


def require_within_reach(admin, before, after):
    pairs = [(user, before, after) for user in USERS]
    if any(isinstance(line, Definition) for line in before.rules ^ after.rules):
        for role in (*LESSER, "Via"):  # which may have no members yet
            line = [Membership("", role, "acme")]
            pairs.append(("ghost", *(one.with_lines("ghost", line) for one in (before, after))))
    for (user, old, new), at in product(pairs, INSTANTS):
        gained = new.reach(user, at) - old.reach(user, at)
        assert before.within_reach(admin, user, gained, at), f"{user} gains {gained}"
    lost = before.reach("olga", None) - after.reach("olga", None)
    assert before.within_reach(admin, "olga", lost, None), f"the owner loses {lost}"


def run(connection, seed, outcomes):
    world, catalog = World(random.Random(seed)), rule_tables.stored_catalog(connection)
    rule_tables.add_rules(connection, world.lines())
    state = State(catalog, set(rule_tables.read_rules(connection)), world.uses)
    for _ in range(8):
        admin, change, before = world.pick(ADMINS), world.change(state.rules), state
        transaction = RuleTransaction(connection, Author("Test", "admin"))
        try:
            if not make_change(transaction, Submission(change, Caller(admin))).changed:
                continue
        except Refused:
            outcomes[type(change), "refused"] += 1
            continue
        except Error:
            continue
        outcomes[type(change), "changed"] += 1
        state = State(catalog, set(rule_tables.read_rules(connection)), world.uses)
        try:
            require_within_reach(admin, before, state)
        except AssertionError as error:
            lines = sorted(map(line_of, before.rules))
            error.add_note("\n".join([f"seed {seed}: {admin} makes {change}", *lines]))
            raise


class RollBack(Exception):
    pass


@pytest.mark.parametrize("seeds", [120, pytest.param(600, marks=pytest.mark.soak)])
def test_no_admin_gives_or_takes_from_an_owner_what_they_cannot_reach(tmp_path, seeds):
    (folder := tmp_path / "policy").mkdir()
    (folder / "catalog.toml").write_text(CATALOG)
    (folder / "roles.csv").write_text(ROLES)
    outcomes = Counter()
    with Database(apply(f"sqlite:///{tmp_path}/rules.db", folder)) as database:
        for seed in range(seeds):
            with suppress(RollBack), database.writing(Lock.RULES) as connection:
                run(connection, seed, outcomes)
                raise RollBack
    kinds = {kind for kind, _ in outcomes}
    assert len(kinds) == 9
    assert all(outcomes[kind, how] for kind in kinds for how in ("changed", "refused")), outcomes
