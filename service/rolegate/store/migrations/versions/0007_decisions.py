"""The decisions that `--decision-log database` keeps, the gaps among them, and their retention."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def upgrade() -> None:
    op.create_table(
        "rolegate_decision",
        *_required(sa.BigInteger, "time_us", "serial", "workspace_revision"),
        *_required(sa.Text, "revision", "workspace", "user_id", "key_id", "app"),
        *_required(sa.Text, "name", "code", "call_id", "details"),
        sa.PrimaryKeyConstraint("time_us", "serial"),
        sqlite_with_rowid=False,
    )
    order = ["time_us", "serial"]
    for name, columns, only in (
        # With the code, a workspace's verdicts over time can be counted from the index alone.
        ("workspace", ["workspace", *order, "code"], ""),
        ("user", ["user_id", *order], ""),
        ("key", ["key_id", *order], "key_id <> ''"),
        ("app", ["app", *order], "app <> ''"),
        ("call", ["call_id", *order], "call_id <> ''"),
        ("refused", order, "code <> 'allowed'"),
    ):
        where = sa.text(only) if only else None
        op.create_index(
            f"rolegate_decision_{name}",
            "rolegate_decision",
            columns,
            sqlite_where=where,
            postgresql_where=where,
        )
    op.create_table(
        "rolegate_decision_gap",
        *_required(sa.BigInteger, "end_us", "serial", "start_us", "lost"),
        sa.PrimaryKeyConstraint("end_us", "serial"),
    )
    op.create_table(
        "rolegate_decision_retention",
        sa.Column("days", sa.Integer, primary_key=True, autoincrement=False),
        *_required(sa.BigInteger, "time_us"),
    )
