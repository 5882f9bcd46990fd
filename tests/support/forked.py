"""Starts the `rolegate` command by forking a process that has already imported its code.

Imports are most of what a start costs, and the tests start hundreds of processes.
"""

import gc
import multiprocessing
import os
import subprocess
import sys

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "rolegate.cli",
        "rolegate.server.main",
        "rolegate.mcp.proxy.serving",
        "alembic.command",
        "casbin_sqlalchemy_adapter",
        "psycopg",
        "sqlalchemy.dialects.postgresql",
        "sqlalchemy.dialects.sqlite",
    ]
)


class Forked:
    """Like `subprocess.Popen`. Both of its outputs are appended to the file `log`."""

    def __init__(self, arguments, env, log):
        log.touch()
        self._process = _FORKS.Process(target=_main, args=(list(map(str, arguments)), env, log))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("rolegate", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()


def _main(arguments, env, log):
    from rolegate.cli import main

    gc.freeze()  # or a collection would copy every page that the fork shares
    os.environ.clear()
    os.environ.update(env)
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115  (the old one may think it can seek)
    sys.argv = ["rolegate", *arguments]
    main()
