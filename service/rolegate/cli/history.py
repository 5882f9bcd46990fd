"""`rolegate history`."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated

from rolegate.cli.shared.admin import PAGE, OnlyUser, moment, say_if_former
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Csv, Json, flag, require_one_form
from rolegate.cli.shared.output import errors, out, print_csv, print_json
from rolegate.common.text import printable
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2 as pb

_COLUMNS = (
    "id", "time", "revision", "action", "workspace", "user", "change", "line",
    "actor", "judged as actor", "actor's key", "actor's app", "caller",
)  # fmt: skip
_NAMING_USER = ("rule", "invalid_row")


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
    require_one_form(as_csv, json)
    request = pb.ListHistoryRequest(
        workspace=workspace,
        user=user,
        include_former=include_former,
        page_size=min(limit + 1, PAGE),
    )
    pages = connection.pages(connection.client.admin.ListHistory, request)
    entries = list(islice((entry for page in pages for entry in page.entries), limit + 1))
    if json:
        print_json({"entries": entries[:limit]})
    elif as_csv:
        print_csv([_COLUMNS, *(row for entry in entries[:limit] for row in _rows(entry))])
    else:
        for entry in entries[:limit]:
            _print(entry)
    if all(entry.workspace != workspace for entry in entries) and len(entries) <= limit:
        say_if_former(connection, workspace, include_former)
    if len(entries) > limit and not json:
        errors.print("There are older entries; a higher --limit shows them.", style="yellow")


def _print(entry: pb.HistoryEntry) -> None:
    where = entry.workspace and f" in {entry.workspace}"
    title = (
        f"{moment(entry.time)}  {entry.action}{where} by {_by(entry)}, revision {entry.revision}"
    )
    out.print(printable(title, 2000), style="bold")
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


def _by(entry: pb.HistoryEntry) -> str:
    if not entry.on_behalf:
        return f"{entry.actor} ({entry.caller})" if entry.actor else entry.caller
    key, app = entry.actor_key_id, entry.actor_app
    means = f" with key {key}" if key else app and f" with app {app}"
    return f"{entry.actor}{means} (on their behalf, {entry.caller})"


def _rows(entry: pb.HistoryEntry) -> Iterator[list[str]]:
    what = [str(entry.id), moment(entry.time), entry.revision, entry.action, entry.workspace]
    judged = "yes" if entry.on_behalf else "no"
    who = [entry.actor, judged, entry.actor_key_id, entry.actor_app, entry.caller]
    for change in ("removed", "added"):
        for line in getattr(entry, change):
            yield [*what, entry.user, change, line, *who]
