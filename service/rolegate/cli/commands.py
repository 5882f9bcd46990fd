"""Lists every command. `rolegate --help` is printed from this table, and imports no command."""

from typing import NamedTuple


class Command(NamedTuple):
    code: str  # "MODULE:NAME" in this package: a function, or a Typer with subcommands
    summary: str  # the start of its help; the function's docstring is the rest
    runs_a_program: bool = False  # arguments after the program's name go to that program


# `rolegate --help` shows each summary's first sentence, so keep that under 60 characters.
COMMANDS = {
    "serve": Command("serve:serve", "Run the service."),
    "check": Command("check:check", "Say whether a user may call a tool. Exits 1 if not."),
    "tools": Command("check:tools", "List the tools that a user sees in a workspace."),
    "whoami": Command("check:whoami", "Show a user's roles, permissions and tools in a workspace."),
    "status": Command("service:status", "Show the state of a running service and its policy."),
    "console": Command("local_pages:console", "Open the admin pages on this machine."),
    "init": Command("policy_files:init", "Write a small policy folder to start from."),
    "validate": Command(
        "policy_files:validate",
        "Report every error and warning in a policy. Exits 1 if there is an error.",
    ),
    "explain": Command(
        "explain:explain",
        "Show each step of a decision, and what would allow it. Exits 1 if the call is refused.",
    ),
    "diff": Command(
        "diff:diff", "Show who gains or loses access between two policies. Exits 1 if they differ."
    ),
    "test": Command(
        "test:test", "Run the tests in a policy folder's expectations.toml. Exits 1 if any fails."
    ),
    "who-can": Command(
        "who_can:who_can",
        "List the people, keys and apps that may call a tool. Exits 1 if nobody may.",
    ),
    "matrix": Command("matrix:matrix", "Show which role has which tool."),
    "replay": Command(
        "replay:replay", "Show which logged calls a policy would decide differently."
    ),
    "apply": Command(
        "apply:apply", "Load a policy folder into a database. It shows the changes and asks first."
    ),
    "migrate": Command("database:migrate", "Bring a database's tables up to this release."),
    "export": Command(
        "database:export",
        "Write a database's policy as a folder. Exits 1 if the database holds invalid rows.",
    ),
    "history": Command("logs:history", "Show who changed what, newest first."),
    "decisions": Command(
        "logs:decisions", "Show the calls that were allowed or refused, newest first."
    ),
    "disable": Command("service:disable", "Switch a tool off for everyone, in every workspace."),
    "enable": Command("service:enable", "Switch a disabled tool on again."),
    "proxy": Command(
        "proxy:proxy", "Guard an MCP server without changing its code.", runs_a_program=True
    ),
    "scan": Command(
        "scan:scan", "Draft a catalog from an MCP server, or compare the two.", runs_a_program=True
    ),
    "demo": Command("local_pages:demo", "Run a sample mail server to try from any MCP client."),
    "import": Command(
        "policy_files:import_", "Convert another system's policy into a policy folder."
    ),
    "workspaces": Command("service:workspaces", "List, create and delete workspaces."),
    "roles": Command("roles:roles", "List and change roles."),
    "members": Command("members:members", "List and change who holds which role."),
    "groups": Command("members:groups", "List and change groups, their roles and their members."),
    "addresses": Command("grants:addresses", "List and change who may use which address."),
    "objects": Command("grants:objects", "List and change who may use which object."),
    "keys": Command("credentials:keys", "List and change API keys."),
    "apps": Command("credentials:apps", "List and change connected apps."),
    "credentials": Command(
        "credentials:credentials", "List, revoke and restore a workspace's keys and apps."
    ),
}
