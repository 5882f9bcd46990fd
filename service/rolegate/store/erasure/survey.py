"""Finds what the database holds about a person, and what of that erasure has to leave."""

import json
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from rolegate.formats.lines import split_lines
from rolegate.model import addresses
from rolegate.model.invitations import Invitation, InvitationAccepted
from rolegate.model.names import ANY, escaped, unescaped
from rolegate.model.people import InGroup, Profile
from rolegate.store.erasure.person import Aliases, Person, canonical
from rolegate.store.sql import directory, history, invitations, schema
from rolegate.store.sql.rule_tables import catalog_text
from rolegate.store.sql.schema import RULE_WORKSPACE, RULES, api_keys, approvals, profiles

_MOST_LEFTOVERS = 100  # from one table or file
# The columns in which people write free text.
NOTES = schema.suspensions.c.reason, api_keys.c.name, approvals.c.name, schema.scim_tokens.c.name

_Where = sa.ColumnElement[bool]
_Columns = tuple[Any, ...]


class Leftover(NamedTuple):
    place: str
    text: str


@dataclass(frozen=True, slots=True)
class Stored:
    """What the database holds. The fields are those of PersonalData in erasure.proto."""

    display_names: list[str]
    emails: list[str]
    workspaces: list[str]
    rules: int
    keys: int
    apps: int
    directory_facts: int
    invitations: int
    suspensions: int
    history_entries: int
    decisions: int
    scim_workspaces: list[str]


def is_user(cell: sa.ColumnElement[Any], user: str) -> _Where:
    """Matches a cell that plain SQL may have padded or, on SQLite, stored as bytes."""
    return sa.func.trim(sa.cast(cell, sa.Text)).in_({user, escaped(user)})


def may_mention(person: Person, *columns: sa.ColumnElement[Any]) -> _Where:
    """Matches each row that mentions them, in text or in JSON. It can match others too."""
    terms = {spelling for term in person.terms for spelling in (term, json.dumps(term)[1:-1])}
    texts = (sa.cast(column, sa.Text) for column in columns)
    return sa.or_(*(text.icontains(term, autoescape=True) for text in texts for term in terms))


def identify(connection: sa.Connection, known: Person) -> Person:
    """Adds the names and emails that the directories have or had, and the invitations to those."""
    user, kinds = known.user, history.may_contain(Profile.type_name, InvitationAccepted.type_name)
    own = _events(connection, schema.history.c.user_id == user, kinds)
    own += directory.find(connection, Profile, profiles.c.user_id == user)
    accepted = {one.id for one in own if isinstance(one, InvitationAccepted)}
    own += (one for one in _containing(connection, Invitation, accepted) if one.id in accepted)

    found = {(one.workspace, getattr(one, "email", "")) for one in own}
    scim = schema.scim_resources.c
    query = sa.select(scim.workspace, scim.document).where(scim.name == user, scim.kind == "User")
    for workspace, sent in connection.execute(query):
        texts = sent["userName"], *(email.get("value", "") for email in sent.get("emails", ()))
        found |= {(workspace, text) for text in texts}
    listed = {(where, email) for where, text in found if (email := addresses.address(text))}
    emails = {email for _, email in listed}
    names = {one.display_name.strip() for one in own if isinstance(one, Profile)} - {""}
    person = replace(known, aliases=known.aliases.merged(Aliases(sorted(emails), sorted(names))))
    in_use = set(_in_use(connection, person)) if person.aliases.emails else set()

    # An invitation is theirs only in the workspace that gave the email, unless another accepted it.
    invited = {
        one.id
        for one in _containing(connection, Invitation, emails)
        if (one.workspace, one.email) in listed and (ANY, one.email) not in in_use
    }
    invited -= {one.id for one in _containing(connection, InvitationAccepted, invited)}
    aliases = person.aliases.merged(Aliases(invitations=sorted(invited | accepted)))
    return replace(person, aliases=aliases, in_use=in_use)


def stored(connection: sa.Connection, person: Person) -> Stored:
    def count(table: sa.Table) -> int:
        return connection.scalar(sa.select(sa.func.count()).where(table.c.user_id == user)) or 0

    def own(column: sa.Column[Any]) -> list[Any]:
        return [*connection.scalars(sa.select(column).where(column.table.c.user_id == user))]

    user = person.user
    workspace = sa.cast(RULE_WORKSPACE, sa.Text)
    queries = (sa.select(workspace).where(is_user(t.c.v0, user)) for t in RULES.values())
    rules = [name for query in queries for name in connection.scalars(query)]
    keys, apps = own(api_keys.c.workspace), own(approvals.c.workspaces)
    listed = [*directory.find(connection, Profile, profiles.c.user_id == user)]
    groups = [*directory.find(connection, InGroup, schema.in_groups.c.user_id == user)]
    invited = own_invitations(person)
    by_scim = {fact.workspace for fact in listed if fact.by_scim}
    by_scim |= {fact.workspace for fact in groups if fact.source == "scim"}
    workspaces = {*rules, *keys, *(name for some in apps for name in some)}
    workspaces |= {fact.workspace for some in (listed, groups) for fact in some}
    return Stored(
        display_names=[*person.aliases.names],
        emails=[*person.aliases.emails],
        workspaces=sorted(workspaces - {"", ANY}),
        rules=len(rules),
        keys=len(keys),
        apps=len(apps),
        directory_facts=len(listed) + len(groups),
        invitations=connection.scalar(sa.select(sa.func.count()).where(invited)) or 0,
        suspensions=count(schema.suspensions),
        history_entries=count(schema.history),
        decisions=count(schema.decisions),
        scim_workspaces=sorted(by_scim),
    )


def leftovers(connection: sa.Connection, person: Person) -> Iterator[Leftover]:
    """Yields what mentions them but belongs to others, whose access must not change."""
    for own, searched, shown in _searched(person):
        table, others = shown[0].table, ~sa.func.coalesce(own, sa.false(), type_=sa.Boolean)
        query = sa.select(*searched, *shown).where(may_mention(person, *searched), others)
        found = [
            Leftover(table.name, ", ".join(str(c) for c in row[len(searched) :] if c is not None))
            for row in connection.execute(query)
            if person.is_mentioned(*row[: len(searched)])
        ]
        yield from _first_of(table.name, found)
    yield from lines_in(person, schema.catalogs.name, catalog_text(connection) or "")


def lines_in(person: Person, place: str, text: str) -> Iterator[Leftover]:
    lines = enumerate(split_lines(text), 1)
    found = [
        Leftover(f"{place}:{n}", line.strip()) for n, line in lines if person.is_mentioned(line)
    ]
    return _first_of(place, found)


def _first_of(place: str, found: list[Leftover]) -> Iterator[Leftover]:
    yield from found[:_MOST_LEFTOVERS]
    if len(found) > _MOST_LEFTOVERS:
        yield Leftover(place, f"and {len(found) - _MOST_LEFTOVERS:,} more")


def _searched(person: Person) -> Iterator[tuple[_Where, _Columns, _Columns]]:
    """Yields for some tables the rows that erasure deletes, and the columns to search and show."""
    user = person.user
    for table in RULES.values():
        cells = tuple(table.c[1:])
        yield is_user(table.c.v0, user), cells[1:], cells
    for table, name in ((api_keys, api_keys.c.id), (approvals, approvals.c.app)):
        yield table.c.user_id == user, (table.c.addresses, name), (table.c.user_id, name)
    yield profiles.c.user_id == user, (profiles.c.email,), tuple(profiles.c[:4])
    scim = schema.scim_resources.c  # a colleague's record may name them as manager
    yield scim.name == user, (scim.document,), (scim.workspace, scim.kind, scim.name)
    invited = schema.invitations.c
    yield own_invitations(person), (invited.event,), (invited.workspace, invited.id)
    for note in NOTES:
        own = note.table.c.user_id == user if "user_id" in note.table.c else sa.false()
        key = (column for column in note.table.c if column.name in ("workspace", "user_id", "id"))
        yield own, (note,), (*key, note)
    groups, clients = tuple(schema.managed_groups.c), schema.clients.c
    yield sa.false(), groups, groups
    yield sa.false(), (clients.name,), (clients.id, clients.name)


def _events(connection: sa.Connection, *where: _Where) -> list[Any]:
    entries = history.newest_first(connection, *where)
    return [event for entry in entries for event in (*entry.added, *entry.removed)]


def _containing(connection: sa.Connection, kind: type[Any], values: Set[str]) -> Iterator[Any]:
    """Yields the events of one kind from the entries that hold any of the values."""
    for start in range(0, len(ordered := sorted(values)), 100):  # SQLite limits a query's depth
        some = ordered[start : start + 100]
        where = history.may_contain(kind.type_name), history.may_contain(*some)
        yield from (event for event in _events(connection, *where) if isinstance(event, kind))


def own_invitations(person: Person) -> _Where:
    by_email = schema.invitations.c.id.in_(person.aliases.invitations)
    return by_email | invitations.to_or_from([person.user], person.confirmed)


def _in_use(connection: sa.Connection, person: Person) -> Iterator[tuple[str, str]]:
    """Yields the pairs for `Person.in_use`."""
    emails = person.aliases.emails
    for table, pattern in ((RULES["addresses"], "v2"), (RULES["objects"], "v3")):
        query = sa.select(table.c.v0, table.c[pattern])
        rows = connection.execute(query.where(may_mention(person, table.c[pattern])))
        yield from ((unescaped(holder), canonical(str(text))) for holder, text in rows)
    for table in (api_keys, approvals):
        query = sa.select(table.c.user_id, table.c.addresses)
        rows = connection.execute(query.where(may_mention(person, table.c.addresses)))
        yield from ((holder, email) for holder, some in rows for email in emails if email in some)
    others = profiles.c.user_id != person.user, may_mention(person, profiles.c.email)
    for email in connection.scalars(sa.select(profiles.c.email).where(*others)):
        yield ANY, canonical(email)
    filed_under = schema.history.c.user_id  # where ids are emails, one may be another person's id
    ids = sa.select(filed_under).where(filed_under.in_(emails), filed_under != person.user)
    yield from ((ANY, email) for email in connection.scalars(ids.distinct()))
