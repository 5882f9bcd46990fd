"""Works out whom each event in the history is about, and searches entries by part of a name.

A search reads entries in order and stops after `_MOST_SEARCHED` events, so that its cost does not
grow with the history. It looks only at what the reader is shown, so it reveals nothing else.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.common.text import folded
from rolegate.model import events
from rolegate.model.cancellation import cancellable
from rolegate.model.events import Event
from rolegate.model.invitations import Invitation
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.people import ManagedGroup
from rolegate.store.credentials.names import Names, Used
from rolegate.store.sql import profiles
from rolegate.store.sql.history import Entry

_MOST_SEARCHED = 5000
_FEW_PEOPLE = 1000
_BATCH = 100  # events whose names are looked up together


class Subject(NamedTuple):
    """The fields of HistorySubject in admin.proto."""

    user: str
    key_id: str = ""
    app: str = ""
    credential_name: str = ""
    invited_email: str = ""

    @property
    def used(self) -> Used:
        return Used(self.user, self.key_id, self.app)


class Described(NamedTuple):
    """An entry, with a subject for its actor and for each of its events."""

    entry: Entry
    actor: Subject
    added: list[Subject]
    removed: list[Subject]

    @property
    def subjects(self) -> list[Subject]:
        return [self.actor, *self.added, *self.removed]


class Query(NamedTuple):
    workspace: str
    text: str
    words: Callable[[Event], str]  # as the reader is shown them
    hides_operators: bool  # the reader is not shown who changed what all workspaces share


def describe(connection: sa.Connection, entries: Iterable[Entry]) -> Iterator[Described]:
    names = Names(connection)
    for batch in _batches(entries):
        yield from _described(names, batch)


def search(
    connection: sa.Connection, entries: Iterable[Entry], query: Query, enough: int
) -> tuple[list[Described], int | None]:
    """Returns the matching part of each entry, and the id at which it gave up, if it did."""
    found: list[Described] = []
    names, searched = Names(connection), 0
    matching = partial(profiles.search, connection, query.workspace, query.text, after="")
    # A rare text is looked up once. A common one would bring too many, but soon fills the page.
    people = set(islice(matching(only=()), _FEW_PEOPLE))
    is_common = len(people) == _FEW_PEOPLE
    for batch in cancellable(_batches(entries)):
        described = _described(names, batch)
        if is_common:
            people = {*matching(only={s.user for one in described for s in one.subjects})}
        found += filter(None, (_matching_part(one, query, people) for one in described))
        if len(found) >= enough:
            break
        if (searched := searched + sum(map(_size, batch))) >= _MOST_SEARCHED:
            return found, batch[-1].id
    return found, None


def _matching_part(whole: Described, query: Query, people: set[str]) -> Described | None:
    """`people` are those whose display name or email has the text."""
    entry, text = whole.entry, folded(query.text)

    def is_named(subject: Subject) -> bool:
        return subject.user in people or text in folded("\n".join(subject))

    def is_in(event: Event) -> bool:
        if isinstance(event, events.BaseEvent):
            return text in folded(query.words(event))
        # Every rule has its workspace's name, which is often part of an email too.
        return any(text in folded(cell) for cell in event.cells()[1:] if cell != event.workspace)

    def kept(some: list[Event], subjects: list[Subject]) -> tuple[list[Event], list[Subject]]:
        hits = [(e, s) for e, s in zip(some, subjects, strict=True) if is_named(s) or is_in(e)]
        return [event for event, _ in hits], [subject for _, subject in hits]

    if not (query.hides_operators and entry.workspace == ANY) and is_named(whole.actor):
        return whole
    added, of_added = kept(entry.added, whole.added)
    removed, of_removed = kept(entry.removed, whole.removed)
    if not (added or removed):
        return None
    return Described(
        replace(entry, added=added, removed=removed), whole.actor, of_added, of_removed
    )


def _size(entry: Entry) -> int:
    return len(entry.added) + len(entry.removed)


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        if (size := size + _size(entry)) >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _described(names: Names, entries: list[Entry]) -> list[Described]:
    described = [
        Described(
            entry,
            Subject(entry.actor, entry.actor_key_id, entry.actor_app),
            [_subject(event, entry.user) for event in entry.added],
            [_subject(event, entry.user) for event in entry.removed],
        )
        for entry in entries
    ]
    nameless: defaultdict[str, set[Used]] = defaultdict(set)
    for one in described:
        nameless[one.entry.workspace] |= {s.used for s in one.subjects if not s.credential_name}
    known = {place: names.look_up(place, some) for place, some in nameless.items()}

    def named(one: Described) -> Described:
        def filled(subject: Subject) -> Subject:
            name = not subject.credential_name and known[one.entry.workspace].get(subject.used)
            return subject._replace(credential_name=name) if name else subject

        sides = ([*map(filled, side)] for side in (one.added, one.removed))
        return Described(one.entry, filled(one.actor), *sides)

    return [*map(named, described)]


def _subject(event: Event, filed_under: str) -> Subject:
    match event:
        case events.Key():
            return Subject(event.user, key_id=event.id, credential_name=event.name)
        case events.App():
            return Subject(event.user, app=event.id, credential_name=event.name)
        case events.KeyRotated():
            return Subject(filed_under, key_id=event.id)
        case events.TokensIssued() | events.TokensRevoked():
            return Subject(filed_under, app=event.app)
        case events.Text(credential=events.BaseEvent() as credential):
            return _subject(credential, filed_under)
        case Invitation():
            return Subject(event.user, invited_email=event.email)
        case ManagedGroup():
            return Subject(GROUP_PREFIX + event.group)
        case events.BaseEvent():
            return Subject(getattr(event, "user", filed_under))
    return Subject(event.cells()[1])
