"""The commands that stand in front of another MCP server."""

import typer

from rolegate.cli.proxy import proxy
from rolegate.cli.scan import scan


def register(app: typer.Typer) -> None:
    for command in (proxy, scan):
        # Whatever follows the first word of COMMAND is the command's own, even without "--".
        app.command(context_settings={"allow_interspersed_args": False})(command)
