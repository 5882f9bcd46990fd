"""The proxy's pipes: to a client on stdio, to its own log, and to an upstream command."""

import asyncio
import json
import logging
import os
import select
import subprocess
import sys

import pytest
from mcp import types

from rolegate.cli.shared.plain_log import PlainLog
from rolegate.mcp.proxy.upstream.connection import Connection, Request
from rolegate.mcp.proxy.upstream.repair import _dumped, _model, fitted
from rolegate.mcp.proxy.upstream.settings import UpstreamSettings
from tests.mcp.support import NEW, OLD
from tests.support.processes import eventually

pytestmark = pytest.mark.anyio

LARGEST = 200_000
ECHO = f"""
import asyncio, uvloop
from rolegate.mcp.proxy.transport import stdio

async def handle(ctx):
    print("a stray line")
    if ctx.method == "wait":
        await asyncio.Event().wait()
    return dict(ctx.params or {{}})

uvloop.run(stdio.serve(handle, largest_message={LARGEST}))
"""
CLIENT = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": {"name": "", "version": ""}}


def line(id, method, **params):
    message = {"jsonrpc": "2.0", "method": method, "params": params} | ({"id": id} if id else {})
    return json.dumps(message).encode() + b"\n"


def test_a_client_on_stdio_outlives_its_own_bad_messages():
    def ask(*lines):
        writing.write(b"".join(lines))
        writing.flush()
        return json.loads(process.stdout.readline())

    reading, pipe = os.pipe()
    pipes = {"stdin": reading, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen([sys.executable, "-u", "-c", ECHO], **pipes) as process,
        open(pipe, "wb") as writing,
    ):
        assert ask(line(1, "echo"))["error"]["code"] == types.INVALID_PARAMS
        assert "result" in ask(b"\n", b"not JSON\n", line(2, "initialize", **CLIENT))
        # It is refused before its end has come.
        assert "over the limit" in ask(line(3, "echo", a="x" * LARGEST)[:-1])["error"]["message"]
        large = {"a": "x" * (LARGEST - 100)}
        assert ask(b"\n", line(4, "echo", **large))["result"] == large
        envelope = {types.PROTOCOL_VERSION_META_KEY: NEW}
        assert ask(line(5, "echo", _meta=envelope))["error"]["code"] == types.INVALID_REQUEST
        cancel = line(None, "notifications/cancelled", requestId=6)
        assert ask(line(6, "wait"), cancel, line(7, "wait"), line(8, "ping"))["id"] == 8
        # A shell may share it. uvloop changes the mode for an instant as it starts to watch.
        assert eventually(lambda: os.get_blocking(reading))
        writing.close()
        assert [json.loads(each)["id"] for each in process.stdout] == [7]
    os.close(reading)
    assert process.returncode == 0


def test_a_log_that_nobody_reads_loses_lines_and_says_so(monkeypatch):
    reading, writing = os.pipe()
    with open(reading) as reader, open(writing, "w") as stream:
        monkeypatch.setattr(sys, "__stderr__", stream)
        log = PlainLog()
        for _ in range(6000):
            log.emit(logging.makeLogRecord({"msg": "x" * 1000}))
        assert "lines of this log were lost" in next(each for each in reader if each[0] != "x")
        log._writer.close()


NOISY = """
import subprocess, threading, warnings
from rolegate.app.logs.stray_output import stderr_for_children
from rolegate.cli.shared.plain_log import plain_log

class Faulty:
    def __del__(self):
        raise ValueError("in a finalizer")

def child(script):
    subprocess.run(["sh", "-c", script + " >&2"], stderr=stderr_for_children(), check=True)

with plain_log():
    child("seq 50000")
    warnings.warn("a warning " * 1000)
    Faulty()
    (thread := threading.Thread(target=int, args=["in a thread"])).start()
    thread.join()
    child("printf 'last words'")
    print("done", flush=True)
"""


def test_an_unread_standard_error_stops_neither_a_child_nor_a_library_and_loses_nothing():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NOISY], **pipes) as process:
        try:
            assert select.select([process.stdout], [], [], 30)[0]
            written = process.stderr.read()
        finally:
            process.kill()
    assert [int(each) for each in written.splitlines() if each.isdigit()] == [*range(1, 50_001)]
    for words in ("a warning", "in a finalizer", "in a thread", "last words\n"):
        assert words in written


async def test_a_call_that_is_cancelled_while_the_pipe_is_full_is_never_sent(tmp_path):
    go, heard = tmp_path / "go", tmp_path / "heard"
    script = f"until [ -e {go} ]; do sleep 0.02; done; cat > {heard}"
    connection = Connection(UpstreamSettings(["sh", "-c", script]), print, None)
    await connection.open()
    try:
        connection.start(Request("first", {"a": "x" * 2**20}))
        second = connection.start(Request("second"))
        await asyncio.sleep(0)
        second.close()
        go.touch()
        await connection.notify("last")
    finally:
        await connection.close()
    methods = [json.loads(each)["method"] for each in heard.read_text().splitlines()]
    assert [each for each in methods if each != "notifications/cancelled"] == ["first", "last"]


@pytest.mark.parametrize("version", [OLD, NEW])
@pytest.mark.parametrize(
    "result",
    [
        {"content": []},
        {"content": [{"type": "text", "text": "a"}], "isError": True, "resultType": "complete"},
        {"content": [{"type": "text", "text": "a"}], "structuredContent": {"b": None}},
        {"content": [{"type": "text", "text": "a", "unknown": 1}], "unknown": 1},
    ],
)
def test_a_text_result_comes_out_as_the_sdks_model_would_give_it(version, result):
    done = {"resultType": "complete"}
    by_model = _dumped(_model("tools/call", version), result | done)
    assert fitted("tools/call", version, result) | done == by_model | done
