"""A company's policy, with groups, objects, expiry, confirmation and a disabled tool."""

from tests.support.services import apply

CATALOG = """\
groups = true
workspace_noun = "company"

[permissions]
"files:read" = "Read files"
"files:write" = "Change files"
"mail:send" = "Send email"
"web:fetch" = "Fetch pages"

[objects]
file = "path"
recipient = "address"
repo = "name"
site = "url"

[tools.read]
requires = ["files:read"]
objects = { path = "file:read" }

[tools.move]
requires = ["files:write"]
objects = { source = "file:write", destination = "file:write" }

[tools.erase]
requires = ["files:write"]
objects = { path = "file:write" }
confirm = true

[tools.log]
requires = ["files:read"]
objects = { "query.repo" = "repo:read" }

[tools.fetch]
requires = ["web:fetch"]
objects = { url = "site:read" }

[tools.shell]
requires = ["files:write"]
disabled = "INC-42"

[tools.send]
requires = ["mail:send"]
addresses = { from = "write" }
objects = { to = "recipient:write", "bcc?" = "recipient:write", "files?[].path" = "file:read" }

[resources."file:///{+path}"]
requires = ["files:read"]
objects = { path = "file:read" }
"""
ROLES = """\
p, role:Reader, *, files:read
g, role:Staff, role:Reader, *
p, role:Staff, *, files:write
p, role:Staff, *, mail:send
p, role:Staff, *, web:fetch
p, role:Owner, *, *
g, olga, role:Owner, acme
g, group:ops, role:Staff, acme
g, group:contractors, role:Reader, acme
g, kim, group:ops, acme
g2, tia, group:ops, acme, 2999-01-02T09:00:00Z
g2, lee, role:Staff, acme, 2020-01-02
"""
ADDRESSES = """\
p, group:ops, acme, help@acme.example, write
"""
OBJECTS = """\
p, olga, acme, file, *, write
p, group:contractors, acme, file, /projects/x/**, read
p, group:ops, acme, file, /projects/**, write
p, group:ops, acme, recipient, *@acme.example, write
p, group:ops, acme, repo, acme/*, read
p, group:ops, acme, site, https://*.acme.example, read
p, lee, acme, file, /payroll/**, read
"""
MAIL = {"from": "help@acme.example", "to": "ana@acme.example", "body": "Confidential"}


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "catalog.toml").write_text(CATALOG)
    for name, text in (("roles", ROLES), ("addresses", ADDRESSES), ("objects", OBJECTS)):
        (folder / f"{name}.csv").write_text(text)
    return folder


def publish(service):
    """Puts the folder of one of the `services` in force, wherever it keeps its rules."""
    if service.url:
        apply(service.url, service.policies)
    return service


def install(service):
    for path in service.policies.iterdir():
        path.unlink()
    write(service.policies)
    return publish(service)
