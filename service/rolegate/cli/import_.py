"""`rolegate import`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from rolegate.cli.shared.options import Json, TargetFolder, flag, typed
from rolegate.cli.shared.output import out, print_json, print_problems, working
from rolegate.common.text import printable
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.lines import shown
from rolegate.formats.rule_file import FILES, write_rules
from rolegate.model import names
from rolegate.model.errors import Error
from rolegate.model.problems import Problem
from rolegate.model.wording import counted, some_of

import_ = typer.Typer(no_args_is_help=True)

Source = Annotated[Path, typer.Argument(help="Casbin's policy.csv.", metavar="FILE")]
Model = Annotated[
    Path | None,
    flag(
        "--model FILE", "Casbin's model.conf. The import stops unless it is a standard RBAC model."
    ),
]
Workspace = Annotated[
    str, flag("--workspace NAME", "The workspace to use if the policy has no domains.")
]


@import_.command()
def casbin(
    context: typer.Context,
    file: Source,
    folder: TargetFolder = Path("policy"),
    model: Model = None,
    workspace: Workspace = "default",
    force: Annotated[bool, flag("--force", "Overwrite the policy files in DIR.")] = False,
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
    from rolegate.analysis.casbin_import import convert
    from rolegate.formats.casbin_file import read_policy
    from rolegate.formats.casbin_model import read_model
    from rolegate.store.files.writer import write_folder
    from rolegate.store.shipped import enforcers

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
        print_json(report | {"problems": [asdict(problem) for problem in left]})
        raise typer.Exit(1 if left else 0)
    print_problems(left)
    wrote = f"{counted(len(imported.rules), 'rule')} in {folder}" if texts else "nothing"
    behind = f", and left {counted(len(left), 'line')} behind" if left else ""
    out.print(printable(f"Wrote {wrote}{behind}.", 2000))
    if texts and imported.roles:
        out.print(printable(f"Read as roles, not users: {some_of(imported.roles, 20)}", 2000))
    if texts and not model:
        out.print(f"This assumes the stock model for: {policy.layout}. --model FILE checks yours.")
    raise typer.Exit(1 if left else 0)


def _read(file: Path) -> str:
    from rolegate.store.files.folder import read_text

    if not file.is_file():
        raise Error(f"there is no file at {file}")
    return read_text(file)
