"""What is measured, and on which servers.

A measure is given the lab and a server's name. It gets ready, and returns the function that takes
one sample.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count, islice

import sqlalchemy as sa

from rolegate.store.database import Database
from tests.benchmarks.meter import run_pass
from tests.benchmarks.workload import TOOLS, Check, Workload

IN_FLIGHT = 32
BATCH = 100
# Slow servers get this part of a pass, so that each takes about as long as the others.
PART = {"cerbos": 0.25, "pycasbin": 0.0008}

in_batches = partial(run_pass, method="batch", in_flight=4, batch=BATCH)


def warm(method, in_flight, part=1.0, batch=None):
    """The same requests again, after a pass that is not counted."""

    async def measure(lab, name):
        server = await lab.server(name)
        size = max(round(lab.scale.checks * part * PART.get(name, 1)), 1)
        if method == "tools":
            requests = server.workload.askers(size)
        else:  # a small policy has too few different requests, so there a pass repeats
            different = min(size, len(server.workload.people) * 20)
            requests = server.workload.checks(different) * (size // different)
        sample = partial(run_pass, server, method, requests, in_flight, batch)
        await sample()
        return sample

    return measure


async def first_pass(lab, _):
    workload, folder = lab.policy(lab.scale.workspaces)
    checks = workload.checks(lab.scale.checks)

    async def sample():
        async with lab.fresh(workload, folder) as server:
            return await in_batches(server, requests=checks)

    return sample


async def first_answer(lab, _):
    workload, folder = lab.policy(1, lab.scale.crowd)
    check = next(workload.every_address())

    async def sample():
        async with lab.fresh(workload, folder) as server:
            return {"ms": await _milliseconds(server, check)}

    return sample


async def after_a_change(lab, name):
    """A member's role is changed by plain SQL, and the next check must already show it."""
    server = await lab.server(name)
    database = lab.enter_context(Database(lab.databases[name]))
    workload = server.workload
    update = sa.text("UPDATE casbin_rule SET v1 = :role WHERE id = :id")
    rows = sa.text("SELECT id, v0, v2 FROM casbin_rule WHERE ptype = 'g' AND v1 = 'role:Admin'")
    with database.reading() as connection:
        admins = connection.execute(rows).all()[:5]

    async def sample():
        extra = []
        for row, user, workspace in admins:
            member, as_admin = workload.member(user, workspace), workload.tools_of(user, workspace)
            for role in ("Viewer", "Admin"):
                member.role = "Viewer"
                tool = min(set(as_admin) - set(workload.tools_of(user, workspace)))
                check = Check(user, workspace, tool, next(iter(member.addresses)))
                member.role = role
                with database.writing() as connection:
                    connection.execute(update, {"role": f"role:{role}", "id": row})
                first = await _milliseconds(server, check)
                extra.append(first - await _milliseconds(server, check))
        return {"extra_ms": statistics.median(extra)}

    await sample()
    return sample


async def _milliseconds(server, check):
    return (await run_pass(server, "unary", [check], 1))["p50"] / 1000


async def memory(lab, name):
    server = await lab.server(name)

    async def sample():
        await run_pass(server, "tools", list(server.workload.every_role()), IN_FLIGHT)
        if hasattr(server, "batch"):
            await in_batches(server, requests=list(server.workload.every_address()))
        return {"megabytes": server.megabytes()}

    return sample


async def strangers(lab, _):
    """Resident size after each tenth of the calls, of which no two use the same unknown name."""
    workload = Workload(10, seed=lab.seed)
    user, workspace = workload.people[0]
    # Only a wildcard lets a caller choose the addresses that Casbin is asked about.
    workload.member(user, workspace).addresses["*@wide.example"] = "write"
    tool = next(name for name in workload.tools_of(user, workspace) if TOOLS[name].access)
    known = Check(user, workspace, tool, "anyone@wide.example")
    forms = [
        ("user", "stranger-{}"),
        ("workspace", "nowhere-{}"),
        ("tool", "nothing{}"),
        ("address", "someone@elsewhere{}.example"),
        ("address", "someone{}@wide.example"),
    ]
    checks = (known._replace(**{field: form.format(n)}) for n in count() for field, form in forms)

    async def sample():
        sizes = []
        async with lab.fresh(workload, workload.write(lab.home() / "policy")) as server:
            for _ in range(10):
                some = list(islice(checks, lab.scale.strangers // 10))
                await in_batches(server, requests=some)
                askers = [check[:2] for check in some[: len(some) // 200]]
                await run_pass(server, "tools", askers, IN_FLIGHT)
                sizes.append(server.megabytes())
        return {"growth": max(sizes) / sizes[0], "sizes": sizes}

    return sample


@dataclass(frozen=True)
class Section:
    title: str
    measure: Callable
    servers: str
    in_rounds: bool = True  # or once, at the end


_STORES = "files sqlite postgresql"
_FLAGS = "log metrics token unix workers"
_batches = warm("batch", 4, batch=BATCH)

SECTIONS = {
    "checks": Section(
        "Checks, 32 in flight",
        warm("check", IN_FLIGHT),
        f"{_STORES} opa cerbos pycasbin nothing {_FLAGS}",
    ),
    "batches": Section("Batches of 100", _batches, f"{_STORES} opa nothing log metrics workers"),
    "cold": Section("A fresh server's first pass, in batches of 100", first_pass, "files"),
    "latency": Section(
        "One check at a time", warm("check", 1, 0.1), f"{_STORES} opa cerbos nothing unix"
    ),
    "unary": Section(
        "Unary CheckInvoke, 32 in flight", warm("unary", IN_FLIGHT, 0.2), f"{_STORES} nothing"
    ),
    "lists": Section(
        "Tool lists, 32 in flight", warm("tools", IN_FLIGHT, 0.15), f"{_STORES} opa cerbos nothing"
    ),
    "size": Section("Policy size, in batches of 100", _batches, "files-small files files-large"),
    "change": Section(
        "The first check after a member's role changes in SQL",
        after_a_change,
        "sqlite sqlite-large postgresql postgresql-large",
    ),
    "crowd": Section("The first answer in one large workspace", first_answer, "files"),
    "memory": Section("Memory, all warm", memory, "files opa cerbos", in_rounds=False),
    "strangers": Section("Memory under unknown names", strangers, "files", in_rounds=False),
}
