"""Every command, in the order of `rolegate --help`, which is printed from this table alone."""

from typing import NamedTuple


class Command(NamedTuple):
    code: str  # MODULE:NAME in this package, of a function or of a Typer with subcommands
    summary: str  # the start of its help, which the function's docstring continues
    runs_a_program: bool = False  # all that follows the program's name is its own, even without --


COMMANDS = {
    "serve": Command("serve:serve", "Run the service."),
    "check": Command(
        "check:check",
        "Say whether a user may call a tool: by a policy folder, a database or --server.",
    ),
    "tools": Command("tools:tools", "List the tools that a user sees in a workspace."),
    "whoami": Command(
        "whoami:whoami",
        "Show what a user holds in a workspace, and why each hidden tool is hidden.",
    ),
    "status": Command(
        "status:status",
        "Show what a running service serves. Exits 1 on errors or blocked changes, 2 in an outage.",
    ),
    "console": Command(
        "console:console", "Serve the admin pages on loopback, behind a link that it prints."
    ),
    "init": Command(
        "init:init", "Write a starter policy folder, with its tests. No file is overwritten."
    ),
    "validate": Command(
        "validate:validate",
        "Report every error and warning in a policy. Exits 1 if there is an error.",
    ),
    "explain": Command(
        "explain:explain",
        "Show each step of a decision, and the lines that would allow it. Exits 1 if refused.",
    ),
    "diff": Command(
        "diff:diff",
        "Show who gains and who loses which tools, addresses and objects. Exits 1 on a change.",
    ),
    "test": Command(
        "test:test", "Check a policy folder against its expectations.toml. Exits 1 if any fails."
    ),
    "who-can": Command(
        "who_can:who_can",
        "List who may call a tool in a workspace, with their keys and apps. Exits 1 if nobody may.",
    ),
    "matrix": Command("matrix:matrix", "Show which role has which tool."),
    "replay": Command(
        "replay:replay", "Show which logged calls a draft policy would decide differently."
    ),
    "apply": Command(
        "apply:apply",
        "Bring a folder's changes into a database: show what changes, ask, and commit.",
    ),
    "migrate": Command("migrate:migrate", "Bring a database's tables up to this release."),
    "export": Command(
        "export:export",
        "Write a database's policy as a folder. Exits 1 if the database holds invalid rows.",
    ),
    "history": Command("history:history", "Show who changed what, newest first."),
    "decisions": Command(
        "decisions:decisions",
        "Show the calls that `--decision-log database` has kept, newest first.",
    ),
    "disable": Command(
        "disable:disable", "Switch a tool off for everyone, in every workspace, until `enable`."
    ),
    "enable": Command("disable:enable", "Switch a disabled tool on again."),
    "proxy": Command(
        "proxy:proxy", "Guard an unmodified MCP server, in one workspace.", runs_a_program=True
    ),
    "scan": Command(
        "scan:scan",
        "Draft a catalog for an MCP server, or report how one has drifted from it.",
        runs_a_program=True,
    ),
    "demo": Command(
        "demo:demo", "Try rolegate: a mail MCP server with sign-in, consent and the admin console."
    ),
    "import": Command("import_:import_", "Turn another system's policy into a folder."),
    "workspaces": Command("workspaces:workspaces", "List, create and delete workspaces."),
    "roles": Command("roles:roles", "List and change roles."),
    "members": Command("members:members", "List and change who holds which role."),
    "groups": Command("groups:groups", "List and change groups, their roles and their people."),
    "addresses": Command("addresses:addresses", "List and change who may use which address."),
    "objects": Command("objects:objects", "List and change who may use which object."),
    "keys": Command("keys:keys", "List and change API keys."),
    "apps": Command("apps:apps", "List and change connected apps."),
    "credentials": Command(
        "credentials:credentials", "List and end the keys and apps in a workspace."
    ),
}
