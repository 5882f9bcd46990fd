"""The table of object grants, and `g2` rows, whose workspace stands where a `g` row has it."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_OBJECTS = "casbin_object_rule"
_RULE_TABLES = ("casbin_rule", "casbin_address_rule", _OBJECTS)
_CELLS = ("ptype", "v0", "v1", "v2", "v3", "v4", "v5")
_WORKSPACE = "coalesce(CASE WHEN {0}ptype IN ('g', 'g2') THEN {0}v2 ELSE {0}v1 END, '')"
_USER = "CASE WHEN substr({0}v0, 1, 5) = 'role:' THEN '' ELSE coalesce({0}v0, '') END"
_TOUCH = "INSERT INTO rolegate_revision (workspace, user_id)"


def upgrade() -> None:
    sqlite = op.get_bind().dialect.name == "sqlite"
    cells = (sa.Column(cell, sa.String(255)) for cell in _CELLS)
    op.create_table(_OBJECTS, sa.Column("id", sa.Integer, primary_key=True), *cells)
    values = ", ".join(f"coalesce({cell}, '')" for cell in _CELLS)
    op.execute(f"CREATE UNIQUE INDEX {_OBJECTS}_once ON {_OBJECTS} ({values})")
    for table in _RULE_TABLES:
        columns = f"({_WORKSPACE.format('')}), ({_USER.format('')})"
        op.execute(f"CREATE INDEX {table}_subject ON {table} ({columns})")
    # From here on, running replicas wait.
    for table in _RULE_TABLES:
        op.execute(f"DROP INDEX IF EXISTS {table}_user")
    for statement in _sqlite_triggers() if sqlite else _postgresql_triggers() + _postgresql_state():
        op.execute(statement)


def _sqlite_triggers() -> list[str]:
    old, new, own = (f"{_WORKSPACE}, {_USER}".format(row) for row in ("OLD.", "NEW.", ""))
    statements = []
    for table in _RULE_TABLES:
        # OR REPLACE deletes the row with the same id, and fires no delete trigger for it.
        replaced = f"SELECT {own} FROM {table} WHERE id = NEW.id"  # noqa: S608
        for when, rows in (
            ("BEFORE INSERT", replaced),
            ("BEFORE UPDATE", replaced),
            ("AFTER INSERT", f"VALUES ({new})"),
            ("AFTER UPDATE", f"VALUES ({old}), ({new})"),
            ("AFTER DELETE", f"VALUES ({old})"),
        ):
            name = f"{table}_{when.lower().replace(' ', '_')}"
            statements += [
                f"DROP TRIGGER IF EXISTS {name}",
                f"CREATE TRIGGER {name} {when} ON {table} BEGIN {_TOUCH} {rows}; END",
            ]
    return statements


def _postgresql_triggers() -> list[str]:
    statements = [
        f"""CREATE OR REPLACE FUNCTION rolegate_touch() RETURNS trigger LANGUAGE plpgsql
        SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$ BEGIN
            IF current_setting('session_replication_role') = 'replica' THEN
                IF EXISTS (SELECT FROM pg_stat_subscription WHERE pid = pg_backend_pid()) THEN
                    RETURN NULL;
                END IF;
            END IF;
            PERFORM set_config('search_path', format('%I, pg_temp', TG_TABLE_SCHEMA), true);
            {_TOUCH}
            SELECT DISTINCT workspace,
                CASE WHEN count(*) OVER (PARTITION BY workspace) <= 1000 THEN user_id END
            FROM (SELECT DISTINCT {_WORKSPACE.format("")} AS workspace,
                {_USER.format("")} AS user_id FROM touched) people;
            RETURN NULL;
        END $$"""  # noqa: S608
    ]
    old, new = (f"REFERENCING {rows} TABLE AS touched" for rows in ("OLD", "NEW"))
    for name, when, rows, function in (
        ("lock", "BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE", "", "rolegate_lock()"),
        ("sequence", "BEFORE INSERT", "", "rolegate_sequence('id')"),
        ("inserted", "AFTER INSERT", new, "rolegate_touch()"),
        ("updated_from", "AFTER UPDATE", old, "rolegate_touch()"),
        ("updated_to", "AFTER UPDATE", new, "rolegate_touch()"),
        ("deleted", "AFTER DELETE", old, "rolegate_touch()"),
        ("truncated", "AFTER TRUNCATE", "", "rolegate_touch_all()"),
    ):
        statements += [
            f"CREATE TRIGGER rolegate_{name} {when} ON {_OBJECTS} {rows} "
            f"FOR EACH STATEMENT EXECUTE FUNCTION {function}",
            f"ALTER TABLE {_OBJECTS} ENABLE ALWAYS TRIGGER rolegate_{name}",
        ]
    return statements


def _postgresql_state() -> list[str]:
    """`layout` covers the new table too."""
    held = (*_RULE_TABLES, "rolegate_catalog")
    tables = (*held, "rolegate_revision", "rolegate_history")
    watched = ", ".join(f"to_regclass('{table}')" for table in tables)
    files = ", ".join(f"pg_relation_filenode(to_regclass('{table}'))" for table in held)
    return [
        f"""CREATE OR REPLACE FUNCTION rolegate_state(
            OUT number bigint, OUT stamp text, OUT layout text, OUT lag text
        ) LANGUAGE plpgsql STABLE AS $$ BEGIN
            SELECT r.revision, r.stamp INTO number, stamp
            FROM rolegate_revision r ORDER BY r.revision DESC LIMIT 1;
            SELECT concat_ws(' ', sum(CAST(CAST(xmin AS text) AS bigint)), {files}) INTO layout
            FROM pg_trigger WHERE tgrelid = ANY (CAST((SELECT ARRAY[{watched}]) AS oid[]))
            AND NOT tgisinternal;
            lag := rolegate_lag();
        END $$"""  # noqa: S608
    ]
