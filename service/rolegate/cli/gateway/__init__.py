"""`rolegate gateway`."""

import typer

from rolegate.cli.gateway.init import init
from rolegate.cli.gateway.lock import lock
from rolegate.cli.gateway.run import run

gateway = typer.Typer(no_args_is_help=True)
for command in (init, lock, run):
    gateway.command()(command)
