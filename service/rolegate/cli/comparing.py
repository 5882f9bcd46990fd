"""`rolegate diff`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rolegate.cli.options import Json, flag
from rolegate.cli.output import out, print_json, print_problems, working
from rolegate.cli.validating import policy_of
from rolegate.core.errors import Error, InvalidPolicy

if TYPE_CHECKING:
    from rolegate.core.policy import Policy

Everything = Annotated[bool, flag("--all", "Name everyone and every change, however many.")]


def diff(
    old: Annotated[str, typer.Argument(help="A policy folder or a database URL.", metavar="OLD")],
    new: Annotated[str, typer.Argument(help="The same.", metavar="NEW")],
    everything: Everything = False,
    markdown: Annotated[bool, flag("--markdown", "Print Markdown, for a pull request.")] = False,
    json: Json = False,
) -> None:
    """Show who gains and who loses which tools and addresses. Exits 1 if anything differs."""
    from rolegate.cli import diff_report
    from rolegate.core.diff import compare

    if markdown and json:
        raise Error("give --markdown or --json, not both")
    policies = _policy(old, "OLD"), _policy(new, "NEW")
    with working("Comparing the policies"):
        found = compare(*policies)
    if json:
        print_json(diff_report.as_json(found))
    elif markdown:
        print(diff_report.as_markdown(found, everything))
    else:
        out.print(diff_report.as_text(found, everything))
    raise typer.Exit(1 if found.different else 0)


def _policy(source: str, side: str) -> "Policy":
    from rolegate.cli.sources import read_database
    from rolegate.store.folder import read_folder

    if "://" in source:
        folder = read_database(source)
    else:
        with working(f"Reading {side}"):
            folder = read_folder(Path(source))
    try:
        return policy_of(folder)
    except InvalidPolicy as error:
        print_problems(error.problems, err=True)
        raise Error(f"{side} is invalid, so nothing was compared") from None
