"""A seeded policy in which groups hold the roles and the folders, and requests about it.

One workspace has 500 people and 200 groups, which hold its roles and its 1,000 grants of folders,
or 100,000 in the larger policy. A check asserts 50 of the groups and names two paths, and a fifth
of these checks are refused.
"""

from random import Random
from typing import NamedTuple

WORKSPACE = "acme"
GROUPS, ASSERTED, PEOPLE = 200, 50, 500
REFUSED = 0.2  # the share of the requests that set out to be
CATALOG = """\
groups = true
[permissions]
use = "Use"
manage = "Manage"
[objects]
file = "path"
recipient = "address"
site = "url"
[tools]
status = { requires = ["use"] }
purge = { requires = ["manage"] }
copy = { requires = ["use"], objects = { source = "file:read", destination = "file:write" } }
share = { requires = ["use"], objects = { url = "site:read", to = "recipient:write" } }
"""


class Call(NamedTuple):
    user: str
    tool: str
    groups: tuple[str, ...] = ()
    arguments: dict[str, str] | None = None


class Company:
    """Every group has one of four roles, and `folders` grants. People have a role of their own."""

    def __init__(self, folders, seed):
        self._seed = seed
        self._people = {f"user-{n}" for n in range(PEOPLE)}
        self._folders = {
            f"team-{group}": [f"/projects/{group}-{n}" for n in range(folders)]
            for group in range(GROUPS)
        }
        self._owners = {f: group for group, folders in self._folders.items() for f in folders}

    def write(self, folder):
        roles = [f"p, role:R{n}, *, use" for n in range(4)] + ["p, role:Admin, *, manage"]
        subjects = [*sorted(self._people), *(f"group:{name}" for name in self._folders)]
        roles += [f"g, {who}, role:R{n % 4}, {WORKSPACE}" for n, who in enumerate(subjects)]
        grants = [(group, "file", f"{path}/**") for path, group in self._owners.items()]
        grants += [("team-0", "site", "https://*.acme.example")]
        grants += [("team-0", "recipient", "*@acme.example")]
        objects = [f"p, group:{g}, {WORKSPACE}, {kind}, {what}, write" for g, kind, what in grants]
        (folder / "catalog.toml").write_text(CATALOG)
        for name, lines in {"roles": roles, "addresses": ["# None."], "objects": objects}.items():
            (folder / f"{name}.csv").write_text("\n".join([*lines, ""]))
        return folder

    def plain(self, count):
        """With no groups and no arguments."""
        random, people = Random(self._seed), sorted(self._people)
        tools = random.choices(["status", "purge"], [1 - REFUSED, REFUSED], k=count)
        return [Call(random.choice(people), tool) for tool in tools]

    def grouped(self, count):
        """By people whom no rule names. The policy knows every one of their groups."""
        random, calls = Random(self._seed), []
        for n in range(count):
            *own, other = random.sample(list(self._folders), ASSERTED + 1)
            teams = random.choice(own), other if random.random() < REFUSED else random.choice(own)
            source, destination = (f"{random.choice(self._folders[t])}/docs/{n}.txt" for t in teams)
            arguments = {"source": source, "destination": destination}
            calls.append(Call(f"guest-{n}", "copy", tuple(own), arguments))
        return calls

    def verdict(self, call):
        """The right answer, worked out with nothing of rolegate or Casbin."""
        if call.user not in self._people and self._folders.keys().isdisjoint(call.groups):
            return "not_a_member"
        if call.tool == "purge":
            return "missing_permission"
        holders = map(self._holder, (call.arguments or {}).values())
        return "allowed" if set(holders) <= set(call.groups) else "object_not_granted"

    def _holder(self, value):
        if value.startswith("/"):
            return self._owners.get("/".join(value.split("/")[:3]))
        return "team-0" if value.endswith((".acme.example", "@acme.example")) else None
