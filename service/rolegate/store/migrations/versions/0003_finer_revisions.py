"""Revisions that name the user, and triggers that nothing bypasses unseen."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_RULE_TABLES = ("casbin_rule", "casbin_address_rule")
_SERIALS = {
    **dict.fromkeys(_RULE_TABLES, "id"),
    "rolegate_revision": "revision",
    "rolegate_history": "id",
}
_WORKSPACE = "coalesce(CASE WHEN {0}ptype = 'g' THEN {0}v2 ELSE {0}v1 END, '')"
_USER = "CASE WHEN substr({0}v0, 1, 5) = 'role:' THEN '' ELSE coalesce({0}v0, '') END"
_TOUCH = "INSERT INTO rolegate_revision (workspace, user_id)"


def upgrade() -> None:
    sqlite = op.get_bind().dialect.name == "sqlite"
    for table in _RULE_TABLES:
        columns = f"({_WORKSPACE.format('')}), ({_USER.format('')})"
        op.execute(f"CREATE INDEX {table}_user ON {table} ({columns})")
    # From here on, running replicas wait. They read this table first, so it is locked first.
    op.add_column("rolegate_revision", sa.Column("user_id", sa.Text))
    for table in _RULE_TABLES:
        op.execute(f"DROP INDEX IF EXISTS {table}_workspace")
    for statement in _sqlite_triggers() if sqlite else _postgresql_triggers() + _postgresql_state():
        op.execute(statement)


def _sqlite_triggers() -> list[str]:
    old, new, own = (f"{_WORKSPACE}, {_USER}".format(row) for row in ("OLD.", "NEW.", ""))
    bodies = {
        ("rolegate_catalog", f"AFTER {event}"): "VALUES ('*', '')"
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
    statements = []
    for (table, when), rows in bodies.items():
        name = f"{table}_{when.lower().replace(' ', '_')}"
        statements += [
            f"DROP TRIGGER IF EXISTS {name}",
            f"CREATE TRIGGER {name} {when} ON {table} BEGIN {_TOUCH} {rows}; END",
        ]
    return statements


def _postgresql_triggers() -> list[str]:
    bodies = {
        # The lock on the rules. The one on credentials keeps the number that both had before.
        "rolegate_lock": "PERFORM pg_advisory_xact_lock(8245928625453036646)",
        "rolegate_touch": f"""
            {_TOUCH}
            SELECT DISTINCT workspace,
                CASE WHEN count(*) OVER (PARTITION BY workspace) <= 1000 THEN user_id END
            FROM (SELECT DISTINCT {_WORKSPACE.format("")} AS workspace,
                {_USER.format("")} AS user_id FROM touched) people""",  # noqa: S608
        "rolegate_touch_all": f"""
            {_TOUCH} VALUES ('*', CASE WHEN TG_TABLE_NAME = 'rolegate_catalog' THEN '' END)""",
        # A restore, or a move by logical replication, can leave a sequence behind its table.
        "rolegate_sequence": """
            EXECUTE format(
                'SELECT setval(%1$L, max(%2$I)) FROM %3$s HAVING max(%2$I) > '
                '(SELECT last_value - CAST(NOT is_called AS int) FROM %1$s)',
                pg_get_serial_sequence(quote_ident(TG_TABLE_NAME), TG_ARGV[0]),
                TG_ARGV[0], quote_ident(TG_TABLE_NAME))""",
    }
    statements = []
    for name, body in bodies.items():
        # They run as the tables' owner and in the tables' schema, whoever makes the change.
        # A subscriber is sent its publisher's revisions, which ones of its own would clash with.
        statements += [
            f"""CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql
            SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$ BEGIN
                IF current_setting('session_replication_role') = 'replica' THEN
                    IF EXISTS (SELECT FROM pg_stat_subscription WHERE pid = pg_backend_pid()) THEN
                        RETURN NULL;
                    END IF;
                END IF;
                PERFORM set_config('search_path', format('%I, pg_temp', TG_TABLE_SCHEMA), true);
                {body};
                RETURN NULL;
            END $$""",
            f"REVOKE ALL ON FUNCTION {name}() FROM PUBLIC",
        ]
    names = {table: ["sequence"] for table in _SERIALS} | {"rolegate_catalog": ["lock", "written"]}
    for table in _RULE_TABLES:
        names[table] += ["lock", "inserted", "updated_from", "updated_to", "deleted", "truncated"]
    statements += [
        f"CREATE TRIGGER rolegate_sequence BEFORE INSERT ON {table} "
        f"FOR EACH STATEMENT EXECUTE FUNCTION rolegate_sequence('{column}')"
        for table, column in _SERIALS.items()
    ]
    return statements + [
        f"ALTER TABLE {table} ENABLE ALWAYS TRIGGER rolegate_{name}"
        for table, some in names.items()
        for name in some
    ]


def _postgresql_state() -> list[str]:
    """Functions, so that each session plans their queries once with no prepared statement."""
    watched = ", ".join(f"to_regclass('{table}')" for table in (*_SERIALS, "rolegate_catalog"))
    files = ", ".join(
        f"pg_relation_filenode(to_regclass('{table}'))"
        for table in (*_RULE_TABLES, "rolegate_catalog")
    )
    return [
        """CREATE FUNCTION rolegate_lag() RETURNS text LANGUAGE plpgsql STABLE AS $$ BEGIN
            IF pg_is_in_recovery() THEN
                RETURN 'it is a standby, which can lag; name the primary';
            ELSIF NOT EXISTS (SELECT FROM pg_subscription_rel) THEN
                RETURN NULL;
            ELSIF EXISTS (
                SELECT FROM pg_subscription_rel
                JOIN pg_subscription s ON s.oid = srsubid JOIN pg_class c ON c.oid = srrelid
                WHERE subenabled AND relname ~ '^(casbin|rolegate)_' AND pg_table_is_visible(c.oid)
            ) THEN
                RETURN 'its tables are a logical replica, which can lag; '
                    'name the publisher, or end the subscription';
            END IF;
            RETURN NULL;
        END $$""",
        """CREATE FUNCTION rolegate_require_primary() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
        DECLARE cause text := rolegate_lag();
        BEGIN
            IF cause IS NOT NULL THEN
                RAISE USING MESSAGE = cause;
            END IF;
            RETURN true;
        END $$""",
        # `layout` changes whenever a trigger is altered, or a table is rewritten or replaced.
        f"""CREATE FUNCTION rolegate_state(
            OUT number bigint, OUT stamp text, OUT layout text, OUT lag text
        ) LANGUAGE plpgsql STABLE AS $$ BEGIN
            SELECT r.revision, r.stamp INTO number, stamp
            FROM rolegate_revision r ORDER BY r.revision DESC LIMIT 1;
            SELECT concat_ws(' ', sum(CAST(CAST(xmin AS text) AS bigint)), {files}) INTO layout
            FROM pg_trigger WHERE tgrelid = ANY (CAST((SELECT ARRAY[{watched}]) AS oid[]))
            AND NOT tgisinternal;
            lag := rolegate_lag();
        END $$""",  # noqa: S608
    ]
