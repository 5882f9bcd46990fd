"""`rolegate validate`."""

import typer

from rolegate.cli.reports.problems import print_invalid, problems_report
from rolegate.cli.shared.options import Database, Json, Policies
from rolegate.cli.shared.output import out, print_json, print_problems
from rolegate.model.problems import errors_in
from rolegate.model.wording import counted


def validate(
    context: typer.Context, policies: Policies = None, database: Database = None, json: Json = False
) -> None:
    from rolegate.cli.shared.sources import read_source, say_if_shipped

    say_if_shipped(policies, database)
    folder = read_source(context, policies, database)
    tools = len(folder.catalog.tools) if folder.catalog else 0
    valid = not errors_in(folder.problems)
    if json:
        print_json(problems_report(folder.problems) | {"rules": len(folder.rules), "tools": tools})
    elif valid:
        print_problems(folder.problems)
        sizes = [counted(len(folder.rules), "rule"), counted(tools, "tool")]
        warnings = [counted(len(folder.problems), "warning")] if folder.problems else []
        out.print(f"Valid: {', '.join(sizes + warnings)}", style="green")
    else:
        print_invalid(folder.problems)
    raise typer.Exit(0 if valid else 1)
