"""The commands with which an admin edits policy. None of them needs a server."""

import typer

from rolegate.cli import validating


def register(app: typer.Typer) -> None:
    app.command()(validating.validate)
