"""A lean MCP client. The SDK's would cost more than what it measures, and take one of the cores.

A request is encoded before the clock starts, and its answer is parsed after the clock stops.
"""

import asyncio
import json
from itertools import count

from tests.bench.gateway.server import NEW, OLD, VERSION
from tests.bench.oracle import WrongAnswer

LONGEST = 2**24  # bytes in a line
_INFO = {"name": "bench", "version": "1"}
_META = {
    VERSION: NEW,
    "io.modelcontextprotocol/clientInfo": _INFO,
    "io.modelcontextprotocol/clientCapabilities": {},
}


class Client:
    """A subclass has `frame`, which gives the bytes to send, and `send`, which gives the body."""

    def __init__(self, revision):
        self.revision = revision
        self._ids = count(1)

    async def start(self, capabilities=()):
        if self.revision == NEW:
            found = (await self.ask("server/discover"))["supportedVersions"]
        else:
            hello = {
                "protocolVersion": OLD,
                "capabilities": dict(capabilities),
                "clientInfo": _INFO,
            }
            found = [(await self.ask("initialize", **hello))["protocolVersion"]]
            await self.notify({"jsonrpc": "2.0", "method": "notifications/initialized"})
        if self.revision not in found:
            raise WrongAnswer(f"a server speaks {found}, and not {self.revision}")
        return self

    def request(self, method, **params):
        """Returns the request's id, and what to send."""
        if self.revision == NEW:
            params["_meta"] = _META
        message = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        return message["id"], self.frame(message)

    async def ask(self, method, **params):
        id, request = self.request(method, **params)
        return result(id, await self.send(request))

    async def connect(self, connections):
        """Prepares for that many requests at a time."""

    def close(self):
        """Ends what `connect` began."""


class HttpClient(Client):
    def __init__(self, revision, port, token=None):
        super().__init__(revision)
        self._port = port
        self._idle = []
        self._headers = {
            "Host": f"127.0.0.1:{port}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": revision,
        } | ({"Authorization": f"Bearer {token}"} if token else {})

    async def connect(self, connections):
        self.close()  # since servers close the connections that have been idle for a while
        for _ in range(connections):
            self._idle.append(await asyncio.open_connection("127.0.0.1", self._port, limit=LONGEST))

    def close(self):
        while self._idle:
            self._idle.pop()[1].close()

    def frame(self, message):
        body = _encoded(message)
        headers = self._headers | {"Content-Length": len(body)}
        if self.revision == NEW:
            headers["Mcp-Method"] = message["method"]
            if name := message["params"].get("name"):
                headers["Mcp-Name"] = name
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST /mcp HTTP/1.1\r\n{lines}\r\n".encode() + body

    async def notify(self, message):
        await self.send(self.frame(message))

    async def send(self, request, statuses=(b"20",)):
        if self._idle:
            connection = self._idle.pop()
        else:
            connection = await asyncio.open_connection("127.0.0.1", self._port, limit=LONGEST)
        try:
            head, body = await self._exchange(request, *connection)
        except BaseException:
            connection[1].close()
            raise
        self._idle.append(connection)
        if not head[9:].startswith(statuses):
            raise WrongAnswer(f"{head.splitlines()[0].decode()}: {body[:300]}")
        if session := _header(head, b"mcp-session-id"):
            self._headers["Mcp-Session-Id"] = session.decode()
        return body

    async def _exchange(self, request, reader, writer):
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        if length := _header(head, b"content-length"):
            body = await reader.readexactly(int(length))
        else:
            chunks = []
            while size := int(await reader.readline(), 16):
                chunks.append((await reader.readexactly(size + 2))[:-2])
            await reader.readline()
            body = b"".join(chunks)
        return head, body


class StdioClient(Client):
    """Sends one request at a time."""

    def __init__(self, revision, process):
        super().__init__(revision)
        self._process = process

    def frame(self, message):
        return _encoded(message) + b"\n"

    async def notify(self, message):
        self._process.stdin.write(self.frame(message))

    async def send(self, request):
        self._process.stdin.write(request)
        while b'"method":"notifications/' in (line := await self._process.stdout.readline())[:60]:
            pass
        return line


def result(id, body):
    """Returns the result in a body, which is JSON or an event stream. Raises WrongAnswer."""
    texts = [body]
    if not body.startswith(b"{"):
        texts = [line[5:] for line in body.splitlines() if line.startswith(b"data:")]
    for message in (json.loads(text) for text in texts if text.strip()):
        if message.get("id") == id and "result" in message:
            return message["result"]
    raise WrongAnswer(f"request {id} has no result in {body[:300]}")


def _encoded(message):
    return json.dumps(message, ensure_ascii=False, separators=(",", ":")).encode()


def _header(head, name):
    start = head.lower().find(b"\r\n%b:" % name)
    return head[start + len(name) + 3 :].partition(b"\r\n")[0].strip() if start >= 0 else None
