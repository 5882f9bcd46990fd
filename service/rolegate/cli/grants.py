"""`rolegate objects`."""

from typing import Annotated, Literal

import typer

from rolegate.cli.shared.admin import (
    PAGE,
    Actor,
    Grantee,
    IfRevision,
    OnlyUser,
    access_number,
    change,
    print_pages,
)
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Json
from rolegate.cli.shared.output import access_word
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2 as pb

Kind = Annotated[str, typer.Argument(help="A kind from the catalog's [objects].")]
Pattern = Annotated[str, typer.Argument(help="An object, or a pattern such as '/projects/**'.")]

objects = typer.Typer(no_args_is_help=True)


@objects.command("list")
@connected(Level.ADMIN, delegable=True)
def list_objects(
    connection: Connection, workspace: str, user: OnlyUser = "", json: Json = False
) -> None:
    """List a workspace's grants of every kind."""
    request = pb.ListObjectsRequest(workspace=workspace, user=user, page_size=PAGE)
    print_pages(
        connection.pages(connection.client.admin.ListObjects, request),
        "objects",
        json,
        ["USER", "KIND", "OBJECT", "ACCESS"],
        lambda grant: [grant.user, grant.kind, grant.object, access_word(grant.access)],
    )


@objects.command("grant")
@connected(Level.ADMIN, delegable=True)
def grant_object(
    connection: Connection,
    user: Grantee,
    workspace: str,
    kind: Kind,
    pattern: Pattern,
    access: Literal["read", "write"],
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Set a user's or group's access to an object."""
    fields = {"user": user, "kind": kind, "object": pattern, "access": access_number(access)}
    change(connection, "GrantObject", workspace, actor, if_revision, json, **fields)


@objects.command("revoke")
@connected(Level.ADMIN, delegable=True)
def revoke_object(
    connection: Connection,
    user: Grantee,
    workspace: str,
    kind: Kind,
    pattern: Pattern,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Remove one grant. A wider grant that covers the object stays."""
    fields = {"user": user, "kind": kind, "object": pattern}
    change(connection, "RevokeObject", workspace, actor, if_revision, json, **fields)
