"""Says what erasure does with every table. A test fails for a table that is not listed here.

A feature that stores anything about people adds a function to `ERASERS`. If its events name their
fields `user`, `email`, `display_name`, `name` and `reason`, the history needs nothing more.
"""

from collections.abc import Callable
from dataclasses import replace

import sqlalchemy as sa

from rolegate.common.rule_lines import join_line, split_line
from rolegate.model import addresses
from rolegate.model.events import Event, InvalidRow
from rolegate.model.people import Erased, Fact, InGroup, Profile, Suspension, hashed_id
from rolegate.store.credentials import tables as credentials
from rolegate.store.erasure.person import ESCAPE, Person
from rolegate.store.erasure.survey import NOTES, is_user, may_mention, own_invitations
from rolegate.store.scim import tables as scim
from rolegate.store.sql import directory, history, retries, revisions, rule_tables, schema
from rolegate.store.sql.history import Author
from rolegate.store.sql.rule_transaction import write_rules
from rolegate.store.sql.schema import RULES, applied, erased, suspensions

_TRACES = schema.ended_secrets, schema.membership_ends, schema.presence, schema.undo


def _remove_rules(connection: sa.Connection, author: Author, person: Person) -> None:
    """Deletes their stored rules, even if this service reads files, since another may use them."""
    rules, unreadable = rule_tables.read_rows(connection, is_user(sa.column("v0"), person.user))
    if rules or unreadable:
        revisions.mend_triggers(connection)
        invalid = [row.problem for row in unreadable]
        write_rules(connection, (), rules, invalid, None)
        removed: list[Event] = [*rules, *(InvalidRow("", row.text) for row in invalid)]
        history.record(connection, replace(author, revision=None), removed=removed)


def _remove_credentials(connection: sa.Connection, author: Author, person: Person) -> None:
    """Foreign keys delete the apps' tokens and grants, and the requests that led to those."""
    credentials.delete_vault_items(connection, user_id=person.user)
    keys = credentials.delete_keys(connection, person.user)
    apps = credentials.delete_apps(connection, person.user)
    history.record(connection, author, person.user, removed=keys + credentials.app_events(apps))


def _remove_from_directory(connection: sa.Connection, author: Author, person: Person) -> None:
    facts: list[Fact] = [
        *directory.find(connection, Profile, schema.profiles.c.user_id == person.user),
        *directory.find(connection, InGroup, schema.in_groups.c.user_id == person.user),
    ]
    directory.write(connection, author, removed=facts)


def _remove_from_scim(connection: sa.Connection, _: Author, person: Person) -> None:
    scim.forget(connection, person.user)


def _remove_invitations(connection: sa.Connection, _: Author, person: Person) -> None:
    connection.execute(schema.invitations.delete().where(own_invitations(person)))


def _remove_calls(connection: sa.Connection, _: Author, person: Person) -> None:
    """Deletes their counts, and each waiting call that they made, decided or are named in.

    Rewording someone else's call would change what is approved. It is filed anew if it is repeated.
    """
    counted, calls = schema.counted_calls, schema.waiting_calls
    connection.execute(counted.delete().where(counted.c.user_id == person.user))
    own = (calls.c.user_id == person.user) | (calls.c.decider == person.user)
    connection.execute(calls.delete().where(own))
    texts = calls.c["arguments", "objects", "reason", "credential_name"]
    found = sa.select(calls.c.id, *texts).where(may_mention(person, *texts))
    for id_, arguments, *others in connection.execute(found).all():
        if person.is_mentioned(ESCAPE.sub(" ", arguments), others):
            connection.execute(calls.delete().where(calls.c.id == id_))


def _hash_suspensions(connection: sa.Connection, author: Author, person: Person) -> None:
    """Keeps their suspensions in force. The history must not tie the hash to the pseudonym."""
    own, hashed = suspensions.c.user_id == person.user, suspensions.alias()
    user = hashed_id(person.user, directory.hash_key(connection))
    facts = [*directory.find(connection, Suspension, own)]
    kept = sa.select(hashed.c.workspace, hashed.c.source).where(hashed.c.user_id == user)
    twice = sa.tuple_(suspensions.c.workspace, suspensions.c.source).in_(kept)  # erased before
    connection.execute(suspensions.delete().where(own, twice))
    connection.execute(suspensions.update().where(own).values(user_id=user, reason=""))

    # If they have come back since an earlier erasure, its suspensions held for this past too.
    filed_under, noted = schema.history.c.user_id, history.may_contain(Erased.type_name)
    has_past = sa.exists().where(filed_under == person.user)
    is_noted = sa.exists().where(filed_under.in_([person.user, person.pseudonym]), noted)
    if connection.scalar(sa.select(has_past & ~is_noted)):
        every = directory.find(connection, Suspension, suspensions.c.user_id == user)
        facts = [replace(fact, user=person.user) for fact in every]
    notes = {Erased(fact.workspace, person.user, suspended=True) for fact in facts}
    history.record(connection, author, added=notes, removed=facts)


def _reword_notes(connection: sa.Connection, _: Author, person: Person) -> None:
    """Replaces the confirmed aliases in what others wrote, such as a key named "for Mina Park"."""
    for column in NOTES:
        table = column.table
        for row in connection.execute(table.select().where(may_mention(person, column))).all():
            text = getattr(row, column.name)
            if (new := person.note(text)) != text:
                this = (key == getattr(row, key.name) for key in table.primary_key)
                connection.execute(table.update().where(*this).values({column: new}))


def _rewrite_applied(connection: sa.Connection, _: Author, person: Person) -> None:
    """Drops their lines. It keeps hashes, so that a folder which has those cannot add them anew."""

    def without(text: str) -> str:
        lines = map(split_line, text.split("\n"))
        return "\n".join(join_line(cells) for cells in lines if person.cells(cells) == cells)

    found = applied.select().where(may_mention(person, applied.c.lines, applied.c.withdrawn))
    for row in connection.execute(found).all():
        this = applied.update().where(applied.c.source == row.source, applied.c.part == row.part)
        connection.execute(this.values(lines=without(row.lines), withdrawn=without(row.withdrawn)))
    if rule_tables.catalog_text(connection) is not None:
        key = directory.hash_key(connection)
        emails = filter(addresses.address, person.confirmed)
        hashes = {hashed_id(text, key) for text in (person.user, *emails)}
        connection.execute(erased.delete().where(erased.c.hash.in_(hashes)))
        connection.execute(erased.insert(), [{"hash": one} for one in hashes])


def _hash_request_ids(connection: sa.Connection, _: Author, person: Person) -> None:
    """Deleting these would let a retry of "add-mina" add her again."""
    retries.hash_ids(connection, may_mention(person, schema.requests.c.id))


def _delete_traces(connection: sa.Connection, _: Author, person: Person) -> None:
    """These rows serve only their keys and apps, which have gone."""
    for table in _TRACES:
        connection.execute(table.delete().where(is_user(table.c.user_id, person.user)))


def _widen_revisions(connection: sa.Connection, _: Author, person: Person) -> None:
    """A replica that is behind then reads the whole workspace or directory, and misses nothing."""
    own = is_user(schema.revisions.c.user_id, person.user)
    connection.execute(schema.revisions.update().where(own).values(user_id=None))
    directory.add_revision(connection, None)


# They run in this order, in one transaction that holds both locks, and again in each later call of
# the same erasure. Add new ones before the last two, whose tables the others write to.
ERASERS: dict[Callable[[sa.Connection, Author, Person], None], tuple[sa.Table, ...]] = {
    _remove_rules: tuple(RULES.values()),
    _remove_credentials: (
        schema.api_keys,
        schema.approvals,
        schema.approval_workspaces,
        schema.app_tokens,
        schema.grants,
        schema.authorizations,
        schema.vault_items,
    ),
    _remove_from_directory: (schema.profiles, schema.in_groups),
    _remove_from_scim: (schema.scim_resources, schema.scim_terms),
    _remove_invitations: (schema.invitations,),
    _remove_calls: (schema.counted_calls, schema.waiting_calls),
    _hash_suspensions: (suspensions,),
    _reword_notes: tuple(column.table for column in NOTES),
    _rewrite_applied: (applied, erased),
    _hash_request_ids: (schema.requests,),
    _delete_traces: _TRACES,
    _widen_revisions: (schema.revisions, schema.directory_revisions),
}

# `trail.py` rewrites these in short transactions, and `steps.py` keeps the last.
REWRITTEN_IN_STEPS = schema.history, schema.decisions, schema.erasures

# These name no person, unless in text that others depend on, which `survey.leftovers` reports.
LEFT_ALONE = (
    schema.catalogs,
    schema.clients,
    schema.managed_groups,
    schema.workspace_starts,
    schema.history_gaps,
    schema.history_marks,
    schema.decision_gaps,
    schema.retentions,
    schema.required_features,
    schema.hash_keys,
)
