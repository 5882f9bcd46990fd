"""The values that the history holds, and the words in which each is shown.

A history entry lists the events that a change added and those that it removed. Something that was
altered, such as an app that was narrowed, is removed in its old form and added in its new one.

A `Rule` is an event as it is. For any other kind, write a subclass of `BaseEvent` with its fields
and its `words`. Its `type_name` and the names of its fields are stored, so they must never change.
If the words use the terms of a policy file, give it others in `plain_events.py`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC
from typing import ClassVar

from rolegate.model.names import ANY, ROLE_PREFIX, quoted, unescaped
from rolegate.model.restrictions import Restrictions
from rolegate.model.rules import Rule, line_of

RULE = "rule"  # the type name of every `Rule`
TYPES: dict[str, type["BaseEvent"]] = {}  # all other types, by name

# A scope can be any text, so the characters that would make a list ambiguous are escaped.
_ESCAPES = str.maketrans({character: f"%{ord(character):X}" for character in ' %"[]'})


@dataclass(frozen=True)
class BaseEvent:
    type_name: ClassVar[str]
    workspace: str

    def __init_subclass__(cls, type_name: str = "") -> None:
        if type_name:
            cls.type_name, TYPES[type_name] = type_name, cls

    def words(self) -> str:
        raise NotImplementedError

    def redacted_words(self) -> str:
        """Returns the words that a workspace's own admins are shown."""
        return self.words()


Event = Rule | BaseEvent


def words(event: Event, *, redacted: bool = False) -> str:
    """Returns the text that shows an event. For a rule, that is its line in a policy file."""
    if not isinstance(event, BaseEvent):
        return line_of(event)
    return event.redacted_words() if redacted else event.words()


def type_name(event: Event) -> str:
    return event.type_name if isinstance(event, BaseEvent) else RULE


def rules_among(events: Iterable[Event]) -> set[Rule]:
    return {event for event in events if not isinstance(event, BaseEvent)}


def subjects(event: Event) -> list[str] | None:
    """Returns the users and groups that a rule names, or None if the event is not a rule.

    `g, mina, group:sales, acme` names "mina" and "group:sales". A role's definition names nobody.
    """
    if not isinstance(event, BaseEvent):
        cells = event.cells()
    elif isinstance(event, InvalidRow) and not event.workspace:
        cells = tuple(map(unescaped, event.text.split(", ")))
    else:
        return None
    named = {"p": cells[1:2], "g": cells[1:3], "g2": cells[1:3]}.get(cells[0], ())
    return [cell for cell in named if not cell.startswith(ROLE_PREFIX)]


@dataclass(frozen=True)
class InvalidRow(BaseEvent, type_name="invalid_row"):
    """A row of a rule table that was no valid rule. An apply records it under no workspace."""

    text: str  # its cells, separated by commas

    def words(self) -> str:
        return f"an invalid row: {self.text}" if self.workspace else self.text


# Keys, apps and tokens


@dataclass(frozen=True)
class _Restricted(BaseEvent):
    """A credential. An app's allowlist is redacted, since it covers all of the app's workspaces."""

    restrictions: Restrictions

    def title(self) -> str:
        raise NotImplementedError

    def words(self, redacted: bool = False) -> str:
        parts = []
        if (scopes := self.restrictions.scopes) is not None:
            parts.append(f"scopes [{' '.join(sorted(s.translate(_ESCAPES) for s in scopes))}]")
        if (addresses := self.restrictions.addresses) is not None:
            listed = f"addresses [{' '.join(sorted(addresses))}]"
            parts.append("only some addresses" if redacted else listed)
        if end := self.restrictions.expire_time:
            parts.append(f"until {end.astimezone(UTC).isoformat()}")
        return f"{self.title()}: {', '.join(parts) or 'all that the role allows'}"

    @property
    def has_private_allowlist(self) -> bool:
        return True

    def redacted_words(self) -> str:
        return self.words(redacted=self.has_private_allowlist)


@dataclass(frozen=True)
class Key(_Restricted, type_name="key"):
    """An API key. A hold is recorded by removing the key and adding it again with `held` set."""

    user: str
    id: str
    name: str
    held: bool = False

    def title(self) -> str:
        return f"{'held ' if self.held else ''}key {self.id} {quoted(self.name)}"

    @property
    def has_private_allowlist(self) -> bool:
        return self.held


@dataclass(frozen=True)
class App(_Restricted, type_name="app"):
    """A user's approval of an app, in one of its workspaces. A hold is recorded as for a key."""

    user: str
    id: str
    held: bool = False
    name: str = field(default="", compare=False)  # its own claim; older entries lack it

    def title(self) -> str:
        return f"{'held ' if self.held else ''}app {self.id}"


@dataclass(frozen=True)
class KeyRotated(BaseEvent, type_name="key_rotated"):
    id: str

    def words(self) -> str:
        return f"a new secret for {self.id}"


@dataclass(frozen=True)
class TokensIssued(_Restricted, type_name="tokens_issued"):
    """The tokens of one OAuth grant or, without `oauth`, a single token for an app."""

    app: str
    oauth: bool

    def title(self) -> str:
        return _tokens_in_words(self.app, self.oauth)


@dataclass(frozen=True)
class TokensRevoked(BaseEvent, type_name="tokens_revoked"):
    app: str
    oauth: bool
    reason: str

    def words(self) -> str:
        return f"{_tokens_in_words(self.app, self.oauth)}: {self.reason}"


def _tokens_in_words(app: str, oauth: bool) -> str:
    return f"{'OAuth tokens' if oauth else 'a token'} for app {app}"


# The catalog


@dataclass(frozen=True)
class CatalogEvent(BaseEvent):
    """Something that the catalog says. The catalog belongs to every workspace."""

    workspace: str = field(default=ANY, kw_only=True)


@dataclass(frozen=True)
class NewCatalog(CatalogEvent, type_name="new_catalog"):
    """An apply replaced the catalog's text, if only to edit a comment."""

    def words(self) -> str:
        return "a new catalog.toml"


@dataclass(frozen=True)
class WorkspaceNoun(CatalogEvent, type_name="workspace_noun"):
    noun: str

    def words(self) -> str:
        return f"a workspace is called a {self.noun}"


@dataclass(frozen=True)
class GroupsEnabled(CatalogEvent, type_name="groups_enabled"):
    def words(self) -> str:
        return "groups are on"


@dataclass(frozen=True)
class Permission(CatalogEvent, type_name="permission"):
    name: str
    label: str
    read_only: bool

    def words(self) -> str:
        return f"permission {self.name}{' (read only)' if self.read_only else ''}: {self.label}"


@dataclass(frozen=True)
class RenamedPermission(CatalogEvent, type_name="renamed_permission"):
    old: str
    new: str

    def words(self) -> str:
        return f"renamed permission {self.old}, now {self.new}"


@dataclass(frozen=True)
class ObjectKind(CatalogEvent, type_name="object_kind"):
    kind: str
    object_type: str

    def words(self) -> str:
        return f"kind {self.kind} has the type {self.object_type}"


@dataclass(frozen=True)
class OwnerRole(CatalogEvent, type_name="owner_role"):
    role: str

    def words(self) -> str:
        return f"the owner's role is {self.role}"


@dataclass(frozen=True)
class AdminTask(CatalogEvent, type_name="admin_task"):
    task: str
    permission: str

    def words(self) -> str:
        return f"admin task {self.task} requires {self.permission}"


@dataclass(frozen=True)
class MaxKeyAge(CatalogEvent, type_name="max_key_age"):
    age: str  # such as "90d"

    def words(self) -> str:
        return f"a new key lasts at most {self.age}"


@dataclass(frozen=True)
class CatalogEntry(CatalogEvent, type_name="catalog_entry"):
    """What a call of one tool, prompt or resource needs."""

    kind: str
    name: str
    requires: tuple[str, ...]
    addresses: tuple[tuple[str, ...], ...]  # each is (argument, access)
    objects: tuple[tuple[str, ...], ...]  # each is (selector, kind, access, depth)
    confirm: bool

    def words(self) -> str:
        needs = [f"requires {' and '.join(self.requires)}" if self.requires else "is public"]
        needs += (f"{argument} is an address to {access}" for argument, access in self.addresses)
        for selector, kind, access, depth in self.objects:
            stated = "" if depth == "unknown" else f" ({depth})"
            needs.append(f"{selector} is a {kind} to {access}{stated}")
        if self.confirm:
            needs.append("the person confirms each call")
        return f"{self.kind} {self.name} {'; '.join(needs)}"


@dataclass(frozen=True)
class Disabled(CatalogEvent, type_name="disabled"):
    """A tool, prompt or resource is switched off. Removing this event switches it on again."""

    kind: str
    name: str
    reason: str

    def words(self) -> str:
        return f"{self.kind} {self.name} is disabled: {self.reason}"


@dataclass(frozen=True)
class ProtectedPattern(CatalogEvent, type_name="protected_pattern"):
    kind: str
    pattern: str

    def words(self) -> str:
        return f"the {self.kind} {self.pattern} is protected"


@dataclass(frozen=True)
class Limit(CatalogEvent, type_name="limit"):
    kind: str
    name: str
    rate: str  # such as "20/hour"

    def words(self) -> str:
        return f"{self.kind} {self.name} is limited to {self.rate}"


@dataclass(frozen=True)
class ApprovalNeeded(CatalogEvent, type_name="approval_needed"):
    kind: str
    name: str
    by: tuple[str, ...]
    over: tuple[tuple[str, ...], ...]  # each is (selector, number)

    def words(self) -> str:
        over = " or ".join(f"{selector} is over {most}" for selector, most in self.over)
        needs = f"{self.kind} {self.name} needs approval by {' and '.join(self.by)}"
        return f"{needs} if {over}" if over else needs


# Entries that were converted from text by migration 0011


@dataclass(frozen=True)
class Omitted(BaseEvent, type_name="omitted"):
    """The number of further events in a change of which only the first 1,000 were recorded."""

    count: int

    def words(self) -> str:
        return f"and {self.count:,} more"


@dataclass(frozen=True)
class Text(BaseEvent, type_name="text"):
    """A line that no other event would show in exactly the same words."""

    text: str
    redacted: str = ""  # set if the text holds an allowlist
    credential: BaseEvent | None = None  # the key or app that the text describes, if any

    def words(self) -> str:
        return self.text

    def redacted_words(self) -> str:
        return self.redacted or self.text
