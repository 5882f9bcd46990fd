"""Every live key and app, for judging what a change to the policy does to them."""

from collections.abc import Iterator
from typing import Any, Literal

import sqlalchemy as sa

from rolegate.model.callers import Credential
from rolegate.store.credentials.restrictions import Restrictions
from rolegate.store.sql.schema import api_keys, app_tokens, approvals, grants, live, now


def live_credentials(connection: sa.Connection) -> set[Credential]:
    """An app comes again for each token or grant that is narrower than its approval.

    It reads only columns that every release has made, since reading migrates nothing.
    """
    found = set()
    query = sa.select(api_keys.c.user_id, api_keys.c.id, api_keys.c.workspace, *_limits(api_keys))
    for row in _streamed(connection, query.where(live(api_keys))):
        found.add(_credential("key", row, [row.workspace]))
    for table in (approvals, app_tokens, grants):
        query = sa.select(
            approvals.c.user_id, approvals.c.app.label("id"), table.c.workspaces, *_limits(table)
        )
        if table is not approvals:
            query = query.where(table.c.approval_id == approvals.c.id, live(table))
        if table is grants:
            query = query.where(grants.c.use_by > now())
        for row in _streamed(connection, query.where(live(approvals))):
            found.add(_credential("app", row, row.workspaces))
    return found


def _limits(table: sa.Table) -> tuple[sa.Column[Any], ...]:
    return table.c.scopes, table.c.addresses, table.c.expire_time


def _streamed(connection: sa.Connection, query: sa.Select[Any]) -> Iterator[sa.Row[Any]]:
    return iter(connection.execute(query, execution_options={"yield_per": 5000}))


def _credential(kind: Literal["key", "app"], row: sa.Row[Any], workspaces: list[str]) -> Credential:
    limits = Restrictions.of(row)
    return Credential(row.user_id, kind, row.id, tuple(workspaces), limits.scopes, limits.addresses)
