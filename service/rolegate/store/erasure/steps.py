"""Erases a person, in steps that another call or another replica can take up.

One transaction removes all that gives them access. The history and the decision log can be long, so
those are rewritten in short transactions. Until the last, the table of erasures ties the person's
hash to their pseudonym. Afterwards nothing does.
"""

import asyncio
import secrets
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from time import monotonic
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.model.people import EVERYWHERE, PSEUDONYM_PREFIX, Erased, hashed_id
from rolegate.model.wording import counted
from rolegate.store.erasure import survey, trail
from rolegate.store.erasure.person import Aliases, Person
from rolegate.store.erasure.survey import Leftover, Stored
from rolegate.store.erasure.tables import ERASERS
from rolegate.store.erasure.trail import Position
from rolegate.store.sql import decisions, directory, history, locks, schema
from rolegate.store.sql.database import Database, delay_return
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.schema import erasures

# Seconds to wait for the decisions that replicas have buffered, which they write twice a second.
LATE_ROWS = 1.5


@dataclass(slots=True)
class _Progress:
    """An unfinished erasure. It has their names and emails, since the directory has lost them."""

    pseudonym: str
    aliases: Sequence[Sequence[str]] = ()  # the fields of `Aliases`
    quiet_at: int = 0  # by the database's clock, when the buffered decisions will have arrived
    last_entry: int = 0  # the id of the newest history entry when they were last removed
    history: Position = field(default_factory=list)
    decisions: Position = field(default_factory=list)
    history_is_done: bool = False
    rewritten: int = 0
    entries_left: int = 0
    decisions_left: int = 0


class Report(NamedTuple):
    person: Person  # their pseudonym is empty if there is none
    stored: Stored | None  # None if an earlier call began the erasure
    finished: bool = False
    leftovers: Collection[Leftover] = ()


async def preview(database: Database, user: str, given: Aliases) -> Report:
    def read(connection: sa.Connection) -> Report:
        person = _identify(connection, user, given)
        left = [*survey.leftovers(connection, person)]
        return Report(person, survey.stored(connection, person), leftovers=left)

    return await database.read(read, rules=True, slow=True)


async def erase(
    database: Database, author: Author, user: str, given: Aliases, seconds: float
) -> Report:
    """Begins or continues an erasure, and starts no further step after about `seconds`."""
    deadline = monotonic() + seconds

    def read(connection: sa.Connection) -> tuple[Person, Stored | None]:
        person = _identify(connection, user, given)
        return person, None if person.pseudonym else survey.stored(connection, person)

    # 1. Find out by which names and emails they go, before anything is locked.
    person, stored = await database.read(read, rules=True)

    # 2. Remove them. Each call does, so that the history never lacks a rule that is still stored.
    person = await database.write(partial(_remove, author=author, person=person), Lock.RULES)

    # 3. Rewrite the history, and then the decisions.
    step = partial(_advance, author=author, person=person)
    while (done := await database.write(step)) is None:
        if monotonic() > deadline:
            return Report(person, stored)

    # 4. Report what is left.
    left = await database.read(lambda c: [*survey.leftovers(c, person)], rules=True)
    for table, count in (
        (schema.history, done.entries_left),
        (schema.decisions, done.decisions_left),
    ):
        if count:
            left.append(Leftover(table.name, f"{counted(count, 'row')} with such a word"))
    if database.is_sqlite and not await asyncio.to_thread(database.empty_write_ahead_log):
        left.append(Leftover(f"{database.file}-wal", "old pages, while a long query is running"))
    return Report(replace(person, pseudonym=done.pseudonym), stored, True, left)


def _identify(connection: sa.Connection, user: str, given: Aliases) -> Person:
    known = _load(connection, user) or _Progress("")
    aliases = Aliases(*known.aliases).merged(given)
    return survey.identify(connection, Person(user, known.pseudonym, aliases))


def _remove(connection: sa.Connection, author: Author, person: Person) -> Person:
    """Runs the erasers, and returns the person with their pseudonym."""
    locks.take(connection, Lock.CREDENTIALS)
    if not directory.hash_key(connection):
        directory.add_revision(connection, None)  # which makes the key
    if (progress := _load(connection, person.user)) is None:
        # Even if the log looks unused, since a replica that has just started has written nothing.
        quiet_at = decisions.database_time(connection) + round(LATE_ROWS * 10**6)
        progress = _Progress(PSEUDONYM_PREFIX + secrets.token_hex(8), quiet_at=quiet_at)

    aliases = Aliases(*progress.aliases).merged(person.aliases)
    if [*aliases] != progress.aliases:  # so every row is searched again
        progress = _Progress(
            progress.pseudonym, aliases, progress.quiet_at, rewritten=progress.rewritten
        )
    person = replace(person, pseudonym=progress.pseudonym, aliases=aliases)

    for eraser in ERASERS:
        eraser(connection, author, person)
    if (newest := history.newest_id(connection)) > progress.last_entry:
        progress.last_entry, progress.history_is_done = newest, False
    _save(connection, person.user, progress)
    return person


def _advance(connection: sa.Connection, author: Author, person: Person) -> _Progress | None:
    """Takes one step. Returns None unless the erasure has finished."""
    began, progress = monotonic(), _load(connection, person.user)
    if progress is None or progress.pseudonym != person.pseudonym:  # another call has finished it
        return _Progress(person.pseudonym)
    person = replace(person, aliases=Aliases(*progress.aliases))
    if not progress.history_is_done:
        step = trail.rewrite_history(connection, person, progress.history, progress.last_entry)
        progress.history, progress.history_is_done = step.position, step.at_end
        progress.entries_left += step.left
    elif (wait := progress.quiet_at - decisions.database_time(connection)) > 0:
        delay_return(connection, min(wait / 10**6, 0.25))
        return None
    else:
        step = trail.rewrite_decisions(connection, person, progress.decisions)
        progress.decisions = step.position
        progress.decisions_left += step.left
        if step.at_end:
            return _finish(connection, author, person, progress, step.rewritten)
    progress.rewritten += step.rewritten
    _save(connection, person.user, progress)
    if connection.dialect.name == "sqlite":  # whose waiting writers do not queue, but try again
        delay_return(connection, monotonic() - began)
    return None


def _finish(
    connection: sa.Connection, author: Author, person: Person, progress: _Progress, rewritten: int
) -> _Progress:
    """Forgets whom the pseudonym stands for, and records the erasure if it found anything."""
    connection.execute(erasures.delete().where(_row_of(connection, person.user)))
    if not progress.rewritten + rewritten:
        return replace(progress, pseudonym="")
    author = replace(author, actor=person.actor(author.actor))
    history.record(connection, author, added=[Erased(EVERYWHERE, person.pseudonym)])
    return progress


def _row_of(connection: sa.Connection, user: str) -> sa.ColumnElement[bool]:
    return erasures.c.hash == hashed_id(user, directory.hash_key(connection))


def _load(connection: sa.Connection, user: str) -> _Progress | None:
    stored = connection.scalar(sa.select(erasures.c.progress).where(_row_of(connection, user)))
    return _Progress(**stored) if stored else None


def _save(connection: sa.Connection, user: str, progress: _Progress) -> None:
    hashed = hashed_id(user, directory.hash_key(connection))
    connection.execute(erasures.delete().where(erasures.c.hash == hashed))
    connection.execute(erasures.insert().values(hash=hashed, progress=asdict(progress)))
