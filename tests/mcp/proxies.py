"""`rolegate proxy` as a process."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

from tests.mcp.support import FRONTEND_TOKEN
from tests.support.processes import ROLEGATE, ROOT, clean_env, eventually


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
    return ["proxy", "--server", service.address, "--workspace", "acme"]


@contextmanager
def http_proxy(service, home, *arguments, **variables):
    """Gives its URL. It must stop cleanly."""
    log = home / "proxy.log"
    command = [*ROLEGATE, *proxy_flags(service), "--http", "127.0.0.1:0", *map(str, arguments)]
    env = clean_env(ROLEGATE_FRONTEND_TOKEN=FRONTEND_TOKEN, **variables)
    with log.open("w") as file, subprocess.Popen(command, env=env, stderr=file) as process:

        def serving():
            assert process.poll() is None, log.read_text()
            return re.search(r"Serving (\S+)\n", log.read_text())

        try:
            yield eventually(serving, 60)[1]
        finally:
            process.terminate()
            try:
                assert process.wait(30) == 0, log.read_text()
            finally:
                process.kill()
