"""Gathers the commands. Each module imports what is slow or optional inside its commands."""

from importlib.metadata import version
from typing import Annotated

import typer

from rolegate.cli import (
    asking,
    authoring,
    credentials,
    demo,
    fronting,
    history,
    members,
    roles,
    serving,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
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
    """Authorization for MCP servers: an agent never reaches further than its person."""


for _module in (serving, asking, authoring, roles, members, history, credentials, fronting, demo):
    _module.register(app)
