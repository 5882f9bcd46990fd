"""Makes several changes to users and groups as one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from rolegate.changes.base import Change, Edit, Part, StoredRules
from rolegate.changes.members import (
    KEEP,
    AddGroupMember,
    RemoveGroupMember,
    RemoveMember,
    SetGrant,
    SetMember,
    canonical_pattern,
    needs_an_end,
    removals,
    role_ends,
)
from rolegate.common import plain_words
from rolegate.model.cancellation import cancellable
from rolegate.model.errors import Malformed
from rolegate.model.names import GROUP_PREFIX
from rolegate.model.naming_errors import concerning
from rolegate.model.rules import Holding

_Setting = SetMember | AddGroupMember | RemoveGroupMember | SetGrant
MemberChange = _Setting | RemoveMember


@dataclass(frozen=True, slots=True)
class ChangeMembers(Change):
    """Each of the changes is read against the rules as they were before all of them."""

    task = "members"
    changes: Sequence[MemberChange]

    def __post_init__(self) -> None:
        removed, others = self._split()
        changed = {one.user for one in others}
        changed |= {GROUP_PREFIX + one.group for one in others if isinstance(one, AddGroupMember)}
        if both := removed & changed:
            raise Malformed(f"{plain_words.subject(min(both))} cannot be both removed and changed")

    def edit(self, stored: StoredRules) -> Edit:
        removed, others = self._split()
        edits = removals(stored, self.workspace, removed) if removed else {}
        parts = {(subject, ""): Part(subject, edits[subject]) for subject in sorted(edits)}
        named = {change.user for change in self.changes}
        for change in cancellable(others):
            with concerning(change.user, named):
                part, what = Part(change.user, change.edit(stored)), _target(change, stored)
                if parts.setdefault((change.user, what), part) != part:
                    raise Malformed(f"two changes set {what} differently")
        edit = Edit.union([*parts.values()])
        self._require_ends(stored, edit)
        return edit

    def _split(self) -> tuple[set[str], list[_Setting]]:
        """Returns who is to be removed, and the other changes."""
        removed = {one.user for one in self.changes if isinstance(one, RemoveMember)}
        return removed, [one for one in self.changes if not isinstance(one, RemoveMember)]

    def _require_ends(self, stored: StoredRules, edit: Edit) -> None:
        """A newcomer has no end to keep, so a forgotten one would outlast one that is given."""
        timed = {line.user for line in edit.added if isinstance(line, Holding) and line.until}
        for change in (one for one in self.changes if one.user in timed):
            if isinstance(change, SetMember):
                is_open = {*change.roles.values()} == {KEEP}
            else:
                is_open = isinstance(change, AddGroupMember) and change.end == KEEP
            if is_open and not role_ends(stored, stored.holdings_of(change.user, self.workspace)):
                with concerning(change.user, edit.named):
                    raise needs_an_end("each role and group", "another of them has an end")


def _target(change: _Setting, stored: StoredRules) -> str:
    """Returns what a change sets for its user or group. Changes to one thing get the same words."""
    match change:
        case SetMember():
            return "the roles"
        case AddGroupMember() | RemoveGroupMember():
            return f"the place in the group {change.group}"
        case SetGrant(kind=kind, pattern=pattern):
            with suppress(Malformed):  # a row that the catalog does not accept can be revoked
                pattern = canonical_pattern(stored, kind, pattern)
            return f"the access to the {kind} {pattern}"
