"""`rolegate init` and `rolegate validate`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from rolegate.cli.reports.problems import print_invalid, problems_report
from rolegate.cli.shared.options import Database, Json, Policies, TargetFolder, flag
from rolegate.cli.shared.output import out, print_json, print_problems
from rolegate.common.text import printable
from rolegate.model.problems import errors_in
from rolegate.model.wording import counted

_STARTER = Path(__file__).with_name("starter")

Example = Annotated[
    Literal["mail"] | None,
    flag("--example", "Write this larger example instead. The manual uses the mail example."),
]


def init(folder: TargetFolder, example: Example = None, json: Json = False) -> None:
    """It has three tools, three roles, one workspace and a test for each role. Replace them with
    your own. Nothing is written if the folder already has one of the files.
    """
    from rolegate.formats.expectations_file import EXPECTATIONS
    from rolegate.store.files.folder import POLICY_FILES, REQUIRED_FILES, read_text
    from rolegate.store.files.writer import write_folder
    from rolegate.store.shipped import SHIPPED

    if example == "mail":
        source, files = SHIPPED, [*POLICY_FILES, EXPECTATIONS]
        commands = ["validate", "test", "serve"]
    else:
        source, files = _STARTER, [*REQUIRED_FILES, EXPECTATIONS]
        checks = ["check bob acme edit_document", "explain carol acme edit_document"]
        commands = [*checks, "validate", "test", "serve"]
    texts = {name: read_text(source / name) for name in files}
    write_folder(folder, texts, overwrite=False, otherwise="name another folder")
    if json:
        print_json({"files": files})
        return
    path = printable(shlex.quote(str(folder)), 2000)
    out.print(f"Wrote {', '.join(files)} in {path}.")
    if example:
        out.print("Its tools and people are examples: put your own in their place. Then:")
    else:
        out.print("Try these commands, then put your own tools and people in the files:")
    for command in commands:
        out.print(f"  rolegate {command} --policies {path}", style="cyan")


def validate(
    context: typer.Context, policies: Policies = None, database: Database = None, json: Json = False
) -> None:
    """An error makes the policy invalid. Examples are a malformed line, an invalid name, an unknown
    role or permission, roles that include each other or differ only in letter case, a deny or allow
    cell, an address or object granted to a role, a wildcard such as emails:*, and an unknown key in
    TOML.

    A warning points out a line that probably does not do what you meant. Examples are a grant to a
    non-member, a grant of rolegate's own files, an expired g2 line, a tool that no role can use, a
    folder granted without /**, and a name that looks misspelt or damaged by a spreadsheet. A line
    that names a role which exists only in other workspaces also gets a warning. It is ignored, and
    `apply` does not store it.

    If a file is not valid TOML or cannot be decoded, its other problems appear once you fix that.
    In a spreadsheet, save as "CSV UTF-8". A title above the first rule is skipped. If it is
    mistaken for a broken rule, start it with #.
    """
    from rolegate.cli.shared.sources import read_source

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
