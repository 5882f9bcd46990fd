"""A small workspace's lists take SQLite as many steps whatever the size of its neighbour."""

import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic import command

from rolegate.embedded import Engine
from rolegate.store.sql.database import Database
from tests.support import tenants
from tests.support.rpc import call, pages
from tests.support.services import sql
from tests.support.templates import migrated

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2000)"
APPROVE = "INSERT INTO rolegate_approval (id, user_id, app, name, workspaces, approve_time)"
NEIGHBOUR = (
    f"""{APPROVE} {NUMBERS} SELECT i, 'u' || i, 'x', '', '["globex"]', '2020-01-01' FROM n""",
    f"""INSERT INTO rolegate_history
        (time, revision, caller, actor, action, workspace, user_id, added_events, removed_events)
        {NUMBERS} SELECT '2020-01-01', '1', '', '', 'Apply', 'globex', '', '[]', '[]' FROM n""",
)


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/rolegate.db"


def apps(engine, workspace):
    found = pages(engine, "ListCredentials", workspace=workspace, page_size=1)
    return [(one.user, one.app) for page in found for one in page.credentials]


def test_lists_stay_in_their_workspace(url, tmp_path):
    steps = []

    def count_steps(connection, _):
        connection.set_progress_handler(lambda: steps.append(1), 100)

    def cost(engine):
        steps.clear()
        call(engine, "ListCredentials", workspace="acme")
        call(engine, "ListHistory", workspace="acme", user="mina")
        return len(steps)

    sa.event.listen(sa.pool.Pool, "connect", count_steps)
    try:
        with Engine(tenants.write(tmp_path / "policies"), database=migrated(url)) as engine:
            alone = cost(engine)
            sql(url, *NEIGHBOUR)
            assert cost(engine) < alone + 40
    finally:
        sa.event.remove(sa.pool.Pool, "connect", count_steps)


def test_apps_are_found_after_the_upgrade_and_after_plain_sql(url, tmp_path, monkeypatch):
    upgrade = command.upgrade
    with monkeypatch.context() as patched, Database(url) as database:
        patched.setattr(command, "upgrade", lambda config, _: upgrade(config, "0013"))
        database.migrate()
    row = """ VALUES ('{0}', '{0}', 'x', '', '{1}', '2020-01-01')""".format
    with closing(sqlite3.connect(tmp_path / "rolegate.db")) as connection, connection:
        connection.execute(APPROVE + row("mina", '["acme", "globex"]'))
    with Engine(tenants.write(tmp_path / "policies"), database=url) as engine:
        sql(url, APPROVE + row("vera", '["globex"]'), APPROVE + row("adam", '["globex"]'))
        sql(url, """UPDATE rolegate_approval SET workspaces = '["acme"]' WHERE id = 'vera'""")
        assert apps(engine, "acme") == [("mina", "x"), ("vera", "x")]
        assert apps(engine, "globex") == [("adam", "x"), ("mina", "x")]
        sql(url, "DELETE FROM rolegate_approval")
        assert not sql(url, "SELECT 1 FROM rolegate_approval_workspace")
