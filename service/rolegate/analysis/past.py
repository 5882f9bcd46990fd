"""What is known of a workspace during a period, kept as its differences from the present."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from rolegate.analysis.subjects import Issued
from rolegate.decision.policy import Policy
from rolegate.model.catalog import Catalog
from rolegate.model.names import GROUP_PREFIX
from rolegate.model.people import DirectoryLink, InGroup, ManagedGroup, Suspension
from rolegate.model.rules import Rule

NO_CATALOG = Catalog({}, {})

Doubt = Literal[
    "plain_sql",
    "tables_altered",
    "pruned",
    "older_release",
    "before_history",
    "before_workspace",
    "files",
]
FROM_FILES = "rules come from files, which have no history, so the present ones were used"


class Period(NamedTuple):
    start: datetime
    end: datetime | None = None  # the first instant that is not meant; None for `start` alone

    def has_begun(self, time: datetime) -> bool:
        """Returns True if a change made at `time` is in force at some instant of the period."""
        return time <= self.start or (self.end is not None and time < self.end)

    def meets(self, start: datetime, end: datetime) -> bool:
        return self.has_begun(start) and end > self.start and end > start


class Change(NamedTuple):
    time: datetime
    added: Collection[Rule]
    removed: Collection[Rule]
    catalog: Catalog | None  # the new one, if it changed


AccessFact = Suspension | InGroup | ManagedGroup  # the directory's facts that bear on access


class DirectoryChange(NamedTuple):
    time: datetime
    added: Collection[AccessFact]
    removed: Collection[AccessFact]


class Span(NamedTuple):
    """A key or an app, and the time during which it was unchanged."""

    issued: Issued
    start: datetime
    end: datetime


@dataclass(slots=True)
class Past:
    """One workspace with the shared roles at the start of a period, and what happened during it.

    `rules` and `facts` are by subject. Whoever is not in them had the lines and the places in
    groups that they have in `present`, so the cost of the past need not grow with the workspace.
    """

    workspace: str
    period: Period
    present: Policy
    catalog: Catalog = NO_CATALOG
    rules: dict[str, set[Rule]] = field(default_factory=dict)  # always with ROLE_LINES
    changes: list[Change] = field(default_factory=list)  # in order
    credentials: list[Span] = field(default_factory=list)
    doubts: dict[Doubt, str] = field(default_factory=dict)  # why this may be wrong, in words
    # The workspace's facts, and the suspensions for everywhere. `present` adds only places.
    facts: dict[str, set[AccessFact]] = field(default_factory=dict)
    placed: set[str] = field(default_factory=set)  # the people whose places are all in `facts`
    directory_changes: list[DirectoryChange] = field(default_factory=list)  # in order
    hash_key: bytes = b""
    own_only: bool = False  # it is for the workspace's own admins

    def rules_of(self, subject: str) -> set[Rule]:
        return self.rules[subject] if subject in self.rules else self.present_rules_of(subject)

    def present_rules_of(self, subject: str) -> set[Rule]:
        lines = self.present.workspace(self.workspace).rules_of([subject])
        return {line for line in lines if not isinstance(line, DirectoryLink)}

    def facts_of(self, subject: str) -> set[AccessFact]:
        facts = set(self.facts.get(subject, ()))
        if subject not in self.placed:
            for link in self.present.directory.links_of(self.workspace, subject):
                facts.add(InGroup(self.workspace, subject, link.group, link.source, link.until))
        return facts


def subject_of(fact: AccessFact) -> str:
    """Returns whom a fact is about. That is EVERYONE for the suspension of a workspace."""
    return GROUP_PREFIX + fact.group if isinstance(fact, ManagedGroup) else fact.user
