"""`rolegate members` and `rolegate groups`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from shlex import join
from typing import Annotated

import typer

from rolegate.cli.shared.admin import (
    Editor,
    Reader,
    Writer,
    account_command,
    admin_command,
    bare,
    end_after,
)
from rolegate.cli.shared.connection import Connection
from rolegate.cli.shared.options import ExpiresIn, OnlyUser, flag
from rolegate.cli.shared.output import moment, warn
from rolegate.cli.shared.people import Search, group_source, suggest_ids
from rolegate.client import RolegateError
from rolegate.client.paging import whole_groups
from rolegate.common.rule_lines import join_line
from rolegate.model import names
from rolegate.model.errors import Error
from rolegate.model.names import GROUP_PREFIX
from rolegate.v1 import admin_pb2 as pb
from rolegate.v1.common_pb2 import GROUP_SOURCE_SIGN_IN
from rolegate.v1.invitation_pb2 import LeaveWorkspaceRequest
from rolegate.v1.suspension_pb2 import SuspensionSource


@dataclass
class _Roles:
    """The arguments of `members set` and `groups set`."""

    role: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ROLE",
            help="The roles to give. Without --expires-in, a role that they already have keeps its "
            "expiry. A new role expires when the roles that it replaces would have or, if it "
            "replaces none, with their last role.",
        ),
    ] = None
    expires_in: ExpiresIn = None
    permanent: Annotated[
        list[str] | None,
        flag("--permanent ROLE", "Give this role with no expiry. May be repeated."),
    ] = None

    def request(self, workspace: str, user: str) -> pb.SetMemberRequest:
        named = dict.fromkeys(map(bare, self.role or ()))
        lasting = dict.fromkeys(map(bare, self.permanent or ()))
        if not named and (self.expires_in is not None or not lasting):
            raise Error("name at least one role")
        request = pb.SetMemberRequest(workspace=workspace, user=user, permanent_roles=lasting)
        if end := end_after(self.expires_in):
            request.timed_roles.extend(pb.TimedRole(role=role, expire_time=end) for role in named)
        else:
            request.roles.extend(role for role in named if role not in lasting)
        return request


def _group_name(group: str) -> str:
    return names.group(group.removeprefix(GROUP_PREFIX))


Group = Annotated[str, typer.Argument(help="The group's name.", callback=_group_name)]

members = typer.Typer(no_args_is_help=True)
groups = typer.Typer(no_args_is_help=True)


@admin_command(members, "list")
def list_members(reader: Reader, workspace: str, user: OnlyUser = "", search: Search = "") -> None:
    """List a workspace's members, with their own roles and those of their groups."""
    request = pb.ListMembersRequest(workspace=workspace, user=user, search=search)
    found = reader.list_all(reader.client.admin.ListMembers, request, "members")
    rows = (
        [member.user, ", ".join(_own_roles(member) + _group_roles(member)), _suspended(member)]
        for member in found.members
    )
    reader.print(found, ["USER", "ROLES", _state_title(found.members)], rows, found.members)
    _warn_if_suspended(found)
    if not found.members:
        suggest_ids(reader, workspace, user)


def print_people(reader: Reader, found: pb.ListPeopleResponse) -> None:
    """Prints the table of `people list`, which always has all its columns."""
    rows = (
        [
            one.user,
            one.profile.display_name or "-",
            one.profile.email or "-",
            _suspended(one) or "active",
            "yes" if one.profile.by_scim else "no",
            ", ".join(sorted(_all_roles(one))) or "none",
            ", ".join(join_line([group.name]) + _place(group) for group in one.groups),
        ]
        for one in found.people
    )
    reader.print(found, ["USER", "DISPLAY NAME", "EMAIL", "STATE", "SCIM", "ROLES", "GROUPS"], rows)
    _warn_if_suspended(found)


@admin_command(members, "set")
def set_member(editor: Editor, user: str, workspace: str, roles: _Roles) -> None:
    """Replace a user's roles in a workspace. They stay in their groups."""
    editor.change(editor.client.admin.SetMember, roles.request(workspace, user))
    member = _member_now(editor, workspace, user)
    for held in _group_roles(member):
        warn(f"{user} also holds {held}.")
    if roles.expires_in is None:
        _print_ends(user, {timed.role: timed for timed in member.timed_roles})


@admin_command(members, "remove")
def remove_member(editor: Editor, user: str, workspace: str) -> None:
    """Remove a user's roles, groups, addresses, objects, keys and app access in a workspace."""
    request = pb.RemoveMemberRequest(workspace=workspace, user=user)
    before = _member_now(editor, workspace, user)
    editor.change(editor.client.admin.RemoveMember, request)
    suspend = f"To keep them out, run `rolegate people suspend {join([user, workspace])}`."
    if held := _group_roles(_member_now(editor, workspace, user)):
        warn(
            f"{user} is still a member through the identity provider: {', '.join(held)}. {suspend}"
        )
    elif any(GROUP_SOURCE_SIGN_IN in group.sources and group.roles for group in before.groups):
        warn(f"The identity provider makes {user} a member again at their next sign-in. {suspend}")


@account_command(members, "leave")
def leave(writer: Writer, user: str, workspace: str) -> None:
    """Leave a workspace as this user, who needs no permission. The last owner cannot."""
    request = LeaveWorkspaceRequest(workspace=workspace)
    request.on_behalf_of.user = user
    left = writer.send(writer.client.admin.LeaveWorkspace, request)
    writer.print_change(left)
    for group in left.remaining_groups:
        warn(f"{user} is still a member, since the identity provider has them in {group}.")


@admin_command(groups, "list")
def list_groups(reader: Reader, workspace: str) -> None:
    """List groups, with their roles and their members."""
    request = pb.ListGroupsRequest(workspace=workspace)
    whole = reader.list_all(reader.client.admin.ListGroups, request, "groups")
    found = pb.ListGroupsResponse(groups=whole_groups(whole.groups), revision=whole.revision)
    places = [(group, one) for group in found.groups for one in group.members or [pb.GroupMember()]]
    rows = (
        [group.name, ", ".join(_own_roles(group)), one.user + _place(one), _suspended(one)]
        for group, one in places
    )
    people = [one for _, one in places]
    reader.print(found, ["GROUP", "ROLES", "USER", _state_title(people)], rows, people)


@admin_command(groups, "set")
def set_group(editor: Editor, group: Group, workspace: str, roles: _Roles) -> None:
    """Replace a group's roles."""
    user = GROUP_PREFIX + group
    request = roles.request(workspace, user)
    _require_groups(editor, workspace)
    editor.change(editor.client.admin.SetMember, request)
    if roles.expires_in is None:
        _print_ends(user, {t.role: t for t in _group_now(editor, workspace, group).timed_roles})


@admin_command(groups, "add")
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
        workspace=workspace,
        user=user,
        group=group,
        expire_time=end_after(expires_in),
        permanent=permanent,
    )
    editor.change(editor.client.admin.AddGroupMember, request)
    if expires_in is None:
        found = _member_now(editor, workspace, user).groups
        _print_ends(user, {GROUP_PREFIX + one.name: one for one in found if one.name == group})


@admin_command(groups, "remove")
def remove_from_group(editor: Editor, user: str, workspace: str, group: Group) -> None:
    """Take a user out of a group."""
    request = pb.RemoveGroupMemberRequest(workspace=workspace, user=user, group=group)
    editor.change(editor.client.admin.RemoveGroupMember, request)
    for kept in _member_now(editor, workspace, user).groups:
        if kept.name == group:
            warn(
                f"{user} is still a member of {group}{_place(kept)} through the identity provider. "
                f"Take them out there, or run `rolegate people suspend {join([user, workspace])}`."
            )


@admin_command(groups, "delete")
def delete_group(editor: Editor, group: Group, workspace: str) -> None:
    """Remove a group's roles, grants and members."""
    _require_groups(editor, workspace)
    request = pb.RemoveMemberRequest(workspace=workspace, user=GROUP_PREFIX + group)
    editor.change(editor.client.admin.RemoveMember, request)
    if _group_now(editor, workspace, group).name:
        warn(f"{group} gives nothing, but is listed while the identity provider has people in it.")


def _group_now(connection: Connection, workspace: str, group: str) -> pb.Group:
    """Reads a group back after a change, as `_member_now` does for a user."""
    with suppress(RolegateError, Error):
        request = pb.ListGroupsRequest(workspace=workspace, group=group, omit_members=True)
        for found in connection.call(connection.client.admin.ListGroups, request).groups:
            return found
    return pb.Group()


def _require_groups(connection: Connection, workspace: str) -> None:
    """Fails if the catalog has groups switched off, where "group:NAME" would be a user's id."""
    request = pb.ListGroupsRequest(workspace=workspace, page_size=1)
    connection.call(connection.client.admin.ListGroups, request)


def _member_now(connection: Connection, workspace: str, user: str) -> pb.Member:
    """Reads a member back after a change. Returns an empty Member if that fails.

    The change has been made, so it must not seem to have failed. For example, the user in --as may
    be allowed to change members but not to list them.
    """
    with suppress(RolegateError, Error):
        request = pb.ListPeopleRequest(workspace=workspace, users=[user])
        for member in connection.call(connection.client.admin.ListPeople, request).people:
            return member
    return pb.Member()


def _print_ends(who: str, held: Mapping[str, pb.TimedRole | pb.MemberGroup]) -> None:
    """Tells the admin what will expire, after a command that was given no --expires-in."""
    if timed := [name + _until(one) for name, one in held.items() if _until(one)]:
        warn(f"{who} has {', '.join(timed)}. --permanent removes an end.")


def _own_roles(holder: pb.Member | pb.Group) -> list[str]:
    """Returns the roles that are held directly, each with its expiry if it has one."""
    return [*holder.roles, *(timed.role + _until(timed) for timed in holder.timed_roles)]


def _until(held: pb.TimedRole | pb.MemberGroup | pb.GroupMember) -> str:
    return f" until {moment(held.expire_time)}" if held.HasField("expire_time") else ""


def _place(held: pb.MemberGroup | pb.GroupMember) -> str:
    """Returns where a place in a group comes from, unless that is only a rule, and its end."""
    sources = [group_source(source) for source in held.sources]
    return f" (by {' and '.join(sources)})" * (sources not in ([], ["rule"])) + _until(held)


def _suspended(person: pb.Member | pb.GroupMember) -> str:
    sources = (SuspensionSource.Name(one).rpartition("_")[2] for one in person.suspended_by)
    return f"suspended by {' and '.join(sources).lower()}" if person.suspended_by else ""


def _state_title(people: Iterable[pb.Member | pb.GroupMember]) -> str:
    return "STATE" if any(one.suspended_by for one in people) else ""


def _warn_if_suspended(found: pb.ListMembersResponse | pb.ListPeopleResponse) -> None:
    if found.workspace_suspended:
        warn("The whole workspace is suspended, so nobody's calls are allowed.")


def _all_roles(member: pb.Member) -> set[str]:
    return {*_own_roles(member), *(role for group in member.groups for role in group.roles)}


def _group_roles(member: pb.Member) -> list[str]:
    return [
        f"{role} through {GROUP_PREFIX}{group.name}{_place(group)}"
        for group in member.groups
        for role in group.roles
    ]
