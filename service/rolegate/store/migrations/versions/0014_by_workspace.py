"""Indexes by workspace, so that reading a small workspace never scans a large one."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"

_ADD = """INSERT OR IGNORE INTO rolegate_approval_workspace (workspace, user_id, app)
    SELECT DISTINCT value, {0}.user_id, {0}.app FROM {1} json_each({0}.workspaces)"""
_DELETE = """DELETE FROM rolegate_approval_workspace WHERE user_id = OLD.user_id AND app = OLD.app
    AND workspace IN (SELECT value FROM json_each(OLD.workspaces))"""


def upgrade() -> None:
    connection = op.get_bind()
    # On SQLite a new table changes the layout. The mark accepts that, but no earlier change.
    if sqlite := connection.dialect.name == "sqlite":
        accept = sa.text("UPDATE rolegate_history_mark SET layout = NULL WHERE layout = :layout")
        layout = connection.exec_driver_sql("PRAGMA schema_version").scalar()
        connection.execute(accept, {"layout": str(layout)})
    op.create_index("rolegate_history_person", "rolegate_history", ["workspace", "user_id", "id"])
    op.create_index("rolegate_undo_workspace", "rolegate_undo", ["workspace", "user_id"])
    key = "workspace", "user_id", "app"
    op.create_table(
        "rolegate_approval_workspace",
        *(sa.Column(name, sa.Text, nullable=False) for name in key),
        sa.PrimaryKeyConstraint(*key),
        sqlite_with_rowid=False,
    )
    if sqlite:
        op.execute(_ADD.format("a", "rolegate_approval a,"))
        add = _ADD.format("NEW", "")
        for name, event, body in (
            ("insert", "INSERT", add),
            ("update", "UPDATE OF user_id, app, workspaces", f"{_DELETE}; {add}"),
            ("delete", "DELETE", _DELETE),
        ):
            op.execute(
                f"CREATE TRIGGER rolegate_approval_after_{name} AFTER {event} ON rolegate_approval "
                f"BEGIN {body}; END"
            )
