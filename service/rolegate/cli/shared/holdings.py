"""What `members` and `groups` share: giving roles, which may end, and showing them."""

from typing import Annotated, Any

from rolegate.cli.shared.admin import bare, end_after, moment
from rolegate.cli.shared.options import flag
from rolegate.model.errors import Error
from rolegate.v1 import admin_pb2 as pb

Permanent = Annotated[
    list[str] | None,
    flag(
        "--permanent", "With --expires-in, a role that has no end. May be repeated.", metavar="ROLE"
    ),
]


def role_change(
    roles: list[str], expires_in: str | None, permanent: list[str] | None
) -> tuple[str, dict[str, Any]]:
    """The RPC that gives exactly these roles, and its fields."""
    if expires_in is None:
        if permanent:
            raise Error("--permanent needs --expires-in, which says when the other roles end")
        return "SetMember", {"roles": map(bare, roles)}
    end = end_after(expires_in)
    timed = [{"role": role, "expire_time": end} for role in dict.fromkeys(map(bare, roles))]
    return "SetMemberWithExpiry", {"roles": map(bare, permanent or ()), "timed_roles": timed}


def own_roles(holder: pb.Member | pb.Group) -> list[str]:
    return [*holder.roles, *(timed.role + until(timed) for timed in holder.timed_roles)]


def until(held: pb.TimedRole | pb.MemberGroup | pb.GroupMember) -> str:
    return f" until {moment(held.expire_time)}" if held.HasField("expire_time") else ""
