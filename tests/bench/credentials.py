"""What a key or an app token adds to a check."""

import asyncio
from itertools import count, cycle, islice

from rolegate.store.credentials.secret import digest
from rolegate.store.sql.database import Database
from rolegate.store.sql.schema import api_keys, app_tokens, approvals, now
from tests.bench.meter import IN_FLIGHT, CpuClock, run_pass
from tests.bench.workload import Check

FIRST_USES = 300  # in a pass


def store_tokens(workload, url):
    """In bulk, since making them one at a time would take a minute."""
    keys, apps, tokens = [], [], []
    for number, (secret, token) in enumerate(workload.tokens.items()):
        limits = {"scopes": token.scopes and list(token.scopes), "expire_time": token.ends}
        named = {"id": f"{token.kind}_{number:016x}", "user_id": token.user, "name": token.kind}
        issued = {"token_hash": digest(secret), "create_time": now()}
        if token.kind == "key":
            keys.append(named | issued | limits | {"workspace": token.workspace})
            continue
        limits |= {"workspaces": [token.workspace], "sole_workspace": token.workspace}
        apps.append(named | limits | {"app": "helper", "approve_time": now()})
        tokens.append(issued | limits | {"approval_id": named["id"], "resource": ""})
    with Database(url) as database:
        database.migrate()
        with database.writing() as connection:
            for table, rows in ((api_keys, keys), (approvals, apps), (app_tokens, tokens)):
                connection.execute(table.insert(), rows)
    return url


async def use_tokens(servers):
    """A token's last use is written once a minute, after the answer. This gets the writing done
    before a round, or it would slow whichever server has the next turn. `first_use` measures it."""
    for server in servers:
        workload = server.workload
        checks = [Check(*person, workload.tools_of(*person)[0]) for person in workload.active]
        both = [workload.carrying(kind, check) for check in checks for kind in ("key", "app")]
        await run_pass(server, "check", both, IN_FLIGHT)
    await asyncio.gather(*(server.until_idle() for server in servers))


def cost(in_flight, part):
    """One server gets the same checks from users, from their keys and from their apps."""

    async def measure(lab, name):
        server, numbers = await lab.warm_server(name), count()
        workload = server.workload

        async def sample():
            number, figures = next(numbers), {}
            checks = workload.by_active_people(round(lab.scale.checks * part), number)
            passes = {kind: [workload.carrying(kind, c) for c in checks] for kind in ("key", "app")}
            for kind in ("key", "user", "app")[:: -1 if number % 2 else 1]:
                found = await run_pass(server, "check", passes.get(kind, checks), in_flight)
                figures[f"{kind}_cpu"] = found["cpu"] + found.get("database_cpu", 0)
                figures[f"{kind}_p50"] = found["p50"]
            return figures

        await sample()
        return sample

    return measure


async def first_use(lab, name):
    """Each key comes once, so every check pays for writing its last use."""
    server = await lab.warm_server(name)
    workload, people = server.workload, cycle(server.workload.people)

    async def sample():
        some = islice(people, FIRST_USES)
        checks = [Check(*person, workload.tools_of(*person)[0]) for person in some]
        passes = {"user_cpu": checks, "key_cpu": [workload.carrying("key", c) for c in checks]}
        figures = {}
        for field, requests in passes.items():
            clock = CpuClock(server.processes)
            await run_pass(server, "check", requests, IN_FLIGHT)
            if field == "key_cpu":
                await server.until_idle()
            figures[field] = clock.seconds() / FIRST_USES * 1e6
        return figures

    return sample
