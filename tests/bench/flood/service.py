"""Floods a service from one workspace, while another workspace makes checks and removes members.

The service has two workers and default settings. The flooding workspace has `people` members, and
as many guests in a group that has as many folders. Each guest's place ends at a time of its own.
"""

import sys
import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from rolegate.client import Caller
from tests.bench.flood import service_floods as floods
from tests.bench.flood import timing
from tests.bench.flood.timing import Flood, Probe
from tests.bench.oracle import WrongAnswer
from tests.support import tenants
from tests.support.authzen import http_address
from tests.support.policies import append
from tests.support.postgres import Postgres, pgbouncer
from tests.support.processes import Server
from tests.support.rpc import call
from tests.support.services import apply

STORES = {"sqlite": "The service, on SQLite", "postgres": "The service, through pgbouncer"}
JUDGED = SHOWN = ["checks", "removals"]
PEOPLE = 2000


def write_policy(folder, people):
    first_end = datetime(2099, 1, 1, tzinfo=UTC)
    roles = ["p, role:Staff, acme, read", "p, role:Base, acme, read"]
    roles += [f"g, role:Team{number}, role:Base, acme" for number in range(100)]
    folders = []
    for number in range(people):
        end = first_end + timedelta(seconds=number)
        roles.append(f"g, staff{number}, role:Staff, acme")
        roles.append(f"g2, guest{number}, group:guests, acme, {end:%Y-%m-%dT%H:%M:%SZ}")
        folders.append(f"p, group:guests, acme, file, /projects/{number}/**, read")
    append(tenants.write(folder) / "roles.csv", "\n".join(roles))
    append(folder / "objects.csv", "\n".join(folders))
    return folder


def all_floods(server):
    each = {
        "A group's role": (floods.group_role, 1),
        "A group's role, 16 in flight": (floods.group_role, 16),
        "Moving every member to a new role": (floods.move_members, 1),
        "Editing a role that 100 include": (floods.edit_base_role, 4),
        "Small changes, 64 in flight": (floods.small_change, 64),
        "New keys, 64 in flight": (floods.new_key, 64),
        "Reviews of a large change, 16 in flight": (floods.review, 16),
        "Who can, 16 in flight": (floods.who_can, 16),
        "Pages of members, 250 in flight": (floods.page_of_members, 250),
    }
    token = call(server.client(), "CreateScimToken", workspace="acme", user_id_attribute="userName")
    return [
        *(Flood(name, floods.by_owner, (server.address, *how)) for name, how in each.items()),
        Flood("SCIM, 32 in flight", floods.provisioning, (http_address(server), token.secret)),
    ]


class Globex:
    """Its front end has a few connections, so it meets the flood in every worker."""

    def __init__(self, clients):
        self._clients = cycle(clients)
        self.probes = [Probe("checks", self._check, 0.02), Probe("removals", self._remove, 0.1)]

    async def _check(self):
        if not await next(self._clients).check(Caller("globex-boss"), "globex", "pay"):
            raise WrongAnswer("the owner was refused")

    async def _remove(self):
        """Times a removal, up to the refusal of the member's next check on another connection."""
        owner = next(self._clients).on_behalf_of(Caller("globex-boss"), "globex")
        await owner.set_member("gus", ["Billing"])
        if not await next(self._clients).check(Caller("gus"), "globex", "pay"):
            raise WrongAnswer("a new member was refused")
        started = time.perf_counter()
        await owner.remove_member("gus")
        if await next(self._clients).check(Caller("gus"), "globex", "pay"):
            raise WrongAnswer("a removed member was allowed")
        return time.perf_counter() - started


async def measure(store, only="", *, people=PEOPLE, **phases):
    """Returns the Outcome of each flood whose name has `only` in it."""
    async with AsyncExitStack() as stack:
        home = Path(stack.enter_context(TemporaryDirectory()))
        postgres = stack.enter_context(Postgres()) if store == "postgres" else None
        url = postgres.new_database() if postgres else f"sqlite:///{home}/rolegate.db"
        apply(url, write_policy(home / "policy", people))
        if postgres:
            url = url.replace(f":{postgres.port}/", f":{stack.enter_context(pgbouncer(postgres))}/")
        flags = "--rules", "database", "--database", url, "--http", "127.0.0.1:0", "--workers", 2
        server = stack.enter_context(Server(home / "service", *flags, forked=False))
        clients = [server.async_client(timeout=5) for _ in range(5)]
        globex = Globex([await stack.enter_async_context(client) for client in clients])
        for probe in globex.probes * 5:  # to warm up every worker
            await probe.send()
        workers, outcomes = psutil.Process(server.process.pid).children, []
        for flood in all_floods(server):
            if any(word in flood.name.lower() for word in only.lower().split(",")):
                outcome = timing.measure(flood, globex.probes, processes=workers, **phases)
                outcomes.append(await outcome)
                print(*timing.table(outcomes[-1:], SHOWN).splitlines()[2:], file=sys.stderr)
        return outcomes
