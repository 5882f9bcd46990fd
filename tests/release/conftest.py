"""The released rolegate, out of this clone's history. `make compat` runs these tests."""

import subprocess

import pytest

from tests.support.processes import ROOT

RELEASED = (ROOT / ".ci/released").read_text().strip()


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder with the released files."""
    home = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"these tests need the commit {RELEASED}: git fetch --unshallow"
    subprocess.run(["tar", "-x", "-C", home], input=archive.stdout, check=True)
    return home


@pytest.fixture(scope="session")
def released(release):
    """The variables with which a process imports the released code in place of today's."""
    return {"PYTHONPATH": release / "service"}
