"""Reads and writes the facts of the directory. Writes need the lock on credentials.

Each write that bears on access adds a revision, which names whom it touched, so that a replica
reads only their facts again. These revisions are apart from those of the rules, or a busy identity
provider would make every `rolegate apply` and `if_revision` conflict.
"""

import json
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from rolegate.decision.directory import NO_DIRECTORY, Directory
from rolegate.decision.linking import link
from rolegate.decision.partial import PartialPolicy
from rolegate.decision.policy import Policy
from rolegate.model.names import GROUP_PREFIX, is_group
from rolegate.model.people import (
    EVERYONE,
    EVERYWHERE,
    Fact,
    InGroup,
    ManagedGroup,
    Profile,
    Suspension,
    hashed_id,
)
from rolegate.model.selection import Selection
from rolegate.store.sql import features, history, schema
from rolegate.store.sql.database import delay_return
from rolegate.store.sql.history import Author
from rolegate.store.sql.schema import chunks, directory_revisions, hash_keys, now

# A replica trusts one look at the revisions for this many seconds, and a change waits as long
# before it returns. So the change counts on the very next call, although most calls make no query.
LEASE = 0.02

_FEW_WORKSPACES = 200  # each needs its own queries, so beyond this it is quicker to read all
_KEPT = 1000  # revisions; a replica that is further behind reads the whole directory

# A table starts with its kind's fields, in order. Its key starts with the workspace and a subject.
TABLES: dict[type[Any], sa.Table] = {
    Suspension: schema.suspensions,
    InGroup: schema.in_groups,
    ManagedGroup: schema.managed_groups,
    Profile: schema.profiles,
}

_KEY_SIZES = {kind: len(table.primary_key) for kind, table in TABLES.items()}

# Building a statement costs more than running it, so those of every change are built once.
_ALL = {kind: sa.select(*table.c[: len(fields(kind))]) for kind, table in TABLES.items()}
_ABOUT = {
    kind: _ALL[kind].where(
        table.c[0] == sa.bindparam("workspace"), table.c[1].in_(sa.bindparam("names"))
    )
    for kind, table in TABLES.items()
}
_INSERT = {kind: table.insert() for kind, table in TABLES.items()}
_DELETE = {
    kind: table.delete().where(
        table.c[1].in_(sa.bindparam("names")),
        *(c == sa.bindparam(c.name) for c in table.primary_key if c is not table.c[1]),
    )
    for kind, table in TABLES.items()
}
_HASH_KEY = sa.select(hash_keys)
_NUMBER = directory_revisions.c.revision
_NEWEST = sa.select(sa.func.max(_NUMBER), _HASH_KEY.exists())
_SINCE = sa.select(directory_revisions).where(_NUMBER >= sa.bindparam("since")).order_by(_NUMBER)
_ADD_REVISION = directory_revisions.insert()
_DELETE_REVISIONS = directory_revisions.delete().where(_NUMBER < sa.bindparam("oldest"))

_F = TypeVar("_F", bound=Fact)


class Written(NamedTuple):
    """What a write changed. A fact that was altered is in both lists."""

    added: list[Fact]
    removed: list[Fact]

    def __bool__(self) -> bool:
        return bool(self.added or self.removed)


class Difference(NamedTuple):
    """A write that has been worked out. That takes most of its time, and needs no lock."""

    written: Written
    touched: Selection
    moved: dict[str, set[str]]  # by workspace, the users whose places in groups change
    bears_on_access: bool  # even if it changes nothing
    deletions: list[tuple[type[Any], dict[str, Any]]]  # each with its parameters for `_DELETE`
    places: list[dict[str, Any]]  # the parameters for `_add_places`
    entries: list[history.Draft]


def find(
    connection: sa.Connection,
    kind: type[_F],
    *where: sa.ColumnElement[bool],
    limit: int | None = None,
) -> Iterator[_F]:
    return (kind(*row) for row in connection.execute(_ALL[kind].where(*where).limit(limit)))


def about(
    connection: sa.Connection, kind: type[_F], workspace: str, names: Collection[str] | None = None
) -> Iterator[_F]:
    """Yields a workspace's facts of one kind, or those about some users or managed groups."""
    if names is None:
        yield from find(connection, kind, TABLES[kind].c[0] == workspace)
    for some in chunks(list(names or ())):
        rows = connection.execute(_ABOUT[kind], {"workspace": workspace, "names": some})
        yield from (kind(*row) for row in rows)


def hash_key(connection: sa.Connection) -> bytes:
    """Returns the key for `hashed_id`. It is empty until the first fact that bears on access."""
    return bytes.fromhex(connection.scalar(_HASH_KEY) or "")


def read(connection: sa.Connection, selection: Selection | None) -> Directory:
    """Reads at least all that bears on the access of the selected subjects, or of everyone."""
    if not (key := hash_key(connection)):
        return NO_DIRECTORY
    if selection is None or len(selection) > _FEW_WORKSPACES:
        kinds = Suspension, InGroup, ManagedGroup
        return Directory.of((fact for kind in kinds for fact in find(connection, kind)), key)
    facts: list[Fact] = []
    suspended = Selection()
    for workspace, subjects in selection.items():
        groups = subjects and [s.removeprefix(GROUP_PREFIX) for s in subjects if is_group(s)]
        facts += about(connection, InGroup, workspace, subjects)
        facts += about(connection, ManagedGroup, workspace, groups)
        ids = subjects and {EVERYONE, *subjects, *(hashed_id(user, key) for user in subjects)}
        suspended = suspended.union(Selection({workspace: ids, EVERYWHERE: ids}))
    for workspace, ids in suspended.items():
        facts += about(connection, Suspension, workspace, ids)
    return Directory.of(facts, key)


def added_to(connection: sa.Connection, rules: Policy, selection: Selection) -> PartialPolicy:
    """Returns a folder's policy with the directory as this transaction sees it."""
    return PartialPolicy(link(rules, read(connection, selection)), selection)


def write(
    connection: sa.Connection,
    author: Author,
    added: Collection[Fact] = (),
    removed: Collection[Fact] = (),
) -> Written:
    """Stores and deletes facts, and records in the history those that it really changed.

    Facts are matched by their table's key, so adding a Profile replaces that person's earlier one.
    This places no holds. `store/people/changes.py` has `edit_directory` for changes to groups.
    """
    return commit(connection, author, difference(connection, added, removed))


def difference(
    connection: sa.Connection, added: Collection[Fact], removed: Collection[Fact]
) -> Difference:
    if any(isinstance(fact, Suspension) for fact in removed) and (key := hash_key(connection)):
        lifted = (fact for fact in removed if isinstance(fact, Suspension) and fact.user)
        removed = [*removed, *(replace(fact, user=hashed_id(fact.user, key)) for fact in lifted)]
    new, old = written = _compare(connection, added, removed)
    touched = _touched([*new, *old])
    bears_on_access = bool(touched or _touched([*added, *removed]))
    deletions, places, moved = _deletions(old), _places(new), defaultdict(set)
    for fact in (*new, *old):
        if isinstance(fact, InGroup):
            moved[fact.workspace].add(fact.user)
    # A sign-in only moves the ends of most groups. Recording that would flood the history.
    running = {_key(f) for f in old if isinstance(f, InGroup) and _is_running(f)}
    if extended := running and running.intersection(map(_key, new)):
        new, old = ([fact for fact in some if _key(fact) not in extended] for some in written)
    entries = history.drafts("", new, old)
    return Difference(written, touched, dict(moved), bears_on_access, deletions, places, entries)


def commit(connection: sa.Connection, author: Author, change: Difference) -> Written:
    """Stores a difference. The facts that it was compared with must not have changed since."""
    for kind, values in change.deletions:
        connection.execute(_DELETE[kind], values)
    if change.places:
        connection.execute(_add_places(connection.dialect.name), change.places)
    others = [fact for fact in change.written.added if type(fact) is not InGroup]
    for kind, table in TABLES.items():
        if facts := [fact for fact in others if type(fact) is kind]:
            columns = table.c.keys()
            rows = [dict(zip(columns, vars(fact).values(), strict=False)) for fact in facts]
            connection.execute(_INSERT[kind], rows)
    if change.touched:
        add_revision(connection, change.touched)
    elif change.bears_on_access:  # whoever made this change first may still be waiting
        delay_return(connection, LEASE)
    history.write(connection, author, change.entries)
    return change.written


def clear(connection: sa.Connection, workspace: str, *, by_operator: bool) -> list[Fact]:
    """Deletes a workspace's directory, and returns it for the history.

    Only the operator can shed the operator's suspensions in this way.
    """
    facts: list[Fact] = [fact for kind in TABLES for fact in about(connection, kind, workspace)]
    gone = [
        fact
        for fact in facts
        if by_operator or not (isinstance(fact, Suspension) and fact.source == "operator")
    ]
    for kind, values in _deletions(gone):
        connection.execute(_DELETE[kind], values)
    if _touched(gone):
        add_revision(connection, Selection({workspace: None}))
    return gone


def unlisted_by_removal(
    connection: sa.Connection, workspace: str, users: Collection[str]
) -> list[Fact]:
    """Returns the facts that go when members are removed. Suspensions and SCIM's facts stay."""
    return [
        *(f for f in about(connection, Profile, workspace, users) if not f.by_scim),
        *(f for f in about(connection, InGroup, workspace, users) if f.source != "scim"),
    ]


def add_revision(connection: sa.Connection, touched: Selection | None) -> None:
    """Makes every replica read the touched facts again. None stands for the whole directory."""
    newest, has_key = connection.execute(_NEWEST).one()
    if not has_key:
        features.require(connection, "directory")
        connection.execute(hash_keys.insert().values(secret=secrets.token_hex(32)))
    revision = newest + 1
    named = touched and {name: some and sorted(some) for name, some in touched.items()}
    row = {"revision": revision, "stamp": secrets.token_hex(8), "touched": named}
    connection.execute(_ADD_REVISION, row)
    oldest = revision if touched is None else revision - _KEPT
    connection.execute(_DELETE_REVISIONS, {"oldest": oldest})
    delay_return(connection, LEASE)


def newest_revision(connection: sa.Connection) -> tuple[int, str]:
    """Returns the number and the stamp that `touched_since` takes."""
    query = sa.select(_NUMBER, directory_revisions.c.stamp).order_by(_NUMBER.desc()).limit(1)
    number, stamp = connection.execute(query).one()
    return number, stamp


def touched_since(connection: sa.Connection, revision: int, stamp: str) -> Selection | None:
    """Returns whose facts changed after a revision, or None if that may be anyone's."""
    rows = connection.execute(_SINCE, {"since": revision}).all()
    if not rows or rows[0].stamp != stamp:
        return None
    touched = Selection()
    for row in rows[1:]:
        for workspace, subjects in row.touched.items():
            if subjects is None:
                touched[workspace] = None
            else:
                touched.add(workspace, *subjects)
    return touched


def _compare(
    connection: sa.Connection, added: Collection[Fact], removed: Collection[Fact]
) -> Written:
    new = {_key(fact): fact for fact in added}
    keys, names = {*new, *map(_key, removed)}, defaultdict(set)
    for kind, workspace, name, *_ in keys:
        names[kind, workspace].add(name)
    stored = (fact for where, some in names.items() for fact in about(connection, *where, some))
    old = {key: fact for fact in stored if (key := _key(fact)) in keys}
    return Written(
        [fact for key, fact in new.items() if old.get(key) != fact],
        [fact for key, fact in old.items() if new.get(key) != fact],
    )


def _deletions(facts: Sequence[Fact]) -> list[tuple[type[Any], dict[str, Any]]]:
    """Deletes together the facts whose keys differ only in the subject, such as a group's."""
    alike, found = defaultdict(list), []
    for kind, workspace, name, *rest in map(_key, facts):
        alike[kind, workspace, *rest].append(name)
    for (kind, *values), names in alike.items():
        first, _, *others = TABLES[kind].primary_key.columns.keys()
        shared = dict(zip([first, *others], values, strict=True))
        found += [(kind, shared | {"names": some}) for some in chunks(sorted(names))]
    return found


def _places(facts: Iterable[Fact]) -> list[dict[str, Any]]:
    alike = defaultdict(list)
    for fact in facts:
        if isinstance(fact, InGroup):
            alike[fact.workspace, fact.group, fact.source, fact.until].append(fact.user)
    return [
        {"workspace": workspace, "group_name": group, "source": source, "expire_time": until}
        | {"users": json.dumps(sorted(users), ensure_ascii=False)}
        for (workspace, group, source, until), users in alike.items()
    ]


@cache
def _add_places(dialect: str) -> sa.TextClause:
    """Returns a statement that puts all the users of a JSON list into one group."""
    each = "json_each" if dialect == "sqlite" else "json_array_elements_text"
    users = ":users" if dialect == "sqlite" else "CAST(:users AS json)"
    return sa.text(f"""
        INSERT INTO rolegate_in_group (workspace, user_id, group_name, source, expire_time)
        SELECT :workspace, value, :group_name, :source, :expire_time FROM {each}({users})
    """).bindparams(sa.bindparam("expire_time", type_=schema.Moment))  # noqa: S608


def _key(fact: Fact) -> tuple[Any, ...]:
    return type(fact), *[*vars(fact).values()][: _KEY_SIZES[type(fact)]]


def _touched(facts: Iterable[Fact]) -> Selection:
    touched = Selection()
    for fact in facts:
        if isinstance(fact, ManagedGroup):
            touched.add(fact.workspace, GROUP_PREFIX + fact.group)
        elif not isinstance(fact, Profile):
            touched.add(fact.workspace, fact.user)
    return touched


def _is_running(fact: InGroup) -> bool:
    return fact.until is not None and fact.until > now()
