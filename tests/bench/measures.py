"""What is measured, and on which servers.

A measure is given the lab and a server's name. It gets ready, and returns the function that takes
one sample.

A warm rolegate has been asked about every role and address. Cerbos and stock pycasbin get only the
first part of each pass, because they are slower. No server keeps a decision log unless its name
says so. Memory is the resident size of a fresh server that has been warmed and has answered one
pass.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count, islice

from tests.bench import (
    changes,
    credentials,
    decision_log,
    extremes,
    forms,
    groups,
    mcp_calls,
    startup,
)
from tests.bench.meter import BATCH, IN_FLIGHT, milliseconds, run_pass
from tests.bench.workload import TOOLS, Check, Workload

REPEATS = 3  # or a pass would be too short to tell sizes apart
# Slow servers get this part of a pass, so that each takes about as long as the others.
PART = {"cerbos": 0.25, "pycasbin": 0.0008}

in_batches = partial(run_pass, method="batch", in_flight=4, batch=BATCH)


def warm(method, in_flight, part=1.0, batch=None, **mix):
    """Each pass has new requests, the same for every server. The first pass is not counted."""

    async def measure(lab, name):
        server = await lab.warm_server(name)
        make = server.workload.askers if method == "tools" else server.workload.checks
        make = partial(make, **mix) if mix else make
        draws = (f"{method} {in_flight} {number}" for number in range(lab.scale.rounds + 1))
        passes = [lab.requests(make, round(lab.scale.checks * part), draw) for draw in draws]

        async def sample():
            requests = passes.pop()
            share = max(round(len(requests) * PART.get(name, 1)), 1)
            return await run_pass(server, method, requests[:share], in_flight, batch)

        await sample()
        return sample

    return measure


async def repeated(lab, name):
    """The same requests again, since warming all of the largest policy would take minutes."""
    server = await lab.server(name)
    # A small policy has too few different requests to fill a pass.
    different = min(lab.scale.checks, len(server.workload.people) * 20)
    requests = server.workload.checks(different) * (lab.scale.checks // different)
    sample = partial(in_batches, server, requests=requests * REPEATS)
    await sample()
    return sample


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
            return {"ms": await milliseconds(server, check)}

    return sample


async def memory(lab, name):
    """On a fresh server, so that the figure does not depend on which other sections ran."""
    await lab.server(name)  # tells now if it is not installed

    async def sample():
        async with lab.start(name) as server:
            await server.warm()
            checks = server.workload.checks(round(lab.scale.checks * PART.get(name, 1)))
            await run_pass(server, "check", checks, IN_FLIGHT)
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
        folder = workload.write(lab.home() / "policy")
        observed = ("--metrics", "127.0.0.1:0", "--decision-log", os.devnull)
        async with lab.fresh(workload, folder, *observed) as server:
            for _ in range(10):
                some = list(islice(checks, lab.scale.strangers // 10))
                few, many = len(some) // 200, len(some) // 5
                await run_pass(server, "unary", some[:few], IN_FLIGHT)
                await run_pass(server, "check", some[few:many], IN_FLIGHT)
                await in_batches(server, requests=some[many:])
                await run_pass(server, "tools", [check[:2] for check in some[:few]], IN_FLIGHT)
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

_RICH_STORES = "files-rich postgresql-rich"

# Only the headline table needs these.
HEADLINE_SECTIONS = {
    "lone": Section(
        "One check at a time, rich workload",
        warm("check", 1, 0.1),
        "engine-rich opa-rich http-rich opa-tuned-rich",
    ),
    "lone-users": Section(
        "The same, with no key or app token",
        warm("check", 1, 0.1, callers={"user": 1}),
        "engine-rich opa-rich http-rich",
    ),
    "tokens": Section(
        "Keys and app tokens, one at a time", credentials.cost(1, 0.04), _RICH_STORES
    ),
    "tokens-32": Section(
        "Keys and app tokens, 32 in flight", credentials.cost(IN_FLIGHT, 0.3), _RICH_STORES
    ),
    "first-use": Section(
        "A key's first check in a minute, 32 in flight", credentials.first_use, "files-rich"
    ),
    "rich-unary": Section(
        "Unary CheckInvoke, 32 in flight, rich workload",
        warm("unary", IN_FLIGHT, 0.15),
        "files-rich nothing-rich",
    ),
    "mcp": Section(
        "A whole MCP tool call on stdio",
        mcp_calls.tool_call,
        "protect-rich unguarded-rich proxy-rich",
    ),
    "startup": Section("Starting a command", startup.start_time, "help typer"),
    "rich-memory": Section(
        "Memory, all warm, rich workload", memory, "files-rich opa-rich", in_rounds=False
    ),
}

SECTIONS = HEADLINE_SECTIONS | {
    "checks": Section(
        "Checks, 32 in flight",
        warm("check", IN_FLIGHT),
        f"{_STORES} opa opa-tuned cerbos pycasbin nothing {_FLAGS}",
    ),
    "batches": Section(
        "Batches of 100",
        warm("batch", 4, batch=BATCH),
        f"{_STORES} opa opa-tuned nothing log metrics workers",
    ),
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
    "size": Section("Policy size, in batches of 100", repeated, "files-small files files-large"),
    "groups": Section(
        "50 asserted groups and two objects, 32 in flight", groups.cost("check", IN_FLIGHT), "files"
    ),
    "group-batches": Section(
        "50 asserted groups and two objects, in batches of 100",
        groups.cost("batch", 4, BATCH),
        "files",
    ),
    "forms": Section("Protections and grants to roles, in batches of 100", forms.cost, "files"),
    "decisions": Section(
        "`--decision-log database`, server CPU", decision_log.cost, "sqlite postgresql"
    ),
    "change": Section(
        "The first check after a member's role changes in SQL",
        changes.after_a_change,
        "sqlite sqlite-large postgresql postgresql-large",
    ),
    "member": Section(
        "SetMember and the next check, in a large workspace and a small one",
        changes.set_member,
        "sqlite postgresql",
    ),
    "bulk": Section(
        "Large changes in SQL, and the checks beside them",
        changes.in_bulk,
        "sqlite postgresql",
        in_rounds=False,
    ),
    "edit": Section(
        "The first check after a one-line edit to a file, more than the next",
        changes.after_an_edit,
        "files files-large",
        in_rounds=False,
    ),
    "wide": Section(
        "A first tool list with 2,000 tools, 500 permissions and 300 roles",
        extremes.first_list,
        "files",
    ),
    "consent": Section(
        "The consent page, for a user in many workspaces and in a tenth as many",
        extremes.consent_page,
        "files",
    ),
    "unicode": Section(
        "A check with 100 addresses that are not granted", extremes.unicode_addresses, "files"
    ),
    "crowd": Section("The first answer in one large workspace", first_answer, "files"),
    "memory": Section("Memory, all warm", memory, "files opa opa-tuned cerbos", in_rounds=False),
    "strangers": Section("Memory under unknown names", strangers, "files", in_rounds=False),
    "new-groups": Section(
        "Memory under unknown groups", groups.unknown_groups, "files", in_rounds=False
    ),
    "new-objects": Section(
        "Memory under new paths, URLs and recipients", groups.new_objects, "files", in_rounds=False
    ),
}
