"""A policy folder as a user of a release wrote it. Never update these lines to a newer form."""

import shutil

from tests.compat.commits import FIRST
from tests.support.policies import append

_CATALOG = """
[objects]
file = "path"
recipient = "address"
repo = "name"
site = "url"

[tools.readFile]
requires = ["emails:read"]
objects = { path = "file:read", "repo?" = "repo:read", "url?" = "site:read" }

[tools.shareFile]
requires = ["emails:send"]
objects = { path = "file:write", to = "recipient:write" }
confirm = true

[tools.shell]
requires = ["emails:send"]
disabled = "INC-42"
"""
_ROLES = [
    "g, group:ops, role:Member, acme",
    "g, kim, group:ops, acme",
    "g2, tia, group:ops, acme, 2999-01-02T09:00:00Z",
    "g2, lee, role:Member, acme, 2020-01-02",
]
_OBJECTS = """\
p, olga, acme, file, *, write
p, vera, acme, file, /notes/today.txt, read
p, group:ops, acme, file, /projects/**, write
p, group:ops, acme, recipient, *@acme.example, write
p, group:ops, acme, repo, acme/*, read
p, group:ops, acme, site, https://*.acme.example, read
"""


def written_for(commit, release, folder):
    """The release's sample, with groups, objects and end dates if the release has them."""
    shutil.copytree(release / "policies", folder)
    if commit != FIRST:
        catalog = folder / "catalog.toml"
        catalog.write_text(f"groups = true\n{catalog.read_text()}{_CATALOG}")
        append(folder / "roles.csv", *_ROLES)
        append(folder / "addresses.csv", "p, group:ops, acme, support@acme.example, write")
        (folder / "objects.csv").write_text(_OBJECTS)
    return folder
