"""Makes several changes to users and groups as one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from rolegate.changes.base import Change, Edit, Part, StoredRules
from rolegate.changes.members import (
    AddGroupMember,
    RemoveGroupMember,
    RemoveMember,
    SetGrant,
    SetMember,
    canonical_pattern,
)
from rolegate.common import plain_words
from rolegate.model.cancellation import cancellable
from rolegate.model.errors import Malformed
from rolegate.model.names import GROUP_PREFIX
from rolegate.model.naming_errors import concerning

MemberChange = SetMember | RemoveMember | AddGroupMember | RemoveGroupMember | SetGrant


@dataclass(frozen=True, slots=True)
class ChangeMembers(Change):
    """Each of the changes is read against the rules as they were before all of them."""

    task = "members"
    changes: Sequence[MemberChange]

    def __post_init__(self) -> None:
        removed = {one.user for one in self.changes if isinstance(one, RemoveMember)}
        others = [one for one in self.changes if not isinstance(one, RemoveMember)]
        changed = {one.user for one in others}
        changed |= {GROUP_PREFIX + one.group for one in others if isinstance(one, AddGroupMember)}
        if both := removed & changed:
            raise Malformed(f"{plain_words.subject(min(both))} cannot be both removed and changed")

    def edit(self, stored: StoredRules) -> Edit:
        parts: dict[tuple[str, str], Part] = {}
        for change in cancellable(self.changes):
            with concerning(change.user):
                part, what = Part(change.user, change.edit(stored)), _target(change, stored)
                if parts.setdefault((change.user, what), part) != part:
                    raise Malformed(f"two changes set {what} differently")
        return Edit.union([*parts.values()])


def _target(change: MemberChange, stored: StoredRules) -> str:
    """Returns what a change sets for its user or group. Changes to one thing get the same words."""
    match change:
        case SetMember() | RemoveMember():
            return "the roles"
        case AddGroupMember() | RemoveGroupMember():
            return f"the place in the group {change.group}"
        case SetGrant(kind=kind, pattern=pattern):
            with suppress(Malformed):  # a row that the catalog does not accept can be revoked
                pattern = canonical_pattern(stored, kind, pattern)
            return f"the access to the {kind} {pattern}"
