"""What a release stored opens whole."""

import json
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from rolegate.client import Caller
from rolegate.embedded import Engine
from rolegate.store.files.folder import read_folder
from rolegate.store.sql.stored_policy import read_stored
from tests.cli.in_process import run as run_here
from tests.compat.changelog import with_the_keys_of
from tests.compat.commits import FIRST, RELEASES, first_release, latest_release
from tests.compat.policy import written_for
from tests.compat.raw import RawClient
from tests.compat.reports import reports
from tests.support import company
from tests.support.policies import VIEWER_REFUSAL
from tests.support.processes import ADMIN_TOKEN, ROOT, clean_env, rolegate
from tests.support.rpc import call, new_key, verdict
from tests.support.services import sql

MIGRATIONS = "service/rolegate/store/migrations/versions"
SCHEMA = "SELECT version_num FROM rolegate_schema"
REVISION = "SELECT max(revision) FROM rolegate_revision"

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
def program():
    """Runs a module beside this one: with the released code, if it is given `released`."""

    def run(module, *arguments, **released):
        home = released["PYTHONPATH"] if released else ROOT
        command = [sys.executable, "-m", f"tests.compat.{module}", *arguments]
        ran = json.loads(subprocess.check_output(command, cwd=ROOT, env=clean_env(**released)))
        assert Path(ran["code"]).is_relative_to(home)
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
    commit, release, released, unpacked, folder, program, named, database, serve, tmp_path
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

    # The first release has no `who-can --at`, but the second can ask it of the first's database.
    times = json.loads(secrets.read_text())["times"]
    asked = [f"who-can sendEmail acme --database {database} --at {t}" for t in times]
    could = program("reports", *asked, PYTHONPATH=unpacked(RELEASES[1]) / "service")
    assert len({json.dumps(report) for _, report in could.values()}) == len(times)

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
    now = reports(asked)
    if commit == FIRST:  # the past before the migration is uncertain either way, in other words
        for _, report in (*could.values(), *now.values()):
            report["uncertainties"] = [doubt["code"] for doubt in report["uncertainties"]]
    assert with_the_keys_of(could, now, named) == could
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


def test_a_released_replica_answers_checks_after_the_migration_but_changes_nothing(
    commit, release, released, database, serve
):
    apply = ("apply", "--yes", "--policies", release / "policies", "--database", database)
    assert rolegate(*apply, **released).returncode == 0
    old = RawClient(serve("--rules", "database", "--database", database, forked=False, **released))
    made = call(old, "CreateApiKey", user="mina", workspace="acme", name="k")
    with Engine(database=database, rules="database") as new:
        key = new_key(new, "olga")
        assert old.verdict(token=made.token) == old.verdict(token=key.token) == "allowed"

        entries = call(new, "ListHistory").entries
        for method, fields in (
            ("RemoveMember", {"workspace": "acme", "user": "mina"}),
            ("RevokeApiKey", {"user": "mina", "id": made.key.id}),
            ("ListHistory", {}),
        ):
            with pytest.raises(grpc.RpcError) as caught:
                call(old, method, **fields)
            assert caught.value.code() is grpc.StatusCode.UNAVAILABLE
        assert verdict(new, Caller(token=made.token)) == "allowed"
        assert call(new, "ListHistory").entries == entries

        assert call(new, "RemoveMember", workspace="acme", user="olga").changed
        assert old.verdict(user="olga") == "not_a_member"
        assert old.verdict(token=key.token) == "invalid_token"


@latest_release
@pytest.mark.parametrize("rules", ["database", "files"])
def test_a_released_replica_on_postgresql_stops_at_the_first_hold(
    release, released, postgres, serve, rules
):
    database, folder = postgres.new_database(), release / "policies"
    apply = ("apply", "--yes", "--policies", folder, "--database", database)
    assert rolegate(*apply, **released).returncode == 0
    flags = ("--rules", rules, "--database", database)
    old = RawClient(serve(*flags, forked=False, ROLEGATE_POLICIES=folder, **released))
    with Engine(database=database, rules="database") as new:
        key = new_key(new)
        assert old.verdict(token=key.token) == "allowed"
        for user, other in (("mina", "away"), ("away", "mina")):
            sql(database, f"UPDATE casbin_rule SET v0 = '{other}' WHERE v0 = '{user}'")
        assert (verdict(new, "mina"), verdict(new, key)) == ("allowed", "invalid_token")
    answer = old.verdict(token=key.token)
    assert answer.startswith("UNAVAILABLE") and answer.endswith("upgrade rolegate")


def test_commands_ask_for_the_migration_and_then_read_what_the_release_wrote(
    release, released, folder, database, tmp_path
):
    apply, out = ("apply", "--yes", "--database", database, "--policies"), tmp_path / "out"
    assert rolegate(*apply, folder, **released).returncode == 0
    commands = [
        ("export", out, "--database", database),
        ("diff", folder, database),
        ("who-can", "sendEmail", "acme", "--database", database, "--at", "0m"),
        ("apply", "--database", database, "--policies", folder),
        (*apply, out),
    ]
    for command in (*commands[:-1], (*apply, folder)):
        ran = run_here(*command)
        assert (ran.code, "run `rolegate migrate --database URL`" in ran.err) == (2, True)
    assert sql(database, SCHEMA) == [(newest_migration(release),)]

    assert run_here("migrate", "--database", database).out == "Migrated the database.\n"
    assert "already up to date" in run_here("migrate", "--database", database).out
    ran = [run_here(*command) for command in commands]
    assert [each.code for each in ran] == [0] * len(commands)
    assert read_folder(out).rules.keys() == read_folder(folder).rules.keys()
    assert "already holds" in ran[-1].out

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
    before = sql(database, REVISION)
    for line in (
        "members set vera acme Owner",
        "groups add vera acme ops",
        "groups set a acme Owner",
    ):
        flags = ("--expires-in", "8h", "--server", old.address)
        ran = run_here(*line.split(), *flags, ROLEGATE_ADMIN_TOKEN=ADMIN_TOKEN)
        assert (ran.code, "upgrade" in ran.err.lower()) == (2, True)
    assert sql(database, REVISION) == before
