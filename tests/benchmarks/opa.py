"""Open Policy Agent, over its Data API, with the workload as its data."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

from tests.benchmarks.meter import Contender
from tests.benchmarks.programs import find, output, running
from tests.benchmarks.workload import TOOLS
from tests.support.postgres import free_port

POLICY = Path(__file__).with_suffix(".rego")


class Opa(Contender):
    def __init__(self, workload, pid, port, version):
        self.workload = workload
        self.pid = pid
        self.version = version
        self._port = port
        self._idle = []

    async def check(self, check):
        return await self._query("allow", _input(check))

    async def batch(self, checks):
        return await self._query("batch", [_input(check) for check in checks])

    async def tools(self, asker):
        return await self._query("tools", {"user": asker[0], "workspace": asker[1]})

    def close(self):
        for _, writer in self._idle:
            writer.close()

    async def _query(self, rule, value):
        """On kept connections. An HTTP library would cost more than OPA does, and starve it."""
        if not self._idle:
            self._idle.append(await asyncio.open_connection("127.0.0.1", self._port))
        reader, writer = connection = self._idle.pop()
        body = json.dumps({"input": value})
        writer.write(
            f"POST /v1/data/gate/{rule} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        length = int(head.partition(b"Content-Length:")[2].split()[0])
        answer = json.loads(await reader.readexactly(length))
        self._idle.append(connection)
        return answer["result"]


def _input(check):
    return {name: value for name, value in check._asdict().items() if value is not None}


def _data(workload):
    return {
        "public": {name: True for name, tool in TOOLS.items() if not tool.requires},
        "tools": {name: tool._asdict() for name, tool in TOOLS.items() if tool.requires},
        "workspaces": {
            name: {
                "roles": {role: dict.fromkeys(held, True) for role, held in place.roles.items()},
                "members": {user: vars(member) for user, member in place.members.items()},
            }
            for name, place in workload.workspaces.items()
        },
    }


@asynccontextmanager
async def opa(workload, home, tuned):
    """`tuned` spends memory on speed, so it must not be the OPA that memory is compared with."""
    program, port, data = find("opa"), free_port(), home / "data.json"
    data.write_text(json.dumps(_data(workload)))
    command = [program, "run", "--server", "--addr", f"127.0.0.1:{port}", "--log-level", "error"]
    command += ["--skip-version-check", *(["--optimize-store-for-read-speed"] if tuned else [])]
    with running([*command, POLICY, data], port, home, GOGC=400 if tuned else 100) as pid:
        server = Opa(workload, pid, port, output(program, "version").split()[1])
        try:
            yield server
        finally:
            server.close()
