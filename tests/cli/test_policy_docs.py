"""Follows the pages on policy to the letter, and compares what the commands print."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from rolegate.cli.options import DEFAULT_ADDRESS
from tests.support.processes import ROOT, clean_env

# A block is a shell transcript, or lines to add to the file that is named just above it.
BLOCK = re.compile(r"(?:`([^`\n]+)`:\n\n)?^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def shell(command):
    env = clean_env()
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(["sh", "-c", command], env=env, text=True, timeout=100, **streams)


@pytest.mark.parametrize(("page", "least"), [("editing-policy.md", 20), ("policy-files.md", 2)])
def test_each_command_prints_what_the_page_shows(page, least, tmp_path, monkeypatch, serve):
    monkeypatch.chdir(tmp_path)
    address, ran = "no service was started", 0
    for file, language, body in BLOCK.findall((ROOT / "docs" / page).read_text()):
        if language != "console":
            Path(file).parent.mkdir(exist_ok=True)
            with Path(file).open("a") as opened:
                opened.write(body)
            continue
        for command, shown in COMMAND.findall(body):
            if command.startswith("rolegate serve "):
                address = serve(*shlex.split(command.removesuffix("&"))[2:]).address
                continue
            done = shell(command.replace(DEFAULT_ADDRESS, address))
            expected = ".*".join(map(re.escape, shown.split("…")))
            assert re.fullmatch(expected, done.stdout, re.DOTALL), f"$ {command}\n{done.stdout}"
            assert done.returncode in (0, 1), command
            ran += 1
    assert ran >= least
