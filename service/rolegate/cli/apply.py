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
    from rolegate.store.sql.plan import Plan

SharedOnly = Annotated[
    bool, flag("--shared-only", 'Take the catalog and the "*" roles, and no workspace\'s lines.')
]
RenameClashes = Annotated[
    bool,
    flag("--rename-clashes", "With --shared-only, rename roles that clash with a new shared one."),
]
Prefer = Annotated[
    Literal["folder", "database"] | None, flag("--prefer", "The side that wins each conflict.")
]
Overwrite = Annotated[
    bool,
    flag(
        "--unsafe-overwrite",
        "Make the database equal to the folder. This undoes every change that was made there, "
        "removals too, apart from `rolegate disable`.",
    ),
]
# ROLEGATE_FORCE lets `export` overwrite files, and whoever set it for that does not mean this.
Force = Annotated[
    bool,
    typer.Option(
        "--force",
        help="Apply even if it breaks workspaces' lines. It settles no conflict.",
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
    yes: Annotated[bool, flag("--yes", "Do not ask.")] = False,
    everything: Everything = False,
    json: Json = False,
) -> None:
    """It compares the folder and the database with what it last applied or, for an export, with
    what was exported. A change that was made in the database since then stands, and so does
    `rolegate disable`. If someone changes the rules while it asks, it applies nothing.

    It stops on a conflict: if both have changed one person's roles and groups in a workspace, one
    grant, one role, or the catalog; if one adds a line for a person or a workspace that the other
    has removed; if the folder brings back a line that something else has removed, however long
    ago; or if they differ and nothing records which has changed. Make the two agree, or settle
    every conflict with --prefer.

    It stops if a new shared role has the name of a workspace's own role, in any letter case. With
    --shared-only, --rename-clashes calls the latter NAME-custom, and nobody's access changes.
    Otherwise --force goes on. Unless forced, it also stops before it gives a renamed permission's
    old name another meaning, merges two permissions by a rename (which cannot be taken back), or
    leaves a workspace that had an owner with none, by a new owner_role or by the merge.

    Unless forced, it also stops before it breaks a line that the folder does not hold, changes what
    one means, or puts into effect a row that gives nothing now. --shared-only applies nothing if
    such a case appears while it runs, or if the catalog or a line for "*" changes. It needs --force
    to remove a workspace that CreateWorkspace made.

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

    # A whole folder holds the workspaces' lines itself, so its author may mean the two to merge.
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
    from rolegate.analysis.credential_diff import CredentialDiff, compare_credentials
    from rolegate.analysis.diff import compare
    from rolegate.store.sql.stored_policy import read_credentials

    before = plan.before.in_force() if plan.before else None
    found = compare(before, plan.after)
    if before is None or plan.empty:
        return found, CredentialDiff()
    credentials, renames = read_credentials(plan.url), plan.release.scope_renames
    return found, compare_credentials(before, plan.after, found, credentials, renames)


def _named(url: str) -> str:
    """Without its password. A variable may have chosen it, so the admin is told which it is."""
    from rolegate.store.sql import database

    with database.Database(url) as opened:
        return printable(opened.name, 2000)
