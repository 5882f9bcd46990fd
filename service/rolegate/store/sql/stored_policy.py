"""The database's policy as a whole: read like a folder, or replaced by one."""

from dataclasses import dataclass

import sqlalchemy as sa

from rolegate.decision.compiler import recompile
from rolegate.decision.policy import Policy
from rolegate.formats import switches
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.model.catalog import EntryName
from rolegate.model.errors import Conflict, Error
from rolegate.model.problems import InvalidPolicy, Problem, errors_in
from rolegate.model.rules import Rule
from rolegate.model.selection import Selection
from rolegate.store import migrations
from rolegate.store.parsed_policy import ParsedPolicy
from rolegate.store.sql import history, locks, revisions, rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_tables import TABLES
from rolegate.store.sql.schema import RULES, catalogs
from rolegate.store.sql.triggers import mend_triggers


def read_stored(url: str) -> ParsedPolicy:
    """Changes nothing, and makes no database where there is none."""
    with Database(url) as database:
        if database.is_sqlite and not database.file.exists():
            raise Error(f"there is no database at {database.file}")
        stored, _ = _read(database)
    if CATALOG not in stored.texts:
        raise Error(rule_tables.NO_POLICY)
    return stored


@dataclass(frozen=True, slots=True)
class Plan:
    """What applying a folder would do."""

    url: str
    stored: ParsedPolicy
    after: Policy
    catalog: str  # the folder's, but for what is `kept_disabled`
    kept_disabled: dict[EntryName, str]
    added: list[Rule]
    removed: list[Rule]
    junk: list[Problem]  # the rows that spell no rule, which go too

    @property
    def before(self) -> ParsedPolicy | None:
        return self.stored if CATALOG in self.stored.texts else None

    @property
    def catalog_changed(self) -> bool:
        return self.stored.texts.get(CATALOG) != self.catalog

    @property
    def empty(self) -> bool:
        return not (self.added or self.removed or self.junk or self.catalog_changed)

    def commit(self, actor: str) -> str:
        """One transaction. Raises Conflict if the rules have changed since the plan."""
        with Database(self.url) as database:
            database.migrate()
            with database.writing(Lock.RULES) as connection:
                if not self._still_holds(connection):
                    raise Conflict("the database changed meanwhile, so nothing was applied")
                mend_triggers(connection)
                before = revisions.newest(connection)
                if not self.empty:
                    self._write(connection, Author("Apply", "cli", actor))
                return revisions.settle(connection, before)

    def _still_holds(self, connection: sa.Connection) -> bool:
        if self.stored.revision:
            return str(revisions.newest(connection)) == self.stored.revision
        tables = (catalogs, *RULES.values())  # there were none when the plan was made
        return not any(connection.execute(table.select().limit(1)).first() for table in tables)

    def _write(self, connection: sa.Connection, author: Author) -> None:
        rule_tables.delete_junk(connection, self.junk)
        rule_tables.delete_rules(
            connection, {rule: self.stored.rules[rule] for rule in self.removed}
        )
        rule_tables.add_rules(connection, self.added)
        if self.catalog_changed:
            connection.execute(catalogs.delete())
            connection.execute(catalogs.insert().values(id=1, text=self.catalog))
        locks.take(connection, Lock.CREDENTIALS)
        texts = self.stored.texts.get(CATALOG), self.catalog
        history.record_apply(connection, author, self.added, self.removed, self.junk, texts)


def plan_apply(url: str, folder: ParsedPolicy) -> Plan:
    """Changes nothing. Raises InvalidPolicy if the folder has errors."""
    if errors_in(folder.problems):
        raise InvalidPolicy(folder.problems)
    with Database(url) as database:
        absent = database.is_sqlite and not database.file.exists()
        stored, junk = (ParsedPolicy(), []) if absent else _read(database)
    wanted = dict.fromkeys(folder.valid_rules())
    added = [rule for rule in wanted if rule not in stored.rules]
    removed = [rule for rule in stored.rules if rule not in wanted]
    # Or a routine apply would switch a tool back on in the middle of an incident.
    kept = switches.noted(stored.texts.get(CATALOG, ""))
    catalog = switches.without_notes(folder.texts[CATALOG])
    for name, reason in kept.items():
        catalog = switches.switched(catalog, name, reason)
    after = folder.policy()
    if kept:
        after = recompile(after, Selection(), (), after.revision, read_catalog(catalog))
    return Plan(url, stored, after, catalog, kept, added, removed, junk)


def _read(database: Database) -> tuple[ParsedPolicy, list[Problem]]:
    stored, junk = ParsedPolicy(sources=TABLES), []
    with database.reading() as connection:
        if migrations.version(connection) is None:
            return stored, []
        # Reading migrates nothing, and an older schema has no table of objects.
        models = [model for model in TABLES if sa.inspect(connection).has_table(TABLES[model])]
    with database.reading() as connection:
        locks.pin_rule_tables(connection, models)
        stored.revision = str(revisions.newest(connection))
        text = rule_tables.catalog_text(connection)
        for _, _, number, rule in rule_tables.read_rows(connection, models=models):
            if isinstance(rule, Problem):
                junk.append(rule)
            else:
                stored.rules[rule] = number
    stored.problems += junk
    try:
        if text is not None:
            stored.texts[CATALOG] = text
            stored.catalog = read_catalog(text)
    except InvalidPolicy as error:
        stored.problems += error.problems
    stored.compile()
    return stored, junk
