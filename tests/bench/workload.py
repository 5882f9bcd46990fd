"""A seeded policy, and the requests that every server is asked about it."""

from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import NamedTuple

PERMISSIONS = [f"area{n // 2}:{('read', 'write')[n % 2]}" for n in range(30)]
# How many permissions each role has. Which ones they are differs by workspace.
ROLES = {"Admin": 26, "Member": 18, "Support": 10, "Viewer": 6}
RULES_IN_A_WORKSPACE = 100
ARGUMENT = "mailbox"

# What a request sets out to be, in a hundred. Only the oracle says what its answer is.
MIX = {
    "allowed": 70,
    "missing_permission": 12,
    "address_not_granted": 6,
    "not_a_member": 4,
    "missing_scope": 4,
    "unknown_tool": 2,
    "address_required": 1,
    "invalid_address": 1,
}


class Tool(NamedTuple):
    requires: tuple[str, ...]  # none for a public tool
    access: str | None  # to the address in ARGUMENT, if it takes one


class Check(NamedTuple):
    user: str
    workspace: str
    tool: str
    address: str | None = None
    scopes: tuple[str, ...] | None = None
    groups: tuple[str, ...] = ()  # asserted
    token: str = ""  # a secret, which is sent in place of the user


class Rights(NamedTuple):
    """All that someone holds in a workspace."""

    permissions: frozenset[str]
    addresses: dict[str, str]  # the access to each pattern


@dataclass
class Member:
    role: str
    addresses: dict[str, str]  # the access to each


@dataclass
class Workspace:
    roles: dict[str, frozenset[str]]
    members: dict[str, Member]


def _tool(number):
    if number >= 58:
        return Tool((), None)
    requires = {PERMISSIONS[number % 30], PERMISSIONS[number // 3 if number > 45 else number % 30]}
    return Tool(tuple(sorted(requires)), (None, "read", None, "write", None)[number % 5])


TOOLS = {f"tool{number}": _tool(number) for number in range(60)}


class Workload:
    def __init__(self, workspaces, members=10, seed=1):
        self.seed = seed
        random = Random(seed)
        self.workspaces = {f"w{n}": _workspace(random, n, members) for n in range(workspaces)}
        self.people = [(u, w) for w, place in self.workspaces.items() for u in place.members]

    def add_crowd(self, members):
        """One more workspace, named "crowd", which is not among `people`."""
        self.workspaces["crowd"] = _workspace(Random(self.seed), len(self.workspaces), members)

    def write(self, folder):
        """As a policy folder."""
        folder.mkdir(parents=True)
        files = {
            "catalog.toml": self._catalog(),
            "roles.csv": self._role_lines(),
            "addresses.csv": self._address_lines(),
        }
        for name, lines in files.items():
            (folder / name).write_text("".join(f"{line}\n" for line in lines))
        return folder

    def member(self, user, workspace):
        place = self.workspaces.get(workspace)
        return place and place.members.get(user)

    def rights(self, user, workspace, groups=()):
        """None for a non-member. No group holds anything in this workload."""
        member = self.member(user, workspace)
        return member and Rights(self.workspaces[workspace].roles[member.role], member.addresses)

    def tools_of(self, user, workspace, groups=()):
        """The tools, beyond the public ones, that a member's roles reach."""
        held = self.rights(user, workspace, groups).permissions
        return [name for name, t in TOOLS.items() if t.requires and held.issuperset(t.requires)]

    def checks(self, count, draw=""):
        """All different. Each `draw` gives others."""
        random, found = Random(f"{self.seed} {draw}"), {}
        for aim in random.choices(list(MIX), list(MIX.values()), k=count):
            tries = (self._check(random, aim, *random.choice(self.people)) for _ in range(1000))
            found[next(check for check in tries if check and check not in found)] = None
        return list(found)

    def askers(self, count, draw=""):
        """Different members, each with their workspace."""
        return Random(f"{self.seed} {draw}").sample(self.people, min(count, len(self.people)))

    def every_address(self):
        """Checks that put each grant to each use that its holder's role has for it."""
        for user, workspace in self.people:
            tools = {TOOLS[name].access: name for name in self.tools_of(user, workspace)}
            for pattern in self.rights(user, workspace).addresses:
                address = _covered(pattern, "anyone")
                yield from (Check(user, workspace, tools[a], address) for a in tools if a)

    def every_role(self):
        """One holder of each role in each workspace."""
        for name, place in self.workspaces.items():
            yield from ((user, name) for user in islice(place.members, len(ROLES)))

    def _check(self, random, aim, user, workspace, groups=()):
        names = self.tools_of(user, workspace, groups)
        if aim == "missing_permission":
            names = [name for name, tool in TOOLS.items() if tool.requires and name not in names]
        elif "address" in aim:
            names = [name for name in names if TOOLS[name].access]
        elif aim == "allowed":
            names += [name for name, tool in TOOLS.items() if not tool.requires]
        if not names:
            return None
        tool = TOOLS[name := random.choice(names)]

        address = scopes = None
        if tool.access:
            grants = self.rights(user, workspace, groups).addresses
            usable = [a for a, access in grants.items() if access in (tool.access, "write")]
            others = [a for a in grants if a not in usable] + [f"ceo@{workspace}.example"]
            address = random.choice(others if aim == "address_not_granted" else usable)
            if "*" in address:
                address = _covered(address, f"guest{random.randrange(100)}")
        if aim == "missing_scope":
            scopes = tuple(p for p in random.sample(PERMISSIONS, 5) if p not in tool.requires)
        elif random.random() < 0.1:
            scopes = tuple(sorted({*random.sample(PERMISSIONS, 4), *tool.requires}))
        check = Check(user, workspace, name, address, scopes, groups)

        if aim == "not_a_member":
            return check._replace(user=random.choice(self.people)[0])
        if aim == "unknown_tool":
            return check._replace(tool=f"{name}Old")
        if aim == "address_required":
            return check._replace(address=None)
        if aim == "invalid_address":
            return check._replace(address=address.partition("@")[0])
        return check

    def _catalog(self):
        yield "[permissions]"
        for permission in PERMISSIONS:
            area, access = permission.split(":")
            yield f'"{permission}" = "{access.title()} {area}"'
        for name, tool in TOOLS.items():
            yield f"[tools.{name}]"
            yield f"requires = {list(tool.requires)}" if tool.requires else "public = true"
            if tool.access:
                yield f'addresses = {{ {ARGUMENT} = "{tool.access}" }}'

    def _holders(self, workspace):
        return self.workspaces[workspace].members

    def _role_lines(self):
        for name, place in self.workspaces.items():
            for role, permissions in place.roles.items():
                yield from (f"p, role:{role}, {name}, {p}" for p in sorted(permissions))
            for user, member in place.members.items():
                yield f"g, {user}, role:{member.role}, {name}"

    def _address_lines(self):
        for name in self.workspaces:
            for who, holder in self._holders(name).items():
                yield from (f"p, {who}, {name}, {a}, {how}" for a, how in holder.addresses.items())


def _covered(pattern, name):
    """An address that the pattern covers."""
    return f"{name}@elsewhere.example" if pattern == "*" else pattern.replace("*", name)


def _workspace(random, number, size):
    roles = {role: frozenset(random.sample(PERMISSIONS, n)) for role, n in ROLES.items()}
    domain, members = f"w{number}.example", {}
    for seat in range(size):
        addresses = {
            f"person{seat}@{domain}": "write",
            f"team{random.randrange(3)}@{domain}": random.choice(("read", "write")),
            f"archive@{domain}": "read",
        }
        members[f"user-{number}-{seat}"] = Member(list(ROLES)[seat % len(ROLES)], addresses)
    return Workspace(roles, members)
