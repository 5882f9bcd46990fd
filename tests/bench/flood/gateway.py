"""Floods a gateway in each way in turn, while another person calls and an admin removes members.

With `sqlite`, the gateway runs its own engine. With `postgres`, it asks a service of two workers
that reach PostgreSQL through pgbouncer.
"""

import asyncio
import json
import secrets
import sys
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
import psutil

from rolegate.client import Caller
from rolegate.embedded import Engine
from tests.bench.flood import gateway_floods as floods
from tests.bench.flood import timing, upstream
from tests.bench.flood.timing import Flood, Probe
from tests.bench.gateway.client import HttpClient
from tests.bench.gateway.server import NEW, OLD
from tests.bench.oracle import WrongAnswer
from tests.bench.programs import output, running
from tests.gateway.provider import CLIENT_ID, CLIENT_SECRET, IdentityProvider
from tests.support.postgres import Postgres, free_port, pgbouncer
from tests.support.processes import ADMIN_TOKEN, ROLEGATE, ROOT, Server
from tests.support.rpc import new_key

STORES = {"sqlite": "Its own engine, on SQLite", "postgres": "Two workers, through pgbouncer"}
JUDGED = ["calls", "removals"]
SHOWN = [*JUDGED, "new sessions"]
_OWN, _SHARED, _FORBIDDEN = "own_tool0", "shared_tool0", "own_tool1"
_TEXT = {"text": "hello"}
_MEBIBYTE = 2**20


def write_policy(folder):
    catalog = ["[permissions]", 'use = "Use"', 'rest = "Use more"', 'manage = "Manage"']
    catalog += ["[admin]", 'owner_role = "Owner"', 'view = "use"', 'members = "manage"']
    catalog += ['[resources."own/tick://{number}"]', 'requires = ["use"]']
    for server in ("own", "shared"):
        for number in range(upstream.TOOLS):
            needs = "rest" if number == 1 else "use"
            catalog += [f'[tools."{server}/tool{number}"]', f'requires = ["{needs}"]']
    roles = ["p, role:Member, *, use", "p, role:Owner, *, manage", "p, role:Owner, *, rest"]
    roles += ["g, role:Owner, role:Member, *", "g, admin, role:Owner, acme"]
    people = ["flooder", "other", *(f"member{number}" for number in range(200))]
    roles += [f"g, {person}, role:Member, acme" for person in people]
    folder.mkdir()
    for name, lines in {"catalog.toml": catalog, "roles.csv": roles, "objects.csv": []}.items():
        (folder / name).write_text("\n".join([*lines, ""]))
    return folder


def open_store(stack, home, store):
    """Returns a client with the admin's rights, and the gateway's settings for that store."""
    url = f"sqlite:///{home}/rolegate.db"
    if store == "postgres":
        postgres = stack.enter_context(Postgres())
        url = postgres.new_database()
    policy = write_policy(home / "policy")
    output(*ROLEGATE, "apply", "--yes", "--policies", policy, "--database", url)
    if store == "sqlite":
        engine = stack.enter_context(Engine(rules="database", database=url))
        return engine, ['rules = "database"', f'database = "{url}"']
    url = url.replace(f":{postgres.port}/", f":{stack.enter_context(pgbouncer(postgres))}/")
    flags = "--rules", "database", "--database", url, "--decision-log", "database", "--workers", 2
    service = stack.enter_context(Server(home / "service", *flags, forked=False))
    return service.client(), [f'server = "{service.address}"', 'server_token = { env = "TOKEN" }']


def start_gateway(stack, home, settings, issuer):
    """Returns its port and its process. Every limit has its default."""
    port, file = free_port(), home / "gateway.toml"
    lines = [f'listen = "127.0.0.1:{port}"', 'workspace = "acme"', *settings]
    lines += ['secret_key = { env = "KEY" }', "[sign_in]", f'issuer = "{issuer}"']
    lines += [f'client_id = "{CLIENT_ID}"', 'client_secret = { env = "SECRET" }']
    command = json.dumps([sys.executable, "-S", "-m", upstream.__name__])
    for name in ("own", "shared"):
        lines += [f"[servers.{name}]", f"command = {command}", f'cwd = "{ROOT}"']
    file.write_text("\n".join([*lines, "shared = true", ""]))
    variables = {"TOKEN": ADMIN_TOKEN, "KEY": secrets.token_hex(32), "SECRET": CLIENT_SECRET}
    output(*ROLEGATE, "gateway", "lock", file, "--yes", **variables)
    pid = stack.enter_context(running([*ROLEGATE, "gateway", "run", file], port, home, **variables))
    return port, psutil.Process(pid)


async def sign_in(provider, port, user):
    """Returns the Cookie header of a browser that has signed in."""
    provider.account(user)
    async with httpx2.AsyncClient(trust_env=False, timeout=60) as browser:
        (await provider.sign_in(browser, f"http://127.0.0.1:{port}/", user)).raise_for_status()
        return "; ".join(f"{cookie.name}={cookie.value}" for cookie in browser.cookies.jar)


def all_floods(access, client_id):
    each = {
        "New sessions": (floods.sessions,),
        "Quick calls, 250 in flight": (floods.calls, 250, _OWN, _TEXT),
        "Calls that hang, 250 in flight": (floods.hanging_calls, _OWN),
        "Calls of 4 MiB, 8 in flight": (floods.large_calls, 8, _OWN, 4 * _MEBIBYTE),
        "Refused calls": (floods.calls, 250, _FORBIDDEN, _TEXT, True),
        "Calls to a shared server": (floods.calls, 250, _SHARED, _TEXT),
        "Calls of 1 MiB to a shared server": (floods.large_calls, 16, _SHARED, _MEBIBYTE),
        "Lists of 400 tools": (floods.lists,),
        "New upstreams": (floods.upstreams, _OWN),
        "Updates of 200 subscriptions": (floods.subscriptions,),
        "Console pages": (floods.console_pages, "/admin/members?workspace=acme"),
        "Made-up keys": (floods.made_up_keys,),
        "/register": (floods.registrations,),
        "/authorize": (floods.authorizations, client_id),
    }
    return [Flood(name, run, (access, *rest)) for name, (run, *rest) in each.items()]


class Others:
    """One person who calls tools, and an admin who removes a member."""

    def __init__(self, client, port):
        self._client, self._port = client, port
        self._key = new_key(client, "other").token
        self._admin = client.on_behalf_of(Caller("admin"), "acme")
        self._session = HttpClient(OLD, port, self._key)
        self._tool = _OWN

    async def probes(self, flood):
        """They use the server that is flooded."""
        self._tool = _SHARED if _SHARED in flood.arguments else _OWN
        await self._session.connect(1)
        await self._session.start()
        await self._call()
        return [
            Probe("calls", self._call, 0.02),
            Probe("new sessions", self._new_session, 0.2),
            Probe("removals", self._remove, 0.1),
        ]

    def close(self):
        self._session.close()

    async def _call(self, client=None):
        found = await (client or self._session).ask("tools/call", name=self._tool, arguments=_TEXT)
        if found["content"][0]["text"] != _TEXT["text"]:
            raise WrongAnswer(found["content"][0]["text"])

    async def _new_session(self):
        with closing(HttpClient(OLD, self._port, self._key)) as client:
            await self._call(await client.start())

    async def _remove(self):
        """Times a removal, up to the refusal of the member's next call."""
        await asyncio.to_thread(self._admin.set_member, "leaver", ["Member"])
        key = await asyncio.to_thread(new_key, self._client, "leaver")
        with closing(HttpClient(NEW, self._port, key.token)) as leaver:
            await self._call(leaver)
            started = time.perf_counter()
            await asyncio.to_thread(self._admin.remove_member, "leaver")
            _, request = leaver.request("tools/call", name=self._tool, arguments=_TEXT)
            answer = await leaver.send(request, (b"200", b"401"))
            if b"rolegate/refusal" not in answer and b"invalid_token" not in answer:
                raise WrongAnswer(f"a removed member got {answer[:80]}")
            return time.perf_counter() - started


async def measure(store, only="", **phases):
    """Returns the Outcome of each flood whose name has `only` in it."""
    async with AsyncExitStack() as stack:
        home = Path(stack.enter_context(TemporaryDirectory()))
        provider = stack.enter_context(IdentityProvider())
        client, settings = open_store(stack, home, store)
        port, process = start_gateway(stack, home, settings, provider.issuer)
        keys = [new_key(client, "flooder").token for _ in range(4)]
        access = floods.Access(port, keys, await sign_in(provider, port, "flooder"))
        others, outcomes = stack.enter_context(closing(Others(client, port))), []
        for flood in all_floods(access, await floods.register(port)):
            if any(word in flood.name.lower() for word in only.lower().split(",")):
                probes = await others.probes(flood)
                outcome = timing.measure(flood, probes, processes=lambda: [process], **phases)
                outcomes.append(await outcome)
                print(*timing.table(outcomes[-1:], SHOWN).splitlines()[2:], file=sys.stderr)
        return outcomes
