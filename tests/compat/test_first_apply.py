"""The first apply onto a database that a release wrote, which has no record of its last one."""

import shutil

from rolegate.embedded import Engine
from tests.cli.in_process import run
from tests.support.policies import append, edit
from tests.support.processes import rolegate
from tests.support.releases import apply
from tests.support.rpc import call, verdict
from tests.support.services import sql


def test_a_removal_stands_and_the_folders_edits_count(release, released, database, tmp_path):
    folder = shutil.copytree(release / "policies", tmp_path / "policies")
    first = "--policies", folder, "--database", database, "--yes"
    assert rolegate("apply", *first, **released).returncode == 0
    with Engine(database=database, rules="database") as engine:
        call(engine, "RemoveMember", workspace="acme", user="devi")
        append(folder / "roles.csv", "g, ana, role:Developer, globex")
        edit(folder / "roles.csv", "g, adam, role:Admin, globex\n", "")
        ran = apply(folder, database)
        assert "g, devi, role:Developer, acme" in ran.out + ran.err
        if ran.code:  # the oldest history does not show whether plain SQL was used
            assert apply(folder, database, "--prefer", "database").code == 0
        people = ("devi", "acme"), ("adam", "globex"), ("ana", "globex")
        verdicts = [verdict(engine, *who, tool="listWebhooks") for who in people]
        assert verdicts == ["not_a_member", "not_a_member", "allowed"]


def test_a_folder_that_has_caught_up_is_recorded(release, released, database, tmp_path):
    folder = shutil.copytree(release / "policies", tmp_path / "policies")
    first = "--policies", folder, "--database", database, "--yes"
    assert rolegate("apply", *first, **released).returncode == 0
    row = "g", "zed", "role:Admin", "acme"
    sql(database, f"INSERT INTO casbin_rule (ptype, v0, v1, v2) VALUES {row}")
    append(folder / "roles.csv", ", ".join(row))
    assert run("migrate", "--database", database).code == 0
    assert apply(folder, database).code == 0
    assert sql(database, "SELECT count(*) FROM rolegate_applied") == [(2,)]
    edit(folder / "roles.csv", ", ".join(row) + "\n", "")
    assert apply(folder, database).code == 0
    assert sql(database, "SELECT * FROM casbin_rule WHERE v0 = 'zed'") == []
