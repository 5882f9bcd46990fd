"""The released rolegates, out of this clone's history. `make compat` runs these tests."""

import subprocess
from functools import cache

import pytest

from tests.compat.changelog import CHANGELOG, named_since
from tests.compat.commits import RELEASES, short
from tests.support.processes import ROOT


@pytest.fixture(params=RELEASES, ids=short)
def commit(request):
    """A test runs with each release, unless it is marked with one."""
    return request.param


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    @cache
    def unpack(commit):
        home = tmp_path_factory.mktemp("release")
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, f"these tests need {commit}: git fetch --unshallow"
        subprocess.run(["tar", "-x", "-C", home], input=archive.stdout, check=True)
        return home

    return unpack


@pytest.fixture
def release(unpacked, commit):
    """A folder with the released files."""
    return unpacked(commit)


@pytest.fixture
def released(release):
    """The variables with which a process imports the released code in place of today's."""
    return {"PYTHONPATH": release / "service"}


@pytest.fixture
def serve_released(serve, release, released):
    """Its policy is the one that it shipped with, unless the flags name another."""
    usual = {"forked": False, "ROLEGATE_POLICIES": release / "policies", **released}
    return lambda *flags: serve(*flags, **usual)


@pytest.fixture
def named(release):
    """The names whose break the changelog has announced since this release."""
    return named_since(release / CHANGELOG, ROOT / CHANGELOG)
