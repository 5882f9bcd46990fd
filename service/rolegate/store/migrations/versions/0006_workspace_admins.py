"""On whose behalf a change was made, where a workspace starts, and when a credential was used."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_MOMENT = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "rolegate_workspace_start",
        sa.Column("workspace", sa.Text, primary_key=True),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("history_id", sa.BigInteger, nullable=False),
        sa.Column("time", _MOMENT, nullable=False),
    )
    op.create_index("rolegate_api_key_workspace", "rolegate_api_key", ["workspace", "user_id"])
    if op.get_bind().dialect.name == "postgresql":
        op.execute(
            "CREATE INDEX rolegate_approval_workspaces ON rolegate_approval "
            "USING gin (CAST(workspaces AS jsonb))"
        )
    # From here on, running replicas wait. The defaults are for the rows that they write.
    for column in (
        sa.Column("on_behalf", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("actor_key_id", sa.Text, nullable=False, server_default=""),
        sa.Column("actor_app", sa.Text, nullable=False, server_default=""),
    ):
        op.add_column("rolegate_history", column)
    op.add_column("rolegate_api_key", sa.Column("use_time", _MOMENT))
    op.add_column("rolegate_approval", sa.Column("use_times", sa.JSON))
