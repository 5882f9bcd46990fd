"""`rolegate apply`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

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
from rolegate.common.text import printable
from rolegate.model.errors import Error
from rolegate.model.problems import errors_in

if TYPE_CHECKING:
    from rolegate.analysis.credential_diff import CredentialDiff
    from rolegate.analysis.diff import Diff
    from rolegate.store.sql.planning import Plan

SharedOnly = Annotated[
    bool,
    flag(
        "--shared-only",
        'Apply only the catalog and the roles for "*", and none of the folder\'s lines for '
        "single workspaces.",
    ),
]
RenameClashes = Annotated[
    bool,
    flag(
        "--rename-clashes",
        "With --shared-only: if a workspace has a role with the name of a new shared role, "
        "rename it to NAME-custom. Nobody's access changes.",
    ),
]
Prefer = Annotated[
    Literal["folder", "database"] | None,
    flag("--prefer", "Settle every conflict in favour of this side."),
]
Overwrite = Annotated[
    bool,
    flag(
        "--unsafe-overwrite",
        "Make the database equal to the folder. This undoes every change that was made in the "
        "database, so removed members come back. Only `rolegate disable` is kept.",
    ),
]
# Not ROLEGATE_FORCE: someone who set that to let `export` overwrite files does not mean this.
Force = Annotated[
    bool,
    typer.Option(
        "--force",
        help="Apply in spite of the safety checks above. It does not settle conflicts.",
        envvar="ROLEGATE_APPLY_FORCE",
    ),
]


def apply(
    policies: Annotated[Path, flag("--policies", "The policy folder to load.", metavar="DIR")],
    database: Database = None,
    state: State = DEFAULT_STATE,
    shared_only: SharedOnly = False,
    rename_clashes: RenameClashes = False,
    prefer: Prefer = None,
    overwrite: Overwrite = False,
    force: Force = False,
    yes: Annotated[bool, flag("--yes", "Do not ask for confirmation.")] = False,
    everything: Everything = False,
    json: Json = False,
) -> None:
    """It is a three-way merge. The base is what the folder held when it was last applied or
    exported. Changes made in the database since then are kept, and so is `rolegate disable`. If
    someone changes the rules while it waits for your answer, nothing is applied.

    It stops on a conflict. Make the two sides agree, or pass --prefer. These are conflicts:

    \b
    - Both sides changed the catalog, the same role, the same grant, or the
      same person's roles and groups in a workspace.
    - One side adds a line for a person or workspace that the other removed.
    - The folder brings back a line that was removed in some other way,
      however long ago.
    - The two sides differ, and no record shows which of them changed.

    It also makes safety checks, which --force overrides. It stops if it would:

    \b
    - Add a shared role with the name of a workspace's own role, in any letter
      case. With --shared-only, only --rename-clashes overrides this.
    - Give the old name of a renamed permission another meaning.
    - Merge two permissions by a rename, which cannot be undone.
    - Leave a workspace that has an owner with none.
    - Break a line that only the database has, or change what it means.
    - Put into effect a row that is invalid now.
    - Remove a workspace that CreateWorkspace made.

    With --shared-only, nothing is applied if such a case arises while it runs, or if someone
    changes the catalog or a line for "*" meanwhile.

    Exits 1 if the folder is invalid, if it stops, or if there were changes and they were not made.
    """
    from rolegate.cli.reports import apply_report
    from rolegate.store.files.folder import read_folder
    from rolegate.store.sql.planning import plan_apply

    if prefer and overwrite:
        raise Error("give --prefer or --unsafe-overwrite, but not both")
    url = database_url(database, state)
    with working("Reading the policy"):
        folder = read_folder(policies)
    problems = folder.shared_problems() if shared_only else folder.problems
    if errors_in(problems):
        raise exit_invalid(problems, json)
    print_problems(problems, err=True)
    with working("Comparing with the database"):
        plan = plan_apply(url, folder, shared_only=shared_only, prefer=prefer, overwrite=overwrite)
        effects = _effects(plan)
    for name, reason in plan.kept_disabled.items():
        words = f"{name} stays disabled until `rolegate enable`: {reason}"
        errors.print(printable(words, 3000), style="yellow")

    # Without --shared-only the folder defines both roles, so its author may want them to merge.
    clashing = bool(plan.clashes) and not (rename_clashes if shared_only else force)
    if not (clashing or plan.conflicts or (json and (yes or plan.empty))):
        (errors if json else out).print(apply_report.as_text(plan, *effects, everything))
    if workspaces := plan.removed_workspaces():
        errors.print(apply_report.removal_warning(workspaces))
    if clashing:
        errors.print(apply_report.clashes_text(plan, everything))
    if plan.objections:
        errors.print(apply_report.objections_text(plan, everything))

    revision = None
    stopped = bool(clashing or plan.conflicts or (plan.objections and not force))
    if stopped:
        forceable = not (plan.conflicts or (clashing and shared_only))
        words = "Nothing was applied." + " --force applies it all the same." * forceable
        errors.print(words, style="bold red")
    elif plan.empty:
        plan.record()
    elif yes or agreed(f"Apply these changes to {_named(url)}?"):
        with working("Applying"):
            revision = plan.commit(acting(""))
    if json:
        outcome = {"valid": True, "applied": revision is not None, "revision": revision}
        print_json(outcome | apply_report.as_json(plan, *effects))
    elif revision is not None:
        out.print(f"Applied as revision {revision} of {_named(url)}", style="green")
    raise typer.Exit(0 if (plan.empty and not stopped) or revision is not None else 1)


def _effects(plan: "Plan") -> tuple["Diff", "CredentialDiff"]:
    """Returns how the plan changes the access of people, and of their keys and apps."""
    from rolegate.analysis.credential_diff import CredentialDiff, compare_credentials
    from rolegate.analysis.diff import compare
    from rolegate.store.sql.stored_policy import read_credentials

    before = plan.before.in_force() if plan.before else None
    found = compare(before, plan.after)
    if before is None or plan.empty:
        return found, CredentialDiff()
    credentials, renames = read_credentials(plan.url), plan.shared_change.scope_renames
    return found, compare_credentials(before, plan.after, found, credentials, renames)


def _named(url: str) -> str:
    """Returns the database's name without its password, to show which one a variable chose."""
    from rolegate.store.sql import database

    with database.Database(url) as opened:
        return printable(opened.name, 2000)
