"""What `check`, `tools` and `whoami` share: they ask a running service or a stored policy."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rolegate.cli.shared.connection import Connection
from rolegate.cli.shared.options import flag, typed
from rolegate.model import names
from rolegate.model.errors import Error
from rolegate.v1 import common_pb2
from rolegate.v1 import policy_pb2 as pb

if TYPE_CHECKING:
    from rolegate.decision.policy import Policy


Scopes = Annotated[
    list[str] | None,
    flag("--scope", "Narrow the role to this permission. May be repeated.", metavar="PERMISSION"),
]

App = Annotated[
    str | None, flag("--app", "Ask as this connected app (with --server).", metavar="APP")
]


def local_policy(
    connection: Connection,
    context: typer.Context,
    policies: Path | None,
    database: str | None,
    app: str | None,
) -> "Policy | None":
    """The policy to ask, or None to ask the service."""
    named = typed(context, "policies") or typed(context, "database")
    if named and typed(context, "server"):
        raise Error("give --server, or --policies or --database, not both")
    if connection.server and not named:
        return None
    if app is not None:
        raise Error("--app needs --server, since the service keeps the approvals")
    from rolegate.cli.reports.problems import policy_of
    from rolegate.cli.shared.sources import read_source, say_if_shipped

    say_if_shipped(policies, database)
    return policy_of(read_source(context, policies, database))


def caller_message(user: str, scopes: list[str] | None, app: str | None) -> pb.Caller:
    narrowed = common_pb2.Scopes(permissions=scopes) if scopes else None
    return pb.Caller(user=names.user(user), scopes=narrowed, app=app)


def call_arguments(pairs: list[str]) -> dict[str, str | list[str]]:
    values: dict[str, list[str]] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise Error(f"--arg takes NAME=VALUE, not {names.quoted(pair)}")
        values.setdefault(name, []).append(value)
    return {name: given[0] if len(given) == 1 else given for name, given in values.items()}
