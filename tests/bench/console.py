"""Measures the console's pages in a workspace of 50 members, and in one of 50,000.

    python -m tests.bench.console [--database URL] [--rounds 15] [--write-docs]

The service is a process of its own, and the pages are asked for in this one, so no browser is
counted. Each member has a role, one of 20 groups and an address, and each workspace has 50 keys and
2,000 decisions. The two take turns, and a member's role is changed before every round, so that no
page is served from a cache. A figure is the median wait.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.bench import page as docs
from tests.bench.report import table
from tests.console.support import Person, host
from tests.support import tenants
from tests.support.policies import append
from tests.support.processes import Server
from tests.support.rpc import call
from tests.support.services import apply

SIZES = {"small": 50, "large": 50_000}
ROLES = ("Viewer", "Member", "Clerk", "Admin")
SOMEONE = "user-00041@example.org"
# The pages that the manual shows, with their titles there.
IN_DOCS = {
    "Members": "Members",
    "A search that finds one member": "Searching the members",
    "Reviewing their roles": "Reviewing a change to one person's roles",
    "Reviewing a role": "Reviewing a change to a role that a quarter of the members have",
    "Reviewing its roles": "Reviewing a new role for a group with 5% of the members",
    "Activity": "Activity, with 2,000 decisions",
    "Why?": "Why?",
}


def write_policy(folder):
    roles, addresses = [], []
    for workspace, size in SIZES.items():
        roles += [f"g, olga, role:Owner, {workspace}", f"p, role:Clerk, {workspace}, read"]
        roles += [f"g, group:team-{n}, role:Viewer, {workspace}" for n in range(20)]
        for number in range(size):
            user = f"user-{number:05}@example.org"
            roles.append(f"g, {user}, role:{ROLES[number % 4]}, {workspace}")
            roles.append(f"g, {user}, group:team-{number % 20}, {workspace}")
            addresses.append(f"p, {user}, {workspace}, box{number}@acme.example, write")
    append(tenants.write(folder) / "roles.csv", "\n".join(roles))
    append(folder / "addresses.csv", "\n".join(addresses))
    return folder


def add_activity(rpc, workspace):
    for number in range(50):
        user = f"user-{number:05}@example.org"
        call(rpc, "CreateApiKey", user=user, workspace=workspace, name="Nightly")
        checks = [{"caller": {"user": user}, "workspace": workspace, "tool": "pay"}] * 40
        call(rpc, "BatchCheckInvoke", checks=checks)


async def visit(olga, workspace, number, waits):
    async def timed(name, opening):
        started = time.perf_counter()
        page = await opening
        # Less the reading of the page here, which is no part of serving it.
        waits[name][workspace].append(page.arrived - started)
        assert page.status == 200, (name, page.text)
        return page

    def show(name, page, /, **query):
        return timed(name, olga.open(page, workspace, **query))

    await show("Members", "members")
    await show("A search that finds one member", "members", search="00041")
    await show("Groups", "groups")
    group = await show("A group", "member", user="group:team-1")
    await timed("Reviewing its roles", group.press("Review roles", role="Billing"))
    person = await show("A person", "member", user=SOMEONE)
    review = await timed(
        "Reviewing their roles", person.press("Review roles", role=ROLES[number % 2])
    )
    person = await timed("Saving them", review.press("Save"))
    await timed("Reviewing their removal", person.press("Remove from this team"))
    await show("Roles", "roles")
    role = await show("A role", "role", name="Clerk")
    await timed("Reviewing a role", role.press("Review", permission="bill"))
    await show("Keys and apps", "keys")
    await show("Activity", "activity")
    await show("Changes", "history")
    await show("Why?", "why", user=SOMEONE, tool="pay")


async def measure(server, rounds):
    waits = defaultdict(lambda: defaultdict(list))
    async with server.async_client() as client:
        olga = Person(host(client), "olga")
        for number in range(rounds + 1):
            for workspace in SIZES:
                await visit(olga, workspace, number, waits)
    return waits


def medians(taken):
    """Returns the median wait in ms for each size of workspace, without the first visit."""
    return [statistics.median(taken[size][1:]) * 1000 for size in SIZES]


def docs_table(waits):
    rows = [
        [title, *(f"{ms:.0f}" for ms in medians(waits[name]))] for name, title in IN_DOCS.items()
    ]
    return table(["Page", *(f"{size:,} members, ms" for size in SIZES.values())], rows)


def print_all(waits):
    print("| Page | 50 members, ms | 50,000, ms | Ratio | The first time with 50,000, ms |")
    for name, taken in waits.items():
        small, large = medians(taken)
        first = taken["large"][0] * 1000
        print(f"| {name} | {small:.1f} | {large:.1f} | {large / small:.2f}× | {first:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--database", help="an empty database, in place of a new SQLite file")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--write-docs", action="store_true", help="update the performance page")
    options = parser.parse_args()
    if options.write_docs and options.database:
        parser.error("the performance page gives the figures for SQLite, so leave out --database")
    with tempfile.TemporaryDirectory() as home:
        url = options.database or f"sqlite:///{home}/rolegate.db"
        apply(url, write_policy(Path(home, "policies")))
        flags = ("--database", url, "--rules", "database", "--decision-log", "database")
        with Server(home, *flags, forked=False) as server:
            for workspace in SIZES:
                add_activity(server.client(), workspace)
            waits = asyncio.run(measure(server, options.rounds))
    print_all(waits)
    if options.write_docs:
        docs.write({"console": docs_table(waits)})


if __name__ == "__main__":
    main()
