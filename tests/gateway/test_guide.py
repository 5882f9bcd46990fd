"""docs/guides/gateway.md: from an mcp.json with three real servers to a working URL."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from tests.cli.in_process import run
from tests.gateway.locking import NOTES
from tests.mcp.manual import block
from tests.mcp.support import NEW, connect, node_module, text
from tests.mcp.third_party.support import installed
from tests.support.forked import Forked
from tests.support.needs import program
from tests.support.policies import edit
from tests.support.processes import clean_env, eventually

pytestmark = pytest.mark.anyio

PAGE = "guides/gateway.md"
SETTINGS, ROLES = Path("gate/gateway.toml"), Path("gate/policy/roles.csv")


def commands(words):
    """Returns the arguments of each `rolegate` command in the block that has these words."""
    return [shlex.split(line)[1:] for line in block(PAGE, words).splitlines()]


def append(file, lines):
    file.write_text(file.read_text() + lines)


def stand_ins(folder):
    """Returns a PATH whose `npx` and `uvx` start the installed servers, and download nothing."""
    modules, scripts = (
        node_module("@modelcontextprotocol").parent,
        installed("mcp-server-git").parent,
    )
    starts = {
        "npx": f'export MEMORY_FILE_PATH="{folder}/memory.jsonl"; name=$2; shift 2\n'
        f'exec "{program("node")}" "{modules}/$name/dist/index.js" "$@"',
        "uvx": f'name=$1; shift\nexec "{scripts}/$name" "$@"',
    }
    for name, start in starts.items():
        (folder / name).write_text(f"#!/bin/sh\n{start}\n")
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return stand_ins(tmp_path_factory.mktemp("bin"))


@pytest.fixture(scope="module")
def home(tmp_path_factory, path):
    """The reader's folder, after the first command and the edit of the roles."""
    with chdir(home := tmp_path_factory.mktemp("guide")):
        Path("files").mkdir()
        subprocess.run([program("git"), "init", "-q", "repo"], check=True)
        Path("mcp.json").write_text(block(PAGE, "@modelcontextprotocol/server-memory"))
        [init] = commands("gateway init")
        ran = run(*init, PATH=path)
        assert (ran.code, ran.err) == (0, "")
        assert run("validate", "--json", "--gateway", SETTINGS).json["problems"] == []
        assert not re.search("^g,", ROLES.read_text(), re.MULTILINE)
        append(ROLES, block(PAGE, "g, rita"))
    return home


async def test_three_commands_and_one_edit_give_a_working_url(home, path, monkeypatch):
    monkeypatch.chdir(home)
    url = json.loads(block(PAGE, "Bearer"))["mcpServers"]["acme"]["url"]
    address = url.split("/")[2]
    edit(SETTINGS, f'listen = "{address}"', 'listen = "127.0.0.1:0"')  # that port may be taken
    make_key, start = commands("gateway run")
    key, log = run(*make_key).out.strip(), home / "gateway.log"
    gateway = Forked(start, clean_env(PATH=path), log)

    def serving():
        assert gateway.poll() is None, log.read_text()
        return re.search(r"Serving http://(\S+)/mcp\n", log.read_text())

    try:
        url = url.replace(address, eventually(serving, 60)[1])
        Path("files/note.txt").write_text("Hello")
        Path("repo/draft.txt").touch()
        ada = {"name": "Ada", "entityType": "person", "observations": []}
        async with connect(url, NEW, key) as rita:
            assert (
                text(await rita.call_tool("files_read_text_file", {"path": "note.txt"})) == "Hello"
            )
            assert "draft.txt" in text(
                await rita.call_tool("git_git_status", {"repo_path": "repo"})
            )
            await rita.call_tool("memory_create_entities", {"entities": [ada]})
            graph = await rita.call_tool("memory_read_graph", {})
            assert graph.structured_content["entities"] == [ada]
    finally:
        gateway.send_signal(signal.SIGTERM)
        assert gateway.wait(40) == 0
    assert not re.search("not locked|Traceback", log.read_text())


def test_a_server_is_added_after_the_rules_have_moved_to_the_database(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(home / "gate", "gate", ignore=shutil.ignore_patterns("rolegate.db*"))
    [apply], [lock] = commands("rolegate apply"), commands("gateway lock")
    assert run(*apply, "--yes").code == 0
    edit(SETTINGS, '\npolicies = "policy"', '\nrules = "database"')
    assert run("members", "list", "acme", "--as", "rita", "--gateway", SETTINGS).code == 0

    (served := tmp_path / "notes.json").write_text(json.dumps(NOTES))
    command = [sys.executable, str(Path(__file__).with_name("changing_server.py")), str(served)]
    append(SETTINGS, f"[servers.notes]\ncommand = {json.dumps(command)}\n")
    locked = run(*lock, "--server", "notes", "--yes")
    assert locked.code == 0
    assert "`rolegate apply`" in locked.out
    check = "check", "rita", "acme", "notes/read", "--gateway", SETTINGS
    assert [run(*each).code for each in (check, [*apply, "--yes"], check)] == [1, 0, 0]
