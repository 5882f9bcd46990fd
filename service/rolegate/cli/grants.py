"""`rolegate objects` and `rolegate addresses`.

An address is an object of the built-in kind "address". Its commands are shorthands that leave the
kind out. They use the address RPCs, because the history shows each change under its RPC's name.
"""

from typing import Annotated, Literal

import typer

from rolegate.cli.shared.admin import PAGE, Editor, OnlyUser, print_pages
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Json
from rolegate.cli.shared.output import access_word
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2 as pb
from rolegate.v1.common_pb2 import ACCESS_READ, ACCESS_WRITE

Grantee = Annotated[str, typer.Argument(help="A user, or group:NAME.")]
Kind = Annotated[str, typer.Argument(help="A kind of object, from the catalog's [objects].")]
Pattern = Annotated[str, typer.Argument(help="An object, or a pattern such as '/projects/**'.")]
Address = Annotated[str, typer.Argument(help="An address, '*@DOMAIN' or '*'.")]
Access = Literal["read", "write"]

_ACCESS = {"read": ACCESS_READ, "write": ACCESS_WRITE}

objects = typer.Typer(no_args_is_help=True)
addresses = typer.Typer(no_args_is_help=True)


@objects.command("list")
@connected(Level.ADMIN, delegable=True)
def list_objects(
    connection: Connection, workspace: str, user: OnlyUser = "", json: Json = False
) -> None:
    """List a workspace's grants of every kind, addresses included."""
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
    editor: Editor, user: Grantee, workspace: str, kind: Kind, pattern: Pattern, access: Access
) -> None:
    """Set a user's or a group's access to an object. Write access includes read."""
    request = pb.GrantObjectRequest(
        workspace=workspace, user=user, kind=kind, object=pattern, access=_ACCESS[access]
    )
    editor.change(editor.client.admin.GrantObject, request)


@objects.command("revoke")
@connected(Level.ADMIN, delegable=True)
def revoke_object(
    editor: Editor, user: Grantee, workspace: str, kind: Kind, pattern: Pattern
) -> None:
    """Remove one grant. A wider grant that also covers the object is not removed."""
    request = pb.RevokeObjectRequest(workspace=workspace, user=user, kind=kind, object=pattern)
    editor.change(editor.client.admin.RevokeObject, request)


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
    editor: Editor, user: Grantee, workspace: str, address: Address, access: Access
) -> None:
    """Set a user's or a group's access to an address. Write access includes read."""
    request = pb.GrantAddressRequest(
        workspace=workspace, user=user, address=address, access=_ACCESS[access]
    )
    editor.change(editor.client.admin.GrantAddress, request)


@addresses.command("revoke")
@connected(Level.ADMIN, delegable=True)
def revoke_address(editor: Editor, user: Grantee, workspace: str, address: Address) -> None:
    """Remove one grant. A wider grant that also covers the address is not removed."""
    request = pb.RevokeAddressRequest(workspace=workspace, user=user, address=address)
    editor.change(editor.client.admin.RevokeAddress, request)
