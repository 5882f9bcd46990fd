"""`rolegate members`."""

import typer

from rolegate.cli.shared.admin import (
    PAGE,
    Actor,
    ExpiresIn,
    IfRevision,
    OnlyUser,
    change,
    print_pages,
)
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.holdings import (
    Permanent,
    Roles,
    member_now,
    own_roles,
    print_ends,
    role_change,
    until,
)
from rolegate.cli.shared.options import Json
from rolegate.cli.shared.output import errors
from rolegate.common.text import printable
from rolegate.model.names import GROUP_PREFIX
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2 as pb

members = typer.Typer(no_args_is_help=True)


@members.command("list")
@connected(Level.ADMIN, delegable=True)
def list_members(
    connection: Connection, workspace: str, user: OnlyUser = "", json: Json = False
) -> None:
    """List a workspace's members, with their own roles and those of their groups."""
    request = pb.ListMembersRequest(workspace=workspace, user=user, page_size=PAGE)
    print_pages(
        connection.pages(connection.client.admin.ListMembers, request),
        "members",
        json,
        ["USER", "ROLES"],
        lambda member: [member.user, ", ".join(own_roles(member) + _group_roles(member))],
    )


@members.command("set")
@connected(Level.ADMIN, delegable=True)
def set_member(
    connection: Connection,
    user: str,
    workspace: str,
    role: Roles = None,
    expires_in: ExpiresIn = None,
    permanent: Permanent = None,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Give a user exactly these roles, in place of all their own. They stay in their groups."""
    method, fields = role_change(role, expires_in, permanent)
    change(connection, method, workspace, actor, if_revision, json, user=user, **fields)
    member = member_now(connection, workspace, user)
    for held in _group_roles(member):
        errors.print(printable(f"{user} also holds {held}.", 2000), style="yellow")
    if expires_in is None:
        print_ends(user, {timed.role: timed for timed in member.timed_roles})


@members.command("remove")
@connected(Level.ADMIN, delegable=True)
def remove_member(
    connection: Connection,
    user: str,
    workspace: str,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Remove a user's roles, groups, addresses, objects, keys and app access in a workspace."""
    change(connection, "RemoveMember", workspace, actor, if_revision, json, user=user)


def _group_roles(member: pb.Member) -> list[str]:
    return [
        f"{role} through {GROUP_PREFIX}{group.name}{until(group)}"
        for group in member.groups
        for role in group.roles
    ]
