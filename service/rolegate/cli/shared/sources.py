"""Reads the policy for the commands that work without a running service."""

import os
from pathlib import Path

import typer

from rolegate.cli.shared.options import no_policy, typed
from rolegate.cli.shared.output import working
from rolegate.model.errors import Error
from rolegate.store.files.folder import read_folder
from rolegate.store.parsed_policy import ParsedPolicy


def read_source(
    context: typer.Context, policies: Path | None, database: str | None
) -> ParsedPolicy:
    """Reads the folder or the database that the command's --policies and --database name."""
    if url := rules_database(context, policies, database):
        return read_database(url)
    if policies is None:
        raise no_policy("--database URL", *["--server ADDRESS"] * ("server" in context.params))
    with working("Reading the policy"):
        return read_folder(policies)


def rules_database(
    context: typer.Context, policies: Path | None, database: str | None
) -> str | None:
    """Returns `database` if the rules are to be read from there, and None for a folder."""
    if typed(context, "policies") and typed(context, "database"):
        raise Error("give --policies or --database, not both")
    # With rules in files, ROLEGATE_DATABASE names a database that holds only credentials.
    preferred = policies is None or os.environ.get("ROLEGATE_RULES") == "database"
    chosen = typed(context, "database") or (preferred and not typed(context, "policies"))
    if chosen and policies and not database:
        raise Error("ROLEGATE_RULES is database, so give --database URL, or type --policies DIR")
    return database if chosen else None


def read_database(url: str) -> ParsedPolicy:
    from rolegate.store.sql.stored_policy import read_stored

    with working("Reading the database"):
        return read_stored(url)
