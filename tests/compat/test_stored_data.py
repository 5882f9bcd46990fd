"""What a release stored opens whole."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rolegate.store.files.folder import read_folder
from rolegate.store.sql.stored_policy import read_stored
from tests.cli.in_process import run as run_here
from tests.compat.changelog import with_the_keys_of
from tests.compat.commits import FIRST, first_release
from tests.compat.policy import written_for
from tests.compat.reports import reports
from tests.support import company
from tests.support.oauth import App
from tests.support.policies import VIEWER_REFUSAL
from tests.support.processes import ADMIN_TOKEN, ROOT, clean_env, rolegate
from tests.support.rpc import call, new_key, verdict
from tests.support.services import sql

MIGRATIONS = "service/rolegate/store/migrations/versions"
SCHEMA = "SELECT version_num FROM rolegate_schema"

REPORTS = [
    "validate",
    "test",
    "matrix acme",
    "who-can sendEmail acme",
    "whoami bill acme",
    "explain theo acme sendEmail --arg from=sales@acme.example",
]
LATER_REPORTS = [
    "who-can readFile acme /projects/a --object-kind file",
    "whoami tia acme",
    "tools sam acme --group ops",
    "check vera acme readFile --arg path=/notes/today.txt",
    "explain kim acme shareFile --arg path=/projects/a --arg to=eve@outside.example",
]


@pytest.fixture
def folder(commit, release, tmp_path):
    return written_for(commit, release, tmp_path / "policy")


@pytest.fixture
def program(release):
    """Runs a module beside this one: with the released code, if it is given `released`."""

    def run(module, *arguments, **released):
        command = [sys.executable, "-m", f"tests.compat.{module}", *arguments]
        ran = json.loads(subprocess.check_output(command, cwd=ROOT, env=clean_env(**released)))
        assert Path(ran["code"]).is_relative_to(release if released else ROOT)
        return ran["result"]

    return run


def newest_migration(release):
    return max(file.name[:4] for file in (release / MIGRATIONS).glob("0*.py"))


def test_no_released_migration_is_edited(release):
    files = sorted((release / MIGRATIONS).glob("*.py"))
    assert files
    for file in files:
        assert (ROOT / MIGRATIONS / file.name).read_bytes() == file.read_bytes()


def test_the_released_policy_folder_reads_as_it_did(commit, released, folder, program, named):
    lines = REPORTS if commit == FIRST else REPORTS + LATER_REPORTS
    commands = [f"{line} --policies {folder}" for line in lines]
    then = program("reports", *commands, **released)
    assert with_the_keys_of(then, reports(commands), named) == then


def test_a_database_that_the_release_wrote_is_served_whole_to_both_clients(
    commit, release, released, folder, program, named, database, serve, tmp_path
):
    def run(step, server, **variables):
        return program("program", step, server.address, secrets, *more, **variables)

    more = () if commit == FIRST else ("--decision-log", "database", "--decision-log-objects")
    secrets = tmp_path / "secrets.json"
    flags = ("--rules", "database", "--database", database, *more)
    apply = ("apply", "--yes", "--policies", folder, "--database", database)
    assert rolegate(*apply, **released).returncode == 0
    old = serve(*flags, forked=False, **released)
    secrets.write_text(json.dumps(run("fill", old, **released)))
    before = run("read", old, **released)
    old.stop()
    assert sql(database, SCHEMA) == [(newest_migration(release),)]

    checks = before["checks"]
    assert checks["vera in acme as support@acme.example"]["message"] == VIEWER_REFUSAL
    assert checks["revoked in acme as support@acme.example"]["code"] == "invalid_token"
    for caller in ("josé", "key", "oauth"):
        assert checks[f"{caller} in acme as support@acme.example"] == "allowed"

    if more:
        assert before["ended"] == "not_a_member"
        logged = [decision.get("code", "allowed") for decision in before["ListDecisions"]]
        assert logged[::-1] == before["objects"]["kim"] == before["objects"]["noor"]
        assert set(logged) == {
            "allowed",
            "object_not_granted",
            "confirmation_required",
            "tool_disabled",
        }

    new = serve(*flags)
    assert sql(database, SCHEMA) == [(newest_migration(ROOT),)]
    for client in (released, {}):
        assert with_the_keys_of(before, run("read", new, **client), named) == before
    if commit == FIRST:  # today's client also reads what that release stored, but did not show
        apps = call(new.client(), "ListConnectedApps", user="mina").apps
        assert [app.HasField("last_token_time") for app in apps] == [True, True]
    assert run("carry_on", new, **released) == {
        "issued": ["allowed"] * 3,
        "replayed": ["NOT_FOUND", "invalid_token"],
        "retried": "not_a_member",
    }


def test_a_released_replica_goes_on_beside_the_one_that_migrates(
    release, released, named, database, serve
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
        assert me.refusal.code == "workspace_not_allowed"
        assert me.workspace == "acme" or (not me.workspace and "default_workspace" in named)
        assert verdict(new, app.caller(tokens), "globex", "listTemplates") == "allowed"

    for one, other, user in ((old, new, "mina"), (new, old, "olga")):
        key = new_key(other, user)
        assert verdict(one, key) == "allowed"
        assert call(one, "RemoveMember", workspace="acme", user=user).changed
        assert (verdict(other, user), verdict(other, key)) == ("not_a_member", "invalid_token")


def test_a_database_that_the_release_wrote_is_exported_as_it_is_and_applied_onto(
    release, released, folder, database, tmp_path
):
    apply = ("apply", "--yes", "--database", database, "--policies")
    assert rolegate(*apply, folder, **released).returncode == 0
    out = tmp_path / "out"
    assert run_here("export", out, "--database", database).code == 0
    assert read_folder(out).rules.keys() == read_folder(folder).rules.keys()
    assert "already holds" in run_here(*apply, out).out
    assert sql(database, SCHEMA) == [(newest_migration(release),)]

    other = company.write(tmp_path / "company")
    assert run_here(*apply, other).code == 0
    assert read_stored(database).rules.keys() == read_folder(other).rules.keys()


@first_release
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
