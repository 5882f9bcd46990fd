"""A real PostgreSQL on loopback, in a folder of its own."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg


def binaries():
    """The folder with initdb and pg_ctl, or None."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = debian[-1] if debian else shutil.which("initdb")
    return Path(initdb).resolve().parent if initdb else None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Postgres:
    def __init__(self):
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._home = Path(tempfile.mkdtemp(prefix="rolegate-pg-"))
        self._data = self._home / "data"
        self.port = free_port()

    def __enter__(self):
        if self._user:
            shutil.chown(self._home, self._user)
        self._run("initdb", "-U", "rolegate", "-A", "trust", "-E", "UTF8", "--locale=C", "-N")
        self.start()
        return self

    def __exit__(self, *_):
        with suppress(subprocess.CalledProcessError):
            self.stop()
        shutil.rmtree(self._home, ignore_errors=True)

    def start(self):
        settings = f"-h 127.0.0.1 -p {self.port} -k {self._home} -c fsync=off"
        self._run("pg_ctl", "-w", "-l", self._home / "log", "-o", settings, "start")

    def stop(self):
        self._run("pg_ctl", "-w", "-m", "fast", "stop")

    def processes(self):
        main = psutil.Process(int((self._data / "postmaster.pid").read_text().split()[0]))
        return [main, *main.children()]

    @contextmanager
    def hung(self):
        """Connections stay open, and nothing answers."""
        self.processes()[0].suspend()
        stopped = self.processes()
        self._signal(stopped, signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(stopped, signal.SIGCONT)

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://rolegate@127.0.0.1:{self.port}/{name}"

    def _signal(self, processes, number):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _run(self, name, *arguments):
        command = [binaries() / name, "-D", self._data, *arguments]
        subprocess.run(command, user=self._user, cwd=self._home, check=True, capture_output=True)
