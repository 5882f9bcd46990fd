"""What the commands that list and change things in a service share."""

import getpass
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer
from google.protobuf.timestamp_pb2 import Timestamp

from rolegate.cli.shared.connection import Connection
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.output import complain, print_json, print_table
from rolegate.client.paging import join_pages
from rolegate.client.requests import admin_request
from rolegate.model import expiry
from rolegate.model.errors import Error, Malformed
from rolegate.model.names import ROLE_PREFIX
from rolegate.v1 import common_pb2

PAGE = 1000
_UNITS = {"d": "days", "h": "hours", "m": "minutes"}

Actor = Annotated[
    str,
    flag("--actor", "Who makes the change, for the history. Default: your login.", metavar="NAME"),
]
IfRevision = Annotated[
    str | None,
    flag("--if-revision", "Only if the workspace is unchanged since then.", metavar="REVISION"),
]
OnlyUser = Annotated[str, flag("--user", "Only this user.", metavar="USER")]
Grantee = Annotated[str, typer.Argument(help="A user, or group:NAME.")]
ExpiresIn = Annotated[
    str | None,
    flag("--expires-in", "Such as 90d, 12h or 15m. Default: no new end.", metavar="TIME"),
]


def say_if_former(connection: Connection, workspace: str, include_former: bool) -> None:
    """After an empty list, which an auditor could take for proof that nothing happened."""
    if workspace and not (include_former or connection.as_user):
        complain("nothing matches; check the name, or try --include-former for a deleted workspace")


def print_pages(
    pages: Iterable[Any],
    field: str,
    json: bool,
    header: Sequence[str],
    row: Callable[[Any], Sequence[str]],
) -> None:
    whole = join_pages(pages, field)
    if json:
        print_json(whole)
    else:
        print_table(header, map(row, getattr(whole, field)))


def moment(time: Timestamp) -> str:
    return f"{time.ToDatetime():%Y-%m-%d %H:%M:%S}Z"


def duration(text: str) -> timedelta | None:
    span = re.fullmatch(r"([0-9]{1,6})([dhm])", text)
    return timedelta(**{_UNITS[span[2]]: int(span[1])}) if span else None


def end_after(expires_in: str) -> datetime:
    if (span := duration(expires_in)) is None:
        raise Error("--expires-in takes a number and a unit, such as 90d, 12h or 15m")
    return datetime.now(UTC) + span


def past_time(text: str, flag_name: str) -> datetime:
    """An instant, a date in UTC, or how long ago."""
    try:
        span = duration(text)
        return expiry.exact_instant(text) if span is None else datetime.now(UTC) - span
    except (Malformed, OverflowError):
        forms = "2027-01-03, 2027-01-03T09:00:00Z, or how long ago, such as 7d, 12h or 15m"
        raise Error(f"{flag_name} takes {forms}") from None


def end_word(message: Any) -> str:
    return moment(message.expire_time) if message.HasField("expire_time") else "never"


def access_number(word: str) -> int:
    return common_pb2.Access.Value(f"ACCESS_{word.upper()}")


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
    workspace: str | None,
    actor: str,
    if_revision: str | None,
    json: bool,
    **fields: Any,
) -> None:
    fields |= {} if workspace is None else {"workspace": workspace}
    fields |= {} if if_revision is None else {"if_revision": if_revision}
    request = admin_request(method, actor=acting(actor), **fields)
    outcome = connection.call(getattr(connection.client.admin, method), request)
    if json:
        print_json(outcome)
    else:
        print(
            f"{'Changed' if outcome.changed else 'Nothing to change'}; revision {outcome.revision}."
        )
