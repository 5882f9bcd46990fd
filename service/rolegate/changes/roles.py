"""Changes to the definitions of roles, in one workspace or, with "*", in all."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from rolegate.changes.base import Change, Edit, StoredRules
from rolegate.changes.members import SetGrant
from rolegate.model.addresses import Access
from rolegate.model.catalog import by_new_names
from rolegate.model.errors import AlreadyExists, FailedPrecondition, Malformed, NotFound
from rolegate.model.names import ANY, ROLE_PREFIX, quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.rules import (
    Inclusion,
    Membership,
    PermissionGrant,
    RoleGrant,
    Rule,
    has_ended,
    line_of,
)
from rolegate.model.wording import counted


@dataclass(frozen=True, slots=True)
class _DefineRole(Change):
    task = "roles"
    role: str
    permissions: Collection[str]
    includes: Collection[str]

    def __post_init__(self) -> None:
        if not self.permissions and not self.includes:
            raise Malformed("a role needs a permission or an included role")

    def lines(self, stored: StoredRules) -> set[Rule]:
        # The request may come from a page that was loaded before a permission was renamed.
        permissions = by_new_names(self.permissions, stored.catalog.renamed)
        lines: set[Rule] = {PermissionGrant(self.role, self.workspace, p) for p in permissions}
        return lines | {Inclusion(self.role, other, self.workspace) for other in self.includes}


@dataclass(frozen=True, slots=True)
class CreateRole(_DefineRole):
    def edit(self, stored: StoredRules) -> Edit:
        old, new = stored.definition_of(self.role, self.workspace), self.lines(stored)
        # A second definition would add its permissions to those who hold the first.
        if old and old != new:
            where = quoted(min(rule.workspace for rule in old))
            raise AlreadyExists(
                f"role {quoted(self.role)} is already defined for {where}",
                plain=f"there is a role named {self.role} already",
            )
        if self.workspace == ANY and not old:
            self._require_unused(stored)
        return Edit.replacing(old, new)

    def _require_unused(self, stored: StoredRules) -> None:
        """Rows that name a role which does not exist would start to count in every workspace."""
        links = stored.links_to([ROLE_PREFIX + self.role], ANY)
        rows = {link for link in links if link.workspace != ANY} | stored.objects_of(self.role, ANY)
        for rule in sorted(rows, key=line_of):
            if not has_ended(rule, datetime.now(UTC)):
                raise FailedPrecondition(
                    f"role {quoted(self.role)} would put into effect a row that gives nothing now: "
                    f"{line_of(rule)}; delete such rows first, or use another name"
                )


@dataclass(frozen=True, slots=True)
class UpdateRole(_DefineRole):
    """Replaces a role's permissions and included roles, and leaves its objects alone.

    With `in_addition`, they are what one workspace adds to a shared role.
    """

    in_addition: bool = False

    def edit(self, stored: StoredRules) -> Edit:
        role, workspace = quoted(self.role), self.workspace
        lines = stored.definition_of(self.role, workspace)
        defined_for = {rule.workspace for rule in lines}
        if defined_for.isdisjoint((workspace, ANY)):
            raise NotFound(
                f"role {role} is not defined for {quoted(workspace)}",
                plain=f"there is no role named {self.role}",
            )
        # Otherwise an admin who meant to narrow the role here would be told that it had changed.
        if workspace != ANY and ANY in defined_for and not self.in_addition:
            raise FailedPrecondition(
                f'role {role} is defined for "*", and one workspace can only add to it: '
                "set in_addition (--in-addition), or create a narrower role",
                plain=f"the role {self.role} is built in, so it can only be added to; "
                "create a narrower role instead",
            )
        own = {rule for rule in lines if rule.workspace == workspace}
        return Edit.replacing(own, self.lines(stored))


@dataclass(frozen=True, slots=True)
class SetRoleGrant(SetGrant):
    """`user` is "role:NAME". The role must exist, unless the grant is being revoked."""

    task = "roles"

    def __post_init__(self) -> None:
        if self.kind == ADDRESS:
            raise Malformed("a role cannot have an address; grant it to a user or a group")

    def line(self, pattern: str, access: Access) -> Rule:
        role = self.user.removeprefix(ROLE_PREFIX)
        return RoleGrant(role, self.workspace, self.kind, pattern, access)


@dataclass(frozen=True, slots=True)
class DeleteRole(Change):
    """Deletes a role with its objects, or only what one workspace has added to a shared role."""

    task = "roles"
    role: str
    move_members_to: str = ""

    def edit(self, stored: StoredRules) -> Edit:
        role, heir = quoted(self.role), self.move_members_to
        if heir == self.role:
            raise Malformed("members cannot move to the role that is being deleted")
        lines = stored.definition_of(self.role, self.workspace)
        own = {rule for rule in lines if rule.workspace == self.workspace}
        elsewhere = {rule.workspace for rule in lines - own}
        objects = stored.objects_of(self.role, self.workspace)
        if ANY in elsewhere and (own or objects) and not heir:
            return Edit(removed=own | objects)
        if elsewhere:
            where = quoted(min(elsewhere))
            raise FailedPrecondition(
                f"role {role} would stay, since it is defined for {where}",
                plain=f"the role {self.role} is built in, so it cannot be deleted",
            )
        if not own:
            return Edit(removed=objects)
        own |= objects

        uses, now = stored.links_to([ROLE_PREFIX + self.role], self.workspace), datetime.now(UTC)
        if including := [link.role for link in uses if isinstance(link, Inclusion)]:
            other = quoted(min(including))
            raise FailedPrecondition(f"role {other} includes {role}; change that first")
        members = [use for use in uses if isinstance(use, Membership) and not has_ended(use, now)]
        if not members:
            return Edit(removed=own | uses)
        if not heir:
            raise FailedPrecondition(
                f"role {role} has {counted(len(members), 'member')}; name a role to move them to"
            )
        moved: set[Rule] = {replace(member, role=heir) for member in members}
        users = {member.user for member in members}
        already = stored.links_to([ROLE_PREFIX + heir], self.workspace, among=users)
        return Edit(added=moved - already, removed=own | uses)
