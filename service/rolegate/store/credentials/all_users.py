"""Every live key and app, for judging what a change to the policy does to them."""

from collections.abc import Iterator
from typing import Any, Literal

import sqlalchemy as sa

from rolegate.model.callers import Credential
from rolegate.model.restrictions import Restrictions
from rolegate.store.sql.schema import api_keys, app_tokens, approvals, grants, live, now


def live_credentials(connection: sa.Connection) -> set[Credential]:
    """Returns every live key and app, each without the workspaces in which it is on hold.

    An app is included once for its approval, and again for each narrower token or OAuth grant.
    """
    found = set()
    keys = sa.select(*api_keys.c["user_id", "id", "workspace", "holds"], *_limits(api_keys))
    for row in _streamed(connection, keys.where(live(api_keys))):
        found.add(_credential("key", row, [row.workspace]))
    app = approvals.c.user_id, approvals.c.app.label("id"), approvals.c.holds
    for table in (approvals, app_tokens, grants):
        query = sa.select(*app, table.c.workspaces, *_limits(table)).where(live(approvals))
        if table is not approvals:
            query = query.where(table.c.approval_id == approvals.c.id, live(table))
        if table is grants:
            query = query.where(grants.c.use_by > now())
        for row in _streamed(connection, query):
            found.add(_credential("app", row, row.workspaces))
    return found


def _limits(table: sa.Table) -> tuple[sa.Column[Any], ...]:
    return table.c.scopes, table.c.addresses, table.c.expire_time


def _streamed(connection: sa.Connection, query: sa.Select[Any]) -> Iterator[sa.Row[Any]]:
    return iter(connection.execute(query, execution_options={"yield_per": 5000}))


def _credential(kind: Literal["key", "app"], row: sa.Row[Any], workspaces: list[str]) -> Credential:
    limits = Restrictions.of(row)
    reach = tuple(name for name in workspaces if name not in (row.holds or ()))
    return Credential(row.user_id, kind, row.id, reach, limits.scopes, limits.addresses)
