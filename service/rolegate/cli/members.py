"""`members` and `addresses`: what a user holds in a workspace."""

from typing import Literal

import typer

from rolegate.cli.asking import access_word
from rolegate.cli.connection import Connection, connected
from rolegate.cli.managing import PAGE, Actor, IfRevision, OnlyUser, bare, change, print_pages
from rolegate.cli.options import Json
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2 as pb
from rolegate.v1 import common_pb2

members = typer.Typer(help="List and change who holds which role.", no_args_is_help=True)
addresses = typer.Typer(help="List and change who may use which address.", no_args_is_help=True)


def register(app: typer.Typer) -> None:
    app.add_typer(members, name="members")
    app.add_typer(addresses, name="addresses")


@members.command("list")
@connected(Level.ADMIN)
def list_members(
    connection: Connection, workspace: str, user: OnlyUser = "", json: Json = False
) -> None:
    """List a workspace's members."""
    request = pb.ListMembersRequest(workspace=workspace, user=user, page_size=PAGE)
    pages = connection.pages(connection.client.admin.ListMembers, request)
    print_pages(pages, "members", json, ["USER", "ROLES"], lambda m: [m.user, ", ".join(m.roles)])


@members.command("set")
@connected(Level.ADMIN)
def set_member(
    connection: Connection,
    user: str,
    workspace: str,
    role: list[str],
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Give a user exactly these roles."""
    held = map(bare, role)
    change(connection, "SetMember", workspace, actor, if_revision, json, user=user, roles=held)


@members.command("remove")
@connected(Level.ADMIN)
def remove_member(
    connection: Connection,
    user: str,
    workspace: str,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Remove a user's roles, addresses, keys and app access in a workspace."""
    change(connection, "RemoveMember", workspace, actor, if_revision, json, user=user)


@addresses.command("list")
@connected(Level.ADMIN)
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
@connected(Level.ADMIN)
def grant_address(
    connection: Connection,
    user: str,
    workspace: str,
    address: str,
    access: Literal["read", "write"],
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Set a user's access to an address, '*@DOMAIN' or '*'."""
    number = common_pb2.Access.Value(f"ACCESS_{access.upper()}")
    fields = {"user": user, "address": address, "access": number}
    change(connection, "GrantAddress", workspace, actor, if_revision, json, **fields)


@addresses.command("revoke")
@connected(Level.ADMIN)
def revoke_address(
    connection: Connection,
    user: str,
    workspace: str,
    address: str,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Remove one grant. A wider grant that covers the address stays."""
    fields = {"user": user, "address": address}
    change(connection, "RevokeAddress", workspace, actor, if_revision, json, **fields)
