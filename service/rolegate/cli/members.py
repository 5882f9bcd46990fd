"""`rolegate members`."""

import typer

from rolegate.cli.shared.admin import PAGE, Actor, IfRevision, OnlyUser, bare, change, print_pages
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Json
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2 as pb

members = typer.Typer(help="List and change who holds which role.", no_args_is_help=True)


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
