"""How commands report an invalid policy."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from rolegate.cli.shared.output import errors, out, print_json, print_problems, working
from rolegate.model.problems import InvalidPolicy, Problem, errors_in
from rolegate.model.wording import counted

if TYPE_CHECKING:
    from rolegate.decision.policy import Policy
    from rolegate.store.parsed_policy import ParsedPolicy


def policy_of(folder: "ParsedPolicy") -> "Policy":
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
