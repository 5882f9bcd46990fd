"""`rolegate init`, `validate` and `import`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from rolegate.analysis.casbin_import import convert
from rolegate.cli.shared import options
from rolegate.cli.shared.options import Json, flag, typed, with_flag_groups
from rolegate.cli.shared.output import out, print_json, print_problems, say, working
from rolegate.cli.shared.policies import Source, print_invalid, problems_report
from rolegate.common.text import printable
from rolegate.formats.casbin_file import read_model, read_policy
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.expectations_file import EXPECTATIONS
from rolegate.formats.lines import shown
from rolegate.formats.rule_file import FILES, write_rules
from rolegate.model import names
from rolegate.model.errors import Error
from rolegate.model.problems import Problem, errors_in
from rolegate.model.wording import counted, some_of
from rolegate.store.files.folder import POLICY_FILES, REQUIRED_FILES, read_text
from rolegate.store.files.writer import write_folder
from rolegate.store.shipped import SHIPPED, enforcers

_STARTER = Path(__file__).with_name("starter")

Example = Annotated[
    Literal["mail"] | None,
    flag("--example", "Write this larger example instead. The manual uses the mail example."),
]
PolicyFile = Annotated[Path, typer.Argument(help="Casbin's policy.csv.", metavar="FILE")]
Model = Annotated[
    Path | None,
    flag(
        "--model FILE", "Casbin's model.conf. The import stops unless it is a standard RBAC model."
    ),
]
Workspace = Annotated[
    str, flag("--workspace NAME", "The workspace to use if the policy has no domains.")
]

import_ = typer.Typer(no_args_is_help=True)


def init(folder: options.TargetFolder, example: Example = None, json: Json = False) -> None:
    """It has three tools, three roles, one workspace and a test for each role. Replace them with
    your own. Nothing is written if the folder already has one of the files.
    """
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


@with_flag_groups
def validate(source: Source, json: Json = False) -> None:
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
    folder = source.read()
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


@import_.command()
def casbin(
    context: typer.Context,
    file: PolicyFile,
    folder: options.TargetFolder = Path("policy"),
    model: Model = None,
    workspace: Workspace = "default",
    force: options.OverwriteFiles = False,
    json: Json = False,
) -> None:
    """Import a Casbin RBAC policy, with or without domains. Exits 1 if some lines could not be
    imported.

    A name that appears as the role of any g line is imported as a role. If it is also a person, add
    `g, NAME, role:NAME, WORKSPACE` afterwards.

    rolegate has no deny rules. An allow line is left out if a deny could override it for anyone, so
    the role's other members lose that permission too. Lines with path patterns are also left out;
    use objects for those.
    """
    layout = read_model(model.name, _read(model)) if model else None
    with working("Importing the policy"):
        policy = read_policy(_read(file), layout)
        if policy.layout.domains and typed(context, "workspace"):
            raise Error(f"{file} has domains, which become the workspaces; leave out --workspace")
        imported = convert(policy, names.workspace(workspace), enforcers())
    left = [
        Problem(file.name, number, why, shown(policy.lines[number - 1]))
        for number, why in imported.left_behind.items()
    ]
    if not (imported.rules or left):
        raise Error(f"{file} holds no rules")

    texts = {}
    if imported.rules:
        texts = {CATALOG: imported.catalog, FILES["roles"]: write_rules("roles", imported.rules)}
        if (folder / FILES["addresses"]).exists():  # its grants must not apply to the new policy
            texts[FILES["addresses"]] = ""
        if any((folder / name).resolve() == file.resolve() for name in texts):
            raise Error(f"{file} would be overwritten; name another folder")
        write_folder(folder, texts, overwrite=force, otherwise="--force overwrites them")

    if json:
        report = {"files": list(texts), "rules": len(imported.rules), "roles": imported.roles}
        print_json(report | {"problems": left})
        raise typer.Exit(1 if left else 0)
    print_problems(left)
    wrote = f"{counted(len(imported.rules), 'rule')} in {folder}" if texts else "nothing"
    behind = f", and left {counted(len(left), 'line')} behind" if left else ""
    say(f"Wrote {wrote}{behind}.")
    if texts and imported.roles:
        say(f"Read as roles, not users: {some_of(imported.roles, 20)}")
    if texts and not model:
        out.print(f"This assumes the stock model for: {policy.layout}. --model FILE checks yours.")
    raise typer.Exit(1 if left else 0)


def _read(file: Path) -> str:
    if not file.is_file():
        raise Error(f"there is no file at {file}")
    return read_text(file)
