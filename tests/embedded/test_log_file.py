"""Where an engine's decision log goes. tests/app has what an entry holds."""

import json
import os
import subprocess
import sys
import threading
from collections import Counter

import pytest

from rolegate.client import Caller, InvalidRequest, RolegateError
from rolegate.embedded import AsyncEngine, Engine
from rolegate.store.shipped import SHIPPED
from tests.support.processes import clean_env, eventually

PROGRAM = """
import sys
from rolegate.client import Caller
from rolegate.embedded import Engine

engine = Engine(sys.argv[1], decision_log=sys.argv[2])
for _ in range(500):
    assert engine.check(Caller(sys.argv[3], scopes=["x" * 2000]), "acme", "whoAmI")
"""


def start(log, user):
    command = [sys.executable, "-c", PROGRAM, SHIPPED, log, user]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=clean_env(), text=True, **streams)


def users(text):
    return Counter(json.loads(line)["caller"]["user"] for line in text.splitlines())


def test_processes_share_a_file_that_only_their_user_can_read(tmp_path):
    log = tmp_path / "decisions.log"
    for process in [start(log, user) for user in ("mina", "vera")]:
        assert process.communicate(timeout=60) == ("", "")
    assert users(log.read_text()) == {"mina": 500, "vera": 500}
    assert log.stat().st_mode & 0o777 == 0o600


def test_a_pipe_has_every_entry_at_exit_though_the_engine_is_never_closed():
    out, err = start("/dev/stderr", "mina").communicate(timeout=60)
    assert (out, users(err)) == ("", {"mina": 500})


def test_a_full_disk_fails_no_check_and_is_not_reported_on_standard_output():
    process = start("/dev/full", "mina")
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (0, "")
    assert "cannot write the decision log" in err
    assert "lines=500" in err


@pytest.mark.anyio
async def test_close_flushes_and_lets_go_of_a_pipe_and_the_engine_opens_it_again(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        engine = AsyncEngine(SHIPPED, decision_log=fifo)
        for user in ("mina", "vera"):
            await engine.check(Caller(user), "acme", "whoAmI")
            await engine.close()
            assert users(reader.read()) == {user: 1}
            eventually(lambda: reader.read() == b"")  # None while it has a writer
    eventually(lambda: all(thread.name != "decision log" for thread in threading.enumerate()))


def test_a_relative_path_stays_where_it_was_when_the_program_moves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Engine(SHIPPED, decision_log="decisions.log") as engine:
        engine.close()
        monkeypatch.chdir(tmp_path.parent)
        engine.check(Caller("mina"), "acme", "whoAmI")
        with pytest.raises(InvalidRequest):
            engine.check(Caller("mina", scopes=["a", 1]), "acme", "whoAmI")
    assert users((tmp_path / "decisions.log").read_text()) == {"mina": 1}


def test_a_log_that_cannot_be_kept_is_refused_at_the_start(tmp_path):
    for log, words in (("", "empty"), ("-", "standard output")):
        with pytest.raises(ValueError, match=words):
            Engine(SHIPPED, decision_log=log)
    with pytest.raises(RolegateError, match=r"cannot write the decision log .*No such file"):
        Engine(SHIPPED, decision_log=tmp_path / "no" / "decisions.log")
