"""The vault, whose owners the undo log watches as it does those of keys and apps."""

import re

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

_MOMENT = sa.DateTime(timezone=True)
_HAS_APP = re.compile(r"EXISTS \(SELECT 1 FROM rolegate_approval( WHERE user_id = \w+\.v0)?\)")
_OR_HAS_ITEM = r"\g<0> OR EXISTS (SELECT 1 FROM rolegate_vault_item\1)"


def upgrade() -> None:
    connection = op.get_bind()
    # On SQLite a new table changes the layout. The mark accepts that, but no earlier change.
    if sqlite := connection.dialect.name == "sqlite":
        accept = sa.text("UPDATE rolegate_history_mark SET layout = NULL WHERE layout = :layout")
        layout = connection.exec_driver_sql("PRAGMA schema_version").scalar()
        connection.execute(accept, {"layout": str(layout)})
    key = "user_id", "workspace", "vault", "name"
    op.create_table(
        "rolegate_vault_item",
        *(sa.Column(name, sa.Text, nullable=False) for name in (*key, "key_id")),
        sa.Column("ciphertext", sa.LargeBinary, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("create_time", _MOMENT, nullable=False),
        sa.Column("due_time", _MOMENT),
        sa.Column("lease_holder", sa.Text),
        sa.Column("lease_end", _MOMENT),
        sa.PrimaryKeyConstraint(*key),
        sa.Index("rolegate_vault_item_workspace", "workspace"),
        sa.Index("rolegate_vault_item_due", "vault", "name", "due_time"),
    )
    query = "SELECT NULL, pg_get_functiondef(CAST('rolegate_undo' AS regproc))"
    if sqlite:
        query = "SELECT name, sql FROM sqlite_master WHERE type = 'trigger' ORDER BY rowid"
    for trigger, definition in connection.exec_driver_sql(query).all():
        if "INSERT INTO rolegate_undo" in definition:
            if trigger:
                op.execute(f"DROP TRIGGER {trigger}")
            connection.execute(sa.text(_HAS_APP.sub(_OR_HAS_ITEM, definition).replace(":", r"\:")))
