"""`rolegate history`."""

from itertools import islice
from typing import Annotated

from rolegate.cli.shared.admin import PAGE, OnlyUser, moment
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Json, flag
from rolegate.cli.shared.output import out, print_json
from rolegate.model.names import printable
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2 as pb


@connected(Level.ADMIN, delegable=True)
def history(
    connection: Connection,
    workspace: Annotated[str, flag("--workspace", "Only this workspace.", metavar="NAME")] = "",
    user: OnlyUser = "",
    limit: Annotated[int, flag("--limit", "How many changes.", min=1, max=10**9, metavar="N")] = 50,
    json: Json = False,
) -> None:
    """Show who changed what, newest first."""
    request = pb.ListHistoryRequest(workspace=workspace, user=user, page_size=min(limit, PAGE))
    pages = connection.pages(connection.client.admin.ListHistory, request)
    entries = list(islice((entry for page in pages for entry in page.entries), limit))
    if json:
        print_json({"entries": entries})
        return
    for entry in entries:
        by = f"{entry.actor} ({entry.caller})" if entry.actor else entry.caller
        where = entry.workspace and f" in {entry.workspace}"
        title = f"{moment(entry.time)}  {entry.action}{where} by {by}, revision {entry.revision}"
        out.print(printable(title, 1000), style="bold")
        for sign, lines, colour in (("-", entry.removed, "red"), ("+", entry.added, "green")):
            for line in lines:
                out.print(f"  {sign} {printable(line, 2000)}", style=colour)
