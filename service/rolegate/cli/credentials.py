"""`rolegate credentials`."""

from typing import Annotated, Literal

import typer

from rolegate.cli.shared.admin import (
    PAGE,
    Actor,
    OnlyUser,
    acting,
    moment,
    newer_service,
    print_pages,
)
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.credentials import RESTRICTION_COLUMNS, print_outcome, restriction_cells
from rolegate.cli.shared.options import Json
from rolegate.server.tokens import Level
from rolegate.v1 import workspace_pb2 as pb

credentials = typer.Typer(no_args_is_help=True)


@credentials.command("list")
@connected(Level.ADMIN, delegable=True)
def list_credentials(
    connection: Connection, workspace: str, user: OnlyUser = "", json: Json = False
) -> None:
    """List the keys and apps that reach a workspace, with when each was last used there."""
    request = pb.ListCredentialsRequest(workspace=workspace, user=user, page_size=PAGE)
    print_pages(
        connection.pages(connection.client.admin.ListCredentials, request),
        "credentials",
        json,
        ["USER", "KIND", "ID", "NAME", *RESTRICTION_COLUMNS, "LAST USED"],
        lambda one: [
            one.user,
            "key" if one.key_id else "app",
            one.key_id or one.app,
            one.name,
            *restriction_cells(one),
            moment(one.last_use_time) if one.HasField("last_use_time") else "no record",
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
    """Delete a key, or take a workspace from an app. The app keeps its others."""
    request = pb.RevokeCredentialRequest(workspace=workspace, user=user, actor=acting(actor))
    setattr(request, "key_id" if kind == "key" else "app", name)
    with newer_service():
        gone = connection.call(connection.client.admin.RevokeCredential, request)
    nothing = f"Nothing to revoke: no such {kind} of theirs there."
    print_outcome(gone, json, "Revoked." if gone.changed else nothing)
