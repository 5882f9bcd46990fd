"""Exports and applies, on a database that the first release wrote."""

from tests.cli.in_process import run
from tests.compat.commits import first_release
from tests.support.policies import append
from tests.support.processes import rolegate
from tests.support.releases import apply
from tests.support.services import sql


@first_release
def test_both_releases_read_an_export_and_todays_keeps_later_changes(
    release, released, database, tmp_path
):
    first = "--policies", release / "policies", "--database", database, "--yes"
    assert rolegate("apply", *first, **released).returncode == 0
    assert run("migrate", "--database", database).code == 0
    assert run("export", tmp_path / "out", "--database", database).code == 0
    assert rolegate("diff", tmp_path / "out", release / "policies", **released).returncode == 0

    sql(database, "DELETE FROM casbin_rule WHERE v0 = 'devi'")
    append(tmp_path / "out" / "roles.csv", "p, role:Viewer, *, audit:read")
    ran = apply(tmp_path / "out", database)
    assert ran.code == 1 and "g, devi, role:Developer, acme  (only in the folder" in ran.err
    assert apply(tmp_path / "out", database, "--shared-only").code == 0
    assert run("explain", "devi", "acme", "listWebhooks", "--database", database).code == 1
