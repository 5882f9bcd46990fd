"""`rolegate addresses`."""

from typing import Literal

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

addresses = typer.Typer(no_args_is_help=True)


@addresses.command("list")
@connected(Level.ADMIN, delegable=True)
def list_addresses(
    connection: Connection, workspace: str, user: OnlyUser = "", json: Json = False
) -> None:
    """List a workspace's address grants."""
    request = pb.ListAddressesRequest(workspace=workspace, user=user, page_size=PAGE)
    print_pages(
        connection.pages(connection.client.admin.ListAddresses, request),
        "addresses",
        json,
        ["USER", "ADDRESS", "ACCESS"],
        lambda grant: [grant.user, grant.address, access_word(grant.access)],
    )


@addresses.command("grant")
@connected(Level.ADMIN, delegable=True)
def grant_address(
    connection: Connection,
    user: Grantee,
    workspace: str,
    address: str,
    access: Literal["read", "write"],
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Set a user's or group's access to an address, '*@DOMAIN' or '*'."""
    fields = {"user": user, "address": address, "access": access_number(access)}
    change(connection, "GrantAddress", workspace, actor, if_revision, json, **fields)


@addresses.command("revoke")
@connected(Level.ADMIN, delegable=True)
def revoke_address(
    connection: Connection,
    user: Grantee,
    workspace: str,
    address: str,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Remove one grant. A wider grant that covers the address stays."""
    fields = {"user": user, "address": address}
    change(connection, "RevokeAddress", workspace, actor, if_revision, json, **fields)
