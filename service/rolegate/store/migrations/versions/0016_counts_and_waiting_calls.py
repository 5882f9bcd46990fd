"""The calls that count towards a limit, and those that wait for a second person."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"

_MOMENT = sa.DateTime(timezone=True)


def _required(kind: sa.types.TypeEngine, *names: str) -> list[sa.Column]:  # type: ignore[type-arg]
    return [sa.Column(name, kind, nullable=False) for name in names]


def upgrade() -> None:
    connection = op.get_bind()
    # On SQLite a new table changes the layout. The mark accepts that, but no earlier change.
    if connection.dialect.name == "sqlite":
        accept = sa.text("UPDATE rolegate_history_mark SET layout = NULL WHERE layout = :layout")
        layout = connection.exec_driver_sql("PRAGMA schema_version").scalar()
        connection.execute(accept, {"layout": str(layout)})
    op.create_table(
        "rolegate_counted_call",
        *_required(sa.Text(), "workspace", "user_id", "entry"),
        *_required(sa.BigInteger(), "serial", "time_us"),
        sa.PrimaryKeyConstraint("workspace", "user_id", "entry", "serial"),
        sa.Index("rolegate_counted_call_time", "time_us"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "rolegate_waiting_call",
        *_required(sa.Text(), "id", "workspace", "user_id", "key_id", "app", "credential_name"),
        *_required(sa.Text(), "tool", "digest", "state", "decider", "reason"),
        *_required(sa.JSON(), "decider_groups"),
        *_required(_MOMENT, "create_time", "expire_time"),
        sa.Column("revision", sa.BigInteger),
        *_required(sa.JSON(), "objects"),
        *_required(sa.Text(), "arguments"),
        sa.PrimaryKeyConstraint("id"),
        sa.Index("rolegate_waiting_call_person", "workspace", "user_id", "digest"),
        sa.Index("rolegate_waiting_call_order", "workspace", "state", "create_time", "id"),
        sa.Index("rolegate_waiting_call_end", "expire_time"),
    )
