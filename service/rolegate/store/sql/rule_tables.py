"""Reads and writes the rows of the Casbin adapter's tables, and reads the stored catalog.

Rows are read cell by cell. The adapter's own loader joins the columns and splits them again, which
would read a user "eve, admin, victim" as three cells. So that others can still use that loader,
such a name is stored `escaped`.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import cache, lru_cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple

import sqlalchemy as sa

from rolegate.common.text import printable
from rolegate.decision.compiler import compile_policy
from rolegate.decision.linking import link
from rolegate.decision.partial import PartialPolicy
from rolegate.decision.policy import Policy
from rolegate.formats.catalog_file import read_catalog
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Malformed, Outage
from rolegate.model.names import ANY, GROUP_PREFIX, escaped, unescaped
from rolegate.model.problems import InvalidPolicy, Problem
from rolegate.model.rules import (
    MODELS,
    BadRule,
    GroupMembership,
    Model,
    Rule,
    model_of,
    parse_rule,
    stored_cells,
)
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.shipped import enforcers
from rolegate.store.sql import directory
from rolegate.store.sql.schema import RULE_USER, RULE_WORKSPACE, RULES, catalogs, chunks, in_bulk

TABLES: dict[Model, str] = {model: table.name for model, table in RULES.items()}
DEFINING: tuple[Model, ...] = ("roles", "objects")  # those that have lines about roles
NO_POLICY = "the database holds no policy yet; load one with `rolegate apply`"

# Above this many rules we insert in bulk, since the adapter takes a statement for each row.
_BULK = 20

_Where = sa.ColumnElement[bool]

# Every change is validated against the catalog, which seldom changes.
_read_catalog = lru_cache(maxsize=1)(read_catalog)


class UnreadableRow(NamedTuple):
    """A row whose cells do not form a rule."""

    workspace: str
    user: str
    problem: Problem


class Rows(NamedTuple):
    rules: dict[Rule, int]  # each with the id of its row
    unreadable: list[UnreadableRow]


def read_rows(connection: sa.Connection, *where: _Where, models: Iterable[Model] = MODELS) -> Rows:
    rows = Rows({}, [])
    for model in models:
        query = sa.select(RULE_WORKSPACE, RULE_USER, RULES[model]).where(*where)
        # A whole table is streamed, or its rows would stay in memory beside the policy.
        options = {} if where else {"yield_per": 5000}
        found = connection.execute(query, execution_options=options)
        for workspace, user, number, *cells in cancellable(found):
            if isinstance(rule := _parse(model, number, cells), Problem):
                rows.unreadable.append(UnreadableRow(workspace, unescaped(user), rule))
            else:
                rows.rules[rule] = number
    return rows


def read_rules(
    connection: sa.Connection, *where: _Where, models: Iterable[Model] = MODELS
) -> dict[Rule, int]:
    return read_rows(connection, *where, models=models).rules


def read_selected(
    connection: sa.Connection, selection: Selection, models: Collection[Model] = MODELS
) -> Rows:
    read = partial(read_rows, connection, models=models)
    whole = [_value(workspace) for workspace, users in selection.items() if users is None]
    parts = [read(RULE_WORKSPACE.in_(some)) for some in chunks(whole)]
    for workspace, users in selection.items():
        # A row that should have been escaped is read too, to be reported.
        spellings = {*(users or ()), *(escaped(one) for one in users or () if isinstance(one, str))}
        for some in chunks([*map(_value, spellings)]):
            parts.append(read(RULE_WORKSPACE == _value(workspace), RULE_USER.in_(some)))
    rules = {rule: number for part in parts for rule, number in part.rules.items()}
    return Rows(rules, [row for part in parts for row in part.unreadable])


def read_selected_rules(
    connection: sa.Connection, selection: Selection, models: Collection[Model] = MODELS
) -> dict[Rule, int]:
    """Does what `read_selected` does for rules, but reads the definitions of roles in one query."""
    roles = [name for name, users in selection.items() if users == {ROLE_LINES}]
    others = Selection({name: users for name, users in selection.items() if users != {ROLE_LINES}})
    rules = read_selected(connection, others, models).rules
    for some in chunks(roles):
        where = RULE_WORKSPACE.in_([*map(_value, some)]), RULE_USER == ROLE_LINES
        rules |= read_rules(connection, *where, models=[m for m in DEFINING if m in models])
    return rules


def read_with_groups(
    connection: sa.Connection, wanted: Selection, models: Collection[Model] = MODELS
) -> dict[Rule, int]:
    """Returns the selected rules, and those of the groups that the selected users are in."""
    rules = read_selected_rules(connection, wanted, models)
    groups = Selection()
    for rule in rules:
        group = GROUP_PREFIX + rule.group if isinstance(rule, GroupMembership) else None
        if group and not wanted.has(rule.workspace, group):
            groups.add(rule.workspace, group)
    return rules | read_selected_rules(connection, groups, models)


def rules_about(
    connection: sa.Connection, wanted: Selection, models: Collection[Model] = MODELS
) -> dict[Rule, int]:
    """Returns what `read_with_groups` does, and the roles for "*"."""
    return read_with_groups(connection, Selection(wanted | {ANY: {ROLE_LINES}}), models)


def compile_for(
    connection: sa.Connection,
    wanted: Selection,
    revision: str = "",
    models: Collection[Model] = MODELS,
) -> Policy:
    """Compiles only the rows that bear on `wanted`. The caller must wrap the result as partial."""
    rules = rules_about(connection, wanted, models)
    return compile_policy(stored_catalog(connection), rules, enforcers(), revision)


def read_policy(
    connection: sa.Connection, wanted: Selection, models: Collection[Model] = MODELS
) -> PartialPolicy:
    """Reads the rules and the part of the directory that bear on `wanted`."""
    known = directory.read(connection, wanted)
    policy = compile_for(connection, known.with_groups(wanted), models=models)
    return PartialPolicy(link(policy, known), wanted)


def read_roles(connection: sa.Connection, wanted: Selection) -> PartialPolicy:
    """Leaves out the grants, which can be many, and bear on no membership or permission."""
    return read_policy(connection, wanted, ["roles"])


def _value(cell: str | bytes) -> Any:
    """Returns a cell as a query's parameter. SQLite can also hold bytes, and invalid UTF-8."""
    if isinstance(cell, bytes):
        return sa.literal(cell)
    if cell.isprintable():
        return cell
    raw = cell.encode(errors="surrogateescape")
    return cell if raw.decode(errors="replace") == cell else sa.cast(sa.literal(raw), sa.Text)


def rule_in(model: Model, cells: Iterable[Any]) -> Rule | None:
    """Returns the rule that a row's cells form, or None."""
    rule = _parse(model, 0, list(cells))
    return None if isinstance(rule, Problem) else rule


def _parse(model: Model, number: int, cells: list[Any]) -> Rule | Problem:
    while len(cells) > 1 and cells[-1] is None:
        cells.pop()
    try:
        if not all(type(cell) is str for cell in cells):
            raise BadRule("a cell is NULL or not text", "fill it in, or delete the row")
        rule = parse_rule(model, [*map(unescaped, cells)])
        # Stock Casbin would not match another spelling, and the adapter could not remove it.
        if (canonical := stored_cells(rule)) != cells:
            fix = f"write {', '.join(canonical)}"
            raise BadRule("the row is not in its canonical spelling", fix)
    except Malformed as error:
        text = printable(", ".join(map(str, cells)), 200)
        fix = error.fix if isinstance(error, BadRule) else ""
        return Problem(TABLES[model], number, str(error), text, fix)
    return rule


def catalog_text(connection: sa.Connection) -> str | None:
    text: str | None = connection.scalar(sa.select(catalogs.c.text))
    return text


def stored_catalog(connection: sa.Connection) -> Catalog:
    """Returns the catalog. Raises Outage if there is none, or it is invalid."""
    if (text := catalog_text(connection)) is None:
        raise Outage(NO_POLICY)
    try:
        return _read_catalog(text)
    except InvalidPolicy as error:
        raise Outage(f"the stored catalog is invalid: {error}") from None


def add_rules(connection: sa.Connection, rules: Collection[Rule]) -> None:
    if len(rules) > _BULK:
        _insert_many(connection, rules)
        return
    for rule in rules:
        kind, *values = stored_cells(rule)
        _adapter(connection, model_of(rule)).add_policy(kind, kind, values)


def delete_rules(
    connection: sa.Connection, rules: Mapping[Rule, int], unreadable: Collection[Problem] = ()
) -> None:
    """Deletes by row id. The adapter would scan the table for each rule."""
    for model, table in RULES.items():
        ids = [row.line for row in unreadable if row.source == table.name]
        ids += (number for rule, number in rules.items() if model_of(rule) == model)
        for some in chunks(ids):
            connection.execute(table.delete().where(table.c.id.in_(some)))


def _insert_many(connection: sa.Connection, rules: Collection[Rule]) -> None:
    for model, table in RULES.items():
        columns = table.c.keys()[1:]
        for some in chunks([rule for rule in rules if model_of(rule) == model]):
            # Every row names every column, since SQLAlchemy goes by the first, and "g2" is wider.
            rows = [dict(zip_longest(columns, stored_cells(rule))) for rule in some]
            if connection.dialect.name == "sqlite":
                connection.execute(in_bulk(table.insert()), rows)
                continue
            # One parameter for them all, since psycopg is slow to bind thousands.
            given = sa.func.json_populate_recordset(
                sa.literal_column(f"NULL::{table.name}"), sa.literal(rows, sa.JSON)
            ).table_valued(*columns)
            connection.execute(table.insert().from_select(columns, sa.select(given)))


def _adapter(connection: sa.Connection, model: Model) -> Any:
    """Returns an adapter on our connection, so that its commits leave our transaction open."""
    from casbin_sqlalchemy_adapter import Adapter  # loads the ORM, which only changes need

    return Adapter(connection, _row_class(model), create_all_models=False)


@cache
def _row_class(model: Model) -> type:
    from sqlalchemy.orm import declarative_base

    return type(f"{model.title()}Row", (declarative_base(),), {"__table__": RULES[model]})
