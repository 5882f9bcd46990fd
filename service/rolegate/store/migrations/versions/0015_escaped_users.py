"""The undo log knows a user by their id, although rules store one such as "Smith, Jo" escaped."""

import re

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"

# Where a trigger looks for the user's keys, and where it names the user in the undo log.
_USER = re.compile(r"(user_id = |'group:'\) THEN '' ELSE coalesce\()(\w+\.v0)")


def upgrade() -> None:
    connection = op.get_bind()
    query = "SELECT NULL, pg_get_functiondef(CAST('rolegate_undo' AS regproc))"
    if connection.dialect.name == "sqlite":
        query = "SELECT name, sql FROM sqlite_master WHERE type = 'trigger' ORDER BY rowid"
        # New triggers change the layout. The mark accepts that, but no earlier change.
        accept = sa.text("UPDATE rolegate_history_mark SET layout = NULL WHERE layout = :layout")
        layout = connection.exec_driver_sql("PRAGMA schema_version").scalar()
        connection.execute(accept, {"layout": str(layout)})
    for trigger, definition in connection.exec_driver_sql(query).all():
        if "INSERT INTO rolegate_undo" in definition:
            if trigger:
                op.execute(f"DROP TRIGGER {trigger}")
            connection.execute(sa.text(_USER.sub(_unescaped, definition).replace(":", r"\:")))


def _unescaped(found: re.Match[str]) -> str:
    cell = text = found[2]
    for character in ',"#()[]':
        text = f"replace({text}, '*%{ord(character):X}', '{character}')"
    return f"{found[1]}CASE WHEN {cell} LIKE '%*%' THEN {text} ELSE {cell} END"
