"""Finds the policy for commands that need no server."""

import os
from pathlib import Path

import typer

from rolegate.cli.shared.options import typed
from rolegate.cli.shared.output import errors, working
from rolegate.model.errors import Error
from rolegate.store.files.folder import read_folder
from rolegate.store.parsed_policy import ParsedPolicy
from rolegate.store.shipped import SHIPPED


def read_source(
    context: typer.Context, policies: Path | None, database: str | None
) -> ParsedPolicy:
    """The folder or the database that a command's --policies and --database name."""
    if url := rules_database(context, policies, database):
        return read_database(url)
    with working("Reading the policy"):
        return read_folder(policies or SHIPPED)


def rules_database(
    context: typer.Context, policies: Path | None, database: str | None
) -> str | None:
    """`database`, if that is where the rules are."""
    if typed(context, "policies") and typed(context, "database"):
        raise Error("give --policies or --database, not both")
    # With rules in files, ROLEGATE_DATABASE names a database that holds only credentials.
    preferred = policies is None or os.environ.get("ROLEGATE_RULES") == "database"
    chosen = typed(context, "database") or (preferred and not typed(context, "policies"))
    return database if chosen else None


def say_if_shipped(policies: Path | None, database: str | None = None) -> None:
    """Run inside a folder of one's own, a pass would otherwise be taken for that folder's."""
    if policies is None and database is None:
        errors.print("This is the shipped policy; --policies DIR names yours.", style="yellow")


def read_database(url: str) -> ParsedPolicy:
    from rolegate.store.sql.stored_policy import read_stored

    with working("Reading the database"):
        return read_stored(url)
