"""A multi-tenant product's policy, in which a workspace's own admins can do every task."""

from contextlib import contextmanager

import pytest

from rolegate.client import AdminRefused
from tests.support.company import publish

CATALOG = """\
groups = true
workspace_noun = "team"

[permissions]
read = "Read"
send = "Send"
bill = "Pay"
view = "See members"
manage = "Manage members"
audit = "Audit"
delete = "Delete the team"

[objects]
file = "path"

[admin]
owner_role = "Owner"
view = "view"
members = "manage"
roles = "manage"
credentials = "manage"
audit = "audit"
delete = "delete"

[tools.open]
requires = ["read"]
objects = { path = "file:read" }

[tools.send]
requires = ["send"]
addresses = { from = "write" }

[tools.pay]
requires = ["bill"]
"""
ROLES = """\
p, role:Owner, *, *
g, role:Admin, role:Member, *
p, role:Admin, *, manage
p, role:Admin, *, audit
g, role:Member, role:Viewer, *
p, role:Member, *, send
p, role:Member, *, view
p, role:Viewer, *, read
p, role:Billing, *, bill
g, olga, role:Owner, acme
g, adam, role:Admin, acme
g, mina, role:Member, acme
g, vera, role:Viewer, acme
g, bill, role:Billing, acme
g, tia, role:Viewer, acme
g2, tia, role:Admin, acme, 2900-01-01
g, group:admins, role:Admin, acme
p, role:GlobexClerk, globex, read
g, globex-boss, role:Owner, globex
g, mina, role:GlobexClerk, globex
g, group:globex-staff, role:Viewer, globex
"""
ADDRESSES = """\
p, olga, acme, *@acme.example, write
p, adam, acme, help@acme.example, write
p, adam, acme, sales@acme.example, read
p, tia, acme, help@acme.example, write
p, mina, acme, ceo@acme.example, write
p, mina, globex, desk@globex.example, write
"""
OBJECTS = """\
p, olga, acme, file, *, write
p, adam, acme, file, /docs/**, write
p, mina, globex, file, /globex/**, read
"""


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "catalog.toml").write_text(CATALOG)
    for name, text in (("roles", ROLES), ("addresses", ADDRESSES), ("objects", OBJECTS)):
        (folder / f"{name}.csv").write_text(text)
    return folder


def install(service):
    write(service.policies)
    return publish(service)


@contextmanager
def refused(code, words=""):
    with pytest.raises(AdminRefused) as caught:
        yield caught
    message = str(caught.value)
    assert (caught.value.refusal.code, words in message) == (code, True), message
    assert message == caught.value.refusal.message
    assert message.startswith(f"Refused ({code}): ")
