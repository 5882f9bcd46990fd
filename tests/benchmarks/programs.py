"""Finds and runs the servers that are not rolegate."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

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
    """Gives the process id, once the port takes connections."""
    log = home / "server.log"
    with log.open("wb") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, env=clean_env(**variables), stdout=file, stderr=file
        )

    def listening():
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(listening, 300)
        yield process.pid
    finally:
        process.kill()
        process.wait()
