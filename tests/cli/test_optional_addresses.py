"""A policy folder needs addresses.csv only if its catalog binds an address."""

import pytest

from rolegate.client import Caller, RolegateError
from rolegate.embedded import Engine
from tests.cli.in_process import run
from tests.mcp.proxies import Backend
from tests.support.policies import append

GRANT = "p, bob, acme, help@acme.example, write\n"
SHARE = '[tools.share]\nrequires = ["documents:read"]\n'
BINDINGS = ['addresses = { from = "write" }', 'objects = { "from?" = "address:write" }']


@pytest.fixture
def folder(tmp_path):
    assert run("init", tmp_path / "starter").code == 0
    return tmp_path / "starter"


def names_in(folder):
    return {file.name for file in folder.iterdir()}


def may_use_address(engine):
    """As a handler asks about an address that it has looked up, which needs no binding."""
    resolved = [("help@acme.example", "write")]
    return engine.check(Caller("bob"), "acme", "read_document", resolved=resolved).allowed


@pytest.mark.parametrize("binding", BINDINGS)
def test_the_file_is_required_once_the_catalog_binds_an_address(folder, binding):
    append(folder / "catalog.toml", SHARE + binding)
    ran = run("validate", "--policies", folder)
    assert ran.code == 1
    assert ran.out.startswith("addresses.csv: the file is missing; create it")
    assert ran.out.endswith("Invalid: 1 error\n")
    (folder / "addresses.csv").write_text(GRANT)
    assert run("validate", "--policies", folder).code == 0


def test_a_broken_symlink_is_an_error_and_not_an_absent_file(folder):
    (folder / "addresses.csv").symlink_to("elsewhere")
    ran = run("validate", "--policies", folder)
    assert (ran.code, ran.out.count("addresses.csv: the file is missing")) == (1, 1)


@pytest.mark.parametrize("typo", ["", "g, zoe, role:Veiwer, acme"])
def test_a_running_engine_sees_the_file_come_and_go(folder, typo):
    with Engine(folder) as engine:
        assert not may_use_address(engine)
        (folder / "addresses.csv").write_text(GRANT)
        assert may_use_address(engine)
        append(folder / "roles.csv", typo)  # the last good policy must not keep the grant either
        (folder / "addresses.csv").unlink()
        assert not may_use_address(engine)
        assert engine.check(Caller("bob"), "acme", "read_document").allowed


def test_a_running_engine_answers_nothing_while_a_required_file_is_missing(folder):
    def share():
        return engine.check(Caller("bob"), "acme", "share", {"from": "help@acme.example"}).allowed

    with Engine(folder) as engine:
        append(folder / "catalog.toml", SHARE + BINDINGS[0])
        for _ in range(2):  # the file has never been there, and then it has vanished
            with pytest.raises(RolegateError, match=r"addresses\.csv: the file is missing"):
                share()
            (folder / "addresses.csv").write_text(GRANT)
            assert share()
            (folder / "addresses.csv").unlink()


def test_apply_diff_and_export_take_an_absent_file_for_an_empty_one(folder, tmp_path):
    database, out = ["--database", f"sqlite:///{tmp_path}/rules.db"], tmp_path / "out"
    assert run("apply", "--policies", folder, *database, "--yes").code == 0
    assert run("export", out, *database).code == 0
    assert names_in(out) == {"catalog.toml", "roles.csv", "exported.toml"}
    assert run("diff", folder, out).code == 0

    (folder / "addresses.csv").write_text(GRANT)
    assert run("apply", "--policies", folder, *database, "--yes").code == 0
    assert run("export", out, *database, "--force").code == 0
    assert (out / "addresses.csv").read_text() == GRANT

    (folder / "addresses.csv").unlink()
    assert "- read and write on help@acme.example" in run("diff", out, folder).out
    assert f"- {GRANT}" in run("apply", "--policies", folder, *database, "--yes").out
    assert run("export", out, *database, "--force").code == 0
    assert (out / "addresses.csv").read_text() == ""


def test_export_writes_the_file_empty_if_the_catalog_requires_it(folder, tmp_path):
    database = ["--database", f"sqlite:///{tmp_path}/rules.db"]
    append(folder / "catalog.toml", SHARE + BINDINGS[0])
    assert run("apply", "--policies", folder, *database, "--yes").code == 1
    (folder / "addresses.csv").touch()
    assert run("apply", "--policies", folder, *database, "--yes").code == 0
    assert run("export", tmp_path / "out", *database).code == 0
    assert run("validate", "--policies", tmp_path / "out").code == 0


def test_import_writes_the_file_only_to_clear_an_earlier_one(tmp_path):
    (source := tmp_path / "policy.csv").write_text("p, editor, doc, read\ng, bob, editor\n")
    out = tmp_path / "out"
    assert run("import", "casbin", source, out).code == 0
    assert names_in(out) == {"catalog.toml", "roles.csv"}
    assert run("validate", "--policies", out).code == 0
    (out / "addresses.csv").write_text(GRANT)
    assert run("import", "casbin", source, out, "--force").code == 0
    assert (out / "addresses.csv").read_text() == ""


def test_a_scan_into_the_starter_leaves_it_valid(folder, tmp_path):
    assert run("scan", "--name", "mail", "--into", folder, *Backend(tmp_path).command).code == 0
    assert "addresses.csv" not in names_in(folder)
    assert run("validate", "--policies", folder).code == 0
