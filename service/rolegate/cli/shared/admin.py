"""What the commands that list and change things in a service share."""

import getpass
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

from google.protobuf.timestamp_pb2 import Timestamp

from rolegate.cli.shared.connection import Connection
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.output import print_json, print_table
from rolegate.model.names import ROLE_PREFIX
from rolegate.v1 import admin_pb2 as pb

PAGE = 1000

Actor = Annotated[
    str,
    flag("--actor", "Who makes the change, for the history. Default: your login.", metavar="NAME"),
]
IfRevision = Annotated[
    str | None,
    flag("--if-revision", "Only if the workspace is unchanged since then.", metavar="REVISION"),
]
OnlyUser = Annotated[str, flag("--user", "Only this user.", metavar="USER")]


def print_pages(
    pages: Iterable[Any],
    field: str,
    json: bool,
    header: Sequence[str],
    row: Callable[[Any], Sequence[str]],
) -> None:
    first, *rest = pages
    for page in rest:
        getattr(first, field).extend(getattr(page, field))
    first.ClearField("next_page_token")
    if json:
        print_json(first)
    else:
        print_table(header, map(row, getattr(first, field)))


def moment(time: Timestamp) -> str:
    return f"{time.ToDatetime():%Y-%m-%d %H:%M:%S}Z"


def acting(actor: str) -> str:
    try:
        return actor or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""


def bare(role: str) -> str:
    return role.removeprefix(ROLE_PREFIX)


def change(
    connection: Connection,
    method: str,
    workspace: str,
    actor: str,
    if_revision: str | None,
    json: bool,
    **fields: Any,
) -> None:
    request = getattr(pb, f"{method}Request")(
        workspace=workspace, actor=acting(actor), if_revision=if_revision, **fields
    )
    outcome = connection.call(getattr(connection.client.admin, method), request)
    if json:
        print_json(outcome)
    else:
        print(
            f"{'Changed' if outcome.changed else 'Nothing to change'}; revision {outcome.revision}."
        )
