"""A policy with a range, {user}, grants to roles, protected patterns, a limit and an approval."""

CATALOG = """\
groups = true

[permissions]
use = "Use"
approve = "Approve refunds"
export = "Export"

[objects]
amount = "number"
force = "name"
file = { type = "path", protected = ["/srv/payroll/**"] }

[tools.read]
requires = ["use"]
objects = { "path?" = "file:read" }

[tools.push]
requires = ["use"]
objects = { force = "force:write" }

[tools.mail]
requires = ["use"]
limit = "2/hour"

[tools.refund]
requires = ["use"]
objects = { amount = "amount:write" }
approval = { by = "approve", over = { amount = 100 } }

[tools.payout]
requires = ["use"]
approval = { by = "approve", over = { total = 10 } }
"""
ROLES = """\
p, role:Clerk, *, use
g, role:Manager, role:Clerk, *
p, role:Manager, *, approve
g, kim, role:Clerk, acme
g, mina, role:Clerk, acme
g, olga, role:Manager, acme
"""
OBJECTS = """\
p, role:Clerk, *, amount, 0..500, write
p, role:Clerk, *, file, /home/{user}/**, write
p, role:Clerk, *, force, false, write
p, role:Manager, acme, file, /srv/**, read
"""


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    texts = {
        "catalog.toml": CATALOG,
        "roles.csv": ROLES,
        "objects.csv": OBJECTS,
        "addresses.csv": "",
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    return folder
