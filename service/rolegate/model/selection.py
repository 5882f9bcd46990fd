"""Selects a part of the rules, so that a change or a call can read just that part."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from rolegate.model import names
from rolegate.model.callers import Caller
from rolegate.model.errors import Malformed
from rolegate.model.names import is_group
from rolegate.model.rules import Definition, Rule

ROLE_LINES = ""  # stands in for the user in the lines that define roles


def user_of(rule: Rule) -> str:
    return ROLE_LINES if isinstance(rule, Definition) else rule.user


class Selection(dict[str, set[str] | None]):
    """Maps each selected workspace to its selected users and "group:NAME"s, or to None for all."""

    @classmethod
    def of(cls, rules: Iterable[Rule]) -> Self:
        selection = cls()
        for rule in rules:
            selection.add(rule.workspace, user_of(rule))
        return selection

    @classmethod
    def for_caller(cls, caller: Caller, workspace: str) -> Self:
        """Selects the rules that decide a caller's access. Readers add their stored groups."""
        selection = cls({workspace: {ROLE_LINES, caller.user}})
        for group in caller.groups:
            with suppress(Malformed):  # no rule can name it
                selection.add(workspace, names.GROUP_PREFIX + names.group(group))
        return selection

    def add(self, workspace: str, *users: str) -> None:
        if (chosen := self.setdefault(workspace, set())) is not None:
            chosen.update(users)

    def union(self, other: "Selection") -> "Selection":
        both = Selection()
        for workspace, users in (*self.items(), *other.items()):
            if users is None:
                both[workspace] = None
            else:
                both.add(workspace, *users)
        return both

    def covers(self, other: "Selection") -> bool:
        for workspace, users in other.items():
            chosen = self.get(workspace, set())
            if chosen is not None and (users is None or not users <= chosen):
                return False
        return True

    def has(self, workspace: str, user: str) -> bool:
        users = self.get(workspace, ())
        return users is None or user in users

    def has_role_lines(self, workspace: str) -> bool:
        return self.has(workspace, ROLE_LINES)

    def holds(self, rule: Rule) -> bool:
        return self.has(rule.workspace, user_of(rule))

    def affected_by(self, changed: "Selection") -> list[str]:
        """Returns the workspaces in which the `changed` rules may affect these subjects."""
        return [
            workspace
            for workspace, users in self.items()
            if workspace in changed
            and (
                users is None
                or any(changed.has(workspace, user) for user in users)
                # Any group may be one of theirs, which only their own rules could tell.
                or any(map(is_group, changed[workspace] or ()))
            )
        ]
