"""`rolegate proxy`, and a server to stand behind it."""

import json
import re
import signal
import sys
from contextlib import aclosing, asynccontextmanager, contextmanager

from mcp.server.lowlevel import Server

from rolegate.client import Caller
from rolegate.mcp.proxy.proxy import Proxy
from rolegate.mcp.proxy.settings import ServerSettings
from rolegate.mcp.proxy.upstream.reconnect import HandshakeOptions
from rolegate.mcp.proxy.upstream.settings import UpstreamSettings
from tests.mcp.support import FRONTEND_TOKEN, connect
from tests.support.forked import Forked
from tests.support.processes import ROOT, clean_env, eventually


class Backend:
    """The command for backend.py, and what it has read."""

    def __init__(self, home):
        self._log = home / "backend.jsonl"
        self._log.touch()
        self.script({})
        self.command = [sys.executable, "-I", str(ROOT / "tests/mcp/backend.py"), str(self._log)]

    @contextmanager
    def slow_to_start(self):
        hold = self._log.with_suffix(".jsonl.hold")
        hold.touch()
        try:
            yield
        finally:
            hold.unlink()

    def script(self, answers):
        """By method or cursor: a result, an error's code (with words and data), "exit", or None."""

        def scripted(answer):
            if isinstance(answer, int):
                return {"reply": {"error": {"code": answer, "message": "No."}}}
            if isinstance(answer, tuple):
                return {
                    "reply": {"error": dict(zip(("code", "message", "data"), answer, strict=False))}
                }
            return answer if answer == "exit" else {"reply": answer and {"result": answer}}

        draft = self._log.with_suffix(".draft")
        draft.write_text(json.dumps({key: scripted(each) for key, each in answers.items()}))
        draft.replace(self._log.with_suffix(".jsonl.script"))

    def forget(self):
        self._log.write_text("")

    def read(self, method):
        whole_lines = self._log.read_text().split("\n")[:-1]
        return [m for m in map(json.loads, whole_lines) if m.get("method") == method]


@asynccontextmanager
async def proxied(gate, revision, *, user="mina", client=(), shared=False, **source):
    """A client of a proxy that runs in this process, as it does on stdio."""
    caller = Caller(user) if isinstance(user, str) else user
    only_client = None if shared else HandshakeOptions()
    proxy = Proxy(gate, workspace="acme", alone=True, local=caller, only_client=only_client)
    proxy.use(
        [ServerSettings(name="", source=UpstreamSettings(**source), pooling=None, roots=True)]
    )
    async with aclosing(proxy):
        await proxy.start()
        async with connected(proxy, revision, **dict(client)) as client:
            yield client


def connected(proxy, revision, **client):
    """Connects the official client to a Proxy in this process."""
    server = Server("proxy")
    server.middleware[:] = [lambda ctx, call_next: proxy.handle(ctx)]
    return connect(server, revision, validate_tool_results=False, **client)


def proxy_flags(service):
    """With no service, the caller adds --embed."""
    return ["proxy", *(["--server", service.address] if service else []), "--workspace", "acme"]


@contextmanager
def http_proxy(service, home, *arguments, **variables):
    """Gives its URL. It must stop cleanly. Arguments that have --http are its only flags."""
    log = home / "proxy.log"
    log.write_text("")
    usual = [*proxy_flags(service), "--http", "127.0.0.1:0"]
    command = ["proxy", *arguments] if "--http" in arguments else [*usual, *arguments]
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
