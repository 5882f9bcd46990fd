"""Prints references to the lines of a policy: its problems, and the rules behind an answer."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, TypedDict

import typer
from rich.text import Text

from rolegate.cli.shared.output import errors, out, print_json, print_problems, working
from rolegate.common.text import printable
from rolegate.formats.rule_file import FILES, write_rule
from rolegate.model.problems import InvalidPolicy, Problem, errors_in
from rolegate.model.rules import Rule, model_of
from rolegate.model.wording import counted

if TYPE_CHECKING:
    from rolegate.decision.policy import Policy
    from rolegate.store.parsed_policy import ParsedPolicy


def policy_of(folder: "ParsedPolicy") -> "Policy":
    """Returns the policy that a service would use. Raises InvalidPolicy if it would not start."""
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


class Citation(TypedDict):
    source: str  # a file or a table
    line: int  # or a row's id
    text: str


def cite(folder: "ParsedPolicy", rules: Iterable[Rule]) -> list[Citation]:
    """Returns the file and line, or the table and row, of each rule."""
    found = ((*folder.location(rule), write_rule(rule)) for rule in rules)
    return [Citation(source=source, line=line, text=text) for source, line, text in found]


def citation_lines(citations: Iterable[Citation], indent: int) -> Text:
    text = Text()
    for cited in citations:
        text.append(f"{' ' * indent}{cited['source']}:{cited['line']}", "cyan")
        text.append(f"  {printable(cited['text'], 2000)}\n", "dim")
    return text


def rules_as_json(rules: Iterable[Rule]) -> list[dict[str, str]]:
    return [{"file": FILES[model_of(rule)], "text": write_rule(rule)} for rule in rules]
