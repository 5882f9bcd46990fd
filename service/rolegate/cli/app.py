"""Builds the Typer application. To start quickly, it imports only the command that is run."""

from collections.abc import Iterator, Mapping
from inspect import getdoc
from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from rolegate.cli.commands import COMMANDS
from rolegate.cli.ignored_settings import CheckedCommand


class _LazyCommands(Mapping[str, Any]):
    """Imports a command when it is looked up."""

    def __getitem__(self, name: str) -> Any:
        command = COMMANDS[name]
        code = resolve_name(f"rolegate.cli.{command.code}")
        parent = typer.Typer(pretty_exceptions_enable=False, rich_markup_mode=None)
        if isinstance(code, typer.Typer):
            for subcommand in code.registered_commands:
                subcommand.cls = CheckedCommand
            parent.add_typer(code, name=name, help=command.summary)
        else:
            details = (getdoc(code) or "").removeprefix(command.summary).strip()
            settings = {"allow_interspersed_args": not command.runs_a_program}
            help = f"{command.summary}\n\n{details}"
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
