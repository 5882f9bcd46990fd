import subprocess
import sys

import pytest

from rolegate.cli.app import COMMANDS
from tests.cli.in_process import run
from tests.support.processes import clean_env

_LIST_MODULES = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from rolegate.cli import main
main()
"""


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"]])
def test_help_imports_nothing_slow(arguments):
    command = [sys.executable, "-c", _LIST_MODULES, *arguments]
    ran = subprocess.run(command, env=clean_env(), capture_output=True, text=True, check=True)
    packages = {module.partition(".")[0] for module in ran.stderr.split()}
    assert ran.stdout.startswith("Usage: rolegate")
    assert "typer" in packages
    assert packages.isdisjoint({"grpc", "google", "sqlalchemy", "casbin", "rich"})


def test_help_lists_every_command():
    listed = run("--help").out.partition("Commands:\n")[2]
    assert [line.split()[0] for line in listed.splitlines()] == list(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_its_summary_once(name):
    ran = run(name, "--help")
    assert (ran.code, words(ran.out).count(COMMANDS[name].summary)) == (0, 1)


def test_a_commands_docstring_continues_its_summary():
    assert "differently. Exits 1 if any differs" in words(run("replay", "--help").out)


def test_a_misspelt_command_gets_a_suggestion():
    ran = run("chek")
    assert (ran.code, "Did you mean 'check'?" in ran.err) == (2, True)
