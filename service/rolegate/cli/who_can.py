"""`rolegate who-can`."""

import re
from datetime import MAXYEAR, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rolegate.cli.reports import who_can_report as report
from rolegate.cli.reports.problems import policy_of
from rolegate.cli.shared.admin import past_time
from rolegate.cli.shared.options import Csv, Database, Json, Policies, flag, require_one_form, typed
from rolegate.cli.shared.output import working
from rolegate.model import names
from rolegate.model.errors import Error
from rolegate.model.spelling import require_known

if TYPE_CHECKING:
    from rolegate.analysis.past import Past
    from rolegate.analysis.who_can import Answer, Question


def who_can(
    context: typer.Context,
    tool: Annotated[str, typer.Argument(metavar="TOOL")],
    workspace: Annotated[str, typer.Argument(metavar="WORKSPACE")],
    address: Annotated[
        str | None,
        typer.Argument(
            help="List only those who may use this address or object.", metavar="[VALUE]"
        ),
    ] = None,
    object_kind: Annotated[
        str | None,
        flag("--object-kind", "The kind of VALUE, if the tool binds several.", metavar="KIND"),
    ] = None,
    at: Annotated[
        str | None,
        flag(
            "--at",
            "Ask about the past: an instant (2027-01-03T09:00:00Z), a time ago (12h) or a whole "
            "UTC day (2027-01-03). Exits 2 if the answer is uncertain.",
            metavar="TIME",
        ),
    ] = None,
    include_former: Annotated[
        bool, flag("--include-former", "With --at, look into deleted workspaces of this name.")
    ] = False,
    as_csv: Csv = False,
    policies: Policies = None,
    database: Database = None,
    json: Json = False,
) -> None:
    """With --at, a change counts from the time of its history entry, and a time in whole seconds
    includes the changes made in that second. For a whole day, the columns FROM and TO say when each
    row applied. UNTIL is when the access was due to expire.

    An answer about the past is uncertain if the history of this workspace or of "*" has a gap after
    that time. Changing rules with plain SQL leaves a gap, even if the change was undone. So does
    deleting history, restoring a dump or running SQLite's VACUUM.
    """
    from rolegate.analysis.past import who_could
    from rolegate.analysis.who_can import Question
    from rolegate.common.own_files import own_files
    from rolegate.store.shipped import enforcers
    from rolegate.store.sql.sqlite_files import paths_of

    require_one_form(as_csv, json)
    if object_kind and address is None:
        raise Error("--object-kind needs a VALUE after the workspace")
    if typed(context, "include_former") and at is None:
        raise Error("--include-former needs --at")
    question = Question(tool, address, object_kind or "", "--object-kind")
    doubts: dict[str, str] = {}
    if at is None:
        answer = _present(context, question, workspace, policies, database)
    else:
        past = _past(context, names.workspace(workspace), at, include_former, policies, database)
        protected = own_files(policies, *paths_of(database))
        answer = who_could(past, question, enforcers(), protected=protected)
        doubts.update(past.doubts.items())
    with working("Asking about each member"):
        answer = answer._replace(holders=list(answer.holders))
    if json:
        report.print_as_json(answer, doubts)
    elif as_csv:
        report.print_as_csv(answer, doubts)
    else:
        report.print_as_text(answer, doubts, tool, at is not None)
    raise typer.Exit(2 if doubts else 0 if answer.holders or answer.anyone else 1)


def _present(
    context: typer.Context,
    question: "Question",
    workspace: str,
    policies: Path | None,
    database: str | None,
) -> "Answer":
    from rolegate.analysis import who_can as analysis
    from rolegate.cli.shared.sources import read_source, rules_database

    policy = policy_of(read_source(context, policies, database))
    tool, target = question.by(policy.catalog)
    require_known("workspace", workspace, policy.workspaces)
    credentials = []
    if url := rules_database(context, policies, database):
        from rolegate.store.credentials.listing import issued
        from rolegate.store.sql.stored_policy import opened

        with opened(url) as connection:
            credentials = issued(connection, workspace)
    holders = analysis.who_can(policy, tool, workspace, target, credentials)
    return analysis.Answer.about(tool, target, holders)


def _past(
    context: typer.Context,
    workspace: str,
    at: str,
    former: bool,
    policies: Path | None,
    database: str | None,
) -> "Past":
    from rolegate.cli.shared.sources import read_source, rules_database
    from rolegate.store.sql import as_of
    from rolegate.store.sql.stored_policy import opened, require_workspace

    period, files = as_of.period_of(*_times(at)), None
    if rules_database(context, policies, database) is None:
        files = policy_of(read_source(context, policies, database))
    if files and database is None:
        require_known("workspace", workspace, files.workspaces)
        return as_of.from_files(files, workspace, period)
    with working("Reading the history"), opened(database or "") as connection:
        past = as_of.read_past(connection, workspace, period, former=former, files=files)
        require_workspace(connection, workspace, files.workspaces if files else ())
    return past


def _times(at: str) -> tuple[datetime, datetime | None]:
    start = past_time(at, "--at")
    is_a_day = re.fullmatch(r"\d{4}-\d\d-\d\d", at) and start.year < MAXYEAR
    if is_a_day:
        return start, start + timedelta(days=1)
    # Reports print whole seconds, and a time that is copied from one means after that change.
    return start if "." in at or start.microsecond else start.replace(microsecond=999_999), None
