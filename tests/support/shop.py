"""A shop's policy, with numbers, optional paths, limits and approvals for a front end to obey."""

CATALOG = """\
[permissions]
use = "Use"
approve = "Approve"

[objects]
amount = "number"
file = "path"
order = "name"

[tools.search]
requires = ["use"]
objects = { "path?" = "file:read" }

[tools.pay]
requires = ["use"]
objects = { amount = "amount:write" }

[tools.mail]
requires = ["use"]
objects = { "path?" = "file:read" }
limit = "2/hour"

[tools.refund]
requires = ["use"]
objects = { amount = "amount:write", "path?" = "file:read" }
approval = { by = "approve" }

[tools.export]
requires = ["use"]
approval = { by = "approve" }

[tools.wizard]
requires = ["use"]
limit = "2/hour"

[tools.relay]
requires = ["use"]

[tools.page]
requires = ["use"]

[prompts.review]
requires = ["use"]
objects = { "path?" = "file:read" }
limit = "2/hour"

[resources."report://{year}"]
requires = ["use"]
limit = "1/hour"
"""
ROLES = """\
p, role:Clerk, *, use
p, role:Approver, *, approve
g, mina, role:Clerk, acme
g, abe, role:Approver, acme
"""
OBJECTS = """\
p, mina, acme, amount, <=500, write
p, mina, acme, file, /srv/**, read
p, mina, acme, order, 7, read
p, mina, acme, order, true, read
p, mina, acme, order, eu/*, read
"""


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "catalog.toml").write_text(CATALOG)
    (folder / "roles.csv").write_text(ROLES)
    (folder / "objects.csv").write_text(OBJECTS)
    (folder / "addresses.csv").write_text("p, mina, acme, *@acme.example, read\n")
    return folder
