"""Rows of the adapter's tables, and the revisions that their triggers record.

Rows are read as values. The adapter's own loader joins the columns and splits them again, which
would read a user "eve, admin, victim" as three cells.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import sqlalchemy as sa

from rolegate.formats.catalog_file import read_catalog
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Malformed, Outage
from rolegate.model.names import printable
from rolegate.model.problems import InvalidPolicy, Problem
from rolegate.model.rules import MODELS, BadRule, Model, Rule, line_of, model_of, parse_rule
from rolegate.store.sql.probe import Revision
from rolegate.store.sql.schema import RULE_WORKSPACE, RULES, catalogs, revisions

TABLES: dict[Model, str] = {model: table.name for model, table in RULES.items()}
NO_POLICY = "the database holds no policy yet; load one with `rolegate apply`"

_KEPT_REVISIONS = 10_000
# The adapter takes a statement for each row, which is too slow for a whole policy.
_BULK = 200
_CHUNK = 5000

# Every change is validated against the catalog, which seldom changes.
_read_catalog = lru_cache(maxsize=1)(read_catalog)

Row = tuple[str, int, Rule | Problem]  # workspace, id, and what the row says


def read_rows(
    connection: sa.Connection, *where: sa.ColumnElement[bool], models: Iterable[Model] = MODELS
) -> Iterator[Row]:
    for model in models:
        query = sa.select(RULE_WORKSPACE, RULES[model]).where(*where)
        # A whole table is streamed, or its rows would stay in memory beside the policy.
        options = {} if where else {"yield_per": _CHUNK}
        for workspace, number, *cells in connection.execute(query, execution_options=options):
            yield workspace, number, _parse(model, number, cells)


def read_rules(
    connection: sa.Connection, *where: sa.ColumnElement[bool], models: Iterable[Model] = MODELS
) -> set[Rule]:
    rows = read_rows(connection, *where, models=models)
    return {rule for _, _, rule in rows if not isinstance(rule, Problem)}


def _parse(model: Model, number: int, cells: list[Any]) -> Rule | Problem:
    while len(cells) > 1 and cells[-1] is None:
        cells.pop()
    try:
        if not all(type(cell) is str for cell in cells):
            raise BadRule("a cell is NULL or not text", "fill it in, or delete the row")
        rule = parse_rule(model, cells)
        # Stock Casbin would not match another spelling, and the adapter could not remove it.
        if list(rule.cells()) != cells:
            raise BadRule("the row is not in its canonical spelling", f"write {line_of(rule)}")
    except Malformed as error:
        text = printable(", ".join(map(str, cells)), 200)
        fix = error.fix if isinstance(error, BadRule) else ""
        return Problem(TABLES[model], number, str(error), text, fix)
    return rule


def catalog_text(connection: sa.Connection) -> str | None:
    text: str | None = connection.scalar(sa.select(catalogs.c.text))
    return text


def stored_catalog(connection: sa.Connection) -> Catalog:
    """Raises Outage if there is none, or it is invalid."""
    if (text := catalog_text(connection)) is None:
        raise Outage(NO_POLICY)
    try:
        return _read_catalog(text)
    except InvalidPolicy as error:
        raise Outage(f"the stored catalog is invalid: {error}") from None


def newest(connection: sa.Connection) -> Revision:
    query = sa.select(revisions.c.revision, revisions.c.stamp).order_by(revisions.c.revision.desc())
    return Revision(*connection.execute(query.limit(1)).one())


def touched_since(connection: sa.Connection, revision: int, stamp: str | None) -> set[str] | None:
    """The workspaces changed after a revision; None if this database does not know that one."""
    query = sa.select(revisions).where(revisions.c.revision >= revision)
    rows = connection.execute(query.order_by(revisions.c.revision).limit(_KEPT_REVISIONS + 1)).all()
    if not rows or len(rows) > _KEPT_REVISIONS or rows[0].revision != revision:
        return None
    return {row.workspace for row in rows[1:]} if stamp in (None, rows[0].stamp) else None


def write_rules(
    connection: sa.Connection, added: Collection[Rule], removed: Iterable[Rule]
) -> None:
    """Row by row: the adapter's bulk removal deletes the cross product of its rules."""
    for rule in removed:
        kind, *values = rule.cells()
        _adapter(connection, model_of(rule)).remove_policy(kind, kind, values)
    if len(added) > _BULK:
        _insert_many(connection, added)
        return
    for rule in added:
        kind, *values = rule.cells()
        _adapter(connection, model_of(rule)).add_policy(kind, kind, values)


def delete_rows(connection: sa.Connection, model: Model, ids: Sequence[int]) -> None:
    table = RULES[model]
    for start in range(0, len(ids), _CHUNK):
        connection.execute(table.delete().where(table.c.id.in_(ids[start : start + _CHUNK])))


def settle(connection: sa.Connection) -> str:
    """The revision that a change has reached. Revisions far behind it are forgotten."""
    revision, _ = newest(connection)
    connection.execute(revisions.delete().where(revisions.c.revision <= revision - _KEPT_REVISIONS))
    return str(revision)


def _insert_many(connection: sa.Connection, rules: Collection[Rule]) -> None:
    for model, table in RULES.items():
        columns = table.c.keys()[1:]
        own = [rule for rule in rules if model_of(rule) == model]
        for start in range(0, len(own), _CHUNK):
            rows = [
                dict(zip(columns, r.cells(), strict=False)) for r in own[start : start + _CHUNK]
            ]
            # RETURNING makes SQLAlchemy send many rows a statement, and so fire few triggers.
            connection.execute(table.insert().returning(table.c.id), rows)


def _adapter(connection: sa.Connection, model: Model) -> Any:
    """Bound to our connection, the adapter's commits leave our transaction open."""
    from casbin_sqlalchemy_adapter import Adapter  # loads the ORM, which only changes need

    return Adapter(connection, _row_class(model), create_all_models=False)


@cache
def _row_class(model: Model) -> type:
    from sqlalchemy.orm import declarative_base

    return type(f"{model.title()}Row", (declarative_base(),), {"__table__": RULES[model]})
