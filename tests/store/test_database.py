import subprocess

import casbin
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from casbin_sqlalchemy_adapter import Adapter
from sqlalchemy.orm import declarative_base

from rolegate.model.errors import Error, Outage
from rolegate.store.shipped import SHIPPED
from rolegate.store.sql import schema
from rolegate.store.sql.database import Database
from rolegate.store.sql.rule_tables import TABLES
from rolegate.store.sql.stored_policy import read_stored
from tests.support import company
from tests.support.postgres import binaries
from tests.support.services import apply, sql

pytestmark = pytest.mark.filterwarnings("ignore:.*expression-based index")


def stock_adapter(engine, table):
    class Row(declarative_base()):
        __table__ = sa.Table(table, sa.MetaData(), autoload_with=engine)

        def __str__(self):
            return ", ".join(
                filter(None, (self.ptype, self.v0, self.v1, self.v2, self.v3, self.v4))
            )

    return Adapter(engine, None if table == "casbin_rule" else Row)


def test_a_stock_adapter_and_enforcer_load_the_tables(database, tmp_path):
    folder = company.write(tmp_path / "company")
    with Database(apply(database, folder)) as opened:
        for name, table in TABLES.items():
            model = str(SHIPPED / f"{name}.conf")
            stored = casbin.Enforcer(model, stock_adapter(opened.engine, table))
            filed = casbin.Enforcer(model, str(folder / f"{name}.csv"))
            assert sorted(stored.get_policy()) == sorted(filed.get_policy()) != []
            if name == "roles":
                assert sorted(stored.get_grouping_policy()) == sorted(filed.get_grouping_policy())
                # It follows kim's group, and grants nothing by tia's line that ends.
                allowed = [stored.enforce(user, "acme", "mail:send") for user in ("kim", "tia")]
                assert allowed == [True, False]


def test_a_rule_cannot_stand_twice(database):
    apply(database, SHIPPED)
    again = "INSERT INTO casbin_rule (ptype, v0, v1, v2) VALUES ('g', 'olga', 'role:Owner', 'acme')"
    with pytest.raises(sa.exc.IntegrityError):
        sql(database, again)


def test_a_failed_change_leaves_nothing(database):
    with Database(apply(database, SHIPPED)) as opened:
        with pytest.raises(Outage), opened.writing() as connection:
            connection.exec_driver_sql("DELETE FROM casbin_rule")
            connection.exec_driver_sql("SELECT * FROM absent")
        assert sql(database, "SELECT 1 FROM casbin_rule")


def test_the_migrations_make_the_columns_that_the_code_uses(database):
    with Database(database) as opened:
        opened.migrate()
        with opened.reading() as connection:
            context = MigrationContext.configure(connection, opts={"compare_type": False})
            differences = compare_metadata(context, schema.history.metadata)
    assert not [d for d in differences if d[0] in ("add_table", "add_column", "remove_column")]


def test_a_postgresql_dump_restores_with_its_triggers(postgres, tmp_path):
    old, new, dump = (
        apply(postgres.new_database(), SHIPPED),
        postgres.new_database(),
        tmp_path / "d",
    )
    subprocess.run([binaries() / "pg_dump", "-Fc", "-f", dump, old], check=True)
    subprocess.run([binaries() / "pg_restore", "--single-transaction", "-d", new, dump], check=True)
    restored = read_stored(new)
    assert restored.rules == read_stored(old).rules
    sql(new, "DELETE FROM casbin_rule WHERE v0 = 'olga'")
    assert int(read_stored(new).revision) > int(restored.revision)


def test_a_newer_database_is_refused_untouched(database):
    sql(apply(database, SHIPPED), "UPDATE rolegate_schema SET version_num = '9999'")
    with Database(database) as opened, pytest.raises(Error, match="newer than this rolegate"):
        opened.migrate()
    with pytest.raises(Error, match="newer than this rolegate"):
        apply(database, SHIPPED)
    assert sql(database, "SELECT version_num FROM rolegate_schema") == [("9999",)]


def test_tables_of_another_casbin_application_are_refused_untouched(database):
    sql(database, "CREATE TABLE casbin_rule (v0 text)", "INSERT INTO casbin_rule VALUES ('alice')")
    with Database(database) as opened:
        with pytest.raises(Error, match="already has a table casbin_rule"):
            opened.migrate()
        assert sa.inspect(opened.engine).get_table_names() == ["casbin_rule"]
    assert sql(database, "SELECT v0 FROM casbin_rule") == [("alice",)]
