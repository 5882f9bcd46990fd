"""A program that was written against the release keeps working."""

import json
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest

from tests.release.surface import breaks, surface
from tests.support.processes import ROOT, clean_env


@pytest.fixture(scope="module")
def promised(released):
    command = [sys.executable, "-m", "tests.release.surface"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=clean_env(**released)))


def test_buf_finds_no_breaking_change(release):
    buf = Path(sys.executable).with_name("buf")
    command = [buf, "breaking", ROOT / "proto", "--against", release / "proto"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout + ran.stderr) == (0, "")


def test_every_released_name_parameter_command_flag_and_route_is_still_there(promised):
    assert list(breaks(promised, surface())) == []


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("rolegate.client.Client.who_am_i", None),
        ("rolegate.mcp.protect(pinned)", None),
        ("rolegate keys revoke-user", None),
        ("rolegate serve --workers", None),
        ("POST /token", None),
        ("rolegate.mcp.protect", {"positional": ["client", "server"]}),
        ("rolegate.mcp.protect", {"required": ["server", "client", "user"]}),
        ("rolegate.mcp.protect(narrow_by_scopes)", {"default": False}),
        ("rolegate.client.Unavailable", {"bases": ["Exception"]}),
        ("rolegate serve --rules", {"choices": ["files"]}),
        ("rolegate serve --listen", {"variable": "ROLEGATE_BIND"}),
    ],
)
def test_a_break_would_be_noticed(promised, name, change):
    broken = deepcopy(promised)
    if change is None:
        del broken[name]
    else:
        broken[name] |= change
    (found,) = breaks(promised, broken)
    assert found.startswith(name)
