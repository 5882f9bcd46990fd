"""The history that the first release wrote is read, and is not taken for complete."""

import shutil
from datetime import UTC, datetime

from tests.cli.in_process import run as run_here
from tests.compat.commits import first_release
from tests.compat.raw import RawClient
from tests.support.policies import append
from tests.support.processes import rolegate
from tests.support.rpc import call
from tests.support.services import sql


@first_release
def test_the_past_is_uncertain_as_far_as_the_release_wrote_it(
    release, released, database, serve, tmp_path
):
    def apply():
        ran = rolegate("apply", "--yes", "--policies", folder, "--database", database, **released)
        assert ran.returncode == 0

    def could(client, time, workspace="acme"):
        page = call(client, "WhoCan", workspace=workspace, tool="sendEmail", time=time)
        return [h.key_id or h.user for h in page.holders], {d.code for d in page.uncertainties}

    folder = shutil.copytree(release / "policies", tmp_path / "policy")
    apply()
    first = datetime.now(UTC)
    append(folder / "roles.csv", *(f"g, u{n:04}, role:Viewer, acme" for n in range(1500)))
    apply()
    flags = ("--rules", "database", "--database", database)
    old = RawClient(serve(*flags, forked=False, **released))
    scopes = {"permissions": ["emails:send", "two words"]}
    key = call(old, "CreateApiKey", name="k", user="mina", workspace="acme", scopes=scopes).key.id

    new = serve(*flags).client()
    ask = ("who-can", "sendEmail", "acme", "--database", database, "--json")
    present, past = run_here(*ask).json, run_here(*ask, "--at", "0m").json
    assert [found["key_id"] for found in past["credentials"]] == [key]
    assert past == present

    assert could(new, first) == (["mina", "olga"], {"before_history", "older_release"})
    (entry,) = call(new, "ListHistory", user="u0001").entries
    assert entry.added == ["g, u0001, role:Viewer, acme"]
    migrated = datetime.now(UTC)
    assert could(new, migrated) == (["mina", key, "olga"], set())
    sql(database, "DELETE FROM casbin_rule WHERE v0 = 'mina' AND v2 = 'acme'")
    assert could(new, migrated)[1] == {"plain_sql"}
    assert could(new, migrated, "globex")[1] == set()
    call(new, "DeleteWorkspace", workspace="acme")
    assert sum(len(e.removed) for e in call(new, "ListHistory", page_size=3).entries) > 1500
