"""The commands with which an admin edits policy. None of them needs a server."""

import typer

from rolegate.cli import comparing, explaining, moving, surveying, testing, validating


def register(app: typer.Typer) -> None:
    for command in (
        moving.init,
        validating.validate,
        explaining.explain,
        comparing.diff,
        testing.test,
        surveying.who_can,
        surveying.matrix,
        moving.apply,
        moving.export,
    ):
        app.command()(command)
