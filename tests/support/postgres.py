"""A real PostgreSQL, its standby and pgbouncer, on loopback and in folders of their own."""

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

from tests.support.needs import need
from tests.support.processes import eventually
from tests.support.templates import created_in_postgresql


def binaries():
    """The folder with initdb and pg_ctl, or None."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = debian[-1] if debian else shutil.which("initdb")
    return Path(initdb).resolve().parent if initdb else None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


# PostgreSQL and pgbouncer refuse to run as root.
_USER = "nobody" if os.geteuid() == 0 else None


def _new_home():
    home = Path(tempfile.mkdtemp(prefix="rolegate-pg-"))
    if _USER:
        shutil.chown(home, _USER)
    return home


@contextmanager
def pgbouncer(postgres):
    """Gives the port of a pooler in transaction mode, which deals its sessions in turn."""
    found = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    program, home, port = need(found, "pgbouncer is not installed"), _new_home(), free_port()
    (home / "users").write_text('"rolegate" ""\n')
    (home / "ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = trust\nauth_file = {home}/users\n"
        "pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\n"
    )
    with subprocess.Popen([program, "-q", home / "ini"], user=_USER) as process:
        try:
            eventually(lambda: _listens(port))
            yield port
        finally:
            process.kill()
            shutil.rmtree(home, ignore_errors=True)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Postgres:
    """With a `primary`, it is a standby that streams from it."""

    def __init__(self, primary=None):
        self._primary = primary
        self._home = _new_home()
        self._data = self._home / "data"
        self.port = free_port()

    def __enter__(self):
        if self._primary:
            source = self._primary.url("postgres")
            self._run("pg_basebackup", "-d", source, "-R", "-N", "--checkpoint=fast")
        else:
            self._run("initdb", "-U", "rolegate", "-A", "trust", "-E", "UTF8", "--locale=C", "-N")
        self.start()
        return self

    def __exit__(self, *_):
        with suppress(subprocess.CalledProcessError):
            self.stop()
        shutil.rmtree(self._home, ignore_errors=True)

    def start(self):
        settings = f"-h 127.0.0.1 -p {self.port} -k {self._home} -c fsync=off"
        settings += " -c autovacuum=off"  # it would visit the database of every earlier test
        settings += " -c wal_level=logical -c wal_retrieve_retry_interval=50"
        self._run("pg_ctl", "-w", "-l", self._home / "log", "-o", settings, "start")

    def stop(self):
        self._run("pg_ctl", "-w", "-m", "fast", "stop")

    def promote(self):
        self._run("pg_ctl", "-w", "promote")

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
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        created_in_postgresql.add(self.url(name))
        return self.url(name)

    def url(self, name):
        return f"postgresql://rolegate@127.0.0.1:{self.port}/{name}"

    def _signal(self, processes, number):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _run(self, name, *arguments):
        command = [binaries() / name, "-D", self._data, *arguments]
        subprocess.run(command, user=_USER, cwd=self._home, check=True, capture_output=True)
