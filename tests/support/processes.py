"""The real `rolegate` command, and real server processes on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import psutil

from rolegate.client import AsyncClient, Client
from tests.support.forked import Forked

ROOT = Path(__file__).resolve().parents[2]
ROLEGATE = [sys.executable, "-m", "rolegate"]
ADMIN_TOKEN = "admin-token-for-tests-only"


def clean_env(**variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("ROLEGATE_")}
    return inherited | {name: str(value) for name, value in variables.items()}


def rolegate(*arguments, input="", cwd=None, forked=True, **variables):
    """Runs the command to its end. Keywords in capitals are environment variables.

    Pass `forked=False` to test what the interpreter prints as it exits.
    """
    if forked and not (input or cwd or any(name.startswith("PYTHON") for name in variables)):
        return _run_forked(arguments, clean_env(**variables))
    return subprocess.run(
        [*ROLEGATE, *map(str, arguments)],
        input=input,
        cwd=cwd,
        env=clean_env(**variables),
        capture_output=True,
        text=True,
        timeout=100,
    )


def _run_forked(arguments, env):
    with TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = Forked(arguments, env, out, err)
        try:
            status = process.wait(100)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, status, out.read_text(), err.read_text())


def eventually(condition, seconds=20):
    """The first true value of `condition()`. The limit only ends a test that would hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def has_ended(process):
    """For a `psutil.Process`. In a container, nothing may ever collect an orphan."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    """`rolegate serve ARGUMENTS…` on a free port, with its state and log in `home`.

    It serves the shipped policy unless the arguments say where the rules are.
    Pass `forked=False` where the interpreter must be new: for other code, or to measure it.
    """

    def __init__(self, home, *arguments, listen="127.0.0.1:0", forked=True, **variables):
        self._forked = forked
        self._released = "PYTHONPATH" in variables
        self.home = Path(home)
        self.home.mkdir(parents=True, exist_ok=True)
        self.state = self.home / "state"
        self.address = listen
        self.arguments = [str(argument) for argument in arguments]
        if ("--rules", "database") not in pairwise(self.arguments):
            variables = {"ROLEGATE_POLICIES": ROOT / "policies"} | variables
        variables = {"ROLEGATE_ADMIN_TOKEN": ADMIN_TOKEN} | variables
        self.env = clean_env(**{k: v for k, v in variables.items() if v is not None})
        self.process = None
        self._clients = []

    def start(self, seconds=60):
        """After `stop` or `kill`, it starts again at the same address."""
        already = len(self.events("listening"))
        command = ["serve", "--listen", self.address, "--state", str(self.state), *self.arguments]
        if self._forked:
            self._migrate_default_database()
            self.process = Forked(command, self.env, self.home / "server.log")
        else:
            with (self.home / "server.log").open("ab") as log:
                self.process = subprocess.Popen(
                    ROLEGATE + command, env=self.env, stdout=log, stderr=log
                )

        def listening():
            assert self.process.poll() is None, self.log()
            return self.events("listening")[already:]

        self.address = eventually(listening, seconds)[0]["address"]
        return self

    def _migrate_default_database(self):
        # Imported late, since tests/compat imports this module into the code of older releases.
        from tests.support.templates import migrated

        names_one = "--database" in self.arguments or "ROLEGATE_DATABASE" in self.env
        if not names_one and not self.state.exists():
            self.state.mkdir(mode=0o700)
            migrated(f"sqlite:///{self.state}/rolegate.db")

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(how)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def kill(self):
        self.stop(signal.SIGKILL)

    def workers(self):
        children = psutil.Process(self.process.pid).children()
        return [c for c in children if not has_ended(c) and "spawn_main" in str(c.cmdline())]

    def log(self):
        path = self.home / "server.log"
        return path.read_text() if path.exists() else ""

    def events(self, name):
        lines = (line for line in self.log().splitlines() if line[:1] + line[-1:] == "{}")
        return [event for event in map(json.loads, lines) if event.get("event") == name]

    def client(self, token=ADMIN_TOKEN, **settings):
        usual = {"target": self.address, "timeout": 20}
        # Tests fill and read a released service with today's client, which must state no version.
        with patch("rolegate.client.channel.versioned", str) if self._released else nullcontext():
            self._clients.append(Client(token=token, **usual | settings))
        return self._clients[-1]

    def async_client(self, token=ADMIN_TOKEN, **settings):
        return AsyncClient(self.address, token=token, **{"timeout": 20} | settings)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        for client in self._clients:
            client.close()
        if self.process is not None:
            self.stop()
