"""The texts of the files that `gateway init` writes."""

import re
from collections.abc import Iterable, Mapping
from string import Template
from textwrap import wrap

from rolegate.cli.gateway.client_file import Imported
from rolegate.formats.toml_file import comment, string

_SETTINGS = """\
# `rolegate gateway run` takes up changes to this file. Paths are relative to it.
# A secret is {{ env = "VARIABLE" }} or {{ file = "PATH" }}. Variables may be set in gateway.env.

listen = "127.0.0.1:8000"
workspace = {workspace}

# To change roles in the console, run `rolegate apply --policies policy --gateway gateway.toml`,
# and replace this line with: rules = "database"
policies = "policy"

# To serve other machines, listen on "0.0.0.0:8000", and set these.
# url = "https://mcp.example.com"
# tls_cert = "cert.pem"
# tls_key = "key.pem"

# Without sign-in, people connect with API keys. Any OpenID Connect provider will do. Register the
# gateway there with one redirect URI: its own URL, followed by /sign-in/callback.
# [sign_in]
# issuer = "https://login.example.com"
# client_id = "rolegate"
# client_secret = {{ env = "OIDC_SECRET" }}
# user_claim = "email"       # what policy/roles.csv calls a person; the default is "sub"
# groups_claim = "groups"

# Each person gets their own process or session of a server. For a server that keeps no state, add
# shared = true. After adding a server, run `rolegate gateway lock gateway.toml --add-to-catalog`.
"""

CATALOG_START = """\
# Every tool, prompt and resource, with the permission that it needs. Anything else is refused.

workspace_noun = "workspace"
groups = true
read_only = ["console:view"]

[permissions]
"console:view" = "See members and roles"
"console:manage" = "Manage members, roles and keys"
"console:audit" = "See activity"

# The permission that each task in the console needs.
[admin]
owner_role = "Owner"
view = "console:view"
members = "console:manage"
roles = "console:manage"
credentials = "console:manage"
audit = "console:audit"

# A new API key expires after this long, unless it is given an earlier end.
[keys]
max_age = "90d"
"""
PLACEHOLDER = """
# A catalog cannot be empty. Delete this entry once there is another.
[tools.placeholder]
requires = ["console:manage"]
"""

_ROLES = """\
# Nobody has a role yet. To give one, remove the "# " before a line, and adjust the name.
# With sign-in, a person's name is the value of user_claim in gateway.toml.

# g, {user}, role:Owner, {workspace}
# g, someone@example.com, role:Member, {workspace}
# g, group:engineering, role:Member, {workspace}

# An Owner may use every server, and is the console's admin.
p, role:Owner, *, *

# A Member may use these servers. Copy lines to make other roles. catalog.toml says which
# permission each tool needs.
"""

IGNORED = ["gateway.env", "gateway.key", "rolegate.db*"]


def roles_text(user: str, workspace: str, permissions: Iterable[str]) -> str:
    lines = (f"p, role:Member, *, {name}\n" for name in permissions)
    return _ROLES.format(user=user, workspace=workspace) + "".join(lines)


def settings_text(workspace: str, servers: Iterable[Imported]) -> str:
    tables = []
    for server in servers:
        notes, table = server.notes, server_table(server)
        if server.problem:
            notes = [*notes, f"Left out, since {server.problem}"]
            table = "".join(map(comment, table.rstrip("\n").split("\n")))
        lines = (line for note in notes for line in wrap(note, 98, break_on_hyphens=False))
        tables.append("".join(map(comment, lines)) + table)
    return "\n".join([_SETTINGS.format(workspace=string(workspace)), *tables])


def server_table(server: Imported) -> str:
    lines = (f"{key} = {_toml(value)}\n" for key, value in server.table.items())
    return f"[servers.{server.name}]\n{''.join(lines)}"


def _toml(value: object) -> str:
    match value:
        case Template(template=text):
            alone = re.fullmatch(r"\$\{(\w+)\}", text)
            return _toml({"env": alone[1]} if alone else {"template": text})
        case list():
            return f"[{', '.join(map(_toml, value))}]"
        case Mapping():
            keys = (key if re.fullmatch("[A-Za-z0-9_-]+", key) else string(key) for key in value)
            pairs = zip(keys, value.values(), strict=True)
            return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in pairs) + " }"
    return string(str(value))
