"""Makes sure of the triggers that record revisions. Without them no change would be noticed."""

import sqlalchemy as sa

from rolegate.model.errors import Outage

_TABLES = "('casbin_rule', 'casbin_address_rule', 'rolegate_catalog')"
# For each kind of database: how many the migrations make, and how many are at work.
_COUNTS = {
    "sqlite": (
        13,
        f"SELECT count(*) FROM sqlite_master WHERE type = 'trigger' AND tbl_name IN {_TABLES}"  # noqa: S608
        " AND instr(sql, 'rolegate_revision')",
    ),
    "postgresql": (
        14,
        "SELECT count(*) FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid"  # noqa: S608
        f" WHERE relname IN {_TABLES} AND pg_table_is_visible(tgrelid)"
        " AND starts_with(tgname, 'rolegate_') AND tgenabled IN ('O', 'A')",
    ),
}


class MissingTriggers(Outage):
    pass


def require_triggers(connection: sa.Connection) -> None:
    made, query = _COUNTS[connection.dialect.name]
    if connection.exec_driver_sql(query).scalar_one() < made:
        raise MissingTriggers(
            "the database cannot be used: triggers on its rule tables are missing or disabled, so "
            "changes would go unnoticed; enable them, or restore the whole database"
        )
