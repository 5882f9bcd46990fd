"""--as, and the commands about whole workspaces."""

import shlex

import pytest

from tests.cli.in_process import run
from tests.support import tenants
from tests.support.processes import ADMIN_TOKEN
from tests.support.rpc import call


@pytest.fixture
def service(services):
    return services("grpc", "sqlite", tenants)


@pytest.fixture
def cli(service):
    def cli(line, code=0, input=""):
        variables = {"ROLEGATE_SERVER": service.address, "ROLEGATE_ADMIN_TOKEN": ADMIN_TOKEN}
        ran = run(*shlex.split(line), input=input, **variables)
        assert (ran.code or 0) == code, ran
        return ran

    return cli


def rows(ran):
    return [line.split() for line in ran.out.splitlines()]


@pytest.mark.parametrize(
    "line",
    [
        "members list acme",
        "members set zoe acme Viewer",
        "members set zoe acme Viewer --expires-in 1h",
        "members remove mina acme",
        "groups list acme",
        "groups set ops acme Viewer",
        "groups add mina acme ops",
        "groups remove mina acme ops",
        "groups delete admins acme",
        "roles list acme",
        "roles create New acme --permission read",
        "roles update Viewer acme --permission send --in-addition",
        "roles delete Gone acme",
        "addresses list acme",
        "addresses grant mina acme help@acme.example read",
        "addresses revoke mina acme ceo@acme.example",
        "objects list acme",
        "objects grant mina acme file /docs/a read",
        "objects revoke adam acme file /docs/**",
        "credentials list acme",
        "credentials revoke mina acme app helper",
        "history --workspace acme",
        "workspaces delete acme --yes",
    ],
)
def test_a_command_is_refused_as_a_viewer_even_with_the_admin_token(cli, line):
    assert cli(f"{line} --as vera", 1).err.startswith("Refused (missing_permission): ")
    cli(f"{line} --as olga")


def test_a_workspace_is_created_listed_and_deleted_after_asking(cli):
    cli("workspaces create new ann --address '*@new.example'")
    assert "already exists" in cli("workspaces create new eve", 2).err
    assert rows(cli("workspaces list"))[-1] == ["new", "1", "2"]
    assert "Nothing was changed" in cli("workspaces delete new", 1, "n\n").err
    cli("workspaces delete new", 0, "y\n")
    assert [row[0] for row in rows(cli("workspaces list"))] == ["WORKSPACE", "acme", "globex"]


def test_a_workspaces_keys_and_apps_are_listed_and_revoked(service, cli):
    client = service.client()
    key = call(client, "CreateApiKey", user="mina", workspace="acme", name="backup").key
    call(client, "ApproveApp", user="mina", app="helper", name="H", workspaces=["globex", "acme"])
    listed = cli("credentials list acme --as adam")
    assert [row[:4] for row in rows(listed)[1:]] == [
        ["mina", "key", key.id, "backup"],
        ["mina", "app", "helper", "H"],
    ]
    assert cli(f"credentials revoke mina acme key {key.id}").out == "Revoked.\n"
    assert cli("credentials revoke mina acme app helper").out == "Revoked.\n"
    assert cli("credentials list acme --json").json["credentials"] == []
    assert len(cli("credentials list globex --json").json["credentials"]) == 1
