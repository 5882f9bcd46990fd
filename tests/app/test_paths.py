"""A path stands for what is below it, and no grant opens rolegate's own files."""

import pytest

from rolegate.client import AdminRefused
from rolegate.embedded import Engine
from rolegate.v1.common_pb2 import ACCESS_WRITE
from tests.support import company, files
from tests.support.rpc import call, verdict

REFUSED = "object_not_granted"


@pytest.fixture
def service(on_any):
    files.write(on_any.policies)
    return company.publish(on_any)


def asks(client, user):
    return lambda tool, **arguments: verdict(client, user, "acme", tool, arguments)


def who_can(client, tool, path):
    found = call(client, "WhoCan", workspace="acme", tool=tool, object=str(path))
    return [holder.user for holder in found.holders]


def test_an_exact_grant_opens_a_file_but_nothing_below_a_folder(service):
    rita = asks(client := service.client(), "rita")
    for path in ("/docs/plan.txt", "/docs/Makefile"):
        assert rita("read_file", path=path) == rita("write_file", path=path) == "allowed"
    assert rita("list_directory", path="/hr") == "allowed"
    assert rita("move_file", source="/mine/a", destination="/mine/b") == "allowed"
    assert rita("directory_tree", path="/mine") == "allowed"
    for tool, arguments in [
        ("move_file", {"source": "/hr", "destination": "/mine/hr"}),
        ("move_file", {"source": "/mine/a", "destination": "/hr"}),
        ("directory_tree", {"path": "/hr/"}),
        ("export", {"path": "/hr"}),
    ]:
        assert rita(tool, **arguments) == REFUSED, (tool, arguments)
    assert who_can(client, "list_directory", "/hr") == ["olga", "rita"]
    assert who_can(client, "directory_tree", "/hr") == ["olga"]


def test_a_path_that_the_handler_looked_up_has_its_tools_depth(on_files):
    files.write(on_files.policies)

    def looks_up(tool, target, **arguments):
        found = [("file", target, "read")]
        return verdict(on_files.client(), "rita", "acme", tool, arguments, resolved_objects=found)

    assert looks_up("by_id", "/docs/plan.txt") == looks_up("by_id", "/mine/**") == "allowed"
    assert looks_up("by_id", "/hr/**") == looks_up("export", "/hr", path="/mine") == REFUSED
    assert looks_up("read_file", "/docs/plan.txt", path="/mine/link") == "allowed"


def test_no_grant_opens_the_policy_or_the_database(service):
    olga = asks(client := service.client(), "olga")
    own = [] if service.url else [service.policies / "roles.csv"]
    if service.database.startswith("sqlite"):
        own += [service.policies.parent / f"rolegate.db{end}" for end in ("", "-wal", "-shm")]
    if hasattr(service, "state"):
        own.append(service.state / "admin.token")
    for path in own:
        assert olga("read_file", path=str(path)) == REFUSED, path
        assert olga("export", path=str(path.parent)) == REFUSED, path
        assert who_can(client, "read_file", path) == []
    beside = service.policies.parent
    assert olga("list_directory", path=str(beside)) == "allowed"
    assert olga("write_file", path=f"{beside}/policies-old/roles.csv") == "allowed"


def test_an_admin_hands_on_neither_what_is_below_nor_rolegates_files(services, transport):
    files.write((service := services(transport, "sqlite")).policies)
    client = company.publish(service).client()
    to_ben = {"workspace": "acme", "user": "ben", "kind": "file", "access": ACCESS_WRITE}

    def grant(admin, pattern):
        return call(client, "GrantObject", **to_ben, object=pattern, on_behalf_of={"user": admin})

    grant("rita", "/hr")
    with pytest.raises(AdminRefused, match="beyond_own_access"):
        grant("rita", "/hr/**")
    grant("olga", database := service.database.removeprefix("sqlite:///"))
    ben = asks(client, "ben")
    assert ben("list_directory", path="/hr") == "allowed"
    assert ben("export", path="/hr") == ben("read_file", path=database) == REFUSED


def test_an_engine_protects_all_that_it_was_given(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("ROLEGATE_ADMIN_TOKEN_FILE", str(tmp_path / "secrets/admin"))
    for version in ("v1", "v2"):
        files.write(tmp_path / version)
    (tmp_path / "v2/roles.csv").rename(tmp_path / "kept.csv")
    (tmp_path / "v2/roles.csv").symlink_to("../kept.csv")
    (link := tmp_path / "live").symlink_to("v1")

    with Engine(link, decision_log=tmp_path / "log") as engine:

        def opens(name):
            return asks(engine, "olga")("read_file", path=f"{tmp_path}/{name}") == "allowed"

        own = ["live/roles.csv", "v1/new", "log", "secrets/admin", "state/rolegate/admin.token"]
        assert [name for name in own if opens(name)] == []
        assert all(map(opens, ["v2/catalog.toml", "kept.csv", "secrets/other", "state/other"]))
        link.unlink()
        link.symlink_to("v2")
        assert not any(map(opens, ["v2/catalog.toml", "kept.csv"]))
