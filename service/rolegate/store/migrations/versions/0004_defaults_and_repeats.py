"""Default workspaces that stay put, and refreshes and consents that can be repeated.

Every column may be NULL, since a replica of the release before goes on writing rows without them.
"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    # From here on, running replicas wait. The tables are locked in the order that checks read them.
    for table in ("rolegate_app_token", "rolegate_oauth_grant", "rolegate_approval"):
        op.add_column(table, sa.Column("default_workspace", sa.Text))
    op.add_column("rolegate_oauth_grant", sa.Column("refresh_salt", sa.Text))
    op.add_column("rolegate_oauth_authorization", sa.Column("answer", sa.Text))
    # Alembic would add the constraint apart from its column, which SQLite cannot do.
    op.execute(
        "ALTER TABLE rolegate_oauth_authorization "
        "ADD COLUMN grant_id TEXT REFERENCES rolegate_oauth_grant (id) ON DELETE CASCADE"
    )
    op.create_index(
        "rolegate_oauth_authorization_grant", "rolegate_oauth_authorization", ["grant_id"]
    )
