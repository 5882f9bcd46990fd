"""What each admin change does to the rules. `rule_changes.commit` validates and writes it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import sqlalchemy as sa

from rolegate.model.addresses import Access
from rolegate.model.errors import AlreadyExists, FailedPrecondition, Malformed, NotFound
from rolegate.model.names import ANY, ROLE_PREFIX, quoted
from rolegate.model.rules import AddressGrant, Inclusion, Membership, PermissionGrant, Rule
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.credentials import apps, keys
from rolegate.store.sql.history import Line
from rolegate.store.sql.loading import policy_about
from rolegate.store.sql.rule_tables import read_rules
from rolegate.store.sql.schema import RULE_USER, RULE_WORKSPACE, api_keys

_HELD = sa.column("v1", sa.Text)
_MOST_NAMED = 1000


@dataclass(frozen=True, slots=True)
class Edit:
    """The rules `old`, each with the id of its row, become the rules `new`.

    `revoke` ends the credentials that go too, and tells which they were.
    """

    old: Mapping[Rule, int]
    new: set[Rule]
    revoke: Callable[[sa.Connection], list[Line]] | None = None


def definitions(connection: sa.Connection, *workspaces: str) -> dict[Rule, int]:
    """The lines that define roles in some workspaces or, if none is named, in all."""
    where = [RULE_WORKSPACE.in_(workspaces)] if workspaces else []
    return read_rules(connection, RULE_USER == ROLE_LINES, *where, models=["roles"])


def definition(
    workspace: str, role: str, permissions: Collection[str], includes: Collection[str]
) -> set[Rule]:
    if not permissions and not includes:
        raise Malformed("a role needs a permission or an included role")
    grants: set[Rule] = {PermissionGrant(role, workspace, permission) for permission in permissions}
    return grants | {Inclusion(role, included, workspace) for included in includes}


def create_role(connection: sa.Connection, workspace: str, role: str, new: set[Rule]) -> Edit:
    old = _lines_of(connection, workspace, role)
    # A second definition would add its permissions to those who hold the first.
    if old and old.keys() != new:
        where = min(rule.workspace for rule in old)
        raise AlreadyExists(f"role {quoted(role)} is already defined for {quoted(where)}")
    return Edit(old, new)


def update_role(
    connection: sa.Connection, workspace: str, role: str, new: set[Rule], in_addition: bool
) -> Edit:
    lines = _lines_of(connection, workspace, role)
    if not any(rule.workspace in (workspace, ANY) for rule in lines):
        raise NotFound(f"role {quoted(role)} is not defined for {quoted(workspace)}")
    # Or an admin who meant to narrow the role here would be told that it had changed.
    if workspace != ANY and not in_addition and any(rule.workspace == ANY for rule in lines):
        raise FailedPrecondition(
            f'role {quoted(role)} is defined for "*", and one workspace can only add to it: '
            "set in_addition (--in-addition), or create a narrower role"
        )
    return Edit({rule: row for rule, row in lines.items() if rule.workspace == workspace}, new)


def delete_role(connection: sa.Connection, workspace: str, role: str, heir: str) -> Edit:
    if heir == role:
        raise Malformed("members cannot move to the role that is being deleted")
    lines = _lines_of(connection, workspace, role)
    own = {rule: row for rule, row in lines.items() if rule.workspace == workspace}
    remains = {rule.workspace for rule in lines} - {workspace}
    if ANY in remains and own and not heir:
        return Edit(own, set())  # only what this workspace added
    if remains:
        where = quoted(min(remains))
        raise FailedPrecondition(f"role {quoted(role)} would stay, since it is defined for {where}")
    if not own:
        return Edit({}, set())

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
    moved: set[Rule] = {replace(rule, role=heir) for rule in members}
    among = [_HELD == ROLE_PREFIX + heir, *_meeting(workspace)]
    if len(members) <= _MOST_NAMED:  # the heir may have many more members than this role
        among.append(RULE_USER.in_({rule.user for rule in members}))
    heirs = read_rules(connection, *among, models=["roles"])
    return Edit(own | uses | {rule: row for rule, row in heirs.items() if rule in moved}, moved)


def set_member(
    connection: sa.Connection, workspace: str, user: str, roles: Collection[str]
) -> Edit:
    if not roles:
        raise Malformed("a member needs a role; RemoveMember takes them all away")
    old = read_rules(connection, *_of(workspace, user), models=["roles"])
    return Edit(old, {Membership(user, role, workspace) for role in roles})


def remove_member(connection: sa.Connection, workspace: str, user: str) -> Edit:
    def revoke(connection: sa.Connection) -> list[Line]:
        gone = keys.delete(connection, user, api_keys.c.workspace == workspace)
        return [*map(keys.describe, gone), *apps.leave_workspace(connection, user, workspace)]

    return Edit(read_rules(connection, *_of(workspace, user)), set(), revoke)


def set_address(
    connection: sa.Connection, workspace: str, user: str, pattern: str, access: Access | None
) -> Edit:
    same = sa.column("v2") == pattern
    old = read_rules(connection, *_of(workspace, user), same, models=["addresses"])
    return Edit(old, {AddressGrant(user, workspace, pattern, access)} if access else set())


def workspaces_of(connection: sa.Connection, user: str, among: Collection[str]) -> set[str]:
    wanted = Selection({workspace: {user, ROLE_LINES} for workspace in among})
    return set(policy_about(connection, wanted).memberships(user, among))


def _lines_of(connection: sa.Connection, workspace: str, role: str) -> dict[Rule, int]:
    """The lines that define a role, and that a change in this workspace can meet."""
    own = RULE_USER == ROLE_LINES, sa.column("v0") == ROLE_PREFIX + role
    return read_rules(connection, *own, *_meeting(workspace), models=["roles"])


def _of(workspace: str, user: str) -> list[sa.ColumnElement[bool]]:
    return [RULE_WORKSPACE == workspace, RULE_USER == user]


def _meeting(workspace: str) -> list[sa.ColumnElement[bool]]:
    return [] if workspace == ANY else [RULE_WORKSPACE.in_((workspace, ANY))]
