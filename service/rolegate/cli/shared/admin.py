"""What the commands that list and change things in a running service share."""

import getpass
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Protocol, TypeVar

import grpc
from google.protobuf.timestamp_pb2 import Timestamp

from rolegate.cli.shared.connection import Connection
from rolegate.cli.shared.options import Json, flag
from rolegate.cli.shared.output import complain, print_json, print_table
from rolegate.client.paging import join_pages
from rolegate.model import expiry
from rolegate.model.errors import Error, Malformed
from rolegate.model.names import ROLE_PREFIX

PAGE = 1000
_UNITS = {"d": "days", "h": "hours", "m": "minutes"}

Actor = Annotated[
    str, flag("--actor NAME", "The name to record in the history. Default: your login name.")
]
IfRevision = Annotated[
    str | None,
    flag(
        "--if-revision REVISION",
        "Make the change only if the workspace has not changed since this revision.",
    ),
]
OnlyUser = Annotated[str, flag("--user USER", "Only this user.")]
ExpiresIn = Annotated[
    str | None,
    flag(
        "--expires-in TIME",
        "Expire after this long, such as 90d, 12h or 15m. Default: set no new expiry.",
    ),
]


def say_if_former(connection: Connection, workspace: str, include_former: bool) -> None:
    """Prints a hint after an empty list, which could be taken as proof that nothing happened."""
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
    """Parses a timestamp, a date in UTC, or a time ago such as "7d". Raises Error."""
    try:
        span = duration(text)
        return expiry.exact_instant(text) if span is None else datetime.now(UTC) - span
    except (Malformed, OverflowError):
        forms = "2027-01-03, 2027-01-03T09:00:00Z, or how long ago, such as 7d, 12h or 15m"
        raise Error(f"{flag_name} takes {forms}") from None


def acting(actor: str) -> str:
    """Returns the name to record in the history: `actor`, or else the login name."""
    try:
        return actor or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""


def bare(role: str) -> str:
    return role.removeprefix(ROLE_PREFIX)


class _ChangeRequest(Protocol):
    actor: str
    if_revision: str


class _ChangeResponse(Protocol):
    changed: bool
    revision: str


_Request = TypeVar("_Request", bound=_ChangeRequest)
_Response = TypeVar("_Response", bound=_ChangeResponse)


@dataclass
class Editor(Connection):
    """A connection, with the flags that every command which changes rules has."""

    actor: Actor = ""
    if_revision: IfRevision = None
    json: Json = False

    def change(
        self, method: "grpc.UnaryUnaryMultiCallable[_Request, _Response]", request: _Request
    ) -> None:
        """Sends the request with those flags filled in, and prints the outcome."""
        request.actor = acting(self.actor)
        if self.if_revision is not None:
            request.if_revision = self.if_revision
        print_change(self.call(method, request), self.json)


def print_change(outcome: _ChangeResponse, json: bool) -> None:
    if json:
        print_json(outcome)
    else:
        print(
            f"{'Changed' if outcome.changed else 'Nothing to change'}; revision {outcome.revision}."
        )
