"""`rolegate decisions`."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from rolegate.cli.shared.admin import PAGE, OnlyUser, moment, past_time, say_if_former
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Csv, Json, flag, require_one_form
from rolegate.cli.shared.output import access_word, complain, print_csv, print_json, print_table
from rolegate.client.paging import join_pages
from rolegate.client.requests import admin_request
from rolegate.server.tokens import Level
from rolegate.v1 import decisions_pb2 as pb

_HEADER = ("TIME", "WORKSPACE", "USER", "KEY OR APP", "TOOL", "VERDICT", "OBJECTS", "CALL")
_WHEN = "Give a date, a timestamp, or a time ago such as 7d."


@connected(Level.ADMIN, delegable=True)
def decisions(
    connection: Connection,
    workspace: Annotated[str, flag("--workspace NAME", "Only this workspace.")] = "",
    user: OnlyUser = "",
    app: Annotated[str, flag("--app APP", "Only this app.")] = "",
    key: Annotated[str, flag("--key-id ID", "Only the key with this id.")] = "",
    tool: Annotated[str, flag("--tool NAME", "Only this tool, prompt or resource.")] = "",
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
    require_one_form(as_csv, json)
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
        page_size=min(limit + 1, PAGE),
    )
    pages = connection.pages(connection.client.admin.ListDecisions, request)
    found = join_pages(pages, "decisions", limit + 1)  # one more tells whether the list is whole
    more = len(found.decisions) > limit
    del found.decisions[limit:]
    if json:
        print_json(found)
    elif as_csv:
        print_csv([_HEADER, *map(_row, found.decisions)])
    else:
        print_table(_HEADER, map(_row, found.decisions))
    _warn(found, start)
    if not found.decisions:
        say_if_former(connection, workspace, include_former)
    if more:
        complain("there are older ones too; raise --limit to see them")


def _row(decision: pb.LoggedDecision) -> list[str]:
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
        decision.tool,
        verdict,
        "too many to keep" if decision.objects_omitted else ", ".join(objects),
        decision.call_id,
    ]


def _warn(found: pb.ListDecisionsResponse, since: datetime | None) -> None:
    """Warns if the list may be incomplete."""
    for gap in found.gaps:
        lost = f"{gap.count:,}" if gap.count else "some"
        span = f"from {moment(gap.start_time)} to {moment(gap.end_time)}"
        complain(f"the log has a gap {span}, in which it lost {lost} of the service's decisions")
    if not found.recording:
        complain("this replica does not keep its decisions, since it lacks --decision-log database")
    if since and (days := found.retention_days) and since < datetime.now(UTC) - timedelta(days):
        complain(f"--since reaches further back than the {days}-day retention")
