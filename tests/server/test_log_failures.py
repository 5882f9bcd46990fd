"""No log stops or fails a check, and every line is either written whole or counted as lost."""

import fcntl
import json
import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest
import structlog

from rolegate.app.logs.line_writer import BUFFER_BYTES, LineWriter
from tests.support.forked import Forked
from tests.support.metrics import scrape
from tests.support.policies import edit
from tests.support.processes import Server, eventually
from tests.support.rpc import call, verdict
from tests.support.services import health

METRICS = ("--metrics", "127.0.0.1:0")
LOST = ("rolegate_decision_log_lost_total",)
BULKY = {"caller": {"user": "é" * 250}, "workspace": "acme", "tool": "whoAmI"}
FLOOD = 4000  # such checks, whose lines are more than a buffer and a pipe hold


def ask(client, user):
    """One check, and so one line. A tool that takes an address may need two."""
    return verdict(client, user, tool="whoAmI")


def flood(client):
    for _ in range(FLOOD // 1000):
        assert len(call(client, "BatchCheckInvoke", checks=[BULKY] * 1000).results) == 1000


class Fifo:
    """It is read only when a test says so."""

    def __init__(self, path):
        self.path, self._data, self._reader = path, b"", None
        os.mkfifo(path)

    def open(self):
        self._reader = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        return self

    def close(self):
        if self._reader is not None:
            os.close(self._reader)
        self._reader = None

    def read(self):
        """All that it has ever given."""
        with suppress(BlockingIOError):
            while data := os.read(self._reader, 2**20):
                self._data += data
        return self._data

    def wait_for_lines(self, count):
        os.set_blocking(self._reader, True)
        eventually(lambda: self._data or self._read_once())  # it may have no writer yet
        while self._data.count(b"\n") < count:
            assert self._read_once()
        os.set_blocking(self._reader, False)
        return self._data.splitlines()

    def _read_once(self):
        self._data += (data := os.read(self._reader, 2**20))
        return data


@pytest.fixture
def fifo(tmp_path):
    fifo = Fifo(tmp_path / "fifo")
    yield fifo
    fifo.close()


@contextmanager
def room_in_files(server, size):
    """Like a full disk, this cuts one write short and fails the rest."""
    process = psutil.Process(server.process.pid)
    before = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (size, before[1]))
    yield
    process.rlimit(psutil.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.soak(gate=True))])
def test_with_nobody_reading_its_output_the_service_answers_and_stops(tmp_path, fifo, workers):
    server = Server(tmp_path)
    flags = ("--listen", server.address, "--state", server.state, "--workers", workers)
    process = Forked(["serve", *flags, "--decision-log", "-"], server.env, fifo.open().path)
    try:
        eventually(lambda: b"grpcurl" in fifo.read(), 60)
        (listening,) = (line for line in fifo.read().splitlines() if b"listening" in line)
        server.address = json.loads(listening)["address"]
        with server.client() as client:
            flood(client)
            assert (ask(client, "mina"), health(server)) == ("allowed", "SERVING")
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    finally:
        process.kill()
    assert fifo.read().endswith(b"}\n")


def test_a_fifo_may_lack_a_reader_stall_and_close_and_each_lost_line_is_counted(serve, fifo):
    server = serve("--decision-log", fifo.path, *METRICS)
    client = server.client()
    flood(client)
    lost = scrape(server)[LOST]
    assert ask(client, "mina") == "allowed"  # the flood has left room for others
    lines = fifo.open().wait_for_lines(FLOOD + 1 - lost)
    assert json.loads(lines.pop())["caller"] == {"user": "mina"}
    assert {json.loads(line)["tool"] for line in lines} == {"whoAmI"}
    assert BUFFER_BYTES * 3 / 4 <= len(fifo.read()) <= BUFFER_BYTES
    (report,) = eventually(lambda: server.events("decision log lines lost"))
    assert report["lines"] == lost == FLOOD - len(lines)

    fifo.close()
    assert ask(client, "mina") == "allowed"
    eventually(lambda: scrape(server)[LOST] == lost + 1)

    fifo.open()
    flood(client)
    assert server.stop() == 0
    total = server.events("decision log lines lost")[-1]["total"]
    assert total + len([json.loads(line) for line in fifo.read().splitlines()]) == 2 * FLOOD + 2


@pytest.mark.anyio
async def test_a_full_disk_under_the_services_log_fails_no_check_and_no_watch(serve, policies):
    server = serve("--policies", policies, *METRICS)
    eventually(lambda: "grpcurl" in server.log())
    async with server.async_client() as client:
        changes = client.watch()
        await anext(changes)
        with room_in_files(server, len(server.log()) + 10):
            edit(policies / "roles.csv", "vera, role:Viewer", "vera, role:Member")
            assert verdict(server.client(), "vera") == "allowed"
            assert (await anext(changes)).users == ["vera"]
            lost = scrape(server)["rolegate_log_lost_total",]
    assert server.stop() == 0
    assert len(server.events("stopping")) == 1
    assert [report["lines"] for report in server.events("service log lines lost")] == [lost]


def test_a_torn_decision_does_not_spoil_the_next_whoever_tore_it(serve, tmp_path):
    log, earlier = tmp_path / "decisions.log", '{"torn by an earlier run' + " " * 2**20
    log.write_text(earlier)
    server = serve("--decision-log", log, *METRICS)
    client = server.client()
    ask(client, "mina")
    with room_in_files(server, log.stat().st_size + 5):
        assert [ask(client, "mina") for _ in "12"] == ["allowed"] * 2
    ask(client, "olga")
    with log.open("a") as another_worker:
        another_worker.write('{"ti')
    ask(client, "vera")

    lines = log.read_text().splitlines()
    assert lines[::2] == [earlier, '{"tim', '{"ti']
    assert [json.loads(line)["caller"]["user"] for line in lines[1::2]] == ["mina", "olga", "vera"]
    assert scrape(server)[LOST] == server.events("decision log lines lost")[0]["lines"] == 2


def test_lines_wait_for_the_reader_of_a_fifo_that_replaces_the_file(tmp_path):
    path = tmp_path / "log"
    writer = LineWriter("log", str(path), structlog.get_logger())
    path.unlink()
    fifo = Fifo(path)
    writer.follow_rotation()
    writer.write(b"kept\n")
    fifo.open()
    writer.follow_rotation()
    assert fifo.wait_for_lines(1) == [b"kept"]
    fifo.close()


@pytest.mark.parametrize("kind", ["socket", "terminal"])
def test_an_inherited_stream_that_is_not_read_stays_blocking_and_holds_up_nobody(kind):
    ends = pty.openpty() if kind == "terminal" else [end.detach() for end in socket.socketpair()]
    losses = []
    with open(ends[0], "rb"), open(ends[1], "w") as stream:
        writer = LineWriter("log", stream, structlog.get_logger())
        writer.count_losses(losses.append)
        for _ in range(3):
            writer.write((b"x" * 1023 + b"\n") * (BUFFER_BYTES // 1024))
        assert sum(losses) >= BUFFER_BYTES // 1024
        assert os.get_blocking(stream.fileno())


WORKER = """
import sys, structlog
from rolegate.app.logs import line_writer

line_writer._LAST_WAIT = 60
log = structlog.get_logger()
writers = [line_writer.LineWriter("log", stream, log) for stream in (sys.stdout, sys.stderr)]
print("ready", flush=True)
sys.stdin.read()
for size in [100, 9000] * 150:
    for writer, letter in zip(writers, sys.argv[1]):
        writer.write(letter.encode() * size + b"\\n")
for writer in writers:
    writer.finish()
"""


@pytest.mark.soak(gate=True)
@pytest.mark.parametrize("kind", ["pipe", "file"])
def test_long_lines_of_several_workers_and_logs_do_not_mix(tmp_path, fifo, kind):
    path = fifo.open().path if kind == "pipe" else tmp_path / "log"
    read = fifo.read if kind == "pipe" else path.read_bytes
    with path.open("ab") as out:
        streams = {"stdin": subprocess.PIPE, "stdout": out, "stderr": out}
        workers = [
            subprocess.Popen([sys.executable, "-c", WORKER, x], **streams) for x in ("ab", "cd")
        ]
    eventually(lambda: read().count(b"ready") == 2)
    for worker in workers:
        worker.stdin.close()
    eventually(lambda: read() and all(worker.poll() == 0 for worker in workers))
    expected = [bytes([letter]) * size for letter in b"abcd" for size in [100, 9000] * 150]
    assert sorted(read().splitlines()[2:]) == sorted(expected)


@pytest.mark.soak(gate=True)
def test_a_worker_that_is_stuck_in_its_turn_silences_no_other(serve, fifo):
    server = serve("--decision-log", fifo.open().path)
    with fifo.path.open("wb") as stuck:
        fcntl.lockf(stuck, fcntl.LOCK_EX)
        assert ask(server.client(), "mina") == "allowed"
        assert json.loads(fifo.wait_for_lines(1)[0])["allowed"]


def test_a_line_that_is_logged_as_python_ends_does_not_keep_the_process_alive():
    """asyncio logs then, for a task that is still pending, and no thread can start any more."""
    program = """
import asyncio
from rolegate.server.telemetry.logs import configure_logs

configure_logs("info")
loop = asyncio.new_event_loop()
loop.create_task(asyncio.Event().wait())
loop.run_until_complete(asyncio.sleep(0))
raise SystemExit(2)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=30)
    assert ended.returncode == 2
