"""The workload with included roles, wildcards, groups, keys and app tokens.

Each role includes the one below it, and two roles are shared by all workspaces. Three members in
ten are in a stored group, and half of the checks by users assert three groups. Every member has a
key and an app token, half of them with scopes. Those of 200 members are in use, and 2% of checks
carry an expired or unknown key.
"""

from datetime import UTC, datetime
from functools import cache
from random import Random
from typing import NamedTuple

from tests.bench.workload import MIX, PERMISSIONS, ROLES, Member, Rights, Workload

CALLERS = {"user": 40, "key": 38, "app": 20, "expired": 1, "unknown": 1}  # in a hundred checks
ACTIVE = 200  # the people whose keys and apps are in use
CHAIN = sorted(ROLES, key=ROLES.get)  # each role includes the one before
SHARED = "Viewer", "Owner"  # defined once, for every workspace
PAST, FUTURE = (datetime(year, 1, 1, tzinfo=UTC) for year in (2020, 2100))


class Token(NamedTuple):
    kind: str  # "key" or "app"
    user: str
    workspace: str
    scopes: tuple[str, ...] | None
    ends: datetime | None


class RichWorkload(Workload):
    """It has ten members in each workspace, and is never edited."""

    def __init__(self, workspaces, seed=1):
        super().__init__(workspaces, seed=seed)
        self.rights = cache(self._rights)
        random = Random(f"{seed} rich")
        self._viewer = frozenset(random.sample(PERMISSIONS, ROLES["Viewer"]))
        self.groups = {}  # by workspace, then by name: each holds what a Member does
        self._stored = {}  # the groups that a line puts a user in
        for name in self.workspaces:
            self._enrich(name, random)

        self.active = random.sample(self.people, min(ACTIVE, len(self.people)))
        self.tokens, self._secrets = {}, {}
        for person in self.people:
            scopes = tuple(random.sample(PERMISSIONS, 27)) if random.random() < 0.5 else None
            self._issue("key", Token("key", *person, scopes, None), random)
            self._issue("app", Token("app", *person, scopes, FUTURE), random)
            if person in self.active:
                self._issue("expired", Token("key", *person, None, PAST), random)

    def checks(self, count, draw="", callers=CALLERS):
        """Each `draw` gives others."""
        random, checks = Random(f"{self.seed} {draw}"), []
        for caller in random.choices(list(callers), list(callers.values()), k=count):
            if caller != "user":
                checks.append(self.carrying(caller, self._by_someone_active(random)))
                continue
            groups = ()
            if random.random() < 0.5:
                groups = ("everyone", f"office-{random.randrange(20)}")
                groups += (random.choice(["support", "leads", "billing"]),)
            checks.append(self._draw(random, self.people, groups))
        return checks

    def every_role(self):
        """Groups give several members roles that no other has."""
        return self.people

    def by_active_people(self, count, draw=""):
        """As plain users, with no scopes or asserted groups."""
        random = Random(f"{self.seed} {draw}")
        return [self._by_someone_active(random) for _ in range(count)]

    def carrying(self, kind, check):
        """The same check with its user's token. One that they do not have is an unknown secret."""
        return check._replace(token=self._secrets.get((kind, check.user), "rgk_" + "x" * 43))

    def _by_someone_active(self, random):
        return self._draw(random, self.active)._replace(scopes=None)

    def _draw(self, random, people, groups=()):
        while True:
            (aim,) = random.choices(list(MIX), list(MIX.values()))
            if check := self._check(random, aim, *random.choice(people), groups):
                return check

    def _rights(self, user, workspace, groups=()):
        if (place := self.workspaces.get(workspace)) is None:
            return None
        known = self.groups[workspace]
        holders = [
            known[g] for g in (*self._stored.get((user, workspace), ()), *groups) if g in known
        ]
        holders += filter(None, [place.members.get(user)])
        permissions, addresses = frozenset(), {}
        for holder in holders:
            permissions |= place.roles[holder.role] if holder.role else frozenset()
            addresses |= {
                a: how for a, how in holder.addresses.items() if addresses.get(a) != "write"
            }
        return Rights(permissions, addresses) if holders else None

    def _enrich(self, name, random):
        place, held = self.workspaces[name], self._viewer
        for role in CHAIN:
            others = [p for p in PERMISSIONS if p not in held]
            held = place.roles[role] = held.union(random.sample(others, ROLES[role] - len(held)))
        place.roles["Owner"] = frozenset(PERMISSIONS)
        place.roles["Billing"] = frozenset(random.sample(PERMISSIONS, 4))
        domain, users = f"{name}.example", list(place.members)
        self.groups[name] = {
            "support": Member("Support", {f"help@{domain}": "write"}),
            "billing": Member("Billing", {f"invoices@{domain}": "write"}),
            "leads": Member("Member", {f"*@{domain}": "read"}),
        }
        for seat, group in {3: "support", 7: "billing", 9: "leads"}.items():
            self._stored[users[seat], name] = (group,)
        admin, owner, lead = (place.members[users[seat]] for seat in (0, 8, 9))
        admin.addresses[f"*@{domain}"] = "write"
        owner.role, owner.addresses = "Owner", {"*": "write"}
        lead.role = None  # a member only through the group

    def _issue(self, kind, token, random):
        secret = f"rg{token.kind[0]}_{random.getrandbits(172):043x}"
        self.tokens[secret], self._secrets[kind, token.user] = token, secret

    def _catalog(self):
        yield "groups = true"
        yield from super()._catalog()

    def _holders(self, workspace):
        groups = {f"group:{name}": group for name, group in self.groups[workspace].items()}
        return super()._holders(workspace) | groups

    def _role_lines(self):
        yield "p, role:Owner, *, *"
        yield from (f"p, role:Viewer, *, {permission}" for permission in sorted(self._viewer))
        for name, place in self.workspaces.items():
            includes = dict(zip(CHAIN[1:], CHAIN, strict=False))
            for role in [role for role in place.roles if role not in SHARED]:
                own = place.roles[role]
                if role in includes:
                    own -= place.roles[includes[role]]
                    yield f"g, role:{role}, role:{includes[role]}, {name}"
                yield from (f"p, role:{role}, {name}, {permission}" for permission in sorted(own))
            for who, holder in self._holders(name).items():
                if holder.role:
                    yield f"g, {who}, role:{holder.role}, {name}"
                yield from (
                    f"g, {who}, group:{g}, {name}" for g in self._stored.get((who, name), ())
                )
