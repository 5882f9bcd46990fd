"""A shop's policy, with numbers, {user}, grants to roles, protections, a limit and an approval."""

from rolegate.client import Caller
from tests.support.services import apply

CATALOG = """\
groups = true

[permissions]
refund = "Make refunds"
approve = "Approve refunds"
read = "Read files"
manage = "Manage the shop"

[objects]
amount = "number"
owner = "name"
file = { type = "path", protected = ["/srv/payroll/**"] }

[admin]
owner_role = "Owner"
view = "manage"
members = "manage"
roles = "manage"
credentials = "manage"
audit = "manage"

[tools.refund]
requires = ["refund"]
objects = { amount = "amount:write" }
approval = { by = "approve", over = { amount = 100 } }

[tools.tip]
requires = ["refund"]
approval = { by = "approve", over = { cents = 500 } }

[tools.open]
requires = ["read"]
objects = { path = "file:read" }
limit = ["2/hour", "1000/day"]
"""
ROLES = """\
p, role:Owner, *, *
p, role:Clerk, *, refund
p, role:Clerk, *, read
g, role:Senior, role:Clerk, *
p, role:Senior, *, approve
g, olga, role:Owner, acme
g, kim, role:Clerk, acme
g, lee, role:Clerk, acme
g, sam, role:Senior, acme
g, gus, role:Senior, globex
"""
OBJECTS = """\
p, role:Owner, *, amount, 0..5000, write
p, role:Owner, *, file, *, write
p, role:Owner, *, owner, *, write
p, role:Clerk, *, amount, <=500, write
p, role:Clerk, *, file, /home/{user}/**, write
p, role:Clerk, *, owner, {user}, write
p, kim, acme, file, /srv/**, read
"""


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "catalog.toml").write_text(CATALOG)
    (folder / "roles.csv").write_text(ROLES)
    (folder / "objects.csv").write_text(OBJECTS)
    return folder


def settings(home):
    """The arguments of an engine that has this policy in a new database."""
    database = apply(f"sqlite:///{home}/rolegate.db", write(home / "policies"))
    return {"database": database, "rules": "database", "timeout": 60}


def refund(engine, caller="kim", amount=250, **arguments):
    caller = Caller(caller) if isinstance(caller, str) else caller
    return engine.check(caller, "acme", "refund", {"amount": amount} | arguments)
