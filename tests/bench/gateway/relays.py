"""Starts what stands between a client and the server: the gateway, the proxy, or a bridge.

Each bridge runs with its logging off, in the cheapest of its modes that serves the calls.
"""

import asyncio
import json
import shlex
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx2
import psutil

from rolegate.embedded import Engine
from tests.bench.gateway import server
from tests.bench.gateway.client import LONGEST, HttpClient, StdioClient
from tests.bench.gateway.server import NEW, OLD
from tests.bench.meter import Contender
from tests.bench.programs import NotInstalled, find, output, running
from tests.gateway.provider import CLIENT_ID, CLIENT_SECRET, IdentityProvider
from tests.mcp.support import NODE
from tests.support.oauth import App
from tests.support.postgres import free_port
from tests.support.processes import ROLEGATE, clean_env, eventually
from tests.support.rpc import new_key

SERVER = [sys.executable, "-S", server.__file__]
WORKSPACE = "acme"
PLAIN, WITH_PATH, FORBIDDEN = "tool0", "tool1", "tool2"  # for the role Tenth


class Relay(Contender):
    decides = False  # since its answers are checked after a pass

    def __init__(self, pid, port=None, version=None):
        self.pid = pid
        self.port = port
        self.version = version

    def processes(self):
        """Returns its own processes, with any workers, but without the servers behind it."""
        own = []
        for process in super().processes():
            with suppress(psutil.NoSuchProcess):
                if process.cmdline()[: len(SERVER)] != SERVER:
                    own.append(process)
        return own

    async def client(self, revision):
        return await HttpClient(revision, self.port).start()

    def name(self, tool):
        """Returns the name by which a client calls the first server's tool."""
        return tool

    def owe(self, decisions):
        """Tells it how many calls are about to come."""


class Gateway(Relay):
    def __init__(self, pid, port, database, tokens):
        super().__init__(pid, port)
        self._database = database
        self._tokens = tokens
        self._owed = 0

    async def client(self, revision, caller="tenth0"):
        return await HttpClient(revision, self.port, self._tokens.get(caller, caller)).start()

    def name(self, tool, server="s0"):
        return f"{server}_{tool}"

    def owe(self, decisions):
        self._owed += decisions

    async def settle(self):
        """Waits until every call is in the decision log, so that a pass pays for its own rows."""
        with closing(sqlite3.connect(self._database)) as database:
            logged = "SELECT count(DISTINCT call_id) FROM rolegate_decision"
            eventually(lambda: database.execute(logged).fetchone()[0] >= self._owed)


class Bridge(NamedTuple):
    title: str
    program: str  # which `find` looks for
    flags: str  # the port and the server's command follow
    revisions: tuple = (OLD,)


BRIDGES = {
    # On the newer revision, it starts the server for each call, so its older figure is the cheaper.
    "supergateway": Bridge(
        "supergateway",
        "supergateway",
        "--logLevel none --outputTransport streamableHttp --stateful",
    ),
    "npm": Bridge(
        "mcp-proxy (npm)",
        "npm_mcp_proxy",
        "--host 127.0.0.1 --server stream --no-eventStore",
        (OLD, NEW),
    ),
    "pypi": Bridge("mcp-proxy (PyPI)", "pypi_mcp_proxy", "--host 127.0.0.1 --log-level CRITICAL"),
}


@contextmanager
def bridge(name, home, tools):
    """Raises NotInstalled."""
    program, port, variables = find(BRIDGES[name].program), free_port(), {}
    command = [program, *BRIDGES[name].flags.split(), "--port", str(port)]
    if name == "supergateway":
        command += ["--stdio", shlex.join(["exec", *SERVER, str(tools)])]
        preload = json.dumps(str(Path(__file__).with_name("loopback.cjs")))
        variables = {"NODE_OPTIONS": f"--require {preload}"}
    else:
        command += ["--", *SERVER, str(tools)]
    with running(command, port, home, **variables) as pid:
        yield Relay(pid, port, output(program, "--version").split()[-1])


def write_policy(folder, servers, tools, people):
    """Each of `people` people has the role All, and as many have Tenth, for every tenth tool.

    Where calls are timed, with one or two servers, Tenth also has the tool that binds a path.
    """
    catalog = ["[permissions]", 'some = "Use some tools"', 'rest = "Use the other tools"']
    catalog += ["[objects]", 'file = "path"']
    for name in servers:
        for number in range(tools):
            binds = (name, f"tool{number}") == (servers[0], WITH_PATH)
            is_tenth = number % 10 == 0 or (binds and len(servers) <= 2)
            catalog += [f'[tools."{name}/tool{number}"]']
            catalog += [f'requires = ["{"some" if is_tenth else "rest"}"]']
            catalog += ['objects = { path = "file:read" }'] * binds
    roles = ["p, role:Tenth, *, some", "p, role:All, *, rest", "g, role:All, role:Tenth, *"]
    for number in range(people):
        roles += [f"g, {r.lower()}{number}, role:{r}, {WORKSPACE}" for r in ("Tenth", "All")]
    grants = [f"p, tenth0, {WORKSPACE}, file, /srv/share/**, read"]
    folder.mkdir()
    for name, lines in {"catalog.toml": catalog, "roles.csv": roles, "objects.csv": grants}.items():
        (folder / name).write_text("\n".join([*lines, ""]))
    return folder


@contextmanager
def gateway(home, servers, tools, people=1, issuer=None):
    """Runs `rolegate gateway run` with a lock, and with the default for every setting.

    `servers` has the URL of each server by its name, or None for one on stdio.
    """
    port, file, database = free_port(), home / "gateway.toml", home / "rolegate.db"
    policy = write_policy(home / "policy", list(servers), tools, people)
    lines = [f'listen = "127.0.0.1:{port}"', f'workspace = "{WORKSPACE}"', 'policies = "policy"']
    lines += [f'database = "sqlite:///{database.name}"']
    if issuer:
        lines += ["[sign_in]", f'issuer = "{issuer}"', f'client_id = "{CLIENT_ID}"']
        lines += ['client_secret = { file = "client.secret" }']
        (home / "client.secret").write_text(CLIENT_SECRET)
    for name, url in servers.items():
        source = f'url = "{url}"' if url else f"command = {json.dumps([*SERVER, str(tools)])}"
        lines += [f"[servers.{name}]", source]
    file.write_text("\n".join([*lines, ""]))

    with Engine(policy, database=f"sqlite:///{database}") as engine:
        users = [f"{role}{number}" for role in ("tenth", "all") for number in range(people)]
        tokens = {user: new_key(engine, user).token for user in users}
        app = App(engine, f"http://127.0.0.1:{port}/mcp")
        tokens["app"] = app.connect(user="tenth0").access_token
    output(*ROLEGATE, "gateway", "lock", file, "--yes")
    with running([*ROLEGATE, "gateway", "run", file], port, home) as pid:
        yield Gateway(pid, port, database, tokens)


@asynccontextmanager
async def gateway_with_sign_in(home, tools):
    """The owner of its app has signed in, or the app would be refused. Raises NotInstalled."""
    find("node")
    if not (NODE / "node_modules/oidc-provider").exists():
        raise NotInstalled("oidc-provider is not in tests/node")
    with (
        IdentityProvider() as provider,
        gateway(home, {"s0": None}, tools, issuer=provider.issuer) as started,
    ):
        provider.account("tenth0")
        async with httpx2.AsyncClient(trust_env=False, timeout=60) as browser:
            page = await provider.sign_in(browser, f"http://127.0.0.1:{started.port}/", "tenth0")
        page.raise_for_status()
        yield started


@contextmanager
def at_url(home, tools):
    """Runs the server over HTTP, and gives its URL."""
    port = free_port()
    with running([*SERVER, str(tools), str(port)], port, home):
        yield f"http://127.0.0.1:{port}/mcp"


@asynccontextmanager
async def on_stdio(home, tools, revision, proxied):
    """Gives the relay and a client. With no proxy, the relay has no processes of its own."""
    command = [*SERVER, str(tools)]
    if proxied:
        policy = write_policy(home / "policy", ["s0"], tools, 1)
        flags = ["--embed", policy, "--user", "tenth0", "--workspace", WORKSPACE, "--name", "s0"]
        command = [*ROLEGATE, "proxy", *flags, "--", *command]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "limit": LONGEST}
    with (home / "server.log").open("wb") as log:
        process = await asyncio.create_subprocess_exec(
            *command, env=clean_env(), stderr=log, **pipes
        )
    try:
        yield Relay(process.pid), await StdioClient(revision, process).start()
    finally:
        process.stdin.close()
        await process.wait()
