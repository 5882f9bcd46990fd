"""`rolegate apply`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from rolegate.cli.reports.problems import exit_invalid
from rolegate.cli.shared.admin import acting
from rolegate.cli.shared.options import (
    DEFAULT_STATE,
    Database,
    Everything,
    Json,
    State,
    database_url,
    flag,
)
from rolegate.cli.shared.output import agreed, errors, out, print_json, print_problems, working
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.rule_file import FILES, write_rule
from rolegate.model.names import printable
from rolegate.model.problems import errors_in
from rolegate.model.rules import Rule, model_of

if TYPE_CHECKING:
    from rolegate.analysis.diff import Diff
    from rolegate.store.sql.stored_policy import Plan

_MOST_LINES = 100


def apply(
    policies: Annotated[Path, flag("--policies", "The policy folder to load.", metavar="DIR")],
    database: Database = None,
    state: State = DEFAULT_STATE,
    yes: Annotated[bool, flag("--yes", "Do not ask.")] = False,
    everything: Everything = False,
    json: Json = False,
) -> None:
    """Make a database's policy equal to a folder's: show what changes, ask, and commit.

    What `rolegate disable` has switched off stays off.
    Exits 1 if the folder is invalid, or if there were changes and they were not made.
    """
    from rolegate.analysis.diff import compare
    from rolegate.cli.reports.diff_report import as_json
    from rolegate.store.files.folder import read_folder
    from rolegate.store.sql.stored_policy import plan_apply

    url = database_url(database, state)
    with working("Reading the policy"):
        folder = read_folder(policies)
    if errors_in(folder.problems):
        raise exit_invalid(folder.problems, json)
    print_problems(folder.problems, err=True)
    with working("Comparing with the database"):
        plan = plan_apply(url, folder)
        found = compare(plan.before.in_force() if plan.before else None, plan.after)
    for name, reason in plan.kept_disabled.items():
        words = f"{name} stays disabled until `rolegate enable`: {reason}"
        errors.print(printable(words, 3000), style="yellow")

    if plan.empty and not json:
        out.print("The database already holds this policy.")
    elif not plan.empty and not (json and yes):
        (errors if json else out).print(_plan_text(plan, found, everything))
    revision = None
    if not plan.empty and (yes or agreed(f"Apply these changes to {_named(url)}?")):
        with working("Applying"):
            revision = plan.commit(acting(""))
    if json:
        print_json(
            {
                "valid": True,
                "applied": revision is not None,
                "revision": revision,
                "added": _lines(plan.added),
                "removed": _lines(plan.removed),
                "invalid_rows": [asdict(problem) for problem in plan.junk],
                "catalog_changed": plan.catalog_changed,
                "kept_disabled": [
                    name._asdict() | {"reason": reason}
                    for name, reason in plan.kept_disabled.items()
                ],
                "diff": as_json(found),
            }
        )
    elif revision is not None:
        out.print(f"Applied as revision {revision} of {_named(url)}", style="green")
    raise typer.Exit(0 if plan.empty or revision is not None else 1)


def _named(url: str) -> str:
    """Without its password. A variable may have chosen it, so the admin is told which it is."""
    from rolegate.store.sql import database

    with database.Database(url) as opened:
        return printable(opened.name, 2000)


def _lines(rules: Sequence[Rule]) -> list[dict[str, str]]:
    return [{"file": FILES[model_of(rule)], "text": write_rule(rule)} for rule in rules]


def _plan_text(plan: "Plan", found: "Diff", everything: bool) -> Text:
    from rolegate.cli.reports.diff_report import as_text

    text = Text()
    most = None if everything else _MOST_LINES
    for title, sign, colour, lines in (
        ("Rules to add", "+", "green", [write_rule(rule) for rule in plan.added]),
        ("Rules to remove", "-", "red", [write_rule(rule) for rule in plan.removed]),
        ("Invalid rows to delete", "-", "red", [f"{p.text}  ({p})" for p in plan.junk]),
    ):
        if lines:
            text.append(f"{title} ({len(lines):,})\n", "bold")
            text.append("".join(f"  {sign} {printable(t, 2000)}\n" for t in lines[:most]), colour)
            if hidden := len(lines) - len(lines[:most]):
                text.append(f"  and {hidden:,} more, which --all shows\n")
            text.append("\n")
    if plan.catalog_changed:
        text.append(f"{CATALOG} will be {'replaced' if plan.before else 'stored'}.\n\n", "bold")
    return text.append(as_text(found, everything))
