"""Finds and runs the servers that are not rolegate."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import psutil

from tests.support.processes import ROOT, clean_env, eventually


class NotInstalled(Exception):
    pass


def find(name):
    """The program that the variable NAME gives, or else the one on PATH."""
    if found := shutil.which(os.environ.get(name.upper(), name)):
        return found
    raise NotInstalled(f"`{name}` is not on PATH, and {name.upper()} does not name it")


def output(*command, **variables):
    return subprocess.check_output(command, text=True, env=clean_env(**variables))


@contextmanager
def running(command, port, home, **variables):
    """Gives the id of the process that listens, which a launcher such as npm's is not."""
    log = home / "server.log"
    with log.open("wb") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, env=clean_env(**variables), stdout=file, stderr=file
        )

    main = psutil.Process(process.pid)

    def listener():
        assert process.poll() is None, log.read_text()
        for member in (main, *main.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                sockets = member.net_connections("tcp")
                if any(s.status == psutil.CONN_LISTEN and s.laddr.port == port for s in sockets):
                    return member.pid
        return None

    try:
        yield eventually(listener, 300)
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in main.children(recursive=True):
                child.kill()
        process.kill()
        process.wait()
