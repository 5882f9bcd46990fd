"""What `members` and `groups` share: giving roles, which may end, and showing them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import typer

from rolegate.cli.shared.admin import bare, end_after, moment
from rolegate.cli.shared.connection import Connection
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.output import errors
from rolegate.client import RolegateError
from rolegate.common.text import printable
from rolegate.model.errors import Error
from rolegate.v1 import admin_pb2 as pb

Roles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="ROLE",
        help="Without --expires-in, each keeps its end, or takes that of the roles it replaces, "
        "or else that of the membership.",
    ),
]
Permanent = Annotated[
    list[str] | None,
    flag("--permanent", "A role to give with no end. May be repeated.", metavar="ROLE"),
]


def role_change(
    roles: list[str] | None, expires_in: str | None, permanent: list[str] | None
) -> tuple[str, dict[str, Any]]:
    """The RPC that gives exactly these roles, and its fields."""
    named, lasting = (dict.fromkeys(map(bare, some or ())) for some in (roles, permanent))
    if not named and (expires_in is not None or not lasting):
        raise Error("name at least one role")
    fields: dict[str, Any] = {"permanent_roles": list(lasting)}
    if expires_in is None:
        return "SetMember", fields | {"roles": [role for role in named if role not in lasting]}
    end = end_after(expires_in)
    return "SetMember", fields | {"timed_roles": [{"role": r, "expire_time": end} for r in named]}


def member_now(connection: Connection, workspace: str, user: str) -> pb.Member:
    """After a change, which must not seem to have failed if this does.

    --as may name someone who can change members, but not see them.
    """
    with suppress(RolegateError, Error):
        request = pb.ListMembersRequest(workspace=workspace, user=user)
        for member in connection.call(connection.client.admin.ListMembers, request).members:
            return member
    return pb.Member()


def group_now(connection: Connection, workspace: str, group: str) -> pb.Group:
    """As `member_now`."""
    with suppress(RolegateError, Error):
        request = pb.ListGroupsRequest(workspace=workspace, group=group, omit_members=True)
        for found in connection.call(connection.client.admin.ListGroups, request).groups:
            return found
    return pb.Group()


def print_ends(who: str, held: Mapping[str, pb.TimedRole | pb.MemberGroup]) -> None:
    """For a command that named no end."""
    if timed := [name + until(one) for name, one in held.items() if until(one)]:
        words = f"{who} has {', '.join(timed)}. --permanent removes an end."
        errors.print(printable(words, 2000), style="yellow")


def own_roles(holder: pb.Member | pb.Group) -> list[str]:
    return [*holder.roles, *(timed.role + until(timed) for timed in holder.timed_roles)]


def until(held: pb.TimedRole | pb.MemberGroup | pb.GroupMember) -> str:
    return f" until {moment(held.expire_time)}" if held.HasField("expire_time") else ""
