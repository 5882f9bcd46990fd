"""What each admin change does to the rules. `rule_changes.commit` validates and writes it."""

from collections.abc import Collection
from dataclasses import dataclass, field

import sqlalchemy as sa

from rolegate.model.addresses import Access
from rolegate.model.errors import AlreadyExists, FailedPrecondition, Malformed, NotFound
from rolegate.model.names import ANY, ROLE_PREFIX, quoted
from rolegate.model.rules import AddressGrant, Inclusion, Membership, PermissionGrant, Rule
from rolegate.store.credentials import apps, keys
from rolegate.store.sql.history import Line
from rolegate.store.sql.rule_tables import read_rules
from rolegate.store.sql.schema import RULE_WORKSPACE, api_keys

_HOLDER, _HELD = sa.column("v0", sa.Text), sa.column("v1", sa.Text)


@dataclass(frozen=True, slots=True)
class Edit:
    """The rules `old` become the rules `new`. `revoked` tells of credentials that went too."""

    old: set[Rule]
    new: set[Rule]
    revoked: list[Line] = field(default_factory=list)


def definitions(connection: sa.Connection, workspace: str) -> set[PermissionGrant | Inclusion]:
    """The role definitions that a change in this workspace can meet."""
    where = [_HOLDER.startswith(ROLE_PREFIX), *_meeting(workspace)]
    rules = read_rules(connection, *where, models=["roles"])
    return {rule for rule in rules if isinstance(rule, PermissionGrant | Inclusion)}


def definition(
    workspace: str, role: str, permissions: Collection[str], includes: Collection[str]
) -> set[Rule]:
    if not permissions and not includes:
        raise Malformed("a role needs a permission or an included role")
    grants: set[Rule] = {PermissionGrant(role, workspace, permission) for permission in permissions}
    return grants | {Inclusion(role, included, workspace) for included in includes}


def create_role(connection: sa.Connection, workspace: str, role: str, new: set[Rule]) -> Edit:
    old: set[Rule] = {rule for rule in definitions(connection, workspace) if rule.role == role}
    # A second definition would add its permissions to those who hold the first.
    if old and old != new:
        where = min(rule.workspace for rule in old)
        raise AlreadyExists(f"role {quoted(role)} is already defined for {quoted(where)}")
    return Edit(old, new)


def update_role(
    connection: sa.Connection, workspace: str, role: str, new: set[Rule], in_addition: bool
) -> Edit:
    lines = [rule for rule in definitions(connection, workspace) if rule.role == role]
    if not any(rule.workspace in (workspace, ANY) for rule in lines):
        raise NotFound(f"role {quoted(role)} is not defined for {quoted(workspace)}")
    # Or an admin who meant to narrow the role here would be told that it had changed.
    if workspace != ANY and not in_addition and any(rule.workspace == ANY for rule in lines):
        raise FailedPrecondition(
            f'role {quoted(role)} is defined for "*", and one workspace can only add to it: '
            "set in_addition (--in-addition), or create a narrower role"
        )
    return Edit({rule for rule in lines if rule.workspace == workspace}, new)


def delete_role(connection: sa.Connection, workspace: str, role: str, heir: str) -> Edit:
    if heir == role:
        raise Malformed("members cannot move to the role that is being deleted")
    lines = [rule for rule in definitions(connection, workspace) if rule.role == role]
    own: set[Rule] = {rule for rule in lines if rule.workspace == workspace}
    remains = {rule.workspace for rule in lines} - {workspace}
    if ANY in remains and own and not heir:
        return Edit(own, set())  # only what this workspace added
    if remains:
        where = quoted(min(remains))
        raise FailedPrecondition(f"role {quoted(role)} would stay, since it is defined for {where}")
    if not own:
        return Edit(set(), set())

    uses = read_rules(
        connection, _HELD == ROLE_PREFIX + role, *_meeting(workspace), models=["roles"]
    )
    for link in uses:
        if isinstance(link, Inclusion):
            raise FailedPrecondition(
                f"role {quoted(link.role)} includes {quoted(role)}; change that first"
            )
    members = [rule for rule in uses if isinstance(rule, Membership)]
    if members and not heir:
        raise FailedPrecondition(
            f"role {quoted(role)} has {len(members):,} member(s); name a role to move them to"
        )
    moved: set[Rule] = {Membership(rule.user, heir, rule.workspace) for rule in members}
    there = moved & read_rules(connection, _HELD == ROLE_PREFIX + heir, models=["roles"])
    return Edit(own | there | set(members), moved)


def set_member(
    connection: sa.Connection, workspace: str, user: str, roles: Collection[str]
) -> Edit:
    if not roles:
        raise Malformed("a member needs a role; RemoveMember takes them all away")
    old = read_rules(connection, *_of(workspace, user), models=["roles"])
    return Edit(old, {Membership(user, role, workspace) for role in roles})


def remove_member(connection: sa.Connection, workspace: str, user: str) -> Edit:
    gone = keys.delete(connection, user, api_keys.c.workspace == workspace)
    revoked = [*map(keys.describe, gone), *apps.leave_workspace(connection, user, workspace)]
    return Edit(read_rules(connection, *_of(workspace, user)), set(), revoked)


def set_address(
    connection: sa.Connection, workspace: str, user: str, pattern: str, access: Access | None
) -> Edit:
    same = sa.column("v2") == pattern
    old = read_rules(connection, *_of(workspace, user), same, models=["addresses"])
    return Edit(old, {AddressGrant(user, workspace, pattern, access)} if access else set())


def workspaces_of(connection: sa.Connection, user: str, among: Collection[str]) -> set[str]:
    held = read_rules(connection, RULE_WORKSPACE.in_(among), _HOLDER == user, models=["roles"])
    return {rule.workspace for rule in held}


def _of(workspace: str, user: str) -> list[sa.ColumnElement[bool]]:
    return [RULE_WORKSPACE == workspace, _HOLDER == user]


def _meeting(workspace: str) -> list[sa.ColumnElement[bool]]:
    return [] if workspace == ANY else [RULE_WORKSPACE.in_((workspace, ANY))]
