"""Rules with their revision triggers, the catalog, credentials and history."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_CELLS = ("ptype", "v0", "v1", "v2", "v3", "v4", "v5")
_RULE_TABLES = ("casbin_rule", "casbin_address_rule")
_WORKSPACE = "coalesce(CASE WHEN {0}ptype = 'g' THEN {0}v2 ELSE {0}v1 END, '')"
_TOUCH = "INSERT INTO rolegate_revision (workspace)"
_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_MOMENT = sa.DateTime(timezone=True)


def upgrade() -> None:
    sqlite = op.get_bind().dialect.name == "sqlite"
    _rules(sqlite)
    _history()
    _credentials()
    for statement in _sqlite_triggers() if sqlite else _postgresql_triggers():
        op.execute(statement)
    op.execute(f"{_TOUCH} VALUES ('*')")


def _required(name: str, kind: Any = sa.Text, **settings: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **settings)


def _rules(sqlite: bool) -> None:
    for table in _RULE_TABLES:
        cells = (sa.Column(cell, sa.String(255)) for cell in _CELLS)
        op.create_table(table, sa.Column("id", sa.Integer, primary_key=True), *cells)
        # The adapter cannot remove a rule that stands twice, and NULLs are never equal.
        values = ", ".join(f"coalesce({cell}, '')" for cell in _CELLS)
        op.execute(f"CREATE UNIQUE INDEX {table}_once ON {table} ({values})")
        op.execute(f"CREATE INDEX {table}_workspace ON {table} (({_WORKSPACE.format('')}))")
    op.create_table(
        "rolegate_catalog",
        _required("id", sa.Integer, primary_key=True, autoincrement=False),
        _required("text"),
        sa.CheckConstraint("id = 1", name="rolegate_catalog_single"),
    )
    random = "(hex(randomblob(8)))" if sqlite else "gen_random_uuid()::text"
    op.create_table(
        "rolegate_revision",
        _required("revision", _SERIAL, primary_key=True),
        _required("stamp", server_default=sa.text(random)),
        _required("workspace"),
        sqlite_autoincrement=True,
    )


def _history() -> None:
    texts = ("revision", "caller", "actor", "action", "workspace", "user_id")
    op.create_table(
        "rolegate_history",
        _required("id", _SERIAL, primary_key=True),
        _required("time", _MOMENT),
        *(_required(name) for name in texts),
        _required("added", sa.JSON),
        _required("removed", sa.JSON),
        sa.Index("rolegate_history_workspace", "workspace", "id"),
        sa.Index("rolegate_history_user", "user_id", "id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "rolegate_request",
        _required("id", primary_key=True),
        _required("time", _MOMENT, index=True),
        _required("fingerprint"),
        _required("revision"),
        _required("changed", sa.Boolean),
    )


def _credentials() -> None:
    def reach() -> tuple[sa.Column[Any], ...]:
        lists = (sa.Column(name, sa.JSON) for name in ("scopes", "addresses"))
        return *lists, sa.Column("expire_time", _MOMENT)

    op.create_table(
        "rolegate_api_key",
        _required("id", primary_key=True),
        _required("token_hash", unique=True),
        _required("user_id", index=True),
        _required("workspace"),
        _required("name"),
        _required("create_time", _MOMENT),
        *reach(),
    )
    op.create_table(
        "rolegate_approval",
        _required("id", primary_key=True),
        *(_required(name) for name in ("user_id", "app", "name")),
        _required("workspaces", sa.JSON),
        _required("approve_time", _MOMENT),
        *reach(),
        sa.UniqueConstraint("user_id", "app", name="rolegate_approval_once"),
    )
    op.create_table(
        "rolegate_app_token",
        _required("token_hash", primary_key=True),
        _required("approval_id", index=True),
        _required("workspaces", sa.JSON),
        _required("resource"),
        _required("create_time", _MOMENT),
        *reach(),
        sa.ForeignKeyConstraint(["approval_id"], ["rolegate_approval.id"], ondelete="CASCADE"),
    )


def _sqlite_triggers() -> list[str]:
    old, new, own = (_WORKSPACE.format(row) for row in ("OLD.", "NEW.", ""))
    bodies = {
        ("rolegate_catalog", f"AFTER {event}"): "VALUES ('*')"
        for event in ("INSERT", "UPDATE", "DELETE")
    }
    for table in _RULE_TABLES:
        # OR REPLACE deletes the row with the same id, and fires no delete trigger for it.
        replaced = f"SELECT {own} FROM {table} WHERE id = NEW.id"  # noqa: S608
        bodies |= {
            (table, "BEFORE INSERT"): replaced,
            (table, "BEFORE UPDATE"): replaced,
            (table, "AFTER INSERT"): f"VALUES ({new})",
            (table, "AFTER UPDATE"): f"VALUES ({old}), ({new})",
            (table, "AFTER DELETE"): f"VALUES ({old})",
        }
    return [
        f"CREATE TRIGGER {table}_{when.lower().replace(' ', '_')} {when} ON {table} "
        f"BEGIN {_TOUCH} {rows}; END"
        for (table, when), rows in bodies.items()
    ]


def _postgresql_triggers() -> list[str]:
    functions = {
        # The lock that rolegate's own writers take. It puts revisions in commit order.
        "rolegate_lock": "PERFORM pg_advisory_xact_lock(8245928625453036645)",
        "rolegate_touch": f"{_TOUCH} SELECT DISTINCT {_WORKSPACE.format('')} FROM touched",  # noqa: S608
        "rolegate_touch_all": f"{_TOUCH} VALUES ('*')",
    }
    any_write = "INSERT OR UPDATE OR DELETE OR TRUNCATE"
    triggers = [
        ("rolegate_catalog", "lock", f"BEFORE {any_write}", "", "rolegate_lock"),
        ("rolegate_catalog", "written", f"AFTER {any_write}", "", "rolegate_touch_all"),
    ]
    for table in _RULE_TABLES:
        old, new = (f"REFERENCING {rows} TABLE AS touched" for rows in ("OLD", "NEW"))
        triggers += [
            (table, "lock", f"BEFORE {any_write}", "", "rolegate_lock"),
            (table, "inserted", "AFTER INSERT", new, "rolegate_touch"),
            (table, "updated_from", "AFTER UPDATE", old, "rolegate_touch"),
            (table, "updated_to", "AFTER UPDATE", new, "rolegate_touch"),
            (table, "deleted", "AFTER DELETE", old, "rolegate_touch"),
            (table, "truncated", "AFTER TRUNCATE", "", "rolegate_touch_all"),
        ]
    return [
        f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT "
        f"AS $$ BEGIN {body}; RETURN NULL; END $$"
        for name, body in functions.items()
    ] + [
        f"CREATE TRIGGER rolegate_{name} {when} ON {table} {rows} "
        f"FOR EACH STATEMENT EXECUTE FUNCTION {function}()"
        for table, name, when, rows, function in triggers
    ]
