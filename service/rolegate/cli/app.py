"""Lists every command. To start quickly, `rolegate` imports only the one that is run."""

from collections.abc import Iterator, Mapping
from inspect import getdoc
from keyword import iskeyword
from pkgutil import resolve_name
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperGroup

from rolegate.cli.ignored_settings import CheckedCommand


class Command(NamedTuple):
    module: str  # holds a function, or a Typer with subcommands, with the command's name
    summary: str  # the start of its help; the function's docstring is the rest
    runs_a_program: bool = False  # arguments after the program's name go to that program


# `rolegate --help` shows each summary's first sentence, so keep that under 60 characters.
COMMANDS = {
    "serve": Command("serve", "Run the service."),
    "check": Command("check", "Say whether a user may call a tool. Exits 1 if not."),
    "tools": Command("check", "List the tools that a user sees in a workspace."),
    "whoami": Command("check", "Show a user's roles, permissions and tools in a workspace."),
    "status": Command("service", "Show the state of a running service and its policy."),
    "console": Command("local_pages", "Open the admin pages on this machine."),
    "init": Command("policy_files", "Write a small policy folder to start from."),
    "validate": Command(
        "policy_files", "Report every error and warning in a policy. Exits 1 if there is an error."
    ),
    "explain": Command(
        "explain",
        "Show each step of a decision, and what would allow it. Exits 1 if the call is refused.",
    ),
    "diff": Command(
        "diff", "Show who gains or loses access between two policies. Exits 1 if they differ."
    ),
    "test": Command(
        "test", "Run the tests in a policy folder's expectations.toml. Exits 1 if any fails."
    ),
    "who-can": Command(
        "who_can", "List the people, keys and apps that may call a tool. Exits 1 if nobody may."
    ),
    "matrix": Command("matrix", "Show which role has which tool."),
    "replay": Command("replay", "Show which logged calls a policy would decide differently."),
    "apply": Command(
        "apply", "Load a policy folder into a database. It shows the changes and asks first."
    ),
    "migrate": Command("database", "Bring a database's tables up to this release."),
    "export": Command(
        "database",
        "Write a database's policy as a folder. Exits 1 if the database holds invalid rows.",
    ),
    "history": Command("logs", "Show who changed what, newest first."),
    "decisions": Command("logs", "Show the calls that were allowed or refused, newest first."),
    "disable": Command("service", "Switch a tool off for everyone, in every workspace."),
    "enable": Command("service", "Switch a disabled tool on again."),
    "gateway": Command("gateway", "Put many MCP servers behind one URL, with sign-in."),
    "proxy": Command(
        "proxy", "Guard an MCP server without changing its code.", runs_a_program=True
    ),
    "scan": Command(
        "scan", "Draft a catalog from an MCP server, or compare the two.", runs_a_program=True
    ),
    "demo": Command("local_pages", "Run a sample mail server to try from any MCP client."),
    "import": Command("policy_files", "Convert another system's policy into a policy folder."),
    "workspaces": Command("service", "List, create, suspend and delete workspaces."),
    "people": Command("people", "List, suspend and erase people."),
    "scim": Command("scim", "Connect an identity provider to a workspace."),
    "roles": Command("roles", "List and change roles."),
    "members": Command("members", "List and change who holds which role."),
    "invitations": Command("invitations", "Invite people, and list and withdraw invitations."),
    "approvals": Command("approvals", "List, approve and deny the calls that wait."),
    "groups": Command("members", "List and change groups, their roles and their members."),
    "addresses": Command("grants", "List and change who may use which address."),
    "objects": Command("grants", "List and change who may use which object."),
    "keys": Command("credentials", "List and change API keys."),
    "apps": Command("credentials", "List and change connected apps."),
    "credentials": Command("credentials", "List, revoke and restore a workspace's keys and apps."),
}


class _LazyCommands(Mapping[str, Any]):
    """Imports a command when it is looked up."""

    def __getitem__(self, name: str) -> Any:
        command = COMMANDS[name]
        identifier = f"{name}_" if iskeyword(name) else name.replace("-", "_")
        code = resolve_name(f"rolegate.cli.{command.module}:{identifier}")
        parent = typer.Typer(pretty_exceptions_enable=False, rich_markup_mode=None)
        if isinstance(code, typer.Typer):
            for subcommand in code.registered_commands:
                subcommand.cls = CheckedCommand
            parent.add_typer(code, name=name, help=command.summary)
        else:
            settings = {"allow_interspersed_args": not command.runs_a_program}
            help = f"{command.summary}\n\n{getdoc(code) or ''}"
            parent.command(name, cls=CheckedCommand, help=help, context_settings=settings)(code)
        return typer.main.get_group(parent).commands[name]

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class _LazyGroup(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        settings["commands"] = _LazyCommands()
        super().__init__(**settings)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        summaries = [TyperCommand(name, help=command.summary) for name, command in COMMANDS.items()]
        TyperGroup(commands=summaries).format_commands(ctx, formatter)


app = typer.Typer(
    cls=_LazyGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        from rolegate.store.shipped import loaded_casbin

        print(f"rolegate {version('rolegate')} ({loaded_casbin()})")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            help="Print the version, and which Casbin is loaded.",
        ),
    ] = False,
) -> None:
    """Authorization for MCP servers: an AI agent can do no more than the person it works for.

    New here? Run `rolegate init DIR` to write a small policy and see what to try next.
    """
