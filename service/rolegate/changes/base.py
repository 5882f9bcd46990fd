"""What every change has, and what the store promises to it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from rolegate.decision.partial import PartialPolicy
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog, Task
from rolegate.model.events import Event
from rolegate.model.names import is_group
from rolegate.model.problems import Problem
from rolegate.model.rules import Holding, Rule
from rolegate.model.selection import Selection


class CatalogEdit(NamedTuple):
    """The catalog's new text, and the events that describe it. It changes no rule's meaning."""

    text: str
    added: Sequence[Event]
    removed: Sequence[Event]


@dataclass(frozen=True, slots=True)
class Edit:
    """What a change would do to the stored policy."""

    added: Set[Rule] = frozenset()
    removed: Set[Rule] = frozenset()
    invalid_rows: Sequence[Problem] = ()  # rows that spell no rule, to be deleted too
    catalog: CatalogEdit | None = None
    revoked_users: Set[str] = frozenset()  # whose keys, apps and invitations end in the workspace
    # Ends every key, app's access and invitation in the workspace, empties its directory, and hides
    # its history so far, so that the next customer with this name inherits nothing.
    resets_workspace: bool = False
    deletes: bool = False  # the reset ends the workspace, and starts no new one
    parts: Sequence["Part"] = ()  # if it is the union of several changes' edits

    @property
    def named(self) -> set[str]:
        """The users and groups that its parts name."""
        return {part.subject for part in self.parts}

    @property
    def only_removes_people(self) -> bool:
        """No limit may stop such an edit, or a person could make themselves irremovable."""
        if self.parts:
            return all(part.edit.only_removes_people for part in self.parts)
        return bool(self.revoked_users) and not any(map(is_group, self.revoked_users))

    @property
    def limited_size(self) -> int:
        """The number of added and removed rules, without those of the people who are removed."""
        if self.parts:
            return sum(part.edit.limited_size for part in self.parts)
        return 0 if self.only_removes_people else len(self.added) + len(self.removed)

    @classmethod
    def replacing(cls, old: Set[Rule], new: Set[Rule]) -> "Edit":
        return cls(added=new - old, removed=old - new)

    @classmethod
    def union(cls, parts: Sequence["Part"]) -> "Edit":
        """No part may add a rule that another removes."""
        return cls(
            added={rule for _, edit in parts for rule in edit.added},
            removed={rule for _, edit in parts for rule in edit.removed},
            revoked_users={user for _, edit in parts for user in edit.revoked_users},
            parts=parts,
        )


class Part(NamedTuple):
    """What one of several changes does, and the user or "group:NAME" that it names."""

    subject: str
    edit: Edit


@dataclass(frozen=True, slots=True)
class Change(ABC):
    """States an end result, so that making it twice does no more than making it once."""

    # What a workspace's own admin must be allowed, to make it. With None, any member can.
    task: ClassVar[Task | None]
    workspace: str

    @abstractmethod
    def edit(self, stored: "StoredRules") -> Edit:
        """Returns what has to be added and removed. Raises Error if that cannot be done."""


class Retry(NamedTuple):
    """Identifies a request, so that a repeat of it returns the first outcome."""

    request_id: str
    fingerprint: str  # of the whole request


@dataclass(frozen=True, slots=True)
class Submission:
    """A change, with whose rights it needs and on which conditions it is made."""

    change: Change
    on_behalf_of: Caller | None = None  # None for the admin token, which may do anything
    if_revision: str | None = None
    retry: Retry | None = None
    dry_run: bool = False
    known_people_only: bool = False  # the caller may add only members and people in the directory


class Outcome(NamedTuple):
    revision: str
    changed: bool
    edit: Edit = Edit()  # empty for a retry


class StoredRules(Protocol):
    """The rules as one transaction sees them. That includes rules which the catalog makes invalid.

    Each method reads only what it returns, so that a change costs the same in a large workspace.
    Where `workspace` may be "*", it stands for every workspace.
    """

    @property
    def catalog_text(self) -> str: ...

    @property
    def catalog(self) -> Catalog:
        """Raises Outage if the stored catalog is invalid."""

    def definition_of(self, role: str, workspace: str) -> set[Rule]:
        """Returns a role's permissions and inclusions, for the workspace or for "*"."""

    def objects_of(self, role: str, workspace: str) -> set[Rule]:
        """Returns the workspace's own grants to a role, whether or not that role exists."""

    def holdings_of(self, subject: str, workspace: str) -> set[Holding]:
        """Returns the lines that give a user or a group its roles and groups, or once did."""

    def grants_of(self, subject: str, workspace: str, kind: str, *patterns: str) -> set[Rule]:
        """Returns grants to a user, "group:NAME" or "role:NAME". Here "*" stands for itself."""

    def links_to(
        self, targets: Collection[str], workspace: str, among: Collection[str] | None = None
    ) -> set[Rule]:
        """Returns the lines that give or include some "role:NAME"s or "group:NAME"s.

        With `among`, it may leave out the lines of all other subjects.
        """

    def rules_for(self, selection: Selection) -> set[Rule]:
        """Returns the selected subjects' lines, and those of the groups that they are in."""

    def whole_workspace(self, workspace: str) -> tuple[set[Rule], list[Problem]]:
        """Returns every rule of one workspace, and its rows that spell no rule."""

    def policy_for(self, selection: Selection) -> PartialPolicy: ...

    def extended(self, policy: PartialPolicy, selection: Selection) -> PartialPolicy:
        """Returns a policy that answers for `selection` too."""

    def directory_members(self, groups: Collection[str], workspace: str) -> set[str]:
        """Returns the users whom an identity provider has put in some "group:NAME"s."""

    def in_directory(self, users: Collection[str], workspace: str) -> set[str]:
        """Returns those of the users who have a profile there, or are in a directory group."""

    def roles_everywhere(self, *, with_members: bool) -> PartialPolicy:
        """Returns a policy of every workspace's roles, of which only the problems can be read."""


class Transaction(StoredRules, Protocol):
    """Holds the lock on the rules, so that nothing changes between the reading and the commit.

    A dry run needs no lock, and reads one moment of the database.
    """

    def revision(self) -> str: ...

    def earlier_outcome(self, retry: Retry) -> Outcome | None:
        """Raises Malformed if the id was used for another request."""

    def current(self, caller: Caller) -> Caller:
        """Looks up the caller's key or app, and keeps revocations and suspensions waiting."""

    def has_changed(self, workspace: str, since: int) -> bool:
        """Returns whether the workspace, the rules for "*" or the catalog may have changed."""

    def commit(
        self, workspace: str, edit: Edit, caller: Caller | None, retry: Retry | None
    ) -> Outcome:
        """Writes an edit and its history. It can remove only rules that it has read."""
