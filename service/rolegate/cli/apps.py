"""`rolegate apps`."""

from typing import Annotated

import typer

from rolegate.cli.shared.admin import PAGE, Actor, ExpiresIn, print_pages
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.credentials import (
    RESTRICTION_COLUMNS,
    Addresses,
    call_accounts,
    print_outcome,
    print_secret,
    restriction_cells,
    restriction_fields,
)
from rolegate.cli.shared.options import Json, flag
from rolegate.cli.shared.questions import Scopes
from rolegate.cli.shared.scope_warnings import warn_of_scopes
from rolegate.server.tokens import Level
from rolegate.v1 import account_pb2 as pb

apps = typer.Typer(no_args_is_help=True)


@apps.command("list")
@connected(Level.ACCOUNT)
def list_apps(connection: Connection, user: str, json: Json = False) -> None:
    """List a user's connected apps."""
    request = pb.ListConnectedAppsRequest(user=user, page_size=PAGE)
    print_pages(
        connection.pages(connection.client.accounts.ListConnectedApps, request),
        "apps",
        json,
        ["APP", "NAME", "WORKSPACES", "TOKENS", *RESTRICTION_COLUMNS, "DEFAULT"],
        lambda a: [
            a.app,
            a.name,
            ", ".join(a.workspaces),
            str(a.token_count),
            *restriction_cells(a),
            _default_cell(a),
        ],
    )


def _default_cell(app: pb.ConnectedApp) -> str:
    default = app.default_workspace or app.workspaces[0]  # an older service names none
    return default if default in app.workspaces else f"{default} (lost)"


@apps.command("approve")
@connected(Level.ACCOUNT)
def approve_app(
    connection: Connection,
    user: str,
    app: str,
    workspace: list[str],
    name: Annotated[str, flag("--name", "What the app is called.", metavar="TEXT")] = "",
    scope: Scopes = None,
    address: Addresses = None,
    expires_in: ExpiresIn = None,
    actor: Actor = "",
    json: Json = False,
) -> None:
    """Approve an app for a user, replacing any earlier approval.

    The first workspace is its default.
    """
    fields = {"user": user, "app": app, "name": name, "workspaces": workspace}
    approved = call_accounts(
        connection, "ApproveApp", actor, **fields, **restriction_fields(scope, address, expires_in)
    )
    print_outcome(approved, json, "Approved.")
    warn_of_scopes(connection, scope, user, workspaces=workspace)


@apps.command("token")
@connected(Level.ACCOUNT)
def issue_token(
    connection: Connection,
    user: str,
    app: str,
    scope: Scopes = None,
    expires_in: ExpiresIn = None,
    actor: Actor = "",
    json: Json = False,
) -> None:
    """Issue a token for an approved app, and print it."""
    restrictions = restriction_fields(scope, None, expires_in)
    print_secret(
        call_accounts(connection, "IssueAppToken", actor, user=user, app=app, **restrictions),
        json,
        "Issued.",
    )
    warn_of_scopes(connection, scope, user, app=app)


@apps.command("revoke")
@connected(Level.ACCOUNT)
def revoke_app(
    connection: Connection, user: str, app: str, actor: Actor = "", json: Json = False
) -> None:
    """Delete an approval and all its tokens."""
    gone = call_accounts(connection, "RevokeApp", actor, user=user, app=app)
    print_outcome(
        gone, json, "Revoked." if gone.changed else "Nothing to revoke: no such app of theirs."
    )
