"""Names a part of the rules, so that a change or a call can deal with that part alone."""

from collections.abc import Iterable
from typing import Self

from rolegate.model.rules import Definition, Rule

ROLE_LINES = ""  # stands in for the user in the lines that define roles


def user_of(rule: Rule) -> str:
    return ROLE_LINES if isinstance(rule, Definition) else rule.user


class Selection(dict[str, set[str] | None]):
    """For each workspace, the users whose rules are meant, or None for all of its rules."""

    @classmethod
    def of(cls, rules: Iterable[Rule]) -> Self:
        selection = cls()
        for rule in rules:
            selection.add(rule.workspace, user_of(rule))
        return selection

    def add(self, workspace: str, *users: str) -> None:
        if (chosen := self.setdefault(workspace, set())) is not None:
            chosen.update(users)

    def has(self, workspace: str, user: str) -> bool:
        users = self.get(workspace, ())
        return users is None or user in users

    def has_role_lines(self, workspace: str) -> bool:
        return self.has(workspace, ROLE_LINES)

    def holds(self, rule: Rule) -> bool:
        return self.has(rule.workspace, user_of(rule))

    def shared_with(self, other: "Selection") -> list[str]:
        """The workspaces in which both mean some of the same rules."""
        return [
            workspace
            for workspace, users in self.items()
            if workspace in other and (users is None or any(other.has(workspace, u) for u in users))
        ]
