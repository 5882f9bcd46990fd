"""What the release stored opens whole."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rolegate.store.files.folder import read_folder
from rolegate.store.sql.stored_policy import read_stored
from tests.cli.in_process import run as run_here
from tests.support import company
from tests.support.oauth import App
from tests.support.policies import VIEWER_REFUSAL
from tests.support.processes import ADMIN_TOKEN, ROOT, clean_env, rolegate
from tests.support.rpc import call, new_key, verdict
from tests.support.services import sql

MIGRATIONS = "service/rolegate/store/migrations/versions"


def as_released(now, then):
    """Today's client also reads the fields that were added since."""
    for page, old_page in zip(now["ListConnectedApps"], then["ListConnectedApps"], strict=True):
        for app, old_app in zip(page["apps"], old_page["apps"], strict=True):
            assert app.pop("defaultWorkspace") == old_app["workspaces"][0]
            assert app.pop("lastTokenTime")
    return now


def with_the_keys_of(then, now):
    """A report may gain keys."""
    if isinstance(then, dict):
        return {key: with_the_keys_of(value, now[key]) for key, value in then.items()}
    if isinstance(then, list):
        return [with_the_keys_of(*pair) for pair in zip(then, now, strict=True)]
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
    report = json.loads(then.stdout)
    assert now.returncode == then.returncode
    assert with_the_keys_of(report, json.loads(now.stdout)) == report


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


def test_a_database_that_the_release_wrote_is_exported_as_it_is_and_applied_onto(
    release, released, database, tmp_path
):
    apply = ("apply", "--yes", "--database", database, "--policies")
    assert rolegate(*apply, release / "policies", **released).returncode == 0
    out = tmp_path / "out"
    assert run_here("export", out, "--database", database).code == 0
    assert read_folder(out).rules.keys() == read_folder(release / "policies").rules.keys()
    assert "already holds" in run_here(*apply, out).out
    assert sql(database, "SELECT version_num FROM rolegate_schema") == [("0002",)]

    folder = company.write(tmp_path / "company")
    assert run_here(*apply, folder).code == 0
    assert read_stored(database).rules.keys() == read_folder(folder).rules.keys()


def test_a_released_replica_writes_nothing_when_asked_for_a_role_that_ends(
    release, released, serve, tmp_path
):
    database = f"sqlite:///{tmp_path}/rules.db"
    apply = ("apply", "--yes", "--policies", release / "policies", "--database", database)
    assert rolegate(*apply, **released).returncode == 0
    old = serve("--rules", "database", "--database", database, forked=False, **released)
    before = read_stored(database).revision
    for line in (
        "members set vera acme Owner",
        "groups add vera acme ops",
        "groups set a acme Owner",
    ):
        flags = ("--expires-in", "8h", "--server", old.address)
        ran = run_here(*line.split(), *flags, ROLEGATE_ADMIN_TOKEN=ADMIN_TOKEN)
        assert (ran.code, "upgrade every replica" in ran.err) == (2, True)
    assert read_stored(database).revision == before
