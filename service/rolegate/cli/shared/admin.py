"""What the commands that list and change things in a running service share."""

import getpass
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Protocol, TypeVar

import typer
from google.protobuf.timestamp_pb2 import Timestamp
from grpc import UnaryUnaryMultiCallable

from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Command, Json, flag
from rolegate.cli.shared.output import print_json, print_table
from rolegate.cli.shared.people import Named, with_names
from rolegate.common import durations
from rolegate.model import expiry
from rolegate.model.errors import Error, Malformed
from rolegate.model.names import ROLE_PREFIX
from rolegate.server.tokens import Level


def admin_command(group: typer.Typer, name: str) -> Callable[[Command], Command]:
    """Declares a subcommand that needs the admin token, or --as with the account token."""
    return lambda command: group.command(name)(connected(Level.ADMIN, delegable=True)(command))


def account_command(group: typer.Typer, name: str) -> Callable[[Command], Command]:
    """Declares a subcommand that needs the account token."""
    return lambda command: group.command(name)(connected(Level.ACCOUNT)(command))


def end_after(expires_in: str | None) -> Timestamp | None:
    if expires_in is None:
        return None
    if (span := durations.parse(expires_in)) is None:
        raise Error(f"--expires-in takes {durations.FORM}")
    end = Timestamp()
    end.FromDatetime(datetime.now(UTC) + span)
    return end


def past_time(text: str, flag_name: str) -> datetime:
    """Parses a timestamp, a date in UTC, or a time ago such as "7d". Raises Error."""
    try:
        span = durations.parse(text)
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


@dataclass
class Reader(Connection):
    """A connection, with the flag of every command that lists things."""

    json: Json = False

    def print(
        self,
        found: object,
        header: Sequence[str],
        rows: Iterable[Sequence[str]],
        people: Iterable[Named] = (),
    ) -> None:
        """`people` has an item for each row, if the rows are about people."""
        if self.json:
            print_json(found)
        else:
            print_table(*with_names(header, rows, people))


class _Request(Protocol):
    actor: str


class _EditRequest(_Request, Protocol):
    if_revision: str


class _EditResponse(Protocol):
    changed: bool
    revision: str


_Sent = TypeVar("_Sent", bound=_Request)
_Answer = TypeVar("_Answer")
_Edit = TypeVar("_Edit", bound=_EditRequest)
_Edited = TypeVar("_Edited", bound=_EditResponse)


@dataclass
class Writer(Connection):
    """A connection, with the flags of every command that changes something."""

    actor: Annotated[
        str, flag("--actor NAME", "The name to record in the history. Default: your login name.")
    ] = ""
    json: Json = False

    def send(self, method: "UnaryUnaryMultiCallable[_Sent, _Answer]", request: _Sent) -> _Answer:
        request.actor = acting(self.actor)
        return self.call(method, request)

    def print(self, response: object, words: str) -> None:
        if self.json:
            print_json(response)
        else:
            print(words, flush=True)  # so that in a log it comes before any warning

    def print_change(self, outcome: _EditResponse) -> None:
        words = "Changed" if outcome.changed else "Nothing to change"
        self.print(outcome, f"{words}; revision {outcome.revision}.")


@dataclass
class Editor(Writer):
    """A writer for the commands that change rules."""

    if_revision: Annotated[
        str | None,
        flag(
            "--if-revision REVISION",
            "Make the change only if the workspace has not changed since this revision.",
        ),
    ] = None

    def change(self, method: "UnaryUnaryMultiCallable[_Edit, _Edited]", request: _Edit) -> _Edited:
        if self.if_revision is not None:
            request.if_revision = self.if_revision
        self.print_change(response := self.send(method, request))
        return response
