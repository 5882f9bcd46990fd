"""Many people at one gateway: their upstreams' memory, and their shares of a shared upstream."""

import asyncio
import re
import subprocess
import sys
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil
import pytest

from rolegate.mcp.proxy import pool
from rolegate.mcp.proxy.relay import MOST_SHARED_CALLS
from rolegate.mcp.proxy.settings import Person, Pooling
from rolegate.mcp.proxy.upstream import memory
from rolegate.mcp.proxy.upstream.reconnect import Upstream
from rolegate.mcp.proxy.upstream.settings import MEBIBYTE, UpstreamError, UpstreamSettings
from tests.bench.gateway import relays
from tests.bench.gateway.client import HttpClient
from tests.gateway.support import Gateway, new_key
from tests.mcp.proxies import Backend
from tests.mcp.support import NEW, both_revisions, until

pytestmark = pytest.mark.anyio


def test_a_commands_memory_includes_its_children():
    child = "import sys; held = b'x' * 50 * 2**20; print(flush=True); sys.stdin.read()"
    command = ["sh", "-c", f'"{sys.executable}" -S -c "{child}"; exit']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        assert 50 < memory.memory_of(shell.pid) / MEBIBYTE < 100
    assert memory.memory_of(shell.pid) == 0


@pytest.mark.parametrize(
    ("line", "file"), [("0::/a/b", "a/memory.max"), ("4:memory:/a", "memory/memory.limit_in_bytes")]
)
def test_a_containers_limit_counts_as_the_memory(tmp_path, monkeypatch, line, file):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "memory").mkdir()
    for name, text in {"own": f"1:cpu:/\n{line}", "a/b/memory.max": "max", file: "4096\n"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert memory.total_memory() == 4096


class Servers:
    """Two servers whose upstreams take 10 of 100 bytes each, and never start a process."""

    def __init__(self):
        limit = pool.MemoryLimit()
        limit.most = 100
        self.pools = [pool.PerUserPool(Pooling(), self._start, limit) for _ in range(2)]
        for each in self.pools:
            each.first_size = 10

    def _start(self, person, options):
        upstream = Upstream(UpstreamSettings(["unused"]), options, private=False)
        return pool.CallerSession(upstream, SimpleNamespace(prefix=""))

    async def lease(self, user, server=0):
        client = SimpleNamespace(person=Person(user, "acme"), session=None, modern=True)
        client.capabilities, client.can_answer = {}, lambda method: False
        return await self.pools[server].lease(client)


@pytest.fixture
async def servers():
    yield (made := Servers())
    for each in made.pools:
        await each.aclose()


async def test_at_the_memory_limit_the_oldest_idle_upstream_of_any_server_goes(servers):
    sessions = [await servers.lease(user) for user in "abcdefghij"]
    with sessions[0]:
        await servers.lease("k", server=1)
    assert [each.is_dropped for each in sessions] == [False, True] + [False] * 8


async def test_if_busy_upstreams_hold_the_memory_no_other_starts(servers):
    with ExitStack() as busy:
        for user in "abcdefghij":
            busy.enter_context(await servers.lease(user))
        with pytest.raises(UpstreamError, match="half of the memory"):
            await servers.lease("k")


async def test_an_upstream_that_grows_costs_only_its_own_person(servers, monkeypatch):
    monkeypatch.setattr(pool, "_MEASURE_EVERY", 0.01)
    *others, hog = [await servers.lease(user) for user in "abh"]
    with hog:
        hog.upstream.memory = lambda: 200
        await until(lambda: hog.memory == 200)
        others.append(await servers.lease("c"))
        with pytest.raises(UpstreamError, match="half of the memory"):
            await servers.lease("h", server=1)
    hog.upstream.memory = lambda: 201
    await until(lambda: hog.is_dropped)
    assert not any(each.is_dropped for each in others)


async def test_others_wait_for_only_a_few_of_one_persons_calls_at_a_shared_server(tmp_path):
    backend = Backend(tmp_path)
    backend.script({"tools/call": None})
    servers = {"crm": {"command": backend.command, "shared": True}}
    with Gateway(tmp_path, servers=servers) as gateway, ExitStack() as stack:
        port, calls = int(gateway.url.rpartition(":")[2]), []
        mina, vera = (HttpClient(NEW, port, gateway.key(user)) for user in ("mina", "vera"))

        async def call(client, total):
            asking = client.ask("tools/call", name="crm_listContacts", arguments={})
            calls.append(asyncio.create_task(asking))
            stack.callback(calls[-1].cancel)
            await until(lambda: len(backend.read("tools/call")) >= total)

        await call(vera, 1)
        for count in range(1, MOST_SHARED_CALLS + 4):
            await call(mina, 1 + min(count, MOST_SHARED_CALLS))
        await call(vera, MOST_SHARED_CALLS + 2)
        assert len(backend.read("tools/call")) == MOST_SHARED_CALLS + 2
        calls[1].cancel()
        await until(lambda: len(backend.read("tools/call")) == MOST_SHARED_CALLS + 3)
        stack.close()
        await asyncio.wait(calls)


@pytest.mark.soak
@both_revisions
@pytest.mark.parametrize("at_url", [False, True])
async def test_200_people_with_three_windows_each_keep_their_upstreams(tmp_path, revision, at_url):
    people = [f"person{number}" for number in range(200)]
    catalog = '[permissions]\nuse = "Use"\n[tools]\n"s/tool0" = { requires = ["use"] }\n'
    roles = "p, role:User, *, use\n" + "".join(f"g, {one}, role:User, acme\n" for one in people)

    async def work(token):
        with closing(HttpClient(revision, port, token)) as window:
            await window.start()
            assert len((await window.ask("tools/list"))["tools"]) == 2
            for _ in range(3):
                result = await window.ask("tools/call", name="s_tool0", arguments={"text": "hi"})
                assert result["content"][0]["text"] == "hi"

    with ExitStack() as stack:
        server = {"command": [*relays.SERVER, "1"]}
        if at_url:
            server = {"url": stack.enter_context(relays.at_url(tmp_path, 1))}
        gateway = Gateway(tmp_path, catalog=catalog, roles=roles, servers={"s": server})
        port = int(stack.enter_context(gateway).url.rpartition(":")[2])
        with gateway.engine() as engine:
            tokens = [new_key(engine, person) for person in people]
        process = psutil.Process(gateway.process.pid)
        await asyncio.gather(*map(work, tokens * 3))
        first = await connections(gateway), {child.pid for child in process.children()}
        await asyncio.gather(*map(work, tokens * 3))
        assert (await connections(gateway), {child.pid for child in process.children()}) == first
        assert first[0] in (200, 201)  # one more may list for those who have none yet


async def connections(gateway):
    async with gateway.http() as http:
        metrics = (await http.get("/metrics")).text
    return float(re.search(r'rolegate_proxy_upstreams{server="s"} (.*)', metrics)[1])
