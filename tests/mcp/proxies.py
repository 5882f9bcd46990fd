"""`rolegate proxy` as a process."""

import json
import re
import signal
import sys
from contextlib import contextmanager

from tests.mcp.support import FRONTEND_TOKEN
from tests.support.forked import Forked
from tests.support.processes import ROOT, clean_env, eventually


class Backend:
    """The command for backend.py, and what it has read."""

    def __init__(self, home):
        self._log = home / "backend.jsonl"
        self._log.touch()
        self.command = [sys.executable, "-I", str(ROOT / "tests/mcp/backend.py"), str(self._log)]

    @contextmanager
    def slow_to_start(self):
        hold = self._log.with_suffix(".jsonl.hold")
        hold.touch()
        try:
            yield
        finally:
            hold.unlink()

    def forget(self):
        self._log.write_text("")

    def read(self, method):
        whole_lines = self._log.read_text().split("\n")[:-1]
        return [m for m in map(json.loads, whole_lines) if m.get("method") == method]


def proxy_flags(service):
    """With no service, the caller adds --embed."""
    return ["proxy", *(["--server", service.address] if service else []), "--workspace", "acme"]


@contextmanager
def http_proxy(service, home, *arguments, **variables):
    """Gives its URL. It must stop cleanly."""
    log = home / "proxy.log"
    log.write_text("")
    command = [*proxy_flags(service), "--http", "127.0.0.1:0", *arguments]
    env = clean_env(ROLEGATE_FRONTEND_TOKEN=FRONTEND_TOKEN, **variables)
    process = Forked(command, env, log)

    def serving():
        assert process.poll() is None, log.read_text()
        return re.search(r"Serving (\S+)\n", log.read_text())

    try:
        yield eventually(serving, 60)[1]
    finally:
        process.send_signal(signal.SIGTERM)
        try:
            assert process.wait(30) == 0, log.read_text()
        finally:
            process.kill()
