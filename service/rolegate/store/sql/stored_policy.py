"""The database's policy as a whole, read like a folder."""

from rolegate.common.own_files import own_files
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.model.callers import Credential
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy, Problem
from rolegate.store import migrations
from rolegate.store.credentials.all_users import live_credentials
from rolegate.store.parsed_policy import ParsedPolicy
from rolegate.store.sql import exports, features, locks, revisions, rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.rule_tables import TABLES
from rolegate.store.sql.sqlite_files import paths_of

_InvalidRows = list[tuple[str, Problem]]  # the rows that spell no rule, each with its workspace


def read_stored(url: str) -> ParsedPolicy:
    """Changes nothing, and makes no database where there is none."""
    with Database(url) as database:
        if database.is_sqlite and not database.file.exists():
            raise Error(f"there is no database at {database.file}")
        stored, _ = read_with_invalid_rows(database)
    if CATALOG not in stored.texts:
        raise Error(rule_tables.NO_POLICY)
    return stored


def read_credentials(url: str) -> set[Credential]:
    with Database(url) as database, database.reading() as connection:
        return live_credentials(connection)


def read_with_invalid_rows(database: Database) -> tuple[ParsedPolicy, _InvalidRows]:
    stored = ParsedPolicy(sources=TABLES)
    invalid_rows: _InvalidRows = []
    with database.reading() as connection:
        if not migrations.has_tables(connection):
            return stored, []
        features.check(connection)
    with database.reading() as connection:
        locks.pin_rule_tables(connection)
        revision = revisions.newest(connection)
        stored.revision, stored.stamp = str(revision), exports.stamp_of(connection, revision) or ""
        stored.identity = exports.identity_of(connection)
        text = rule_tables.catalog_text(connection)
        for workspace, _, number, rule in rule_tables.read_rows(connection):
            if isinstance(rule, Problem):
                invalid_rows.append((workspace, rule))
            else:
                stored.rules[rule] = number
    stored.problems += (row for _, row in invalid_rows)
    try:
        if text is not None:
            stored.texts[CATALOG] = text
            stored.catalog = read_catalog(text)
    except InvalidPolicy as error:
        stored.problems += error.problems
    stored.compile(own_files(*paths_of(database.name)))
    return stored, invalid_rows
