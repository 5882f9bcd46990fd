"""`rolegate validate`, and how other commands stop at an invalid policy."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from rolegate.cli.options import Database, Json, Policies
from rolegate.cli.output import errors, out, print_json, print_problems, working
from rolegate.core.errors import InvalidPolicy, Problem, errors_in
from rolegate.core.wording import counted

if TYPE_CHECKING:
    from rolegate.core.policy import Policy
    from rolegate.store.folder import Folder


def validate(
    context: typer.Context, policies: Policies = None, database: Database = None, json: Json = False
) -> None:
    """Report every error and warning in a policy. Exits 1 if there is an error."""
    from rolegate.cli.sources import read_source, say_if_shipped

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


def policy_of(folder: "Folder") -> "Policy":
    """The policy that a service would decide by. Raises InvalidPolicy if there is none."""
    invalid = errors_in(folder.problems)
    with working("Indexing the policy"):
        policy = folder.in_force()
    if policy is None:
        raise InvalidPolicy(invalid)
    if invalid:
        errors.print("These rows are invalid, and grant nothing:", style="bold")
        print_problems(invalid, err=True)
    return policy


def problems_report(problems: Sequence[Problem]) -> dict[str, object]:
    return {"valid": not errors_in(problems), "problems": [asdict(p) for p in problems]}


def print_invalid(problems: Sequence[Problem]) -> None:
    print_problems(problems)
    warned = sum(problem.warning for problem in problems)
    warnings = f", {counted(warned, 'warning')}" if warned else ""
    out.print(f"Invalid: {counted(len(problems) - warned, 'error')}{warnings}", style="bold red")


def exit_invalid(problems: Sequence[Problem], json: bool) -> typer.Exit:
    if json:
        print_json(problems_report(problems))
    else:
        print_invalid(problems)
    return typer.Exit(1)
