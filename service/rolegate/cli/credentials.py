"""`rolegate credentials`."""

from typing import Annotated, Literal

import typer

from rolegate.cli.shared.admin import PAGE, Actor, OnlyUser, acting, moment, print_pages
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.credentials import (
    RESTRICTION_COLUMNS,
    hold_cell,
    print_outcome,
    restriction_cells,
)
from rolegate.cli.shared.options import Json, flag
from rolegate.server.tokens import Level
from rolegate.v1 import workspace_pb2 as pb

credentials = typer.Typer(no_args_is_help=True)

HoldId = Annotated[
    str,
    flag("--hold ID", "Only the keys and apps under this hold. `credentials list` shows the ids."),
]


@credentials.command("list")
@connected(Level.ADMIN, delegable=True)
def list_credentials(
    connection: Connection,
    workspace: str,
    user: OnlyUser = "",
    hold: HoldId = "",
    json: Json = False,
) -> None:
    """List the keys and apps that have access to a workspace, and when each was last used there."""
    request = pb.ListCredentialsRequest(
        workspace=workspace, user=user, hold_id=hold, page_size=PAGE
    )
    print_pages(
        connection.pages(connection.client.admin.ListCredentials, request),
        "credentials",
        json,
        ["USER", "KIND", "ID", "NAME", *RESTRICTION_COLUMNS, "LAST USED", "ON HOLD"],
        lambda one: [
            one.user,
            "key" if one.key_id else "app",
            one.key_id or one.app,
            one.name,
            *restriction_cells(one),
            moment(one.last_use_time) if one.HasField("last_use_time") else "no record",
            hold_cell(one.hold),
        ],
    )


@credentials.command("revoke")
@connected(Level.ADMIN, delegable=True)
def revoke_credential(
    connection: Connection,
    user: str,
    workspace: str,
    kind: Literal["key", "app"],
    name: Annotated[str, typer.Argument(help="The key's or the app's id.", metavar="ID")],
    actor: Actor = "",
    json: Json = False,
) -> None:
    """Delete a key, or remove an app's access to one workspace. The app keeps any others."""
    request = pb.RevokeCredentialRequest(workspace=workspace, user=user, actor=acting(actor))
    setattr(request, "key_id" if kind == "key" else "app", name)
    gone = connection.call(connection.client.admin.RevokeCredential, request)
    nothing = f"Nothing to revoke: no such {kind} of theirs there."
    print_outcome(gone, json, "Revoked." if gone.changed else nothing)


@credentials.command("restore")
@connected(Level.ADMIN, delegable=True)
def restore_credentials(
    connection: Connection,
    workspace: Annotated[
        str,
        typer.Argument(help="The workspace. With --hold, omit it to restore in every workspace."),
    ] = "",
    user: OnlyUser = "",
    key: Annotated[str, flag("--key-id ID", "With --user: only this key.")] = "",
    app: Annotated[str, flag("--app ID", "With --user: only this app.")] = "",
    hold: HoldId = "",
    actor: Actor = "",
    json: Json = False,
) -> None:
    """Let keys and apps that are on hold work again.

    They go on hold when their owner stops being a member, for example by a file edit or an expiry.
    Use --user to restore one person's, or --hold to restore all that one edit put on hold.
    """
    request = pb.RestoreCredentialsRequest(
        workspace=workspace, user=user, key_id=key, app=app, hold_id=hold, actor=acting(actor)
    )
    done = connection.call(connection.client.admin.RestoreCredentials, request)
    words = f"Restored {done.restored}." if done.restored else "Nothing was restored."
    if done.still_held:
        why = "are not members" + (", or have more access than you" if connection.as_user else "")
        words += f" {done.still_held} stay(s) on hold, since their owners {why}."
    print_outcome(done, json, words)
