"""`rolegate history` and `rolegate decisions`."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated

from rolegate.cli.shared import output
from rolegate.cli.shared.admin import past_time
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Csv, Json, OnlyUser, flag
from rolegate.cli.shared.output import access_word, complain, moment, out, warn
from rolegate.cli.shared.people import named, suggest_ids, with_names
from rolegate.client.requests import admin_request
from rolegate.common.profiles import known_as
from rolegate.common.text import Cell, printable
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2, decisions_pb2
from rolegate.v1.policy_pb2 import KIND_PERMISSION

_HISTORY_COLUMNS = (
    "id", "time", "revision", "action", "workspace", "user", "change", "line",
    "actor", "judged as actor", "actor's key", "actor's app", "caller",
)  # fmt: skip
_DECISION_HEADER = ("TIME", "WORKSPACE", "USER", "KEY OR APP", "TOOL", "VERDICT", "OBJECTS", "CALL")
_WHEN = "Give a date, a timestamp, or a time ago such as 7d."
_NAMING_USER = (
    "call_approved",
    "call_denied",
    "rule",
    "invalid_row",
    "profile",
    "in_group",
    "suspension",
    "invitation",
    "invitation_accepted",
    "erased",
)


@connected(Level.ADMIN, delegable=True)
def history(
    connection: Connection,
    workspace: Annotated[str, flag("--workspace NAME", "Show only this workspace.")] = "",
    user: OnlyUser = "",
    include_former: Annotated[
        bool, flag("--include-former", "With --workspace, include deleted ones of that name.")
    ] = False,
    limit: Annotated[int, flag("--limit N", "Show at most N entries.", min=1, max=10**9)] = 50,
    as_csv: Csv = False,
    json: Json = False,
) -> None:
    request = admin_pb2.ListHistoryRequest(
        workspace=workspace, user=user, include_former=include_former, with_subjects=as_csv
    )
    # One more than the limit tells whether the list is whole.
    found = connection.list_all(connection.client.admin.ListHistory, request, "entries", limit + 1)
    entries, more = found.entries[:limit], len(found.entries) > limit
    if json:
        output.print_json({"entries": entries})
    elif as_csv:
        rows = (row for entry in entries for row in _entry_rows(entry))
        people = (s for entry in entries for s in (*entry.removed_subjects, *entry.added_subjects))
        header, named_rows = with_names(_HISTORY_COLUMNS, rows, people)
        output.print_csv([header, *named_rows])
    else:
        for entry in entries:
            _print_entry(entry)
    if not entries:
        suggest_ids(connection, workspace, user)
    if not more and all(entry.workspace != workspace for entry in entries):
        _say_if_former(connection, workspace, include_former)
    if more and not json:
        warn("There are older entries; a higher --limit shows them.")


def _print_entry(entry: admin_pb2.HistoryEntry) -> None:
    where = entry.workspace and f" in {entry.workspace}"
    title = (
        f"{moment(entry.time)}  {entry.action}{where} by {_by(entry)}, revision {entry.revision}"
    )
    out.print(printable(title, 2000), style="bold")
    if known_as(entry.profile):
        out.print(printable(f"  about {named(entry.user, entry.profile)}", 2000), style="dim")
    for sign, lines, types, colour in (
        ("-", entry.removed, entry.removed_types, "red"),
        ("+", entry.added, entry.added_types, "green"),
    ):
        # A rule names its user, but the words for a key or an app do not.
        texts = (
            f"{entry.user}: {line}" if entry.user and type_name not in _NAMING_USER else line
            for line, type_name in zip(lines, types, strict=True)
        )
        if lines:
            out.print("\n".join(f"  {sign} {printable(t, len(t))}" for t in texts), style=colour)


def _by(entry: admin_pb2.HistoryEntry) -> str:
    actor = named(entry.actor, entry.actor_profile)
    if not entry.on_behalf:
        return f"{actor} ({entry.caller})" if actor else entry.caller
    key, app = entry.actor_key_id, entry.actor_app
    means = f" with key {key}" if key else app and f" with app {app}"
    return f"{actor}{means} (on their behalf, {entry.caller})"


def _entry_rows(entry: admin_pb2.HistoryEntry) -> Iterator[list[Cell]]:
    # With rules in files the revision is a digest, which must stay text even if it has no letter.
    is_count = entry.revision.isdecimal() and len(entry.revision) < 12
    revision = int(entry.revision) if is_count else entry.revision
    what: list[Cell] = [entry.id, moment(entry.time), revision, entry.action, entry.workspace]
    judged = "yes" if entry.on_behalf else "no"
    who = [entry.actor, judged, entry.actor_key_id, entry.actor_app, entry.caller]
    for change in ("removed", "added"):
        subjects = getattr(entry, f"{change}_subjects")
        for line, subject in zip(getattr(entry, change), subjects, strict=True):
            yield [*what, subject.user, change, line, *who]


@connected(Level.ADMIN, delegable=True)
def decisions(
    connection: Connection,
    workspace: Annotated[str, flag("--workspace NAME", "Only this workspace.")] = "",
    user: OnlyUser = "",
    app: Annotated[str, flag("--app APP", "Only this app.")] = "",
    key: Annotated[str, flag("--key-id ID", "Only the key with this id.")] = "",
    tool: Annotated[str, flag("--tool NAME", "Only this tool, other entry or permission.")] = "",
    call: Annotated[str, flag("--call ID", "Show every check of the call with this id.")] = "",
    refused: Annotated[bool, flag("--refused", "Only calls that were refused.")] = False,
    since: Annotated[str, flag("--since TIME", f"Only from this time on. {_WHEN}")] = "",
    until: Annotated[str, flag("--until TIME", "Only before this time.")] = "",
    include_former: Annotated[
        bool, flag("--include-former", "With --workspace, include deleted workspaces of that name.")
    ] = False,
    limit: Annotated[int, flag("--limit N", "The most calls to show.", min=1, max=10**9)] = 50,
    json: Json = False,
    as_csv: Csv = False,
) -> None:
    """The service keeps them only if it runs with `--decision-log database`."""
    start = past_time(since, "--since") if since else None
    request = admin_request(
        "ListDecisions",
        workspace=workspace,
        user=user,
        app=app,
        key_id=key,
        tool=tool,
        call_id=call,
        refused=refused,
        since=start,
        until=past_time(until, "--until") if until else None,
        include_former=include_former,
    )
    method = connection.client.admin.ListDecisions
    found = connection.list_all(method, request, "decisions", limit + 1)
    more = len(found.decisions) > limit
    del found.decisions[limit:]
    plain_rows = map(_decision_row, found.decisions)
    header, rows = with_names(_DECISION_HEADER, plain_rows, found.decisions)
    if json:
        output.print_json(found)
    elif as_csv:
        output.print_csv([header, *rows])
    else:
        output.print_table(header, rows)
    _warn_if_incomplete(found, start)
    if not found.decisions:
        suggest_ids(connection, workspace, user)
        _say_if_former(connection, workspace, include_former)
    if more:
        complain("there are older ones too; raise --limit to see them")


def _decision_row(decision: decisions_pb2.LoggedDecision) -> list[str]:
    verdict = decision.code or "allowed"
    verdict += " (confirmed)" * decision.confirmed + " (dry run)" * decision.audit_only
    objects = [f"{o.kind}:{access_word(o.access)} {o.object}" for o in decision.objects]
    if decision.code == "tool_changed":
        objects = [f"argument {decision.argument}"]
    if decision.object_kind:
        refused = f"{decision.object_kind} {decision.object}".rstrip()
        objects = [*objects, f"not {refused}"] if decision.allowed else [refused]
    return [
        moment(decision.time),
        decision.workspace,
        decision.user,
        decision.key_id or decision.app,
        "can " * (decision.kind == KIND_PERMISSION) + decision.tool,
        verdict,
        "too many to keep" if decision.objects_omitted else ", ".join(objects),
        decision.call_id,
    ]


def _warn_if_incomplete(found: decisions_pb2.ListDecisionsResponse, since: datetime | None) -> None:
    for gap in found.gaps:
        lost = f"{gap.count:,}" if gap.count else "some"
        span = f"from {moment(gap.start_time)} to {moment(gap.end_time)}"
        complain(f"the log has a gap {span}, in which it lost {lost} of the service's decisions")
    if not found.recording:
        complain("this replica does not keep its decisions, since it lacks --decision-log database")
    if since and (days := found.retention_days) and since < datetime.now(UTC) - timedelta(days):
        complain(f"--since reaches further back than the {days}-day retention")


def _say_if_former(connection: Connection, workspace: str, include_former: bool) -> None:
    """Prints a hint after an empty list, which could be taken as proof that nothing happened."""
    if workspace and not (include_former or connection.as_user):
        complain("nothing matches; check the name, or try --include-former for a deleted workspace")
