"""What the history needs to be complete, and to know where it is not."""

from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_GAP = "INSERT INTO rolegate_history_gap (workspace, cause, time)"
_OR_LATER = (
    "ON CONFLICT (workspace, cause) DO UPDATE SET time = excluded.time "
    "WHERE excluded.time > rolegate_history_gap.time"
)


def upgrade() -> None:
    gaps = op.create_table(
        "rolegate_history_gap",
        sa.Column("workspace", sa.Text, primary_key=True),
        sa.Column("cause", sa.Text, primary_key=True),
        sa.Column("time", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "rolegate_history_mark",
        sa.Column("revision", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("layout", sa.Text),
    )
    op.bulk_insert(gaps, [{"workspace": "*", "cause": "before_history", "time": datetime.now(UTC)}])
    op.execute(
        "INSERT INTO rolegate_history_mark (revision) "
        "SELECT coalesce(max(revision), 0) FROM rolegate_revision"
    )
    # From here on, running replicas wait.
    op.add_column("rolegate_history", sa.Column("catalog_before", sa.Text))
    sqlite = op.get_bind().dialect.name == "sqlite"
    for statement in _sqlite_triggers() if sqlite else _postgresql_triggers():
        op.execute(statement)


def _sqlite_triggers() -> list[str]:
    return [
        f"CREATE TRIGGER rolegate_history_after_{event.lower()} AFTER {event} ON rolegate_history "
        f"BEGIN {_GAP} VALUES (OLD.workspace, 'pruned', OLD.time) {_OR_LATER}; END"
        for event in ("UPDATE", "DELETE")
    ]


def _postgresql_triggers() -> list[str]:
    statements = [
        f"""CREATE FUNCTION rolegate_pruned() RETURNS trigger LANGUAGE plpgsql
        SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$ BEGIN
            IF current_setting('session_replication_role') = 'replica' THEN
                IF EXISTS (SELECT FROM pg_stat_subscription WHERE pid = pg_backend_pid()) THEN
                    RETURN NULL;
                END IF;
            END IF;
            PERFORM set_config('search_path', format('%I, pg_temp', TG_TABLE_SCHEMA), true);
            IF TG_OP = 'TRUNCATE' THEN
                {_GAP} VALUES ('*', 'pruned', clock_timestamp()) {_OR_LATER};
            ELSE
                {_GAP} SELECT workspace, 'pruned', max(time) FROM gone GROUP BY workspace
                {_OR_LATER};
            END IF;
            RETURN NULL;
        END $$""",  # noqa: S608
        "REVOKE ALL ON FUNCTION rolegate_pruned() FROM PUBLIC",
    ]
    old = "REFERENCING OLD TABLE AS gone"
    for name, event, rows in (
        ("updated", "UPDATE", old),
        ("deleted", "DELETE", old),
        ("truncated", "TRUNCATE", ""),
    ):
        statements += [
            f"CREATE TRIGGER rolegate_{name} AFTER {event} ON rolegate_history {rows} "
            "FOR EACH STATEMENT EXECUTE FUNCTION rolegate_pruned()",
            f"ALTER TABLE rolegate_history ENABLE ALWAYS TRIGGER rolegate_{name}",
        ]
    return statements
