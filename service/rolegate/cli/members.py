"""`rolegate members`, and the parts of it that `rolegate groups` uses too."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated

import typer

from rolegate.cli.shared.admin import (
    PAGE,
    Editor,
    ExpiresIn,
    OnlyUser,
    bare,
    end_after,
    moment,
    print_pages,
)
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Json, flag
from rolegate.cli.shared.output import errors
from rolegate.client import RolegateError
from rolegate.common.text import printable
from rolegate.model.errors import Error
from rolegate.model.names import GROUP_PREFIX
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2 as pb

Roles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="ROLE",
        help="The roles to give. Without --expires-in, a role that they already have keeps its "
        "expiry. A new role expires when the roles that it replaces would have or, if it "
        "replaces none, with their last role.",
    ),
]
Permanent = Annotated[
    list[str] | None, flag("--permanent ROLE", "Give this role with no expiry. May be repeated.")
]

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
    editor: Editor,
    user: str,
    workspace: str,
    role: Roles = None,
    expires_in: ExpiresIn = None,
    permanent: Permanent = None,
) -> None:
    """Replace a user's roles in a workspace. They stay in their groups."""
    request = set_member_request(workspace, user, role, expires_in, permanent)
    editor.change(editor.client.admin.SetMember, request)
    member = member_now(editor, workspace, user)
    for held in _group_roles(member):
        errors.print(printable(f"{user} also holds {held}.", 2000), style="yellow")
    if expires_in is None:
        print_ends(user, {timed.role: timed for timed in member.timed_roles})


@members.command("remove")
@connected(Level.ADMIN, delegable=True)
def remove_member(editor: Editor, user: str, workspace: str) -> None:
    """Remove a user's roles, groups, addresses, objects, keys and app access in a workspace."""
    request = pb.RemoveMemberRequest(workspace=workspace, user=user)
    editor.change(editor.client.admin.RemoveMember, request)


def set_member_request(
    workspace: str,
    user: str,
    roles: list[str] | None,
    expires_in: str | None,
    permanent: list[str] | None,
) -> pb.SetMemberRequest:
    """Builds the request from a command's ROLE arguments, --expires-in and --permanent."""
    named, lasting = (dict.fromkeys(map(bare, some or ())) for some in (roles, permanent))
    if not named and (expires_in is not None or not lasting):
        raise Error("name at least one role")
    request = pb.SetMemberRequest(workspace=workspace, user=user, permanent_roles=lasting)
    if expires_in is None:
        request.roles.extend(role for role in named if role not in lasting)
    else:
        end = end_after(expires_in)
        for role in named:
            request.timed_roles.add(role=role, expire_time=end)
    return request


def member_now(connection: Connection, workspace: str, user: str) -> pb.Member:
    """Reads a member back after a change. Returns an empty Member if that fails.

    The change has been made, so it must not seem to have failed. For example, the user in --as may
    be allowed to change members but not to list them.
    """
    with suppress(RolegateError, Error):
        request = pb.ListMembersRequest(workspace=workspace, user=user)
        for member in connection.call(connection.client.admin.ListMembers, request).members:
            return member
    return pb.Member()


def print_ends(who: str, held: Mapping[str, pb.TimedRole | pb.MemberGroup]) -> None:
    """Tells the admin what will expire, after a command that was given no --expires-in."""
    if timed := [name + until(one) for name, one in held.items() if until(one)]:
        words = f"{who} has {', '.join(timed)}. --permanent removes an end."
        errors.print(printable(words, 2000), style="yellow")


def own_roles(holder: pb.Member | pb.Group) -> list[str]:
    """Returns the roles that are held directly, each with its expiry if it has one."""
    return [*holder.roles, *(timed.role + until(timed) for timed in holder.timed_roles)]


def until(held: pb.TimedRole | pb.MemberGroup | pb.GroupMember) -> str:
    return f" until {moment(held.expire_time)}" if held.HasField("expire_time") else ""


def _group_roles(member: pb.Member) -> list[str]:
    return [
        f"{role} through {GROUP_PREFIX}{group.name}{until(group)}"
        for group in member.groups
        for role in group.roles
    ]
