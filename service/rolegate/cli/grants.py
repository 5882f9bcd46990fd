"""`rolegate objects` and `rolegate addresses`.

An address is an object of the built-in kind "address". Its commands are shorthands that leave the
kind out. They use the address RPCs, because the history shows each change under its RPC's name.
"""

from typing import Annotated, Literal

import typer

from rolegate.cli.shared.admin import Editor, Reader, admin_command
from rolegate.cli.shared.options import OnlyUser
from rolegate.cli.shared.output import access_word, warn
from rolegate.model.names import ANY
from rolegate.v1 import admin_pb2 as pb
from rolegate.v1.common_pb2 import ACCESS_READ, ACCESS_WRITE

Grantee = Annotated[str, typer.Argument(help="A user, or group:NAME.")]
ObjectGrantee = Annotated[str, typer.Argument(help="A user, group:NAME or role:NAME.")]
Workspace = Annotated[str, typer.Argument(help="A workspace or, for a shared role, '*' for all.")]
Kind = Annotated[str, typer.Argument(help="A kind of object, from the catalog's [objects].")]
Pattern = Annotated[str, typer.Argument(help="An object, or a pattern such as '/a/**' or '<=500'.")]
Address = Annotated[str, typer.Argument(help="An address, '*@DOMAIN' or '*'.")]
Access = Literal["read", "write"]

_ACCESS = {"read": ACCESS_READ, "write": ACCESS_WRITE}

objects = typer.Typer(no_args_is_help=True)
addresses = typer.Typer(no_args_is_help=True)


@admin_command(objects, "list")
def list_objects(reader: Reader, workspace: Workspace, user: OnlyUser = "") -> None:
    """List a workspace's grants of every kind, addresses and those to roles included."""
    request = pb.ListObjectsRequest(workspace=workspace, user=user)
    found = reader.list_all(reader.client.admin.ListObjects, request, "objects")
    header = ["USER", "KIND", "OBJECT", "ACCESS"]
    if any(grant.workspace == ANY for grant in found.objects):
        header.append("WORKSPACE")
    rows = ([g.user, g.kind, g.object, access_word(g.access), g.workspace] for g in found.objects)
    reader.print(found, header, (row[: len(header)] for row in rows), found.objects)


@admin_command(objects, "grant")
def grant_object(
    editor: Editor,
    user: ObjectGrantee,
    workspace: Workspace,
    kind: Kind,
    pattern: Pattern,
    access: Access,
) -> None:
    """Set a user's, a group's or a role's access to an object. Write access includes read."""
    request = pb.GrantObjectRequest(
        workspace=workspace, user=user, kind=kind, object=pattern, access=_ACCESS[access]
    )
    if warning := editor.change(editor.client.admin.GrantObject, request).warning:
        warn(warning)


@admin_command(objects, "revoke")
def revoke_object(
    editor: Editor, user: ObjectGrantee, workspace: Workspace, kind: Kind, pattern: Pattern
) -> None:
    """Remove one grant. A wider grant that also covers the object is not removed."""
    request = pb.RevokeObjectRequest(workspace=workspace, user=user, kind=kind, object=pattern)
    editor.change(editor.client.admin.RevokeObject, request)


@admin_command(addresses, "list")
def list_addresses(reader: Reader, workspace: str, user: OnlyUser = "") -> None:
    """List a workspace's address grants."""
    request = pb.ListAddressesRequest(workspace=workspace, user=user)
    found = reader.list_all(reader.client.admin.ListAddresses, request, "addresses")
    rows = ([grant.user, grant.address, access_word(grant.access)] for grant in found.addresses)
    reader.print(found, ["USER", "ADDRESS", "ACCESS"], rows, found.addresses)


@admin_command(addresses, "grant")
def grant_address(
    editor: Editor, user: Grantee, workspace: str, address: Address, access: Access
) -> None:
    """Set a user's or a group's access to an address. Write access includes read."""
    request = pb.GrantAddressRequest(
        workspace=workspace, user=user, address=address, access=_ACCESS[access]
    )
    editor.change(editor.client.admin.GrantAddress, request)


@admin_command(addresses, "revoke")
def revoke_address(editor: Editor, user: Grantee, workspace: str, address: Address) -> None:
    """Remove one grant. A wider grant that also covers the address is not removed."""
    request = pb.RevokeAddressRequest(workspace=workspace, user=user, address=address)
    editor.change(editor.client.admin.RevokeAddress, request)
