"""Measures of single calls that are far larger than the usual."""

import logging
from itertools import count
from random import Random

from rolegate.client import Caller
from tests.bench.meter import CpuClock, timed
from tests.bench.oracle import expect
from tests.bench.workload import ARGUMENT, TOOLS, Member, Workload
from tests.mcp.oauth.support import Host, values
from tests.support.policies import append


async def first_list(lab, _):
    """Each role has 100 permissions, and includes two earlier roles, up to five deep."""
    random, folder = Random(lab.seed), lab.home()
    permissions = [f"area{n}:use" for n in range(500)]
    tools = {f"tool{n}": random.sample(permissions, 2) for n in range(2000)}
    append(folder / "catalog.toml", "[permissions]", *(f'"{p}" = "{p}"' for p in permissions))
    append(folder / "catalog.toml", *(f"[tools.{t}]\nrequires = {r}" for t, r in tools.items()))
    append(folder / "addresses.csv")
    held, lines = [], []
    for n in range(300):
        own = random.sample(permissions, 100)
        included = random.sample(range(n // 50 * 50 - 50, n // 50 * 50), 2) if n >= 50 else []
        held.append(set(own).union(*(held[other] for other in included)))
        lines += [f"p, role:R{n}, *, {permission}" for permission in own]
        lines += [f"g, role:R{n}, role:R{other}, *" for other in included]
        lines.append(f"g, user{n}, role:R{n}, acme")
    append(folder / "roles.csv", *lines)
    server, unasked = await lab.enter_async_context(lab.fresh(None, folder)), list(range(300))

    async def sample():
        n = unasked.pop()
        spent, listed = await timed(server.tools((f"user{n}", "acme")))
        expect(listed, [tool for tool, requires in tools.items() if held[n].issuperset(requires)])
        return {"ms": spent}

    return sample


async def consent_page(lab, _):
    """For a user in all of the workspaces, and for one in a tenth of them."""
    workload = Workload(lab.scale.workspaces, members=1, seed=lab.seed)
    sizes = {"large_ms": len(workload.workspaces), "small_ms": len(workload.workspaces) // 10 or 1}
    for user, size in sizes.items():
        for place in list(workload.workspaces.values())[:size]:
            place.members[user] = Member("Member", {})
    folder = workload.write(lab.home() / "policy")
    host = Host((await lab.enter_async_context(lab.fresh(workload, folder))).client)
    logging.disable(logging.INFO)  # the SDK has just turned on a line for each request
    url = await (await host.app()).consent_url()

    async def sample():
        figures = {}
        for user, size in sizes.items():
            figures[user], page = await timed(host.browser(user).get(url))
            expect(len(values(page, "workspace")), size)
        return figures

    await sample()
    return sample


async def unicode_addresses(lab, _):
    """No domain comes twice."""
    server, numbers = await lab.server("files"), count()
    user, workspace = server.workload.people[0]
    tool = next(name for name in server.workload.tools_of(user, workspace) if TOOLS[name].access)

    async def sample():
        figures = {}
        for field, word in (("unicode_cpu", "b\xfccher"), ("ascii_cpu", "buecher")):
            clock = CpuClock(server.processes)
            for _ in range(20):
                many = {ARGUMENT: [f"a@{word}{next(numbers)}.example" for _ in range(100)]}
                decision = await server.client.check(Caller(user), workspace, tool, many)
                expect(decision.refusal.code, "address_not_granted")
            figures[field] = clock.seconds() / 20 * 1e6
        return figures

    await sample()
    return sample
