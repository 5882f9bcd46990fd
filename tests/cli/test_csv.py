"""What the commands' CSV has that rolegate itself wrote."""

import csv

from tests.cli.in_process import run
from tests.support import tenants
from tests.support.processes import ADMIN_TOKEN
from tests.support.services import apply


def test_the_history_says_whom_each_line_is_about_and_has_no_apostrophe(serve, tmp_path):
    url = apply(f"sqlite:///{tmp_path}/rolegate.db", tenants.write(tmp_path / "tenants"))
    server = serve("--database", url, "--rules", "database")
    ran = run("history", "--csv", "--server", server.address, ROLEGATE_ADMIN_TOKEN=ADMIN_TOKEN)
    rows = list(csv.DictReader(ran.out.splitlines()))
    assert [cell for row in rows for cell in row.values() if cell[:1] == "'" or ";'" in cell] == []
    about = {row["line"]: row["user"] for row in rows}
    assert (about["g, vera, role:Viewer, acme"], about["groups are on"]) == ("vera", "")
