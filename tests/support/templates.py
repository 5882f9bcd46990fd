"""Migrates a new database by copying a template, which is much quicker than running Alembic.

The product's own migrations make each template, once in each test process.
"""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
from sqlalchemy import make_url

from rolegate.store.sql.database import Database

# The URLs that `Postgres.new_database` gave out. Only these databases may be replaced by a copy.
created_in_postgresql = set()

_TEMPLATE = "migrated_template"
# rolegate tells two databases apart by the time at which their history began.
_NEW_IDENTITY = "UPDATE rolegate_history_gap SET time = '{}' WHERE cause = 'before_history'"
_NEVER_USED = "SELECT sessions + numbackends = 0 FROM pg_stat_database WHERE datname = %s"


def migrated(url):
    """Gives the database rolegate's tables, unless anyone has used it already. Returns `url`."""
    if url.startswith("sqlite"):
        _copy_sqlite(Path(make_url(url).database))
    elif url in created_in_postgresql:
        created_in_postgresql.remove(url)
        _copy_postgresql(url)
    return url


def _copy_sqlite(file):
    if file.exists():
        return
    file.touch(0o600)
    file.write_bytes(_sqlite_template())
    with closing(sqlite3.connect(file, isolation_level=None)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute(_NEW_IDENTITY.format(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S.%f}"))


@cache
def _sqlite_template():
    with TemporaryDirectory() as folder:
        with Database(f"sqlite:///{folder}/template.db") as database:
            database.migrate()
        return Path(folder, "template.db").read_bytes()


def _copy_postgresql(url):
    server, _, name = url.rpartition("/")
    with psycopg.connect(f"{server}/postgres", autocommit=True) as admin:
        if admin.execute(_NEVER_USED, [name]).fetchone() != (True,):
            return
        if not admin.execute("SELECT FROM pg_database WHERE datname = %s", [_TEMPLATE]).rowcount:
            admin.execute(f"CREATE DATABASE {_TEMPLATE}")
            with Database(f"{server}/{_TEMPLATE}") as database:
                database.migrate()
        admin.execute(f"DROP DATABASE {name}")
        admin.execute(f"CREATE DATABASE {name} TEMPLATE {_TEMPLATE}")
    with psycopg.connect(url) as connection:
        connection.execute(_NEW_IDENTITY.format(datetime.now(UTC)))
