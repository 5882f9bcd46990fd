"""`rolegate diff`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rolegate.cli.reports.problems import policy_of
from rolegate.cli.shared.options import Everything, Json, flag
from rolegate.cli.shared.output import out, print_json, print_problems, working
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy

if TYPE_CHECKING:
    from rolegate.decision.policy import Policy


def diff(
    old: Annotated[
        str, typer.Argument(help="The policy before: a folder or a database URL.", metavar="OLD")
    ],
    new: Annotated[
        str, typer.Argument(help="The policy after: a folder or a database URL.", metavar="NEW")
    ],
    everything: Everything = False,
    markdown: Annotated[bool, flag("--markdown", "Print Markdown, for a pull request.")] = False,
    json: Json = False,
) -> None:
    """It compares what people may do, and not the text, so reordering a file or renaming a
    permission changes nobody's access. A line about a group applies to everyone whose sign-in puts
    them in that group. The group's stored members are listed too.

    "from TIME" marks a change that takes effect only when a g2 line expires. "only together with
    another role or group" marks a change that has no effect alone, such as a grant to a group that
    has no role. Each section shows 30 changes, unless you pass --all or --json.
    """
    from rolegate.analysis.diff import compare
    from rolegate.cli.reports import diff_report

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
    from rolegate.cli.shared.sources import read_database
    from rolegate.store.files.folder import read_folder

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
