"""`rolegate groups`."""

from typing import Annotated

import typer

from rolegate.cli.shared.admin import (
    PAGE,
    Actor,
    ExpiresIn,
    IfRevision,
    change,
    end_after,
)
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.holdings import (
    Permanent,
    Roles,
    group_now,
    member_now,
    own_roles,
    print_ends,
    role_change,
    until,
)
from rolegate.cli.shared.options import Json
from rolegate.cli.shared.output import print_json, print_table
from rolegate.client.paging import join_pages, whole_groups
from rolegate.model import names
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
    """List groups, with their roles and their stored people."""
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
    connection: Connection,
    group: Group,
    workspace: str,
    role: Roles = None,
    expires_in: ExpiresIn = None,
    permanent: Permanent = None,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Give a group exactly these roles."""
    method, fields = role_change(role, expires_in, permanent)
    user = _as_user(connection, group, workspace)
    change(connection, method, workspace, actor, if_revision, json, user=user, **fields)
    if expires_in is None:
        print_ends(user, {t.role: t for t in group_now(connection, workspace, group).timed_roles})


@groups.command("add")
@connected(Level.ADMIN, delegable=True)
def add_to_group(
    connection: Connection,
    user: str,
    workspace: str,
    group: Group,
    expires_in: ExpiresIn = None,
    # With no variable, since ROLEGATE_PERMANENT names a role.
    permanent: Annotated[
        bool, typer.Option("--permanent", help="Give their place in it no end.")
    ] = False,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Put a user in a group, or change when they leave it.

    With no end named, their place keeps its end, or takes that of their membership.
    """
    end = None if expires_in is None else end_after(expires_in)
    fields = {"user": user, "group": group, "expire_time": end, "permanent": permanent}
    change(connection, "AddGroupMember", workspace, actor, if_revision, json, **fields)
    if expires_in is None:
        places = member_now(connection, workspace, user).groups
        print_ends(user, {GROUP_PREFIX + one.name: one for one in places if one.name == group})


@groups.command("remove")
@connected(Level.ADMIN, delegable=True)
def remove_from_group(
    connection: Connection,
    user: str,
    workspace: str,
    group: Group,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Take a user out of a group."""
    fields = {"user": user, "group": group}
    change(connection, "RemoveGroupMember", workspace, actor, if_revision, json, **fields)


@groups.command("delete")
@connected(Level.ADMIN, delegable=True)
def delete_group(
    connection: Connection,
    group: Group,
    workspace: str,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Remove all that a group holds, and take everyone out."""
    user = _as_user(connection, group, workspace)
    change(connection, "RemoveMember", workspace, actor, if_revision, json, user=user)


def _as_user(connection: Connection, group: str, workspace: str) -> str:
    """Fails where there are no groups, since "group:NAME" would be some user's id there."""
    request = pb.ListGroupsRequest(workspace=workspace, page_size=1)
    connection.call(connection.client.admin.ListGroups, request)
    return GROUP_PREFIX + group
