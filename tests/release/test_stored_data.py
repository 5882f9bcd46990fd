"""What the release stored opens whole."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.oauth import App
from tests.support.policies import VIEWER_REFUSAL
from tests.support.processes import ROOT, clean_env, rolegate
from tests.support.rpc import call, new_key, verdict

MIGRATIONS = "service/rolegate/store/migrations/versions"


def as_released(now, then):
    """Today's client also reads the fields that were added since."""
    for page, old_page in zip(now["ListConnectedApps"], then["ListConnectedApps"], strict=True):
        for app, old_app in zip(page["apps"], old_page["apps"], strict=True):
            assert app.pop("defaultWorkspace") == old_app["workspaces"][0]
            assert app.pop("lastTokenTime")
    return now


def test_no_released_migration_is_edited(release):
    files = sorted((release / MIGRATIONS).glob("*.py"))
    assert files
    for file in files:
        assert (ROOT / MIGRATIONS / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    "command",
    [
        "validate",
        "test",
        "matrix acme",
        "who-can sendEmail acme",
        "whoami bill acme",
        "explain theo acme sendEmail --arg from=sales@acme.example",
    ],
)
def test_the_released_policy_folder_reads_as_it_did(release, released, command):
    arguments = [*command.split(), "--json", "--policies", release / "policies"]
    then, now = rolegate(*arguments, **released), rolegate(*arguments)
    assert (now.returncode, json.loads(now.stdout)) == (then.returncode, json.loads(then.stdout))


def test_a_database_that_the_release_wrote_is_served_whole_to_both_clients(
    release, released, database, serve, tmp_path
):
    def run(step, server, **variables):
        command = [sys.executable, "-m", "tests.release.program", step, server.address, secrets]
        ran = json.loads(subprocess.check_output(command, cwd=ROOT, env=clean_env(**variables)))
        assert Path(ran["code"]).is_relative_to(release if variables else ROOT)
        return ran["result"]

    secrets, flags = tmp_path / "secrets.json", ("--rules", "database", "--database", database)
    apply = ("apply", "--yes", "--policies", release / "policies", "--database", database)
    assert rolegate(*apply, **released).returncode == 0
    old = serve(*flags, forked=False, **released)
    secrets.write_text(json.dumps(run("fill", old, **released)))
    before = run("read", old, **released)
    old.stop()

    checks = before["checks"]
    assert checks["vera in acme as support@acme.example"]["message"] == VIEWER_REFUSAL
    assert checks["revoked in acme as support@acme.example"]["code"] == "invalid_token"
    for caller in ("josé", "key", "oauth"):
        assert checks[f"{caller} in acme as support@acme.example"] == "allowed"

    new = serve(*flags)
    assert run("read", new, **released) == before
    assert as_released(run("read", new), before) == before
    assert run("carry_on", new, **released) == {
        "issued": ["allowed"] * 3,
        "replayed": ["NOT_FOUND", "invalid_token"],
        "retried": "not_a_member",
    }


def test_a_released_replica_goes_on_beside_the_one_that_migrates(
    release, released, database, serve
):
    apply = ("apply", "--yes", "--policies", release / "policies", "--database", database)
    assert rolegate(*apply, **released).returncode == 0
    flags = ("--rules", "database", "--database", database)
    old = serve(*flags, forked=False, **released).client()
    assert verdict(old, "mina") == "allowed"
    app, both = App(old), ["acme", "globex"]
    stored = app.connect(workspaces=both)
    new = serve(*flags).client()
    # Either may have issued a grant, and either may refresh it.
    written = app.refresh(app.refresh(app.connect(workspaces=both), new), old)
    call(new, "NarrowApp", user="mina", app=app.id, workspaces=["globex"])
    for tokens in (stored, app.refresh(stored, old), written, app.refresh(written, new)):
        me = new.who_am_i(app.caller(tokens))
        assert (me.workspace, me.refusal.code) == ("acme", "workspace_not_allowed")
        assert verdict(new, app.caller(tokens), "globex", "listTemplates") == "allowed"

    for one, other, user in ((old, new, "mina"), (new, old, "olga")):
        key = new_key(other, user)
        assert verdict(one, key) == "allowed"
        assert call(one, "RemoveMember", workspace="acme", user=user).changed
        assert (verdict(other, user), verdict(other, key)) == ("not_a_member", "invalid_token")
