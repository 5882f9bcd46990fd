"""Starts the `rolegate` command by forking a process that has already imported its code.

Imports are most of what a start costs, and the tests start hundreds of processes.
"""

import gc
import multiprocessing
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

# The command never imports these, or (for the migrations) only Alembic can.
_NOT_PRELOADED = ("__main__", "fastmcp", "testing", "migrations.")


def _modules_of_rolegate():
    package = Path(find_spec("rolegate").origin).parent
    for file in sorted(package.rglob("*.py")):
        name = ".".join(file.relative_to(package.parent).with_suffix("").parts)
        if not any(word in name for word in _NOT_PRELOADED):
            yield name.removesuffix(".__init__")


_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *_modules_of_rolegate(),
        # Libraries that are imported on first use.
        "alembic.command",
        "anyio._backends._asyncio",
        "casbin_sqlalchemy_adapter",
        "httpcore2",
        "psycopg",
        "sqlalchemy.dialects.postgresql",
        "sqlalchemy.dialects.sqlite",
        "uvicorn.protocols.http.auto",
        "uvicorn.protocols.http.h11_impl",
        "uvicorn.protocols.websockets.auto",
        "uvloop",
    ]
)


class Forked:
    """Like `subprocess.Popen`. It appends stdout to the file `log`, and stderr to `errors or log`.

    The process ends without the interpreter's own shutdown, so `atexit` handlers do not run.
    """

    def __init__(self, arguments, env, log, errors=None):
        log.touch()
        outputs = {1: log, 2: errors or log}
        self._process = _FORKS.Process(target=_main, args=(list(map(str, arguments)), env, outputs))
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


def _main(arguments, env, outputs):
    from rolegate.cli import main

    gc.freeze()  # or a collection would copy every page that the fork shares
    os.environ.clear()
    os.environ.update(env)
    for stream, path in outputs.items():
        with path.open("ab") as file:
            os.dup2(file.fileno(), stream)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115  (the old one may think it can seek)
    sys.argv = ["rolegate", *arguments]
    main()
