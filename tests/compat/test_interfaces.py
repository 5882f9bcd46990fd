"""A program that was written against a release keeps working, or the changelog says why."""

import json
import re
import shutil
import subprocess
import sys
from copy import deepcopy
from functools import cache
from pathlib import Path

import pytest

from tests.compat.changelog import named_since, with_the_keys_of
from tests.compat.commits import latest_release
from tests.compat.surface import breaks, surface
from tests.support.policies import edit
from tests.support.processes import ROOT, clean_env


@cache
def surface_of(release):
    command, env = (
        [sys.executable, "-m", "tests.compat.surface"],
        {"PYTHONPATH": release / "service"},
    )
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=clean_env(**env)))


def api_breaks(old, new, named):
    buf = Path(sys.executable).with_name("buf")
    command = [buf, "breaking", new, "--against", old, "--error-format=json"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (100 if ran.stdout else 0, "")
    found = (json.loads(line)["message"] for line in ran.stdout.splitlines())
    # Naming a message or a service does not announce that one of its parts is gone.
    subjects = re.compile(r'(?<!on message )(?<!on service )"([A-Za-z]\w*)"')
    return [message for message in found if not named & set(subjects.findall(message))]


@pytest.fixture
def announce(tmp_path):
    """What a changelog with these lines names, if the release's own had the first."""

    def named(*lines):
        (tmp_path / "then.md").write_text(lines[0])
        (tmp_path / "now.md").write_text("\n".join(lines))
        return named_since(tmp_path / "then.md", tmp_path / "now.md")

    return named


def test_buf_finds_no_breaking_change(release, named):
    assert api_breaks(release / "proto", ROOT / "proto", named) == []


def test_every_released_name_parameter_command_flag_and_route_is_still_there(release, named):
    assert list(breaks(surface_of(release), surface(), named)) == []


@latest_release
def test_a_field_may_go_only_if_the_changelog_names_it(release, tmp_path, announce):
    old, new = release / "proto", shutil.copytree(release / "proto", tmp_path / "proto")
    edit(new / "rolegate/v1/decisions.proto", "  bool include_former = 10;", "")
    (found,) = api_breaks(old, new, announce("", "`ListDecisionsRequest` has no include_former."))
    assert "include_former" in found
    assert api_breaks(old, new, announce("", "`ListDecisionsRequest.include_former` went.")) == []


def test_a_key_of_an_answer_may_go_only_if_the_changelog_names_it(announce):
    then, named = {"apps": [{"lastTime": 1, "app": "a"}]}, announce("", "`last_time`, `app`")
    now = {"apps": [{"app": "a", "new": 2}]}
    assert with_the_keys_of(then, now, named) == then != with_the_keys_of(then, now)
    assert with_the_keys_of(then, {"apps": [{"app": "b"}]}, named) != then
    assert with_the_keys_of(then, {"apps": []}, named) != then


@latest_release
def test_a_break_is_noticed_unless_the_changelog_names_it(release, announce):
    promised = surface_of(release)
    for name, change, words in [
        ("rolegate.client.Client.who_am_i", None, "Client.who_am_i()"),
        ("rolegate.mcp.protect(pinned)", None, "pinned=True"),
        ("rolegate keys revoke-user", None, "keys revoke-user"),
        ("rolegate serve --workers", None, "--workers N"),
        ("POST /token", None, "/token"),
        ("rolegate.mcp.protect", {"positional": ["client", "server"]}, "server"),
        ("rolegate.mcp.protect", {"required": ["server", "client", "user"]}, "user"),
        ("rolegate.mcp.protect(narrow_by_scopes)", {"default": False}, "narrow_by_scopes"),
        ("rolegate.client.Unavailable", {"bases": ["Exception"]}, "Unavailable"),
        ("rolegate check", {"positional": []}, "check user"),
        ("rolegate serve --rules", {"choices": ["files"]}, "--rules"),
        ("rolegate serve --listen", {"variable": "ROLEGATE_BIND"}, "serve --listen"),
    ]:
        broken = deepcopy(promised)
        if change is None:
            del broken[name]
        else:
            broken[name] |= change
        # Not by an entry of an earlier release, nor in plain words, nor by naming its neighbours.
        others = "`rolegate serve`, `protect`, `Client`, `keys`, `--workers-max`, `token`"
        for named in (set(), announce(f"`{words}` is new.", f"{words} went.", others)):
            (found,) = breaks(promised, broken, named)
            assert found.startswith(name)
        assert list(breaks(promised, broken, announce("", f"`{words}` changed."))) == []
