"""Rewrites stored scopes after a permission was renamed. It needs the lock on credentials."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import sqlalchemy as sa

from rolegate.model.catalog import by_new_names
from rolegate.model.restrictions import Restrictions
from rolegate.store.sql import schema
from rolegate.store.sql.schema import app_tokens, approvals, chunks, grants

Renamed = Mapping[str, str]  # from each permission's old name to its new one


def rewrite_all(connection: sa.Connection, renamed: Renamed) -> None:
    for table in (schema.api_keys, approvals, app_tokens, grants, schema.authorizations):
        _rewrite(connection, table, renamed)


def rewrite_app(connection: sa.Connection, renamed: Renamed, user: str, app: str) -> None:
    """Rewrites the scopes of one approval, and of its grants and tokens.

    With rules in files, no apply rewrites them. Call this before intersecting their scopes, or an
    old name and its new name would have nothing in common.
    """
    own = approvals.c.user_id == user, approvals.c.app == app
    _rewrite(connection, approvals, renamed, *own)
    for table in (app_tokens, grants):
        approval = sa.select(approvals.c.id).where(*own)
        _rewrite(connection, table, renamed, table.c.approval_id.in_(approval))


def up_to_date(asked: Restrictions, renamed: Renamed) -> Restrictions:
    """Returns the restrictions with each scope under its present name."""
    if asked.scopes is None:
        return asked
    return replace(asked, scopes=by_new_names(asked.scopes, renamed))


def _rewrite(
    connection: sa.Connection, table: sa.Table, renamed: Renamed, *where: sa.ColumnElement[bool]
) -> None:
    if not renamed:
        return
    (key,), text = table.primary_key, sa.cast(table.c.scopes, sa.Text)
    # With many names, reading every row is quicker than a test for each.
    named = [text.contains(json.dumps(old), autoescape=True) for old in renamed]
    likely = sa.or_(*named) if len(named) <= 50 else table.c.scopes.is_not(None)
    rows: defaultdict[frozenset[str], list[str]] = defaultdict(list)
    for row, scopes in connection.execute(sa.select(key, table.c.scopes).where(likely, *where)):
        if not renamed.keys().isdisjoint(scopes):
            rows[by_new_names(scopes, renamed)].append(row)
    for scopes, keys in rows.items():
        for some in chunks(keys):
            connection.execute(table.update().where(key.in_(some)).values(scopes=sorted(scopes)))
