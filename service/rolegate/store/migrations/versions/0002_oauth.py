"""OAuth clients, authorizations that await an answer, and grants."""

from functools import partial
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_MOMENT = sa.DateTime(timezone=True)
_required: "partial[sa.Column[Any]]" = partial(sa.Column, nullable=False)


def upgrade() -> None:
    op.create_table(
        "rolegate_oauth_client",
        _required("id", sa.Text, primary_key=True),
        *(_required(name, sa.Text) for name in ("name", "auth_method", "secret_hash", "standing")),
        _required("redirect_uris", sa.JSON),
        _required("refreshes", sa.Boolean),
        _required("time", _MOMENT),
        sa.Index("rolegate_oauth_client_age", "standing", "time"),
    )
    op.create_table(
        "rolegate_oauth_authorization",
        _required("id_hash", sa.Text, primary_key=True),
        _required("client_id", sa.Text, index=True),
        _required("client_approved", sa.Boolean),
        *_code_binding(),
        sa.Column("state", sa.Text),
        sa.Column("scopes", sa.JSON),
        _required("expire_time", _MOMENT),
        sa.ForeignKeyConstraint(["client_id"], ["rolegate_oauth_client.id"], ondelete="CASCADE"),
        sa.Index("rolegate_oauth_authorization_age", "client_approved", "expire_time"),
    )
    op.create_table(
        "rolegate_oauth_grant",
        _required("id", sa.Text, primary_key=True),
        _required("approval_id", sa.Text, index=True),
        _required("code_hash", sa.Text, unique=True),
        *_code_binding(),
        _required("code_spent", sa.Boolean),
        sa.Column("chain_hash", sa.Text, unique=True),
        sa.Column("refresh_hash", sa.Text),
        _required("use_time", _MOMENT),
        _required("use_by", _MOMENT, index=True),
        _required("workspaces", sa.JSON),
        sa.Column("scopes", sa.JSON),
        sa.Column("addresses", sa.JSON),
        sa.Column("expire_time", _MOMENT),
        sa.ForeignKeyConstraint(["approval_id"], ["rolegate_approval.id"], ondelete="CASCADE"),
    )
    op.add_column("rolegate_approval", _required("redirect_uri", sa.Text, server_default=""))
    op.create_index("rolegate_approval_app", "rolegate_approval", ["app"])
    # Alembic would add the constraint apart from its column, which SQLite cannot do.
    op.execute(
        "ALTER TABLE rolegate_app_token "
        "ADD COLUMN grant_id TEXT REFERENCES rolegate_oauth_grant (id) ON DELETE CASCADE"
    )
    op.create_index("rolegate_app_token_grant", "rolegate_app_token", ["grant_id"])


def _code_binding() -> tuple[sa.Column[Any], ...]:
    texts = (_required(name, sa.Text) for name in ("redirect_uri", "code_challenge", "resource"))
    return *texts, _required("redirect_uri_omitted", sa.Boolean)
