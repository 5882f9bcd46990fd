"""Reads a request to change roles, members or grants, which is then either made or previewed."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from rolegate.app.admin import ends
from rolegate.app.messages import read_access
from rolegate.formats.rule_file import FILES
from rolegate.model import addresses, names
from rolegate.model.catalog import Task
from rolegate.model.errors import Malformed
from rolegate.model.objects import ADDRESS
from rolegate.model.rules import GroupMembership, Rule, storable_pattern
from rolegate.store.sql import rule_edits
from rolegate.store.sql.rule_edits import Edit
from rolegate.v1 import admin_pb2 as pb

_Editor = Callable[[sa.Connection], Edit]


def file_for(request: Any) -> str:
    """The one to edit instead, if rules come from files."""
    if hasattr(request, "address") or hasattr(request, "object"):
        return FILES["addresses" if getattr(request, "kind", ADDRESS) == ADDRESS else "objects"]
    return FILES["roles"]


def read_edit(request: Any) -> tuple[Task, _Editor]:
    match request:
        case pb.CreateRoleRequest() | pb.UpdateRoleRequest() | pb.DeleteRoleRequest():
            return "roles", _role_edit(request)
        case pb.GrantAddressRequest() | pb.RevokeAddressRequest():
            return "members", _grant_edit(request, ADDRESS, request.address)
        case pb.GrantObjectRequest() | pb.RevokeObjectRequest():
            return "members", _grant_edit(request, request.kind, request.object)
    return "members", _member_edit(request)


def read_person(request: Any) -> tuple[str, str]:
    return names.workspace(request.workspace), names.user(request.user)


def read_pattern(kind: str, pattern: str) -> str:
    """As far as it can be read without the catalog, which alone knows the type of an object."""
    names.name(kind, "kind")
    return addresses.pattern(pattern) if kind == ADDRESS else storable_pattern(pattern)


def _role_edit(
    request: pb.CreateRoleRequest | pb.UpdateRoleRequest | pb.DeleteRoleRequest,
) -> _Editor:
    role = names.workspace_or_any(request.workspace), names.role(request.name)
    if isinstance(request, pb.DeleteRoleRequest):
        heir = request.move_members_to and names.role(request.move_members_to)
        return lambda c: rule_edits.delete_role(c, *role, heir)
    permissions = [
        p if p == names.ANY else names.name(p, "permission") for p in request.permissions
    ]
    includes = [names.role(included) for included in request.includes]
    lines: set[Rule] = rule_edits.definition(*role, permissions, includes)
    if isinstance(request, pb.UpdateRoleRequest):
        return lambda c: rule_edits.update_role(c, *role, lines, request.in_addition)
    return lambda c: rule_edits.create_role(c, *role, lines)


def _grant_edit(request: Any, kind: str, pattern: str) -> _Editor:
    who, pattern = read_person(request), read_pattern(kind, pattern)
    granted = isinstance(request, pb.GrantAddressRequest | pb.GrantObjectRequest)
    access = read_access(request.access) if granted else None
    return lambda c: rule_edits.set_grant(c, *who, kind, pattern, access)


def _member_edit(request: Any) -> _Editor:
    """Ends are read within the change; see `read_end`."""
    workspace, user = who = read_person(request)
    match request:
        case pb.SetMemberRequest():
            return lambda c: rule_edits.set_member(c, *who, *_read_roles(request))
        case pb.RemoveMemberRequest():
            return lambda c: rule_edits.remove_member(c, *who)
    group = names.group(request.group)
    if isinstance(request, pb.RemoveGroupMemberRequest):
        return lambda c: rule_edits.remove_from_group(c, *who, group)

    def add(connection: sa.Connection) -> Edit:
        end = ends.read_end(request.expire_time) if request.HasField("expire_time") else None
        if end and request.permanent:
            raise Malformed("set expire_time or permanent, but not both")
        line = GroupMembership(user, group, workspace, end)
        return rule_edits.add_to_group(connection, line, keep_end=not (end or request.permanent))

    return add


def _read_roles(request: pb.SetMemberRequest) -> tuple[ends.Ends, list[str]]:
    """The roles whose end is named, and those that keep theirs."""
    roles: ends.Ends = dict.fromkeys(map(names.role, request.permanent_roles))
    keep_end = [*map(names.role, request.roles)]
    if twice := roles.keys() & keep_end:
        raise Malformed(f"role {names.quoted(min(twice))} is given twice")
    for timed in request.timed_roles:
        if names.role(timed.role) in roles or timed.role in keep_end:
            raise Malformed(f"role {names.quoted(timed.role)} is given twice")
        roles[timed.role] = ends.read_end(timed.expire_time)
    if not request.allow_no_roles:
        _some([*roles, *keep_end])
    return roles, keep_end


def _some(roles: list[str]) -> list[str]:
    if not roles:
        raise Malformed("a member needs a role; RemoveMember takes them all away")
    return roles
