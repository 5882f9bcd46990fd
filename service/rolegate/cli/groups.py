"""`rolegate groups`."""

from contextlib import suppress
from typing import Annotated

import typer

from rolegate.cli.members import (
    Permanent,
    Roles,
    member_now,
    own_roles,
    print_ends,
    set_member_request,
    until,
)
from rolegate.cli.shared.admin import PAGE, Editor, ExpiresIn, end_after
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Json
from rolegate.cli.shared.output import print_json, print_table
from rolegate.client import RolegateError
from rolegate.client.paging import join_pages, whole_groups
from rolegate.model import names
from rolegate.model.errors import Error
from rolegate.model.names import GROUP_PREFIX
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2 as pb


def _bare(group: str) -> str:
    return names.group(group.removeprefix(GROUP_PREFIX))


Group = Annotated[str, typer.Argument(help="The group's name.", callback=_bare)]

groups = typer.Typer(no_args_is_help=True)


@groups.command("list")
@connected(Level.ADMIN, delegable=True)
def list_groups(connection: Connection, workspace: str, json: Json = False) -> None:
    """List groups, with their roles and their stored members."""
    request = pb.ListGroupsRequest(workspace=workspace, page_size=PAGE)
    whole = join_pages(connection.pages(connection.client.admin.ListGroups, request), "groups")
    found = whole_groups(whole.groups)
    if json:
        print_json(pb.ListGroupsResponse(groups=found, revision=whole.revision))
        return
    rows = (
        [group.name, ", ".join(own_roles(group)), member.user + until(member)]
        for group in found
        for member in group.members or [pb.GroupMember()]
    )
    print_table(["GROUP", "ROLES", "USER"], rows)


@groups.command("set")
@connected(Level.ADMIN, delegable=True)
def set_group(
    editor: Editor,
    group: Group,
    workspace: str,
    role: Roles = None,
    expires_in: ExpiresIn = None,
    permanent: Permanent = None,
) -> None:
    """Replace a group's roles."""
    user = GROUP_PREFIX + group
    request = set_member_request(workspace, user, role, expires_in, permanent)
    _require_groups(editor, workspace)
    editor.change(editor.client.admin.SetMember, request)
    if expires_in is None:
        print_ends(user, {t.role: t for t in _group_now(editor, workspace, group).timed_roles})


@groups.command("add")
@connected(Level.ADMIN, delegable=True)
def add_to_group(
    editor: Editor,
    user: str,
    workspace: str,
    group: Group,
    expires_in: ExpiresIn = None,
    # This flag has no variable, since ROLEGATE_PERMANENT names a role for `set`.
    permanent: Annotated[
        bool, typer.Option("--permanent", help="Keep them in the group with no expiry.")
    ] = False,
) -> None:
    """Add a user to a group, or change when they leave it.

    Without --expires-in or --permanent, someone who is already in the group keeps their expiry.
    Someone new leaves the group when their last role in the workspace expires, if it does.
    """
    request = pb.AddGroupMemberRequest(
        workspace=workspace, user=user, group=group, permanent=permanent
    )
    if expires_in is not None:
        request.expire_time.FromDatetime(end_after(expires_in))
    editor.change(editor.client.admin.AddGroupMember, request)
    if expires_in is None:
        found = member_now(editor, workspace, user).groups
        print_ends(user, {GROUP_PREFIX + one.name: one for one in found if one.name == group})


@groups.command("remove")
@connected(Level.ADMIN, delegable=True)
def remove_from_group(editor: Editor, user: str, workspace: str, group: Group) -> None:
    """Take a user out of a group."""
    request = pb.RemoveGroupMemberRequest(workspace=workspace, user=user, group=group)
    editor.change(editor.client.admin.RemoveGroupMember, request)


@groups.command("delete")
@connected(Level.ADMIN, delegable=True)
def delete_group(editor: Editor, group: Group, workspace: str) -> None:
    """Remove a group's roles, grants and members."""
    _require_groups(editor, workspace)
    request = pb.RemoveMemberRequest(workspace=workspace, user=GROUP_PREFIX + group)
    editor.change(editor.client.admin.RemoveMember, request)


def _group_now(connection: Connection, workspace: str, group: str) -> pb.Group:
    """Reads a group back after a change, as `member_now` does for a user."""
    with suppress(RolegateError, Error):
        request = pb.ListGroupsRequest(workspace=workspace, group=group, omit_members=True)
        for found in connection.call(connection.client.admin.ListGroups, request).groups:
            return found
    return pb.Group()


def _require_groups(connection: Connection, workspace: str) -> None:
    """Fails if the catalog has groups switched off, where "group:NAME" would be a user's id."""
    request = pb.ListGroupsRequest(workspace=workspace, page_size=1)
    connection.call(connection.client.admin.ListGroups, request)
