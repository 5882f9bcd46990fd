"""`rolegate apps`."""

from typing import Annotated

import typer

from rolegate.cli.shared.admin import PAGE, Actor, ExpiresIn, acting, print_pages
from rolegate.cli.shared.call_flags import Scopes
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.credentials import (
    RESTRICTION_COLUMNS,
    Addresses,
    allowlist,
    hold_cell,
    print_outcome,
    print_secret,
    restrict,
    restriction_cells,
)
from rolegate.cli.shared.options import Json, flag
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
        ["APP", "NAME", "WORKSPACES", "TOKENS", *RESTRICTION_COLUMNS, "ON HOLD"],
        lambda a: [
            a.app,
            a.name,
            ", ".join(a.workspaces),
            str(a.token_count),
            *restriction_cells(a),
            ", ".join(f"in {hold.workspace}: {hold_cell(hold)}" for hold in a.holds) or "no",
        ],
    )


@apps.command("approve")
@connected(Level.ACCOUNT)
def approve_app(
    connection: Connection,
    user: str,
    app: str,
    workspace: list[str],
    name: Annotated[str, flag("--name TEXT", "The app's display name.")] = "",
    scope: Scopes = None,
    address: Addresses = None,
    expires_in: ExpiresIn = None,
    whole_role: Annotated[
        bool, flag("--whole-role", "Remove the scopes of an earlier approval.")
    ] = False,
    all_addresses: Annotated[
        bool, flag("--all-addresses", "Remove the address limits of an earlier approval.")
    ] = False,
    never_expires: Annotated[
        bool, flag("--never-expires", "Remove the expiry of an earlier approval.")
    ] = False,
    actor: Actor = "",
    json: Json = False,
) -> None:
    """Approve an app for a user, in exactly these workspaces.

    If the app is already approved, it keeps its name, scopes, addresses and expiry, unless a flag
    replaces or removes them.
    """
    request = pb.ApproveAppRequest(
        user=user,
        app=app,
        name=name,
        workspaces=workspace,
        address_allowlist=allowlist(address),
        whole_role=whole_role,
        all_addresses=all_addresses,
        never_expires=never_expires,
        actor=acting(actor),
    )
    restrict(request, scope, expires_in)
    approved = connection.call(connection.client.accounts.ApproveApp, request)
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
    request = pb.IssueAppTokenRequest(user=user, app=app, actor=acting(actor))
    restrict(request, scope, expires_in)
    print_secret(
        connection.call(connection.client.accounts.IssueAppToken, request), json, "Issued."
    )
    warn_of_scopes(connection, scope, user, app=app)


@apps.command("restore")
@connected(Level.ACCOUNT)
def restore_app(
    connection: Connection,
    user: str,
    app: str,
    workspace: str,
    actor: Actor = "",
    json: Json = False,
) -> None:
    """Let an app that is on hold in a workspace work there again, with its existing tokens."""
    request = pb.RestoreAppRequest(user=user, app=app, workspace=workspace, actor=acting(actor))
    done = connection.call(connection.client.accounts.RestoreApp, request)
    print_outcome(done, json, "Restored." if done.changed else "Nothing to restore.")


@apps.command("revoke")
@connected(Level.ACCOUNT)
def revoke_app(
    connection: Connection, user: str, app: str, actor: Actor = "", json: Json = False
) -> None:
    """Delete an approval and all its tokens."""
    request = pb.RevokeAppRequest(user=user, app=app, actor=acting(actor))
    gone = connection.call(connection.client.accounts.RevokeApp, request)
    print_outcome(
        gone, json, "Revoked." if gone.changed else "Nothing to revoke: no such app of theirs."
    )
